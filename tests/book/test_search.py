"""The site's search, on the sample book and on the real one."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tools.browser_checks import open_page


@pytest.fixture(scope="module")
def page(browser, sample_site):
    page, errors = open_page(browser, sample_site / "search.html")
    yield page
    assert errors == []


def get_result_titles(page, site, query):
    page.goto(f"{(site / 'search.html').as_uri()}?q={quote(query)}")
    page.locator("#search-results [role=status]").wait_for()
    return page.locator("#search-results li > a").all_text_contents()


@pytest.mark.parametrize(
    ("query", "anchor", "excerpt"),
    [
        ("proposition 1.1", "prop-first", "If λ > 0"),
        ("Rising line", "prop-first", "rises"),
        ("lemma P.1", "lem-primer", ""),
        ("equation (1.1)", "equation-eq-first", "rises"),
        ("algorithm TD(0)", "alg-first", "TD error"),
        ("aardvark", "ex-first-one", "Aardvark?"),
        ("Benaim", "id", "Michel Benaïm"),
    ],
)
def test_result_shows_an_excerpt_and_links_to_its_anchor(page, sample_site, query, anchor, excerpt):
    page.goto((sample_site / "book/00-start.html").as_uri())
    page.keyboard.press("Control+k")
    page.keyboard.type(query)
    page.keyboard.press("Enter")
    first_result = page.locator("#search-results li").first
    expect(first_result.locator("p")).to_contain_text(excerpt)
    first_result.locator("a").click()
    expect(page.locator(f"[id^={anchor}]:target")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("expected_title", "queries"),
    [
        ("Two time scales", ["two timescale", "two-time-scale", "Two-Timescales"]),
        ("Normalised advantages", ["normalized advantages", "advantage normalization", "centering"]),
        ("Normalised advantages", ["stepsize modeled", "mini batch", "mini-batches"]),
        ("Behaviour policy", ["behavior policy", "behaviour policies", "logging policy", "Lukasz offpolicy"]),
        ("Clipped surrogate objective", ["PPO clipping", "ppo-clip", "clipped objective"]),
        ("acbook.notebook.check", ["ac.check", "acbook.notebook.check", "check()"]),
        ("acbook.notebook.check_example", ["ac.notebook.check_example", "check_example"]),
    ],
)
def test_variants_of_a_term_rank_its_passage_first(page, sample_site, expected_title, queries):
    for query in queries:
        assert get_result_titles(page, sample_site, query)[:1] == [expected_title], query


@pytest.mark.parametrize("query", ["<b>(quagga[</b>", "olicy", "constructor", "1.11"])
def test_absent_term_has_no_results(page, sample_site, query):
    assert get_result_titles(page, sample_site, query) == []
    expect(page.locator("#search-results")).to_have_text("Nothing has all of those words.")


@pytest.mark.parametrize(
    ("query", "expected_title"),
    [
        ("two timescale", "two-timescale stochastic approximation"),
        ("behavior policy", "behaviour policy"),
        ("normalized advantages", "advantage normalisation"),
        ("importance sampling", "importance sampling"),
        ("Lyapunov function", "lyapunov function"),
        ("martingale difference", "martingale difference"),
        ("function approximation", "function approximation"),
        ("ac.simulate", "acbook.simulate"),
        ("PPO clipping", "clipped surrogate objective"),
    ],
)
def test_real_book_ranks_a_standard_term_first(page, book_site, query, expected_title):
    assert get_result_titles(page, book_site, query)[0].lower() == expected_title
