"""A traced rule has its NumPy semantics, or raises a RuleError that names its own line."""

import inspect
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from plain_rules import assert_as_plain_numpy, create_assignment_rule
from random_models import build_random_mdp
from random_rules import generate_random_rule

import acbook as ac
from acbook._compiler.backends.llvm import executor

MDP = build_random_mdp(3)
MODEL = MDP, ac.Softmax.tabular(MDP), np.zeros(15)
each_backend = pytest.mark.parametrize("backend", ["numpy", "numba"])


def simulate_rule(rule, backend="numpy", model=MODEL, **choices):
    return ac.simulate(*model, rule=rule, alpha=0.1, beta=0.2, steps=5, runs=3, backend=backend, **choices)


@pytest.mark.parametrize("seed", range(120))
def test_random_rule_matches_numpy(seed):
    rule, source, model, choices = generate_random_rule(seed)
    print(source)
    for backend, runs in ("numpy", 2), ("numba", 1 if seed % 3 == 0 else 9):
        assert_as_plain_numpy(rule, *model, backend=backend, runs=runs, steps=3, **choices)


@each_backend
@pytest.mark.parametrize(
    ("compute_value", "expected"),
    [
        (lambda p, x: np.where(x.state == 0, 1.0, 0.0), 1),
        (lambda p, x: 0.5 * (x.state + 1), 0.5),
        (lambda p, x: 0.5 * (p.w[0] < 9), 0.5),
        (lambda p, x: np.exp(900 + x.reward), np.inf),
        (lambda p, x: np.exp(709.7 + x.state), math.exp(709.7)),
        (lambda p, x: np.log(np.exp(x.state - 720.0)), -720),
        (lambda p, x: 0 * np.exp(900 + x.reward), np.nan),
        (lambda p, x: np.maximum(1, np.log(x.state - 1.0)), np.nan),
        (lambda p, x: np.minimum(np.log(x.state - 1.0), 1), np.nan),
        (lambda p, x: 1 / abs(-p.w[0]), np.inf),
        (lambda p, x: (x.state == 0) + (x.state < 1), 1),
        (lambda p, x: (x.state - 7) // 2 + (x.state - 7) % 3, -2),
        (lambda p, x: (x.state - 7.5) % 2, 0.5),
        (lambda p, x: (x.state + 1) * 2**40 * 0.5, 2.0**39),
        (lambda p, x: np.sign(x.state - 0.5) + np.floor(x.state - 0.5), -2),
        (lambda p, x: sum(p.w + 1), 2),
        (lambda p, x: (p.w + np.array([1e9, 1e9 + 2])).var(), 1),
        (lambda p, x: np.std(x.phi, ddof=1), 0.5**0.5),
        (lambda p, x: np.clip(p.w + 3, max=2).sum() + (p.w - 1).clip(0, None).sum(), 4),
    ],
)
def test_scalar_edge_case_matches_numpy(compute_value, expected, backend):
    def rule(p, x, alpha, beta):
        p.result = compute_value(p, x)

    result = simulate_rule(rule, backend, (*ac.examples.stay_or_go(), 0), memory={"result": 0})
    np.testing.assert_allclose(result.memory["result"][:, 1], expected, rtol=1e-12)


@each_backend
def test_exp_is_accurate_to_a_few_ulps(backend):
    def rule(p, x, alpha, beta):
        p.y = np.exp(p.y)

    y = np.concatenate(
        [np.geomspace(1e-18, 709, 2000), -np.geomspace(1e-18, 707, 2000), [0, -np.inf, np.inf]]
    )
    np.testing.assert_allclose(
        simulate_rule(rule, backend, memory={"y": y}).memory["y"][0, 1], np.exp(y), rtol=2e-15
    )


def add_large_mask(p, x, alpha, beta):
    p.u = p.w - 1e30 * (np.ones(len(p.w)) - x.phi)


def add_cancelling_features(p, x, alpha, beta):
    p.w += 1e30 * (x.phi - x.phi_next) * (x.state == x.next_state)
    p.theta += 1e30 * x.psi + (x.entropy_gradient - 1e30 * x.psi)


def sum_after_cancellation(p, x, alpha, beta):
    large = p.w + 1e30 * x.phi
    p.u = p.w * (large - large * x.phi).sum()


def add_cancelling_vectors(p, x, alpha, beta):
    p.u = (1e30 * np.ones(len(p.w)) - 1e30 * x.phi) + (p.w + x.phi_next)


@each_backend
@pytest.mark.parametrize("shape", [(2, 2), (20, 3), (9, 11)])
@pytest.mark.parametrize(
    "rule", [add_large_mask, add_cancelling_features, sum_after_cancellation, add_cancelling_vectors]
)
def test_sparse_arithmetic_is_not_reassociated(rule, shape, backend):
    S, A = shape
    mdp = ac.MDP(np.repeat((np.eye(S) / 2 + 0.5 / S)[:, None], A, axis=1), np.ones(shape), 0.9)
    model = mdp, ac.Softmax.tabular(mdp), np.linspace(-1, 1, S * A)
    assert_as_plain_numpy(rule, *model, backend=backend, w=np.arange(S) + 0.3, memory={"u": "w"}, runs=4)


@each_backend
@pytest.mark.parametrize("A", [2, 11])
@pytest.mark.parametrize("critic", [ac.Sarsa(), ac.Compatible()])
def test_sum_of_overlapping_segments_equals_the_sum_of_dense_vectors(critic, A, backend):
    names = "phi", "phi_mean", "phi_next", "psi"

    def rule(p, x, alpha, beta):
        p.total = (x.phi - 2 * x.phi_mean) + (3 * x.phi_next - x.psi)
        p.square = p.total @ p.total
        for name in names:
            setattr(p, name, getattr(x, name))

    mdp = build_random_mdp(3, 5, A)
    model = mdp, ac.Softmax.tabular(mdp), np.linspace(-1, 1, 5 * A)
    memory = dict.fromkeys(("total", *names), "w") | {"square": 0}
    result = simulate_rule(rule, backend, model, critic=critic, memory=memory).resume(40).memory
    expected = sum(weight * result[name] for weight, name in zip((1, -2, 3, -1), names, strict=True))
    np.testing.assert_allclose(result["total"], expected, atol=1e-14)
    np.testing.assert_allclose(result["square"], (expected**2).sum(axis=-1), atol=1e-13)


@each_backend
def test_registers_can_be_swapped(backend):
    def rule(p, x, alpha, beta):
        p.a, p.b, p.c = p.b, p.c, p.a + p.w[x.state]

    assert_as_plain_numpy(rule, *MODEL, backend=backend, memory={"a": 1, "b": 2, "c": 3}, w=np.arange(5))


TABLE = np.arange(5.0)


def branch_on_reward(p, x, alpha, beta):
    if x.reward > 0:
        p.w += 1


def swallow_error(p, x, alpha, beta):
    try:  # noqa: SIM105
        p.w += max(x.reward, 0)
    except Exception:
        pass


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (branch_on_reward, r"np\.where(.|\n)*if x.reward > 0:"),
        (swallow_error, r"np\.maximum(.|\n)*max\(x.reward, 0\)"),
        (create_assignment_rule("w", lambda p, x: p.w + x.psi), r"lengths 5 and 15(.|\n)*p.w \+ x.psi"),
        (
            create_assignment_rule("w", lambda p, x: x.reward),
            r"p.w has shape \(5,\), and is assigned shape \(\)",
        ),
        (create_assignment_rule("w", lambda p, x: p.w @ x.psi), "two vectors of equal length"),
        (create_assignment_rule("w", lambda p, x: p.w * math.exp(x.reward)), "not math's"),
        (create_assignment_rule("w", lambda p, x: p.w * TABLE[x.state]), "put it in memory"),
        (create_assignment_rule("w", lambda p, x: p.w * (x.state in {1, 2})), "ordinary number"),
        (
            create_assignment_rule("w", lambda p, x: p.w * p.w[x.state + 1]),
            "from 1 to 5, and the vector has 5",
        ),
        (create_assignment_rule("w", lambda p, x: p.w * p.w[x.reward]), "one integer"),
        (create_assignment_rule("w", lambda p, x: p.w[::-1]), "slice"),
        (
            create_assignment_rule("w", lambda p, x: p.w[x.state + np.arange(2)]),
            "from 0 to 5, and the vector has 5",
        ),
        (create_assignment_rule("w", lambda p, x: p.w[p.w > 0]), "for a mask np.where"),
        (create_assignment_rule("w", lambda p, x: p.w * np.max([x.reward, 0])), r"np.maximum\(a, b\)"),
        (create_assignment_rule("w", lambda p, x: np.arctan(p.w)), "np.arctan is not available"),
        (create_assignment_rule("w", lambda p, x: np.outer(p.w, p.w)), "np.outer is not available"),
        (create_assignment_rule("w", lambda p, x: np.eye(5) @ p.w), "numbers and vectors"),
        (create_assignment_rule("w", lambda p, x: np.exp(p.w > 0)), "float16"),
        (create_assignment_rule("w", lambda p, x: (p.w > 0) - (p.w < 0)), "NumPy rejects"),
        (create_assignment_rule("w", lambda p, x: np.zeros(5).__iadd__(x.phi)), "ordinary array"),
        (create_assignment_rule("w", lambda p, x: x.features), "no x.features"),
        (create_assignment_rule("w", lambda p, x: x.phi_mean), "critic of actions"),
        (create_assignment_rule("u", lambda p, x: 1), "There is no p.u"),
        (create_assignment_rule("k", lambda p, x: 1), "p.k is a constant"),
    ],
)
def test_unsupported_expression_error_names_the_users_file(rule, message):
    with pytest.raises(ac.RuleError, match=message) as caught:
        simulate_rule(rule, constants={"k": 1})
    assert f"of {Path(__file__).parents[1]}" in str(caught.value)


