"""Load the edits that a chapter must tolerate and the faults that it must detect. See docs/chapters.md."""

import tomllib
from pathlib import Path
from typing import NamedTuple

import nbformat
from nbformat import NotebookNode

from book._ext.execution import get_code_cells

ROOT = Path(__file__).resolve().parents[1]
MUTATION_DIRECTORY = ROOT / "tests" / "book" / "chapters"


class Edit(NamedTuple):
    chapter: Path
    name: str
    replace: list[tuple[str, str]]

    def build_notebook(self) -> NotebookNode:
        notebook = read_code(self.chapter)
        model_cell = get_model_cell(notebook)
        for old, new in self.replace:
            replace_once([model_cell] if old in model_cell.source else get_visible_cells(notebook), old, new)
        return notebook


class Fault(NamedTuple):
    chapter: Path  # the chapter whose checks must detect it
    name: str
    right: str
    wrong: str
    file: str | None = None  # a path under acbook/, or None for a fault in the chapter's own code

    def inject_fault(self) -> tuple[NotebookNode, dict[str, str]]:
        """Return the chapter's code, and ``{path: new source}`` for the package file that changes, if any."""
        notebook = read_code(self.chapter)
        if not self.file:
            replace_once(notebook.cells, self.right, self.wrong)
            return notebook, {}
        module = NotebookNode(source=(ROOT / "acbook" / self.file).read_text("utf8"))
        replace_once([module], self.right, self.wrong)
        return notebook, {self.file: module.source}


def read_code(chapter: Path) -> NotebookNode:
    """Return a notebook of the chapter's code cells, without outputs."""
    notebook = nbformat.read(chapter, 4)
    notebook.cells = get_code_cells(notebook)
    for cell in notebook.cells:
        cell.outputs = []
    return notebook


def get_visible_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in get_code_cells(notebook) if "hide-input" not in cell.metadata.get("tags", [])]


def get_model_cell(notebook: NotebookNode) -> NotebookNode:
    cells = [cell for cell in notebook.cells if "model" in cell.metadata.get("tags", [])]
    if (tags := [cell.metadata.tags for cell in cells]) != [["model"]]:
        raise ValueError(f"A chapter needs one cell with the tag 'model' and no other tag; got {tags}.")
    return cells[0]


def replace_once(cells: list[NotebookNode], old: str, new: str) -> None:
    if (count := sum(cell.source.count(old) for cell in cells)) != 1:
        raise ValueError(f"{old!r} must occur exactly once, and occurs {count} times.")
    for cell in cells:
        cell.source = cell.source.replace(old, new)


def read_entries(path: Path, kind: str) -> list[dict]:
    return tomllib.loads(path.read_text("utf8")).get(kind, []) if path.exists() else []


def load_edits(chapter: Path) -> list[Edit]:
    entries = read_entries(MUTATION_DIRECTORY / f"{chapter.stem}.toml", "edit")
    return [Edit(chapter, **entry) for entry in entries]


def load_faults() -> list[Fault]:
    """Return every fault. Its ``chapter`` key, or else its TOML file's stem, is a prefix of its chapter."""
    faults = []
    for path in sorted(MUTATION_DIRECTORY.glob("*.toml")):
        for entry in read_entries(path, "fault"):
            (chapter,) = ROOT.glob(f"book/{entry.pop('chapter', path.stem)}*.ipynb")
            faults.append(Fault(chapter, **entry))
    return faults
