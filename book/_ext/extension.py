"""The Sphinx extension. It executes the chapters and writes their figures and experiments into the pages."""

import os
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path

import nbformat
from acbook.notebook import SEED
from acbook.notebook.figures import PAGE_MIME
from book._ext import execution, figure_html, latex, navigation, numbering, search
from book._ext.edition import build_edition
from book._ext.kit import write_kit
from book._ext.solutions import remove_solutions
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.errors import SphinxError
from sphinx.util import logging
from sphinxcontrib.bibtex.plugin import register_plugin
from sphinxcontrib.bibtex.style.referencing import BracketStyle
from sphinxcontrib.bibtex.style.referencing.author_year import AuthorYearReferenceStyle

# A citation is written as a link, so that Jupyter renders it too: [Sutton (1988)](references.md#key).
CITATION = re.compile(r"\[[^\[\]]+\]\(references\.md#([^)\s]+)\)")
CITATION_ROLE = r"{cite:t}`\1`"
logger = logging.getLogger(__name__)
build_cached_edition = cache(build_edition)


@dataclass
class RoundBracketStyle(AuthorYearReferenceStyle):
    bracket_textual: BracketStyle = field(default_factory=lambda: BracketStyle("(", ")"))
    bracket_parenthetical: BracketStyle = field(default_factory=lambda: BracketStyle("(", ")"))


def find_chapters(app: Sphinx, docnames: Iterable[str]) -> list[Path]:
    paths = (Path(app.env.doc2path(docname)) for docname in sorted(docnames))
    return [path for path in paths if path.suffix == ".ipynb"]


def load_chapter(app: Sphinx, chapter: Path) -> NotebookNode:
    notebook = execution.read_with_outputs(app.srcdir, chapter)
    if not app.config.book_solutions:
        remove_solutions(notebook)
    return notebook


def execute_chapters(app: Sphinx, _env: object, docnames: list[str]) -> None:
    def execute_chapter(chapter: Path) -> None:
        try:
            if execution.update_record(app.srcdir, chapter):
                logger.info(f"ran {chapter.name}")
        except CellExecutionError as error:
            raise SphinxError(f"{chapter.name} failed. {error}") from None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        list(pool.map(execute_chapter, find_chapters(app, docnames)))


def preprocess_source(app: Sphinx, docname: str, source: list[str]) -> None:
    """Convert citation links to roles, and insert a chapter's outputs with its figures as HTML."""
    if not (chapters := find_chapters(app, [docname])):
        source[0] = CITATION.sub(CITATION_ROLE, source[0])
        return
    for path in execution.find_package_files(app.srcdir):
        app.env.note_dependency(str(path))
    notebook, experiment_numbers = load_chapter(app, chapters[0]), count(1)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = CITATION.sub(CITATION_ROLE, cell.source)
        for index, output in enumerate(cell.get("outputs", [])):
            if figure := output.get("data", {}).pop(PAGE_MIME, None):
                element_id = f"experiment-{next(experiment_numbers)}" if "frames" in figure else ""
                output.data["text/html"] = figure_html.render_figure(figure, element_id, docname)
                if app.builder.format == "latex" and "frames" in figure:
                    caption = {"text/plain": latex.format_settings(figure)}
                    cell.outputs.insert(index + 1, nbformat.v4.new_output("display_data", caption))
    source[0] = nbformat.writes(notebook)


def update_page_context(app: Sphinx, docname: str, _template: str, context: dict, doctree: object) -> None:
    """Add a chapter's links and the Print button. Remove Thebe, whose script Jupyter Book declares twice."""
    if doctree and find_chapters(app, [docname]):
        filename = f"{Path(docname).name}.ipynb"
        notebook = build_cached_edition(app.srcdir, app.config.book_solutions)[filename]
        links = navigation.render_links(filename, notebook, context["body"])
        context["body"] = context["body"].replace("</h1>", f"</h1>{links}", 1)
    print_button = {"javascript": "window.print()", "tooltip": "Print", "icon": "fas fa-print"}
    context["header_buttons"].append({"type": "javascript", **print_button})
    for assets in (context["script_files"], context["css_files"]):
        assets[:] = [
            asset for asset in assets if "thebe" not in f"{asset.filename}{asset.attributes}".lower()
        ]


def write_site_files(app: Sphinx, error: Exception | None) -> None:
    """Write the kit, the search index and the frames, and log each chapter's execution time."""
    if error or app.builder.format != "html":
        return
    if "book/running" in app.env.found_docs:  # a single-chapter preview needs no kit
        write_kit(app.srcdir, build_cached_edition(app.srcdir, app.config.book_solutions), app.outdir)
    search.write_index(app.outdir, sorted(app.env.found_docs))
    frame_directory = app.outdir / figure_html.FRAME_DIRECTORY
    for directory in (app.outdir / "_sources", frame_directory):
        shutil.rmtree(directory, ignore_errors=True)
    frame_directory.mkdir()
    logger.info("Each chapter's last execution time, with all its frames:")
    for chapter in find_chapters(app, app.env.found_docs):
        logger.info(f"  {chapter.stem:<24}{execution.read_record(app.srcdir, chapter)['seconds']:6.1f} s")
        for output in execution.get_outputs(load_chapter(app, chapter)):
            if figure := output.get("data", {}).get(PAGE_MIME):
                figure_html.write_images(figure, frame_directory)


def escape_pipes(
    _app: Sphinx, _kind: str, name: str, _object: object, _options: object, lines: list[str]
) -> None:
    """A rule's docstring is plain text, because chapters list it, so ``|x|`` is not a substitution."""
    if name.startswith("acbook.rules."):
        lines[:] = [line.replace("|", r"\|") for line in lines]


def setup(app: Sphinx) -> dict[str, bool]:
    app.setup_extension("sphinx.ext.autodoc")
    register_plugin("sphinxcontrib.bibtex.style.referencing", "author_year_round", RoundBracketStyle)
    navigation.get_repository_url()  # validates the URL before any chapter is executed
    app.add_config_value("book_solutions", os.environ.get("ACBOOK_SOLUTIONS") != "no", "env")
    app.add_config_value("book_seed", SEED, "env")
    app.connect("config-inited", latex.select_document_class, priority=900)
    app.connect("builder-inited", search.disable_sphinx_search)
    app.connect("env-before-read-docs", execute_chapters)
    app.connect("source-read", preprocess_source)
    app.connect("autodoc-process-docstring", escape_pipes)
    app.connect("doctree-read", numbering.letter_nested_lists)
    app.connect("env-get-updated", numbering.assign_numbers, priority=900)
    app.connect("doctree-resolved", numbering.relabel_problems)
    app.connect("doctree-resolved", latex.transform_doctree)
    app.connect("html-page-context", update_page_context, priority=900)
    app.connect("build-finished", write_site_files)
    return {"parallel_read_safe": True}
