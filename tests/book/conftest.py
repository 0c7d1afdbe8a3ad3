import os
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import pytest
from playwright.sync_api import expect, sync_playwright

from book._ext.kit import TOP_LEVEL_FILES
from tools.browser_checks import CHROMIUM
from tools.chapter import write_chapter
from tools.chapter_mutations import ROOT

SAMPLE_PAGES = ["running", "00-start", "01-first", "primer", "02-second", "glossary", "api", "references"]


def skip_or_fail_test(reason):
    (pytest.fail if os.environ.get("ACBOOK_REQUIRE_BROWSER") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        skip_or_fail_test("No Chromium on the PATH. Install it, on Debian with `apt-get install chromium`.")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def book_site():
    """The HTML directory of the real book."""
    if not (ROOT / "_build/html/index.html").exists():
        skip_or_fail_test("The book has not been built. Run `make book` or `make test`.")
    return ROOT / "_build/html"


@pytest.fixture(scope="session")
def sample_root(tmp_path_factory):
    """The sources of a small book, so that tests of the site and the kit do not depend on the chapters."""
    root = tmp_path_factory.mktemp("sample")
    shutil.copytree(ROOT / "book/_static", root / "book/_static")
    (root / "book/_kit").mkdir()
    for filename in (*TOP_LEVEL_FILES, "_config.yml", "book/references.bib", "book/running.md"):
        shutil.copy(ROOT / filename, root / filename)
    for path in Path(__file__).with_name("sample").iterdir():
        if "{code-cell}" in path.read_text("utf8"):
            write_chapter(jupytext.read(path, fmt="md:myst"), root / "book" / f"{path.stem}.ipynb")
        else:
            shutil.copy(path, root / "book")
    entries = ", ".join(f"{{file: book/{page}}}" for page in SAMPLE_PAGES)
    (root / "_toc.yml").write_text(f"format: jb-book\nroot: book/index\nchapters: [{entries}]\n")
    return root


@pytest.fixture(scope="session")
def build_sample(sample_root, tmp_path_factory):
    def run_builder(builder="html", **environment):
        output_directory = tmp_path_factory.mktemp("site")
        command = [Path(sys.executable).with_name("jupyter-book"), "build", "-qnW", "--builder", builder]
        command += ["--path-output", output_directory, sample_root]
        subprocess.run(command, env=os.environ | environment, check=True)
        return output_directory / "_build" / builder

    return run_builder


@pytest.fixture(scope="session")
def sample_site(build_sample):
    return build_sample()
