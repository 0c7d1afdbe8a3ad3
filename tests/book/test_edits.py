"""A reader can edit a chapter's model and update rules, and run it to the end."""

import ast

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook

from book._ext.execution import execute_notebook
from book._ext.solutions import remove_solutions
from tools.chapter import write_chapter
from tools.chapter_mutations import ROOT, Edit, get_model_cell, get_visible_cells, load_edits, read_code

CHAPTERS = sorted([*ROOT.glob("book/[0-9]*.ipynb"), ROOT / "book/primer.ipynb"])
EDITS = [edit for chapter in CHAPTERS for edit in load_edits(chapter)]
parametrize_chapters = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.stem)


@parametrize_chapters
def test_chapter_has_a_visible_model_cell_that_an_edit_changes(chapter):
    original_source = get_model_cell(read_code(chapter)).source
    assert any(
        get_model_cell(edit.build_notebook()).source != original_source for edit in load_edits(chapter)
    )


def find_visible_rules(notebook):
    """Return the source, without comments, of each function of ``p, x, alpha, beta`` in a visible cell."""
    nodes = (node for cell in get_visible_cells(notebook) for node in ast.walk(ast.parse(cell.source)))
    return {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and [argument.arg for argument in node.args.args[:4]] == ["p", "x", "alpha", "beta"]
    }


@parametrize_chapters
def test_every_visible_rule_is_changed_by_an_edit(chapter):
    remove_solutions(notebook := nbformat.read(chapter, 4))
    unchanged_rules = find_visible_rules(notebook)
    for edit in load_edits(chapter):
        unchanged_rules &= find_visible_rules(edit.build_notebook())
    assert [source.partition("(")[0] for source in unchanged_rules] == []


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: f"{edit.chapter.stem}: {edit.name}")
def test_edited_chapter_runs_to_its_end(edit):
    notebook = edit.build_notebook()
    execute_notebook(notebook, edit.chapter.parent, live=True)  # like Run All, renders one frame per figure
    assert all(cell.execution_count for cell in notebook.cells)


def test_edit_matches_the_model_cell_first_and_never_a_hidden_cell(tmp_path):
    sources = {"a = 1": ["model"], "b = 1": [], "c = 1": ["hide-input"]}
    cells = [new_code_cell(source, metadata={"tags": tags}) for source, tags in sources.items()]
    write_chapter(new_notebook(cells=cells), chapter := tmp_path / "one.ipynb")
    notebook = Edit(chapter, "visible", [("= 1", "= 2"), ("b =", "d =")]).build_notebook()
    assert [cell.source for cell in notebook.cells] == ["a = 2", "d = 1", "c = 1"]
    with pytest.raises(ValueError, match="occurs 0 times"):
        Edit(chapter, "hidden", [("c =", "d =")]).build_notebook()


def test_failed_example_raises_except_in_a_live_kernel(tmp_path):
    source = "from acbook.notebook import check_example\ncheck_example('J', 2, 1)"
    execute_notebook(notebook := new_notebook(cells=[new_code_cell(source)]), tmp_path, live=True)
    assert notebook.cells[0].outputs[0].text.startswith("≠ J: true of the book's numbers")
    with pytest.raises(CellExecutionError, match="got 2, expected 1"):
        execute_notebook(notebook, tmp_path)
