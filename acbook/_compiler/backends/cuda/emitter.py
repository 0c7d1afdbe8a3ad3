"""Generate CUDA C++ that includes no header, so that NVRTC alone can compile it.

A block is one warp, and each run has ``lane_count`` adjacent threads of it. Every lane computes the run's
scalars, and the lanes divide the iterations of its outer loops. The run's vectors are in shared memory if
they fit, interleaved so that accesses have no bank conflicts.
"""

import math
from collections.abc import Iterable

from acbook._compiler.backends.base import SourceEmitter, indent_lines
from acbook._compiler.ir.ops import LOOP_CARRIED, REDUCTIONS, WRITES, Op
from acbook._compiler.ir.program import INVARIANT, PER_RUN, PER_STEP, Node, Program

WARP_SIZE = 32
SHARED_ENTRIES_PER_THREAD = 48 * 1024 // 8 // WARP_SIZE  # a block has 48 KiB on every GPU
OPERATIONS_PER_LANE = 224  # with fewer, the lanes' duplicated scalar work outweighs their gain
C_TYPES = {
    "bool": "bool",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float64": "double",
}


def plan_layout(program: Program) -> tuple[int, dict[str, int]]:
    """Return the number of lanes for a run, and the length of each array that is in shared memory."""
    register_arrays = {array for array, _ in program.registers}
    lengths = {
        name: spec.static_length
        for name, spec in program.arrays.items()
        if spec.static_length and name not in register_arrays
    }
    lengths |= program.scratch_lengths
    candidates = [1]
    if any(node.body for node in program.operations):
        minimum = min(program.cost / OPERATIONS_PER_LANE / math.sqrt(2), WARP_SIZE)
        candidates = [count for count in (1, 2, 4, 8, 16, 32) if count >= minimum]
    for lane_count in candidates:
        if sum(math.ceil(length / lane_count) for length in lengths.values()) <= SHARED_ENTRIES_PER_THREAD:
            return lane_count, lengths
    return candidates[-1], {}


def _format_combination(node: Node, term: str) -> str:
    op = Op.MAX if node.op is Op.REDUCE_MAX else Op.ADD
    return f"{node.name} = {op.info.c.format(node.name, term)};"


