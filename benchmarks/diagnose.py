"""Time `diagnose`, line by line and on large models: python benchmarks/diagnose.py

Work that several lines share is attributed to the first that needs it, as it is in a real call.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
from exact import build_grid_mdp, build_random_mdp, get_peak_memory
from timing import format_duration, measure_best_time, print_table

import acbook as ac
from acbook import diagnosis


def load_toy_text(name):
    import gymnasium

    return ac.MDP.from_gymnasium(gymnasium.make(name), 0.99)


def build_arguments(mdp):
    """A uniform tabular actor, a critic of eight groups, and a random behaviour policy."""
    policy, S = ac.Softmax.tabular(mdp), mdp.n_states
    behaviour = policy.probabilities(np.random.default_rng(0).normal(size=policy.n_params))
    return mdp, policy, np.zeros(policy.n_params), ac.group_features(np.arange(S) * 8 // S), behaviour


def time_each_line(arguments):
    """The time of each line of one call, marked with * if it has no answer, and then of the whole call."""
    seconds = {}

    def time_analysis(title, analyse, context, report):
        start = time.perf_counter()
        try:
            return analyse(context, report)
        finally:
            seconds[title] = time.perf_counter() - start

    analyses = [
        (*analysis, partial(time_analysis, analysis[0], analyse)) for *analysis, analyse in diagnosis.ANALYSES
    ]
    with patch.object(diagnosis, "ANALYSES", analyses):
        start = time.perf_counter()
        report = ac.diagnose(*arguments)
        total = time.perf_counter() - start
    cells = [
        format_duration(seconds[line.title]) + " *" * line.text.startswith("No analyse")
        for line in report.lines
    ]
    return [*cells, format_duration(total)]


def measure_large_model(build, states):
    """Run in a process of its own, whose peak memory includes Python and the model."""
    return [*time_each_line(build_arguments(build(states))), get_peak_memory()]


def main():
    titles = [*(title for title, *_ in diagnosis.ANALYSES), "whole call"]
    small = {"cycling": (*ac.examples.cycling(), 0)}
    small |= {
        name: build_arguments(load_toy_text(name))
        for name in ("FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4")
    }
    small["random, 1,000"] = build_arguments(build_random_mdp(1000))
    report = ac.diagnose(*small["FrozenLake-v1"])  # also warms the imports
    rows = zip(titles, *map(time_each_line, small.values()), strict=True)
    print_table("diagnose, by line (* has no answer)", ["line", *small], list(rows))
    print(f"\nThe notebook's table and figure take {format_duration(measure_best_time(report._repr_html_))}.")

    large = {
        "random, 10,000": (build_random_mdp, 10_000),
        "random, 100,000": (build_random_mdp, 100_000),
        "grid, 100,000": (build_grid_mdp, 100_000),
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        columns = pool.map(measure_large_model, *zip(*large.values(), strict=True))
        rows = zip([*titles, "peak memory"], *columns, strict=True)
        print_table("A large model, and ten times its states", ["line", *large], list(rows))


if __name__ == "__main__":
    main()
