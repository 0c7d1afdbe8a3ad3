"""The advantage estimators against their definitions, and their means against exact answers."""

import math

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import build_random_mdp
from scipy import stats

import acbook as ac


def create_tables(mdp, seed):
    """Return a target policy, a behaviour policy and values."""
    rng = np.random.default_rng(seed)
    return *ac.compute_softmax(rng.normal(size=(2, *mdp.R.shape)), mdp), 3 * rng.normal(size=mdp.n_states)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.sampled_from([None, 1, 4]), st.integers(1, 9), st.sampled_from([0, 0.7, 1]))
def test_gae_is_the_weighted_mean_of_n_step_returns(seed, time_limit, steps, gae_lambda):
    mdp = build_random_mdp(seed, terminal=1)
    pi, _, values = create_tables(mdp, seed)
    batch = ac.RolloutCollector(mdp, envs=3, time_limit=time_limit, seed=seed).collect(pi, steps)
    advantages = ac.compute_gae(batch, values, gae_lambda)
    for env, t in np.ndindex(3, steps):
        expected, reward_sum = -values[batch.states[0, env, t]], 0
        for k in range(steps - t):
            index = 0, env, t + k
            reward_sum += 0.9**k * batch.rewards[index]
            bootstrap = 0 if batch.terminated[index] else 0.9 ** (k + 1) * values[batch.next_states[index]]
            is_last = batch.terminated[index] or batch.truncated[index] or t + k == steps - 1
            expected += gae_lambda**k * (1 if is_last else 1 - gae_lambda) * (reward_sum + bootstrap)
            if is_last:
                break
        assert advantages[0, env, t] == pytest.approx(expected, abs=1e-12)
    on_policy = ac.compute_vtrace(batch, values, pi, gae_lambda=gae_lambda)
    np.testing.assert_allclose(on_policy.advantages, advantages, atol=1e-12)
    np.testing.assert_allclose(on_policy.targets, advantages + values[batch.states], atol=1e-12)


@pytest.mark.parametrize(
    ("steps", "time_limit", "expected"),
    [
        *zip(
            (1, 2, 5, 16, 128), [None] * 5, (-0.616667, -0.086792, 0.029064, 0.104051, 0.133410), strict=True
        ),
        *((2, 4, 0.030617), (2, 5, -0.202045), (5, 5, 0.022364)),
    ],
)
def test_stay_or_go_expected_update_matches_independent_values(steps, time_limit, expected):
    mdp, _ = ac.examples.stay_or_go()
    options = {"steps": steps, "time_limit": time_limit, "gae_lambda": 0.9}
    update = ac.compute_expected_update(mdp, np.full((2, 2), 0.5), [6, 3], **options)
    assert update.logit_gradient[0, 1] == pytest.approx(expected, abs=5e-7)


def create_layered_mdp(successors, terminal=()):
    """State 0 is initial. Each action has its own random distribution on ``successors[s]``."""
    rng, S = np.random.default_rng(0), len(successors)
    P = np.zeros((S, 2, S))
    for state, targets in enumerate(successors):
        P[state][:, targets] = rng.dirichlet(np.full(len(targets), 3), 2)
    R = rng.normal(size=(S, 2)) * ~np.isin(np.arange(S), terminal)[:, None]
    return ac.MDP(P, R, 0.9, start=np.eye(S)[0], terminal=terminal)


MODELS = {
    "dense": lambda: build_random_mdp(0, terminal=1, unavailable=2),
    "ring": lambda: create_layered_mdp([[1], [2], [3], [0]]),
    "even-episodes": lambda: create_layered_mdp([[1], [0, 2], [2]], [2]),
    "fixed-length": lambda: create_layered_mdp([[1], [2], [3], [3]], [3]),
    "two-periodic-classes": lambda: create_layered_mdp([[1, 2, 3], [2], [1], [4], [5], [3]]),
    "may-never-end": lambda: create_layered_mdp([[1, 3], [2], [1], [3]], [3]),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("steps", "time_limit"), [(6, None), (4, None), (6, 4), (6, 5), (3, 12)])
