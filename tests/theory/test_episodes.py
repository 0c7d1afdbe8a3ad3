"""The closed forms under Episodes, against fractions, an enumeration of trajectories and the sampler."""

import itertools
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from hard_models import build_queue, transform_rewards
from oracle import assert_six_digits, build_precise_model, invert_matrix, mp, multiply_sparse, to_mpmath
from pytest import approx
from random_models import build_random_mdp, build_random_policy
from theory_oracle import CHAINS, build_features, build_polynomial_policy

import acbook as ac

STAY_OR_GO = *ac.examples.stay_or_go(), 0
TRACES = {"actor_trace": 0.8, "critic_trace": 0.5}
BEHAVIOUR = [[0.4, 0.6], [0.7, 0.3], [0.5, 0.5], [0.5, 0.5]]
CHOICES = {
    "one-step": {},
    "traces": TRACES,
    "full traces": {"actor_trace": 1, "critic_trace": 1},
    "ratios": {"behaviour": BEHAVIOUR, "correction": "ratios", "state_weights": [2, 0.5, 1, 0], **TRACES},
    "uncorrected": {"behaviour": BEHAVIOUR, "correction": "none", **TRACES},
}
PHI, W = np.array([[1, 0.5], [-1, 2], [0.3, 1], [0, 0]]), np.array([1.0, -2.0])


def build_problem():
    mdp = build_random_mdp(2, n_states=4, n_actions=2, terminal=1)
    return mdp, *build_random_policy(2, mdp)


def enumerate_updates(mdp, policy, theta, episodes, choices):
    """The sum of the updates over an episode, divided by its length, by the backward view on every path."""
    pi, psi, gamma = policy.probabilities(theta), policy.score(theta), mdp.gamma
    b, interest = np.array(choices.get("behaviour", pi)), choices.get("state_weights", np.ones(4))
    decay = gamma * np.repeat([choices.get("actor_trace", 0), choices.get("critic_trace", 0)], [3, 2])
    total, length = np.zeros(5), 0.0
    pending = [(0, s, mdp.start[s], np.zeros(5)) for s in range(3)]
    while pending:
        t, s, probability, trace = pending.pop()
        length += probability
        for a, next_state in itertools.product(range(2), range(4)):
            rho = pi[s, a] / b[s, a] if choices.get("correction") == "ratios" else 1
            features = np.append((gamma**t if episodes.discounted else 1) * psi[s, a], PHI[s])
            z = rho * (decay * trace + interest[s] * features)
            is_last = t + 1 == episodes.length
            next_value = PHI[next_state] @ W if episodes.bootstrap or not is_last else 0
            delta = mdp.outcomes.reward[8 * s + 4 * a + next_state] + gamma * next_value - PHI[s] @ W
            path_probability = probability * b[s, a] * mdp.P[s, a, next_state]
            total += path_probability * delta * z
            if not is_last and next_state < 3:
                pending.append((t + 1, next_state, path_probability, z))
    return total / length


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.parametrize(("length", "discounted"), [(1, True), (3, True), (3, False)])
def test_expected_updates_match_an_enumeration_of_trajectories(length, discounted, bootstrap, name):
    problem, episodes = build_problem(), ac.Episodes(length, discounted, bootstrap)
    choices = {"sampling": episodes, **CHOICES[name]}
    expected = enumerate_updates(*problem, episodes, CHOICES[name])
    M, b = ac.td_system(*problem, PHI, **choices)
    assert ac.actor_direction(*problem, PHI, W, **choices) == approx(expected[:3], rel=1e-10)
    assert b - M @ W == approx(expected[3:], rel=1e-10)
    for critic in (PHI, None):
        M, b = ac.td_system(*problem, critic, **choices)
        w = ac.td_fixed_point(*problem, critic, **choices)
        assert M @ w == approx(b, abs=1e-12)
        at_fixed_point = ac.actor_direction(*problem, critic, **choices)
        assert at_fixed_point == approx(ac.actor_direction(*problem, critic, w, **choices), abs=1e-12)


def assert_within_standard_errors(samples, expected):
    standard_error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    assert np.all(abs(samples.mean(axis=0) - expected) <= 5 * standard_error)
    assert standard_error.max() < 0.02 * abs(expected).max()


