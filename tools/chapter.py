"""Edit a chapter as text, and preview it without building the book. See docs/chapters.md."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jupytext
import nbformat
from nbclient.exceptions import CellExecutionError

from book._ext import execution
from book._ext.edition import METADATA
from tools import preview
from tools.chapter_mutations import MUTATION_DIRECTORY, ROOT, load_edits


def write_chapter(notebook: nbformat.NotebookNode, path: Path) -> None:
    """Write the committed form: plain-text outputs, sequential cell ids, and no metadata but tags."""
    notebook.metadata, notebook.nbformat_minor = METADATA, 5
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        for output in cell.get("outputs", []):
            if "data" in output:
                output.data, output.metadata = {"text/plain": output.data["text/plain"]}, {}
    nbformat.write(notebook, path)


def print_text(chapter: Path) -> None:
    """Print a chapter as MyST text."""
    print(jupytext.writes(nbformat.read(chapter, 4), "md:myst"))


def refresh_outputs(chapters: list[Path]) -> None:
    """Refresh the outputs stored in chapters."""
    for chapter in chapters:
        execution.update_record(ROOT, chapter.resolve())
        write_chapter(execution.read_with_outputs(ROOT, chapter), chapter)


def run_ruff(*arguments: str | Path) -> int:
    return subprocess.call(
        [sys.executable, "-m", "ruff", "-q", "--config", ROOT / "book/ruff.toml", *arguments]
    )


def save_draft(draft: Path, force: bool, no_preview: bool) -> bool:
    """Execute a draft and save it as book/<its name>.ipynb; then build, check and screenshot its page."""
    root = ROOT / "_build" / "preview" / draft.stem
    chapter = root / "book" / f"{draft.stem}.ipynb"
    chapter.parent.mkdir(parents=True, exist_ok=True)
    write_chapter(jupytext.read(draft, fmt="md:myst" if draft.suffix == ".md" else None), chapter)
    run_ruff("check", "--select=I,F401", "--fix-only", chapter)
    run_ruff("format", chapter)
    lint_status = run_ruff("check", "--output-format=concise", chapter)
    if force:
        execution.get_record_path(root, chapter).unlink(missing_ok=True)
    try:
        execution.update_record(root, chapter, draft=no_preview)
    except CellExecutionError as error:
        sys.exit(str(error))
    write_chapter(execution.read_with_outputs(root, chapter), ROOT / "book" / chapter.name)
    outputs = execution.get_outputs(execution.read_with_outputs(root, chapter))
    print(*(output.get("text", "") for output in outputs), sep="", end="")
    print(f"Stored book/{chapter.name}. It ran in {execution.read_record(root, chapter)['seconds']:.0f} s.")
    preview.save_figures(outputs, image_directory := root / "shots")
    errors = [] if no_preview else preview.build_page(root, chapter)
    errors += [] if no_preview else preview.inspect_page(root, chapter, image_directory)
    print(*(f"FAULT {error}" for error in errors), *sorted(image_directory.iterdir()), sep="\n")
    return bool(errors or lint_status)


def run_edits(chapter: Path, name_filter: str) -> bool:
    """Execute a chapter with each of its edits, as in a live kernel, and save the figures."""
    if not (edits := [edit for edit in load_edits(chapter) if name_filter in edit.name]):
        sys.exit(f"{MUTATION_DIRECTORY / chapter.stem}.toml has no edit whose name contains {name_filter!r}.")
    has_failed = False
    for edit in edits:
        print(f"== {edit.name}")
        notebook = edit.build_notebook()
        try:
            execution.execute_notebook(notebook, chapter.parent, live=True, ACBOOK_BUILD="draft")
        except CellExecutionError as error:
            print(f"FAULT {error}")
            has_failed = True
        outputs = execution.get_outputs(notebook)
        lines = "".join(output.get("text", "") for output in outputs).splitlines()
        image_directory = (
            ROOT / "_build" / "preview" / chapter.stem / "edits" / re.sub(r"\W+", "-", edit.name)
        )
        preview.save_figures(outputs, image_directory)
        print(*(line for line in lines if line[:1] != "✓" or "too close" in line), sep="\n")
        print(*sorted(image_directory.iterdir()), sep="\n")
    return has_failed


def main() -> bool | None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    handlers: dict[str, Callable[..., bool | None]]
    handlers = {"text": print_text, "outputs": refresh_outputs, "save": save_draft, "edits": run_edits}
    commands = {name: subparsers.add_parser(name, help=handler.__doc__) for name, handler in handlers.items()}
    commands["text"].add_argument("chapter", type=Path)
    commands["outputs"].add_argument("chapters", type=Path, nargs="+")
    commands["save"].add_argument("draft", type=Path, help="MyST text, or a notebook")
    commands["save"].add_argument(
        "--force", action="store_true", help="execute it even if its code is unchanged"
    )
    commands["save"].add_argument(
        "--no-preview", action="store_true", help="render a few frames, and no page"
    )
    commands["edits"].add_argument("chapter", type=Path)
    commands["edits"].add_argument("name_filter", nargs="?", default="", help="part of an edit's name")
    arguments = vars(parser.parse_args())
    return handlers[arguments.pop("command")](**arguments)


if __name__ == "__main__":
    sys.exit(main())
