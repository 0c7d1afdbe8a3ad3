"""Read a model from rows of (state, action, next state, probability, reward[, terminated])."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from acbook.models.loaders import cells
from acbook.models.loaders.columns import Column, read_columns
from acbook.models.outcomes import OutcomeList
from acbook.models.validation import Array, Indices, Mask, require_memory, to_terminal_mask

type LabelIndex = dict[Hashable, int]


class _Table:
    """The non-empty rows of a table, which keep their original indices for error messages."""

    def __init__(self, columns: list[Column]) -> None:
        is_filled = np.ones(len(columns[0]), dtype=bool)
        state_is_empty = cells.map_distinct_cells(cells.is_empty, columns[0])
        if any(state_is_empty.values()):
            for index in compress(range(len(is_filled)), map(state_is_empty.get, columns[0])):
                is_filled[index] = not all(cells.is_empty(column[index]) for column in columns)
            columns = [list(compress(column, is_filled)) for column in columns]
        self.columns, self._row_indices = columns, np.flatnonzero(is_filled)

    def describe_row(self, index: int) -> str:
        return f"Row {self._row_indices[index]}, {tuple(column[index] for column in self.columns)!r:.200},"

    def raise_on_invalid_row(self, invalid: Mask, fault: str) -> None:
        if invalid.any():
            raise ValueError(f"{self.describe_row(int(invalid.argmax()))} {fault}.")

    def parse_numbers(self) -> tuple[Array, Array]:
        """The probabilities and the rewards."""
        has_comma = cells.detect_decimal_comma(self.columns[3] + self.columns[4])
        probability, reward = (cells.parse_numbers(column, has_comma) for column in self.columns[3:5])
        mark = "a decimal comma, as other rows do," if has_comma else "a decimal point,"
        fault = f"is not a number. Write it with {mark} and with no unit or thousands separator"
        self.raise_on_invalid_row(np.isnan(probability), f"has a probability that {fault}")
        self.raise_on_invalid_row(np.isnan(reward) & (probability != 0), f"has a reward that {fault}")
        self.raise_on_invalid_row(probability < 0, "has a negative probability")
        return probability, reward

    def parse_terminated(self) -> Mask:
        if len(self.columns) == 5:
            return np.zeros(len(self._row_indices), dtype=bool)
        flags = list(map(cells.map_distinct_cells(cells.parse_flag, self.columns[5]).get, self.columns[5]))
        is_invalid = np.array([flag is None for flag in flags])
        self.raise_on_invalid_row(is_invalid, "has a terminated flag that is not true/false, yes/no or 1/0")
        return np.array(flags)


def read_transitions(rows: object, options: dict[str, Any]) -> tuple[OutcomeList, dict[str, Any]]:
    """The outcomes, and the constructor's ``options`` with labels replaced by indices."""
    options = {key: list(value) if isinstance(value, Iterator) else value for key, value in options.items()}
    table = _Table(read_columns(rows))
    (probability, reward), terminated = table.parse_numbers(), table.parse_terminated()
    state_cells, action_cells, next_state_cells = table.columns[:3]
    states, codes = _encode_labels("state", state_cells + next_state_cells, options.get("state_names"))
    actions, action = _encode_labels("action", action_cells, options.get("action_names"))
    (state, next_state), S, A = np.split(codes, 2), len(states), len(actions)
    table.raise_on_invalid_row(
        (state < 0) | (action < 0) | ((next_state < 0) & ~terminated),
        "lacks a state, an action or a next state. Only a row flagged as terminated needs no next state. "
        "If the file has a label such as None or NA, pass keep_default_na=False to read_csv",
    )
    require_memory(f"A model of {S:,} states and {A:,} distinct actions", 50 * S * A)

    lookup = _StateLookup(states)
    terminal = lookup.read_terminal(options.get("terminal"))
    has_no_rows = np.bincount(state, minlength=S) == 0
    enters_unlisted_state = ~terminated & (probability != 0) & (has_no_rows & ~terminal)[next_state]
    label = list(states)[next_state[enters_unlisted_state.argmax()]]
    table.raise_on_invalid_row(
        enters_unlisted_state,
        f"leads to state {label!r}, which has no rows of its own. If the episode ends there, pass "
        f"terminal=[{label!r}]; if not, check its spelling",
    )
    terminal |= has_no_rows
    needs_end_state = terminated & ((next_state < 0) | ~terminal[next_state])
    end_appended = bool(needs_end_state.any())
    next_state = np.where(needs_end_state, S, next_state)
    outcomes = OutcomeList((S + end_appended, A), state * A + action, next_state, probability, reward)
    return outcomes, options | {
        "start": lookup.read_start(options.get("start")),
        "terminal": terminal,
        "state_names": list(states) if options.get("state_names") is None else options["state_names"],
        "action_names": list(actions) if options.get("action_names") is None else options["action_names"],
        "end_appended": end_appended,
    }


