"""Time `evaluate` and `optimal` against QuantEcon and pymdptoolbox: python benchmarks/exact.py

Models, and their dense tables, are built outside the timing for every package, and no solve is reused.
Every answer that counts is within ACCURACY of acbook's, relative to the largest value.
"""

import copy
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse
from timing import format_duration, measure_best_time, print_table

import acbook as ac
from acbook.exact.chain import build_policy_chain

ACCURACY = 1e-11  # what acbook's stopping rule guarantees at gamma = 0.99
TIMEOUT_SECONDS = 3  # seconds, after which a peer's single call is stopped and the ratio is a lower bound


def build_sparse_mdp(successors, probabilities, R, gamma, **options):
    S, A, n = successors.shape
    P = sparse.csr_array((probabilities.ravel(), successors.ravel(), np.arange(S * A + 1) * n), (S * A, S))
    return ac.MDP(P, R, gamma, **options)


def build_random_mdp(S, gamma=0.99, A=4):
    """Each action leads to five states drawn uniformly."""
    rng = np.random.default_rng(S)
    successors, probabilities = rng.integers(S, size=(S, A, 5)), rng.dirichlet(np.ones(5), (S, A))
    return build_sparse_mdp(successors, probabilities, rng.normal(size=(S, A)), gamma)


def build_grid_mdp(S, gamma=0.99):
    """A square of about S cells. A move succeeds with probability 0.8, or else slips or stays."""
    side = round(S**0.5)
    cells = np.indices((side, side)).reshape(2, -1).T
    neighbours = (cells[:, None] + [(-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)]).clip(0, side - 1) @ [side, 1]
    probabilities = np.tile(0.05 + 0.75 * np.eye(4, 5), (side**2, 1, 1))
    R = np.random.default_rng(S).normal(size=(side**2, 4))
    return build_sparse_mdp(np.repeat(neighbours[:, None], 4, axis=1), probabilities, R, gamma)


def build_corridor_mdp(S, gamma=0.9999):
    """Left or right. Only the step into the last state, which is terminal, pays."""
    successors, R = (np.arange(S)[:, None] + [-1, 1]).clip(0, S - 1), np.zeros((S, 2))
    R[-2, 1] = 1
    return build_sparse_mdp(successors[..., None], np.ones((S, 2, 1)), R, gamma, terminal=[S - 1])


def build_forest_mdp(S, gamma=0.99):
    """pymdptoolbox's forest with S ages: wait and risk a fire, or cut."""
    successors, R = np.zeros((S, 2, 2), dtype=int), np.tile([0.0, 1.0], (S, 1))
    successors[:, 0, 1] = np.arange(1, S + 1).clip(0, S - 1)
    R[0], R[-1] = 0, (4, 2)
    return build_sparse_mdp(successors, np.tile([[0.1, 0.9], [1, 0]], (S, 1, 1)), R, gamma)


def build_queue_mdp(S, gamma=0.99):
    """Arrivals with probability 0.3, and three service rates of increasing cost."""
    states, service = np.arange(S)[:, None], np.array([0.2, 0.4, 0.6])
    successors = np.repeat((states + np.arange(-1, 2)).clip(0, S - 1)[:, None], 3, axis=1)
    probabilities = np.tile(np.stack([service, 0.7 - service, [0.3] * 3], axis=1), (S, 1, 1))
    return build_sparse_mdp(successors, probabilities, -states - 60 * service**3, gamma)


def build_dense_mdp(S, gamma=0.99):
    rng = np.random.default_rng(S)
    return ac.MDP(rng.dirichlet(np.ones(S), (S, 4)), rng.normal(size=(S, 4)), gamma)


def build_wells_mdp(S):
    """A walk that drifts to its nearer end, too slow to mix for float64. The upper half pays 1."""
    upper = np.arange(S)[:, None] >= S // 2
    up = np.where(upper, 0.5 + 100 / S, 0.5 - 100 / S)
    successors = (np.arange(S)[:, None, None] + [-1, 1]).clip(0, S - 1)
    return build_sparse_mdp(successors, np.stack([1 - up, up], axis=-1), upper, None)


