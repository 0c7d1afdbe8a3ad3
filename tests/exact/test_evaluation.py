"""Exact evaluation against finite differences, series, enumeration and closed forms."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from random_models import build_random_mdp, build_random_policy
from scipy.special import expit

import acbook as ac
from acbook import examples
from acbook.exact import chain

quick_settings = settings(max_examples=30, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 10**6)
BATCH_FIELDS = [
    (ac.evaluate, "policy v q advantage visits occupancy horizon J gradient"),
    (ac.evaluate_average, "policy gain h q advantage stationary gradient"),
]


@st.composite
def draw_mdp(draw):
    gamma = draw(st.sampled_from([0, 0.5, 0.9, 1]))
    terminal, unavailable = draw(st.integers(gamma == 1, 2)), draw(st.integers(0, 3))
    return build_random_mdp(
        draw(seeds), draw(st.integers(3, 5)), draw(st.integers(1, 3)), gamma, terminal, unavailable
    )


def build_deterministic_mdp(successors, R, gamma, **options):
    return ac.MDP(np.eye(len(successors))[np.array(successors)], R, gamma, **options)


def enumerate_policies(mdp):
    return np.eye(mdp.n_actions)[list(itertools.product(*map(np.flatnonzero, mdp.available)))]


@quick_settings
@given(draw_mdp(), seeds, st.booleans())
def test_gradients_match_finite_differences(mdp, seed, tabular):
    policy, theta = build_random_policy(seed, mdp, mdp.R.size if tabular else 3)
    policy = ac.Softmax.tabular(mdp) if tabular else policy
    shifted = theta + np.multiply.outer([1e-5, -1e-5], np.eye(len(theta)))
    for evaluate, field in ((ac.evaluate, "J"), (ac.evaluate_average, "gain")):
        up, down = getattr(evaluate(mdp, policy, shifted), field)
        assert_allclose(evaluate(mdp, policy, theta).gradient, (up - down) / 2e-5, atol=1e-7, rtol=1e-6)


@quick_settings
@given(draw_mdp(), seeds)
def test_values_and_occupancy_match_the_neumann_series(mdp, seed):
    evaluation = ac.evaluate(mdp, *build_random_policy(seed, mdp))
    P, R = np.einsum("sa,sat->st", evaluation.policy, mdp.P), np.where(mdp.available, mdp.R, 0)
    series, power = np.eye(mdp.n_states), mdp.gamma * P
    for _ in range(30):  # each iteration doubles the number of terms
        series, power = series + power @ series, power @ power
    v, visits = series @ (evaluation.policy * R).sum(axis=1), mdp.start @ series * ~mdp.is_terminal
    assert_allclose(evaluation.v, v, atol=1e-10)
    assert_allclose(evaluation.advantage, mdp.R + mdp.gamma * mdp.P @ v - v[:, None], atol=1e-10)
    assert_allclose(evaluation.occupancy * evaluation.horizon, visits, atol=1e-10)
    assert_allclose([evaluation.occupancy.sum(), evaluation.J], [1, mdp.start @ v], atol=1e-10)


@quick_settings
@given(draw_mdp(), seeds)
def test_average_reward_matches_the_reset_chain(mdp, seed):
    average = ac.evaluate_average(mdp, *build_random_policy(seed, mdp))
    P = chain.build_reset_chain(mdp, chain.build_policy_chain(mdp, average.policy))
    r = np.vecdot(average.policy, np.where(mdp.available, mdp.R, 0))
    assert_allclose(average.stationary, np.linalg.matrix_power(P, 4096)[0], atol=1e-10)
    assert_allclose(average.h, (r - average.gain) * ~mdp.is_terminal + P @ average.h, atol=1e-10)
    assert_allclose(average.stationary @ average.h, 0, atol=1e-10)
    if mdp.is_terminal.any():  # the renewal-reward theorem
        episode = ac.evaluate_table(mdp.replace(gamma=1), average.policy)
        assert_allclose(average.gain, episode.J / episode.horizon, atol=1e-10)


@pytest.mark.parametrize("n_states", [4, 160])
def test_batch_matches_individual_evaluations(n_states):
    mdp = build_random_mdp(1, n_states, gamma=1, terminal=1, unavailable=2)
    policy, theta = build_random_policy(1, mdp)[0], np.random.default_rng(1).normal(size=(2, 4, 3))
    for evaluate, fields in BATCH_FIELDS:
        batch, member = evaluate(mdp, policy, theta), evaluate(mdp, policy, theta[1, 2])
        for field in fields.split():
            assert_allclose(getattr(batch, field)[1, 2], getattr(member, field), atol=1e-10)


@quick_settings
@given(draw_mdp())
def test_optimal_matches_enumeration_of_deterministic_policies(mdp):
    best, average = ac.optimal(mdp), ac.optimal_average(mdp)
    assert_allclose(best.v, ac.evaluate_table(mdp, enumerate_policies(mdp)).v.max(axis=0), atol=1e-10)
    assert_allclose(ac.evaluate_table(mdp, np.eye(mdp.n_actions)[best.actions]).J, best.J, atol=1e-10)
    assert_allclose(
        average.gain, ac.evaluate_average_table(mdp, enumerate_policies(mdp)).gain.max(), atol=1e-10
    )


@quick_settings
@given(seeds)
def test_optimal_gain_is_the_maximum_cycle_mean_with_multichain_policies(seed):
    rng, states = np.random.default_rng(seed), np.arange(6)
    successors = np.column_stack([states, (states + 1) % 6, rng.integers(6, size=6)])
    R = rng.integers(5, size=(6, 3)) + np.array([0, -1, 2])
    walks, best_mean = np.where(np.eye(6), 0, -np.inf), -np.inf  # best reward from each state to each end
    for length in range(1, 7):
        walks = (R[..., None] + walks[successors]).max(axis=1)
        best_mean = max(best_mean, walks.diagonal().max() / length)
    best = ac.optimal_average(build_deterministic_mdp(successors, R, None))
    assert_allclose(best.gain, best_mean)
    assert_allclose(best.h + best.gain, (R + best.h[successors]).max(axis=1), atol=1e-10)


def test_optimal_average_refuses_a_gain_that_depends_on_the_start():
    assert ac.optimal_average(build_deterministic_mdp([[0, 1], [1, 1]], [[2, 0], [1, 3]], None)).gain == 3
    with pytest.raises(ValueError, match="state 0 has a higher optimal gain than state 1"):
        ac.optimal_average(build_deterministic_mdp([[0, 1], [1, 1]], [[5, 0], [1, 3]], None))


def test_access_control_matches_relative_value_iteration():
    mdp = examples.access_control().mdp
    h = np.zeros(mdp.n_states)
    for _ in range(2000):
        h = (mdp.R + mdp.P @ (h - h[0])).max(axis=1)
    assert_allclose(ac.optimal_average(mdp).gain, h[0], rtol=1e-10)
    # Accepting with one idle server leaves ten busy, and none of them may finish.
    assert_allclose(mdp.P[4, 1, :4], 0.94**10 / 4)


def test_unreachable_nonterminating_state_is_nan_and_affects_no_other():
    successors, R = [[3, 0], [1, 1], [1, 3], [3, 3]], [[2, -1], [1, 1], [0, 7], [0, 0]]
    mdp = build_deterministic_mdp(successors, R, 1, start=[1, 0, 0, 0], terminal=[3])
    policy = ac.Softmax.tabular(mdp)
    evaluation = ac.evaluate(mdp, policy, np.zeros(8))  # J = 3 - 1/p, with p = pi(0|0)
    assert_allclose(evaluation.v, [1, np.nan, np.nan, 0])
    assert_allclose(evaluation.occupancy, [1, 0, 0, 0])
    assert_allclose(evaluation.gradient, [1, -1, 0, 0, 0, 0, 0, 0])
    assert_allclose(ac.optimal(mdp).v, [2, np.nan, 7, 0])
    with pytest.raises(ValueError, match="never terminates from start state 2"):
        ac.evaluate(mdp.replace(start=[0.5, 0, 0.5, 0]), policy, np.zeros(8))
    with pytest.raises(ValueError, match="never terminates from start state 1"):
        ac.optimal(mdp.replace(start=None))


def test_undiscounted_optimum_with_cycles():
    def build_loop_with_exit(reward):
        return build_deterministic_mdp([[0, 1], [1, 1]], [[reward, -3], [0, 0]], 1, terminal=[1])

    assert ac.optimal(build_loop_with_exit(-1)).J == ac.optimal(build_loop_with_exit(0)).J == -3
    with pytest.raises(ValueError, match="optimal value of state 0 is infinite"):
        ac.optimal(build_loop_with_exit(0.01))


def test_policy_whose_termination_probability_underflows_raises():
    with pytest.raises(ValueError, match="never terminates"):
        ac.evaluate(*examples.short_corridor(), [[0], [1000]])


@pytest.mark.parametrize(("a", "b"), [(0.01, 0.03), (1, 1), (0, 0.5), (0.5, 0), (1e-20, 3e-20)])
def test_two_state_poisson_equation_when_slow_periodic_or_transient(a, b):
    average = ac.evaluate_average(*examples.two_state_chain(a, b), [0, 0])
    assert_allclose(average.stationary, np.array([b, a]) / (a + b))
    assert_allclose(average.h, np.array([a, -b]) / (a + b) ** 2)


def test_multichain_policy_raises():
    with pytest.raises(ValueError, match=r"multichain.*States 0 and 1"):
        ac.evaluate_average(*examples.two_state_chain(0, 0), [0, 0])
    mdp = examples.w_to_2w().mdp
    with pytest.raises(ValueError, match="multichain"):
        ac.evaluate_average_table(mdp, [examples.sticky_behaviour(0.5), examples.sticky_behaviour(1)])


def test_policy_table_has_no_gradient():
    with pytest.raises(AttributeError, match="no parameters"):
        _ = ac.evaluate_table(examples.baird_star().mdp, examples.BAIRD_TARGET).gradient


THETA = np.linspace(-3, 3, 7)
p = expit(THETA)


@pytest.mark.parametrize(
    ("example", "J"),
    [
        (examples.short_corridor(), 2 * (p - 2) / (p * (1 - p))),
        (
            examples.cycling(2),
            90 * np.cosh(THETA) / (np.cosh(THETA) + 2) - 120 * (np.sinh(THETA) / (np.cosh(THETA) + 2)) ** 2,
        ),
        (examples.stay_or_go(0.7), (1 - p + 2.8 * p) / (0.3 * (1 + 0.7 * p))),
        (examples.wrong_way(), 2 * (p**2 + 8 * p + 35) / (p + 6)),
        (examples.one_state(), 10 * p),
        (examples.two_step_mismatch(), 2 * p * (1 - p)),
    ],
)
def test_examples_have_their_closed_form_objective(example, J):
    assert_allclose(ac.evaluate(*example, THETA[:, None]).J, J)


def test_other_closed_forms_of_the_examples():
    theta, q = THETA[:, None], expit(0.5)
    assert_allclose(ac.evaluate_average(*examples.wrong_way(), theta).gain, (p**2 + 4 * p + 7) / (p + 2))
    assert_allclose(ac.evaluate_average(*examples.invest(), theta).gain, (1 + 2 * p) / (1 + p))
    assert_allclose(ac.evaluate(*examples.invest(), [[-50], [50]]).J, [10, 135 / 59])
    assert [ac.optimal(examples.invest(gamma=gamma).mdp).actions[0] for gamma in (0.99, 0.9902)] == [0, 1]
    assert_allclose(ac.evaluate(*examples.sticky_chain(), [0, 0]).v, [11 / 6, 1 / 6])
    fork = examples.aliased_fork()
    assert_allclose(ac.evaluate(*fork, theta * [1, 0] + [0, 0.5]).J, 2 * p * q + (1 - p) * (1 - q))
    assert_allclose(ac.evaluate_table(fork.mdp, examples.FORK_BEHAVIOUR).occupancy, [1 / 2, 1 / 8, 3 / 8, 0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("invalid", [np.nan, np.inf, -np.inf, 1.7e308])
@pytest.mark.parametrize(("evaluate", "fields"), BATCH_FIELDS)
def test_diverged_runs_score_nan_and_leave_the_others_unchanged(invalid, evaluate, fields):
    mdp = build_random_mdp(1, gamma=1, terminal=1, unavailable=2)
    policy, theta = build_random_policy(1, mdp)[0], np.random.default_rng(1).normal(size=(2, 4, 3))
    expected, has_diverged = evaluate(mdp, policy, theta, entropy=0.1), np.eye(2, 4, dtype=bool)
    theta[has_diverged, 1] = invalid
    mixed = pickle.loads(pickle.dumps(evaluate(mdp, policy, theta, entropy=0.1)))
    all_diverged = evaluate(mdp, policy, theta[has_diverged], entropy=0.1)
    for field in fields.split():
        actual = getattr(mixed, field)
        assert_allclose(actual[~has_diverged], getattr(expected, field)[~has_diverged], atol=1e-12)
        assert np.isnan(actual[has_diverged]).all()
        assert_array_equal(getattr(all_diverged, field), actual[has_diverged], strict=True)


@pytest.mark.parametrize("evaluate", [ac.evaluate, ac.evaluate_average])
@pytest.mark.parametrize("invalid", [np.nan, np.inf])
def test_single_nonfinite_theta_raises(evaluate, invalid):
    with pytest.raises(ValueError, match=r"theta\[0\] is .*finite"):
        evaluate(*examples.stay_or_go(), invalid)
