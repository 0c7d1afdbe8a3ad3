"""Emit a whole kernel, which takes each block of runs through every step, stage by stage."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from acbook._compiler.backends.llvm.gathers import OFFSET_LIMIT, lower_to_gathers
from acbook._compiler.backends.llvm.shuffles import emit_gather, emit_scatter
from acbook._compiler.backends.llvm.sparse_traces import SparseTraceEmitter, find_trace_loops
from acbook._compiler.backends.llvm.staging import Stage, schedule_stages
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import INVARIANT, PER_RUN, PER_STEP, Node, Program

MAX_BLOCK_SIZE = 64  # runs
VECTOR_WIDTH = 8  # runs

_SIGNATURE = (
    "define void @kernel(ptr noalias %arrays, ptr noalias %slots, i64 %runs, i64 %block_size, "
    "ptr noalias %stops, i64 %checkpoint_count, ptr noalias %records, i64 %record_count) "
    'nounwind "min-legal-vector-width"="512"'
)


class KernelEmitter(SparseTraceEmitter):
    """Emits the function of ``_SIGNATURE``.

    A value that passes between stages or steps is spilled to ``slots``, with one entry for each run of the
    block. Steps run between consecutive ``stops``. At each inner stop, the arrays of ``records`` are copied
    to their history; a record is ``(source, stride, history, stride, length)``.
    """

    def __init__(self, program: Program, is_single_run: bool) -> None:
        if not is_single_run:
            program = lower_to_gathers(program, set().union(*find_trace_loops(program).values()))
        super().__init__(program)
        self._program, operations = program, program.get_operations(PER_RUN)
        self.slot_indices: dict[Hashable, int] = {}
        if is_single_run:
            reads = [node for node in operations if node.op is Op.READ_REGISTER]
            stages = [Stage(False, reads, [node for node in operations if node.op is not Op.READ_REGISTER])]
        else:
            stages = schedule_stages(operations)
        self._spilled = {node for stage in stages for node in stage.inputs}

        self.emit_operations(program.get_operations(INVARIANT))
        with self.emit_range_loop(0, "%runs", "%block_size") as self._first_run:
            remaining = self.emit_integer(Op.SUBTRACT, "%runs", self._first_run)
            self._run_count = (
                "1" if is_single_run else self.emit_extremum(Op.MIN, remaining, "%block_size", "int64")
            )
            self._emit_register_copies(is_write_back=False)
            self._emit_row_addresses(
                dict.fromkeys(node.array for node in operations if node.op is Op.ADDRESS)
            )
            with self.emit_range_loop(0, self.emit_integer(Op.ADD, "%checkpoint_count", 1)) as checkpoint:
                with self.emit_range_loop(
                    *self.emit_fields("%stops", checkpoint, "i64", "i64")
                ) as self.step_index:
                    self._emit_step(stages)
                self._emit_register_copies(is_write_back=True)
                self._emit_checkpoint(checkpoint)

    def format_module(self) -> str:
        body = *self.allocations, *self.lines, "ret void"
        return "\n".join([*sorted(self.declarations), _SIGNATURE, "{", *body, "}"])

    def _get_slot_index(self, key: Hashable) -> int:
        return MAX_BLOCK_SIZE * self.slot_indices.setdefault(key, len(self.slot_indices))

    def _emit_slot_address(self, key: Hashable) -> str:
        """Return a pointer to the current run's entry in the slot of a node, a register or another key."""
        if isinstance(key, Node) and key.op in (Op.READ_REGISTER, Op.WRITE_REGISTER):
            key = key.array, key.literal
        return self.emit_offset(self.emit_offset("%slots", self._index_in_block), self._get_slot_index(key))

    @contextmanager
    def _emit_block_loop(self, run_count: str, width: int = 1) -> Iterator[None]:
        with self.emit_range_loop(0, run_count, width) as self._index_in_block:
            self.run_index = self.emit_integer(Op.ADD, self._first_run, self._index_in_block)
            with self.use_width(width):
                yield

    def _emit_register_copies(self, is_write_back: bool) -> None:
        with self._emit_block_loop(self._run_count):
            for (array, index), dtype in self._program.registers.items():
                pointers = self.emit_address(array, str(index)), self._emit_slot_address((array, index))
                source, target = pointers[::-1] if is_write_back else pointers
                self.emit_store(self.emit_load(source, dtype), target, dtype)

    def _emit_row_addresses(self, arrays: Iterable[str]) -> None:
        """Spill each run's pointers to ``arrays``. Inactive lanes point to dummy slots."""
        with self._emit_block_loop(str(MAX_BLOCK_SIZE)):
            is_active = self.emit_integer(Op.LESS, self._index_in_block, self._run_count)
            self.emit_store(
                self.emit_conversion("sext", is_active, "bool", "int64"), self._emit_slot_address("mask")
            )
            for array in arrays:
                keys = ((self.array_specs[array].dtype, k) for k in range(OFFSET_LIMIT // MAX_BLOCK_SIZE + 1))
                pointers = (
                    self.emit_row_address(array),
                    self.emit_offset("%slots", min(map(self._get_slot_index, keys))),
                )
                row, dummy = (self.emit(f"ptrtoint ptr {pointer} to i64") for pointer in pointers)
                self.emit_store(
                    self.emit_select(is_active, row, dummy, "int64"), self._emit_slot_address(("row", array))
                )

    def _emit_step(self, stages: list[Stage]) -> None:
        for node in self._program.get_operations(PER_STEP):
            if node.op is Op.STEP_INDEX:
                self.set_value(node, self.step_index)
            else:
                self.emit_operations([node])
        for stage in stages:
            with self._emit_block_loop(self._run_count, VECTOR_WIDTH if stage.is_across_runs else 1):
                for node in stage.inputs:
                    self._emit_reload(node)
                for operation in stage.operations:
                    self._emit_staged_operation(operation)
                    for node in filter(self._spilled.__contains__, operation.walk()):
                        self._emit_spill(node, self.get_value(node))

    def _emit_spill(self, node: Node, value: str) -> None:
        if node.dtype == "bool":
            value = self.emit_conversion("sext", value, "bool", "int64")
        self.emit_store(value, self._emit_slot_address(node), node.dtype.replace("bool", "int64"))

    def _emit_reload(self, node: Node) -> None:
        value = self.emit_load(self._emit_slot_address(node), node.dtype.replace("bool", "int64"))
        self.set_value(node, self.emit_integer(Op.NOT_EQUAL, value, 0) if node.dtype == "bool" else value)

    def _emit_staged_operation(self, node: Node) -> None:
        match node.op:
            case Op.WRITE_REGISTER:
                self._emit_spill(node, self.get_value(node.args[0]))
            case Op.ADDRESS:
                address = self.emit_load(self._emit_slot_address(("row", node.array)))
                item_size = np.dtype(self.array_specs[node.array].dtype).itemsize
                for base in node.args:
                    offset = self.emit_integer(Op.MULTIPLY, self.get_value(base), item_size)
                    offset = self.emit_integer(
                        Op.AND, offset, self.emit_load(self._emit_slot_address("mask"))
                    )
                    address = self.emit_integer(Op.ADD, address, offset)
                self.set_value(node, address)
            case Op.GATHER:
                offsets = [entry.literal for entry in node.body]
                vectors = emit_gather(
                    self, self._emit_pointers(node), offsets, self.array_specs[node.array].dtype
                )
                for entry in node.body:
                    self.set_value(entry, vectors[entry.literal])
            case Op.SCATTER:
                vectors = dict(zip(node.literal, map(self.get_value, node.args[1:]), strict=True))
                emit_scatter(self, self._emit_pointers(node), vectors, self.array_specs[node.array].dtype)
            case _:
                self.emit_operations([node])

    def _emit_pointers(self, access: Node) -> list[str]:
        """The loads are volatile, or LLVM would replace them with slower extractions from a vector."""
        slot = self._emit_slot_address(access.args[0])
        return [
            self.emit(f"load volatile ptr, ptr {self.emit_offset(slot, lane)}")
            for lane in range(VECTOR_WIDTH)
        ]

    def _emit_checkpoint(self, checkpoint: str) -> None:
        self.declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        is_recorded = self.emit_integer(Op.LESS, checkpoint, "%checkpoint_count")
        with self.emit_if(is_recorded), self.emit_range_loop(0, "%record_count") as record:
            source, source_stride, history, history_stride, length = self.emit_fields(
                "%records", self.emit_integer(Op.MULTIPLY, record, 5), "ptr", "i64", "ptr", "i64", "i64"
            )
            history = self.emit_offset(history, self.emit_integer(Op.MULTIPLY, checkpoint, length))
            byte_count = self.emit_integer(Op.MULTIPLY, length, 8)
            with self._emit_block_loop(self._run_count):
                target = self.emit_offset(
                    history, self.emit_integer(Op.MULTIPLY, self.run_index, history_stride)
                )
                row = self.emit_offset(source, self.emit_integer(Op.MULTIPLY, self.run_index, source_stride))
                self.lines.append(
                    f"call void @llvm.memcpy.p0.p0.i64(ptr {target}, ptr {row}, i64 {byte_count}, i1 0)"
                )
