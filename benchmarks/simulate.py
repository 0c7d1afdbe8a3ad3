"""``simulate`` and ``MeanField`` as users call them, beside JAX, in float64.

Usage: ``simulate.py [--gpu] [--quick] [--seed=N] [part of a row's name]``. The sizes are drawn from the seed.
"""

import argparse
import itertools
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np
import simulate_peers as peers
from scipy import sparse, stats
from timing import format_duration, measure_median_times, print_rows

import acbook as ac

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="?", default="")
parser.add_argument("--gpu", action="store_true", help="time CuPy, JAX on the GPU, the CPU and 'auto'")
parser.add_argument("--quick", action="store_true", help="take a fifth of the steps, with three repeats")
parser.add_argument("--seed", type=int, default=1)
OPTIONS = parser.parse_args()
STEP_SIZES = {"alpha": 0.001, "beta": 0.01}
measure_times = partial(measure_median_times, repeats=3 if OPTIONS.quick else 7)


def update_td(p, x, alpha, beta):
    """A rule as a user would write it."""
    delta = x.reward + x.gamma * (p.w @ x.phi_next) - p.w @ x.phi
    p.theta += alpha * delta * x.psi
    p.w += beta * delta * x.phi


#: The peer's rule, acbook's keywords, and whether a step updates every parameter.
METHODS = {
    "Traces": (peers.update_traces, {"actor_trace": 0.9, "critic_trace": 0.9}, True),
    "SARSA": (peers.update_sarsa, {"critic": ac.Sarsa()}, False),
    "Compatible": (peers.apply_compatible_rule, {"critic": ac.Compatible()}, True),
    "Natural": (peers.apply_natural_rule, {"critic": ac.Compatible(natural=True)}, True),
    "Emphatic": (peers.apply_emphatic_rule, {"correction": "emphatic"}, False),
    "TDC": (peers.update_tdc, {"rule": ac.rules.tdc}, False),
    "Adam": (peers.update_adam, {"rule": ac.rules.adam}, True),
    "Single trajectory": (peers.update_td, {"sampling": "unbroken"}, False),
    "Episodes": (peers.update_td, {"sampling": ac.Episodes(20)}, False),
    "Replay of 1,000": (peers.update_td, {"replay": 1000, "correction": "none"}, False),
}


class BenchmarkCase(NamedTuple):
    name: str
    n_states: int
    n_actions: int
    runs: int
    total_steps: float
    choices: dict
    peer_rule: object = peers.update_td
    feature_count: int = 0


def create_tabular_model(S, A):
    """Return an MDP in which each pair has at most 5 successors, a policy and its parameters."""
    rng, width = np.random.default_rng(S), min(S, 5)
    rows, successors = np.repeat(np.arange(S * A), width), rng.integers(S, size=S * A * width)
    P = sparse.csr_array((rng.dirichlet(np.ones(width), S * A).ravel(), (rows, successors)), shape=(S * A, S))
    mdp = ac.MDP(P, rng.normal(size=(S, A)), gamma=0.9)
    return mdp, ac.Softmax.tabular(mdp), np.zeros(S * A)


def compile_peers(mdp, policy, rule, settings, checkpoints):
    shared = {name: settings.get(name) for name in ("alpha", "beta", "steps", "runs", "sampling", "replay")}
    shared["critic"] = None if policy.features is None else settings["critic"]
    # The cost of one-hot updates grows with the table, so they are tried on small tables only.
    styles = peers.STYLES[: 2 + (policy.features is None and mdp.n_states <= 40)]
    return {
        style + label: peers.compile_actor_critic(
            mdp, policy, rule, style, tuning, checkpoints=checkpoints, **shared
        )
        for style in styles
        for label, tuning in (peers.GPU_TUNINGS if OPTIONS.gpu else peers.CPU_TUNINGS).items()
    }


