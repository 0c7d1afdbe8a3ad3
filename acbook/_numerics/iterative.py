"""An iterative float64 solver for ``x = b + Q x``, for sparse chains whose LU factors would fill in."""

from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from acbook.models.validation import Array

MAX_FILL = 25_000_000  # stored entries in a factorisation
EPSILON = np.finfo(float).eps


class IterativeSolver:
    """Iterative refinement by the Neumann series, then BiCGSTAB, then GMRES with an incomplete LU.

    It stops when every residual is below ``tolerance`` times the terms of its own equation, or with
    ``tolerance=None`` below a tenth of ``b``. It returns NaN if it does not converge.
    """

    def __init__(self, P: sparse.csr_array, gamma: float) -> None:
        self._Q = sparse.csr_array((gamma * P.data, P.indices, P.indptr), P.shape)
        self._incomplete_lu: linalg.SuperLU | None = None

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        return sparse.eye_array(self._Q.shape[0], format="csr") - self._Q

    @np.errstate(all="ignore")
    def __call__(self, b: Array, transpose: bool, tolerance: float | None) -> Array:
        return np.array([self._solve_vector(vector, transpose, tolerance) for vector in b])

    def _solve_vector(self, b: Array, transpose: bool, tolerance: float | None) -> Array:
        Q = self._Q.T if transpose else self._Q
        x, residual, stall_count = np.zeros_like(b), b, 0
        rtol = 1e-13 if tolerance else 0.1 / len(b) ** 0.5
        for _ in range(100):
            scale = abs(residual).max()  # SciPy's breakdown tests are absolute, so the residual is normalised
            if scale < 1e-305:
                return x
            correction, has_stalled = self._compute_correction(residual / scale, transpose, rtol)
            candidate = x + scale * correction
            error = b - candidate + Q @ candidate
            limit = _compute_limit(Q, b, abs(candidate), abs(error), tolerance) if tolerance else abs(b) / 10
            unconverged = ~(abs(error) <= limit)
            max_error = abs(error[unconverged]).max(initial=0)
            if max_error < scale or not has_stalled:
                x, residual = candidate, error * unconverged
                rtol = max(1e-13, limit[unconverged].min(initial=np.inf) / max_error / 100)
            stall_count += bool(has_stalled and not max_error < scale / 1000)
            if stall_count > 4 or not np.isfinite(residual).all():
                break
            if stall_count == 2 and self._incomplete_lu is None:
                fill = max(2, MAX_FILL / self._matrix.nnz)
                try:
                    self._incomplete_lu = linalg.spilu(self._matrix.tocsc(), 1e-8, fill, diag_pivot_thresh=0)
                except RuntimeError:
                    break
        return np.full_like(b, np.nan)

    def _compute_correction(self, b: Array, transpose: bool, rtol: float) -> tuple[Array, int]:
        """Return a solution with a relative residual of about ``rtol``, and a nonzero flag on failure."""
        if self._incomplete_lu is None:
            x, has_converged = _sum_neumann_series(self._Q.T if transpose else self._Q, b, rtol)
            if has_converged:
                return x, 0
            return linalg.bicgstab(
                self._matrix.T if transpose else self._matrix, b, x, rtol=rtol, maxiter=400
            )
        matrix = self._matrix.T if transpose else self._matrix
        solve = partial(self._incomplete_lu.solve, trans="T" if transpose else "N")
        preconditioner = linalg.LinearOperator(matrix.shape, solve, dtype=np.float64)
        return linalg.gmres(matrix, b, M=preconditioner, rtol=max(rtol, 1e-8), restart=50, maxiter=2)


def _compute_limit(Q: sparse.sparray, b: Array, x: Array, error: Array, tolerance: float) -> Array:
    """The largest acceptable residual of each equation. ``x`` and ``error`` are absolute values."""
    if np.any((x < 1e-10 * x.max()) & (x > 0)):  # errors accumulate along the long paths to tiny entries
        tolerance /= 100
    limit = tolerance * (abs(b) + x)
    if not np.all(error <= limit):  # include the terms of Q x, and the rounding error of their sum
        term_counts = np.diff(Q.indptr) if Q.format == "csr" else np.bincount(Q.indices, minlength=len(b))
        limit += (tolerance + EPSILON * (term_counts + 2)) * (Q @ x + x)
    return limit


def _sum_neumann_series(Q: sparse.sparray, b: Array, rtol: float) -> tuple[Array, bool]:
    """Return a partial sum of ``b + Q b + Q^2 b + ...``, and whether it has converged.

    Once the terms align with the dominant eigenvector, the tail is summed as a geometric series.
    """
    total, term, misalignment = np.zeros_like(b), b, np.inf
    atol = rtol * np.linalg.norm(b)
    for step in range(1, 200):
        total += term
        previous_term, term = term, Q @ term
        if step % 4:
            continue
        change, norm = previous_term - term, np.linalg.norm(previous_term)
        if norm <= atol:
            return total, True
        decay = change @ previous_term / norm**2
        previous_misalignment, misalignment = misalignment, np.linalg.norm(change - decay * previous_term)
        if decay > 1e-12 and misalignment <= max(atol * decay, 4 * EPSILON * norm):
            return total + term / decay, True
        # BiCGSTAB breaks down if its initial residual is sparse, so continue until the term is dense.
        if misalignment > previous_misalignment / 3 and (step > 30 or 2 * np.count_nonzero(term) > len(term)):
            break
    return total, False
