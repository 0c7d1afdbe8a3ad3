"""Array code that is written once for NumPy and CuPy."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from acbook.models.validation import Array, to_float_array

TRANSFER_CHUNK_LENGTH = 2**19  # entries


def get_array_module(*arrays: object) -> ModuleType:
    """Return ``cupy`` if one of ``arrays`` is a CuPy array, and otherwise ``numpy``."""
    cupy = sys.modules.get("cupy")
    return cupy.get_array_module(*arrays) if cupy else np


def to_host[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """Return ``array`` as a NumPy array, copying it only if it is on the GPU."""
    xp = get_array_module(array)
    if xp is np:
        return array
    if array.size <= TRANSFER_CHUNK_LENGTH:
        return xp.asnumpy(array)
    # Page faults in the new array take 20 times as long as a pinned transfer, so threads share them.
    source, target = array.ravel(), np.empty(array.size, array.dtype)
    xp.cuda.get_current_stream().synchronize()

    def copy_chunk(start: int) -> None:
        chunk = source[start : start + TRANSFER_CHUNK_LENGTH]
        pinned = import_module("cupyx").empty_pinned(chunk.shape, chunk.dtype)
        target[start : start + len(chunk)] = xp.asnumpy(chunk, out=pinned)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy_chunk, range(0, array.size, TRANSFER_CHUNK_LENGTH)))
    return target.reshape(array.shape)


def move_array[T: np.generic](array: NDArray[T], xp: ModuleType) -> NDArray[T]:
    """Return ``array`` as an array of the module ``xp``, copying it only if it is on the other device."""
    return to_host(array) if xp is np else xp.asarray(array)


def to_array(name: str, value: object, xp: ModuleType) -> Array:
    """Return the argument ``name`` as a float64 array of the module ``xp``. It may be ``value`` itself."""
    if getattr(value, "dtype", None) != np.float64 or np.ma.isMaskedArray(value):
        value = to_float_array(name, value) if get_array_module(value) is np else value
    return xp.asarray(value, dtype=np.float64)
