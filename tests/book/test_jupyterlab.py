"""The sample book in JupyterLab, started by the kit's script."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path
from zipfile import ZipFile

import pytest
from playwright.sync_api import expect

from book._ext.edition import build_edition
from book._ext.kit import write_kit

TIMEOUT_MS = 120_000
NOTEBOOK = "window.jupyterapp?.shell.currentWidget"
IS_IDLE = f"{NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'"
OFFLINE_OPTIONS = [
    "--no-browser",
    "--expose-app-in-browser",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


@pytest.fixture(scope="module")
def kit(sample_root, tmp_path_factory):
    """The extracted kit. Its interpreter is a stub that runs the test environment's Python."""
    if os.name == "nt":
        pytest.skip("The stub for the kit's interpreter is a shell script.")
    directory = tmp_path_factory.mktemp("a student's directory").resolve()
    write_kit(sample_root, build_edition(sample_root), directory)
    ZipFile(directory / "acbook-kit.zip").extractall(directory)
    kit = directory / "acbook-kit"
    (python := kit / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    (kit / ".venv/installed-in").write_text(str(kit), "utf8")
    return kit


@pytest.fixture(scope="module")
def lab_url(kit):
    """The server's URL."""
    token, runtime = secrets.token_hex(), str(kit / "runtime")
    settings = {"JUPYTER_TOKEN": token, "JUPYTER_RUNTIME_DIR": runtime, "JUPYTER_CONFIG_DIR": runtime}
    environment = os.environ | settings | {"PYTHONPATH": str(kit)}
    command = [sys.executable, kit / "start.py", *OFFLINE_OPTIONS]
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            files = wait_until(lambda: [f for f in Path(runtime).glob("jpserver-*.json") if f.stat().st_size])
            yield f"{json.loads(files[0].read_text())['url']}?token={token}"
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@pytest.fixture(scope="module")
def page(browser, lab_url):
    """The first chapter, opened from the front page and executed."""
    expect.set_options(timeout=TIMEOUT_MS)
    page = browser.new_page(viewport={"width": 1280, "height": 3500})
    page.set_default_timeout(TIMEOUT_MS)
    page.goto(lab_url)
    page.get_by_role("link", name="the first chapter").first.click()
    page.wait_for_function(f"{NOTEBOOK}?.title.label === '01-first.ipynb' && {IS_IDLE}")
    run_all_cells(page)
    return page


def get_panel(page, name="01-first.ipynb"):
    return page.get_by_role("tabpanel", name=name)


def run_all_cells(page):
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(get_panel(page).locator(".widget-vbox")).to_contain_text("The line ends at")


def evaluate_in_kernel(page, expression):
    return page.evaluate(
        f"""async expression => {{
          const request = {{code: '', silent: true, user_expressions: {{result: expression}}}};
          const reply = await {NOTEBOOK}.sessionContext.session.kernel.requestExecute(request).done;
          return reply.content.user_expressions.result.data['text/plain'];
        }}""",
        expression,
    )


def test_executed_chapter_renders_mathematics_and_hides_solutions_and_figure_code(page):
    for visible in ("Run All Cells", "Proposition 1.1", "offset = 0", "✓ The offset", "Yak", "Algorithm 1.1"):
        expect(get_panel(page)).to_contain_text(visible, use_inner_text=True)
    expect(get_panel(page).locator("mjx-container, .katex").first).to_be_visible()
    text = get_panel(page).inner_text()
    for hidden in (
        "Zebra",
        "zebra",
        "Zebu",
        "explore(draw_line",
        "clearpage",
        ":::",
        "prop-start",
        "restore this",
    ):
        assert hidden not in text
    expect(get_panel(page).locator(".jp-OutputArea pre span").first).to_be_visible()  # the listing's colours
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0


@pytest.mark.parametrize(
    ("link", "notebook", "expected_text"),
    [
        ("Lemma P.1", "primer.ipynb", "A series"),
        ("Benaïm (1999)", "references.ipynb", "Dynamics of stochastic"),
        ("check", "api.ipynb", "NaN never passes"),
    ],
)
def test_reference_opens_its_notebook_at_the_target_cell(page, link, notebook, expected_text):
    size = page.viewport_size
    page.set_viewport_size({"width": 1280, "height": 900})
    get_panel(page).get_by_role("link", name=link, exact=True).click()
    try:
        rendered = get_panel(page, notebook).locator(".jp-MarkdownOutput")
        expect(rendered.get_by_text(expected_text).first).to_be_in_viewport()
    finally:
        page.get_by_role("tab", name="01-first.ipynb").click()
        page.set_viewport_size(size)


def test_slider_updates_the_figure(page):
    experiment = get_panel(page).locator(".widget-vbox")
    image, handle = experiment.locator("img"), experiment.locator(".noUi-handle")
    before, height = image.screenshot(), experiment.bounding_box()["height"]
    for key in ["ArrowRight"] * 4 + ["ArrowLeft"] * 3 + ["ArrowRight"] + ["ArrowLeft"] * 9:
        handle.press(key)
    expect(experiment).to_contain_text("The line ends at −4.")
    assert image.screenshot() != before
    assert experiment.bounding_box()["height"] == height


def test_interrupt_leaves_no_stale_frame(page, kit):
    run_all_cells(page)
    experiment = get_panel(page).locator(".widget-vbox")
    expect(experiment).to_contain_text("The line ends at 0.")
    before = experiment.locator("img").screenshot()
    (kit / "notebooks/slow").touch()
    experiment.locator(".noUi-handle").press("ArrowRight")
    wait_until((kit / "notebooks/started").exists)
    get_panel(page).locator("[data-command='notebook:interrupt-kernel']").first.click()
    expect(experiment).to_contain_text("Stopped before this setting was drawn")
    assert experiment.locator("img").screenshot() != before
    experiment.locator(".noUi-handle").press("ArrowRight")
    expect(experiment).to_contain_text("The line ends at 2.")


def test_edited_model_runs_to_the_end_and_leaks_no_widgets(page):
    count = "len(__import__('ipywidgets').widgets.widget._instances)"
    before = evaluate_in_kernel(page, count)
    get_panel(page).locator(".cm-content", has_text="offset = 0").fill("offset = 3")
    run_all_cells(page)
    expect(get_panel(page)).to_contain_text("≠ The offset: true of the book's numbers, but not of these")
    expect(get_panel(page).locator(".widget-vbox")).to_contain_text("The line ends at 3.")
    assert evaluate_in_kernel(page, count) == before


def test_experiment_fits_a_laptop_screen(page):
    size, experiment = page.viewport_size, get_panel(page).locator(".widget-vbox")
    page.set_viewport_size({"width": 1280, "height": 800})
    try:
        experiment.evaluate("element => element.scrollIntoView({block: 'center'})")
        for selector in (".widget-slider", "img", "text=The line ends at"):
            expect(experiment.locator(selector)).to_be_in_viewport(ratio=0.99)
        assert experiment.locator("img").bounding_box()["height"] > 450
    finally:
        page.set_viewport_size(size)


def test_solution_expands_on_a_click_and_not_on_shift_enter(page):
    get_panel(page).locator("p", has_text="Aardvark?").click()
    for _ in range(6):
        page.keyboard.press("Shift+Enter")
    expect(get_panel(page).locator(".jp-Cell.jp-mod-active")).to_contain_text(re.compile("Problem|Find it"))
    assert "zeb" not in get_panel(page).inner_text().lower()
    get_panel(page).locator("summary").first.click()
    expect(get_panel(page)).to_contain_text('print("zebra")', use_inner_text=True)


def test_progress_line_is_not_styled_as_an_error_and_disappears(page):
    cell = get_panel(page).locator(".jp-CodeCell").first
    cell.locator(".cm-content").fill(
        "import time; from acbook.sampled.progress import Progress; offset = 0; "
        "progress = Progress(); time.sleep(2.1); progress.show(0.5)"
    )
    page.keyboard.press("Control+Enter")
    expect(cell.locator("[data-mime-type='text/plain']")).to_contain_text("simulate:  50%")
    evaluate_in_kernel(page, "progress.clear()")
    expect(cell.locator(".jp-OutputArea")).to_have_text("")
    expect(cell.locator(".jp-OutputArea-output:visible")).to_have_count(0)


def test_reopened_chapter_says_how_to_restore_its_experiments(page):
    run_all_cells(page)
    page.evaluate(f"{NOTEBOOK}.context.save()")
    page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
    page.evaluate(f"{NOTEBOOK}.dispose()")
    page.evaluate("jupyterapp.commands.execute('docmanager:open', {path: '01-first.ipynb'}).then(() => {})")
    hint = get_panel(page).get_by_text("to restore this experiment")
    expect(hint).to_be_visible()
    page.wait_for_function(IS_IDLE)
    run_all_cells(page)
    expect(hint).to_be_hidden()
