"""The MDP, the policy and the schedules: equivalent inputs agree, and errors name invalid input."""

import copy
import pickle
import re
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from random_models import build_random_mdp, build_random_policy
from scipy import sparse

import acbook as ac

P = np.array([[[0.5, 0.5, 0], [0, 0.25, 0.75]], [[1, 0, 0], [0, 0, 1]], [[0, 1, 0], [0.125, 0, 0.875]]])
R = np.array([[1.0, 2], [3, 0], [-1, 4]])
R3 = np.arange(18.0).reshape(3, 2, 3)

FORMS = {
    "list": lambda x: x.tolist(),
    "float32": lambda x: x.astype(np.float32),
    "fortran": np.asfortranarray,
    "fractions": np.vectorize(Fraction, otypes=[object]),
    "coo": sparse.coo_array,
    "csr matrix": lambda x: sparse.csr_matrix(x.reshape(-1, x.shape[-1])),
    "csc float32": lambda x: sparse.csc_array(x.reshape(-1, x.shape[-1]), dtype=np.float32),
    "lil": lambda x: sparse.lil_array(x.reshape(-1, x.shape[-1])),
}


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("rewards", "mean"), [(R, R), (R3, (P * R3).sum(axis=-1))])
def test_every_form_of_input_gives_the_same_model(form, rewards, mean):
    mdp = ac.MDP(form(P), form(rewards))
    assert_array_equal(mdp.P, P)
    assert_array_equal(mdp.R, mean)
    assert_array_equal(mdp.outcomes.reward, np.broadcast_to(rewards.reshape(3, 2, -1), P.shape)[P > 0])


