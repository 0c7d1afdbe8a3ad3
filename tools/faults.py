"""Inject faults one at a time into a copy of the code, and require a chapter's check to detect each."""

import argparse
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode

from book._ext.execution import execute_notebook
from tools.chapter_mutations import ROOT, Fault, load_faults, read_code


class Result(NamedTuple):
    status: Literal["caught", "MISSED", "CRASHED", "NOT INJECTED"]
    detail: str = ""
    executed_cell_count: int = 0


def run_notebook(notebook: NotebookNode, package_sources: dict[str, str]) -> Result:
    """Execute ``notebook`` up to its first error, on a copy of the package with ``package_sources``."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(ROOT / "acbook", Path(directory, "acbook"))
        for path, source in package_sources.items():
            Path(directory, "acbook", path).write_text(source, "utf8")
        try:
            execute_notebook(notebook, ROOT / "book", PYTHONPATH=directory)
        except CellExecutionError as error:
            cell_count = max(k for k, cell in enumerate(notebook.cells, 1) if cell.outputs)
            if error.ename == "AssertionError":
                return Result("caught", error.evalue[:200], cell_count)
            return Result("CRASHED", f"{error.ename}: {error.evalue}")  # no check detected the fault
    return Result("MISSED")


def run_fault(fault: Fault) -> Result:
    try:
        notebook, package_sources = fault.inject_fault()
    except (ValueError, FileNotFoundError) as error:
        return Result("NOT INJECTED", str(error))
    return run_notebook(notebook, package_sources)


def run_chapter_faults(faults: list[Fault]) -> int:
    """Print the result of each of one chapter's faults, and return the number caught."""
    chapter, results = faults[0].chapter, [run_fault(fault) for fault in faults]
    baseline = read_code(chapter)  # a failed check counts only if it passes without the fault
    baseline.cells = baseline.cells[: max(result.executed_cell_count for result in results)]
    if (baseline_result := run_notebook(baseline, {})).status != "MISSED":
        print(f"{chapter.stem} FAILS with no fault injected: {baseline_result.detail}", flush=True)
        return 0
    for fault, result in zip(faults, results, strict=True):
        print(f"{result.status}: {fault.name}\n    {chapter.stem}: {result.detail}", flush=True)
    return sum(result.status == "caught" for result in results)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chapter", nargs="?", default="", help="such as 04 or primer; by default all")
    parser.add_argument("name_filter", nargs="?", default="", help="part of a fault's name")
    arguments = parser.parse_args()
    faults_by_chapter: dict[Path, list[Fault]] = {}
    for fault in load_faults():
        if fault.chapter.stem.startswith(arguments.chapter) and arguments.name_filter in fault.name:
            faults_by_chapter.setdefault(fault.chapter, []).append(fault)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        caught_count = sum(pool.map(run_chapter_faults, faults_by_chapter.values()))
    fault_count = sum(map(len, faults_by_chapter.values()))
    print(f"{caught_count} of {fault_count} faults caught")
    return caught_count < fault_count or not fault_count


if __name__ == "__main__":
    sys.exit(main())
