"""Closed forms on queues, rivers, corridors, wells, large penalties and sparse rewards."""

import pickle
from unittest.mock import Mock

import hard_models as hard
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_six_digits
from scipy import sparse
from scipy.special import expit

import acbook as ac
from acbook._numerics import resolvent


def build_single_action_policy(mdp):
    return np.ones((mdp.n_states, 1))


def assert_policy_attains_values(mdp, optimum):
    assert_six_digits(ac.evaluate_table(mdp, np.eye(mdp.n_actions)[optimum.actions]).v, optimum.v)


@pytest.mark.parametrize("S", [30, 3000])
def test_adverse_drift_optimum_avoids_the_action_that_drifts_backwards(S):
    optimum = ac.optimal(mdp := hard.build_adverse_drift(S))
    assert_six_digits(optimum.J, 5 - 10 * (S - 1))
    assert_policy_attains_values(mdp, optimum)


@pytest.mark.parametrize("S", [10, 30, 200, 450])
def test_adverse_drift_values_with_exponential_episode_length(S):
    evaluation = ac.evaluate_table(hard.build_adverse_drift(S), np.eye(2)[[0] * S])
    passage_times = (4.0 ** np.arange(1, S) - 1) / 0.6  # the mean time from s to s + 1
    assert_six_digits([evaluation.J, -evaluation.horizon], -passage_times.sum())
    assert_six_digits(evaluation.advantage[:-1, 1], 0.1 * passage_times - 1)


def test_adverse_drift_value_that_overflows_raises():
    with pytest.raises(ValueError, match="too large for float64"):
        ac.evaluate_table(hard.build_adverse_drift(600), np.eye(2)[[0] * 600])


@pytest.mark.parametrize("theta", [17, 32, 40, -40, 600])
def test_short_corridor_under_a_nearly_deterministic_policy(theta):
    evaluation = ac.evaluate(*ac.examples.short_corridor(), [[0], [theta]])
    p, q = expit(theta), expit(-theta)
    assert_six_digits(evaluation.J, [-12, -4 / p - 2 / q])
    assert_six_digits(evaluation.gradient[1], 4 * q / p - 2 * p / q)


@pytest.mark.parametrize("S", [80, 100, 200, 400])
def test_double_well_has_a_symmetric_stationary_distribution(S):
    average = ac.evaluate_average_table(mdp := hard.build_double_well(S), build_single_action_policy(mdp))
    half = (3 / 7) ** np.arange(S // 2)
    assert_six_digits(average.gain, 0.5)
    assert_six_digits(average.stationary, np.append(half, half[::-1]) / (2 * half.sum()))
    increments = 0.5 * half.cumsum() / (0.3 * half)  # h(s + 1) - h(s)
    assert_six_digits(average.h[[0, -1]], np.array([-1, 1]) * (increments.sum() - increments[-1] / 2))


def test_double_well_has_a_gain_although_h_overflows():
    average = ac.evaluate_average_table(mdp := hard.build_double_well(2000), build_single_action_policy(mdp))
    assert_six_digits(average.gain, 0.5)
    with pytest.raises(ValueError, match="too large for float64"):
        _ = average.h


@pytest.mark.parametrize("S", [200, 20_000])
@pytest.mark.parametrize("numbering", ["forwards", "backwards", "shuffled"])
def test_queue_has_a_geometric_stationary_distribution(S, numbering):
    order = np.arange(S)[:: 1 if numbering == "forwards" else -1]
    order = np.random.default_rng(0).permutation(S) if numbering == "shuffled" else order
    average = ac.evaluate_average_table(
        mdp := hard.permute_states(hard.build_queue(S), order), build_single_action_policy(mdp)
    )
    assert_six_digits(average.gain, 1 - 1.5 / S)
    assert_six_digits(average.stationary, 2 * 3.0 ** (order - S))


@pytest.mark.parametrize("S", [200, 3000])
def test_river_optimal_gain(S):
    optimum = ac.optimal_average(mdp := hard.build_river_swim(S))
    assert_six_digits([optimum.gain, ac.evaluate_average_table(mdp, optimum.policy).gain], 4 / 7)


@pytest.mark.parametrize("penalty", [-1e10, -1e100])
def test_large_penalty_does_not_mask_a_small_action_gap(penalty):
    assert_six_digits(ac.optimal(hard.build_absorbing_penalty(penalty)).J, 4 * 0.999 / (1 - 0.999**2))


@pytest.mark.parametrize("offset", [1e9, -1e15])
def test_reward_offset_does_not_mask_a_small_action_gap(offset):
    mdp = hard.build_stay_or_go(0.9999, offset)
    assert ac.optimal(mdp).actions[0] == ac.optimal_average(mdp).actions[0] == 1


@pytest.mark.parametrize(("S", "gamma"), [(300, 0.9), (3000, 0.9), (30_000, 0.999)])
def test_corridor_optimal_values_decay_geometrically(S, gamma):
    optimum = ac.optimal(hard.build_corridor(S, gamma))
    assert_allclose(optimum.v[:-1], gamma ** np.arange(S - 1)[::-1], rtol=1e-6)
    assert optimum.actions[:-1].all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"slip": 0.1},
        {"distractor_reward": 1e-6},
        {"slip": 0.2, "distractor_reward": 1e-6},
        {"cost": 1e-4},
    ],
)
def test_corridor_factorisation_count_is_far_below_its_length(options, monkeypatch):
    monkeypatch.setattr(resolvent, "factorise_batch", factorise := Mock(wraps=resolvent.factorise_batch))
    optimum = ac.optimal(mdp := hard.build_corridor(5000, 0.9999, **options))
    assert 0 < factorise.call_count < 100
    assert optimum.actions[:-1].all()
    assert_policy_attains_values(mdp, optimum)


