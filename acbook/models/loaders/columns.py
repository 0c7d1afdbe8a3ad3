"""Split a table of transitions into its columns, and identify each column by its heading."""

import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from acbook.models.loaders.cells import is_empty

type Column = list[object]

ROW_FORMAT = "(state, action, next_state, probability, reward[, terminated])"
#: The accepted headings of each column, in lower case and without punctuation.
_HEADINGS = {
    "state": "state s from fromstate source currentstate idstatefrom",
    "action": "action a idaction",
    "next_state": "nextstate next snext nexts sprime s' to tostate target newstate idstateto",
    "probability": "probability prob p transitionprobability",
    "reward": "reward r",
    "terminated": "terminated terminal done isterminated isterminal isdone",
}
_COLUMN_NAMES = {heading: name for name, headings in _HEADINGS.items() for heading in headings.split()}


def read_columns(rows: object) -> list[Column]:
    """The five or six columns of ``ROW_FORMAT``, in that order."""
    headings, columns = _split_table(rows)
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"The columns must have equal lengths; got {list(map(len, columns))}.")
    if all(is_empty(cell) for column in columns for cell in column):
        raise ValueError(f"rows must be one or more rows of {ROW_FORMAT}; got none.")
    if headings is not None and not _are_default_headings(headings):
        return _select_by_heading(headings, columns)
    while len(columns) > 5 and all(map(is_empty, columns[-1])):
        columns.pop()
    if len(columns) not in (5, 6):
        raise ValueError(f"Each row must be {ROW_FORMAT}; got {len(columns)} columns.")
    return columns


def _split_table(rows: Any) -> tuple[list[object] | None, list[Column]]:
    """The headings, if any, and columns of a data frame, a dict of columns, an array or a list of rows."""
    if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
        raise TypeError(
            f"rows must be rows of {ROW_FORMAT}; got {rows!r:.80}. For a file, see pandas.read_csv."
        )
    names = getattr(rows, "columns", getattr(getattr(rows, "dtype", None), "names", None))
    if names is not None or isinstance(rows, Mapping):
        headings = list(rows if names is None else names)
        if len(set(headings)) < len(headings):
            raise ValueError(f"The headings must be distinct; got {headings!r:.200}.")
        return headings, [_to_list(rows[heading]) for heading in headings]
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        return None, rows.T.tolist()
    rows = list(rows)
    if rows and isinstance(rows[0], Mapping):
        headings = list(dict.fromkeys(heading for row in rows for heading in row))
        return headings, [[row.get(heading) for row in rows] for heading in headings]
    widths = [len(row) if isinstance(row, Sized) and not isinstance(row, str) else 1 for row in rows]
    width = next(filter(None, widths), 0)
    for index, row_width in enumerate(widths):
        if row_width == width >= 5:
            continue
        if row_width == 1 or not all(map(is_empty, rows[index])):
            raise ValueError(
                f"All rows must be {ROW_FORMAT}, of one length; row {index} is {rows[index]!r:.80}."
            )
        rows[index] = [None] * width
    fields = getattr(rows[0], "_fields", None) if rows else None
    return fields and list(fields), [[row[index] for row in rows] for index in range(width)]


def _to_list(column: Iterable[object]) -> Column:
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _are_default_headings(headings: Sequence[object]) -> bool:
    """Whether the headings only number the columns, as pandas, Polars and NumPy do when there are none."""
    numbers = [re.sub(r"^(f|_|column_)", "", str(heading)) for heading in headings]
    is_sequence = any(numbers == [str(first + k) for k in range(len(numbers))] for first in (0, 1))
    return is_sequence or all(isinstance(heading, int | np.integer) for heading in headings)


def _select_by_heading(headings: list[object], columns: list[Column]) -> list[Column]:
    """Order the columns by their headings. An empty column with an unknown heading is dropped."""
    by_name, unknown = dict[str, Column](), []
    for heading, column in zip(headings, columns, strict=True):
        # A bracketed unit with no letters in it, as in "Reward ($)", cannot change the meaning.
        key = re.sub(r"[(\[][\W\d]*[)\]]|[\s_.\ufeff]|\b-\b", "", str(heading).lower()).replace("’", "'")
        if (name := _COLUMN_NAMES.get(key)) is None:
            unknown += [] if all(map(is_empty, column)) else [heading]
        elif by_name.setdefault(name, column) is not column:
            raise ValueError(f"Two of the headings {headings!r:.200} name the column {name}.")
    missing = [name for name in _HEADINGS if name not in by_name and name != "terminated"]
    if unknown or missing:
        faults = [f"unknown headings {unknown!r:.200}"] * bool(unknown)
        faults += [f"no column for {', '.join(missing)}"] * bool(missing)
        raise ValueError(f"The table has {' and '.join(faults)}. {_suggest_fix(headings, by_name)}")
    if all(map(is_empty, columns[-1])) and columns[-1] in by_name.values():
        raise ValueError(
            f"The column {headings[-1]!r} is empty. If each data row of the file ends in a separator, pandas "
            "has shifted the columns: pass index_col=False to read_csv."
        )
    return [by_name[name] for name in _HEADINGS if name in by_name]


def _suggest_fix(headings: list[object], by_name: dict[str, Column]) -> str:
    if len(headings) == 1 and re.search(r"[;\t|]", str(headings[0])):
        return "If the file has another separator, pass it to read_csv as sep."
    if not by_name:
        return f"The first row must be the headings {ROW_FORMAT}: pass skiprows or header=None to read_csv."
    return f"Rename the columns to {ROW_FORMAT} and drop any others. Rewards are maximised, so negate a cost."
