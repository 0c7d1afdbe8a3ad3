"""Build one chapter's page, and save images of its figures and of the page."""

import re
import shutil
import subprocess
import sys
from base64 import b64decode
from collections.abc import Sequence
from io import BytesIO
from math import ceil
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import sync_playwright

from acbook.notebook.experiment import select_preview_settings
from acbook.notebook.figures import PAGE_MIME
from tools import browser_checks
from tools.chapter_mutations import ROOT

CAPTION_HEIGHT, COLUMN_HEIGHT = 70, 1800  # pixels
UNRESOLVED_REFERENCE = re.compile(r"(target|equation|label '.*') not found|undefined label")


def save_figures(outputs: Sequence[dict], directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    bundles = [output["data"] for output in outputs if "image/png" in output.get("data", {})]
    for number, bundle in enumerate(bundles, 1):
        is_experiment = "frames" in bundle.get(PAGE_MIME, {})
        image = render_montage(bundle[PAGE_MIME]) if is_experiment else decode_image(bundle["image/png"])
        image.save(directory / f"figure-{number}.png", compress_level=1)


def decode_image(base64_png: str) -> Image.Image:
    return Image.open(BytesIO(b64decode(base64_png))).convert("RGBA")


def render_montage(figure: dict) -> Image.Image:
    """Return one image of an experiment at each of its preview settings."""
    controls, backgrounds = figure["controls"], list(map(decode_image, figure["panels"]))
    shape = [len(control["texts"]) for control in controls]
    settings = select_preview_settings(shape, tuple(control["default"] for control in controls))
    width, height = len(backgrounds) * backgrounds[0].width, backgrounds[0].height + CAPTION_HEIGHT
    column_count = max(1, 4 - len(backgrounds))
    montage = Image.new("RGB", (column_count * width, ceil(len(settings) / column_count) * height), "white")
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 22)
    for index, setting in enumerate(settings):
        frame = figure["frames"][np.ravel_multi_index(setting, shape)]
        left, top = index % column_count * width, index // column_count * height
        title = " | ".join(f"{c['label']} = {c['texts'][i]}" for c, i in zip(controls, setting, strict=True))
        ImageDraw.Draw(montage).text((left + 10, top + 10), f"{title}\n{frame['caption']}", "navy", font)
        for k, (background, overlay) in enumerate(zip(backgrounds, frame["panels"], strict=True)):
            panel = Image.alpha_composite(background, decode_image(overlay))
            montage.paste(panel, (left + k * panel.width, top + CAPTION_HEIGHT))
    return montage.resize((montage.width * 2 // 3, montage.height * 2 // 3), Image.Resampling.HAMMING)


def build_page(root: Path, chapter: Path) -> list[str]:
    """Build a book of this chapter alone. Return its warnings, except for references to other pages."""
    shutil.copytree(ROOT / "book/_static", root / "book/_static", dirs_exist_ok=True)
    for filename in ("_config.yml", "book/references.bib"):
        shutil.copy(ROOT / filename, root / filename)
    (root / "start.md").write_text("# Preview\n\n```{bibliography}\n```\n")
    (root / "_toc.yml").write_text(
        f"format: jb-book\nroot: start\nchapters: [{{file: book/{chapter.stem}}}]\n"
    )
    executable = Path(sys.executable).with_name("jupyter-book")
    result = subprocess.run([executable, "build", "-n", "-q", "--all", root], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    warnings = [line for line in re.sub(r"\x1b\[[\d;]*m", "", result.stderr).splitlines() if line.strip()]
    unresolved = list(filter(UNRESOLVED_REFERENCE.search, warnings))
    labels = {label for line in unresolved for label in re.findall(r"(?:'|not found: )([\w.#-]+)", line)[-1:]}
    print("References to other pages, not checked:", *sorted(labels))
    return [warning for warning in warnings if warning not in unresolved]


def inspect_page(root: Path, chapter: Path, directory: Path) -> list[str]:
    """Return the browser checks' errors, and save screenshots: light on a desktop, dark on a phone."""
    path = root / "_build" / "html" / "book" / f"{chapter.stem}.html"
    layouts = [("page", browser_checks.DESKTOP, "light", 2), ("phone", browser_checks.PHONE, "dark", 5)]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_checks.CHROMIUM)
        page, _ = browser_checks.open_page(browser, path)
        print(f"{path}: {browser_checks.count_frame_bytes(page, path) / 1e6:.2f} MB of frames")
        browser_checks.reveal_content(page)
        page.add_style_tag(content=".ac-controls { position: static; }")
        for name, viewport, theme, column_count in layouts:
            page.set_viewport_size(viewport)
            page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
            box = page.locator("article.bd-article").bounding_box()
            screenshot = Image.open(BytesIO(page.screenshot(full_page=True, clip=box, animations="disabled")))
            for number, top in enumerate(range(0, screenshot.height, COLUMN_HEIGHT * column_count), 1):
                image = Image.new("RGB", (column_count * screenshot.width, COLUMN_HEIGHT), "grey")
                for k in range(column_count):
                    image.paste(screenshot, (k * screenshot.width, -top - COLUMN_HEIGHT * k))
                image.save(directory / f"{name}-{number}.png", compress_level=1)
        return browser_checks.find_page_errors(browser, path)
