"""Three executors of one program, and the choice between them."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pkgutil import resolve_name
from types import ModuleType
from typing import Literal

import numpy as np

from acbook._arrays import to_host
from acbook._compiler.backends.base import Executor
from acbook._compiler.ir.builder import build_program
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import NamedArrays, Program, infer_array_specs
from acbook._compiler.tracing.loops import ArrayRef, reduce_sum
from acbook._compiler.tracing.scalar import apply_op
from acbook.models.validation import Array, validate_option

Backend = Literal["auto", "numpy", "numba", "cupy"]
_EXECUTOR_PATHS = {
    "numpy": "numpy:NumpyExecutor",
    "numba": "llvm.executor:LLVMExecutor",
    "cupy": "cuda.executor:CudaExecutor",
}
#: A job that NumPy finishes sooner than this is not compiled.
MIN_COMPILED_SECONDS = 0.005
#: The time to import CuPy, create a context and compile the first kernels.
GPU_STARTUP_SECONDS = 2.0


@cache
def get_executor_class(backend: str) -> type[Executor]:
    return resolve_name(f"{__name__}.{_EXECUTOR_PATHS[backend]}")


def _run_probe_kernel(backend: str) -> Array:
    arrays: NamedArrays = {
        "x": np.linspace(-1, 1, 33).reshape(3, 11),
        "word": np.arange(3, dtype=np.uint64)[:, None],
    }

    def take_step() -> None:
        x, word = ArrayRef("x"), ArrayRef("word")
        word[0] = word[0] * 0x9E3779B97F4A7C15 + 1
        total = reduce_sum(11, lambda k: apply_op(Op.EXP, x[k] * 1.1))
        x[(word[0] >> 61).astype(np.int64)] = apply_op(Op.LOG, total)

    trace = build_program(take_step, infer_array_specs({}, arrays))
    executor = get_executor_class(backend)(trace.program, trace.constant_arrays, arrays)
    executor.advance({}, 3)
    return to_host(executor.read("x"))


def _compare_with_numpy(backend: str) -> None:
    actual, expected = _run_probe_kernel(backend), _run_probe_kernel("numpy")
    if not np.allclose(actual, expected, rtol=1e-12, atol=0):
        raise ArithmeticError(f"its probe kernel differs from NumPy by {abs(actual - expected).max():g}")


@cache
def probe_backend(backend: str) -> BaseException | None:
    """Return the exception that a small kernel raises on ``backend``, or ``None`` if it agrees with NumPy."""
    # A keyboard interrupt reaches only the main thread, so it cannot leave a library half imported.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_compare_with_numpy, backend).exception()


def select_array_backend(backend: str, xp: ModuleType) -> str:
    """Validate a named backend, or resolve ``"auto"`` for repeated calls on arrays of the module ``xp``."""
    if backend == "auto":
        backend = "cupy" if xp is not np else "numpy" if probe_backend("numba") else "numba"
    return _validate_backend(backend)


def select_backend(backend: str, program: Program, runs: int, steps: int, byte_count: int = 0) -> str:
    """Validate a named backend, or resolve ``"auto"`` to the one with the least estimated time."""
    if backend != "auto":
        return _validate_backend(backend)

    def estimate_seconds(name: str) -> float:
        return get_executor_class(name).estimate_seconds(program, runs, steps, byte_count)

    if estimate_seconds("numpy") < MIN_COMPILED_SECONDS:
        return "numpy"
    cpu_backend = "numpy" if probe_backend("numba") else "numba"
    cpu_seconds = estimate_seconds(cpu_backend)
    if f"{__name__}.cuda.executor" not in sys.modules:
        cpu_seconds -= GPU_STARTUP_SECONDS
    is_gpu_faster = cpu_seconds > 0 and not probe_backend("cupy") and estimate_seconds("cupy") < cpu_seconds
    return "cupy" if is_gpu_faster else cpu_backend


def _validate_backend(backend: str) -> str:
    validate_option("backend", backend, "auto", *_EXECUTOR_PATHS)
    if backend == "numpy" or not (error := probe_backend(backend)):
        return backend
    if isinstance(error, ImportError):
        command = f'In the acbook directory, run: pip install ".[{backend}]"'
        raise ImportError(f"backend={backend!r} is not installed ({error}). {command}") from error
    requirement = " It needs an NVIDIA GPU and its driver." if backend == "cupy" else ""
    raise RuntimeError(
        f"backend={backend!r} does not work here: {error}.{requirement} Use 'auto'."
    ) from error
