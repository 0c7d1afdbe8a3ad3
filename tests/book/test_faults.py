"""``make faults`` is too slow for every change, so these tests check that each fault can be injected."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tools.chapter_mutations import Fault, load_faults, read_code
from tools.faults import run_chapter_faults


@pytest.mark.parametrize("fault", load_faults(), ids=lambda fault: fault.name)
def test_fault_matches_exactly_once(fault):
    notebook, package_sources = fault.inject_fault()
    assert package_sources or notebook != read_code(fault.chapter)


def test_fault_is_caught_only_by_an_assertion_that_passes_without_it(tmp_path, capsys):
    chapter = tmp_path / "one.ipynb"
    sources = ["x, unused = 1, 2", "assert x == 1, 'x is one'"]
    nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), chapter)
    replacements = {"caught": ("1, 2", "5, 2"), "MISSED": ("1, 2", "1, 3"), "CRASHED": ("1, 2", "1")}
    replacements["NOT INJECTED"] = ("absent", "")
    assert run_chapter_faults([Fault(chapter, status, *pair) for status, pair in replacements.items()]) == 1
    stdout = capsys.readouterr().out
    assert all(f"{status}: {status}" in stdout for status in replacements)

    nbformat.write(new_notebook(cells=[new_code_cell("assert 1 == 2")]), chapter)
    assert run_chapter_faults([Fault(chapter, "already failing", "2", "3")]) == 0
