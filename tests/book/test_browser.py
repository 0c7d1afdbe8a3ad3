"""Every page of the built book, opened from file:// with no network."""

import pytest
from playwright.sync_api import expect

from book._ext.edition import list_docnames
from tools.browser_checks import find_page_errors, open_page
from tools.chapter_mutations import ROOT


@pytest.mark.parametrize("docname", [*list_docnames(ROOT), "genindex", "search"])
def test_page_works_offline(browser, book_site, docname):
    assert find_page_errors(browser, book_site / f"{docname}.html") == []


def test_front_page_experiment_fits_the_first_laptop_screen(browser, book_site):
    page, _ = open_page(browser, book_site / "book/index.html")
    page.set_viewport_size({"width": 1280, "height": 720})  # a 1280x800 screen less the browser's toolbar
    for selector in (".ac-panels", ".ac-controls"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