def make_terminals_absorbing(mdp):
    """The peers have no terminal states, so each becomes a self-loop."""
    pairs = np.flatnonzero(np.repeat(mdp.is_terminal, mdp.n_actions))
    indices = pairs.astype(np.int32), (pairs // mdp.n_actions).astype(np.int32)
    return mdp.transitions + sparse.csr_array((np.ones(len(pairs)), indices), mdp.transitions.shape)


def build_quantecon_model(P, R, gamma):
    from quantecon.markov import DiscreteDP

    if not sparse.issparse(P):
        return DiscreteDP(R.copy(), P.copy(), gamma)
    return DiscreteDP(R.flatten(), sparse.csr_matrix(P), gamma, *np.divmod(np.arange(R.size), R.shape[1]))


def is_accurate(actual, expected):
    return abs(np.asarray(actual) - expected).max() <= ACCURACY * abs(expected).max()


def compute_all_fields(mdp, policy, theta):
    values = ac.evaluate(mdp, policy, theta)
    return values.v, values.q, values.advantage, values.occupancy, values.gradient


def finishes_before_timeout(call):
    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    child.join(TIMEOUT_SECONDS)
    finished = not child.is_alive()
    child.kill()
    child.join()
    return finished


def measure_evaluation(name, mdp, theta, peer):
    policy, peer_time, bound = ac.Softmax.tabular(mdp), TIMEOUT_SECONDS, "> "
    if finishes_before_timeout(peer):
        assert is_accurate(peer(), ac.evaluate(mdp, policy, theta).v), name
        peer_time, bound = measure_best_time(peer), ""
    v_only = measure_best_time(lambda: ac.evaluate(mdp, policy, theta).v)
    all_fields = measure_best_time(lambda: compute_all_fields(mdp, policy, theta))
    ratios = (f"{bound}{peer_time / acbook_time:,.1f}x" for acbook_time in (v_only, all_fields))
    return (
        name,
        bound + format_duration(peer_time),
        format_duration(v_only),
        format_duration(all_fields),
        *ratios,
    )


def draw_deterministic_policies(mdp, *batch):
    """Random actions, which is what `evaluate_policy` takes, and logits that choose them exactly."""
    actions = np.random.default_rng(0).integers(mdp.n_actions, size=(*batch, mdp.n_states))
    return actions, 1000 * np.eye(mdp.n_actions)[actions].reshape(*batch, -1)


def measure_evaluations(models):
    rng = np.random.default_rng(0)
    small = ac.MDP(rng.dirichlet(np.ones(10), (10, 4)), rng.normal(size=(10, 4)), 0.99)
    batch, theta = draw_deterministic_policies(small, 4096)
    evaluate_small = build_quantecon_model(small.P, small.R, small.gamma).evaluate_policy
    build_quantecon_model(sparse.csr_array(small.P[:, 0]), small.R[:, :1], 0.5).evaluate_policy(
        0 * batch[0]
    )  # compile
    yield measure_evaluation("4,096 policies, 10 states", small, theta, lambda: [*map(evaluate_small, batch)])
    for name, mdp in models.items():
        actions, theta = draw_deterministic_policies(mdp)
        table = mdp.P if mdp.n_states <= 500 else make_terminals_absorbing(mdp)
        peer = build_quantecon_model(table, mdp.R, mdp.gamma).evaluate_policy
        yield measure_evaluation(name, mdp, theta, partial(peer, actions))
        if mdp.n_states < 900:
            continue
        # The peer takes no stochastic policy, so it is given the policy's precomputed chain.
        theta = rng.normal(size=mdp.R.size)
        pi = ac.Softmax.tabular(mdp).probabilities(theta)
        mixed = build_quantecon_model(build_policy_chain(mdp, pi), np.vecdot(pi, mdp.R)[:, None], mdp.gamma)
        peer = partial(mixed.evaluate_policy, 0 * actions)
        yield measure_evaluation(f"{name}, stochastic policy", mdp, theta, peer)


def build_peer_solvers(name, mdp, epsilon):
    """Each peer's solvers, at the loosest tolerance that guarantees ACCURACY."""
    from mdptoolbox import mdp as toolbox

    P = make_terminals_absorbing(mdp)
    forms = {"": P} | ({", dense": P.toarray().reshape(*mdp.R.shape, -1)} if mdp.n_states <= 500 else {})
    options = {"epsilon": epsilon, "max_iter": 10**6}
    for form, table in forms.items():
        ddp = build_quantecon_model(table, mdp.R, mdp.gamma)
        ddp.modified_policy_iteration(max_iter=1)  # compile
        solvers = {"VI": partial(ddp.value_iteration, **options)}
        for k in (0, 5, 10, 20, 50, 100):
            solvers[f"MPI, k={k}"] = partial(ddp.modified_policy_iteration, k=k, **options)
        if not (name.startswith("random") and mdp.n_states > 2000):  # there its solves take seconds
            solvers["PI"] = ddp.policy_iteration
        for label, solve in solvers.items():
            yield f"QuantEcon {label}{form}", lambda solve=solve: solve().v
    if mdp.n_states > 2000:  # pymdptoolbox makes P dense to check it
        return

    def run_copy(prepared):
        solver = copy.copy(prepared)
        solver.run()
        return solver.V

    model = [sparse.csr_matrix(P[a :: mdp.n_actions]) for a in range(mdp.n_actions)], mdp.R.copy(), mdp.gamma
    for label, build in (
        ("VI", partial(toolbox.ValueIteration, epsilon=epsilon)),
        ("MPI", partial(toolbox.PolicyIterationModified, epsilon=epsilon)),
        ("PI", partial(toolbox.PolicyIteration, max_iter=30)),
    ):
        yield f"pymdptoolbox {label}", partial(run_copy, build(*model))


def measure_optimal(name, mdp):
    v, peer_times = ac.optimal(mdp).v, {}
    for label, solve in build_peer_solvers(name, mdp, ACCURACY * abs(v).max()):
        start = time.perf_counter()
        answer = np.asarray(solve())
        seconds = time.perf_counter() - start
        if is_accurate(answer + np.mean(v - answer), v):  # pymdptoolbox stops when right up to a constant
            peer_times[label] = measure_best_time(solve, 0.1) if seconds < 0.5 else seconds
        else:
            print(f"{name}: {label} misses the accuracy, after {format_duration(seconds)}")
    label, acbook_time = min(peer_times, key=peer_times.get), measure_best_time(lambda: ac.optimal(mdp))
    return (
        name,
        label,
        format_duration(peer_times[label]),
        format_duration(acbook_time),
        f"{peer_times[label] / acbook_time:.1f}x",
    )


def measure_large_model(name, build):
    """Run in a process of its own, whose peak memory includes Python and the model."""
    mdp = build()
    policy, theta = ac.Softmax.tabular(mdp), np.random.default_rng(0).normal(size=mdp.R.size)
    times = []
    for call in (
        lambda: compute_all_fields(mdp, policy, theta),
        lambda: ac.evaluate_average(mdp, policy, theta).gradient,
        lambda: ac.optimal(mdp),
    ):
        start = time.perf_counter()
        call()
        times.append(format_duration(time.perf_counter() - start))
    return name, *times, get_peak_memory()


def compute_average_gradient(mdp):
    return ac.evaluate_average(mdp, ac.Softmax.tabular(mdp), np.zeros(mdp.R.size)).gradient


def compute_soft_gradient(mdp):
    return ac.evaluate(mdp, ac.Softmax.tabular(mdp), np.zeros(mdp.R.size), entropy=0.1).gradient


def measure_scaling():
    for name, build, call in (
        ("optimal, corridor", build_corridor_mdp, ac.optimal),
        ("optimal, forest", build_forest_mdp, ac.optimal),
        ("optimal_average, forest", build_forest_mdp, ac.optimal_average),
        ("evaluate_average, two wells", build_wells_mdp, compute_average_gradient),
        ("evaluate with entropy, random", build_random_mdp, compute_soft_gradient),
        ("optimal with entropy, random", build_random_mdp, partial(ac.optimal, entropy=0.1)),
        ("optimal with entropy, grid", build_grid_mdp, partial(ac.optimal, entropy=0.1)),
    ):
        yield (
            name,
            *(format_duration(measure_best_time(partial(call, build(S)))) for S in (1000, 10_000, 30_000)),
        )


def get_peak_memory():
    """Linux's high-water mark; `getrusage` would also count the parent's."""
    status = Path("/proc/self/status")
    if not status.exists():
        return "not measured"
    return f"{int(status.read_text().split('VmHWM:')[1].split()[0]) * 1024 / 1e6:.0f} MB"


def main():
    import gymnasium

    warnings.simplefilter("ignore", sparse.SparseEfficiencyWarning)  # from pymdptoolbox
    kinds = {"random": build_random_mdp, "grid": build_grid_mdp}
    models = {f"{kind}, {S:,}": build(S) for kind, build in kinds.items() for S in (1000, 10_000)}
    taxi, lake = (
        ac.MDP.from_gymnasium(gymnasium.make(name), 0.99) for name in ("Taxi-v4", "FrozenLake8x8-v1")
    )
    small = {
        "dense, 10": build_dense_mdp(10),
        "dense, 100": build_dense_mdp(100),
        "Taxi": taxi,
        "random, 400": build_random_mdp(400),
    }
    print_table(
        "evaluate, against QuantEcon's evaluate_policy, which gives v alone (gamma = 0.99, 4 actions)",
        ["model", "QuantEcon", "v only", "all fields", "ratio, v only", "ratio, all fields"],
        list(measure_evaluations(small | models)),
    )
    kinds |= {"forest": build_forest_mdp, "queue": build_queue_mdp, "dense": build_dense_mdp}
    rng, others = np.random.default_rng(0), {"FrozenLake 8x8": lake, "dense, 10": build_dense_mdp(10)}
    for kind, build in kinds.items():
        S = int(np.exp(rng.uniform(*np.log([100, 500 if kind == "dense" else 10_000]))))
        others[f"{kind}, {S:,}"] = build(S)
    for kind, build in kinds.items():
        mdp = build(int(rng.integers(5, 100)))
        others[f"{kind}, {mdp.n_states}"] = mdp
    print_table(
        "optimal, against the fastest peer that reaches the accuracy",
        ["model", "peer", "peer's time", "acbook", "ratio"],
        [measure_optimal(name, mdp) for name, mdp in ({"Taxi": taxi} | models | others).items()],
    )
    print_table(
        "Hard models and soft values, by states", ["call", "1,000", "10,000", "30,000"], measure_scaling()
    )
    large = {f"{kind}, 100,000": partial(kinds[kind], 100_000) for kind in ("random", "grid")}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table(
            "Ten times the states",
            ["model", "evaluate, all fields", "evaluate_average", "optimal", "peak memory"],
            list(pool.map(measure_large_model, large, large.values())),
        )


if __name__ == "__main__":
    main()
