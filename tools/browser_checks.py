"""Check a built page in a browser. The tests and the chapter preview both use this module."""

import shutil
from pathlib import Path

from playwright.sync_api import Browser, ConsoleMessage, Locator, Page, Request, ViewportSize

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DESKTOP, PHONE = ViewportSize(width=1280, height=900), ViewportSize(width=390, height=740)
MAX_FRAME_BYTES = 3_000_000
# A formula in a table is exempt, because the table scrolls.
FIND_WIDE_FORMULAS = """() => [...window.MathJax?.startup?.document?.math ?? []].flatMap(item => {
  const box = item.typesetRoot, container = item.display ? box : box.closest('p, li, dd, dt, article');
  const width = Math.floor(box.querySelector('mjx-math').getBoundingClientRect().width);
  const tex = item.math.replace(/\\\\(begin|end){split}/g, '').replace(/\\s+/g, ' ').trim();
  const isExempt = box.closest('table') || box.querySelector('mjx-merror');
  return !isExempt && width > container.clientWidth ? [[width, container.clientWidth, tex]] : [];
})"""
FIND_OVERFLOWS = "elements => elements.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.scrollWidth)"
LIST_FRAME_URLS = """elements => elements.map(e => JSON.parse(e.dataset.experiment))
  .flatMap(({baseUrl, frames}) => frames.flatMap(([filenames]) => filenames.map(name => baseUrl + name)))"""


def open_page(browser: Browser, path: Path) -> tuple[Page, list[str]]:
    """Open ``path`` offline. The returned list collects network requests and script errors."""
    page, errors = browser.new_page(viewport=DESKTOP, offline=True, reduced_motion="reduce"), []

    def log_request(request: Request) -> None:
        if not request.url.startswith(("file:", "data:")):
            errors.append(f"request: {request.url}")

    def log_message(message: ConsoleMessage) -> None:
        if message.type == "error":
            errors.append(f"console: {message.text} {message.location['url']}")

    page.set_default_timeout(300_000)  # milliseconds; a full-page screenshot is slow on a busy machine
    page.on("request", log_request)
    page.on("console", log_message)
    page.on("pageerror", lambda error: errors.append(f"script error: {error}"))
    page.goto(path.resolve().as_uri())
    page.evaluate("async () => { await window.MathJax?.startup?.promise }")
    return page, errors


def load_images(container: Locator) -> tuple[str, ...]:
    """Wait for the images to load, and return their URLs. Equal URLs mean equal content."""
    script = "images => Promise.all(images.map(i => (i.loading = 'eager', i.decode().then(() => i.src))))"
    return tuple(container.locator("img").evaluate_all(script))


def reveal_content(page: Page) -> None:
    """Load the lazy images and expand the solutions."""
    load_images(page.locator("article"))
    page.locator(".toggle-hidden").evaluate_all(
        "all => all.forEach(e => e.classList.remove('toggle-hidden'))"
    )


def has_effect(control: Locator, experiment: Locator) -> bool:
    """Return whether operating ``control`` from the keyboard changes the figure."""
    frames, slider = {load_images(experiment)}, control.locator("[type=range]")
    initial_value = slider.input_value() if slider.count() else ""
    keys = (
        ["Home", "End", "ArrowLeft"] if initial_value else ["ArrowRight"] * control.locator("input").count()
    )
    for key in keys:
        control.locator("[type=range], :checked").press(key)
        frames.add(load_images(experiment))
    if initial_value:
        slider.fill(initial_value)
    return len(frames) > 1


def count_frame_bytes(page: Page, path: Path) -> int:
    urls = page.locator(".ac-experiment").evaluate_all(LIST_FRAME_URLS)
    return sum((path.parent / url).stat().st_size for url in set(urls))


def find_page_errors(browser: Browser, path: Path) -> list[str]:
    page, errors = open_page(browser, path)
    errors += page.locator("mjx-merror").evaluate_all(
        "all => all.map(e => `TeX error: ${e.dataset.mjxError}`)"
    )
    errors += [
        f"not typeset: {t}" for t in page.locator(".math:not(:has(mjx-container))").all_text_contents()
    ]
    reveal_content(page)
    for experiment in page.locator(".ac-experiment").all():
        for control in experiment.locator(".ac-control").all():
            if not has_effect(control, experiment):
                errors.append(
                    f"the control {control.locator('> :first-child').text_content()!r} changes nothing"
                )
    if (byte_count := count_frame_bytes(page, path)) > MAX_FRAME_BYTES:
        errors.append(f"{byte_count:,} bytes of frames; the limit is {MAX_FRAME_BYTES:,}")
    page.set_viewport_size(PHONE)
    for width, max_width, tex in page.evaluate(FIND_WIDE_FORMULAS):
        errors.append(f"a formula needs {width} pixels, and a phone has {max_width}: {tex[:200]}")
    for width in page.locator("html, .bd-article-container").evaluate_all(FIND_OVERFLOWS):
        errors.append(f"{width} pixels wide on a phone")
    page.close()
    return errors