@pytest.mark.parametrize("is_off_policy", [False, True])
def test_sampled_gradients_average_to_the_expected_update(name, steps, time_limit, is_off_policy):
    mdp = MODELS[name]()
    pi, mu, values = create_tables(mdp, 1)
    thresholds = {"rho_bar": 1.5, "c_bar": 0.8} if is_off_policy else {}
    collector = ac.RolloutCollector(mdp, runs=200, envs=10, time_limit=time_limit)
    collector.collect(mu if is_off_policy else pi, 10 * steps)
    sums = [0, 0]
    for _ in range(60):  # a multiple of every period
        batch = collector.collect(mu if is_off_policy else pi, steps)
        targets, advantages = ac.compute_vtrace(batch, values, pi, gae_lambda=0.9, **thresholds)
        sums[0] += batch.compute_logit_gradient(advantages, pi) / 60
        sums[1] += batch.compute_value_gradient(targets - batch.gather_values(values)) / 60
    options = thresholds | {"time_limit": time_limit, "behaviour": mu if is_off_policy else None}
    expected = ac.compute_expected_update(mdp, pi, values, steps=steps, gae_lambda=0.9, **options)
    wrong = ac.compute_expected_update(mdp, pi, values, steps=steps, gae_lambda=0.6, **options)
    tolerances = [5 * stats.sem(samples) + 1e-12 for samples in sums]
    for samples, exact, tolerance in zip(sums, expected, tolerances, strict=True):
        assert np.all(abs(samples.mean(axis=0) - exact) <= tolerance)
    assert np.any(abs(sums[1].mean(axis=0) - wrong.value_gradient) > tolerances[1])


@pytest.mark.parametrize("c_bar", [0.3, 1])
def test_vtrace_fixed_point_is_the_value_of_the_clipped_policy(c_bar):
    mdp, _ = ac.examples.stay_or_go()
    pi, mu = [[0.2, 0.8]] * 2, [[0.5, 0.5]] * 2
    values = ac.evaluate_table(mdp, [[2 / 7, 5 / 7]] * 2).v
    np.testing.assert_allclose(values, [17.391304, 19.652174], atol=5e-7)
    update = ac.compute_expected_update(mdp, pi, [values, values + 1], steps=8, behaviour=mu, c_bar=c_bar)
    assert abs(update.value_gradient[0]).max() < 1e-13 < 0.01 < abs(update.value_gradient[1]).min()


def test_sticky_chain_with_large_values_and_saturated_policy_keeps_six_digits():
    rare, gamma = 2.0**-40, 1 - 2.0**-30
    P = [[[1 - rare, rare], [1 - 2 * rare, 2 * rare]], [[3 * rare, 1 - 3 * rare], [rare, 1 - rare]]]
    R, pi, v = [[1, 2], [0.5, 1]], [[1 - rare, rare], [0.25, 0.75]], [2.0**30 + 0.25, 2.0**30 - 3]
    update = ac.compute_expected_update(ac.MDP(P, R, gamma), pi, v, steps=2)
    with mpmath.workdps(60):
        P, R, pi, v = (np.vectorize(mpmath.mpf)(np.array(x, float)) for x in (P, R, pi, v))
        chain, delta = (pi[..., None] * P).sum(axis=1), R + gamma * P @ v - v[:, None]
        d = np.array([chain[1, 0], chain[0, 1]]) / (chain[1, 0] + chain[0, 1])
        q = delta + gamma / 2 * P @ (pi * delta).sum(axis=1)
        mean = (pi * q).sum(axis=1)
        expected = (d[:, None] * pi * (q - mean[:, None])).astype(float), (d * mean).astype(float)
    np.testing.assert_allclose(update.logit_gradient, expected[0], rtol=1e-6)
    np.testing.assert_allclose(update.value_gradient, expected[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "p", "weight"), [(2, 0.3, 1), (4, 0.1, 1.690282), (4, 0.5, 1.616025), (8, 0.1, 2.327689)]
)
def test_grpo_on_binary_rewards_scales_the_gradient_by_the_known_weight(size, p, weight):
    rewards = np.tri(size + 1, size, -1)
    advantages = ac.compute_group_advantages(rewards, "mean", divide_by_std=True)
    probabilities = [math.comb(size, k) * p**k * (1 - p) ** (size - k) for k in range(size + 1)]
    update = probabilities @ (advantages * (rewards - p)).mean(axis=1)
    assert update / (p * (1 - p)) == pytest.approx(weight, abs=5e-7)


def test_group_advantages_of_small_and_constant_groups():
    np.testing.assert_allclose(ac.compute_group_advantages([1, 2, 6]), [1 - 4, 2 - 3.5, 6 - 1.5])
    assert not ac.compute_group_advantages([[0.1] * 7, [1e300] * 7], "mean", divide_by_std=True).any()
    with pytest.raises(ValueError, match="at least 2"):
        ac.compute_group_advantages([[1], [2]])


def test_entropy_gradient_matches_central_differences():
    mdp = build_random_mdp(0, unavailable=3)
    logits = np.random.default_rng(0).normal(size=mdp.R.shape)
    batch = ac.RolloutCollector(mdp).collect(ac.compute_softmax(logits, mdp), 30)
    shifts = 1e-5 * np.eye(15).reshape(15, 5, 3)
    high, low = (stats.entropy(ac.compute_softmax(logits + x, mdp), axis=-1) for x in (shifts, -shifts))
    expected = (high - low)[:, batch.states.ravel()].mean(axis=1) / 2e-5
    np.testing.assert_allclose(batch.compute_entropy_gradient().ravel(), expected, atol=1e-9)
