"""Measure the latency from a control's move to the PNG, for ``explore`` and for ``interact`` with pyplot.

    python benchmarks/experiments.py [chapter.ipynb ...]

Both run in the chapter's own kernel, call the same figure function and make the same moves, with the
chapter's ``functools`` caches cleared first. The baseline does less work: its new figure has the axes'
limits and labels but not their fixed curves, and pyplot's 100 dots an inch against the book's 180.
"""

import json
import sys
import time
from pathlib import Path

import ipywidgets
import nbformat
import numpy as np
from nbclient import NotebookClient
from timing import format_duration, print_table

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
MEASURE_SOURCE = f"""import sys; sys.path.append({str(BENCHMARK_DIRECTORY)!r})
import experiments; experiments.measure_experiments()"""
AXES_PROPERTIES = ("xlim", "ylim", "xlabel", "ylabel", "title")


def create_interact_baseline(experiment):
    """Return the input widgets and a log of the settings drawn, since interact suppresses exceptions."""
    import matplotlib.pyplot as plt

    drawn_settings, book_axes = [], experiment.axes

    def draw_figure(**indices):
        width, height = book_axes[0].figure.get_size_inches()
        _, (axes,) = plt.subplots(1, len(book_axes), figsize=(len(book_axes) * width, height), squeeze=False)
        for ax, book_ax in zip(axes, book_axes, strict=True):
            ax.set(xscale=book_ax.get_xscale(), yscale=book_ax.get_yscale())
            ax.set(**{name: getattr(book_ax, f"get_{name}")() for name in AXES_PROPERTIES})
        experiment.function(*axes, **{k: experiment.controls[k].values[i] for k, i in indices.items()})
        for ax in axes:
            if ax.get_legend_handles_labels()[0]:
                ax.legend(loc="upper right")
        plt.show()
        drawn_settings.append(indices)

    inputs = {
        name: ipywidgets.SelectionSlider(options=range(len(control.values)), value=control.default)
        for name, control in experiment.controls.items()
    }
    ipywidgets.interactive(draw_figure, **inputs)
    return list(inputs.values()), drawn_settings


def time_moves(experiment, inputs):
    """Return the seconds per move, setting each control to up to five values and then to its default."""
    for value in list(experiment.function.__globals__.values()):
        if hasattr(value, "cache_clear") and value.__module__ == "__main__":
            value.cache_clear()
    seconds = []
    for widget, default in zip(inputs, experiment.default_setting, strict=True):
        indices = set(np.linspace(0, len(widget.options) - 1, 5, dtype=int)) - {default}
        for index in [*sorted(indices), default]:
            start = time.perf_counter()
            widget.index = int(index)
            seconds.append(time.perf_counter() - start)
    return seconds


def measure_experiments():
    """Print the timings as JSON. This runs in the kernel, after the chapter's last cell."""
    from acbook.notebook.experiment import open_experiments

    rows = []
    for experiment in open_experiments:
        name = experiment.function.__name__
        time_moves(experiment, experiment.inputs)  # warm-up: compiles the simulation kernels
        explore_seconds = time_moves(experiment, experiment.inputs)
        inputs, drawn_settings = create_interact_baseline(experiment)
        drawn_settings.clear()
        interact_seconds = time_moves(experiment, inputs)
        assert len(drawn_settings) == len(interact_seconds), f"interact raised an exception in {name}"
        rows.append([name, np.median(explore_seconds), np.median(interact_seconds), max(explore_seconds)])
    print(json.dumps(rows))


def main():
    rows = []
    for path in map(Path, sys.argv[1:] or sorted(BENCHMARK_DIRECTORY.parent.glob("book/*.ipynb"))):
        notebook = nbformat.read(path, 4)
        notebook.cells.append(nbformat.v4.new_code_cell(MEASURE_SOURCE))
        client = NotebookClient(notebook, timeout=900, shutdown_kernel="immediate")
        client.extra_arguments = ["--log-level=ERROR"]
        client.execute(cwd=path.parent)
        stdout = "".join(out.text for out in notebook.cells[-1].outputs if out.get("name") == "stdout")
        rows += [(f"{path.stem}: {name}", *seconds) for name, *seconds in json.loads(stdout)]
    print_table(
        "From a move to its figure (median over the moves)",
        ["Experiment", "explore", "interact", "Ratio", "Slowest move"],
        [
            (name, format_duration(a), format_duration(b), f"{b / a:.1f}x", format_duration(slowest))
            for name, a, b, slowest in rows
        ],
    )
    ratios, slowest = [b / a for _, a, b, _ in rows], format_duration(max(row[-1] for row in rows))
    print(f"\nMedian ratio {np.median(ratios):.1f}x, lowest {min(ratios):.1f}x; slowest move {slowest}.")


if __name__ == "__main__":
    main()
