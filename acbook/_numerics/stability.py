"""Linear ODEs: eigenvalues, the least ``c`` at which ``L0 + c L1`` is unstable, and stationary covariances.

The rows of a rarely visited state are many orders of magnitude smaller than the others, and so are some
eigenvalues. Each eigenvalue is therefore computed, and tested, relative to its own modulus.
"""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from acbook import limits
from acbook._numerics.subspace import Subspace, compute_row_scales
from acbook.models.validation import Array, NoAnswer

SHIFT_RATIO = math.pi * 1e-5  # between successive shifts; irrational, so that a shift is no eigenvalue


def _solve_equilibrated_system(A: Array, B: Array) -> Array:
    row_scales = compute_row_scales(A)
    return np.linalg.solve(A / row_scales, B / row_scales)


def compute_spectral_radius(L: Array) -> float:
    return float(abs(np.linalg.eigvals(L)).max(initial=0))


def compute_eigenvalues(L: Array) -> NDArray[np.complex128]:
    """The eigenvalues by increasing real part. Small ones are recomputed by shift-and-invert."""
    eigenvalues, identity = np.linalg.eigvals(L).astype(complex), np.eye(len(L))
    shift, zero_row_count = SHIFT_RATIO * abs(eigenvalues).max(initial=0), np.sum(~L.any(axis=1))
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):  # L is singular to working precision
        while shift > 1e-300 and (count := np.sum(abs(eigenvalues) < shift)) > zero_row_count:
            refined = shift + shift / np.linalg.eigvals(
                _solve_equilibrated_system(L - shift * identity, shift * identity)
            )
            eigenvalues[abs(eigenvalues).argsort()[:count]] = refined[abs(refined).argsort()[:count]]
            shift *= SHIFT_RATIO
    return np.sort(eigenvalues)


def is_unstable(L: Array) -> bool:
    """Whether an eigenvalue lies in the right half-plane by more than its rounding error."""
    eigenvalues = compute_eigenvalues(L)
    return bool((eigenvalues.real > 1e-10 * abs(eigenvalues)).any())


def compute_condition_number(A: Array) -> float:
    """The spectral radius of ``|A^-1| |A|``, which no scaling of the rows or the columns changes."""
    A = A / compute_row_scales(A)
    try:
        return compute_spectral_radius(abs(np.linalg.inv(A)) @ abs(A))
    except np.linalg.LinAlgError:
        return math.inf


def find_stability_threshold(L0: Array, L1: Array, scale: float) -> float:
    """The infimum of the ``c > 0`` for which ``L0 + c L1`` is unstable, up to ``1e9 * scale``.

    Stability can change only where an eigenvalue is 0 or two sum to 0, and those ``c`` are the eigenvalues of
    two matrix pencils. One test in each interval between them finds the first change.
    """
    if (n := len(L0)) > limits.MAX_PENCIL_ROWS:
        raise NoAnswer(
            f"The critical ratio of {n} effective parameters would need the eigenvalues of a matrix of "
            f"{math.comb(n, 2):,} rows; the limit is {limits.MAX_PENCIL_ROWS} parameters "
            "(acbook.limits.MAX_PENCIL_ROWS)."
        )
    rates = abs(compute_eigenvalues(L0 + scale / math.pi * L1))
    edges = [0.0]
    # One shift resolves the roots within a factor of 1e9. A slow mode can add roots below that range.
    for shift in scale / math.pi * 1e-8 ** np.arange(1 + np.log10(rates.max() / rates.min()) // 6):
        for build_matrix in (np.asarray, _build_bialternate_sum):
            mu = np.linalg.eigvals(
                _solve_equilibrated_system(build_matrix(L0 + shift * L1), build_matrix(L1))
            )
            roots = shift - 1 / mu[abs(mu) * shift > 1e-9]
            edges.extend(roots.real[(abs(roots.imag) <= 1e-6 * roots.real) & (roots.real > 1e-9 * shift)])
    edges.sort()
    for low, high in zip(edges, [*edges[1:], math.inf], strict=True):
        if is_unstable(L0 + min((low + high) / 2, 2 * low + scale) * L1):
            return float(low)
    return math.inf


def _build_bialternate_sum(L: Array) -> Array:
    """The map ``X -> L X + X L^T`` on antisymmetric ``X``. Its eigenvalues are ``z_i + z_j`` for i < j."""
    k, m = np.triu_indices(len(L), 1)
    i, j = k[:, None], m[:, None]
    return L[i, k] * (j == m) - L[i, m] * (j == k) + L[j, m] * (i == k) - L[j, k] * (i == m)


def solve_stationary_covariance(L: Array, noise: Array, subspace: Subspace, subject: str) -> Array:
    """``Sigma`` with ``L Sigma + Sigma L^T + noise = 0``, on a subspace that contains the range of ``L``."""
    complement = subspace.compute_complement()
    undamped_variance = np.vecdot(complement @ noise, complement)
    is_damped = undamped_variance <= 1e-7 * (abs(complement) @ np.sqrt(abs(noise.diagonal()))) ** 2
    L, (scales, _) = linalg.matrix_balance(subspace.restrict(L), permute=False, separate=True)
    eigenvalues = np.linalg.eigvals(L)
    if not is_damped.all() or (eigenvalues.real >= -1e-9 * abs(eigenvalues).max(initial=0)).any():
        raise NoAnswer(
            f"{subject} is not asymptotically stable, or its slowest decay rate is below 1e-9 of its "
            "fastest, so it has no stationary covariance that float64 can compute."
        )
    noise = noise[np.ix_(subspace.indices, subspace.indices)] / np.outer(scales, scales)
    basis = subspace.basis * scales
    return basis @ linalg.solve_continuous_lyapunov(L, -noise) @ basis.T
