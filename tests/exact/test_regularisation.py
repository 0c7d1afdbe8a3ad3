"""Entropy and KL regularisation, against closed forms, finite differences and value iteration."""

import hard_models as hard
import numpy as np
import pytest
from numpy.testing import assert_allclose
from random_models import build_random_mdp, build_random_policy
from scipy.special import expit, logsumexp, rel_entr, softmax

import acbook as ac


@pytest.mark.parametrize(("gamma", "terminal"), [(0, 0), (0.9, 0), (1, 2)])
@pytest.mark.parametrize(("evaluate", "field"), [(ac.evaluate, "J"), (ac.evaluate_average, "gain")])
def test_entropy_gradient_matches_finite_differences(gamma, terminal, evaluate, field):
    mdp = build_random_mdp(2, gamma=gamma, terminal=terminal, unavailable=2)
    policy, theta = build_random_policy(2, mdp)
    shifted = theta + np.multiply.outer([1e-5, -1e-5], np.eye(3))
    up, down = getattr(evaluate(mdp, policy, shifted, entropy=0.7), field)
    assert_allclose(evaluate(mdp, policy, theta, entropy=0.7).gradient, (up - down) / 2e-5, atol=1e-7)


@pytest.mark.parametrize(("gamma", "terminal"), [(0.9, 0), (0.5, 1), (1, 2)])
@pytest.mark.parametrize("tau", [1e-9, 0.01, 1, 1e4])
def test_soft_optimum_matches_soft_value_iteration(gamma, terminal, tau):
    mdp, v = build_random_mdp(3, gamma=gamma, terminal=terminal, unavailable=2), np.zeros(5)
    for _ in range(300):
        v = tau * logsumexp((q := mdp.R + gamma * mdp.P @ v) / tau, axis=1) * ~mdp.is_terminal
    optimum = ac.optimal(mdp, entropy=tau)
    assert_allclose(optimum.v, v, rtol=1e-9)
    assert_allclose(optimum.policy, softmax(q / tau, axis=1), rtol=1e-6, atol=1e-300)
    assert_allclose(ac.evaluate_table(mdp, optimum.policy, entropy=tau).q, q, rtol=1e-9)


@pytest.mark.parametrize(
    "mdp", [build_random_mdp(4, unavailable=2), build_random_mdp(5, terminal=1), hard.build_river_swim(200)]
)
@pytest.mark.parametrize("tau", [0.01, 2])
def test_soft_average_optimum_solves_the_soft_bellman_equation(mdp, tau):
    optimum, is_live = ac.optimal_average(mdp, entropy=tau), ~mdp.is_terminal
    q = (mdp.R + mdp.P @ optimum.h)[is_live]
    assert_allclose(optimum.h[is_live] + optimum.gain, tau * logsumexp(q / tau, axis=1), atol=1e-9)
    assert_allclose(ac.evaluate_average_table(mdp, optimum.policy, entropy=tau).gain, optimum.gain)


def test_soft_optimum_values_the_entropy_of_a_zero_reward_state():
    mdp = ac.MDP(np.eye(3)[[[2, 1], [1, 1], [2, 2]]], [[1, 0], [0, 0], [0, 0]], 0.9, [1, 0, 0], terminal=[2])
    optimum = ac.optimal(mdp, entropy=1 / 3)
    assert_allclose(optimum.policy[:2, 1], [512 / (512 + np.e**3), 0.5])
    assert_allclose(optimum.J, np.log(512 + np.e**3) / 3)


def test_entropy_of_a_nearly_deterministic_policy():
    mdp, policy = ac.MDP(np.ones((1, 2, 1)), [[0, 0]], 0.5), ac.Softmax([[[1], [0]]])
    evaluation = ac.evaluate(mdp, policy, [[50], [1000]], entropy=1)
    assert_allclose([evaluation.J[0], evaluation.gradient[0, 0]], np.array([2 * 51, -2 * 50]) * expit(-50))
    assert_allclose(evaluation.advantage[1], [[0, 1000]])
    table = ac.evaluate_table(mdp, [[[1, 0]], evaluation.policy[0]], entropy=1)
    assert_allclose(table.J, [0, evaluation.J[0]])
    assert table.advantage[0].tolist() == [[0, np.inf]]


def test_undiscounted_soft_optimum_is_finite_only_if_the_loop_cost_exceeds_its_entropy():
    def build_loop_with_exit(reward):
        return ac.MDP(np.eye(2)[[[0, 0, 1], [1, 1, 1]]], [[reward, reward, 0], [0, 0, 0]], 1, terminal=[1])

    assert_allclose(ac.optimal(build_loop_with_exit(-1), entropy=1).J, -np.log(1 - 2 / np.e))
    with pytest.raises(ValueError, match="entropy for ever"):
        ac.optimal(build_loop_with_exit(-0.5), entropy=1)


