"""Skip the cache lines in which a loop's eligibility traces are zero, where the loop has no effect.

Each such loop has a worklist for each run: ``[count, line indices..., spare slot, is_listed flags...]``.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from acbook._compiler.backends.llvm.emitter import CACHE_LINE_LENGTH, LLVMEmitter, is_vectorisable
from acbook._compiler.ir.ops import REDUCTIONS, WRITES, Op
from acbook._compiler.ir.program import PER_RUN, ArraySpec, Node, Program

MIN_SPARSE_LENGTH = 256  # a shorter trace is faster to update densely


def _find_zero_values(loop: Node, traces: set[str]) -> set[Node]:
    """Return the values that are 0 in an iteration in which all ``traces`` are 0."""
    zeros: set[Node] = set()
    for node in loop.body:
        propagate = {Op.MULTIPLY: any, Op.ADD: all, Op.SUBTRACT: all, Op.NEGATIVE: all}.get(node.op)
        is_trace = node.op is Op.LOAD and node.array in traces
        if is_trace or (propagate and propagate(arg in zeros for arg in node.args)):
            zeros.add(node)
    return zeros


def _has_no_effect(node: Node, traces: set[str], zeros: set[Node]) -> bool:
    if node.op not in WRITES:
        is_elementwise = node.array not in traces or node.args[0].op is Op.LOOP
        return is_elementwise and not node.body and node.op not in REDUCTIONS
    index, value = node.args
    if node.op is Op.ACCUMULATE or node.array in traces:
        return value in zeros
    if value.op in (Op.ADD, Op.SUBTRACT) and value.args[1] in zeros:
        value = value.args[0]
    return value.op is Op.LOAD and value.array == node.array and value.args[0] is index


def find_trace_loops(program: Program) -> dict[Node, set[str]]:
    """Map each loop that has no effect where its traces are 0 to those traces, the arrays that it scales."""
    trace_loops = {}
    for loop in program.operations:
        if loop.op is Op.LOOP and loop.literal >= MIN_SPARSE_LENGTH and is_vectorisable(loop):
            stores = [node for node in loop.body if node.op is Op.STORE and node.args[0] is loop]
            traces = {node.array for node in stores if node.args[1] in _find_zero_values(loop, {node.array})}
            zeros = _find_zero_values(loop, traces)
            if traces and all(_has_no_effect(node, traces, zeros) for node in loop.body):
                trace_loops[loop] = traces
    return trace_loops


def create_full_worklist(line_count: int) -> NDArray[np.int64]:
    return np.r_[line_count, np.arange(line_count + 1), np.ones(line_count + 1, np.int64)]


class SparseTraceEmitter(LLVMEmitter):
    def __init__(self, program: Program) -> None:
        self._trace_loops = find_trace_loops(program)
        names = {loop: f"worklist.{loop.name}" for loop in self._trace_loops}
        super().__init__(
            program, {**program.arrays, **dict.fromkeys(names.values(), ArraySpec("int64", PER_RUN))}
        )
        #: The number of cache lines that each worklist covers, by the name of its array.
        self.line_counts = {
            name: self.get_iteration_count(loop) // CACHE_LINE_LENGTH for loop, name in names.items()
        }

    def emit_loop(self, loop: Node) -> None:
        if loop not in self._trace_loops:
            super().emit_loop(loop)
            return
        is_sparse = self._emit_sparsity_test(loop)
        with self.emit_if(is_sparse):
            self.emit_vector_loop(
                loop, CACHE_LINE_LENGTH, self.get_iteration_count(loop), self._emit_worklist_loop(loop)
            )
        with self.emit_if(self.emit_binary(Op.XOR, is_sparse, 1, "bool")):
            super().emit_loop(loop)

    def emit_write(self, node: Node) -> None:
        """A write to a trace from outside its loop also lists the cache lines that it touches."""
        super().emit_write(node)
        lanes = sorted({*range(0, self.width, CACHE_LINE_LENGTH), self.width - 1})
        for loop, traces in self._trace_loops.items():
            if node.array not in traces or node in loop.body:
                continue
            with self.use_width(1):
                count, lines, flags = self._emit_worklist_pointers(loop)
                for lane in lanes:
                    index = self.emit_integer(Op.ADD, self.get_index(node.args[0]), lane)
                    line = self.emit(f"udiv i64 {index}, {CACHE_LINE_LENGTH}")
                    flag = self.emit_offset(flags, line)
                    self._emit_append(line, lines, count, self.emit_integer(Op.XOR, self.emit_load(flag), 1))
                    self.emit_store(1, flag)

    def _emit_worklist_pointers(self, loop: Node) -> tuple[str, str, str]:
        name = f"worklist.{loop.name}"
        count = self.emit_row_address(name)
        return count, self.emit_offset(count, 1), self.emit_offset(count, self.line_counts[name] + 2)

    def _emit_append(self, line: str, lines: str, count: str, increment: str) -> None:
        """Append ``line`` if ``increment`` is 1. The store is unconditional, to avoid a branch."""
        length = self.emit_load(count)
        self.emit_store(line, self.emit_offset(lines, length))
        self.emit_store(self.emit_integer(Op.ADD, length, increment), count)

    def _emit_any_nonzero(self, vectors: Iterable[str]) -> str:
        with self.use_width(CACHE_LINE_LENGTH):
            masks = (self.emit_binary(Op.NOT_EQUAL, vector, 0) for vector in vectors)
            mask = reduce(partial(self.emit_binary, Op.OR, dtype="bool"), masks)
            return self.emit_call(
                self.format_intrinsic("vector.reduce.or", "bool"), "i1", (self.format_type("bool"), mask)
            )

    def _emit_sparsity_test(self, loop: Node) -> str:
        """Test whether the worklist is short or about to shrink: a listed line costs two dense ones.

        Each step probes one listed line, chosen by Fibonacci hashing, to see whether it has become 0.
        """
        count_pointer, lines, _ = self._emit_worklist_pointers(loop)
        count = self.emit_load(count_pointer)
        fraction = self.emit_integer(
            Op.AND, self.emit_integer(Op.MULTIPLY, self.step_index, 40503), 2**16 - 1
        )
        position = self.emit_integer(Op.RIGHT_SHIFT, self.emit_integer(Op.MULTIPLY, count, fraction), 16)
        index = self.emit_integer(
            Op.MULTIPLY, self.emit_load(self.emit_offset(lines, position)), CACHE_LINE_LENGTH
        )
        pointers = [self.emit_address(name, index) for name in sorted(self._trace_loops[loop])]
        is_nonzero = self._emit_any_nonzero(self.emit_load(pointer, "float64") for pointer in pointers)
        is_short = self.emit_integer(
            Op.LESS, count, self.get_iteration_count(loop) // (2 * CACHE_LINE_LENGTH)
        )
        return self.emit_select(is_nonzero, is_short, 1, "bool")

    @contextmanager
    def _emit_worklist_loop(self, loop: Node) -> Iterator[str]:
        """Visit the listed cache lines, and remove those in which the loop leaves every trace 0."""
        stores = [node for node in loop.body if node.op is Op.STORE and node.array in self._trace_loops[loop]]
        with self.use_width(1):
            count, lines, flags = self._emit_worklist_pointers(loop)
            retained_count = self.allocate_variable(0, "int64")
            with self.emit_range_loop(0, self.emit_load(count)) as position:
                line = self.emit_load(self.emit_offset(lines, position))
                index = self.emit_integer(Op.MULTIPLY, line, CACHE_LINE_LENGTH)
                with self.use_width(CACHE_LINE_LENGTH):
                    yield index
                    traces = [self.get_value(store.args[1]) for store in stores]
                is_retained = self.emit_conversion("zext", self._emit_any_nonzero(traces), "bool", "int64")
                self.emit_store(is_retained, self.emit_offset(flags, line))
                self._emit_append(line, lines, retained_count, is_retained)
            self.emit_store(self.emit_load(retained_count), count)
