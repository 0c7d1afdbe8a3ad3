"""References to a program's arrays, and loops that are unrolled when short.

With no active builder, the sums and lists here are evaluated at once, on NumPy or CuPy arrays.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from operator import add
from typing import Any, Protocol

from acbook._compiler.ir.builder import ACTIVE_BUILDER
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import PER_STEP, Node
from acbook._compiler.tracing.scalar import Scalar, ScalarLike, apply_op, select, to_scalar

MAX_UNROLLED_LENGTH = 8

Index = int | Scalar
EntryFunction = Callable[[Index], Scalar]


class Indexable(Protocol):
    """A list, which takes Python integers, or a sequence that also takes symbolic indices."""

    def __getitem__(self, index: Any, /) -> Scalar: ...


@dataclass(frozen=True)
class ArrayRef:
    """The program's array ``name``, from entry ``offset`` on. Indices are not checked."""

    name: str
    offset: Index = 0

    def _resolve_index(self, index: Index) -> Node:
        has_offset = isinstance(self.offset, Scalar) or self.offset != 0
        return to_scalar(self.offset + index if has_offset else index, "int64").node

    def __getitem__(self, index: Index) -> Scalar:
        return Scalar(ACTIVE_BUILDER.get().emit_load(self.name, self._resolve_index(index)))

    def __setitem__(self, index: Index, value: ScalarLike) -> None:
        builder = ACTIVE_BUILDER.get()
        node = to_scalar(value, builder.arrays[self.name].dtype).node
        builder.emit_write(Op.STORE, self.name, self._resolve_index(index), node)

    def accumulate(self, index: Index, value: Scalar) -> None:
        """Add ``value`` to an entry, which runs may share."""
        builder = ACTIVE_BUILDER.get()
        node = to_scalar(value, builder.arrays[self.name].dtype).node
        if node is not builder.zero:
            builder.emit_write(Op.ACCUMULATE, self.name, self._resolve_index(index), node)


@dataclass
class LazyList:
    """Recomputes an entry at each access."""

    compute_entry: EntryFunction

    def __getitem__(self, index: Index) -> Scalar:
        return self.compute_entry(index)


def _is_unrolled(count: int) -> bool:
    return count <= MAX_UNROLLED_LENGTH or ACTIVE_BUILDER.get(None) is None


def get_step_index() -> Scalar:
    """Return the number of earlier steps in the current call of the kernel."""
    return Scalar(ACTIVE_BUILDER.get().emit(Op.STEP_INDEX, (), "int64", PER_STEP))


def iterate_range(count: int) -> Iterator[Index]:
    """Yield ``range(count)`` if it is unrolled, and otherwise the index of a loop, once."""
    if _is_unrolled(count):
        yield from range(count)
    else:
        with ACTIVE_BUILDER.get().emit_loop(count) as index:
            yield Scalar(index)


def reduce_sum(count: int, compute_term: EntryFunction) -> Scalar:
    """Return ``sum(compute_term(k) for k in range(count))``."""
    if _is_unrolled(count):
        return reduce(add, map(compute_term, range(count)))
    builder = ACTIVE_BUILDER.get()

    def sum_node(node: Node) -> Node:
        is_invariant = node.loop_depth < index.loop_depth
        return (Scalar(node) * count).node if is_invariant else builder.emit_reduction(Op.REDUCE_SUM, node)

    with builder.emit_loop(count) as index:
        term = compute_term(Scalar(index))
        return Scalar(sum_node(term.node), term.tangent and sum_node(term.tangent))


def reduce_max(count: int, compute_term: EntryFunction) -> Scalar:
    """Return the maximum of float terms that have no tangent. It may ignore a NaN."""
    if _is_unrolled(count):
        return reduce(partial(apply_op, Op.MAX), map(compute_term, range(count)))
    builder = ACTIVE_BUILDER.get()
    with builder.emit_loop(count) as index:
        node = compute_term(Scalar(index)).node
        is_invariant = node.loop_depth < index.loop_depth
        return Scalar(node if is_invariant else builder.emit_reduction(Op.REDUCE_MAX, node))


def materialise_list(count: int, compute_entry: EntryFunction) -> Indexable:
    """Evaluate ``count`` float entries now. A long list is a scratch array, which holds no tangents."""
    if _is_unrolled(count):
        return [compute_entry(k) for k in range(count)]
    scratch = ArrayRef(ACTIVE_BUILDER.get().allocate_scratch(count))
    for k in iterate_range(count):
        scratch[k] = compute_entry(k)
    return scratch


def create_lazy_list(count: int, compute_entry: EntryFunction) -> Indexable:
    """Like ``materialise_list``, for entries that cost less to recompute than to store."""
    return materialise_list(count, compute_entry) if _is_unrolled(count) else LazyList(compute_entry)


def compute_prefix_sums(count: int, terms: Indexable) -> Indexable:
    """Return the cumulative sums of ``count`` terms in [0, 1] that have no tangent.

    In a loop the terms are rounded so that their sums are exact, and a backend may add them in any order.
    """
    if _is_unrolled(count):
        return list(accumulate(terms[k] for k in range(count)))
    return materialise_list(count, lambda k: apply_op(Op.PREFIX_SUM, terms[k] + float(count) - float(count)))


def select_entry(entries: Indexable, index: Index) -> Scalar:
    """Return ``entries[index]``. A symbolic index into a list becomes a chain of selects."""
    if not (isinstance(entries, list) and isinstance(index, Scalar)):
        return entries[index]
    result = entries[0]
    for k in range(1, len(entries)):
        result = select(index == k, entries[k], result)
    return result
