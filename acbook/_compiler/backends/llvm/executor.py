"""Lay out arrays for a compiled CPU kernel, and call it."""

import ctypes
import math
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from acbook._compiler.backends.base import Executor
from acbook._compiler.backends.llvm.emitter import CACHE_LINE_LENGTH, round_to_cache_lines
from acbook._compiler.backends.llvm.jit import compile_module
from acbook._compiler.backends.llvm.kernel import MAX_BLOCK_SIZE, VECTOR_WIDTH, KernelEmitter
from acbook._compiler.backends.llvm.sparse_traces import create_full_worklist, find_trace_loops
from acbook._compiler.ir.program import NamedArrays, Program

LARGE_RUN_BYTES = 100_000
_COMPILE_LOCK = threading.Lock()


class Kernel:
    def __init__(self, program: Program, is_single_run: bool) -> None:
        emitter = KernelEmitter(program, is_single_run)
        self.slot_count = len(emitter.slot_indices)
        self.line_counts, self.padded_arrays = emitter.line_counts, emitter.padded_arrays
        self._engine = compile_module(emitter.format_module())
        self.function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)(
            self._engine.get_function_address("kernel")
        )


get_kernel = lru_cache(256)(Kernel)


def _allocate_aligned_buffer(length: int, dtype: np.dtype) -> NDArray[np.generic]:
    """Return zeros that start a cache line, with margins against false sharing between threads."""
    buffer = np.zeros(length + 5 * CACHE_LINE_LENGTH, dtype)
    return buffer[-buffer.ctypes.data // 8 % CACHE_LINE_LENGTH + 2 * CACHE_LINE_LENGTH :][:length]


def _align_rows(array: NDArray[np.generic], is_padded: bool) -> NDArray[np.generic]:
    """Return an aligned copy of a per-run array, or the array itself if it is large and needs no padding."""
    if not is_padded and array.nbytes > 4096 and array.flags.c_contiguous:
        return array
    runs, length = array.shape
    stride = round_to_cache_lines(length) if is_padded else length
    copy = _allocate_aligned_buffer(runs * stride, array.dtype).reshape(runs, stride)[:, :length]
    copy[...] = array
    return copy


def _get_address_and_stride(array: NDArray[np.generic]) -> tuple[int, int]:
    """The stride is that of the first axis, in entries."""
    assert (array[:1] if array.ndim > 1 else array).flags.c_contiguous
    return array.ctypes.data, array.strides[0] // array.itemsize


class LLVMExecutor(Executor):
    operations_per_call = 1e9

    @staticmethod
    def get_thread_count() -> int:
        """Follow ``numba.set_num_threads``, or else ``NUMBA_NUM_THREADS``, or else use every core."""
        with suppress(KeyError, AttributeError, ValueError):
            sys.modules["numba"].threading_layer()  # raises unless Numba has started its threads
            return sys.modules["numba"].get_num_threads()
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return int(os.environ.get("NUMBA_NUM_THREADS") or core_count or 1)

    @classmethod
    def get_batch_size(cls, program: Program, runs: int, steps: int) -> int:
        """A small batch takes many steps a call, and each call must reload every block into the cache."""
        block_count = cls.operations_per_call // (MAX_BLOCK_SIZE * program.cost * max(steps, 1))
        return MAX_BLOCK_SIZE * int(np.clip(block_count, 1, 16))

    @classmethod
    def estimate_seconds(cls, program: Program, runs: int, steps: int, byte_count: int) -> float:
        """A sparse trace is assumed to have 100 nonzero entries."""
        cost = program.cost - sum((loop.literal - 100) * len(loop.body) for loop in find_trace_loops(program))
        runs_per_thread = max(runs / cls.get_thread_count(), min(runs, VECTOR_WIDTH))
        return byte_count / 3e9 + steps * runs_per_thread * cost / 1e10

    def __init__(self, program: Program, shared_arrays: NamedArrays, per_run_arrays: NamedArrays) -> None:
        super().__init__(program, shared_arrays, per_run_arrays)
        with _COMPILE_LOCK:
            self._kernel = kernel = get_kernel(program, self.runs == 1)
        for name, line_count in kernel.line_counts.items():
            self.per_run_arrays[name] = np.tile(create_full_worklist(line_count), (self.runs, 1))
        for name, array in self.per_run_arrays.items():
            self.per_run_arrays[name] = _align_rows(array, name in kernel.padded_arrays)
        run_bytes = sum(array[0].nbytes for array in self.per_run_arrays.values())
        is_cache_bound = kernel.padded_arrays or run_bytes > LARGE_RUN_BYTES
        block_count = math.ceil(self.runs / (MAX_BLOCK_SIZE // 2 if is_cache_bound else MAX_BLOCK_SIZE))
        self._block_size = VECTOR_WIDTH * math.ceil(self.runs / (block_count * VECTOR_WIDTH))
        self._slots = _allocate_aligned_buffer(MAX_BLOCK_SIZE * kernel.slot_count, np.dtype(float))

    def advance(
        self,
        updated_arrays: NamedArrays,
        steps: int,
        stops: Sequence[int] = (),
        history: NamedArrays | None = None,
    ) -> None:
        self.shared_arrays |= updated_arrays
        arrays = self.shared_arrays | self.per_run_arrays
        names = *self.program.arrays, *self._kernel.line_counts
        addresses = np.array([_get_address_and_stride(arrays[name]) for name in names], np.int64)
        records = np.array(
            [
                (*_get_address_and_stride(arrays[name]), *_get_address_and_stride(target), target.shape[2])
                for name, target in (history or {}).items()
            ],
            np.int64,
        )
        bounds = np.array([0, *stops, steps], np.int64)
        self._kernel.function(
            *(addresses.ctypes.data, self._slots.ctypes.data, self.runs, self._block_size),
            *(bounds.ctypes.data, len(stops), records.ctypes.data, len(records)),
        )
