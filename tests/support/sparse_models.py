"""Large sparse models for the tests."""

import numpy as np
from scipy import sparse

import acbook as ac


def build_successors(kind, side, rng):
    S = side**2
    if kind == "random":
        return rng.integers(S, size=(S, 2, 5))
    if kind == "deterministic":
        return np.column_stack([(np.arange(S) + 1) % S, rng.integers(S, size=S)])[..., None]
    cells = np.indices((side, side)).reshape(2, -1).T
    grid = (cells[:, None] + [(-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)]).clip(0, side - 1) @ [side, 1]
    if kind == "shuffled grid":
        order = rng.permutation(S)
        grid = order[grid][order.argsort()]
    return np.repeat(grid[:, None], 2, axis=1)


def build_sparse_mdp(kind, side, gamma, **options):
    rng = np.random.default_rng(side)
    successors = build_successors(kind, side, rng)
    S, A, n = successors.shape
    weights = rng.dirichlet(np.full(n, 10), S * A)
    P = sparse.csr_array((weights.ravel(), successors.ravel(), np.arange(S * A + 1) * n), (S * A, S))
    R = -rng.random((S, A))
    R[options.get("terminal", [])] = 0
    return ac.MDP(P, R, gamma, **options)
