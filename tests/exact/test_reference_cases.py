"""Published answers, and mistakes that people report, for models and exact evaluation."""

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose
from quantecon.markov import DiscreteDP
from scipy.special import logit

import acbook as ac
from acbook import examples


def assert_six_decimals(actual, published):
    assert_allclose(actual, published, rtol=0, atol=5e-7)


def test_short_corridor_optimal_probability():
    evaluation = ac.evaluate(*examples.short_corridor(), logit([[2 - np.sqrt(2)], [0.95]]))
    assert_six_decimals(evaluation.J, [-11.656854, -44.210526])
    assert_six_decimals(evaluation.gradient[0], 0)


def test_gridworld_values():
    mdp, policy = examples.gridworld()
    assert ac.evaluate(mdp, policy, np.zeros(100)).v[:5].round(2).tolist() == [3.31, 8.79, 4.43, 5.32, 1.49]
    assert_six_decimals(ac.optimal(mdp).v[1], 24.419428)


def test_baird_star_eigenvalues():
    mdp, phi = examples.baird_star().mdp, examples.BAIRD_FEATURES
    uniform = ac.evaluate_average_table(mdp, examples.BAIRD_BEHAVIOUR).stationary
    emphatic = ac.evaluate_table(mdp.replace(start=uniform), examples.BAIRD_TARGET).visits
    uniform_eigenvalues, emphatic_eigenvalues = (
        np.sort(np.linalg.eigvals(phi.T * weights @ (phi - mdp.gamma * mdp.P[:, 1] @ phi)).real)
        for weights in (uniform, emphatic)
    )
    assert_six_decimals(uniform_eigenvalues[:2], [-0.239250, -0.022178])
    assert emphatic_eigenvalues[0] > -1e-10


def test_periodic_ring_differential_values():
    average = ac.evaluate_average(*examples.ring(), np.zeros(3))
    assert_six_decimals([average.gain, *average.h], [1 / 3, -1 / 3, 0, 1 / 3])


def test_forest_optimal_values():
    mdp = examples.forest().mdp
    assert_six_decimals(ac.optimal(mdp).v, [26.244, 29.484, 33.484])
    assert_six_decimals(ac.evaluate_average_table(mdp, [[1, 0]] * 3).gain, 3.24)


def test_putermans_two_states_with_an_unavailable_action():
    R, P = [[5, 10], [-1, -np.inf]], [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]
    for mdp in (ac.MDP(P, R, 0.95), ac.MDP.from_quantecon(DiscreteDP(R, P, 0.95))):
        assert_six_decimals(ac.optimal(mdp).v, [-8.571429, -20])
        evaluation = ac.evaluate(mdp, ac.Softmax(np.eye(4).reshape(2, 2, 4)), [0, 0, 0, 50])
        assert evaluation.policy[1].tolist() == [1, 0]
        assert evaluation.q[1, 1] == evaluation.advantage[1, 1] == -np.inf
        assert np.isfinite([*evaluation.v, *evaluation.gradient]).all()


@pytest.mark.parametrize(
    ("name", "gamma", "state", "value"),
    [
        ("FrozenLake-v1", 0.99, 0, 0.542026),
        ("FrozenLake-v1", 0.9, 0, 0.068891),
        ("CliffWalking-v1", 0.9, 36, -7.458134),
    ],
)
def test_gymnasium_optimal_values(name, gamma, state, value):
    optimum = ac.optimal(ac.MDP.from_gymnasium(gymnasium.make(name), gamma))
    assert_six_decimals([optimum.v[state], optimum.J], value)


def test_duplicate_outcomes_are_summed():
    env = gymnasium.make("FrozenLake-v1")
    assert_six_decimals(ac.MDP.from_gymnasium(env).P[0, 0, 0], 2 / 3)
    env.unwrapped.P[0][0] = [(0.1, 0, 8, False), (0.6, 4, 1, False), (0.3, 0, 4, False), (0, 1, 9, False)]
    mdp = ac.MDP.from_gymnasium(env)
    assert_six_decimals([*mdp.transitions.data[:2], *mdp.payoffs[:2], mdp.R[0, 0]], [0.4, 0.6, 5, 1, 2.6])


def test_wrapped_environment_loads_and_blackjack_raises():
    wrapped = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("FrozenLake-v1"))
    assert ac.MDP.from_gymnasium(wrapped).n_states == 17
    with pytest.raises(ValueError, match="no transition table"):
        ac.MDP.from_gymnasium(gymnasium.make("Blackjack-v1"))


def test_gradient_discounts_later_states():
    P = np.eye(3)[[[2, 1], [2, 2], [2, 2]]]
    mdp = ac.MDP(P, [[1, 0], [2, 0], [0, 0]], 0.5, start=[1, 0, 0], terminal=[2])
    features = np.zeros((3, 2, 2))
    features[:2, 0] = np.eye(2)
    assert_six_decimals(ac.evaluate(mdp, ac.Softmax(features), [0, 0]).gradient, [0.125, 0.125])


def test_large_logits_do_not_overflow():
    policy, theta = ac.Softmax(np.eye(3)[None]), [1000, 0, 0]
    assert policy.log_probabilities(theta).tolist() == [[0, -1000, -1000]]
    mdp = ac.MDP(np.ones((1, 3, 1)), [[-np.inf, 0, 0]])
    assert policy.probabilities(theta, mdp).tolist() == [[0, 0.5, 0.5]]


def test_undiscounted_nonterminating_policy_raises():
    with pytest.raises(ValueError, match="never terminates"):
        ac.evaluate_table(examples.short_corridor().mdp, [[1, 0]] * 4)
    with pytest.raises(ValueError, match="never terminates"):
        ac.evaluate(*examples.one_state(gamma=1), 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounded_rows_are_accepted_and_renormalised(dtype):
    for rows in (np.ones((3, 3), dtype), np.random.default_rng(0).random((2000, 2000), dtype)):
        mdp = ac.MDP((rows / rows.sum(axis=1, keepdims=True))[:, None], np.ones((len(rows), 1)), 0.99)
        assert_allclose(mdp.transitions.sum(axis=1), 1, rtol=1e-14)
    assert_allclose(ac.evaluate(mdp, ac.Softmax.tabular(mdp), np.zeros(2000)).v, 100, rtol=1e-11)


def test_transition_row_that_does_not_sum_to_one_raises():
    P = np.full((3, 2, 3), 1 / 3)
    P[2, 1] = 0.45, 0.9, 0.45
    with pytest.raises(ValueError, match=r"state 2, action 1\) sums to 1.8"):
        ac.MDP(P, np.zeros((3, 2)))
