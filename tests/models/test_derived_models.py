"""How episodes end, that no reward is lost or doubled, and the models made by replace and unroll."""

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP, backward_induction
from random_models import build_random_mdp, build_random_policy
from scipy import sparse

import acbook as ac

pytestmark = pytest.mark.filterwarnings("error:The reward")

FORK = np.eye(3)[[[1, 1, 2], [2, 1, 2]]]  # P[a, s, s']: state 0 chooses state 1 or 2, which absorb
COIN = [(0, 0, 1, 0.25, -1), (0, 0, 1, 0.25, 3), (0, 0, 0, 0.5, 2), (1, 0, 0, 1, 0), (1, 1, 1, 1, 5)]


@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 1)])
def test_a_repeated_sparse_reward_is_ambiguous(shape):
    repeated = sparse.coo_array(([1.0, 1.0], [[0, 0]] * len(shape)), shape)
    with pytest.raises(ValueError, match="more than once, which is ambiguous"):
        ac.MDP([[[1]]], repeated, 0.5)
    assert repeated.nnz == 2


def test_mdptoolbox_refuses_a_repeated_reward_too():
    repeated = sparse.coo_array(([1.0, 1.0], [[0, 0]] * 2), (1, 1))
    with pytest.raises(ValueError, match="ambiguous"):
        ac.MDP.from_mdptoolbox([[[1]]], [repeated], 0.5)


def test_an_unused_terminal_reward_is_reported():
    R = np.array([0, -1, 1])
    with pytest.raises(
        ValueError, match=r"R\[1\] is -1.*add gamma times it to the reward of each transition into"
    ):
        ac.MDP.from_mdptoolbox(FORK, R, 1, terminal=[1, 2])
    with pytest.warns(UserWarning, match="reward -1 of terminal state 1 is never paid"):
        ac.MDP(FORK.transpose(1, 0, 2), np.transpose([R, R]), 1, terminal=[1, 2])
    with pytest.warns(UserWarning, match="reward 9 of terminal state goal is never paid"):
        ac.MDP.from_transitions([("a", 0, "goal", 1, 0), ("goal", 0, "goal", 1, 9)], terminal="goal")
    on_arrival = np.broadcast_to(R, FORK.shape)
    assert ac.optimal(ac.MDP.from_mdptoolbox(FORK, on_arrival, 1, terminal=[1, 2])).J == 1


@pytest.mark.parametrize("shape", [3, (3, 2), (2, 3, 3)])
def test_a_constant_step_cost_loads_without_warning(shape):
    assert ac.optimal(ac.MDP.from_mdptoolbox(FORK, -np.ones(shape), 1, terminal=[1, 2])).J == -1


def test_rewards_may_be_a_numpy_matrix():
    R = [[1, 2], [3, 4], [5, 6]]
    assert ac.MDP.from_mdptoolbox(FORK, sparse.csr_matrix(R).todense()).R.tolist() == R


def test_unused_entries_may_be_nan():
    assert pytest.approx(2) == ac.optimal(ac.MDP([[[1], [np.nan]]], [[1, -np.inf]], 0.5)).J
    unused_row = [[np.nan, np.nan]]
    assert ac.optimal(ac.MDP([[[0, 1]], unused_row], [[[np.nan, 3]], unused_row], 1, terminal=[1])).J == 3


def test_a_zero_reward_absorbing_state_is_terminal_at_gamma_one():
    def load_model(gamma, R=(-1, 0), **options):
        return ac.MDP.from_mdptoolbox([[[0, 1], [0, 1]]], R, gamma, **options)

    for mdp in (
        load_model(1),
        load_model(0.5).replace(gamma=1),
        load_model(1).replace(P=load_model(1).P),
        load_model(1, [-1, 2]).replace(R=[[-1], [0]]),
    ):
        assert (ac.optimal(mdp).v.tolist(), mdp.start.tolist()) == ([-1, 0], [1, 0])
    for mdp in (load_model(0.5), load_model(1).replace(gamma=0.5)):
        assert (mdp.P.tolist(), mdp.start.tolist()) == ([[[0, 1]], [[0, 1]]], [0.5, 0.5])
    assert not load_model(1, [-1, 1e-300]).is_terminal.any()
    assert not load_model(1).replace(R=[[-1], [2]]).is_terminal.any()
    with pytest.raises(ValueError, match="includes an absorbing state with zero reward"):
        load_model(1, start=[0.5, 0.5])


@pytest.mark.parametrize("extra_rows", [[(1, 1, 0, 1, 0)], [(1, 1, 1, 0.5, 1), (1, 1, 1, 0.5, -1)]])
def test_a_state_with_an_exit_or_a_random_reward_is_not_terminal(extra_rows):
    assert not ac.MDP.from_transitions([(0, 0, 1, 1, 1), (1, 0, 1, 1, 0), *extra_rows], 1).is_terminal.any()