def test_soft_policy_excludes_actions_that_preclude_termination():
    P, R = np.eye(3)[[[2, 2, 1], [1, 1, 1], [2, 2, 2]]], [[0, 0, 9], [-1] * 3, [0] * 3]
    optimum = ac.optimal(ac.MDP(P, R, 1, [1, 0, 0], terminal=[2]), entropy=1)
    assert_allclose(optimum.v, [np.log(2), np.nan, 0])
    assert_allclose(optimum.policy[0], [0.5, 0.5, 0])


@pytest.mark.parametrize("tau", [-1, np.nan, np.inf, [1, 2], "hot"])
def test_invalid_entropy_raises(tau):
    mdp = hard.build_stay_or_go()
    with pytest.raises((ValueError, TypeError), match="entropy"):
        ac.optimal(mdp, entropy=tau)
    with pytest.raises((ValueError, TypeError), match="entropy"):
        ac.evaluate(mdp, ac.Softmax.tabular(mdp), np.zeros(4), entropy=tau)


def test_zero_reward_loop_has_no_undiscounted_soft_optimum():
    """Leaving with probability p earns about log(1 / p), which grows slowly but without bound."""
    with pytest.raises(ValueError, match="entropy for ever"):
        ac.optimal(ac.MDP(np.eye(2)[[[0, 1], [1, 1]]], [[0, 1], [0, 0]], 1, terminal=[1]), entropy=0.1)


def test_reward_shift_leaves_the_soft_policy_unchanged():
    original, shifted = (
        ac.optimal(hard.build_stay_or_go(1 - 1e-6, offset), entropy=1) for offset in (0, 1e9)
    )
    assert_allclose(shifted.policy, original.policy, rtol=1e-6)


def build_reference(mdp, seed=0, excluded=()):
    weights = np.random.default_rng(seed).uniform(0.05, 1, mdp.R.shape) ** 3 * mdp.available
    for pair in excluded:
        weights[pair] = 0
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("gamma", "terminal"), [(0, 0), (0.9, 0), (1, 2)])
def test_kl_values_solve_the_bellman_equation_with_scipy_relative_entropy(gamma, terminal):
    mdp = build_random_mdp(6, gamma=gamma, terminal=terminal, unavailable=2)
    (policy, theta), reference = build_random_policy(6, mdp), build_reference(mdp)
    pi = policy.probabilities(theta, mdp)
    reward = (pi * np.where(mdp.available, mdp.R, 0) - 0.7 * rel_entr(pi, reference)).sum(axis=1)
    v = np.linalg.solve(np.eye(5) - gamma * np.einsum("sa,sat->st", pi, mdp.P), reward * ~mdp.is_terminal)
    for evaluation in (
        ac.evaluate(mdp, policy, theta, entropy=0.7, reference=reference),
        ac.evaluate_table(mdp, pi, entropy=0.7, reference=reference),
    ):
        assert_allclose(evaluation.v, v)
        assert_allclose(evaluation.q, mdp.R + gamma * mdp.P @ v)
    average = ac.evaluate_average_table(mdp, pi, entropy=0.7, reference=reference)
    assert_allclose(average.gain, ac.evaluate_average_table(mdp, pi).stationary @ reward)


@pytest.mark.parametrize(("gamma", "terminal"), [(0.9, 0), (1, 2)])
@pytest.mark.parametrize(("evaluate", "field"), [(ac.evaluate, "J"), (ac.evaluate_average, "gain")])
def test_kl_gradient_matches_finite_differences(gamma, terminal, evaluate, field):
    mdp = build_random_mdp(2, gamma=gamma, terminal=terminal, unavailable=2)
    (policy, theta), options = (
        build_random_policy(2, mdp),
        {"entropy": 0.7, "reference": build_reference(mdp)},
    )
    up, down = getattr(
        evaluate(mdp, policy, theta + np.multiply.outer([1e-5, -1e-5], np.eye(3)), **options), field
    )
    assert_allclose(evaluate(mdp, policy, theta, **options).gradient, (up - down) / 2e-5, atol=1e-7)


@pytest.mark.parametrize(("gamma", "terminal"), [(0.9, 0), (1, 2)])
@pytest.mark.parametrize("tau", [1e-9, 0.01, 1, 1e4])
@pytest.mark.parametrize("excluded", [(), [(0, 0), (1, 2), (2, 1)]])
def test_kl_optimum_matches_weighted_soft_value_iteration(gamma, terminal, tau, excluded):
    mdp, v = build_random_mdp(3, gamma=gamma, terminal=terminal), np.zeros(5)
    reference, is_live = build_reference(mdp, excluded=excluded), ~mdp.is_terminal
    for _ in range(300):
        q = np.where(reference > 0, mdp.R + gamma * mdp.P @ v, -np.inf)
        v = tau * logsumexp(q / tau, b=reference, axis=1) * is_live
    optimum, weights = ac.optimal(mdp, entropy=tau, reference=reference), reference * softmax(q / tau, axis=1)
    assert_allclose(optimum.v, v, rtol=1e-8)
    assert_allclose(optimum.policy[is_live], (weights / weights.sum(axis=1)[:, None])[is_live], rtol=1e-6)
    assert_allclose(ac.evaluate_table(mdp, optimum.policy, entropy=tau, reference=reference).v, v, rtol=1e-8)