def test_optimal_prefers_a_rare_exit_with_a_higher_reward():
    P = [[[0, 1, 0], [1, 0, 1e-30]], [[0, 0, 0]] * 2, [[0, 1, 0]] * 2]
    assert_six_digits(ac.optimal(ac.MDP(P, [[1, 0], [0, 0], [2, 2]], 1, [1, 0, 0], terminal=[1])).J, 2)


def test_multichain_model_error_does_not_mention_a_policy():
    with pytest.raises(
        ValueError, match=r"whatever the actions, states .* cannot reach.*use optimal"
    ) as error:
        ac.optimal_average(ac.examples.two_state_chain(0, 0).mdp)
    assert "this policy" not in str(error.value)


def test_elimination_over_the_operation_limit_raises(monkeypatch):
    monkeypatch.setattr(ac.limits, "MAX_ELIMINATION_OPERATIONS", 100)
    with pytest.raises(ValueError, match="too large to solve in higher precision"):
        ac.evaluate_average_table(mdp := hard.build_double_well(), build_single_action_policy(mdp))


def test_two_dimensional_double_well_gain():
    """The product of two independent walks, each moved half of the time."""
    across, along = hard.build_double_well(100).transitions, hard.build_queue(12).transitions
    mdp = ac.MDP(sparse.kronsum(along, across) / 2, (np.arange(1200) >= 600)[:, None])
    assert_six_digits(ac.evaluate_average_table(mdp, build_single_action_policy(mdp)).gain, 0.5)


def test_evaluation_can_be_pickled():
    for mdp in (hard.build_adverse_drift(30), hard.build_river_swim(200, 0.9)):
        evaluation = ac.evaluate_table(mdp, np.eye(2)[[0] * mdp.n_states])
        assert_allclose(pickle.loads(pickle.dumps(evaluation)).visits, evaluation.visits)


@pytest.mark.parametrize("gamma", [0.3, 0.99])
def test_shuffled_grid_with_a_sparse_reward_matches_row_order(gamma):
    walk, order = hard.build_queue(60, (0.5,)).transitions, np.random.default_rng(0).permutation(3600)
    mdp = ac.MDP(
        sparse.kronsum(walk, walk) / 2,
        hard.build_start_at_zero(3600)[::-1, None],
        gamma,
        hard.build_start_at_zero(3600),
    )
    by_rows, shuffled = (
        ac.evaluate_table(m, build_single_action_policy(m)) for m in (mdp, hard.permute_states(mdp, order))
    )
    assert_allclose(shuffled.v, by_rows.v[order], rtol=1e-6)
    assert_allclose(shuffled.visits, by_rows.visits[order], rtol=1e-6)


@pytest.mark.parametrize(("win", "J"), [(0.4, 0.4), (0.5, 0.5), (0.55, 1 / (1 + (9 / 11) ** 20))])
def test_gamblers_problem_with_tied_stakes(win, J):
    P, R = np.zeros((41, 21, 41)), np.full((41, 21), -np.inf)
    for s in range(41):
        for stake in range(min(s, 40 - s) + 1):  # a stake of 0 is a cycle that earns nothing
            np.add.at(P[s, stake], [s + stake, s - stake], [win, 1 - win])
            R[s, stake] = win * (s < 40 == s + stake)
    optimum = ac.optimal(mdp := ac.MDP(P, R, 1, np.eye(41)[20], terminal=[0, 40]))
    assert_six_digits(optimum.J, J)
    assert_policy_attains_values(mdp, optimum)


def test_river_rewards_whose_sum_overflows_raise():
    with pytest.raises(ValueError, match="too large for float64"):
        ac.optimal(hard.transform_rewards(hard.build_river_swim(60, 0.99), 1e307))
