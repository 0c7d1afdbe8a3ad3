"""TD errors that keep their significant digits however large the values are."""

import numpy as np

from acbook._numerics.extended_precision import to_floats, use_precision
from acbook._numerics.least_squares import EPS
from acbook.models.validation import Array, require_memory
from acbook.theory.structure import MethodStructure, TransitionTable


def compute_bootstrap_terms(
    structure: MethodStructure, transitions: TransitionTable, v: np.ndarray, gain: Array | float
) -> Array:
    """``delta - R`` for each transition. It is formed from ``v(s') - v(s)``, to avoid cancellation."""
    if v.dtype == object:  # decimals from a solver, which already hold the arrival values
        with use_precision(20):
            difference = to_floats(v[..., transitions.next] - v[..., transitions.state])
    else:
        difference = structure.compute_arrival_values(v)[..., transitions.next] - v[..., transitions.state]
    gamma = structure.gamma
    return gamma * difference - ((1 - gamma) * to_floats(v) + gain)[..., transitions.state]


class TDErrors:
    """The TD errors of a value function and its corrections, which are stored separately.

    One float cannot hold both a large value and the small differences that make up a TD error.
    """

    #: ``E[delta | s, a]``, ``E[|delta| | s, a]``, and an estimate of the first one's rounding error.
    mean: Array
    size: Array
    rounding: Array

    def __init__(self, structure: MethodStructure, v: np.ndarray, gain: Array | float) -> None:
        self._structure, self._terms = structure, list[tuple[np.ndarray, Array | float]]()
        #: The TD error of each of ``structure.transitions``.
        self.delta = structure.transitions.reward
        self.add_correction(v, gain)

    def add_correction(self, v: np.ndarray, gain: Array | float) -> None:
        structure, transitions = self._structure, self._structure.transitions
        require_memory("The TD errors of this batch", 32 * v.size / v.shape[-1] * len(transitions.next))
        self._terms.append((v, gain))
        self.delta = self.delta + compute_bootstrap_terms(structure, transitions, v, gain)
        self.mean = structure.average_over_outcomes(self.delta)
        self.size = structure.average_over_outcomes(abs(self.delta))

    def set_rounding(self, value_error: Array) -> None:
        """Set ``rounding``, given that the values have errors of up to ``value_error[..., S]``."""
        structure = self._structure
        propagated = value_error[..., None] + structure.gamma * structure.compute_next_values(value_error)
        self.rounding = propagated + EPS * (abs(structure.rewards) + self.size)

    @property
    def values(self) -> Array:
        return np.sum([to_floats(v) for v, _ in self._terms], axis=0)

    def evaluate_on(self, transitions: TransitionTable) -> Array:
        """The TD errors of other transitions."""
        terms = (compute_bootstrap_terms(self._structure, transitions, *term) for term in self._terms)
        return sum(terms, transitions.reward)
