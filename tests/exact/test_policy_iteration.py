"""Policy iteration, its modified form, the residual certificate and the tie-break."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import acbook as ac
from acbook.exact.modified_policy_iteration import run_modified_policy_iteration
from acbook.exact.optimisation import _run_policy_iteration

KINDS = ["random", "dense", "queue", "band", "periodic", "disconnected", "deterministic"]


def build_transitions(kind, S, A, rng):
    states = np.arange(S)[:, None, None]
    successors = {
        "random": rng.integers(S, size=(S, A, 4)),
        "dense": rng.integers(S, size=(S, A, 90)),
        "queue": (states + rng.integers(-1, 2, (S, A, 4))).clip(0, S - 1),
        "band": (states + rng.integers(-20, 21, (S, A, 4))).clip(0, S - 1),
        "periodic": (states + 1 + 2 * rng.integers(3, size=(S, A, 4))) % S,
        "disconnected": (states // 10 * 10 + rng.integers(10, size=(S, A, 4))) % S,
        "deterministic": rng.integers(S, size=(S, A, 1)),
    }[kind]
    count = successors.shape[-1]
    probabilities = (1 + rng.multinomial(1024 - count, rng.dirichlet(np.ones(count), S * A))) / 1024
    return sparse.csr_array(
        (probabilities.ravel(), successors.ravel(), np.arange(S * A + 1) * count), (S * A, S)
    )


def build_episodic_mdp(kind, S, gamma, seed=0, scale=1.0):
    """State 0 is terminal, and action 1 is unavailable in every seventh state."""
    rng = np.random.default_rng(seed)
    P, R = build_transitions(kind, S, 3, rng), scale * rng.normal(size=(S, 3))
    R[::7, 1], R[0] = -np.inf, 0
    return ac.MDP(P, R, gamma, terminal=[0])


def solve_by_dense_policy_iteration(mdp):
    states, actions = np.arange(mdp.n_states), mdp.R.argmax(axis=1)
    for _ in range(200):
        v = np.linalg.solve(np.eye(mdp.n_states) - mdp.gamma * mdp.P[states, actions], mdp.R[states, actions])
        previous, actions = actions, (mdp.R + mdp.gamma * mdp.P @ v).argmax(axis=1)
        if (previous == actions).all():
            return v, actions
    raise AssertionError("the reference did not converge")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gamma", [0, 0.9, 0.999])
@pytest.mark.parametrize(("S", "scale"), [(2, 1), (9, 1), (120, 1), (120, 1e-200), (300, 1e200)])
def test_optimal_matches_dense_policy_iteration(kind, gamma, S, scale):
    mdp = build_episodic_mdp(kind, S, gamma, seed=1, scale=scale)
    (v, actions), optimum = solve_by_dense_policy_iteration(mdp), ac.optimal(mdp)
    assert_allclose(optimum.v, v, rtol=1e-9, atol=1e-10 * abs(v).max())
    assert optimum.actions.tolist() == actions.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_modified_policy_iteration_certifies_a_well_scaled_model(kind):
    mdp = build_episodic_mdp(kind, 120, 0.8)
    assert_allclose(run_modified_policy_iteration(mdp, 0.8)[0], solve_by_dense_policy_iteration(mdp)[0])


def build_absorbing_cycle(reward=0.0, exit_probability=0.0):
    """State 0 pays 1 and may enter the cycle of states 1 and 2. State 2 pays `reward` and may return to 0."""
    P = np.array([[0.5, 0.5, 0], [0, 0, 1], [exit_probability, 1 - exit_probability, 0]])
    return ac.MDP(np.stack([P, P], axis=1), [[1, 0.5], [0, -np.inf], [reward, 0]], gamma=0.9)


def test_certificate_sets_to_zero_only_a_closed_set_without_rewards():
    v, _ = run_modified_policy_iteration(build_absorbing_cycle(), 0.9)
    assert v.tolist() == [pytest.approx(1 / 0.55), 0, 0]
    assert_allclose(ac.optimal(build_absorbing_cycle(reward=1e-30)).v[2], 1e-30 / 0.19)
    assert_allclose(ac.optimal(build_absorbing_cycle(exit_probability=1e-30)).v[2], 0.9e-30 / 0.55 / 0.19)


@pytest.mark.parametrize("kind", ["random", "dense", "queue", "deterministic"])
@pytest.mark.parametrize("S", [12, 100, 130, 400])
@pytest.mark.parametrize("gamma", [0.5, 1 - 2**-7, 1 - 2**-23])
@pytest.mark.parametrize("tied_fraction", [0.5, 1])
def test_optimal_breaks_ties_by_lowest_index_at_every_size(kind, S, gamma, tied_fraction):
    """The rewards are built from chosen values and advantages. Dyadic numbers make the ties exact."""
    rng = np.random.default_rng(S)
    P, v = build_transitions(kind, S, 4, rng), rng.integers(1000, 2000, S) / 1024
    is_optimal = (rng.random((S, 4)) < tied_fraction) | (np.arange(4) == 3)
    R = v[:, None] - gamma * (P @ v).reshape(S, 4) - rng.uniform(0.1, 1, (S, 4)) * ~is_optimal
    optimum = ac.optimal(ac.MDP(P, R, gamma))
    assert_allclose(optimum.v, v, rtol=1e-6)
    assert optimum.actions.tolist() == is_optimal.argmax(axis=1).tolist()


@pytest.mark.parametrize("S", [12, 130, 400])
@pytest.mark.parametrize("solve", [ac.optimal, ac.optimal_average])
@pytest.mark.parametrize(("gamma", "entropy"), [(0.99, 0), (0.99, 0.1), (1, 0)])
def test_duplicate_actions_resolve_to_the_first_copy(S, solve, gamma, entropy):
    rng = np.random.default_rng(S)
    P, R = rng.dirichlet(np.ones(S), (S, 2)), -rng.random((S, 2))
    R[0] = 0
    duplicated = ac.MDP(np.tile(P, (1, 2, 1)), np.tile(R, 2), gamma, terminal=[0])
    assert solve(duplicated, entropy=entropy).actions.max() == 1


@pytest.mark.parametrize("S", [5, 60])
def test_optimal_values_that_overflow_raise(S):
    mdp = build_episodic_mdp("queue", S, 0.999)
    with pytest.raises(ac.NoAnswer, match="too large"):
        ac.optimal(mdp.replace(R=np.where(mdp.available, np.sign(mdp.R) * 1e308, -np.inf)))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([3, 8, 45]), st.sampled_from([0, 0.3, 0.99, 1 - 1e-6]))
def test_certified_values_have_six_digits_with_rewards_of_mixed_scales(seed, S, gamma):
    rng, mdp = np.random.default_rng(seed), build_episodic_mdp(KINDS[seed % 4], S, gamma, seed)
    scales = 10.0 ** -rng.integers(rng.choice([1, 8, 20]), size=(S, 1)) * (rng.random((S, 1)) < rng.random())
    scales[0] = 0
    mdp = mdp.replace(R=np.where(mdp.available, rng.random(mdp.R.shape) * scales, -np.inf))
    expected, _ = _run_policy_iteration(mdp, ac.Evaluation, gamma, mdp.R.argmax(axis=1))
    optimum = ac.optimal(mdp)
    assert_allclose(optimum.v, expected.v, rtol=1e-6)
    assert_allclose(ac.evaluate_table(mdp, optimum.policy).v, expected.v, rtol=1e-6)


@pytest.mark.parametrize(("gamma", "margin"), [(1 - 2**-53, 0.5), (1 - 1e-12, 1e-3), (1 - 1e-8, 3e-6)])
def test_large_transient_step_does_not_mask_a_small_persistent_advantage(gamma, margin):
    """In state 0, action 0 terminates or earns 1 a step for ever. Action 1 stays and earns 0.5 + margin."""
    P = np.array([[[0, 0.5, 0.5], [1, 0, 0]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    mdp = ac.MDP(P, [[1, 0.5 + margin], [0, 0], [1, 1]], gamma, terminal=[1])
    from_action_0, _ = _run_policy_iteration(mdp, ac.Evaluation, gamma, np.zeros(3, int))
    for optimum in (from_action_0, ac.optimal(mdp)):
        assert_allclose(optimum.v[0], (0.5 + margin) / (1 - gamma), rtol=1e-7)
