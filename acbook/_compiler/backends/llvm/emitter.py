"""Emit one run's operations, with its loops vectorised over their iterations."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from acbook._compiler.backends.llvm.arithmetic import emit_elementwise
from acbook._compiler.backends.llvm.instructions import LLVM_TYPES, InstructionBuilder
from acbook._compiler.ir.ops import REDUCTIONS, WRITES, Op
from acbook._compiler.ir.program import PER_RUN, ArraySpec, Node, Program

CACHE_LINE_LENGTH = 8  # float64 entries
MAX_UNROLLED_OPERATIONS = 300

#: Emits a loop around a block, and yields the index of each vector's first iteration.
IndexLoop = AbstractContextManager[str]


def round_to_cache_lines(length: int) -> int:
    return math.ceil(length / CACHE_LINE_LENGTH) * CACHE_LINE_LENGTH


def find_induction_variables(loop: Node) -> list[Node]:
    """Return the loop's index, and the values that differ from it by a loop invariant."""
    variables = [loop]
    for node in loop.body:
        pairs = (node.args, node.args[::-1]) if node.op is Op.ADD else ()
        if any(a in variables and b.loop_depth < loop.loop_depth for a, b in pairs):
            variables.append(node)
    return variables


def is_vectorisable(loop: Node) -> bool:
    """Return whether the loop is innermost and all its accesses have unit stride."""
    indices = find_induction_variables(loop)
    return not any(node.body or (node.array and node.args[0] not in indices) for node in loop.body)


