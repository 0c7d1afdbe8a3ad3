"""Weighted linear equations in features, solved to six digits for any feature scales and any weights.

Features are rows here: ``features[m, n]`` holds ``m`` functions of ``n`` states or state-action pairs.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from acbook.models.validation import Array, Mask, NoAnswer

EPS = float(np.finfo(float).eps)
TOLERANCE = 1e-7  # the largest estimated relative error that an answer may have
TINY = 1e-280  # replaces a positive probability that underflows, so that its state keeps its equation

_NEARLY_DEPENDENT = (
    "The features are so nearly dependent, on the states of positive weight, that float64 cannot determine "
    "their span. Drop some, or use an orthogonal family, such as Legendre polynomials instead of powers."
)


def restrict_to_support(weights: Array, support: Mask) -> Array:
    """``weights``, made 0 outside ``support`` and at least ``TINY`` inside it."""
    return np.maximum(weights, TINY) * support


class Span:
    """The span of ``features[m, n]`` on the columns that ``support`` marks.

    If the features are dependent, weights are those of minimum norm. With ``normalise``, the norm is taken
    after scaling each feature to a largest entry of 1.
    """

    def __init__(self, features: Array, support: Mask, normalise: bool = False) -> None:
        self.features, rows = features, features[:, support]
        scales = abs(rows).max(axis=1, initial=0)
        nonzero = np.flatnonzero(scales)
        R, order = linalg.qr((rows[nonzero] / scales[nonzero, None]).T, mode="raw", pivoting=True)[1:]
        pivots = abs(R.diagonal()) / np.linalg.norm(R[:, : len(R)], axis=0)
        k = self.rank = int(np.sum(abs(R.diagonal()) > 1e-13 * abs(R).max(initial=0)))
        if (pivots[:k] < 1e-10).any():
            raise NoAnswer(_NEARLY_DEPENDENT)
        order = nonzero[order]
        #: The indices of ``rank`` independent features.
        self._pivot_indices, self._scales = order[:k], scales[order[:k], None]
        #: ``[k, m]``: the weights that give each independent feature, scaled to a largest entry of 1.
        self.directions = np.zeros((k, len(features)))
        self.directions[np.arange(k), self._pivot_indices] = 1 / scales[self._pivot_indices]
        if k < len(order):
            coefficients = np.hstack([np.eye(k), linalg.solve_triangular(R[:k, :k], R[:k, k:])])
            coefficients *= abs(coefficients) > 100 * EPS / pivots[:k].min()
            metric = np.ones(len(order)) if normalise else scales[order]
            Z, E = _eliminate_rows(coefficients, metric**2)
            Z *= metric
            norms = np.linalg.norm(Z, axis=1, keepdims=True)
            Z /= norms
            self.directions[:, order] = (E / norms).T @ np.linalg.solve(Z @ Z.T, Z) * (metric / scales[order])

    @property
    def basis(self) -> Array:
        """Orthonormal columns ``[m, k]`` that span the directions. They are coordinate axes if possible."""
        axes = np.eye(len(self.features))[:, self.directions.any(axis=0)]
        if axes.shape[1] == self.rank:
            return axes
        rows = self.directions / abs(self.directions).max(axis=1, keepdims=True)
        return np.linalg.qr(_eliminate_rows(rows, np.ones(len(axes)))[0].T).Q

    def compute_conditioned_basis(self, weights: Array, features: Array) -> tuple[Array, Array]:
        """A basis ``U[..., k, n]`` of the span that is well conditioned under ``weights[..., n]``, and
        ``W[..., k, m]`` with ``U = W @ features``."""
        U, E = _eliminate_rows(features[..., self._pivot_indices, :] / self._scales, weights)
        return U, E @ self.directions


def _eliminate_rows(rows: Array, weights: Array) -> tuple[Array, Array]:
    """``(U, E)`` with ``U = E @ rows``, by Gaussian elimination with complete pivoting on weighted entries.

    An entry that cancels is set to exactly 0, or its rounding error would dominate those of rare states.
    """
    (k, n), root_weights = rows.shape[-2:], np.sqrt(weights)[..., None, :]
    normalised = rows * root_weights
    normalised /= np.linalg.norm(normalised, axis=-1, keepdims=True)
    batch = normalised.shape[:-2]
    blocks = [np.broadcast_to(block, (*batch, *block.shape[-2:])) for block in (rows, np.eye(k))]
    augmented = np.concatenate(blocks, axis=-1)
    if np.linalg.eigvalsh(normalised @ normalised.mT).min(initial=1) > 1e-6:
        return augmented[..., :n], augmented[..., n:]
    magnitudes, is_pivot_row = abs(augmented), np.zeros((*batch, k, 1), dtype=bool)
    for _ in range(k):
        candidates = abs(augmented[..., :n]) * root_weights * ~is_pivot_row
        i, j = np.divmod(candidates.reshape(*batch, 1, 1, -1).argmax(axis=-1), n)
        row, column = np.take_along_axis(augmented, i, -2), np.take_along_axis(augmented, j, -1)
        pivot = np.take_along_axis(row, j, -1)
        if (abs(pivot) <= 1e-11 * np.take_along_axis(np.take_along_axis(magnitudes, i, -2), j, -1)).any():
            raise NoAnswer(_NEARLY_DEPENDENT)
        is_pivot_row |= np.arange(k)[:, None] == i
        update = np.where(is_pivot_row, 0, column / pivot) * row
        augmented -= update
        np.maximum(magnitudes, abs(update), out=magnitudes)
        augmented *= abs(augmented) > 2e-14 * magnitudes
    return augmented[..., :n], augmented[..., n:]


class Equations:
    """``sum_n weights(n) features(n) (y(n) - operator(w)(n)) = 0``, for ``w`` among the span's directions.

    ``operator`` is linear, and maps ``w[k, ..., m]`` to ``[k, ..., n]``; for least squares it is
    ``w @ features``. Other ``features[..., m, n]`` may replace the span's if they have the same dependences.
    """

    def __init__(
        self, span: Span, weights: Array, operator: Callable[[Array], Array], features: Array | None = None
    ) -> None:
        self._features = span.features if features is None else features
        self._weights, self._operator = weights, operator
        self.U, self.W = span.compute_conditioned_basis(weights, self._features)
        T = self.U * weights[..., None, :]
        self._row_norms = abs(T).sum(axis=-1, keepdims=True)
        self._T = T / self._row_norms
        try:
            self._inverse = np.linalg.inv(self._T @ np.moveaxis(operator(np.moveaxis(self.W, -2, 0)), 0, -1))
        except np.linalg.LinAlgError:
            raise NoAnswer("The critic has no unique fixed point: its TD matrix is singular.") from None

    @property
    def response(self) -> Array:
        """``[..., m, k]``: the derivative of ``w`` by the right-hand side of each row of ``U``."""
        return self.W.mT @ self._inverse / self._row_norms.mT

    def solve(self, y: Array) -> Array:
        """``w``, as ``[..., m]``."""
        return (self.W.mT @ (self._inverse @ (self._T @ y[..., None])))[..., 0]

    def solve_with_refinement(self, y: Array, initial_w: Array | None = None) -> Array:
        """The solution reached from ``initial_w``, refined once and checked for accuracy."""
        w = self.solve(y) if initial_w is None else initial_w + self.solve(y - self._operator(initial_w))
        w = w + self.solve(y - self._operator(w))
        fitted = self._operator(w)
        self.require_accuracy(w, y - fitted, abs(y) + abs(fitted))
        return w

    def require_accuracy(self, w: Array, residual: Array, magnitude: Array, everywhere: bool = True) -> None:
        """Refuse unless the values of ``w`` have six digits: at every positive weight, or in mean square.

        ``residual[..., n]`` is ``y - operator(w)``, computed from terms of the given ``magnitude``.
        """
        weights = self._weights / self._weights.sum(axis=-1, keepdims=True)

        def compute_norm(x: Array) -> Array:
            return (abs(x) * (weights > 0 if everywhere else np.sqrt(weights))).max(axis=-1)

        def bound_value_error(error: Array) -> Array:
            coordinate_error = abs(self._inverse) @ (abs(self._T) @ error[..., None])
            return compute_norm((abs(self.U.mT) @ coordinate_error)[..., 0])

        tolerance = TOLERANCE * (
            compute_norm(_combine_rows(w, self._features)) + np.vecdot(weights, magnitude)
        )
        if not np.all(EPS * compute_norm(_combine_rows(abs(w), abs(self._features))) <= tolerance):
            raise NoAnswer(_NEARLY_DEPENDENT)
        remainder = compute_norm(_combine_rows(self.solve(residual), self._features))
        if not np.all(remainder + bound_value_error(EPS * magnitude) <= tolerance):
            raise NoAnswer(
                "The critic's equations are too nearly singular for float64, as when the horizon is "
                "enormous, the chain is nearly reducible, or off-policy TD is nearly unstable. Lower "
                "gamma, or use a tabular critic."
            )
        if everywhere and not np.all(bound_value_error(abs(residual) * (weights < 1e10 * TINY)) <= tolerance):
            raise NoAnswer(
                "Some weight is fitted only to states or actions whose probabilities underflow in float64. "
                "Sample them more often, or drop that feature."
            )


def _combine_rows(w: Array, features: Array) -> Array:
    """``w[..., m] @ features[..., m, n]``, with the batch axes broadcast."""
    return (w[..., None, :] @ features)[..., 0, :]


def solve_least_squares(
    span: Span, weights: Array, y: Array, features: Array, centre: Callable[[Array], Array]
) -> Array:
    """The minimum-norm ``w`` that minimises ``sum weights centre(y - w @ features)^2``."""
    equations = Equations(span, weights, lambda w: centre(_combine_rows(w, features)), features)
    return equations.solve_with_refinement(centre(y))