@pytest.mark.parametrize(
    "mdp", [build_random_mdp(4, unavailable=2), build_random_mdp(5, terminal=1), hard.build_river_swim(200)]
)
def test_kl_average_optimum_solves_the_weighted_bellman_equation(mdp):
    reference, is_live = build_reference(mdp), ~mdp.is_terminal
    optimum = ac.optimal_average(mdp, entropy=0.3, reference=reference)
    backup = 0.3 * logsumexp((mdp.R + mdp.P @ optimum.h) / 0.3, b=reference, axis=1)
    assert_allclose((optimum.h + optimum.gain)[is_live], backup[is_live], atol=1e-8)


def test_kl_penalty_makes_a_rewarding_loop_finite():
    """exp(v) = 0.1 exp(1 + v) + 0.9, although the unregularised optimum is infinite."""
    mdp = ac.MDP(np.eye(2)[[[0, 1], [1, 1]]], [[1, 0], [0, 0]], 1, terminal=[1])
    assert_allclose(ac.optimal(mdp, entropy=1, reference=[[0.1, 0.9]] * 2).J, np.log(0.9 / (1 - 0.1 * np.e)))
    with pytest.raises(ac.NoAnswer, match="infinite"):
        ac.optimal(mdp, entropy=1, reference=[[0.5, 0.5]] * 2)


@pytest.mark.parametrize("shift", [1e9, -1e13])
def test_reward_shift_changes_neither_kl_advantage_nor_kl_optimum(shift):
    options = {"entropy": 1, "reference": [[0.2, 0.8], [0.6, 0.4]]}
    original, shifted = hard.build_stay_or_go(0.999), hard.build_stay_or_go(0.999, shift)
    assert_allclose(ac.optimal(shifted, **options).policy, ac.optimal(original, **options).policy, rtol=1e-6)
    actual, expected = (
        ac.evaluate_table(mdp, np.full((2, 2), 0.5), **options) for mdp in (shifted, original)
    )
    assert_allclose(actual.advantage, expected.advantage, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": [[0.5, 0.5]] * 2}, "reference requires entropy"),
        ({"entropy": 1, "reference": [[0.5, 0.6]] * 2}, "sum of reference"),
        ({"entropy": 1, "reference": [[1 / 3] * 3] * 2}, "reference must have shape"),
        ({"entropy": 1, "reference": [[[0.5, 0.5]] * 2] * 3}, "reference must be one table"),
        ({"entropy": 1, "reference": [[0.5, 0.5], [1, 0]]}, r"infinite: reference\[1, 1\] is 0"),
    ],
)
def test_invalid_reference_raises(options, message):
    mdp = hard.build_stay_or_go()
    with pytest.raises(ValueError, match=message):
        ac.evaluate(mdp, ac.Softmax.tabular(mdp), np.zeros(4), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tau", [1e-300, 1e9, 1e100, 1e280])
@pytest.mark.parametrize(("gamma", "terminal"), [(0.9, 0), (1, 2)])
def test_extreme_entropy_gives_the_limit_without_warnings(tau, gamma, terminal):
    mdp = build_random_mdp(3, gamma=gamma, terminal=terminal, unavailable=2)
    policy, theta = ac.Softmax.tabular(mdp), np.random.default_rng(0).normal(size=15)
    no_rewards = mdp.replace(R=np.where(mdp.available, 0, -np.inf))
    limit, limit_tau, scale = (mdp, 0, 1) if tau < 1 else (no_rewards, 1, tau)
    for compute in (
        lambda model, entropy: ac.optimal(model, entropy=entropy).v,
        lambda model, entropy: ac.optimal_average(model, entropy=entropy).gain,
        lambda model, entropy: ac.evaluate(model, policy, theta, entropy=entropy).gradient,
        lambda model, entropy: ac.evaluate_average(model, policy, theta, entropy=entropy).gradient,
    ):
        assert_allclose(compute(mdp, tau) / scale, compute(limit, limit_tau), rtol=1e-6, atol=1e-8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("evaluate", [ac.evaluate, ac.evaluate_average])
def test_entropy_bonus_that_overflows_raises_without_warnings(evaluate):
    mdp = hard.build_stay_or_go()
    with pytest.raises(ac.NoAnswer, match="too large"):
        _ = evaluate(mdp, ac.Softmax.tabular(mdp), [5, 0, 0, 0], entropy=1e308).gradient
    with pytest.raises(ac.NoAnswer, match="range of float64"):
        ac.optimal(mdp, entropy=1e308)