def test_error_names_the_function_and_line():
    with pytest.raises(
        ac.RuleError, match=f"In branch_on_reward, line {inspect.getsourcelines(branch_on_reward)[1] + 1} "
    ):
        simulate_rule(branch_on_reward)


def test_rule_that_only_returns_is_rejected():
    with pytest.raises(ac.RuleError, match="in place"):
        simulate_rule(lambda p, x, alpha, beta: p.w + beta * x.phi)


@each_backend
def test_edited_closure_takes_effect_without_recompilation(backend):
    rate, table = 2.0, np.arange(5.0)

    def add_scaled_table(p, scale):
        p.w += scale * rate * table

    def rule(p, x, alpha, beta, scale):
        add_scaled_table(p, scale * p.k)

    assert simulate_rule(partial(rule, scale=7), backend, constants={"k": 1}).w[0, 1].tolist() == [
        0,
        14,
        28,
        42,
        56,
    ]
    compilation_count = executor.get_kernel.cache_info().misses
    rate, table[0] = 3.0, -1
    assert simulate_rule(partial(rule, scale=5), backend, constants={"k": 2}).w[0, 1].tolist() == [
        -30,
        30,
        60,
        90,
        120,
    ]
    assert executor.get_kernel.cache_info().misses == compilation_count


def test_chain_of_vector_expressions_does_not_expand_exponentially():
    def rule(p, x, alpha, beta):
        for _ in range(40):
            p.theta = 0.5 * (p.theta + np.tanh(p.theta + x.psi))

    assert_as_plain_numpy(rule, *MODEL, backend="numba")


