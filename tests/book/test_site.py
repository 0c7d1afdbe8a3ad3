"""The sample book's site, opened from file://."""

import json
import re
import shutil
from base64 import b64decode
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect
from sphinx.errors import ConfigError

from book._ext.navigation import get_repository_url
from tools.browser_checks import PHONE, load_images, open_page


@pytest.fixture(scope="module")
def course_site(build_sample):
    return build_sample(ACBOOK_SOLUTIONS="no", ACBOOK_REPOSITORY="https://github.com/owner/book.git")


@pytest.fixture
def page(browser, sample_site):
    """The sample's first chapter, which must log no error during the test."""
    page, errors = open_page(browser, sample_site / "book/01-first.html")
    yield page
    page.close()
    assert errors == []


def download_link(page, link):
    with page.expect_download() as event:
        page.get_by_role("link", name=link).click()
    return event.value


def test_chapter_numbers_come_from_filenames(page):
    expect(page.locator("article")).to_contain_text(
        "We use Proposition 0.1, Lemma P.1, (P.1), Exercise 0.1, Problem 1.3,"
    )
    expect(page.locator("#problem-first-slope .admonition-title")).to_have_text(
        "Problem 1.3: The slope (easy)"
    )
    page.get_by_role("link", name="2. The second chapter").click()
    expect(page.locator("#prop-second")).to_contain_text("Proposition 2.1")


def test_listing_is_highlighted(page):
    expect(page.locator(".cell_output .highlight .nf").first).to_have_text("panels")


def test_downloaded_notebook_states_its_requirements(page):
    download = download_link(page, "save this notebook")
    assert download.suggested_filename == "01-first.ipynb"
    note = "".join(json.loads(download.path().read_text("utf8"))["cells"][1]["source"])
    assert "Run All" in note and "needs the package `acbook`" in note


def test_chapter_links_to_the_kit(page):
    page.get_by_role("link", name="get the kit").click()
    names = ZipFile(download_link(page, "Download the kit").path()).namelist()
    for name in (
        "start.py",
        "README.md",
        "pyproject.toml",
        "acbook/models/mdp.py",
        "notebooks/01-first.ipynb",
    ):
        assert f"acbook-kit/{name}" in names


def read_site_contents(site):
    kit = ZipFile(site / "acbook-kit.zip")
    page_files = [*site.glob("*.*"), *site.glob("book/*"), *site.glob("_sources/**/*.*")]
    download = (site / "book/01-first.html").read_text("utf8").partition("base64,")[2].partition('"')[0]
    return {
        "pages": b"".join(file.read_bytes() for file in page_files if file.suffix != ".zip").lower(),
        "kit": b"".join(map(kit.read, kit.namelist())).lower(),
        "download": b64decode(download).lower(),
    }


@pytest.mark.parametrize("component", ["pages", "kit", "download"])
def test_course_edition_contains_no_solutions(sample_site, course_site, component):
    full_content, course_content = (
        read_site_contents(sample_site)[component],
        read_site_contents(course_site)[component],
    )
    assert b"zebra" in full_content and b"zebu." in full_content
    assert b"aardvark" in course_content and b"yak." in course_content
    assert b"zebra" not in course_content and b"zebu." not in course_content


def test_repository_link_appears_only_when_configured(sample_site, course_site, monkeypatch):
    assert "github.com/owner" not in (sample_site / "book/01-first.html").read_text("utf8")
    assert 'href="https://github.com/owner/book"' in (course_site / "book/01-first.html").read_text("utf8")
    monkeypatch.setenv("ACBOOK_REPOSITORY", "owner/book")
    with pytest.raises(ConfigError, match="https://host/owner/name"):
        get_repository_url()