def test_integers_and_repeated_sparse_entries():
    swap = [[[0, 1]], [[1, 0]]]
    assert_array_equal(ac.MDP(swap, [[1], [2]], 0).P, swap)
    repeated = sparse.csr_array(([0.5, 0, 0.5, 1], [1, 0, 1, 0], [0, 3, 4]), (2, 2))
    assert ac.MDP(repeated, [[1], [2]]).transitions.data.tolist() == [1, 1]
    assert repeated.data.tolist() == [0.5, 0, 0.5, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"P": P[0]}, "P must have shape (S, A, S)"),
        ({"P": P.transpose(1, 0, 2)}, "from_mdptoolbox"),
        ({"P": [sparse.csr_array(P[:, a]) for a in range(2)]}, "P is a list of sparse matrices"),
        ({"P": [[[1, 0]], [[1]]]}, "P must be an array of real numbers"),
        ({"P": P + 0j}, "P must be an array of real numbers"),
        ({"P": replace_entry(P, (2, 1), [1.5, -0.5, 0])}, "P[2, 1, 1] is -0.5"),
        ({"P": replace_entry(P, (1, 0, 2), np.nan)}, "P[1, 0, 2] is nan"),
        (
            {"P": replace_entry(P, (1, 1), 0)},
            "sums to 0, not 1. To make the action unavailable, set its reward to R = -inf",
        ),
        ({"P": replace_entry(P, (0, 1), 0.333)}, "P[0, 1] (state 0, action 1) sums to 0.999"),
        ({"R": R.T}, "R must have shape (3, 2) or (3, 2, 3)"),
        ({"R": None}, "R must be an array"),
        ({"R": replace_entry(R, (2, 0), np.nan)}, "R[2, 0, 1] is nan"),
        ({"R": replace_entry(R3, (2, 0, 1), np.inf)}, "R[2, 0, 1] is inf"),
        ({"R": replace_entry(R, 1, -np.inf)}, "State 1 has no available action"),
        ({"R": np.ma.masked_equal(R, 0)}, "R has masked entries"),
        *(
            ({"gamma": invalid}, "gamma must be a number in [0, 1]")
            for invalid in (-0.1, 1.01, np.nan, "0.9", [0.9])
        ),
        ({"start": 0}, "start must have shape (3,)"),
        ({"start": [1, 1, 0]}, "The sum of start is 2"),
        ({"start": [2, -1, 0]}, "start[1] is -1"),
        ({"R": 0 * R, "start": [0, 0, 1], "terminal": [2]}, "cannot start in a terminal state"),
        ({"terminal": [0, 3]}, "terminal[1] is 3"),
        ({"terminal": [-1]}, "terminal[0] is -1"),
        ({"terminal": [0.5]}, "terminal must list state indices"),
        ({"terminal": [True, False]}, "be 3 booleans"),
        ({"terminal": [0, 0, 1]}, "looks like a mask"),
        ({"terminal": [0, 1, 2]}, "terminal lists every state"),
        ({"state_names": ["a"]}, "state_names must have 3 labels"),
        ({"action_names": "ab"}, "action_names must be a list"),
    ],
)
def test_invalid_model_is_refused_with_the_argument_and_the_index(arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        ac.MDP(**{"P": P, "R": R, "gamma": 0.9} | arguments)


@pytest.mark.parametrize("terminal", [[2], 2, {2}, [False, False, True], range(2, 3)])
def test_terminal_states_have_no_transitions_or_initial_probability(terminal):
    mdp = ac.MDP(replace_entry(P, 2, 0.1), replace_entry(R, 2, -np.inf), terminal=terminal)
    assert_array_equal(mdp.P, replace_entry(P, 2, 0))
    assert_array_equal(mdp.R, replace_entry(R, 2, 0))
    assert mdp.available.all()
    assert mdp.start.tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("row", [P[0, 1], 0])
@pytest.mark.parametrize("rewards", [R, R3])
def test_unavailable_pair_has_no_transitions(rewards, row):
    mdp = ac.MDP(replace_entry(P, (0, 1), row), replace_entry(rewards, (0, 1), -np.inf))
    assert np.argwhere(~mdp.available).tolist() == [[0, 1]]
    assert_array_equal(mdp.P, replace_entry(P, (0, 1), 0))
    assert mdp.outcomes.reward.shape == mdp.transitions.data.shape
    assert np.isfinite(mdp.outcomes.reward).all()


def test_input_arrays_are_neither_mutated_nor_aliased():
    inputs = [
        P * (1 + 1e-7),
        replace_entry(R, 2, 0),
        np.array([0.5, 0.5, 0]),
        np.array([False, False, True]),
        R3.copy(),
    ]
    theta, originals = np.array([1.0, 2, 3]), [array.copy() for array in inputs]
    mdp, policy = ac.MDP(inputs[0], inputs[1], 0.9, inputs[2], inputs[3]), ac.Softmax(inputs[4], inputs[1])
    J = ac.evaluate(mdp, policy, theta).J
    for array, original in zip(inputs, originals, strict=True):
        assert_array_equal(array, original)
        array[...] = 0
    assert theta.tolist() == [1, 2, 3]
    assert ac.evaluate(mdp, policy, theta).J == J


def test_model_is_immutable_and_replace_makes_another():
    mdp = ac.MDP(P, R, state_names=["a", "b", "c"])
    with pytest.raises(AttributeError, match="replace"):
        mdp.gamma = 0.5
    for array in (mdp.R, mdp.P, mdp.start, *mdp.outcomes, mdp.transitions.data):
        assert not array.flags.writeable
    other = pickle.loads(pickle.dumps(mdp.replace(gamma=0.5, start=[0, 1, 0])))
    assert (other.discount(), other.start.tolist(), other.state_names) == (0.5, [0, 1, 0], ("a", "b", "c"))
    with pytest.raises(ValueError, match="has no gamma"):
        mdp.discount()
    with pytest.raises(ValueError, match="gamma must be"):
        mdp.replace(gamma=2)


def test_score_is_the_gradient_of_the_log_probability():
    mdp = build_random_mdp(0, unavailable=3)
    for policy, theta in (
        build_random_policy(0, mdp),
        (ac.Softmax.tabular(mdp), np.linspace(-1, 2, 15) ** 2),
    ):
        step = 1e-6 * np.eye(len(theta))
        up, down = (policy.log_probabilities(theta + s, mdp)[:, mdp.available] for s in (step, -step))
        score = policy.score(theta, mdp)
        assert_allclose(score[mdp.available], (up - down).T / 2e-6, atol=1e-8)
        c = np.random.default_rng(0).normal(size=(4, 5, 3))
        weighted = policy.weighted_score(policy.probabilities(theta, mdp), c)
        assert_allclose(weighted, np.einsum("bsa,sak->bk", c, score), atol=1e-12)


def test_tabular_parameters_are_ordered_by_state_then_action():
    pi = ac.Softmax.tabular(ac.MDP(P, R)).probabilities(np.log([1, 3, 1, 1, 4, 1]))
    assert_allclose(pi, [[0.25, 0.75], [0.5, 0.5], [0.8, 0.2]])


def test_groups_share_a_feature_and_a_policy():
    groups = ["b", "a", "b"]
    assert ac.group_features(groups).tolist() == [[0, 1], [1, 0], [0, 1]]
    pi = ac.Softmax.grouped(ac.MDP(P, R), groups).probabilities(np.log([1, 3, 4, 1]))
    assert_allclose(pi, [[0.8, 0.2], [0.25, 0.75], [0.8, 0.2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: ac.Softmax(R), "features must have shape (any, any, any)"),
        (lambda mdp: ac.Softmax(R3, R.T), "offset must have shape (3, 2)"),
        (lambda mdp: ac.Softmax(replace_entry(R3, (1, 0, 2), np.nan)), "features[1, 0, 2] is nan"),
        (lambda mdp: ac.evaluate(mdp, ac.Softmax(R3[:2]), [0, 0, 0]), "policy does not fit mdp"),
        (lambda mdp: ac.evaluate(mdp, ac.Softmax.tabular(mdp), R), "theta must have shape (..., 6)"),
        (lambda mdp: ac.evaluate(mdp, ac.Softmax(R3), [0, np.inf, 0]), "theta[1] is inf"),
        (lambda mdp: ac.evaluate(mdp, ac.Softmax(R3), [1e308] * 3), "theta is too large"),
        (lambda mdp: ac.evaluate(mdp, ac.Softmax(R3[..., :1]), [0, 1]), "theta[..., None]"),
        (lambda mdp: ac.evaluate(mdp, R, 0), "evaluate_table"),
        (lambda mdp: ac.evaluate_table(mdp, [[1, 0], [1, 1], [1, 0]]), "The sum of pi[1] is 2"),
        (lambda mdp: ac.optimal(ac.examples.forest()), "mdp must be an MDP"),
        (lambda mdp: ac.evaluate_table(mdp, np.full((3, 2), 0.5)), "pi[0, 1] is 0.5"),
        (lambda mdp: ac.group_features([[0, 1], [2]]), "groups must be a flat list"),
        (lambda mdp: ac.group_features([0, np.nan]), "groups must be a flat list"),
        (lambda mdp: ac.Softmax.grouped(mdp, [0, 1]), "each of the 3 states"),
    ],
)
def test_invalid_policy_or_features_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call(ac.MDP(P, replace_entry(R, (0, 1), -np.inf), 0.9))


def test_schedule_values_and_arithmetic():
    schedule = ac.Schedule(3, 0.5, 4)
    assert_allclose(schedule([0, 5, 12]), [1.5, 1, 0.75])
    assert_allclose([(2 * schedule)(0), (schedule / 3)(0), ac.Schedule(0.1)(10**9)], [3, 0.5, 0.1])


@pytest.mark.parametrize("exponent", [0, 0.6, 1, 1.5])
def test_elapsed_time_is_the_sum_of_the_steps(exponent):
    schedule, t = ac.Schedule(2, exponent, 10), np.array([0, 1, 77, 100_001, 1_000_000])
    assert_allclose(schedule.elapsed(t), [schedule(np.arange(n)).sum() for n in t], rtol=1e-10)


def test_step_size_conditions():
    met = [ac.Schedule(1, exponent).robbins_monro for exponent in (0, 0.5, 0.51, 1, 1.01)]
    assert met == [False, False, True, True, False]
    slow, fast = ac.Schedule(5, 0.9), ac.Schedule(1, 0.6)
    assert ac.two_time_scale(slow, fast)
    assert not any(ac.two_time_scale(*pair) for pair in [(fast, slow), (fast / 100, fast), (0.01, 0.1)])


@pytest.mark.parametrize(
    "arguments", [{"scale": -1}, {"scale": np.nan}, {"scale": "1"}, {"exponent": -1}, {"offset": 0}]
)
def test_invalid_schedule_is_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ac.Schedule(**{"scale": 1} | arguments)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_stay_read_only(clone):
    mdp, policy = clone(ac.examples.cycling())
    for array in (mdp.R, mdp.start, *mdp.outcomes, mdp.transitions.data, policy.features, policy.offset):
        assert not array.flags.writeable


def test_an_example_pair_is_refused_as_an_mdp():
    with pytest.raises(TypeError, match="mdp must be an MDP; got Example"):
        ac.Softmax.tabular(ac.examples.ring())


def test_elapsed_time_refuses_negative_steps():
    with pytest.raises(ValueError, match=r"t\[0\] is -1"):
        ac.Schedule(1, 0.5).elapsed([-1, 3])
