"""The book's reference pages are consistent with the chapters and the package."""

import ast
import re
import unicodedata
from operator import attrgetter
from pathlib import Path

import nbformat
import numpy as np
import pytest

import acbook as ac
from acbook import diagnosis, notebook
from acbook._compiler.tracing.functions import FUNCTIONS
from acbook._compiler.tracing.scalar import UFUNCS

BOOK = Path(__file__).resolve().parents[2] / "book"
CHAPTERS = {int(page.stem[:2]): page for page in BOOK.glob("[0-9]*.ipynb")} | {"P": BOOK / "primer.ipynb"}


def read_source(page):
    if page.suffix == ".md":
        return page.read_text("utf8")
    return "\n".join(cell.source for cell in nbformat.read(page, 4).cells)


def find_labels(page):
    """Return the labels of a page and of its results, its exercises and its equations."""
    return re.findall(r"(?m)^(?::label: |\$\$ \(|\((?=[\w-]+\)=))([\w-]+)", read_source(page))


def run_examples(page):
    """Execute the page's Python blocks in order, and return their namespace."""
    namespace = {}
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", read_source(page))), namespace)
    return namespace


def get_sort_key(term):
    """Return the ASCII letters of ``term`` in lower case, without accents."""
    return re.sub("[^a-z]", "", unicodedata.normalize("NFD", term.casefold()))


def test_api_page_lists_every_public_name():
    listed_names = set(re.findall(r"(?m)^\.\. \S+:: (?:\w+\.)*(\w+)", read_source(BOOK / "api.md")))
    assert {*ac.__all__, *diagnosis.__all__, *notebook.__all__} - listed_names == set()


def test_api_page_lists_exactly_the_functions_that_the_tracer_supports():
    table = re.search(r"(?s)Functions of `np`(.*?):::", read_source(BOOK / "api.md"))[1]
    listed_functions = {attrgetter(name)(np) for name in re.findall(r"`([\w.]+)`", table)}
    assert listed_functions == {*UFUNCS, *FUNCTIONS, np.matmul, np.shape}  # TracedArray handles the last two


def test_api_page_rule_converges_to_the_true_values():
    namespace = run_examples(BOOK / "api.md")
    values = ac.evaluate(namespace["mdp"], namespace["policy"], 0).v
    np.testing.assert_allclose(namespace["equilibrium"], np.tile(values, 2))
    np.testing.assert_allclose(namespace["final_w"].mean(axis=0), values, rtol=0.01)


def test_every_bibliography_entry_is_cited():
    pages = "".join(read_source(page) for page in [*BOOK.glob("*.md"), *BOOK.glob("*.ipynb")])
    keys = re.findall(r"(?m)^@\w+\{(\w+),", (BOOK / "references.bib").read_text("utf8"))
    assert set(keys) == set(re.findall(r"references\.md#(\w+)", pages))


def test_toc_lists_every_chapter():
    listed_names = re.findall(r"file: book/(\S+)", (BOOK.parent / "_toc.yml").read_text("utf8"))
    assert {page.stem for page in CHAPTERS.values()} - set(listed_names) == set()


def test_dependency_map_has_every_chapter_that_a_proof_cites():
    results = ast.literal_eval(re.search(r"(?ms)^RESULTS = (.*?^\})", read_source(BOOK / "results.ipynb"))[1])
    assert set(results) == set(CHAPTERS) - {0}
    chapter_by_label = {label: number for number, page in CHAPTERS.items() for label in find_labels(page)}
    for number, (_, main, other) in results.items():
        proofs = "".join(re.findall(r"(?s)\{prf:proof\}(.*?)\n:::", read_source(CHAPTERS[number])))
        cited = {chapter_by_label[label] for label in re.findall(r"(?:\}`|\]\(#)([\w-]+)", proofs)}
        assert cited - {0, number} <= {*main, *other}, number


def test_results_page_lists_every_proposition_and_theorem():
    listed_labels = set(re.findall(r"<([\w-]+)>`", read_source(BOOK / "results.ipynb")))
    labels = {label for page in CHAPTERS.values() for label in find_labels(page)}
    results = {label for label in labels if label.startswith(("prop-", "thm-"))}
    assert results - listed_labels == {"prop-equal-steps"}  # it shares the row of thm-equal-steps-sampled


def test_teachers_page_lists_every_problem_with_its_difficulty():
    listed_problems = set(re.findall(r"`(problem-[\w-]+)` \((\w+)", read_source(BOOK / "teachers.md")))
    chapters = "\n".join(map(read_source, CHAPTERS.values()))
    problems = re.findall(r"\((\w+)\)\n:label: (problem-[\w-]+)", chapters)
    assert listed_problems == {(label, difficulty) for difficulty, label in problems}


def test_glossary_entries_are_sorted_and_link_to_a_definition():
    entries = re.findall(r"(?ms)^### (.*?)\n(.*?)(?=^#|\Z)", read_source(BOOK / "glossary.md"))
    terms = [get_sort_key(term) for term, _ in entries]
    assert terms and terms == sorted(set(terms))
    for term, body in entries:
        assert re.search(r"(?m)^- \*\*Defined in:\*\* .*(\]\(|\}`)", body), term
        assert "Also called" not in body or body.startswith("\n*Also called:* "), term


def test_large_ensembles_example_runs():
    pytest.importorskip("llvmlite")
    assert run_examples(BOOK / "large-ensembles.md")["out"].t[-1] == 5000
