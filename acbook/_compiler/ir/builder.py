"""Build a program operation by operation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from acbook._compiler.errors import propagate_rule_errors
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.passes import eliminate_dead_code, promote_to_registers
from acbook._compiler.ir.program import INVARIANT, PER_RUN, ArraySpec, NamedArrays, Node, Program, Variability

ACTIVE_BUILDER: ContextVar[ProgramBuilder] = ContextVar("active_builder")


class Trace(NamedTuple):
    program: Program
    #: The shared arrays that hold the traced function's own constants.
    constant_arrays: NamedArrays
    #: What the traced function added to ``ProgramBuilder.accessed_names``.
    accessed_names: frozenset[str]

    def is_identical(self, other: Trace) -> bool:
        return self.program == other.program and all(
            np.array_equal(array, other.constant_arrays.get(name, ()), equal_nan=True)
            for name, array in self.constant_arrays.items()
        )


class ProgramBuilder:
    """Collects operations, shares common subexpressions, and hoists loop invariants."""

    def __init__(self, array_specs: Mapping[str, ArraySpec]) -> None:
        self.arrays = {**array_specs, "literals": ArraySpec("float64", INVARIANT)}
        #: The inputs that the traced function has read, under names of the caller's choosing.
        self.accessed_names: set[str] = set()
        #: The length of each short array that a step overwrites whole, at constant indices only.
        self.unrolled_lengths: dict[str, int] = {}
        #: Structural zero: ``zero * x`` folds to ``zero`` even when ``x`` is inf or NaN.
        self.zero = Node("", Op.CONSTANT, (), "float64", INVARIANT, literal=0.0)
        self._blocks = [[self.zero]]  # the top level, then the body of each open loop
        self._constant_arrays: NamedArrays = {}
        self._scratch_lengths: dict[str, int] = {}
        self._literal_indices: dict[str, int] = {}
        self._expressions: dict[Hashable, Node] = {}
        self._write_counts: Counter[str] = Counter()

    def emit(
        self,
        op: Op,
        args: tuple[Node, ...],
        dtype: str,
        variability: Variability = INVARIANT,
        array: str = "",
        literal: float | None = None,
    ) -> Node:
        """Append an operation that has no side effect, or return its earlier occurrence."""
        key = (op, args, dtype, array, self._write_counts.get(array), repr(literal))
        if (node := self._expressions.get(key)) is None:
            depth = 0
            for arg in args:
                variability, depth = max(variability, arg.variability), max(depth, arg.loop_depth)
            node = self._expressions[key] = Node("", op, args, dtype, variability, depth, array, literal)
            self._blocks[depth].append(node)
        return node

    def emit_constant(self, value: float | np.generic, dtype: str) -> Node:
        """Floats other than 0 and 1 are loaded from an array, so that editing one needs no compilation."""
        literal = np.dtype(dtype).type(value).item()
        if dtype == "float64" and literal not in (0, 1):
            index = self._literal_indices.setdefault(repr(literal), len(self._literal_indices))
            return self.emit_load("literals", self.emit_constant(index, "int64"))
        node = self.emit(Op.CONSTANT, (), dtype, literal=literal)
        node.bounds = literal, literal
        return node

    def emit_load(self, array: str, index: Node) -> Node:
        dtype, variability, _ = self.arrays[array]
        return self.emit(Op.LOAD, (index,), dtype.replace("uint32", "int64"), variability, array)

    def emit_write(self, op: Op, array: str, index: Node, value: Node) -> None:
        self._blocks[-1].append(Node("", op, (index, value), value.dtype, PER_RUN, array=array))
        self._write_counts[array] += 1

    @contextmanager
    def emit_loop(self, count: int) -> Iterator[Node]:
        """Yield the index. Iterations must be independent, except through ``LOOP_CARRIED`` operations."""
        loop = Node("", Op.LOOP, (), "int64", PER_RUN, len(self._blocks), literal=count)
        loop.bounds = 0, count - 1
        self._blocks.append(loop.body)
        try:
            yield loop
        finally:
            self._blocks.pop()
            self._blocks[-1].append(loop)

    def emit_reduction(self, op: Op, term: Node) -> Node:
        """Reduce ``term`` over the innermost open loop. The result is valid once that loop is closed."""
        self._blocks[-1].append(Node("", op, (term,), term.dtype, PER_RUN, len(self._blocks) - 2))
        return self._blocks[-1][-1]

    def add_constant_array(self, values: NDArray[np.generic]) -> str:
        """Copy ``values`` to a new shared array, and return its name."""
        name, dtype = f"table{len(self._constant_arrays)}", "float64" if values.dtype.kind == "f" else "int64"
        self._constant_arrays[name], self.arrays[name] = np.array(values, dtype), ArraySpec(dtype, INVARIANT)
        return name

    def allocate_scratch(self, length: int) -> str:
        name = f"scratch{len(self._scratch_lengths)}"
        self._scratch_lengths[name], self.arrays[name] = length, ArraySpec("float64", PER_RUN)
        return name

    def build(self) -> Trace:
        operations = eliminate_dead_code(self._blocks[0])
        operations = eliminate_dead_code(promote_to_registers(operations, self.arrays, self.unrolled_lengths))
        nodes = [node for operation in operations for node in operation.walk()]
        for index, node in enumerate(nodes):
            node.name = f"x{index}"
        used_names = {node.array for node in nodes}
        arrays = {name: spec for name, spec in self.arrays.items() if name in used_names}
        scratch_lengths = {name: n for name, n in self._scratch_lengths.items() if name in used_names}
        listing = [
            (x.op.name, [arg.name for arg in x.args], x.dtype, x.array, x.literal, x.bounds, len(x.body))
            for x in nodes
        ]
        program = Program(repr((arrays, scratch_lengths, listing)), operations, arrays, scratch_lengths)
        literals = np.array([float(text) for text in self._literal_indices])
        return Trace(program, self._constant_arrays | {"literals": literals}, frozenset(self.accessed_names))


def build_program(function: Callable[[], None], array_specs: Mapping[str, ArraySpec]) -> Trace:
    """Call ``function`` with a new active builder, and return the operations that it emitted."""
    builder = ProgramBuilder(array_specs)
    token = ACTIVE_BUILDER.set(builder)
    try:
        propagate_rule_errors(function)
    finally:
        ACTIVE_BUILDER.reset(token)
    return builder.build()