@pytest.mark.parametrize(
    ("episodes", "choices"),
    [
        (ac.Episodes(3, bootstrap=False), CHOICES["ratios"]),
        (ac.Episodes(4, discounted=False), TRACES),
        (ac.Episodes(), CHOICES["ratios"]),
        (ac.Episodes(discounted=False), {"behaviour": BEHAVIOUR, "correction": "emphatic"}),
    ],
)
def test_expected_updates_match_sample_updates(episodes, choices):
    problem, choices = build_problem(), {"critic": PHI, "sampling": episodes, **choices}
    sampled = ac.sample_updates(*problem, w=W, steps=600, runs=2000, burn_in=60, backend="numpy", **choices)
    M, b = ac.td_system(*problem, **choices)
    assert_within_standard_errors(sampled.actor, ac.actor_direction(*problem, w=W, **choices))
    assert_within_standard_errors(sampled.critic, b - M @ W)


def test_sarsa_and_the_compatible_critic_match_sample_updates():
    problem, features = build_problem(), np.random.default_rng(0).normal(size=(4, 2, 2))
    choices = {"sampling": ac.Episodes(3, bootstrap=False), "critic_trace": 0.6}
    size = {"steps": 600, "runs": 1000, "burn_in": 60, "backend": "numpy"}
    M, b = ac.sarsa_system(*problem, features, **choices)
    sampled = ac.sample_updates(*problem, critic=ac.Sarsa(features), w=W, **size, **choices)
    assert_within_standard_errors(sampled.critic, b - M @ W)
    assert M @ ac.sarsa_fixed_point(*problem, features, **choices) == approx(b)
    psi = problem[1].score(problem[2])
    assert ac.compatible_critic(*problem, "td", **choices) == approx(
        ac.sarsa_fixed_point(*problem, psi, **choices)
    )


def test_stay_or_go_with_a_trace_and_a_time_limit():
    choices = {"actor_trace": 0.9, "sampling": ac.Episodes(5, discounted=False)}
    assert ac.actor_direction(*STAY_OR_GO, [[2], [1]], [3], **choices) == approx([0.022364], abs=5e-7)


@pytest.mark.parametrize("gamma", [0.9, 1 - 1e-12])
@pytest.mark.parametrize("critic", [None, [[1]]])
def test_truncation_as_termination_lowers_the_value_of_one_state(gamma, critic):
    """Four of five steps bootstrap, so v = 1 + 0.8 gamma v, which is 25 / 7 at gamma = 0.9."""
    mdp = ac.MDP([[[1]]], [[1]], gamma)
    w = ac.td_fixed_point(mdp, ac.Softmax.tabular(mdp), 0, critic, sampling=ac.Episodes(5, bootstrap=False))
    assert w == approx([1 / (1 - 0.8 * gamma)], rel=1e-9)


def test_a_state_first_reached_at_the_time_limit_keeps_its_initial_value():
    assert ac.state_law(*STAY_OR_GO, sampling=ac.Episodes(1)).tolist() == [1, 0]
    assert ac.td_fixed_point(*STAY_OR_GO, w=[0, 7], sampling=ac.Episodes(1)) == approx([3.65 / 0.55, 7])


def test_rare_states_of_a_queue_keep_six_digits():
    mdp, length = build_queue(24, (0.01, 0.05), 0.9), 30
    problem, to_fractions = (mdp, ac.Softmax.tabular(mdp), np.zeros(48)), np.vectorize(Fraction)
    P, visits = to_fractions(mdp.P).mean(axis=1), [to_fractions(mdp.start)]
    for _ in range(length - 1):
        visits.append(visits[-1] @ P)
    d = np.sum(visits, axis=0)
    assert d.min() < 1e-25
    assert ac.state_law(*problem, sampling=ac.Episodes(length)) == approx(
        np.float64(d / length), rel=1e-9, abs=0
    )
    continuation = np.float64(1 - visits[-1] / d)
    expected = np.linalg.solve(np.eye(24) - 0.9 * continuation[:, None] * np.float64(P), mdp.R.mean(axis=1))
    assert ac.td_fixed_point(*problem, sampling=ac.Episodes(length, bootstrap=False)) == approx(expected)