def test_replace_matches_the_constructor():
    rng = np.random.default_rng(0)
    first, P = np.eye(4)[rng.integers(4, size=(4, 2))], rng.dirichlet(np.ones(4), (4, 2))
    R, other = rng.normal(size=(2, 4, 2, 4)) * (np.arange(4) < 3)[:, None, None]
    options = {"gamma": 0.9, "start": [0, 1, 0, 0], "terminal": [3], "state_names": list("abcd")}
    mdp = ac.MDP(first, R, **options)
    for changes in ({"P": P}, {"R": other}, {"R": other[..., 0]}, {"P": P, "R": other}):
        actual, expected = mdp.replace(**changes), ac.MDP(**{"P": first, "R": R} | changes | options)
        for actual_array, expected_array in zip(
            (actual.start, *actual.outcomes), (expected.start, *expected.outcomes), strict=True
        ):
            assert_allclose(actual_array, expected_array)
        assert (actual.gamma, actual.state_names) == (0.9, expected.state_names)


def test_replacing_transitions_keeps_the_reward_distributions():
    mdp = ac.MDP.from_transitions(COIN)
    P = mdp.P.copy()
    P[0, 0] = [0.2, 0.8]
    assert_allclose(mdp.replace(P=P).outcomes.probability, [0.2, 0.4, 0.4, 1, 1])
    assert_array_equal(mdp.replace(P=P).outcomes.reward, [2, -1, 3, 0, 5])
    P[1, 0] = [0.5, 0.5]
    with pytest.raises(ValueError, match=r"P\[1, 0, 1\] is a transition with no reward"):
        mdp.replace(P=P)
    assert_array_equal(mdp.replace(P=P, R=mdp.R).R, mdp.R)
    assert mdp.replace(R=np.ones((2, 2))).replace(P=P).R.tolist() == [[1, -np.inf], [1, 1]]


def test_frozen_lake_within_its_time_limit():
    mdp = ac.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 1)
    assert_allclose(ac.optimal(mdp.unroll(100)).J, 0.744190, atol=5e-7)


@pytest.mark.filterwarnings("ignore:infinite horizon")
@pytest.mark.parametrize("gamma", [0.8, 1, None])
@pytest.mark.parametrize("T", [1, 7])
def test_unroll_is_backward_induction(gamma, T):
    mdp, final = build_random_mdp(0, gamma=gamma, unavailable=3), np.arange(5.0) ** 2
    v, actions = backward_induction(DiscreteDP(mdp.R.copy(), mdp.P.copy(), gamma or 1), T, final)
    best = ac.optimal(mdp.unroll(T, final))
    assert_allclose(best.v.reshape(T + 1, 5)[:T], v[:T])
    assert_array_equal(best.actions.reshape(T + 1, 5)[:T], actions)
    assert_allclose(best.J, mdp.start @ v[0])


def test_unroll_keeps_random_rewards_and_pays_an_absorbing_state_its_final():
    outcomes = ac.MDP.from_transitions(COIN, 0.5).unroll(1, [10, 20]).outcomes
    assert outcomes.reward.tolist() == [7, 9, 13, 5, 15]
    assert pytest.approx(6) == ac.optimal(ac.MDP([[[0, 1]], [[0, 1]]], [[-1], [0]], 1).unroll(5, [0, 7])).J


@pytest.mark.parametrize("tabular", [False, True])
def test_unrolled_policy_has_the_finite_horizon_value_and_gradient(tabular):
    mdp = build_random_mdp(1, gamma=1, terminal=1, unavailable=2)
    policy, theta = (
        (ac.Softmax.tabular(mdp), np.sin(np.arange(15))) if tabular else build_random_policy(1, mdp)
    )

    def compute_four_step_return(theta):
        pi = policy.probabilities(theta, mdp)
        P, r = np.einsum("sa,sat->st", pi, mdp.P), (pi * np.where(mdp.available, mdp.R, 0)).sum(axis=1)
        return sum(mdp.start @ np.linalg.matrix_power(P, t) @ r for t in range(4))

    evaluation, steps = ac.evaluate(mdp.unroll(4), policy.unroll(4), theta), 1e-6 * np.eye(len(theta))
    assert_allclose(evaluation.J, compute_four_step_return(theta))
    assert_allclose(
        evaluation.gradient,
        [(compute_four_step_return(theta + h) - compute_four_step_return(theta - h)) / 2e-6 for h in steps],
        atol=1e-8,
    )
    assert_allclose(policy.unroll(4).probabilities(theta)[5:10], policy.probabilities(theta))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp, _: mdp.unroll(0), "T must be an integer"),
        (lambda mdp, _: mdp.unroll(10**9), "GiB of memory"),
        (lambda mdp, _: mdp.unroll(3, [0, 0, 0, 1]), "must be 0 in a terminal state"),
        (lambda mdp, _: mdp.unroll(3, [1, 0, 0, 0]).replace(gamma=0.5), "Replace gamma first"),
        (lambda mdp, policy: ac.evaluate(mdp.unroll(3), policy, 0), r"use policy\.unroll"),
        (lambda mdp, _: mdp.replace(P=np.ones((1, 2, 1))), "must have the states and actions of"),
    ],
)
def test_invalid_replace_and_unroll_calls_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(*ac.examples.short_corridor())
