"""The NumPy backend. Each operation acts on a vector with one entry for each run."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from acbook._compiler.backends.base import Executor, SourceEmitter, indent_lines
from acbook._compiler.ir.ops import REDUCTIONS, WRITES, Op
from acbook._compiler.ir.program import INVARIANT, PER_RUN, PER_STEP, NamedArrays, Node, Program
from acbook.models.validation import Array


def _get_ufunc_name(op: Op) -> str:
    assert op.info.ufunc
    return op.info.ufunc.__name__


class NumpyEmitter(SourceEmitter):
    """Generates Python. Arrays are flat, and ``offsets{k}`` says where each run's part of ``a{k}`` starts."""

    def format_element(self, array: str, index: str | int) -> str:
        k, is_per_run = self.array_indices[array], self.program.arrays[array].variability == PER_RUN
        return f"a{k}[offsets{k} + {index}]" if is_per_run else f"a{k}[{index}]"

    def _format_expression(self, node: Node) -> str:
        args = ", ".join(arg.name for arg in node.args)
        match node.op:
            case Op.CONSTANT:  # ufuncs take a 0-d array faster than a scalar
                return f"array({node.literal!r}, '{node.dtype}')"
            case Op.STEP_INDEX:
                return "int64(t)"
            case Op.LOAD | Op.READ_REGISTER:
                return self.format_location(node)
            case Op.PREFIX_SUM:
                return f"cumsum({args}, axis=0)"
            case Op.COPY | Op.STOP_GRADIENT:
                return args
            case Op.SELECT:
                return f"where({args})"
            case Op.CAST:
                return f"{args}.{'view' if node.args[0].dtype == 'uint64' else 'astype'}('{node.dtype}')"
        return f"{_get_ufunc_name(node.op)}({args})"

    def _format_statement(self, node: Node, is_vectorised: bool) -> str:
        if node.op is Op.ACCUMULATE and self.program.arrays[node.array].variability != PER_RUN:
            index, value = node.args  # several runs may have the same index
            return f"add_at(a{self.array_indices[node.array]}, {index.name}, {value.name})"
        if node.op in (*WRITES, Op.WRITE_REGISTER):
            return self.format_write(node)
        if node.op in REDUCTIONS:
            call = ".reduce(" if is_vectorised else f"({node.name}, "
            return f"{node.name} = {_get_ufunc_name(node.op)}{call}{node.args[0].name})"
        return f"{node.name} = {self._format_expression(node)}"

    def _format_loop(self, loop: Node) -> list[str]:
        """An innermost loop is vectorised along a new first axis."""
        if not any(node.body for node in loop.body):
            return [f"{loop.name} = arange({loop.literal})[:, None]", *self._format_block(loop.body, True)]
        reductions = (node for node in loop.body if node.op in REDUCTIONS)
        return [
            *(f"{node.name} = {0 if node.op is Op.REDUCE_SUM else '-inf'}" for node in reductions),
            f"for {loop.name} in arange({loop.literal}):",
            *indent_lines(self._format_block(loop.body)),
        ]

    def _format_block(self, operations: Iterable[Node], is_vectorised: bool = False) -> list[str]:
        lines = []
        for node in operations:
            lines += self._format_loop(node) if node.body else [self._format_statement(node, is_vectorised)]
        return lines

    def format_kernel(self) -> str:
        program = self.program
        registers = {self.format_register(*key): self.format_element(*key) for key in program.registers}
        step = self._format_block(program.get_operations(PER_STEP) + program.get_operations(PER_RUN))
        body = [
            *self._format_block(program.get_operations(INVARIANT)),
            *(f"{register} = {element}" for register, element in registers.items()),
            "for t in range(begin, end):",
            *indent_lines(step or ["pass"]),
            *(f"{element} = {register}" for register, element in registers.items()),
        ]
        parameters = "".join(f", a{k}, offsets{k}" for k in self.array_indices.values())
        return "\n".join([f"def kernel(begin, end{parameters}):", *indent_lines(body)])


def _add_at(array: Array, index: ArrayLike, value: ArrayLike) -> None:
    indices, values = np.broadcast_arrays(index, value)
    np.add.at(array, indices.ravel(), values.ravel())


@lru_cache(256)
def _compile_kernel(program: Program) -> Callable[..., None]:
    namespace = vars(np) | {"add_at": _add_at}
    exec(NumpyEmitter(program).format_kernel(), namespace)
    return namespace["kernel"]


class NumpyExecutor(Executor):
    operations_per_call = 2e7

    @classmethod
    def get_batch_size(cls, program: Program, runs: int, steps: int) -> int:
        """Temporaries of this size stay in the cache."""
        lengths = (node.literal for operation in program.operations for node in operation.walk() if node.body)
        return max(1, min(4096, 2**16 // max(lengths, default=1)))

    @classmethod
    def estimate_seconds(cls, program: Program, runs: int, steps: int, byte_count: int) -> float:
        return steps * (len(program.operations) * 7e-7 + runs * program.cost * 1e-9)

    def __init__(self, program: Program, shared_arrays: NamedArrays, per_run_arrays: NamedArrays) -> None:
        super().__init__(program, shared_arrays, per_run_arrays)
        self._kernel = _compile_kernel(program)
        self.shared_arrays |= {
            name: x.astype(np.int64) for name, x in self.shared_arrays.items() if x.dtype == np.uint32
        }
        self._flat_arrays = {
            name: (array.reshape(-1), np.arange(0, array.size, array.shape[1]))
            for name, array in self.per_run_arrays.items()
        }

    def run_steps(self, begin: int, end: int) -> None:
        pairs = (
            self._flat_arrays.get(name) or (self.shared_arrays[name], None) for name in self.program.arrays
        )
        with np.errstate(all="ignore"):  # the result reports diverged runs
            self._kernel(begin, end, *(argument for pair in pairs for argument in pair))
