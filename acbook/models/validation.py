"""Convert arguments to float64 arrays and numbers, or raise an error that names the invalid entry."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from acbook import limits

Array = NDArray[np.float64]
Indices = NDArray[np.signedinteger]
Mask = NDArray[np.bool_]
type Matrix = ArrayLike | sparse.sparray | sparse.spmatrix
Shape = tuple[int | None, ...]

SUM_TOLERANCE = 1e-5  # covers rows normalised in float32; accepted rows are renormalised in float64
MAX_STEPS = 10**13
DIVERGENCE_THRESHOLD = 1e100  # a run has diverged if a parameter is NaN or at least this in magnitude


class NoAnswer(ValueError):
    """The input is valid, but the quantity asked for does not exist, or exceeds a limit."""


def require_memory(description: str, n_bytes: float) -> None:
    """Refuse, before allocating, a request that needs more than ``limits.MAX_MEMORY_BYTES`` bytes."""
    if n_bytes > limits.MAX_MEMORY_BYTES:
        raise NoAnswer(
            f"{description} would need {n_bytes / 2**30:,.1f} GiB of memory; the limit is "
            f"{limits.MAX_MEMORY_BYTES / 2**30:g} GiB (acbook.limits.MAX_MEMORY_BYTES)."
        )


def format_entry(name: str, index: Iterable[int | np.integer]) -> str:
    """The text ``name[i, j]``, for messages."""
    subscript = ", ".join(map(str, index))
    return f"{name}[{subscript}]" if subscript else name


def raise_on_invalid_entry(
    name: str, array: np.ndarray, invalid: Mask | np.bool_, requirement: str, error: type = ValueError
) -> None:
    """Raise on the first entry of ``array`` that the mask ``invalid`` marks."""
    if invalid.any():
        index = np.unravel_index(np.argmax(invalid), array.shape)
        raise error(f"{format_entry(name, index)} is {array[index]:g}; {requirement}.")


def to_float_array(name: str, value: Any) -> Array:
    """A dense float64 copy of ``value``, whose entries may still be infinite or NaN."""
    if sparse.issparse(value):
        require_memory(f"{name} as a dense array", 8 * math.prod(value.shape))
        value = value.toarray()
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them in.")
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO" or value is None:
            raise TypeError
        return array.astype(np.float64, order="C")  # objects such as fractions convert too
    except TypeError:
        raise TypeError(f"{name} must be an array of real numbers; got {value!r:.80}.") from None
    except ValueError:
        raise ValueError(f"{name} must be an array of real numbers, with rows of equal length.") from None


def to_finite_array(name: str, value: object, shape: Shape | None = None) -> Array:
    """A finite float64 copy of ``value``. ``None`` in ``shape`` stands for any length."""
    array = to_float_array(name, value)
    if shape is not None and (
        array.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape {str(shape).replace('None', 'any')}; got {array.shape}.")
    raise_on_invalid_entry(name, array, ~np.isfinite(array), "every entry must be finite")
    return array


def broadcast_batch_shapes(*vectors: Array) -> tuple[int, ...]:
    """The batch axes of theta and the critic's state, broadcast."""
    shapes = [vector.shape[:-1] for vector in vectors]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"The batch axes of theta, w and memory must broadcast; got {listed}.") from None


def require_single_vector(name: str, vector: Array) -> Array:
    """``vector``, unless it has batch axes."""
    if vector.ndim > 1:
        raise ValueError(f"{name} must be one vector here, not a batch; got shape {vector.shape}.")
    return vector


def validate_number(name: str, value: object, high: float = np.inf) -> float:
    """One finite number from 0 to ``high``."""
    if type(value) is float and 0 <= value < high:
        return value
    value = to_finite_array(name, value, ())
    raise_on_invalid_entry(name, value, (value < 0) | (value > high), f"it must lie in [0, {high:g}]")
    return float(value)


def validate_threshold(name: str, value: object) -> float:
    """A clipping threshold, which may be infinite."""
    return np.inf if isinstance(value, float) and value == np.inf else validate_number(name, value)


def validate_seed(seed: object) -> int:
    return validate_integer("seed", seed, 0, 2**128)


def validate_option(name: str, value: object, *options: str) -> str:
    """``value``, if it is one of the named options."""
    if not (isinstance(value, str) and value in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r:.80}.")
    return value


def validate_integer(name: str, value: object, minimum: int, maximum: int = MAX_STEPS) -> int:
    """``value`` as an int. A float such as 1e6 is accepted if it has no fractional part."""
    value = value.item() if isinstance(value, np.generic) else value
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not minimum <= value <= maximum
        or value % 1
    ):
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum:,}; got {value!r}.")
    return int(value)


def validate_distribution(name: str, value: object, shape: Shape | None) -> Array:
    """Probabilities that sum to 1 along the last axis."""
    array = to_finite_array(name, value, shape)
    raise_on_invalid_entry(name, array, array < 0, "probabilities cannot be negative")
    sums = array.sum(axis=-1)
    raise_on_invalid_entry(
        f"The sum of {name}", sums, abs(sums - 1) > SUM_TOLERANCE, "probabilities must sum to 1"
    )
    return array / sums[..., None]


def to_terminal_mask(terminal: Any, S: int, end_appended: bool = False) -> Mask:
    """The terminal states, given as indices, or as booleans that may omit the appended state."""
    listed = np.atleast_1d(
        [] if terminal is None else sorted(terminal) if type(terminal) is set else terminal
    )
    if listed.dtype == bool and listed.shape in ((S,), (S - end_appended,)):
        listed = np.flatnonzero(listed)
    elif listed.ndim > 1 or (listed.size and listed.dtype.kind not in "iu"):
        raise ValueError(f"terminal must list state indices, or be {S} booleans; got {terminal!r:.80}.")
    elif len(listed) in (S, S - end_appended) and len(listed) > 2 and listed.max() <= 1:
        raise ValueError("terminal looks like a mask of 0s and 1s; pass booleans, or state indices.")
    raise_on_invalid_entry("terminal", listed, (listed < 0) | (listed >= S), f"states are in [0, {S - 1}]")
    mask = np.isin(np.arange(S), listed)
    mask[-1] |= end_appended
    if mask.all():
        raise ValueError("terminal lists every state; at least one must not be terminal.")
    return mask


def make_read_only[T: np.ndarray](array: T) -> T:
    """Clear the writeable flag of an array that the package owns."""
    array.flags.writeable = False
    return array


class Immutable:
    """An object whose attributes and arrays are read-only, also after copying or pickling."""

    _mutation_hint = "build a new one"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{self} is immutable; to change {name}, {self._mutation_hint}.")

    def __setstate__(self, state: dict[str, object]) -> None:
        self._set_attributes(**state)

    def _set_attributes(self, **attributes: Any) -> None:
        for value in attributes.values():
            if sparse.issparse(value):
                value = value.data, value.indices, value.indptr
            is_array_tuple = isinstance(value, tuple) and value and isinstance(value[0], np.ndarray)
            for part in value if is_array_tuple else (value,):
                if isinstance(part, np.ndarray):
                    make_read_only(part)
        vars(self).update(attributes)
