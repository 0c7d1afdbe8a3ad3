"""Timing and tables for the benchmarks."""

import itertools
import statistics
import time
import timeit


def measure_best_time(call, budget=0.3):
    """The least time of `call()` in seconds, over as many calls as fit the budget.

    The first call warms caches, and counts only if it alone takes more than a second.
    """
    first = timeit.timeit(call, number=1)
    if first > 1:
        return first
    times, deadline = [], time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < deadline:
        times.append(timeit.timeit(call, number=1))
    return min(times)


def measure_median_times(*calls, repeats=7):
    """The median time of each call. They are interleaved, so that a slow period affects all of them."""
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def print_rows(title, header, rows):
    """Print a Markdown table, each row as soon as it is computed."""
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def print_table(title, header, rows):
    """Print a Markdown table whose columns line up."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)
