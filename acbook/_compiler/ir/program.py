"""A program: straight-line code with counted loops, which takes one step of one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acbook._compiler.ir.ops import Op

#: Arrays by their names in a program.
NamedArrays = dict[str, NDArray[Any]]


class Variability(IntEnum):
    """What a value may depend on. Each level includes those before it."""

    INVARIANT = 0
    PER_STEP = 1
    PER_RUN = 2


INVARIANT, PER_STEP, PER_RUN = Variability.INVARIANT, Variability.PER_STEP, Variability.PER_RUN


class ArraySpec(NamedTuple):
    """The static description of a flat array."""

    dtype: str
    variability: Variability
    #: The number of entries a run, if a backend may compile it into the kernel.
    static_length: int | None = None


@cache  # NumPy computes the name in Python at each access
def get_dtype_name(dtype: np.dtype | type | str) -> str:
    return np.dtype(dtype).name


def infer_array_specs(shared_arrays: NamedArrays, per_run_arrays: NamedArrays) -> dict[str, ArraySpec]:
    return {
        name: ArraySpec(get_dtype_name(array.dtype), variability)
        for arrays, variability in ((shared_arrays, INVARIANT), (per_run_arrays, PER_RUN))
        for name, array in arrays.items()
    }


@dataclass(eq=False, slots=True)
class Node:
    """One operation and its result."""

    name: str
    op: Op
    args: tuple[Node, ...]
    dtype: str
    variability: Variability
    loop_depth: int = 0  # of the innermost loop on which the value depends
    array: str = ""  # what a load, a write or a register operation accesses
    literal: Any = None  # a constant's value, a register's index, or a loop's iteration count
    bounds: tuple[int, int] | None = None  # the inclusive range of an integer, if known
    body: list[Node] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        """Yield this node and, recursively, its body."""
        yield self
        for child in self.body:
            yield from child.walk()


@dataclass(frozen=True)
class Program:
    """Programs with equal ``cache_key`` share a kernel, whatever values their arrays hold."""

    cache_key: str
    operations: list[Node] = field(compare=False)
    arrays: Mapping[str, ArraySpec] = field(compare=False)
    #: The per-run float arrays that the executor allocates. Their contents last one step.
    scratch_lengths: Mapping[str, int] = field(compare=False)

    def get_operations(self, variability: Variability) -> list[Node]:
        return [node for node in self.operations if node.variability == variability]

    @cached_property
    def registers(self) -> dict[tuple[str, int], str]:
        """The dtype of each ``(array, index)`` that stays in a register between steps."""
        accesses = (node for node in self.operations if node.op in (Op.READ_REGISTER, Op.WRITE_REGISTER))
        return {(node.array, node.literal): node.dtype for node in accesses}

    @cached_property
    def cost(self) -> int:
        """The number of operations that one step of one run executes."""
        return max(1, _count_operations(self.get_operations(PER_RUN)))


def _count_operations(operations: list[Node]) -> int:
    executed = (node for node in operations if node.op is not Op.STOP_GRADIENT)
    return sum(node.literal * _count_operations(node.body) if node.body else 1 for node in executed)
