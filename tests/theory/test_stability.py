"""The critical ratio is where an eigenvalue first enters the right half-plane, alone or in a pair."""

import mpmath
import numpy as np
import pytest

import acbook as ac
from acbook._numerics.stability import compute_eigenvalues, find_stability_threshold


@pytest.mark.parametrize("rule", [None, ac.rules.td])
def test_cycling_with_a_flat_reduced_field_loses_stability_at_a_real_eigenvalue(rule):
    """At gamma = 0.6 the cycling model's eigenvalues are 0, c - 1/2 and -0.2."""
    field = ac.MeanField(*ac.examples.cycling(gamma=0.6), rule=rule)
    assert field.critical_ratio(0) == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(30))
def test_critical_ratio_of_random_pencils_matches_a_scan(seed):
    rng = np.random.default_rng(seed)
    n = 1 + seed % 5
    L0, L1 = rng.normal(size=(2, n, n))
    L0 -= (np.linalg.eigvals(L0).real.max() + 0.5) * np.eye(n)
    ratios = np.geomspace(1e-3, 1e4, 3000)
    unstable = np.linalg.eigvals(L0 + ratios[:, None, None] * L1).real.max(axis=1) > 0
    expected = ratios[unstable.argmax()] if unstable.any() else np.inf
    assert find_stability_threshold(L0, L1, 1) == pytest.approx(expected, rel=ratios[1] / ratios[0] - 1)


def build_two_cycling_copies(rare_probability, mixing=((1, 0), (0, 1)), transition_probability=0.0):
    """A frequent copy with critical ratio 7.5, and a rare one with 0.75. ``mixing`` maps theta to theirs."""
    mdp, policy = ac.examples.cycling()
    P, features = np.zeros((4, 3, 4)), np.zeros((4, 3, 2))
    P[:2, :, :2] = P[2:, :, 2:] = mdp.P
    P[:2] = (1 - transition_probability) * P[:2] + transition_probability * P[2:]
    features[:2, :, :1] = features[2:, :, 1:] = policy.features
    start = np.repeat([1 - rare_probability, rare_probability], 2) / 2
    return (
        ac.MDP(P, np.vstack([0.1 * mdp.R, mdp.R]), mdp.gamma, start),
        ac.Softmax(features @ np.array(mixing), np.tile(policy.offset, (2, 1))),
    )


@pytest.mark.parametrize("rule", [None, ac.rules.td])
@pytest.mark.parametrize("probability", [0.5, 1e-10, 1e-12, 1e-40])
@pytest.mark.parametrize("is_connected", [False, True])
def test_rarely_visited_copy_of_cycling_sets_the_critical_ratio(rule, probability, is_connected):
    link = min(probability, 1e-10) * is_connected
    field = ac.MeanField(*build_two_cycling_copies(probability, transition_probability=link), rule=rule)
    assert field.critical_ratio([0, 0]) == pytest.approx(0.75, rel=1e-6)
    eigenvalues = field.eigenvalues([0, 0], 1)
    assert len(eigenvalues) == 6 and np.sum(eigenvalues.real > 0) == 2


@pytest.mark.parametrize("rule", [None, ac.rules.td])
@pytest.mark.parametrize("probability", [1e-3, 1e-8, 1e-10, 1e-12, 1e-20])
def test_rare_direction_mixed_into_frequent_parameters_is_found_or_refused(rule, probability):
    rotation = np.array([[0.6, 0.8], [-0.8, 0.6]])
    field = ac.MeanField(*build_two_cycling_copies(probability, rotation), rule=rule)
    try:
        assert not field.is_equilibrium(rotation.T @ [0, 0.5])
        assert field.critical_ratio([0, 0]) == pytest.approx(0.75, rel=1e-6)
    except ac.NoAnswer as error:
        assert probability < 1e-5 and "float64" in str(error)


def test_diagnose_keeps_a_rarely_visited_direction():
    assert ac.diagnose(*build_two_cycling_copies(1e-12), [0, 0]).critical_ratio == pytest.approx(0.75)


@pytest.mark.parametrize("seed", range(10))
def test_eigenvalues_of_graded_matrices_match_high_precision(seed):
    rng = np.random.default_rng(seed)
    L = 10 ** -rng.uniform(0, 60, (6, 1)) * (rng.normal(size=(6, 6)) - 2 * np.eye(6))
    with mpmath.workdps(120):
        expected = np.array(mpmath.eig(mpmath.matrix(L), right=False), complex)
    errors = abs(compute_eigenvalues(L)[:, None] / expected - 1)
    assert errors.min(axis=0).max() < 1e-7


@pytest.mark.parametrize("rule", [None, ac.rules.td])
@pytest.mark.parametrize("is_tabular", [False, True])
def test_equivalent_actions_never_destabilise(rule, is_tabular):
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(3), (3, 1)).repeat(3, axis=1), rng.normal(size=(3, 1)).repeat(3, axis=1)
    mdp = ac.MDP(P, R, 0.9)
    policy = ac.Softmax.tabular(mdp) if is_tabular else ac.Softmax(rng.normal(size=(3, 3, 2)))
    field, theta = ac.MeanField(mdp, policy, rule=rule), rng.normal(size=policy.n_params)
    assert field.critical_ratio(theta) == np.inf
    assert field.eigenvalues(theta, 1).shape == (3,)


@pytest.mark.parametrize("shift", [1e4, 1e7, 1e10, 1e13])
@pytest.mark.parametrize("rule", [None, ac.rules.td])
def test_constant_added_to_the_rewards_keeps_the_critical_ratio_or_is_refused(rule, shift):
    mdp, policy = ac.examples.cycling()
    try:
        ratio = ac.MeanField(mdp.replace(R=mdp.R + shift), policy, rule=rule).critical_ratio(0)
    except ac.NoAnswer as error:
        assert shift > 1e7 and "float64" in str(error)
    else:
        assert ratio == pytest.approx(0.75, rel=1e-6)