def test_click_anywhere_on_a_solution_title_toggles_only_that_solution(page):
    solutions = page.locator(".solution")
    title_bar = solutions.nth(1).locator(".admonition-title")
    for click_count, x in enumerate(range(10, int(title_bar.bounding_box()["width"]), 45), 1):
        title_bar.click(position={"x": x, "y": 15})
        is_collapsed = solutions.evaluate_all("all => all.map(s => s.classList.contains('toggle-hidden'))")
        assert is_collapsed == [True, click_count % 2 == 0]


def test_keyboard_shortcut_link_focuses_a_slider_with_its_figure_in_view(page):
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")  # "Skip to main content"
    for _ in range(10):
        page.keyboard.press("Tab")
        if page.locator("[href='#experiment-1']:focus").count():
            break
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Slope", exact=True)).to_be_focused()
    expect(page.locator(".ac-panels")).to_be_in_viewport(ratio=0.99)
    assert page.locator("mjx-container[tabindex='0']").count() == 0


def test_focusing_a_slider_scrolls_its_figure_into_view(page):
    page.evaluate("scrollTo({top: document.body.scrollHeight, behavior: 'instant'})")
    page.get_by_label("Slope", exact=True).evaluate("slider => slider.focus({focusVisible: true})")
    expect(page.locator(".ac-panels")).to_be_in_viewport(ratio=0.99)


def test_rapid_slider_input_shows_the_final_frame(page):
    experiment, slider = page.locator(".ac-experiment"), page.get_by_label("Slope", exact=True)
    slider.fill("0")
    expected_urls, height = load_images(experiment), experiment.bounding_box()["height"]
    for key in ["ArrowRight"] * 10 + ["ArrowLeft"] * 10:
        slider.press(key)
        assert experiment.bounding_box()["height"] == height
    assert load_images(experiment) == expected_urls
    expect(slider).to_have_attribute("aria-valuetext", "−4")
    expect(experiment.locator(".ac-caption")).to_have_text("The line ends at −4.")


def test_controls_of_a_tall_experiment_are_sticky_on_a_phone(page):
    page.set_viewport_size(PHONE)
    experiment = page.locator(".ac-experiment")
    experiment.evaluate("element => element.scrollIntoView({behavior: 'instant'})")
    expect(experiment.locator(".ac-panel").last).not_to_be_in_viewport(ratio=0.5)
    expect(experiment.locator("[type=range]")).to_be_in_viewport()


def test_sidebar_dialogs_open_on_a_phone_and_close_on_navigation(page):
    page.set_viewport_size(PHONE)
    page.locator(".secondary-toggle:visible").click()
    page.locator("dialog[open]").get_by_role("link", name="Exercises").click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    expect(page.get_by_role("heading", name="Exercises")).to_be_in_viewport()
    page.locator(".primary-toggle:visible").click()
    page.locator("dialog[open]").get_by_role("link", name="A primer").click()
    expect(page.locator("h1").last).to_contain_text("A primer")


def test_print_uses_the_light_theme_with_wrapped_code_and_static_controls(page):
    page.evaluate("document.documentElement.dataset.theme = 'dark'")
    page.evaluate(
        """addEventListener('beforeprint', () =>
           window.textColour = getComputedStyle(document.querySelector('article p')).color.match(/\\d+/g))"""
    )
    page.pdf()
    assert max(map(int, page.evaluate("textColour"))) < 100
    assert page.evaluate("document.documentElement.dataset.theme") == "dark"

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 300})
    page.locator(".ac-experiment").evaluate("element => element.scrollIntoView({behavior: 'instant'})")
    figure, controls = (page.locator(selector).bounding_box() for selector in (".ac-panels", ".ac-controls"))
    assert controls["y"] >= figure["y"] + figure["height"] - 1
    assert page.locator("pre:has-text('atol')").evaluate("code => code.scrollWidth <= code.clientWidth")