def _encode_labels(kind: str, column: Column, names: Iterable[object] | None) -> tuple[LabelIndex, Indices]:
    """The index of each distinct label, and the index of each cell's label, which is -1 for an empty cell."""
    label_of = cells.map_distinct_cells(cells.parse_label, column)
    found = [label for label in dict.fromkeys(label_of.values()) if label is not None]
    values = {label: value for label in found if (value := cells.get_numeric_value(label)) is not None}
    labels = sorted(values, key=values.__getitem__) + [label for label in found if label not in values]
    listed = [] if names is None else list(map(cells.parse_label, names))
    if set(labels) <= set(listed) and len(set(listed)) == len(listed):
        labels = listed
    elif names is not None and len(values) < len(labels):
        raise ValueError(f"{kind}_names must list each {kind} of the rows once: {labels!r:.200}.")
    elif not all(type(label) is int for label in labels):
        _require_unambiguous_labels(kind, labels)
    index_of = {label: index for index, label in enumerate(labels)}
    code_of = {cell: index_of.get(label, -1) for cell, label in label_of.items()}
    return index_of, np.fromiter(map(code_of.__getitem__, column), np.int64, len(column))


def _require_unambiguous_labels(kind: str, labels: Sequence[Hashable]) -> None:
    first_with_key: dict[Hashable, Hashable] = {}
    for label in labels:
        if (first := first_with_key.setdefault(cells.normalise_label(label), label)) is not label:
            raise ValueError(
                f"The {kind} labels {first!r} and {label!r} are ambiguous. If they are one {kind}, spell "
                f"them alike; if they are two, list every {kind} in {kind}_names."
            )


class _StateLookup:
    """Finds states by label. A number or a tuple also matches its own text, as (0, 0) matches "(0, 0)"."""

    def __init__(self, states: LabelIndex) -> None:
        self._states = states

    @cached_property
    def _index_by_key(self) -> dict[Hashable, int]:
        keys = list(map(cells.normalise_label, self._states))
        counts = Counter(keys)
        return {key: index for index, key in enumerate(keys) if counts[key] == 1}

    def _find_index(self, label: object) -> int | None:
        index = self._states.get(cells.parse_label(label))
        if index is None and not isinstance(label, str):
            return self._index_by_key.get(cells.normalise_label(label))
        return index

    def _require_index(self, name: str, label: object) -> int:
        if (index := self._find_index(label)) is None:
            raise ValueError(
                f"{name} names {label!r}, which is not among the states {list(self._states)!r:.200}."
            )
        return index

    def _is_one_label(self, value: object) -> bool:
        if type(value) is tuple:
            return self._find_index(value) is not None
        return isinstance(value, str) or not np.iterable(value)

    def read_terminal(self, terminal: Any) -> Mask:
        """The mask of the states that ``terminal`` gives by label, or as booleans."""
        listed = [] if terminal is None else [terminal] if self._is_one_label(terminal) else list(terminal)
        if not all(isinstance(entry, bool | np.bool_) for entry in listed):
            listed = [self._require_index("terminal", label) for label in listed]
        return to_terminal_mask(listed, len(self._states))

    def read_start(self, start: Any) -> object:
        """A distribution over state indices, if ``start`` is one label or maps labels to probabilities."""
        if start is not None and self._is_one_label(start):
            start = {start: 1}
        if not hasattr(start, "items"):
            return start
        distribution = np.zeros(len(self._states))
        for label, probability in start.items():
            distribution[self._require_index("start", label)] = probability
        return distribution
