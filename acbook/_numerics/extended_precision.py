"""Subtraction-free Gaussian elimination in decimal arithmetic, for chains too ill-conditioned for float64.

The pivot ``1 - P[s, s]`` is computed as the sum of the probabilities of leaving s (Grassmann, Taksar and
Heyman), so there is no cancellation at any horizon. Decimals do not underflow, and their precision is
raised until differences between entries of a solution are accurate too.
"""

import decimal
import heapq
from contextlib import AbstractContextManager
from decimal import Decimal

import numpy as np
from scipy import sparse

from acbook import limits
from acbook.models.validation import Array, NoAnswer

MAX_MAGNITUDE = 1e300
INITIAL_DIGITS = 57  # three machine words
ROW_SUM_TOLERANCE = 1e-13  # a row whose sum is this close to 1 is treated as stochastic

type SparseRow = dict[int, Decimal]


def use_precision(digits: int) -> AbstractContextManager[decimal.Context]:
    """A decimal context with ``digits`` significant digits and the widest exponent range."""
    context = decimal.Context(digits, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])
    return decimal.localcontext(context)


def to_decimals(vector: np.ndarray) -> np.ndarray:
    """Convert ``vector`` exactly to an object array of decimals."""
    return np.array([Decimal(x) for x in vector.tolist()], dtype=object)


def to_floats(x: np.ndarray) -> Array:
    """Convert ``x`` to float64, and raise ``NoAnswer`` if a decimal entry exceeds ``MAX_MAGNITUDE``."""
    floats = x.astype(np.float64, copy=False)
    if x.dtype == object and not (abs(floats) < MAX_MAGNITUDE).all():
        raise NoAnswer(
            "The result exceeds 1e300, too large for float64: the rewards, the episode length or the mixing "
            "time are extreme. Rescale the rewards, or use a lower gamma or a less deterministic policy."
        )
    return floats


class DecimalLU:
    """The LU factors of ``I - gamma P`` for one chain, with ``digits`` significant digits."""

    def __init__(self, P: Array | sparse.csr_array, gamma: float) -> None:
        P = sparse.coo_array(P)
        _check_operation_count(10 * P.shape[0] + P.nnz**2 / P.shape[0] / 3)
        entries = zip(P.row.tolist(), P.col.tolist(), P.data.tolist(), strict=True)
        self._edges = [(i, j, probability) for i, j, probability in entries if i != j and probability]
        deficit = 1 - P.sum(axis=1)
        self._termination = to_decimals(deficit * (abs(deficit) > ROW_SUM_TOLERANCE))
        operation_count = self._compute_ordering(len(deficit))
        self._compute_factors(Decimal(gamma), INITIAL_DIGITS)
        required_digits = self.solve(np.ones(len(deficit))).max().adjusted() + 40
        if required_digits > self.digits:
            _check_operation_count((operation_count + 10 * len(deficit)) * (required_digits / 200) ** 2)
            self._compute_factors(Decimal(gamma), required_digits)

    def _compute_ordering(self, state_count: int) -> int:
        """Symbolic factorisation in Markowitz order, which limits fill-in. Return the operation count."""
        predecessors: list[set[int]] = [set() for _ in range(state_count)]
        successors: list[set[int]] = [set() for _ in range(state_count)]
        for i, j, _ in self._edges:
            successors[i].add(j)
            predecessors[j].add(i)
        heap = sorted((len(predecessors[k]) * len(successors[k]), k) for k in range(state_count))
        self._ordering: dict[int, set[int]] = {}  # each pivot, with the rows that it updates
        operation_count = 0
        while len(self._ordering) < state_count:
            cost, k = heapq.heappop(heap)
            if k in self._ordering or cost != len(predecessors[k]) * len(successors[k]):
                continue
            self._ordering[k] = predecessors[k]
            operation_count += cost
            # Later pivots seldom cost less than a quarter of this one.
            _check_operation_count(operation_count + cost * (state_count - len(self._ordering)) / 4)
            for neighbours, adjacency in ((predecessors, successors), (successors, predecessors)):
                for state in neighbours[k]:
                    adjacency[state] |= adjacency[k]
                    adjacency[state] -= {state, k}
            for state in predecessors[k] | successors[k]:
                heapq.heappush(heap, (len(predecessors[state]) * len(successors[state]), state))
        return operation_count

    def _compute_factors(self, gamma: Decimal, digits: int) -> None:
        self.digits = digits
        self._factors: list[tuple[int, Decimal, SparseRow, SparseRow]] = []
        rows: list[SparseRow] = [{} for _ in self._ordering]  # the off-diagonal entries of gamma P
        with use_precision(digits):
            termination = list(1 - gamma + gamma * self._termination)
            for i, j, probability in self._edges:
                rows[i][j] = gamma * Decimal(probability)
            for k, predecessors in self._ordering.items():
                pivot = sum(rows[k].values(), termination[k])
                if pivot <= 0:
                    raise NoAnswer(f"The sum over time is infinite: state {k} cannot reach termination.")
                multipliers = {i: rows[i].pop(k) / pivot for i in predecessors}
                for i, multiplier in multipliers.items():
                    termination[i] += multiplier * termination[k]
                    row = rows[i]
                    for j, entry in rows[k].items():
                        row[j] = multiplier * entry + row.get(j, 0)
                    row.pop(i, None)
                self._factors.append((k, pivot, multipliers, rows[k]))

    def solve(self, b: np.ndarray, transpose: bool = False) -> np.ndarray:
        """Solve ``x = b + gamma P x``, or ``x = b + gamma x P``, for one vector of floats or decimals."""
        x = list(to_decimals(b))
        with use_precision(self.digits):
            for k, pivot, lower, upper in self._factors:
                x[k] = x[k] / pivot if transpose else x[k]
                for i, weight in (upper if transpose else lower).items():
                    x[i] += weight * x[k]
            for k, pivot, lower, upper in reversed(self._factors):
                x[k] += sum(weight * x[j] for j, weight in (lower if transpose else upper).items())
                x[k] = x[k] if transpose else x[k] / pivot
        with use_precision(self.digits - 10):  # drop the guard digits, so that equal values compare equal
            return +np.array(x, dtype=object)


def _check_operation_count(operation_count: float) -> None:
    if operation_count > limits.MAX_ELIMINATION_OPERATIONS:
        raise NoAnswer(
            "The chain's horizon or mixing time is too long for six digits in float64, and the chain is too "
            "large to solve in higher precision (acbook.limits.MAX_ELIMINATION_OPERATIONS). Use a lower "
            "gamma, a less deterministic policy or fewer states. For gamma near 1, consider average reward."
        )
