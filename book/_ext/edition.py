"""Build the reader's edition: every page as a notebook in plain Markdown, for any Jupyter front end.

The sources are MyST, for Sphinx. This module numbers their results, converts their references to links
between notebooks, and collapses solutions and figure code. It executes no code.
"""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import nbformat
from acbook._palette import COLOURS
from book._ext.numbering import get_chapter_number, get_exercise_kind
from book._ext.reference_entries import render_api_entries, render_bibliography
from book._ext.solutions import remove_solutions
from markdown_it import MarkdownIt
from mdit_py_plugins.colon_fence import colon_fence_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.myst_blocks import myst_block_plugin
from myst_parser.mdit_to_docutils.base import default_slugify
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from sphinx_external_toc.parsing import parse_toc_yaml

PARSER = MarkdownIt().use(colon_fence_plugin).use(dollarmath_plugin).use(myst_block_plugin)
EQUATION_LABEL = re.compile(r"(?m)\$\$[ \t]*\(([^)\s]+)\)[ \t]*$")
REFERENCE = re.compile(
    r"(?P<code>^```.*?^```)"
    r"|\{(?P<role>[\w:]+)\}`(?:(?P<text>[^`<]*?)\s*<)?(?P<label>[^`<>]+)>?`"
    r"|\]\((?P<url>[^:()\s]*(?:#|\.md|\.ipynb)[^:()\s]*)\)",
    re.DOTALL | re.MULTILINE,
)
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
HIDDEN_CODE_HEADER = "# Folded code. Click to open it.\n"
RUN_ALL_NOTE = """\
> **Choose Run All Cells** from the Run menu to draw the figures and give the experiments their controls.{}
> This notebook needs the package `acbook`, which comes with the kit. If you have only this file,
> get the kit from the page "Run it yourself" of the book's site."""
MODEL_NOTE = " Then change [the model](#{}), and run all again."


class LinkTarget(NamedTuple):
    url: str
    text: str


def build_edition(root: Path, solutions: bool = True) -> dict[str, NotebookNode]:
    """Return ``{filename: notebook}`` for every page. An unresolved reference is left unchanged."""
    targets: dict[str, LinkTarget] = {}
    pages = [PageConverter(root, docname, targets, solutions) for docname in list_docnames(root)]
    for page, next_page in pairwise(pages):
        page.add_markdown(f"---\n\nNext: [{next_page.title}]({next_page.filename})")
    return {page.filename: page.build_notebook() for page in pages}


def list_docnames(root: Path) -> list[str]:
    front_page = parse_toc_yaml(root / "_toc.yml").root
    return [front_page.docname, *front_page.child_files()]