class LLVMEmitter(InstructionBuilder):
    """The kernel's argument ``%arrays`` holds each array's address and its stride between runs."""

    #: The LLVM values of the enclosing loops' indices.
    run_index: str
    step_index: str

    def __init__(self, program: Program, array_specs: Mapping[str, ArraySpec]) -> None:
        super().__init__()
        self.array_specs = array_specs
        #: The per-run arrays that a loop traverses. Each run's row is aligned and padded to cache lines.
        self.padded_arrays = {
            node.array
            for loop in program.operations
            for node in loop.body
            if node.array and node.args[0] is loop and array_specs[node.array].variability == PER_RUN
        }
        #: The value of each node as a scalar, and as a vector of the current width.
        self.scalars: dict[Node, str] = {}
        self.vectors: dict[Node, str] = {}
        self._hoisted_rows: dict[str, str] = {}
        self._addresses: dict[str, tuple[str, str]] = {}
        for index, (name, spec) in enumerate(array_specs.items()):
            pointer, stride = self.emit_fields("%arrays", 2 * index, "ptr", "i64")
            if length := spec.static_length:  # a constant stride frees a register
                stride = str(round_to_cache_lines(length) if name in self.padded_arrays else length)
            self._addresses[name] = pointer, stride

    @contextmanager
    def use_width(self, width: int) -> Iterator[None]:
        previous, self.vectors = self.vectors, {}
        with super().use_width(width):
            yield
        self.vectors = previous

    def get_value(self, node: Node) -> str:
        if node.op is Op.CONSTANT:
            return self.format_operand(node.literal, node.dtype)
        if self.width == 1:
            return self.scalars[node]
        if node not in self.vectors:
            self.vectors[node] = self.emit_broadcast(self.scalars[node], node.dtype)
        return self.vectors[node]

    def get_index(self, node: Node) -> str:
        """Return a scalar integer, or the first lane of an induction variable."""
        return str(node.literal) if node.op is Op.CONSTANT else self.scalars[node]

    def set_value(self, node: Node, value: str) -> None:
        (self.vectors if self.width > 1 else self.scalars)[node] = value

    def emit_row_address(self, array: str) -> str:
        """Return a pointer to the current run's part of ``array``."""
        (pointer, stride), spec = self._addresses[array], self.array_specs[array]
        if spec.variability != PER_RUN:
            return pointer
        return self.emit_offset(pointer, self.emit(f"mul i64 {self.run_index}, {stride}"), spec.dtype)

    def emit_address(self, array: str, index: str) -> str:
        row = self._hoisted_rows.get(array) or self.emit_row_address(array)
        return self.emit_offset(row, index, self.array_specs[array].dtype)

    def emit_operations(self, operations: Iterable[Node], accumulators: Mapping[Node, str] = {}) -> None:
        """``accumulators`` points to the state of each loop-carried operation."""
        for node in operations:
            if node.body:
                rows = {child.array: self.emit_row_address(child.array) for child in node.body if child.array}
                outer_rows, self._hoisted_rows = self._hoisted_rows, rows
                self.emit_loop(node)
                self._hoisted_rows = outer_rows
            elif node.op in WRITES:
                self.emit_write(node)
            elif node.op is not Op.CONSTANT:
                self.set_value(node, self._emit_expression(node, accumulators))

    def _emit_expression(self, node: Node, accumulators: Mapping[Node, str]) -> str:
        if node.op is Op.LOAD:
            dtype = self.array_specs[node.array].dtype
            value = self.emit_load(self.emit_address(node.array, self.get_index(node.args[0])), dtype)
            return self.emit_conversion("zext", value, dtype, "int64") if dtype == "uint32" else value
        args = [self.get_value(arg) for arg in node.args]
        if node.op is Op.PREFIX_SUM:
            return self._emit_prefix_sums(args[0], accumulators[node])
        if node.op in REDUCTIONS:
            value = self._emit_combination(node, self.emit_load(accumulators[node], node.dtype), args[0])
            self.emit_store(value, accumulators[node], node.dtype)
            return value
        return emit_elementwise(self, node, args)

    def emit_write(self, node: Node) -> None:
        pointer, value = (
            self.emit_address(node.array, self.get_index(node.args[0])),
            self.get_value(node.args[1]),
        )
        if node.op is Op.ACCUMULATE:
            value = self.emit_binary(Op.ADD, self.emit_load(pointer, node.dtype), value, node.dtype)
        self.emit_store(value, pointer, node.dtype)

    def get_iteration_count(self, loop: Node) -> int:
        """A loop that only updates padded rows elementwise also covers their padding, which nothing reads."""
        accesses = (node for node in loop.body if node.array or node.op in REDUCTIONS)
        is_padded = all(node.array in self.padded_arrays and node.args[0] is loop for node in accesses)
        return round_to_cache_lines(loop.literal) if is_padded else loop.literal

    def emit_loop(self, loop: Node) -> None:
        if not is_vectorisable(loop):
            self.emit_vector_loop(loop, 1, loop.literal)
            return
        is_long = loop.literal > 8 * CACHE_LINE_LENGTH and all(x.op is not Op.PREFIX_SUM for x in loop.body)
        self.emit_vector_loop(loop, CACHE_LINE_LENGTH * (2 if is_long else 1), self.get_iteration_count(loop))

    def emit_vector_loop(
        self, loop: Node, width: int, count: int, index_loop: IndexLoop | None = None
    ) -> None:
        """Emit ``count`` iterations: vectors of ``width``, or those of ``index_loop``, then the remainder."""
        width = min(width, count)
        remainder = count % width
        main_count = count - remainder
        index_loops = [index_loop or self.emit_range_loop(0, main_count, width)]
        is_short = main_count * len(loop.body) <= MAX_UNROLLED_OPERATIONS * width
        if is_short and not index_loop and not any(node.body for node in loop.body):
            index_loops = [nullcontext(str(index)) for index in range(0, main_count, width)]
        carries = {x: self.allocate_variable(0, x.dtype) for x in loop.body if x.op is Op.PREFIX_SUM}
        partials = self._emit_iterations(loop, width, index_loops, carries)
        tails = (
            self._emit_iterations(loop, remainder, [nullcontext(str(main_count))], carries)
            if remainder
            else {}
        )
        with self.use_width(width):
            for node, lanes in partials.items():
                if tails:
                    lanes = self._emit_combination(
                        node, lanes, self._emit_padding(node, tails[node], remainder)
                    )
                self.scalars[node] = self._emit_horizontal_reduction(node, lanes)

    def _emit_iterations(
        self, loop: Node, width: int, index_loops: list[IndexLoop], carries: dict[Node, str]
    ) -> dict[Node, str]:
        """Emit the body in each of ``index_loops``, and return each reduction's result lane by lane."""
        with self.use_width(width):
            reductions = (node for node in loop.body if node.op in REDUCTIONS)
            accumulators = {
                node: self.allocate_variable(_get_identity(node), node.dtype) for node in reductions
            }
            for index_loop in index_loops:
                with index_loop as index:
                    self.scalars[loop] = index
                    if width > 1:
                        with self.use_width(1):
                            self.emit_operations(find_induction_variables(loop)[1:])
                        lanes = f"<{', '.join(f'i64 {lane}' for lane in range(width))}>"
                        self.vectors[loop] = self.emit_integer(
                            Op.ADD, self.emit_broadcast(index, "int64"), lanes
                        )
                    self.emit_operations(loop.body, accumulators | carries)
            return {node: self.emit_load(pointer, node.dtype) for node, pointer in accumulators.items()}

    def _emit_combination(self, reduction: Node, x: str, y: str) -> str:
        if reduction.op is Op.REDUCE_MAX:
            return self.emit_extremum(Op.MAX, x, y)
        return self.emit_binary(Op.ADD, x, y, reduction.dtype)

    def _emit_padding(self, reduction: Node, partial: str, lane_count: int) -> str:
        """Extend ``lane_count`` lanes to the current width with the reduction's identity element."""
        if lane_count == 1:
            return self.emit_insert(_get_identity(reduction), 0, partial, reduction.dtype)
        lanes = [min(lane, lane_count) for lane in range(self.width)]
        with self.use_width(lane_count):
            return self.emit_shuffle(partial, _get_identity(reduction), lanes, reduction.dtype)

    def _emit_horizontal_reduction(self, reduction: Node, lanes: str) -> str:
        if self.width == 1:
            return lanes
        arguments = [(self.format_type(reduction.dtype), lanes)]
        if reduction.op is Op.REDUCE_MAX:  # no lane is NaN: each starts at -inf and takes only larger values
            name, flags = "fmax", "nnan"
        elif reduction.dtype == "float64":
            name, flags, arguments = "fadd", "reassoc", [("double", "-0.0"), *arguments]
        else:
            name, flags = "add", ""
        intrinsic = self.format_intrinsic(f"vector.reduce.{name}", reduction.dtype)
        return self.emit_call(intrinsic, LLVM_TYPES[reduction.dtype], *arguments, flags=flags)

    def _emit_prefix_sums(self, terms: str, carry: str) -> str:
        """Scan the lanes of ``terms``, starting from the scalar at the pointer ``carry``, and update that."""
        width = self.width
        for shift in (2**k for k in range((width - 1).bit_length())):
            # Shifting in +0.0 would select vexpandpd, which some processors do not pipeline.
            shifted = self.emit_shuffle(-0.0, terms, range(width - shift, 2 * width - shift))
            terms = self.emit_binary(Op.ADD, terms, shifted)
        sums = self.emit_binary(Op.ADD, terms, self.emit_broadcast(self.emit(f"load double, ptr {carry}")))
        self.lines.append(f"store double {self.emit_extract(sums, width - 1)}, ptr {carry}")
        return sums


def _get_identity(reduction: Node) -> float:
    return -math.inf if reduction.op is Op.REDUCE_MAX else -0.0