def test_print_has_a_numbered_title_and_no_tooltip_or_split_code_borders(page):
    page.locator("button[onclick='window.print()']").hover()
    expect(page.locator(".tooltip")).to_be_visible()
    page.emulate_media(media="print")
    assert not page.locator(".tooltip").is_visible()
    assert page.locator("h1:visible").all_inner_texts() == ["1. The first chapter"]
    expect(page.locator(".cell_input:visible").first).to_have_css("break-inside", "avoid")


def test_nothing_covers_a_slider_after_scrolling_back_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 844})
    slider = page.get_by_label("Slope", exact=True)
    page.evaluate("scrollTo({top: document.body.scrollHeight, behavior: 'instant'})")
    page.evaluate("new Promise(requestAnimationFrame)")
    page.locator(".ac-experiment").evaluate("element => element.scrollIntoView({behavior: 'instant'})")
    page.evaluate("new Promise(requestAnimationFrame)")
    box = slider.bounding_box()
    for x in range(5, int(box["width"]), 20):
        point = [box["x"] + x, box["y"] + box["height"] / 2]
        assert page.evaluate("point => document.elementFromPoint(...point).type", point) == "range"


def test_inline_formula_at_the_end_of_a_line_does_not_widen_the_page(page):
    page.set_viewport_size(PHONE)
    formula = page.locator("#alg-first span.math").nth(2)
    formula.evaluate("formula => formula.style.cssText = 'display: block; text-align: right'")
    assert formula.locator("mjx-assistive-mml").bounding_box()["width"] <= 1
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_back_restores_expanded_blocks_and_the_scroll_offset(page):
    page.set_viewport_size(PHONE)
    page.locator("details.hide summary").first.click()
    solution = page.locator(".solution").first
    solution.locator(".admonition-title").click()
    link = solution.get_by_role("link", name="the primer")
    link.hover()
    expected_top = link.bounding_box()["y"]
    link.click()
    page.wait_for_url("**/primer.html*")
    page.go_back()
    expect(page.locator("details.hide[open]")).to_have_count(1)
    expect(page.locator(".solution.toggle-hidden")).to_have_count(1)
    expect(solution).not_to_contain_class("toggle-hidden")
    is_restored = "([link, top]) => Math.abs(link.getBoundingClientRect().y - top) < 2"
    page.wait_for_function(is_restored, arg=[link.element_handle(), expected_top])


@pytest.mark.parametrize("layer", ["first", "last"], ids=["background", "frame"])
def test_missing_image_shows_an_error_message(browser, page, sample_site, tmp_path, layer):
    expect(page.locator(".ac-error")).to_be_empty()
    url = getattr(page.locator(".ac-panel").first.locator("img"), layer).get_attribute("src")
    shutil.copytree(sample_site, tmp_path, dirs_exist_ok=True)
    (tmp_path / "book" / url).unlink()
    broken_page, _ = open_page(browser, tmp_path / "book/01-first.html")
    broken_page.locator(".ac-experiment").scroll_into_view_if_needed()
    expect(broken_page.get_by_role("alert")).to_contain_text("This figure did not load.")
    expect(broken_page.locator(".ac-panels")).to_be_hidden()
    broken_page.get_by_label("Slope", exact=True).fill("0")
    expect(broken_page.locator(".ac-panels")).to_be_visible(visible=layer == "last")


def test_algorithm_is_numbered_with_lettered_inner_steps_in_html_and_latex(page, build_sample):
    expect(page.locator("#alg-first .admonition-title")).to_have_text("Algorithm 1.1 (TD(0))")
    expect(page.locator("#alg-first ol ol")).to_have_css("list-style-type", "lower-alpha")
    latex = (build_sample("latex") / "acbook.tex").read_text("utf8")
    assert re.search(r"(?s)\{Algorithm 1\.1 \(TD\(0\)\)\}.*?\\arabic.*?\\alph", latex)
    assert r"\hyperref[\detokenize{book/01-first:alg-first}]" in latex
    assert r"\label{book/01-first:alg-first}" in latex
