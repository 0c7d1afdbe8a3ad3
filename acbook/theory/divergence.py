"""Let a batch of simulated runs be scored although some of them diverged."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import cast

import numpy as np

from acbook.models.validation import DIVERGENCE_THRESHOLD, Array, Mask, to_float_array


def mask_diverged_runs[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make ``function`` return NaN for each batch member whose ``theta``, ``w`` or ``gain`` diverged.

    Such a member is evaluated at another member's values, and its result is then overwritten. The result is
    an array or a tuple of arrays with the batch axes first, or an object that reads ``_diverged``.
    """
    positions = {name: index for index, name in enumerate(inspect.signature(function).parameters)}

    @wraps(function)
    def call_with_mask(*args: P.args, **kwargs: P.kwargs) -> T:
        positional, masks = list(args), []
        for name in ("theta", "w", "gain"):
            is_positional = positions.get(name, len(args)) < len(args)
            value = args[positions[name]] if is_positional else kwargs.get(name)
            if value is None:
                continue
            vectors = to_float_array(name, value)
            vectors = vectors[..., None] if name == "gain" else vectors
            if vectors.ndim < 2:  # not a batch, so a NaN is an error
                continue
            diverged = ~(abs(vectors) <= DIVERGENCE_THRESHOLD).all(axis=-1)
            masks.append(diverged[..., None])
            if diverged.any():
                vectors[diverged] = 0 if diverged.all() else vectors[~diverged][0]
                if is_positional:
                    positional[positions[name]] = vectors
                else:
                    kwargs[name] = vectors[..., 0] if name == "gain" else vectors
        result = cast(Callable[..., T], function)(*positional, **kwargs)
        if not any(mask.any() for mask in masks):
            return result
        return _mask_result(result, np.any(np.broadcast_arrays(*masks), axis=0)[..., 0])

    return call_with_mask


def _mask_result[T](result: T, diverged: Mask) -> T:
    if isinstance(result, tuple):
        return cast(T, tuple(_mask_result(part, diverged) for part in result))
    if isinstance(result, np.ndarray):
        return cast(T, fill_with_nan(result, diverged, result.ndim - diverged.ndim))
    vars(result)["_diverged"] = diverged
    return result


def fill_with_nan(x: Array, diverged: Mask, core_ndim: int) -> Array:
    """``x`` with NaN in the batch members that ``diverged`` marks. Each member has ``core_ndim`` axes."""
    return np.where(diverged.reshape(diverged.shape + (1,) * core_ndim), np.nan, x) if diverged.any() else x
