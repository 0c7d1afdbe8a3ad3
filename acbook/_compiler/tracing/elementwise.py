"""Elementwise functions of symbolic vectors. They preserve sparsity, and never reassociate an expression."""

from collections.abc import Callable
from functools import partial
from typing import TypeGuard

import numpy as np

from acbook._compiler.errors import raise_rule_error
from acbook._compiler.tracing.loops import MAX_UNROLLED_LENGTH, Index
from acbook._compiler.tracing.scalar import Scalar, ScalarLike, apply_ufunc, get_zero, select, to_scalar
from acbook._compiler.tracing.vector import SegmentUpdate, Value, Vector

#: Segments are recomputed separately if the vector is more than this many times as long as they are.
MIN_LENGTH_RATIO = 4

Operand = ScalarLike | Vector
Function = Callable[..., object]


def _apply_to_scalars(function: Function, *operands: ScalarLike) -> Scalar:
    if isinstance(function, np.ufunc):
        return apply_ufunc(function, *operands)
    if function is np.where:
        return select(*operands)
    x, low, high = operands
    return apply_ufunc(np.minimum, apply_ufunc(np.maximum, to_scalar(x), low), high)


def _get_entry(x: Operand, index: Index) -> ScalarLike:
    return x.get_entry(index) if isinstance(x, Vector) else x


def _get_base_entry(x: Operand, index: Index) -> ScalarLike:
    """Other functions than those of ``_apply_to_parts`` see an ordinary 0 in place of a structural zero."""
    entry = x.get_base_entry(index) if isinstance(x, Vector) else x
    return to_scalar(0.0) if isinstance(x, Vector) and _is_structural_zero(entry) else entry


def apply_elementwise(function: Function, *operands: Operand) -> Value:
    """Apply a ufunc, ``np.where`` or ``np.clip``, with broadcasting."""
    apply = partial(_apply_to_scalars, function)
    lengths = {x.length for x in operands if isinstance(x, Vector)}
    if not lengths:
        return apply(*(_get_entry(x, 0) for x in operands))
    length = max(lengths)
    if lengths - {1, length}:
        raise_rule_error(f"Vectors of lengths {' and '.join(map(str, sorted(lengths)))} do not broadcast.")
    operands = tuple(x.get_entry(0) if isinstance(x, Vector) and x.length < length else x for x in operands)

    def compute_entry(index: Index) -> Scalar:
        return apply(*(_get_entry(x, index) for x in operands))

    def compute_base_entry(index: Index) -> Scalar:
        return apply(*(_get_base_entry(x, index) for x in operands))

    def recompute_segment(update: SegmentUpdate) -> SegmentUpdate:
        return SegmentUpdate(update.start, update.width, lambda b: compute_entry(update.start + b), True)

    dtype = compute_base_entry(0).dtype  # entries are lazy, but an error must name the current line
    if (result := _apply_to_parts(function, length, *operands)) is not None:
        return result
    segments = _list_segments(*operands)
    if dtype != "float64" or not _is_recomputation_cheaper(length, segments):
        return Vector(length, compute_entry)
    return Vector(length, compute_base_entry, *map(recompute_segment, segments), formula=compute_entry)


def _list_segments(*operands: Operand) -> list[SegmentUpdate]:
    """Return one update for each distinct segment."""
    return list({u.segment_key: u for x in operands if isinstance(x, Vector) for u in x.updates}.values())


def _is_recomputation_cheaper(length: int, segments: list[SegmentUpdate]) -> bool:
    """Compare recomputing the segments with testing at every index whether it lies in one."""
    widths = [segment.width for segment in segments]
    # Each of two long segments would index the other at a new offset, which defeats memoisation.
    max_count = 2 if max(widths, default=0) <= MAX_UNROLLED_LENGTH else 1
    return 0 < len(widths) <= max_count and length > max(MAX_UNROLLED_LENGTH, MIN_LENGTH_RATIO * sum(widths))


