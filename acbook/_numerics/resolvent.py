"""The linear system ``x = b + gamma P x`` of a Markov chain, solved to six digits in every entry.

Rounding perturbs each transition by about 1e-16, and the solution by that times the chain's horizon. A chain
with a short horizon is therefore solved in float64, and any other in decimal arithmetic.
"""

from functools import cached_property

import numpy as np

from acbook._numerics.extended_precision import MAX_MAGNITUDE, DecimalLU, to_floats
from acbook._numerics.factorisation import Chains, factorise_batch
from acbook.models.validation import Array, Mask

SHORT_HORIZON = 1e6  # up to this float64 suffices for any right-hand side
LONG_HORIZON = 2e8  # above this float64 is never used


def flatten_chains(P: Chains) -> Chains:
    """Return ``P`` as a batch with one axis: a dense ``[N, S, S]``, or a list of sparse matrices."""
    if isinstance(P, np.ndarray):
        return P.reshape(-1, *P.shape[-2:])
    return P if isinstance(P, list) else [P]


class ResolventSolver:
    """Solves ``x = b + gamma P x``, with an error in each entry below 1e-6 of the solution for ``|b|``.

    The amount by which a row of ``P`` sums to less than 1 is a termination probability. ``b[..., S]``
    broadcasts against a dense batch.
    """

    def __init__(self, P: Chains, gamma: float) -> None:
        self._P, self._chains, self._gamma = P, flatten_chains(P), float(gamma)
        self._solve = factorise_batch(self._chains, self._gamma)
        self._decimal_factors: dict[int, DecimalLU] = {}
        self.max_horizon = 1 / (1 - gamma) if gamma <= 1 - 1 / SHORT_HORIZON else self.horizon.max(initial=1)

    def __reduce__(self) -> tuple[type, tuple[Chains, float]]:
        return type(self), (self._P, self._gamma)  # the factors cannot be pickled

    @cached_property
    def horizon(self) -> Array:
        """For each chain, about the most expected discounted steps from any state; ``inf`` on failure."""
        if self._gamma <= 1 - 1 / SHORT_HORIZON or not len(self._chains):
            return np.full(len(self._chains), 1 / max(1 - self._gamma, 1e-300))
        steps = self.estimate(np.ones((len(self._chains), self._chains[0].shape[0])), tolerance=None)
        return np.where(steps > 0.5, steps, np.inf).max(axis=-1)

    @cached_property
    def is_ill_conditioned(self) -> Mask:
        """The chains that are always solved in decimal arithmetic."""
        return self.horizon > LONG_HORIZON

    def estimate(self, b: Array, transpose: bool = False, tolerance: float | None = 1e-12) -> Array:
        """A float64 solution with no error bound. ``tolerance=None`` requires ``b > 0``."""
        return self._solve(b.reshape(1, -1, b.shape[-1]), transpose, tolerance).reshape(b.shape)

    def solve(self, b: Array, transpose: bool = False) -> Array:
        """Solve ``x = b + gamma P x``, or ``x = b + gamma x P`` if ``transpose``."""
        return to_floats(self.solve_extended_precision(b, transpose))

    def solve_extended_precision(self, b: Array, transpose: bool = False) -> np.ndarray:
        """:meth:`solve`, but a solution computed in decimal arithmetic is returned as decimals."""
        if isinstance(self._P, np.ndarray) and b.shape != self._P.shape[:-1]:
            b = np.broadcast_to(b, np.broadcast_shapes(b.shape, self._P.shape[:-1]))
        if not b.size:
            return np.zeros(b.shape)
        vectors = b.reshape(-1, len(self._chains), b.shape[-1])
        if self.max_horizon > LONG_HORIZON and self.is_ill_conditioned.all():
            x = np.zeros(vectors.shape)
        else:
            x = self._solve(vectors, transpose, 1e-8 / min(self.max_horizon, LONG_HORIZON))
        if self.max_horizon <= SHORT_HORIZON and abs(x).max() < MAX_MAGNITUDE:
            return x.reshape(b.shape)
        max_entry = abs(x).max(axis=-1)
        with np.errstate(all="ignore"):
            # An entry that is exp(-k) times the largest can depend on paths that are k horizons long.
            k = np.log(max_entry + 1e-300) - np.log(abs(x).min(axis=-1, where=x != 0, initial=1e300))
            is_accurate = (max_entry < MAX_MAGNITUDE) & (self.horizon * k.clip(5) <= 5 * LONG_HORIZON)
        solution = x if is_accurate.all() else x.astype(object)
        for vector, index in np.argwhere(~is_accurate):
            solution[vector, index] = self.get_decimal_lu(index).solve(vectors[vector, index], transpose)
        return solution.reshape(b.shape)

    def get_decimal_lu(self, index: int) -> DecimalLU:
        """The decimal factors of chain ``index``, computed on first use."""
        if index not in self._decimal_factors:
            self._decimal_factors[index] = DecimalLU(self._chains[index], self._gamma)
        return self._decimal_factors[index]
