"""Large sparse models: each solver, memory, and the size limits."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sparse_models import build_sparse_mdp, build_successors

import acbook as ac
from acbook._numerics import factorisation
from acbook._numerics.iterative import IterativeSolver
from acbook._numerics.unichain import UnichainSolver
from acbook.exact import chain


@pytest.mark.parametrize("kind", ["random", "deterministic", "grid", "shuffled grid"])
@pytest.mark.parametrize(
    "options",
    [{"gamma": 0.9}, {"gamma": 0.9999, "start": np.eye(400)[0]}, {"gamma": 1, "terminal": [7, 399]}],
    ids=["0.9", "0.9999", "episodic"],
)
def test_sparse_and_dense_solvers_agree(kind, options, monkeypatch):
    monkeypatch.setattr(factorisation, "SMALL_NONZERO_COUNT", 0)  # selects the solvers of large models
    mdp = build_sparse_mdp(kind, 20, **options)
    policy, theta = ac.Softmax.tabular(mdp), np.random.default_rng(0).normal(size=(2, 1, 800))

    def compute_fields():
        evaluation, average = ac.evaluate(mdp, policy, theta), ac.evaluate_average(mdp, policy, theta)
        single = ac.evaluate_average(mdp, policy, theta[0, 0])
        return (
            evaluation.v,
            evaluation.visits,
            evaluation.gradient,
            average.h,
            average.stationary,
            average.gradient,
            single.h,
        )

    sparse_fields, optimum = compute_fields(), ac.optimal(mdp)
    assert "P" not in vars(mdp)
    monkeypatch.setattr(chain, "MAX_DENSE_STATES", 400)
    for actual, dense in zip(sparse_fields, compute_fields(), strict=True):
        assert_allclose(actual, dense, atol=1e-8 * abs(dense).max())
    assert_allclose(optimum.v, ac.evaluate_table(mdp, np.eye(2)[optimum.actions]).v, rtol=1e-8)
    assert_allclose(optimum.v, (mdp.R + mdp.gamma * mdp.P @ optimum.v).max(axis=1), rtol=1e-10)


def test_shuffled_ring_is_solved_after_bicgstab_stalls():
    S, gamma = 5000, 0.99999
    order = np.random.default_rng(0).permutation(S)
    P = sum(sparse.csr_array((np.full(S, 0.5), (order, np.roll(order, -k))), (S, S)) for k in (1, 2))
    R = np.zeros((S, 1))
    R[order, 0] = np.cos(2 * np.pi * np.arange(S) / S)
    eigenvalue = np.exp(2j * np.pi / S)  # the reward is the real part of an eigenvector
    expected = (eigenvalue ** np.arange(S) / (1 - gamma * (eigenvalue + eigenvalue**2) / 2)).real
    assert_allclose(ac.evaluate_table(ac.MDP(P, R, gamma), np.ones((S, 1))).v[order], expected, atol=1e-6)


def test_large_grid_has_a_uniform_stationary_distribution():
    successors, S = build_successors("grid", 316, None)[:, 0], 316**2
    P = sparse.csr_array((np.tile([0.2375] * 4 + [0.05], S), successors.ravel(), 5 * np.arange(S + 1)))
    assert_allclose(UnichainSolver(P).stationary, 1 / S, rtol=1e-8)


def test_unconverged_iteration_falls_back_to_decimal_elimination(monkeypatch):
    mdp, pi = build_sparse_mdp("random", 8, 0.99), np.full((64, 2), 0.5)
    dense = ac.evaluate_table(mdp, pi).v
    monkeypatch.setattr(chain, "MAX_DENSE_STATES", 0)
    monkeypatch.setattr(factorisation, "_factorise_sparse_chain", IterativeSolver)
    monkeypatch.setattr(IterativeSolver, "_compute_correction", lambda self, residual, *_: (residual / 2, 0))
    assert_allclose(ac.evaluate_table(mdp, pi).v, dense, rtol=1e-12)
    monkeypatch.setattr(ac.limits, "MAX_ELIMINATION_OPERATIONS", 1000)
    with pytest.raises(ValueError, match="too large to solve in higher precision"):
        ac.evaluate_table(mdp, pi)


def test_unreachable_states_have_zero_occupancy():
    half = build_sparse_mdp("random", 20, 0.99)
    mdp = ac.MDP(sparse.block_diag([half.transitions] * 2), np.vstack([half.R] * 2), 0.99, np.eye(800)[0])
    assert not ac.evaluate_table(mdp, np.full((800, 2), 0.5)).occupancy[400:].any()


@pytest.mark.parametrize("kind", ["random", "grid"])
def test_hundred_thousand_states_evaluate_within_300_megabytes(kind):
    """SuperLU's own memory is not traced here; benchmarks/exact.py measures the whole process."""
    tracemalloc.start()
    mdp = build_sparse_mdp(kind, 317, 0.999)
    evaluation = ac.evaluate(mdp, ac.Softmax.tabular(mdp), np.zeros(mdp.R.size))
    gradient, peak = evaluation.gradient, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300e6
    assert_allclose(evaluation.q.mean(axis=1), evaluation.v, rtol=1e-11)
    assert_allclose(
        [evaluation.horizon, evaluation.visits @ mdp.R.mean(axis=1)], [1000, evaluation.J], rtol=1e-8
    )
    assert gradient.shape == (mdp.R.size,)


def test_request_over_the_memory_limit_raises_with_its_size():
    mdp = ac.MDP(sparse.eye_array(100_000), np.zeros((100_000, 1)), 0.9)
    for call in (
        lambda: mdp.P,
        lambda: ac.Softmax.tabular(mdp).score(np.zeros(100_000)),
        lambda: chain.build_policy_chain(mdp, np.ones((100_000, 1)), dense=True),
        lambda: ac.group_features(range(100_000)),
    ):
        with pytest.raises(ValueError, match=r"would need [\d,.]+ GiB"):
            call()
