"""The chapters as committed, and the build that runs them."""

import os
import re
import subprocess
import sys

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from acbook.notebook.figures import PAGE_MIME
from book._ext.edition import list_docnames
from book._ext.execution import get_code_cells, read_record, update_record
from book._ext.solutions import remove_solutions
from tools.browser_checks import find_page_errors, open_page
from tools.chapter import write_chapter
from tools.chapter_mutations import ROOT
from tools.preview import build_page

parametrize_chapters = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("book/*.ipynb")), ids=lambda path: path.stem
)

EXPERIMENT = """
from acbook.notebook import Slider, explore, panels
ax, slope = panels(), 1
ax.set(xlim=(0, 1), ylim=(0, 9))
def draw_line(ax, k):
    ax.plot([0, 1], [0, {height}])
    return "<b>caption</b>"
explore(draw_line, ax, alt='A "line" <i>.', k=Slider("<u>k</u>", range(9)))
"""


def create_chapter(root, *cells):
    (root / "book").mkdir(exist_ok=True)
    write_chapter(new_notebook(cells=list(cells)), root / "book/one.ipynb")
    return root / "book/one.ipynb"


@parametrize_chapters
def test_chapter_is_listed_and_stores_only_plain_text(path):
    assert f"book/{path.stem}" in list_docnames(ROOT)
    for cell in get_code_cells(nbformat.read(path, 4)):
        assert cell.execution_count, "nbval compares only cells that have been run; use `make outputs`"
        assert all(out.get("name") == "stdout" or list(out.data) == ["text/plain"] for out in cell.outputs)


@parametrize_chapters
def test_every_experiment_is_verified_after_the_last_cell(book_site, path):
    update_record(ROOT, path)  # verifies the controls, unless the build's record is current
    html = (book_site / f"book/{path.stem}.html").read_text("utf8")
    assert read_record(ROOT, path)["experiment_count"] == html.count("data-experiment=")


@parametrize_chapters
def test_removing_solutions_preserves_exercises_and_headings(path):
    notebook = nbformat.read(path, 4)
    before = "\n".join(cell.source for cell in notebook.cells)
    remove_solutions(notebook)
    after = "\n".join(cell.source for cell in notebook.cells)
    assert not re.search(r"\{solution(-start|-end)?\}", after)
    for pattern in (r"\{exercise", r"(?m)^## "):
        assert len(re.findall(pattern, after)) == len(re.findall(pattern, before))


@pytest.mark.parametrize(
    ("height", "later_source", "message"),
    [
        ("1 / (k - 5)", "", "ZeroDivisionError"),
        ("slope * k + 1 if k < 8 else slope.real", "slope = [1]", "TypeError|AttributeError"),
        ("slope * k + slope", "slope = 2", "a later cell overwrote a name"),
    ],
)
def test_broken_experiment_fails_the_build(tmp_path, height, later_source, message):
    path = create_chapter(
        tmp_path, new_code_cell(EXPERIMENT.format(height=height)), new_code_cell(later_source)
    )
    with pytest.raises(CellExecutionError, match=message):
        update_record(tmp_path, path)


def test_draft_renders_few_frames_and_does_not_satisfy_a_full_build(tmp_path):
    path = create_chapter(tmp_path, new_code_cell(EXPERIMENT.format(height="k")))
    for draft, frame_count in [(True, 3), (False, 9)]:
        assert update_record(tmp_path, path, draft)
        figure = read_record(tmp_path, path)["outputs"][0][0]["data"][PAGE_MIME]
        assert sum(map(bool, figure["frames"])) == frame_count
    assert not update_record(tmp_path, path, draft=True)


def test_record_is_invalidated_only_by_code_or_package_changes(tmp_path):
    assert update_record(tmp_path, create_chapter(tmp_path, new_code_cell("1")))
    assert not update_record(
        tmp_path, create_chapter(tmp_path, new_markdown_cell("Prose."), new_code_cell("1"))
    )
    assert update_record(tmp_path, path := create_chapter(tmp_path, new_code_cell("2")))
    (tmp_path / "acbook").mkdir()
    (tmp_path / "acbook/new.py").write_text("changed = True")
    assert update_record(tmp_path, path)


def test_browser_checks_detect_page_errors(browser, tmp_path):
    long_sum = " + ".join("abcdefghijklmnopqrstuvwxyz")
    path = create_chapter(
        tmp_path,
        new_markdown_cell('# One\n\n$\\nosuchmacro$\n\n<div style="width: 900px">wide</div>'),
        new_markdown_cell(f"$$\n{long_sum}\n$$\n\n$$\nfits\n$$"),
        new_code_cell(EXPERIMENT.format(height="1")),
    )
    assert build_page(tmp_path, path) == []
    html = tmp_path / "_build/html"
    errors = "\n".join(find_page_errors(browser, html / "book/one.html"))
    assert "TeX error" in errors
    assert "'<u>k</u>' changes nothing" in errors
    assert "wide on a phone" in errors
    assert re.findall("a formula needs .*: (.*)", errors) == [long_sum]
    page, _ = open_page(browser, html / "book/one.html")
    assert page.locator(".ac-experiment :is(b, i, u)").count() == 0
    assert page.locator(".ac-caption").text_content() == "<b>caption</b>"
    assert page.locator(".ac-panels").get_attribute("aria-label") == 'A "line" <i>.'


def test_seed_is_read_from_the_environment():
    command = [sys.executable, "-c", "from acbook.notebook import SEED; print(SEED)"]
    assert subprocess.check_output(command, env=os.environ | {"ACBOOK_SEED": "7"}, text=True) == "7\n"
