"""The manual's recipes print their documented output, and it names every function."""

import doctest
from pathlib import Path

from acbook import theory

PAGE = Path(__file__).parents[2] / "docs" / "theory.md"


def test_recipes_print_their_documented_output():
    failed, attempted = doctest.testfile(str(PAGE), module_relative=False, encoding="utf8")
    assert attempted and not failed


def test_the_page_names_every_function():
    text = PAGE.read_text("utf8")
    assert [name for name in theory.__all__ if name.islower() and f"`{name}" not in text] == []
