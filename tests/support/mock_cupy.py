"""A mock of CuPy that needs no GPU. Kernels are compiled with g++ and run warp by warp.

As in CuPy, a device array neither mixes with a NumPy array nor converts to one implicitly.
"""

import ctypes
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.lib.mixins import NDArrayOperatorsMixin

from acbook._compiler import backends

MAX_ARGUMENT_COUNT = 128
# A warp's threads are coroutines. Each runs until its next barrier, which exposes a missing one.
WARP_EMULATOR = """
#include <math.h>
#include <ucontext.h>
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
static struct { unsigned x; } blockIdx, threadIdx;
static ucontext_t scheduler, contexts[32];
static char stacks[32][1 << 17];
static int running_count;
static void (*kernel_pointer)(...);
static long long* arguments;
static void __syncwarp() { swapcontext(&contexts[threadIdx.x], &scheduler); }
template <class T> T __shfl_xor_sync(unsigned, T value, int bit) {
  static T values[32];
  values[threadIdx.x] = value;
  __syncwarp();
  value = values[threadIdx.x ^ bit];
  __syncwarp();
  return value;
}
static void run_thread() {
  kernel_pointer(ARGUMENTS);
  running_count--;
  for (;;) __syncwarp();
}
extern "C" void launch_kernel(void (*kernel)(...), unsigned block_count, long long* values) {
  kernel_pointer = kernel, arguments = values;
  for (blockIdx.x = 0; blockIdx.x < block_count; blockIdx.x++) {
    for (int k = 0; k < 32; k++) {
      getcontext(&contexts[k]);
      contexts[k].uc_stack = {stacks[k], 0, sizeof stacks[k]};
      makecontext(&contexts[k], run_thread, 0);
    }
    for (running_count = 32; running_count;)
      for (int k = 0; k < 32; k++) {
        threadIdx.x = blockIdx.x % 2 ? 31 - k : k;
        swapcontext(&scheduler, &contexts[threadIdx.x]);
      }
  }
}
""".replace("ARGUMENTS", ", ".join(f"arguments[{k}]" for k in range(MAX_ARGUMENT_COUNT)))


def unwrap_arrays(value, allows_host=False):
    if isinstance(value, tuple | list):
        return type(value)(unwrap_arrays(item, allows_host) for item in value)
    if isinstance(value, np.ndarray) and not allows_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value.storage if isinstance(value, DeviceArray) else value


def wrap_arrays(value):
    if isinstance(value, tuple) and any(isinstance(item, np.ndarray) for item in value):
        return tuple(map(wrap_arrays, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def wrap_function(function, allows_host=False):
    def call_on_device(*args, **options):
        options = {name: unwrap_arrays(value) for name, value in options.items()}
        return wrap_arrays(function(*unwrap_arrays(args, allows_host), **options))

    return call_on_device


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, storage):
        self.storage = storage

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self.storage, name)
        return wrap_function(value) if callable(value) else wrap_arrays(value)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return wrap_function(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function, types, args, options):
        return wrap_function(function)(*args, **options)

    def __getitem__(self, index):
        return wrap_arrays(self.storage[unwrap_arrays(index, allows_host=True)])

    def __setitem__(self, index, value):
        self.storage[unwrap_arrays(index, allows_host=True)] = unwrap_arrays(value)

    def __len__(self):
        return len(self.storage)

    def __bool__(self):
        return bool(self.storage)

    def __int__(self):
        return int(self.storage)


class MockCupy(ModuleType):
    ndarray = DeviceArray
    cuda = SimpleNamespace(
        get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
        Device=lambda: SimpleNamespace(
            mem_info=(2**33, 2**33),
            attributes={"MultiProcessorCount": 132, "SingleToDoublePrecisionPerfRatio": 2},
        ),
    )

    def __init__(self, build_directory):
        super().__init__("cupy")
        self.build_directory, self.kernel_sources, self.downloaded_sizes = build_directory, [], []

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return wrap_function(getattr(np, name))

    def asarray(self, value, dtype=None):
        return wrap_function(np.asarray if isinstance(value, DeviceArray) else np.array, True)(value, dtype)

    def asnumpy(self, array, out=None):
        self.downloaded_sizes.append(array.size)
        return np.array(array.storage, order="C")

    def get_default_memory_pool(self):
        return SimpleNamespace(free_bytes=lambda: 0)

    def get_array_module(self, *arrays):
        return self if any(isinstance(array, DeviceArray) for array in arrays) else np

    def RawKernel(self, source, name):
        path = self.build_directory / f"{len(self.kernel_sources)}.so"
        self.kernel_sources.append(source)
        command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=WARP_EMULATOR + source, text=True, check=True)
        library = ctypes.CDLL(str(path))

        def launch_kernel(grid, block, arguments):
            assert block == (32,) and all(x.flags.c_contiguous for x in unwrap_arrays(arguments))
            words = [x.ctypes.data if x.ndim else x for x in unwrap_arrays(arguments)]
            library.launch_kernel(library[name], grid[0], (ctypes.c_int64 * MAX_ARGUMENT_COUNT)(*words))

        return launch_kernel


@pytest.fixture
def cupy(tmp_path, monkeypatch):
    """The real CuPy where it has a GPU, and otherwise the mock."""
    if not backends.probe_backend("cupy"):
        yield sys.modules["cupy"]
        return
    if sys.platform != "linux":
        pytest.skip("the mock of CuPy needs Linux and g++")
    probe_backend = backends.probe_backend
    monkeypatch.setattr(
        backends, "probe_backend", lambda name: None if name == "cupy" else probe_backend(name)
    )
    monkeypatch.setitem(sys.modules, "cupy", MockCupy(tmp_path))
    monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(empty_pinned=np.empty))
    yield sys.modules["cupy"]
    sys.modules.pop(f"{backends.__name__}.cuda.executor", None)
    backends.get_executor_class.cache_clear()
