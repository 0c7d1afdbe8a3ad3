"""Write the result of a rule: the variables' new values, or their tangents in the step sizes."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from acbook._compiler.ir.builder import ACTIVE_BUILDER
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import PER_RUN
from acbook._compiler.tracing.elementwise import apply_elementwise
from acbook._compiler.tracing.loops import (
    MAX_UNROLLED_LENGTH,
    ArrayRef,
    EntryFunction,
    Index,
    iterate_range,
    materialise_list,
    reduce_sum,
)
from acbook._compiler.tracing.scalar import Scalar, ScalarLike, apply_op, get_zero, to_scalar
from acbook._compiler.tracing.vector import SegmentUpdate, Value, Vector


class Target(NamedTuple):
    """An array to write, and the lower and upper bounds onto which its entries are projected, if any."""

    array: ArrayRef
    box: tuple[ArrayRef, ArrayRef] | None = None

    def store_projected_values(self, index: Index, value: Scalar) -> None:
        if self.box:
            value = apply_op(Op.MIN, apply_op(Op.MAX, value, self.box[0][index]), self.box[1][index])
        self.array[index] = value


def store_values(values: Mapping[Target, Value]) -> None:
    """Assign all the values simultaneously."""
    vectors_by_length: dict[int, dict[Target, Vector]] = defaultdict(dict)
    for target, value in values.items():
        if isinstance(value, Vector):
            if value.updates or value.source is not target.array:
                vectors_by_length[value.length][target] = value
        elif value.node is not target.array[0].node:
            target.array[0] = value
    for length, vectors in vectors_by_length.items():
        _store_vectors(length, vectors)


def _store_vectors(length: int, vectors: Mapping[Target, Vector]) -> None:
    """Entry k of each vector is a formula in entry k of the old vectors, so one loop writes them all."""
    is_unrolled = length <= MAX_UNROLLED_LENGTH
    formulas: dict[Target, EntryFunction] = {}
    updates: dict[Target, tuple[SegmentUpdate, ...]] = {}
    for target, vector in vectors.items():
        if vector.source is target.array:
            updates[target] = vector.updates
        elif target.box or is_unrolled:
            formulas[target] = vector.get_entry
        else:
            formulas[target], updates[target] = vector.get_base_entry, vector.updates
    if is_unrolled:
        ACTIVE_BUILDER.get().unrolled_lengths |= {target.array.name: length for target in formulas}
    if formulas or sum(map(len, updates.values())) > 1:
        updates = {target: tuple(map(_materialise_update, lazy)) for target, lazy in updates.items()}
    for indices in [range(length)] if is_unrolled else ([k] for k in iterate_range(length)):
        entries = [(target, k, formulas[target](k)) for target in formulas for k in indices]
        for target, k, entry in entries:
            target.store_projected_values(k, entry)
    for target, target_updates in updates.items():
        _store_updates(target, target_updates)


def _materialise_update(update: SegmentUpdate) -> SegmentUpdate:
    """A long update is lazy, and must be evaluated before any array that it reads is written."""
    entries = materialise_list(update.width, update.get_entry)
    return SegmentUpdate(update.start, update.width, entries.__getitem__, update.overwrites)


def _store_updates(target: Target, updates: tuple[SegmentUpdate, ...]) -> None:
    """Several updates may overlap, so they are projected only after the last."""
    array, projects_on_store = target.array, target.box and len(updates) == 1
    for update in updates:
        for b in iterate_range(update.width):
            index, entry = update.start + b, update.get_entry(b)
            if projects_on_store:
                target.store_projected_values(index, entry if update.overwrites else array[index] + entry)
            elif update.overwrites:
                array[index] = entry
            else:
                array.accumulate(index, entry)
    for update in updates if target.box and not projects_on_store else ():
        for b in iterate_range(update.width):
            target.store_projected_values(update.start + b, array[update.start + b])


def create_vanishing_step_size(rate: ScalarLike) -> Scalar:
    """Return ``rate * epsilon``, in the limit of a small positive epsilon."""
    return Scalar(get_zero().node, to_scalar(rate).node)


def accumulate_tangents(value: Value, source: ArrayRef, tangents: ArrayRef, jump: ArrayRef | None) -> None:
    """Add the tangent of a variable's new ``value`` to ``tangents``.

    :param source: holds the variable's old value.
    :param jump: its entry 0 accumulates the L1 distance from the old value to the new at step sizes of 0.
    """
    vector = value if isinstance(value, Vector) else Vector(1, lambda _: value)
    length, has_base = vector.length, vector.source is not source

    def compute_distance(index: Index, entry: Scalar, overwrites: bool = True) -> Scalar:
        old = source[index] if overwrites else get_zero()
        return get_zero() if entry.node is old.node else abs(Scalar(entry.node) - old)

    parts = [SegmentUpdate(0, length, vector.get_base_entry, True)] if has_base else []
    parts += vector.updates
    distances = (part.map_entries(partial(compute_distance, overwrites=part.overwrites)) for part in parts)
    if jump and not all(map(_is_structural_zero, distances)):
        jump.accumulate(0, reduce_sum(length, lambda k: compute_distance(k, vector.get_entry(k))))

    parts = [part.map_entries(lambda _, entry: entry.get_tangent()) for part in parts]
    if all(map(_is_structural_zero, parts)):
        return
    if not vector.is_additive:
        tangent = vector.map_parts(lambda _, entry: entry.get_tangent())
        if ACTIVE_BUILDER.get().arrays[tangents.name].variability == PER_RUN:  # cheaper, but not atomic
            total = apply_elementwise(np.add, Vector.from_array(tangents, length), tangent)
            store_values({Target(tangents): total})
            return
        parts = [SegmentUpdate(0, length, tangent.get_entry)]
    for part in parts:
        for b in iterate_range(part.width):
            tangents.accumulate(part.start + b, part.get_entry(b))


def _is_structural_zero(update: SegmentUpdate) -> bool:
    return reduce_sum(update.width, update.get_entry).is_structural_zero