def compare_with_jax(case):
    """Return a row of the table, and the ratio of JAX's time to acbook's."""
    name, S, A, runs, total_steps, choices, peer_rule, feature_count = case
    (mdp, policy, theta), rng = create_tabular_model(S, A), np.random.default_rng(1)
    settings = STEP_SIZES | choices | {"runs": runs}
    if feature_count:
        policy = ac.Softmax(rng.normal(size=(S, A, feature_count)) / np.sqrt(feature_count))
        theta = np.zeros(feature_count)
        settings["critic"] = rng.normal(size=(S, feature_count)) / np.sqrt(feature_count)
    backends = ("cupy", "numba", "auto") if OPTIONS.gpu else ("auto",)
    simulate = partial(ac.simulate, mdp, policy, theta, **settings)
    checkpoints = max(1, len(simulate(steps=100, backend=backends[0]).t) - 1)
    total_steps *= (100 if OPTIONS.gpu and runs > 16 else 1) / (5 if OPTIONS.quick else 1)
    steps = (
        -(-int(total_steps / (10 if OPTIONS.gpu and runs <= 16 else 1)) // (runs * checkpoints)) * checkpoints
    )
    calls = [partial(simulate, steps=steps, backend=backend) for backend in backends]
    peer_calls = compile_peers(mdp, policy, peer_rule, settings | {"steps": steps}, checkpoints)
    expected = calls[0]().theta[:, -1]
    for call in peer_calls.values():
        np.testing.assert_allclose(call()[-1], expected, atol=1e-6)
    # XLA's speed with threads is erratic, so the best variants with and without them are both timed.
    ranking = sorted(peer_calls, key=lambda style: measure_median_times(peer_calls[style], repeats=2))
    styles = list({"serial" in style: style for style in ranking[::-1]}.values())
    times = measure_times(*calls, *map(peer_calls.get, styles))
    peer_time, style = min(zip(times[len(calls) :], styles, strict=True))
    rates = [f"{runs * steps / time / 1e6:.1f}" for time in (*times[: len(calls)], peer_time)]
    label = f"{name}, {S}x{A}, {runs:,} run{'s' * (runs > 1)}"
    return [label, *rates[:-1], f"{rates[-1]} ({style})", f"{peer_time / times[0]:.1f}x"], peer_time / times[
        0
    ]


def draw_cases():
    rng = np.random.default_rng(OPTIONS.seed)

    def draw_size(max_states=500):
        S, runs = (
            int(stats.loguniform.rvs(*bounds, random_state=rng)) for bounds in ((3, max_states), (256, 8192))
        )
        return S, int(rng.integers(2, 7)), runs * (8 if OPTIONS.gpu else 1)

    for _ in range(8):
        yield BenchmarkCase("A user's TD", *draw_size(), 2e7, {"rule": update_td})
    for name, (peer_rule, choices, is_dense) in METHODS.items():
        S, A, runs = draw_size(100)
        yield BenchmarkCase(name, S, A, runs, 4e8 / (S * A + 40) if is_dense else 1e7, choices, peer_rule)
    for count in (4, 32):
        yield BenchmarkCase(f"{count} features", *draw_size(), 1.5e8 / (count + 8), {}, feature_count=count)
    for runs in (1, 16):
        yield BenchmarkCase("Few runs", *draw_size()[:2], runs, 1e6 * runs**0.5, {})
    (S, _, runs), A = draw_size(50), int(rng.integers(9, 41))
    yield BenchmarkCase("Many actions, TD", S, A, runs, 8e7 / A, {"rule": update_td})
    (S, _, runs), A = draw_size(50), int(rng.integers(9, 41))
    yield BenchmarkCase(
        "Many actions, Adam", S, A, runs, 4e8 / (S * A + 40), {"rule": ac.rules.adam}, peers.update_adam
    )


def measure_against_jax():
    cases = (case for case in draw_cases() if OPTIONS.only in case.name)
    for _, group in itertools.groupby(cases, key=lambda case: case.name):
        ratios = []
        for row, ratio in map(compare_with_jax, group):
            ratios.append(ratio)
            yield row
        if len(ratios) > 2:
            yield ["Geometric mean", *[""] * (len(row) - 2), f"{stats.gmean(ratios):.1f}x"]


def generate_edited_rules(rule, transition_index):
    """Yield variants of ``rule`` that differ in structure, so that each must be compiled."""
    for repeat_count in itertools.count(1):

        def apply_edited_rule(*args, repeat_count=repeat_count):
            for _ in range(repeat_count):
                args[transition_index].reward = args[transition_index].reward * 0.999 + 0.001
            return rule(*args)

        yield apply_edited_rule


def measure_overheads():
    model, short = create_tabular_model(17, 3), STEP_SIZES | {"steps": 10_000, "runs": 64}
    simulate = partial(ac.simulate, *model)
    rules, peer_rules = generate_edited_rules(update_td, 1), generate_edited_rules(peers.update_td, 2)
    alphas, betas = np.geomspace(1e-4, 1e-2, 20)[:, None], np.geomspace(1e-3, 1e-1, 20)
    long = STEP_SIZES | {"steps": 20_000, "runs": 1000}
    pairs = {
        "From editing a rule to its result, against JAX": (
            lambda: simulate(rule=next(rules), **short),
            lambda: compile_peers(*model[:2], next(peer_rules), short, 100)["unrolled"](),
        ),
        "A user's TD, against the built-in": (
            partial(simulate, rule=update_td, **long),
            partial(simulate, **long),
        ),
        "400 step sizes, against one ensemble": (
            partial(simulate, alpha=alphas, beta=betas, steps=5000, runs=8),
            partial(simulate, **STEP_SIZES, steps=5000, runs=3200),
        ),
    }
    for name, calls in pairs.items():
        times = measure_times(*calls)
        yield [name, *map(format_duration, times), f"{times[1] / times[0]:.2f}x"]


def measure_scaling():
    for name, S, runs, steps, choices in [
        *(("TD", S, runs, 10**4, {}) for S, runs in ((100, 1000), (1000, 1000), (100, 10**4))),
        *(("TD(0.9)", S, 1000, 10**4, {"critic_trace": 0.9}) for S in (100, 1000)),
        ("TD", 10**4, 100, 10**5, {}),
        ("TD on NumPy alone", 100, 1000, 1000, {"backend": "numpy"}),
    ]:
        call = partial(
            ac.simulate, *create_tabular_model(S, 4), runs=runs, steps=steps, **STEP_SIZES, **choices
        )
        (time,) = measure_times(call)
        tracemalloc.start()
        call()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield [name, f"{S:,}", f"{runs:,}", f"{runs * steps / time / 1e6:.1f}", f"{peak_bytes / 1e6:.0f}"]


def measure_mean_fields():
    def measure_row(name, model, call):
        calls = [partial(call, ac.MeanField(*model[:2], **choices)) for choices in ({}, {"rule": update_td})]
        return [name, *map(format_duration, measure_times(*calls))]

    cycling, times = ac.examples.cycling(), np.linspace(0, 150, 500)
    yield measure_row(
        "flow, cycling model, to time 150", cycling, lambda f: f.flow(1, [0, 0], ratio=1, times=times)
    )
    yield measure_row("critical_ratio, cycling model", cycling, lambda field: field.critical_ratio(0))
    rng = np.random.default_rng(0)  # a new theta for each call, since the last fixed point is cached
    for S in (120, 1200, 10_000):
        model = create_tabular_model(S, 4)
        yield measure_row(f"actor at w*, {S:,} states", model, lambda f, S=S: f.actor(rng.normal(size=4 * S)))


if __name__ == "__main__":
    peers.jax.config.update("jax_platforms", "cuda" if OPTIONS.gpu else "cpu")
    tables = {
        "Overheads": (["Work", "acbook", "The other", "Ratio"], measure_overheads),
        "Scale": (["Rule", "States", "Runs", "M steps/s", "Peak MB"], measure_scaling),
        "MeanField": (["Call", "Closed forms", "A user's TD"], measure_mean_fields),
    }
    if OPTIONS.only not in tables:
        columns = ["CuPy", "CPU", "auto"] if OPTIONS.gpu else ["acbook"]
        print_rows("Against JAX, in M steps/s", ["Case", *columns, "JAX", "Ratio"], measure_against_jax())
    for title, (header, measure_rows) in tables.items():
        if OPTIONS.only in ("", title) and not OPTIONS.gpu:
            print_rows(title, header, measure_rows())
