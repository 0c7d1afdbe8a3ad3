"""Coordinates on a linear subspace. They are a subset of the entries, so that scales are never mixed."""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from acbook.models.validation import Array, Indices


def compute_row_scales(matrix: Array) -> Array:
    """The largest magnitude in each row, as a column; 1 for a row of zeros."""
    scales = abs(matrix).max(axis=1, initial=0, keepdims=True)
    return np.where(scales > 0, scales, 1)


class Subspace(NamedTuple):
    """The vectors ``x = basis @ x[indices]``."""

    indices: Indices
    basis: Array

    @classmethod
    def from_columns(cls, matrix: Array, row_scales: Array | None = None, tolerance: float = 1e-12) -> Self:
        """The column space of ``matrix``, by a pivoted QR factorisation of ``matrix / row_scales``.

        Pivots below ``tolerance`` count as 0. By default the columns and the rows are equilibrated.
        """
        if row_scales is None:
            matrix = matrix / compute_row_scales(matrix.T).T
            row_scales = compute_row_scales(matrix)
        R, order = linalg.qr((matrix / row_scales).T, mode="r", pivoting=True)
        rank = np.sum(abs(R.diagonal()) > tolerance)
        basis = np.eye(len(matrix))[:, order[:rank]]
        coefficients = linalg.solve_triangular(R[:rank, :rank], R[:rank, rank:]).T
        coefficients *= abs(coefficients) > 1e-12  # rounding errors would outweigh a row of small scale
        basis[order[rank:]] = coefficients * row_scales[order[rank:]] / row_scales[order[:rank]].T
        return cls(order[:rank], basis)

    @property
    def dimension(self) -> int:
        return len(self.indices)

    def prefer_small_rows(self, matrix: Array) -> Self:
        """Choose the coordinates so that the dependent entries are those with large rows in ``matrix``.

        Otherwise a small row would be represented as a difference of large ones.
        """
        if self.dimension == np.sum(self.basis.any(axis=1)):
            return self
        constraints = (
            np.delete(self.compute_complement(), self.indices, axis=0) * compute_row_scales(matrix).T
        )
        order = linalg.qr(constraints / compute_row_scales(constraints), mode="r", pivoting=True)[1]
        indices = order[len(constraints) :]
        basis = np.linalg.solve(self.basis[indices].T, self.basis.T).T
        basis[indices] = np.eye(len(indices))
        return type(self)(indices, basis)

    def compute_complement(self) -> Array:
        """The map ``x -> x - basis @ x[indices]``, which is 0 on the subspace."""
        return np.eye(len(self.basis)) - self.basis @ np.eye(len(self.basis))[self.indices]

    def restrict(self, matrix: Array) -> Array:
        """A linear map that leaves the subspace invariant, in these coordinates."""
        return matrix[self.indices] @ self.basis

    def compute_direct_sum(self, other: Self) -> Self:
        indices = np.append(self.indices, len(self.basis) + other.indices)
        return type(self)(indices, linalg.block_diag(self.basis, other.basis))
