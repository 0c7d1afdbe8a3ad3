"""Parse the cells of a table of transitions. A cell is a Python value, or text as a spreadsheet saves it."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from fractions import Fraction
from numbers import Real

import numpy as np

from acbook.models.validation import Array

_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
_INTEGER = re.compile(r"(0|-?[1-9]\d*)(\.0+)?")
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)\.\d+")
_NUMERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?\s*%?")
_THOUSANDS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def is_empty(cell: object) -> bool:
    """Whether the cell is blank text, ``None`` or a missing value. The text "None" or "NA" is not."""
    return not cell.strip() if isinstance(cell, str) else str(cell) in ("nan", "None", "<NA>")


def map_distinct_cells[T](function: Callable[[object], T], cells: Sequence[object]) -> dict[object, T]:
    """``function`` of each distinct cell, in order of appearance."""
    try:
        distinct = dict.fromkeys(cells)
    except TypeError:
        raise TypeError("Each label must be a number, a string or a tuple, not a list or an array.") from None
    return {cell: function(cell) for cell in distinct}


def parse_label(cell: object) -> Hashable | None:
    """A state's or an action's label, or ``None`` for an empty cell.

    Text is a number only if that loses nothing but a trailing ".0", so "1.10" and "007" remain text.
    """
    if isinstance(cell, str):
        text = unicodedata.normalize("NFC", str(cell).strip())
        if match := _INTEGER.fullmatch(text):
            return int(match[1])
        return float(text) if _DECIMAL.fullmatch(text) and repr(float(text)) == text else text or None
    if isinstance(cell, Real) and not isinstance(cell, bool) and float(cell).is_integer():
        return int(cell)  # type: ignore[call-overload]
    return None if is_empty(cell) else cell


def get_numeric_value(label: object) -> float | None:
    """The number by which a label is sorted, or ``None`` if it is not a number."""
    if isinstance(label, str):
        return float(label) if _DECIMAL.fullmatch(label) else None
    return label if isinstance(label, Real) else None  # type: ignore[return-value]


def normalise_label(label: object) -> Hashable:
    """A key that is equal for labels that differ only in case, spacing, Unicode form or number format."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split()).replace(", ", ",")
    return Decimal(text) if _NUMERAL.fullmatch(text) else text


def parse_flag(cell: object) -> bool | None:
    """The truth value of a cell, or ``None`` if it has none."""
    return _FLAGS.get(str(parse_label(cell)).lower())


def detect_decimal_comma(cells: Sequence[object]) -> bool:
    """Whether some cell has a comma that can only be a decimal mark, as "0,5" has and "1,250" has not."""
    texts = (cell.strip().replace("−", "-") for cell in cells if isinstance(cell, str) and "," in cell)
    return any(_DECIMAL_COMMA.fullmatch(text) and not _THOUSANDS_COMMA.fullmatch(text) for text in texts)


def parse_numbers(cells: Sequence[object], has_decimal_comma: bool) -> Array:
    """The cells as numbers, with NaN for any that is not one. Text may be "0.6", "60%" or "3/5"."""

    def parse_number(cell: object) -> float:
        try:
            if not isinstance(cell, str):
                return float(cell)  # type: ignore[arg-type]
            if has_decimal_comma and "." in cell:  # it may separate thousands
                return np.nan
            text = cell.strip().replace("−", "-")
            text = text.replace(",", ".") if has_decimal_comma else text
            if text.endswith("%"):
                return float(text[:-1]) / 100
            return float(Fraction(text) if "/" in text else text)
        except (TypeError, ValueError, ZeroDivisionError):
            return np.nan

    return np.fromiter(map(parse_number, cells), np.float64, len(cells))
