"""Launch a CUDA kernel on arrays that stay on the device."""

import math
from functools import lru_cache

import cupy
import numpy as np

from acbook._compiler.backends.base import Executor
from acbook._compiler.backends.cuda.emitter import WARP_SIZE, CudaEmitter, plan_layout
from acbook._compiler.ir.program import NamedArrays, Program


@lru_cache(256)
def get_kernel(program: Program) -> tuple[cupy.RawKernel, int]:
    """Return the kernel, and its number of threads for each run."""
    emitter = CudaEmitter(program)
    return cupy.RawKernel(emitter.format_kernel(), "kernel"), emitter.lane_count


class CudaExecutor(Executor):
    xp = cupy
    operations_per_call = 1e11

    @classmethod
    def estimate_seconds(cls, program: Program, runs: int, steps: int, byte_count: int) -> float:
        """The constants were fitted on an H200, and are scaled by the device's float64 throughput."""
        device = cupy.cuda.Device()
        if byte_count > (device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()) / 2:
            return math.inf
        lane_count, shared_lengths = plan_layout(program)
        float64_units = (
            device.attributes["MultiProcessorCount"] / device.attributes["SingleToDoublePrecisionPerfRatio"]
        )
        operations_per_second = float64_units * (3e10 if shared_lengths else 1e10)
        step_latency = 5e-9 * (len(program.operations) + program.cost / lane_count) / 2
        return (
            5e-3 + byte_count / 2e10 + steps * max(step_latency, runs * program.cost / operations_per_second)
        )

    def __init__(self, program: Program, shared_arrays: NamedArrays, per_run_arrays: NamedArrays) -> None:
        per_run_arrays = {name: cupy.ascontiguousarray(cupy.asarray(x)) for name, x in per_run_arrays.items()}
        super().__init__(program, shared_arrays, per_run_arrays)
        self._kernel, self._lane_count = get_kernel(program)

    def update_shared_arrays(self, arrays: NamedArrays) -> None:
        """Wait for earlier calls first, so that a keyboard interrupt finds at most one in the queue."""
        cupy.cuda.get_current_stream().synchronize()
        super().update_shared_arrays(arrays)

    def run_steps(self, begin: int, end: int) -> None:
        arguments = [*np.array([begin, end, self.runs], np.int64)]
        for name in self.program.arrays:
            array = self.per_run_arrays.get(name)
            arguments += (
                (self.shared_arrays[name], np.int64(0))
                if array is None
                else (array, np.int64(array.shape[1]))
            )
        self._kernel((math.ceil(self.runs * self._lane_count / WARP_SIZE),), (WARP_SIZE,), tuple(arguments))