def _apply_to_parts(function: Function, length: int, x: Operand, *others: Operand) -> Vector | None:
    """Apply ``function`` to bases and updates separately, if every entry is then rounded as in NumPy."""
    if function is np.negative and _is_float_vector(x):
        return _negate_vector(x)
    if function in (np.add, np.subtract):
        return _add_parts(x, others[0], function is np.subtract)
    if function is np.multiply and (_is_structural_zero(x) or _is_structural_zero(others[0])):
        return Vector(length, None)
    if function is np.multiply and (not isinstance(x, Vector) or _is_sparse(others[0])):
        return _scale_parts(np.multiply, others[0], x)
    if function is np.multiply or function is np.divide:
        return _scale_parts(function, x, others[0])
    if function is np.where:
        return None if isinstance(x, Vector) else _select_parts(length, x, *others)
    constants = [y for y in others if not isinstance(y, Value)]
    if _is_sparse(x) and len(x.updates) == 1 and len(constants) == len(others):
        with np.errstate(all="ignore"):
            at_zero = np.asarray(function(np.zeros(1), *constants))
        if at_zero.dtype == float and at_zero == 0:
            return x.map_parts(lambda _, entry: _apply_to_scalars(function, entry, *constants))
    return None


def _negate_vector(x: Vector) -> Vector:
    return x.map_parts(lambda _, entry: -entry)


def _add_parts(x: Operand, y: Operand, subtracts: bool) -> Vector | None:
    if _is_structural_zero(y) and _is_float_vector(x):
        return x
    if not (_is_float_vector(y) and (y.is_sparse or _is_sparse(x) or _is_structural_zero(x))):
        return None
    y = _negate_vector(y) if subtracts else y
    if _is_structural_zero(x):
        return y
    if not _is_float_vector(x):
        return None
    if x.is_sparse and y.is_sparse:
        return _add_sparse_vectors(x, y)
    return x.append_updates(*y.updates) if y.is_sparse else y.append_updates(*x.updates)


def _add_sparse_vectors(x: Vector, y: Vector) -> Vector:
    """Where segments overlap, the first of the widest holds the whole sum, and the others hold 0.

    If overlapping terms were added to a parameter one by one, terms that cancel would destroy its digits.
    """
    segments = sorted(_list_segments(x, y), key=lambda segment: -segment.width)

    def is_nested(inner: SegmentUpdate, outer: SegmentUpdate) -> Scalar:
        start, end = to_scalar(inner.start), outer.start + outer.width
        return start == outer.start if inner.width == outer.width else (outer.start <= start) & (start < end)

    def sum_segment(rank: int, segment: SegmentUpdate) -> SegmentUpdate:
        earlier_keys = {earlier.segment_key for earlier in segments[:rank]}

        def compute_entry(b: Index) -> Scalar:
            total = get_zero()
            for update in (*x.updates, *y.updates):
                if update.segment_key == segment.segment_key:
                    total += update.get_entry(b)
                elif update.segment_key in earlier_keys:
                    continue
                elif update.width == segment.width:
                    total += select(is_nested(update, segment), update.get_entry(b), get_zero())
                else:
                    total = update.apply_to_entry(segment.start + b, total)
            for earlier in segments[:rank]:
                total = select(is_nested(segment, earlier), get_zero(), total)
            return total

        return SegmentUpdate(segment.start, segment.width, compute_entry)

    return Vector(x.length, None, *(sum_segment(*ranked) for ranked in enumerate(segments)))


def _scale_parts(function: np.ufunc, x: Operand, y: Operand) -> Vector | None:
    """A product does not distribute over the sum of a base and an update without changing the rounding."""
    if not _is_float_vector(x):
        return None
    if x.is_sparse or (not isinstance(y, Vector) and all(update.overwrites for update in x.updates)):
        return x.map_parts(lambda index, entry: apply_ufunc(function, entry, _get_entry(y, index)))
    return None


def _select_parts(length: int, condition: ScalarLike, x: Operand, y: Operand) -> Vector | None:
    if not all(_is_sparse(v) or (not isinstance(v, Value) and v == 0) for v in (x, y)):
        return None
    x, y = (v if isinstance(v, Vector) else Vector(length, None) for v in (x, y))
    if_true = x.map_parts(lambda _, entry: select(condition, entry, get_zero()))
    if_false = y.map_parts(lambda _, entry: select(condition, get_zero(), entry))
    return if_true.append_updates(*if_false.updates)


def _is_float_vector(x: Operand) -> TypeGuard[Vector]:
    return isinstance(x, Vector) and x.dtype == "float64"


def _is_sparse(x: Operand) -> TypeGuard[Vector]:
    return isinstance(x, Vector) and x.is_sparse


def _is_structural_zero(x: Operand) -> bool:
    return isinstance(x, Value) and x.is_structural_zero
