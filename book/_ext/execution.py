"""Execute a chapter, and cache its outputs until its code, the package or the seed changes."""

import json
import os
import time
from hashlib import sha256
from pathlib import Path
from typing import TypedDict

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

# Runs after the chapter's last cell, to detect an experiment that a later cell has broken.
VERIFY_CONTROLS_SOURCE = """\
from acbook.notebook.experiment import open_experiments as _experiments
for _experiment in _experiments:
    _experiment.verify_controls()
print(len(_experiments))"""


class Record(TypedDict):
    key: str
    outputs: list[list[dict]]  # for each code cell
    seconds: float
    experiment_count: int


def find_package_files(root: Path) -> list[Path]:
    return sorted((root / "acbook").rglob("*.py"))


def get_code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_outputs(notebook: NotebookNode) -> list[NotebookNode]:
    return [output for cell in get_code_cells(notebook) for output in cell.outputs]


def get_record_path(root: Path, chapter: Path) -> Path:
    return root / "_build" / "executed" / f"{chapter.stem}.json"


def read_record(root: Path, chapter: Path) -> Record:
    return json.loads(get_record_path(root, chapter).read_text("utf8"))


def execute_notebook(notebook: NotebookNode, cwd: Path, *, live: bool = False, **environment: str) -> None:
    """Fill in the notebook's outputs. With ``live``, ``is_live_kernel()`` is true in the kernel."""
    client = NotebookClient(notebook, timeout=900, coalesce_streams=True, store_widget_state=False)
    client.extra_arguments = ["--InteractiveShell.colors=nocolor", "--log-level=ERROR"]
    client.on_notebook_start = lambda **_: setattr(client.kc, "allow_stdin", live)
    client.execute(cwd=cwd, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment)


def update_record(root: Path, chapter: Path, draft: bool = False) -> bool:
    """Execute the chapter if its record is stale, and return whether it was. A draft has few frames."""
    notebook = nbformat.read(chapter, 4)
    inputs = [cell.source for cell in get_code_cells(notebook)], os.environ.get("ACBOOK_SEED", "0")
    package_sources = [path.read_bytes() for path in find_package_files(root)]
    full_key = sha256(repr((inputs, package_sources)).encode()).hexdigest()
    key, path = full_key + "-draft" * draft, get_record_path(root, chapter)
    if path.exists() and read_record(root, chapter)["key"] in (full_key, key):
        return False
    notebook.cells.append(nbformat.v4.new_code_cell(VERIFY_CONTROLS_SOURCE))
    start_time = time.perf_counter()
    execute_notebook(notebook, chapter.parent, ACBOOK_BUILD="draft" if draft else "full")
    seconds = time.perf_counter() - start_time
    experiment_count = int(notebook.cells.pop().outputs[-1].text)
    for output in get_outputs(notebook):
        if output.get("name") == "stderr":
            raise RuntimeError(f"{chapter.name} wrote to stderr:\n{output.text}")
    outputs = [cell.outputs for cell in get_code_cells(notebook)]
    record = Record(key=key, outputs=outputs, seconds=seconds, experiment_count=experiment_count)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record), "utf8")
    return True


def read_with_outputs(root: Path, chapter: Path) -> NotebookNode:
    """Return the chapter's current source with the outputs of its record."""
    notebook = nbformat.read(chapter, 4)
    pairs = zip(get_code_cells(notebook), read_record(root, chapter)["outputs"], strict=True)
    for execution_count, (cell, outputs) in enumerate(pairs, 1):
        cell.execution_count, cell.outputs = execution_count, nbformat.from_dict(outputs)
    return notebook