@pytest.mark.parametrize("seed", range(40))
def test_random_rule_tangent_matches_finite_difference(seed):
    rule, source, model, choices = generate_random_rule(seed)
    choices["box"] = None

    def apply_damped_rule(p, x, alpha, beta):
        """Move by about beta times the rule's update."""
        before = {name: getattr(p, name) * 1.0 for name in ("theta", "w", "u", "m", "c")}
        rule(p, x, np.float64(0.3), np.float64(0.7))
        for name, old in before.items():
            setattr(p, name, old + np.tanh(beta * (getattr(p, name) - old)))

    arguments = {
        "rule": apply_damped_rule,
        "steps": 1,
        "runs": 3,
        "backend": "numba" if seed % 2 else "numpy",
        **choices,
    }
    result = ac.simulate(*model, alpha=1e-7, beta=1e-7, **arguments)
    histories = [result.theta, result.w, *(np.atleast_3d(result.memory[name]) for name in choices["memory"])]
    mean_updates = ac.sample_updates(*model, **arguments)
    expected = np.hstack([history[:, 1] - history[:, 0] for history in histories]) / 1e-7
    np.testing.assert_allclose(np.hstack(mean_updates), expected, rtol=1e-4, atol=1e-4, err_msg=source)


@each_backend
@pytest.mark.parametrize("A", [1, 3, 11])
def test_double_q_learning_reads_and_writes_rows(A, backend):
    def apply_double_q_learning(p, x, alpha, beta):
        pair, row = x.state * A + x.action, x.next_state * A + np.arange(A)
        p.q_row = p.a[row]
        p.a[pair] += beta * (x.reward + x.gamma * p.b[row][p.a[row].argmax()] - p.a[pair])
        p.b[pair] += beta * (x.reward + x.gamma * p.a[row].max() - p.b[pair])
        p.b[row] -= alpha * p.q_row
        p.theta[x.state * A + np.argmin(p.b[row])] += alpha
        p.w[[0, -1, 0]] = p.w[[-1, 0, x.state]] + 1
        p.w[np.array([1, 2])] = x.reward

    mdp, rng = build_random_mdp(3, 5, A), np.random.default_rng(0)
    memory = {"a": rng.integers(2, size=5 * A), "b": rng.normal(size=5 * A), "q_row": np.zeros(A)}
    model = mdp, ac.Softmax.tabular(mdp), np.zeros(5 * A)
    assert_as_plain_numpy(apply_double_q_learning, *model, backend=backend, memory=memory, steps=8)


@pytest.mark.parametrize("A", [2, 3, 4, 7])
def test_adjacent_accesses_keep_their_order(A):
    """Adjacent accesses are vectorised, unless they repeat a value or another access intervenes."""

    def rule(p, x, alpha, beta):
        row, row_next = (s * A + np.arange(A) for s in (x.state, x.next_state))
        p.a[row] += beta * (p.a[row_next] - p.a[row]) + x.reward
        p.a[row_next] = np.tanh(p.a[row]) * np.arange(A)
        p.b[row] = x.reward
        p.b[x.next_state * A + 1] += 1
        p.b[row] += p.a[row_next]
        p.theta[row] = p.a[row]

    mdp, rng = build_random_mdp(3, 4, A), np.random.default_rng(0)
    model, memory = (mdp, ac.Softmax.tabular(mdp), np.zeros(4 * A)), {k: rng.normal(size=4 * A) for k in "ab"}
    assert_as_plain_numpy(rule, *model, backend="numba", memory=memory, steps=6, runs=35)