class CudaEmitter(SourceEmitter):
    """Emits ``kernel(begin, end, runs, a0, stride0, a1, stride1, ...)``. A shared array's stride is 0."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.lane_count, self._shared_lengths = plan_layout(program)
        self._barrier = ["__syncwarp();"] if self.lane_count > 1 else []

    def format_element(self, array: str, index: str | int) -> str:
        k, lanes = self.array_indices[array], self.lane_count
        if array in self._shared_lengths:
            index = f"unsigned({index})"
            return f"s{k}[{index} / {lanes} * {WARP_SIZE} + {index} % {lanes} + first_thread]"
        return f"a{k}[{index}]"

    def _format_expression(self, node: Node) -> str:
        match node.op:
            case Op.CONSTANT:
                return repr(node.literal) if node.dtype == "float64" else f"{node.literal % 2**64}ULL"
            case Op.STEP_INDEX:
                return "t"
            case Op.LOAD | Op.READ_REGISTER:
                return self.format_location(node)
        info = node.op.info
        template = info.c_integer if info.c_integer and node.dtype != "float64" else info.c
        return template.format(*(arg.name for arg in node.args))

    def _format_block(self, operations: Iterable[Node], is_divided: bool = False) -> list[str]:
        """``is_divided`` says whether the block is inside a loop whose iterations the lanes divide."""
        lines = []
        for node in operations:
            if node.body:
                lines += self._format_loop(node, is_divided)
            elif node.op in LOOP_CARRIED:
                lines.append(_format_combination(node, node.args[0].name))
            elif node.op in WRITES and not is_divided:
                lines += [*self._barrier, f"if (lane == 0) {self.format_write(node)};", *self._barrier]
            elif node.op in (*WRITES, Op.WRITE_REGISTER):
                lines.append(f"{self.format_write(node)};")
            else:
                lines.append(f"const {C_TYPES[node.dtype]} {node.name} = {self._format_expression(node)};")
        return lines

    def _format_loop(self, loop: Node, is_divided: bool) -> list[str]:
        index, count, lanes = loop.name, loop.literal, self.lane_count
        carried = [node for node in loop.body if node.op in LOOP_CARRIED]
        lines = [
            f"{C_TYPES[x.dtype]} {x.name} = {'log(0.0)' if x.op is Op.REDUCE_MAX else 0};" for x in carried
        ]
        if is_divided or any(node.op not in REDUCTIONS for node in carried):  # a prefix sum is sequential
            body = indent_lines(self._format_block(loop.body, is_divided))
            return [*lines, f"for (int {index} = 0; {index} < {count}; {index}++) {{", *body, "}"]
        body = [f"const long long {index} = pass * {lanes} + lane;", f"if ({index} >= {count}) continue;"]
        lines += [
            *self._barrier,
            "#pragma unroll 4",
            f"for (unsigned pass = 0; pass < {math.ceil(count / lanes)}; pass++) {{",
            *indent_lines(body + self._format_block(loop.body, is_divided=True)),
            "}",
            *self._barrier,
        ]
        for node in carried:  # a butterfly leaves the same result in every lane
            exchange = f"const auto other = __shfl_xor_sync(~0u, {node.name}, bit);"
            combination = _format_combination(node, "other")
            lines.append(f"for (int bit = 1; bit < {lanes}; bit *= 2) {{ {exchange} {combination} }}")
        return lines

    def format_kernel(self) -> str:
        program, lanes = self.program, self.lane_count
        parameters, prologue, epilogue = ["long long begin", "long long end", "long long runs"], [], []
        for name, k in self.array_indices.items():
            spec = program.arrays[name]
            # restrict would let the compiler keep a value in a register while another lane changes it.
            qualifier = "__restrict__" if lanes == 1 or spec.variability != PER_RUN else ""
            parameters += [f"{C_TYPES[spec.dtype]}* {qualifier} a{k}", f"long long stride{k}"]
            if spec.variability == PER_RUN:
                prologue.append(f"a{k} += run * stride{k};")
            if length := self._shared_lengths.get(name):
                loop, element = (
                    f"for (unsigned k = lane; k < {length}; k += {lanes})",
                    self.format_element(name, "k"),
                )
                prologue.append(
                    f"__shared__ {C_TYPES[spec.dtype]} s{k}[{math.ceil(length / lanes) * WARP_SIZE}];"
                )
                prologue.append(f"{loop} {element} = a{k}[k];")
                epilogue.append(f"{loop} a{k}[k] = {element};")
        for key, dtype in program.registers.items():
            prologue.append(f"{C_TYPES[dtype]} {self.format_register(*key)} = {self.format_element(*key)};")
            epilogue.append(f"{self.format_element(*key)} = {self.format_register(*key)};")
        body = [
            f"const unsigned lane = threadIdx.x % {lanes}, first_thread = threadIdx.x - lane;",
            f"const long long run = (blockIdx.x * {WARP_SIZE}LL + threadIdx.x) / {lanes};",
            "if (run >= runs) return;",
            *prologue,
            *self._barrier,
            *self._format_block(program.get_operations(INVARIANT)),
            "for (long long t = begin; t < end; t++) {",
            *indent_lines(
                self._format_block(program.get_operations(PER_STEP) + program.get_operations(PER_RUN))
            ),
            "}",
            *epilogue,
        ]
        signature = (
            f'extern "C" __global__ void __launch_bounds__({WARP_SIZE}) kernel({", ".join(parameters)})'
        )
        return "\n".join([signature, "{", *indent_lines(body), "}"])
