"""Symbolic vectors: a formula for the entries, followed by updates of short segments.

A one-hot feature vector is one segment and so is a tabular score, so a tabular step touches no other entry.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import Node
from acbook._compiler.tracing.loops import MAX_UNROLLED_LENGTH, ArrayRef, EntryFunction, Index
from acbook._compiler.tracing.scalar import Scalar, apply_ufunc, get_zero, select, to_scalar


def _memoise_entries(compute_entry: EntryFunction) -> EntryFunction:
    """Without memoisation, a vector that each of n statements uses twice would be expanded 2 ** n times."""
    entries: dict[int | Node, Scalar] = {}

    def get_entry(index: Index) -> Scalar:
        key = index.node if isinstance(index, Scalar) else index
        if key not in entries:
            entries[key] = compute_entry(index)
        return entries[key]

    return get_entry


class SegmentUpdate:
    """Adds ``get_entry(b)`` to entry ``start + b`` for each ``b < width``, or ``overwrites`` that entry.

    ``start`` is a multiple of ``width``, and the updates of one vector have at most one width other than 1.
    So two segments are either disjoint or nested.
    """

    def __init__(
        self, start: Index, width: int, compute_entry: EntryFunction, overwrites: bool = False
    ) -> None:
        self.start, self.width, self.overwrites = start, width, overwrites
        self.get_entry = _memoise_entries(compute_entry)
        #: Equal for updates of one segment.
        self.segment_key = to_scalar(start).node, width
        for b in range(width if width <= MAX_UNROLLED_LENGTH else 0):  # before any write to what they read
            self.get_entry(b)

    @classmethod
    def from_entry(cls, index: Index, entry: Scalar, overwrites: bool = False) -> SegmentUpdate:
        return cls(index, 1, lambda _: entry, overwrites)

    def map_entries(self, function: Callable[[Index, Scalar], Scalar]) -> SegmentUpdate:
        """Replace each entry by ``function(index, entry)``, where ``index`` counts in the whole vector."""
        return SegmentUpdate(
            self.start, self.width, lambda b: function(self.start + b, self.get_entry(b)), self.overwrites
        )

    def apply_to_entry(self, index: Index, previous: Scalar) -> Scalar:
        """Return entry ``index`` after this update, given its ``previous`` value."""
        value = previous if self.overwrites else get_zero()
        if (offset := self._find_static_offset(index)) is not None:
            value = self.get_entry(offset)
        elif self.width <= MAX_UNROLLED_LENGTH:
            for b in range(self.width):
                value = select(index == self.start + b, self.get_entry(b), value)
        else:
            offset = to_scalar(index - self.start)
            clamped = apply_ufunc(np.minimum, apply_ufunc(np.maximum, offset, 0), self.width - 1)
            value = select(clamped == offset, self.get_entry(clamped), value)
        return value if self.overwrites else previous + value

    def _find_static_offset(self, index: Index) -> Index | None:
        """Return ``b`` if ``index`` was emitted as ``start + b`` with ``0 <= b < width``."""
        start, node = self.segment_key[0], to_scalar(index).node
        if node is start:
            return 0
        if node.op is not Op.ADD or node.args[0] is not start:
            return None
        offset = node.args[1]
        if not offset.bounds or offset.bounds[0] < 0 or offset.bounds[1] >= self.width:
            return None
        if offset.op is Op.CONSTANT:
            return offset.literal
        return Scalar(offset) if self.width > MAX_UNROLLED_LENGTH else None


class Vector:
    """An immutable vector: the entries ``base(k)``, or structural zeros, with ``updates`` applied in order.

    :param source: the array that ``base`` reads, if it does nothing else.
    :param formula: a direct formula for every entry, updated or not.
    """

    def __init__(
        self,
        length: int,
        base: EntryFunction | None,
        *updates: SegmentUpdate,
        source: ArrayRef | None = None,
        formula: EntryFunction | None = None,
    ) -> None:
        self.length, self.shape, self.updates, self.source = length, (length,), updates, source
        self._base, self._formula = base and _memoise_entries(base), formula and _memoise_entries(formula)

    @classmethod
    def from_array(cls, array: ArrayRef, length: int) -> Vector:
        return cls(length, array.__getitem__, source=array)

    @property
    def dtype(self) -> str:
        return "float64" if self.updates or self.source else self.get_entry(0).dtype

    @property
    def is_additive(self) -> bool:
        return not any(update.overwrites for update in self.updates)

    @property
    def is_sparse(self) -> bool:
        """Whether it consists of additive updates alone. At most one of them is then non-zero at an index."""
        return self._base is None and self.is_additive

    @property
    def is_structural_zero(self) -> bool:
        return self._base is None and not self.updates

    def get_base_entry(self, index: Index) -> Scalar:
        return self._base(index) if self._base else get_zero()

    def get_entry(self, index: Index) -> Scalar:
        if self._formula:
            return self._formula(index)
        value = self.get_base_entry(index)
        for update in self.updates:
            value = update.apply_to_entry(index, value)
        return value

    def append_updates(self, *updates: SegmentUpdate) -> Vector:
        """Return a copy with further updates."""
        result = Vector(self.length, None, *self.updates, *updates, source=self.source)
        result._base, result._formula = self._base, None if updates else self._formula
        return result

    def map_parts(self, function: Callable[[Index, Scalar], Scalar]) -> Vector:
        """Apply ``function(index, entry)`` to the base and to each update separately."""
        base = self._base and (lambda k: function(k, self.get_base_entry(k)))
        return Vector(self.length, base, *(update.map_entries(function) for update in self.updates))

    def astype(self, dtype: type | str) -> Vector:
        if np.dtype(dtype) == self.dtype:
            return self
        return Vector(self.length, lambda k: self.get_entry(k).astype(dtype))


Value = Scalar | Vector