class PageConverter:
    """Converts one page, and adds its labels to ``targets``, which all pages share."""

    def __init__(self, root: Path, docname: str, targets: dict[str, LinkTarget], solutions: bool) -> None:
        self.root, self.targets, self.title = root, targets, ""
        self.filename, self.chapter_number = f"{Path(docname).name}.ipynb", get_chapter_number(docname)
        self.cells: list[NotebookNode] = []
        self.counters: Counter[str] = Counter()
        self.pending_labels: list[str] = []  # assigned to the next cell
        self.in_prose = self.in_solution = False
        if (path := root / f"{docname}.md").exists():
            notebook = new_notebook(cells=[new_markdown_cell(path.read_text("utf8"))])
        else:
            notebook = nbformat.read(path.with_suffix(".ipynb"), 4)
        if not solutions:
            remove_solutions(notebook)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                self.convert_code(cell.source, cell.metadata.get("tags", []))
            else:
                self.convert_markdown(cell.source)

    def build_notebook(self) -> NotebookNode:
        cells = list(self.cells)
        if any(cell.cell_type == "code" for cell in cells):
            model_label = f"{self.filename}#model"
            note = RUN_ALL_NOTE.format(MODEL_NOTE.format(model_label) if model_label in self.targets else "")
            cells.insert(1, new_markdown_cell(note, id="run-all"))
        for cell in cells:
            if cell.cell_type == "markdown":
                cell.source = REFERENCE.sub(self.resolve_reference, cell.source)
        return new_notebook(cells=cells, metadata=METADATA)

    def resolve_reference(self, match: re.Match[str]) -> str:
        if match["url"]:
            label = match["url"].removeprefix("#").replace(".md", ".ipynb")
            target = self.targets.get(label) or self.targets.get(f"{self.filename}#{label}")
            return f"]({target.url})" if target else match[0]
        if match["code"] or not (target := self.targets.get(match["label"].lstrip("~"))):
            return match[0]
        return f"[{match['text'] or target.text}]({target.url})"

    def allocate_number(self, kind: str) -> str:
        self.counters[kind] += 1
        prefix = "" if self.chapter_number is None else f"{self.chapter_number}."
        return f"{prefix}{self.counters[kind]}"

    def add_cell(self, cell: NotebookNode, *new_labels: str | None, text: str = "") -> None:
        """Append ``cell`` as the target of ``new_labels``. ``text`` is the default text of a link to it."""
        labels = [*self.pending_labels, *filter(None, new_labels)]
        self.pending_labels, self.in_prose = [], False
        if self.in_solution:  # one <details> cell, since Shift+Enter expands a collapsed range of cells
            self.cells[-1].source += f"\n\n{cell.source}"
        else:  # an id made from the label is stable, so links from a reader's older copies stay valid
            cell.id = re.sub(r"[^A-Za-z0-9]+", "-", labels[0].rpartition("#")[2])[:64] if labels else ""
            if not cell.id or any(other.id == cell.id for other in self.cells):
                cell.id = f"cell-{len(self.cells)}"
            self.cells.append(cell)
        url = f"{self.filename}#cell-id={self.cells[-1].id}" if len(self.cells) > 1 else self.filename
        for label in labels:
            self.targets.setdefault(label, LinkTarget(url, text))

    def add_markdown(self, source: str, *labels: str | None, text: str = "") -> None:
        self.add_cell(new_markdown_cell(source), *labels, text=text)
        self.cells[-1].source = EQUATION_LABEL.sub(self.number_equation, self.cells[-1].source)

    def add_box(self, colour: str, content: str, label: str | None = None, text: str = "") -> None:
        style = f"border-left: 4px solid {COLOURS[colour]}; padding-left: 1em"
        self.add_markdown(f'<div style="{style}">\n\n{content}\n\n</div>', label, text=text)

    def number_equation(self, match: re.Match[str]) -> str:
        number = self.allocate_number("equation")
        self.targets[match[1]] = LinkTarget(f"{self.filename}#cell-id={self.cells[-1].id}", f"({number})")
        return rf"\tag{{{number}}} $$"

    def convert_code(self, source: str, tags: list[str]) -> None:
        if self.in_solution:
            self.add_markdown(f"```python\n{source}\n```")
        elif "hide-input" in tags:
            self.add_cell(
                new_code_cell(HIDDEN_CODE_HEADER + source, metadata={"jupyter": {"source_hidden": True}})
            )
        else:
            self.add_cell(new_code_cell(source), f"{self.filename}#model" if "model" in tags else None)

    def convert_markdown(self, text: str) -> None:
        self.in_prose, lines = False, text.splitlines()
        for token in PARSER.parse(text):
            if token.level or not token.map:
                continue
            source = "\n".join(lines[slice(*token.map)]).rstrip()
            if token.type == "myst_target":
                self.pending_labels.append(token.content)
            elif token.type == "heading_open":
                self.convert_heading(source)
            elif token.type.endswith("fence") and token.info.startswith("{"):
                name, _, title = token.info[1:].partition("}")
                self.convert_directive(name, title.strip(), token.content)
                self.in_prose = False
            elif self.in_prose and not self.pending_labels and not EQUATION_LABEL.search(source):
                self.cells[-1].source += f"\n\n{source}"
            else:
                self.add_markdown(source)
                self.in_prose = True

    def convert_heading(self, source: str) -> None:
        marker, _, title = source.partition(" ")
        labels = [f"{self.filename}#{default_slugify(re.sub(r'[$].*?[$]', '', title))}"]
        if marker == "#":
            self.title = title if self.chapter_number is None else f"{self.chapter_number}. {title}"
            source, labels = f"# {self.title}", [*labels, self.filename]
        self.add_markdown(source, *labels, text=title)

    def convert_directive(self, name: str, title: str, content: str) -> None:
        options = re.findall(r"\A(?::[\w-]+:.*\n)*", content)[0]
        label = "".join(re.findall(r"(?m)^:(?:label|name): *(\S+)", options)[:1])
        body, suffix = content.removeprefix(options).strip(), f" ({title})" if title else ""
        if name == "prf:proof":
            self.add_box("neutral", f"*Proof.* {body}\n\n∎")
        elif name.startswith("prf:"):
            kind = name.removeprefix("prf:").title()
            text = kind if ":nonumber:" in options else f"{kind} {self.allocate_number(kind)}"
            self.add_box("actor", f"**{text}{suffix}**\n\n{body}", label, text)
        elif name in ("exercise", "exercise-start"):
            kind = get_exercise_kind(label)
            text = f"{kind} {self.allocate_number('exercise')}"
            suffix = f": {title}" if title and kind == "Problem" else suffix
            self.add_markdown(f"### {text}{suffix}", label, text=text)
            self.convert_markdown(body)
        elif name.startswith("solution"):
            if name != "solution-end":
                self.add_markdown("<details><summary><b>Solution</b></summary>", label, text="Solution")
                self.in_solution = True
                self.convert_markdown(body)
            if name != "solution-start":
                self.add_markdown("</details>")
                self.in_solution = False
        elif name == "eval-rst":
            for qualified_name, entry in render_api_entries(content):
                self.add_markdown(entry, qualified_name, text=f"`{qualified_name.rpartition('.')[2]}`")
        elif name == "bibliography":
            for key, entry in render_bibliography(self.root / "book" / "references.bib"):
                self.add_markdown(entry, f"{self.filename}#{key}")
        elif name in ("table", "only"):
            self.convert_markdown(body)
        elif name not in ("raw", "exercise-end"):  # an admonition
            self.add_box("neutral", f"**{title or name.title()}**\n\n{body}", label, title)
