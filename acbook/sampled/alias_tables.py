"""Walker's alias tables, which map one draw to an outcome of the model in constant time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from acbook.models import MDP
from acbook.models.validation import Array
from acbook.sampled.rng import DRAW_RANGE, Batch

Integers = NDArray[np.int64]


class AliasTables(NamedTuple):
    """A model as flat NumPy arrays, or as what ``convert_arrays`` made of them.

    Row ``s * A + a`` is a transition distribution, and row ``S * A`` the initial-state distribution.
    """

    #: The first slot of each row, and last the number of slots.
    row_starts: Batch
    #: Three cells a slot: a threshold, the state for a draw below it, and the state for any other.
    cells: Batch
    #: The reward of each row, or ``None`` if it depends on the outcome.
    row_rewards: Batch | None
    #: The reward of each cell, where ``row_rewards`` is ``None``.
    cell_rewards: Batch | None
    #: 1 for a terminal state and 0 for any other, or ``None`` if no state is terminal.
    is_terminal: Batch | None

    def convert_arrays(self, convert: Callable[[str, Batch], Batch]) -> AliasTables:
        """Replace each array by ``convert(field_name, array)``, such as its copy on a GPU."""
        return AliasTables(*(x if x is None else convert(name, x) for name, x in self._asdict().items()))

    def sample_cell(self, row: Batch, draw: Batch) -> Batch:
        first_slot = self.row_starts[row]
        scaled = draw * (self.row_starts[row + 1] - first_slot)
        cell = 3 * (first_slot + (scaled >> 32))
        return cell + 1 + ((scaled & (DRAW_RANGE - 1)) >= self.cells[cell])

    def sample_state(self, row: Batch, draw: Batch) -> Batch:
        return self.cells[self.sample_cell(row, draw)]

    def sample_outcome(self, row: Batch, draw: Batch) -> tuple[Batch, Batch]:
        """Return the next state and the reward."""
        cell = self.sample_cell(row, draw)
        rewards, index = (self.cell_rewards, cell) if self.row_rewards is None else (self.row_rewards, row)
        assert rewards is not None
        return self.cells[cell], rewards[index]

    def find_uniform_range(self, row: int) -> tuple[int, int] | None:
        """Return the first state and the number of states, if ``row`` is uniform on consecutive states."""
        begin, end = self.row_starts[row : row + 2]
        states = self.cells.reshape(-1, 3)[begin:end, 1:]
        is_uniform = (states == states[0, 0] + np.arange(len(states))[:, None]).all()
        return (int(states[0, 0]), len(states)) if is_uniform else None


def compute_aliases(probabilities: Array, row_starts: Integers) -> tuple[Integers, Integers]:
    """Return ``thresholds`` and ``aliases`` for all rows ``probabilities[row_starts[i]:row_starts[i + 1]]``.

    Slot k yields entry k with probability ``thresholds[k] / DRAW_RANGE``, and otherwise entry ``aliases[k]``.
    """
    counts, starts = np.diff(row_starts), row_starts[:-1]
    mass = np.rint(probabilities * np.repeat(counts, counts) * DRAW_RANGE).astype(np.int64)
    # The largest entry of a row absorbs the rounding error of the row's sum.
    maxima = np.flatnonzero(mass == np.repeat(np.maximum.reduceat(mass, starts), counts))
    mass[maxima[np.searchsorted(maxima, starts)]] += counts * DRAW_RANGE - np.add.reduceat(mass, starts)

    # The cumulative deficit and the cumulative surplus are equal at the end of each row. An underfull slot
    # takes its deficit from the overfull slot whose surplus interval contains the start of that deficit. An
    # overfull slot that thereby gives more than its surplus takes the excess from the next overfull slot.
    underfull, overfull = np.flatnonzero(mass < DRAW_RANGE), np.flatnonzero(mass > DRAW_RANGE)
    deficit = np.concatenate([[0], np.cumsum(DRAW_RANGE - mass[underfull])])
    surplus = np.cumsum(mass[overfull] - DRAW_RANGE)
    aliases = np.arange(len(mass))
    aliases[underfull] = overfull[np.searchsorted(surplus, deficit[:-1], side="right")]
    excess = deficit[np.searchsorted(deficit, surplus)] - surplus
    mass[overfull] = DRAW_RANGE - excess
    aliases[overfull[excess > 0]] = np.roll(overfull, -1)[excess > 0]
    return np.minimum(mass, DRAW_RANGE - 1), aliases


_CACHED_TABLES: WeakKeyDictionary[MDP, AliasTables] = WeakKeyDictionary()


def get_alias_tables(mdp: MDP, state_distribution: Array | None = None) -> AliasTables:
    """Return the model's tables, which must not be modified. ``state_distribution`` is row ``S * A + 1``."""
    if state_distribution is not None:
        return _build_alias_tables(mdp, [mdp.start, state_distribution])
    if mdp not in _CACHED_TABLES:
        _CACHED_TABLES[mdp] = _build_alias_tables(mdp, [mdp.start])
    return _CACHED_TABLES[mdp]


def _build_alias_tables(mdp: MDP, state_distributions: list[Array]) -> AliasTables:
    outcomes, extra_rows = mdp.outcomes, sparse.csr_array(np.array(state_distributions))
    counts = np.diff(outcomes.first)
    # A pair with no outcome gets a self-loop, so that even a diverged run has a next state.
    empty_rows = np.flatnonzero(counts == 0)
    insertions = outcomes.first[empty_rows]
    row_starts = np.cumsum(np.concatenate([[0], np.maximum(counts, 1), np.diff(extra_rows.indptr)]))
    states = np.append(np.insert(outcomes.next, insertions, empty_rows // mdp.n_actions), extra_rows.indices)
    probabilities = np.append(np.insert(outcomes.probability, insertions, 1), extra_rows.data)
    thresholds, aliases = compute_aliases(probabilities, row_starts)
    cells = np.stack([thresholds, states, states[aliases]], axis=1).astype(np.uint32).ravel()
    is_terminal = mdp.is_terminal.astype(np.uint32) if mdp.is_terminal.any() else None

    row_rewards = np.zeros(len(counts))
    row_rewards[counts > 0] = outcomes.reward[outcomes.first[:-1][counts > 0]]
    if np.array_equal(np.repeat(row_rewards, counts), outcomes.reward):
        return AliasTables(row_starts.astype(np.uint32), cells, row_rewards, None, is_terminal)
    rewards = np.append(np.insert(outcomes.reward, insertions, 0), np.zeros(extra_rows.nnz))
    cell_rewards = np.stack([rewards, rewards, rewards[aliases]], axis=1).ravel()
    return AliasTables(row_starts.astype(np.uint32), cells, None, cell_rewards, is_terminal)
