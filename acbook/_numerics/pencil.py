"""The linearisation of a two-timescale ODE at an equilibrium, as a matrix pencil in the ratio of rates."""

import math

import numpy as np

from acbook._numerics.stability import (
    compute_condition_number,
    compute_spectral_radius,
    find_stability_threshold,
    is_unstable,
)
from acbook._numerics.subspace import Subspace
from acbook.models.validation import Array, NoAnswer

_ILL_CONDITIONED = (
    "The Jacobian at this equilibrium is singular, or too ill-conditioned for float64 to decide stability. "
    "Subtract a constant from large rewards, lower gamma, or drop nearly dependent features."
)


class Pencil:
    """``L0 + c L1`` for ``x' = c g``, ``z' = h``, on the directions that move and modulo its null space.

    :param jacobian: of ``(g, h)`` in ``(x, z)``.
    :param g_error: the rounding error in ``g``.
    :param sensitivity: ``dz*/dx``, where ``h(x, z*) = 0``.
    :param scales: the typical magnitudes of ``(x, z)``.
    """

    def __init__(
        self,
        jacobian: Array,
        g_error: Array,
        x_subspace: Subspace,
        z_subspace: Subspace,
        sensitivity: Array,
        g: Array,
        scales: Array,
    ) -> None:
        subspace, k, rows = (
            x_subspace.compute_direct_sum(z_subspace),
            x_subspace.dimension,
            x_subspace.indices,
        )
        scales = scales[subspace.indices]
        J = subspace.restrict(jacobian) * scales / scales[:, None]
        R = sensitivity[z_subspace.indices] @ x_subspace.basis * scales[:k] / scales[k:, None]
        reduced = J[:k, :k] + J[:k, k:] @ R

        # Each row of the reduced Jacobian is compared with its own terms, however small those are.
        terms = (abs(J[:k, :k]) + abs(J[:k, k:]) @ abs(R)).max(axis=1, initial=0)
        error, residual = g_error[rows] / scales[:k], abs(g[rows]) / scales[:k]
        is_nonzero = terms > 100 * error
        if np.any(is_nonzero & (terms < 1e5 * error)):
            raise NoAnswer(_ILL_CONDITIONED)
        noise = 1e-9 * terms + 100 * error + 10 * residual + np.finfo(float).tiny
        row_space = Subspace.from_columns(reduced.T / noise, np.ones((k, 1)), tolerance=1)
        basis_indices, projection = row_space.indices, row_space.basis.T
        null_vectors = row_space.compute_complement().T
        #: Marks the entries of ``x`` that take part in the null space.
        self.is_flat = (x_subspace.basis @ null_vectors).any(axis=1)

        # The quotient keeps the original coordinates, in which a rarely updated entry has a small row.
        columns = np.append(basis_indices, np.arange(k, len(J)))
        self.L0 = np.vstack([0 * J[basis_indices], J[k:]])[:, columns]
        self.L1 = np.vstack([projection, -R @ null_vectors]) @ J[:k, columns] * is_nonzero.any()
        self._reduced, self._fast = projection @ reduced[:, basis_indices], J[k:, k:]

    def find_critical_ratio(self) -> float:
        slow_rate = max(compute_spectral_radius(self._reduced), compute_spectral_radius(self.L1))
        fast_rate = compute_spectral_radius(self._fast)
        scale = fast_rate / slow_rate if slow_rate and fast_rate else 1.0
        if compute_condition_number(self.L0 + scale / math.pi * self.L1) > 1e11:
            raise NoAnswer(_ILL_CONDITIONED)
        if is_unstable(self._fast) or is_unstable(self._reduced):
            return 0.0
        return find_stability_threshold(self.L0, self.L1, scale) if slow_rate and fast_rate else math.inf