@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.parametrize("critic", ["groups", "powers"])
@pytest.mark.parametrize(("name", "shift"), [("steep queue", 0), ("short wells", 1e5), ("rare rewards", 0)])
def test_hard_chains_match_the_backward_view_in_high_precision(name, shift, critic, bootstrap):
    mdp, length, lam = transform_rewards(CHAINS[name](), shift=shift), 30, 0.75
    (policy, theta), phi = build_polynomial_policy(mdp), build_features(critic, mdp.n_states)
    P, pi, P_pi, R = build_precise_model(mdp, policy.probabilities(theta))
    Phi, d, gamma = to_mpmath(phi), to_mpmath(mdp.start), mp.mpf(mdp.gamma)
    next_Phi, trace, M, b, visits = multiply_sparse(P_pi, Phi), 0 * Phi, 0, 0, []
    discounts = [gamma] * (length - 1) + [gamma * bootstrap]
    for discount in discounts:  # trace[s] = E[z_t 1{S_t = s}]
        trace = d[:, None] * Phi + multiply_sparse(P_pi.T, trace) * (gamma * lam)
        M, b = M + trace.T @ (Phi - next_Phi * discount), b + trace.T @ (pi * R).sum(axis=1)
        visits.append(d)
        d = multiply_sparse(P_pi.T, d)
    v = Phi @ (invert_matrix(M) @ b)
    next_v, psi = multiply_sparse(P.reshape(pi.size, -1), v).reshape(pi.shape), to_mpmath(policy.score(theta))
    terms = [
        (visits[t][:, None] * pi * (R + next_v * discounts[t] - v[:, None]) * gamma**t)[..., None] * psi
        for t in range(length)
    ]
    update, magnitude = (
        x.sum(axis=(0, 1, 2)) / np.sum(visits) for x in (np.array(terms), abs(np.array(terms)))
    )
    problem = mdp, policy, theta, phi
    choices = {"sampling": ac.Episodes(length, bootstrap=bootstrap), "critic_trace": lam}
    assert_six_digits(phi @ ac.td_fixed_point(*problem, **choices), v, float(abs(v).max()))
    assert_six_digits(ac.actor_direction(*problem, **choices), update, magnitude.astype(float))


def test_discounted_episodes_follow_the_gradient_on_frozen_lake():
    mdp = ac.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.9)
    problem = mdp, ac.Softmax.tabular(mdp), np.random.default_rng(0).normal(size=(2, 68))
    mean_length = ac.evaluate(mdp.replace(gamma=1), *problem[1:]).horizon[:, None]
    for length in (None, 1000):
        update = ac.actor_direction(*problem, sampling=ac.Episodes(length), actor_trace=0.5)
        assert update * mean_length == approx(ac.evaluate(*problem).gradient, abs=1e-12)


def test_replay_leaves_the_expected_updates_unchanged_as_its_refusal_says():
    problem, choices = build_problem(), {"critic": PHI, "sampling": ac.Episodes(3, False, False)}
    replay = {"replay": 7, "correction": "ratios"}
    with pytest.raises(ValueError, match="replay changes neither the expected updates"):
        ac.td_system(*problem, **choices, **replay)
    size = {"steps": 600, "runs": 1000, "burn_in": 60, "backend": "numpy"}
    sampled = ac.sample_updates(*problem, w=W, **size, **choices, **replay)
    M, b = ac.td_system(*problem, **choices)
    assert_within_standard_errors(sampled.actor, ac.actor_direction(*problem, w=W, **choices))
    assert_within_standard_errors(sampled.critic, b - M @ W)


@pytest.mark.parametrize(
    ("function", "episodes", "choices", "message"),
    [
        (ac.td_bias_coefficient, ac.Episodes(5), {}, "depends on the time"),
        (ac.td_stationary_mean, ac.Episodes(5), {"beta": 0.1}, "depends on the time"),
        (ac.estimator, ac.Episodes(5), {"kind": "td"}, "depends on the time"),
        (ac.compatible_critic, ac.Episodes(5), {}, "depends on the time"),
        (ac.actor_direction, ac.Episodes(), {}, "never terminates"),
        (ac.actor_direction, ac.Episodes(10**9), {}, "MAX_RETURN_STEPS"),
        (ac.update_weights, ac.Episodes(5, False), {"correction": "emphatic"}, "with a time limit"),
    ],
)
def test_unsupported_episodes_are_refused(function, episodes, choices, message):
    with pytest.raises(ValueError, match=message):
        function(*STAY_OR_GO, sampling=episodes, **choices)


def test_a_fixed_point_that_depends_on_underflowing_times_is_refused():
    problem = *STAY_OR_GO[:2], -1000
    assert ac.td_fixed_point(*problem, sampling=ac.Episodes(5)) == approx([10, 13])
    with pytest.raises(ac.NoAnswer, match="'away' underflows"):
        ac.td_fixed_point(*problem, sampling=ac.Episodes(5, bootstrap=False))
