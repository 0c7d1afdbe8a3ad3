"""The softmax for nearly deterministic policies, and its subclasses."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import acbook as ac


@pytest.mark.parametrize("gap", [3, 20, 40, 300])
@pytest.mark.parametrize("tabular", [False, True])
def test_no_digits_are_lost_when_an_action_is_nearly_certain(gap, tabular):
    features = np.eye(3) if tabular else np.array([[1.0, 2, 0], [1000, 3, -1], [5, 0, 0.5]])
    offset, c = np.array([-1.0, gap, 0]), np.array([0, 2.0, 0])
    if tabular:
        policy, theta = ac.Softmax.tabular(ac.MDP(np.ones((1, 3, 1)), [[0, 0, 0]])), offset
    else:
        policy, theta = ac.Softmax(features[None], offset[None]), np.zeros(3)
    with mpmath.workdps(200):
        weights = np.array([mpmath.exp(z) for z in offset])
        pi = weights / weights.sum()
        psi = features - pi @ features
        expected = [np.array(x, dtype=float) for x in (pi, list(map(mpmath.log, pi)), psi, c @ psi)]
    actual = [
        method([theta] * 2)[1, 0] for method in (policy.probabilities, policy.log_probabilities, policy.score)
    ]
    actual.append(policy.weighted_score(policy.probabilities(theta), c[None]))
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, rtol=1e-12)


class Greedy(ac.Softmax):
    def probabilities(self, theta, mdp=None):
        return 0.1 + 0.8 * super().probabilities(theta, mdp)


@pytest.mark.parametrize(
    "call",
    [
        ac.evaluate,
        ac.evaluate_average,
        ac.fisher_matrix,
        ac.td_fixed_point,
        ac.diagnose,
        lambda mdp, policy, _: ac.MeanField(mdp, policy),
        lambda *model: ac.rollouts(*model, steps=1, runs=1),
        lambda *model: ac.simulate(*model, alpha=0.1, beta=0.1, steps=1),
    ],
)
def test_a_subclass_with_other_probabilities_is_refused(call):
    mdp, policy = ac.examples.stay_or_go()
    with pytest.raises(TypeError, match=r"Greedy overrides Softmax\.probabilities.*evaluate_table"):
        call(mdp, Greedy(policy.features), [0.0])


def test_a_subclass_that_only_builds_features_is_a_softmax():
    class Tempered(ac.Softmax):
        def __init__(self, features):
            super().__init__(features / 2)

    mdp, policy = ac.examples.stay_or_go()
    assert ac.evaluate(mdp, Tempered(policy.features), 2).J == ac.evaluate(mdp, policy, 1).J


def test_a_number_and_its_text_are_two_groups():
    assert ac.group_features(["1", 1, 1.0, 10, 2]).argmax(axis=1).tolist() == [3, 0, 0, 2, 1]
