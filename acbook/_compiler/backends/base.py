"""The interface of an executor, and the source generator that the NumPy and CUDA backends extend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import NamedArrays, Node, Program


class Executor:
    """Advances a batch of runs. Shared arrays are flat, and per-run arrays are ``[run, :]``."""

    #: The module of the arrays that ``read`` returns and that a history consists of.
    xp: ModuleType = np
    #: The work of about a tenth of a second, which bounds the delay of a keyboard interrupt.
    operations_per_call: float

    @staticmethod
    def get_thread_count() -> int:
        return 1

    @classmethod
    def get_batch_size(cls, program: Program, runs: int, steps: int) -> int:
        """Return the maximum number of runs for one executor."""
        return runs

    @classmethod
    def estimate_seconds(cls, program: Program, runs: int, steps: int, byte_count: int) -> float:
        """Predict the time of a job whose state and results take ``byte_count`` bytes, once compiled."""
        raise NotImplementedError

    def __init__(self, program: Program, shared_arrays: NamedArrays, per_run_arrays: NamedArrays) -> None:
        self.program, self.runs = program, len(next(iter(per_run_arrays.values())))
        scratch_arrays = {name: self.xp.zeros((self.runs, n)) for name, n in program.scratch_lengths.items()}
        self.per_run_arrays: NamedArrays = per_run_arrays | scratch_arrays
        self.shared_arrays: NamedArrays = {}
        self.update_shared_arrays({name: x for name, x in shared_arrays.items() if name in program.arrays})

    def update_shared_arrays(self, arrays: NamedArrays) -> None:
        self.shared_arrays |= {name: self.xp.asarray(np.atleast_1d(array)) for name, array in arrays.items()}

    def advance(
        self,
        updated_arrays: NamedArrays,
        steps: int,
        stops: Sequence[int] = (),
        history: NamedArrays | None = None,
    ) -> None:
        """Replace some shared arrays, such as the step sizes, and take ``steps`` steps.

        After ``stops[k]`` steps, copy each per-run array that ``history`` names to ``history[name][:, k]``.
        """
        self.update_shared_arrays(updated_arrays)
        for index, (begin, end) in enumerate(zip([0, *stops], [*stops, steps], strict=True)):
            if begin < end:
                self.run_steps(int(begin), int(end))
            if history and index < len(stops):
                for name, target in history.items():
                    target[:, index] = self.read(name)

    def run_steps(self, begin: int, end: int) -> None:
        raise NotImplementedError

    def read(self, name: str) -> NDArray[Any]:
        """Return the current value of a per-run array. The next step may overwrite it."""
        return self.per_run_arrays[name]


class SourceEmitter(ABC):
    """Generates source code in which the program's array ``k`` is the variable ``a{k}``."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.array_indices = {name: index for index, name in enumerate(program.arrays)}

    @abstractmethod
    def format_element(self, array: str, index: str | int) -> str: ...

    def format_register(self, array: str, index: int) -> str:
        return f"r{self.array_indices[array]}_{index}"

    def format_location(self, node: Node) -> str:
        """Return the register or the array element that ``node`` reads or writes."""
        if node.op in (Op.READ_REGISTER, Op.WRITE_REGISTER):
            return self.format_register(node.array, node.literal)
        return self.format_element(node.array, node.args[0].name)

    def format_write(self, node: Node) -> str:
        return (
            f"{self.format_location(node)} {'+=' if node.op is Op.ACCUMULATE else '='} {node.args[-1].name}"
        )


def indent_lines(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]
