"""Float64 LU factorisations of ``M = I - gamma P``, chosen by the sparsity pattern. A failure gives NaN.

No rows are interchanged. The factors then have the signs of M, so cancellation occurs only in the pivots,
and the solution has a small relative error in every entry.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse import linalg

from acbook._numerics.iterative import MAX_FILL, IterativeSolver
from acbook.models.validation import Array

#: A dense stack ``[..., S, S]``, one sparse matrix, or a batch of sparse matrices as a flat list.
type Chains = Any
#: ``solve(b[n, S], transpose, tolerance)``. Only the iterative solver reads the tolerance.
type Solve = Callable[[Array, bool, float | None], Array]

MAX_BANDWIDTH = 48  # above this SuperLU is faster than banded LU
SMALL_NONZERO_COUNT = 4000  # up to this SuperLU is fast whatever the fill-in


def factorise_batch(chains: Chains, gamma: float) -> Solve:
    """A solver for ``b[n, N, S]``, given N chains: a dense ``[N, S, S]``, or a list of sparse matrices."""
    is_dense = isinstance(chains, np.ndarray)
    if is_dense and 2 * chains.shape[1] <= min(len(chains), 48):
        return _factorise_small_chains(chains, gamma)
    factorise = _factorise_dense_chain if is_dense else _factorise_sparse_chain
    solvers = [factorise(chains[index], gamma) for index in range(len(chains))]

    def solve(b: Array, transpose: bool, tolerance: float | None) -> Array:
        x = np.empty(b.shape)
        for index, solver in enumerate(solvers):
            x[:, index] = solver(b[:, index], transpose, tolerance)
        return x

    return solve


@np.errstate(all="ignore")
def _factorise_small_chains(chains: Array, gamma: float) -> Solve:
    """LU of many small chains at once, with the batch as the last axis."""
    lu = np.multiply(chains.transpose(1, 2, 0), -gamma, order="C")
    for k in range(len(lu)):
        lu[k, k] += 1
        lu[k + 1 :, k] /= lu[k, k]
        for row in lu[k + 1 :]:
            row[k + 1 :] -= row[k] * lu[k, k + 1 :]

    @np.errstate(all="ignore")
    def solve(b: Array, transpose: bool, _: float | None) -> Array:
        x = b.transpose(2, 0, 1).copy()
        factors = lu.swapaxes(0, 1) if transpose else lu
        for k in range(len(lu)):
            x[k] /= lu[k, k] if transpose else 1
            x[k + 1 :] -= factors[k + 1 :, k, None] * x[k]
        for k in reversed(range(len(lu))):
            x[k] /= 1 if transpose else lu[k, k]
            x[:k] -= factors[:k, k, None] * x[k]
        return x.transpose(1, 2, 0).copy()

    return solve


def _factorise_dense_chain(P: Array, gamma: float) -> Solve:
    """LAPACK's LU of the transpose of M, which is column diagonally dominant up to rounding."""
    matrix = np.multiply(P, -gamma, order="C")
    matrix.ravel()[:: len(P) + 1] += 1
    lu, pivots, _ = lapack.dgetrf(matrix.T, overwrite_a=True)
    if pivots.tolist() != list(range(len(P))):
        return _factorise_superlu(sparse.csr_array(P), gamma)
    return lambda b, transpose, _: lapack.dgetrs(lu, pivots, b.T, int(not transpose))[0].T


def _factorise_sparse_chain(P: sparse.csr_array, gamma: float) -> Solve:
    """LU where the fill-in is bounded, as on a grid. Elsewhere, as on a random graph, iteration is faster."""
    S, row_lengths = P.shape[0], np.diff(P.indptr)
    rows = np.repeat(np.arange(S, dtype=np.int32), row_lengths)
    distances = abs(P.indices - rows)
    if (width := int(distances.max(initial=0))) <= MAX_BANDWIDTH and 3 * S * width <= MAX_FILL:
        bands = np.zeros((3 * width + 1, S), order="F")
        bands[2 * width + P.indices - rows, rows] = -gamma * P.data
        bands[2 * width] += 1
        lu, pivots, _ = lapack.dgbtrf(bands, width, width, overwrite_ab=True)
        if np.array_equal(pivots, np.arange(S)):
            return lambda b, transpose, _: (
                lapack.dgbtrs(lu, width, width, b.T, pivots, int(not transpose))[0].T
            )
    if P.nnz <= SMALL_NONZERO_COUNT or np.count_nonzero(row_lengths > 1) <= 1:
        return _factorise_superlu(P, gamma)
    # A grid with resets has a bandwidth of O(sqrt S), apart from one row and a few columns.
    width, longest_row = 3 * math.isqrt(S), row_lengths.argmax()
    distances[P.indptr[longest_row] : P.indptr[longest_row + 1]] = 0
    outside = distances > width
    is_grid = np.count_nonzero(np.bincount(P.indices[outside])) <= width and (
        # Either the whole band fits, or nearly all its entries lie on the few diagonals of a stencil.
        2 * S * width <= MAX_FILL or np.sort(np.bincount(distances[~outside]))[:-8].sum() <= 4 * width
    )
    return _factorise_superlu(P, gamma) if is_grid else IterativeSolver(P, gamma)


def _factorise_superlu(P: sparse.csr_array, gamma: float) -> Solve:
    matrix = sparse.eye_array(P.shape[0], format="csr") - gamma * P
    # Minimum-degree ordering halves the fill-in on a grid, but takes quadratic time on a dense column.
    max_degree = max(np.bincount(matrix.indices).max(initial=0), np.diff(matrix.indptr).max())
    ordering = "COLAMD" if max_degree > min(1000, P.shape[0] // 2) else "MMD_AT_PLUS_A"
    try:
        lu = linalg.splu(matrix.tocsc(), ordering, diag_pivot_thresh=0, relax=1, panel_size=1)
    except RuntimeError:  # a zero pivot
        return lambda b, *_: np.full_like(b, np.nan)
    return lambda b, transpose, _: lu.solve(b.T, "T" if transpose else "N").T
