"""NumPy's functions other than ufuncs, on symbolic values."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

import numpy as np

from acbook._compiler.errors import raise_rule_error
from acbook._compiler.tracing.elementwise import Operand, apply_elementwise
from acbook._compiler.tracing.loops import MAX_UNROLLED_LENGTH, reduce_max, reduce_sum
from acbook._compiler.tracing.scalar import Scalar, ScalarLike, apply_ufunc, get_zero, select, to_scalar
from acbook._compiler.tracing.vector import Value, Vector

#: The most entries that a Python loop or an index array may expand to.
MAX_EXPANDED_LENGTH = 64


def validate_expanded_length(length: int) -> int:
    if length > MAX_EXPANDED_LENGTH:
        raise_rule_error(
            f"Iteration, index arrays, argmax and argmin take at most {MAX_EXPANDED_LENGTH} entries; got "
            f"{length}. Use whole vectors, with np.where and np.sum."
        )
    return length


def _list_entries(x: Value) -> list[Scalar]:
    return (
        [x.get_entry(k) for k in range(validate_expanded_length(x.length))] if isinstance(x, Vector) else [x]
    )


def _compute_sum(x: Value) -> Scalar:
    x = x.astype("int64") if x.dtype == "bool" else x
    if not isinstance(x, Vector):
        return x
    if x.is_sparse:
        return reduce(add, (reduce_sum(update.width, update.get_entry) for update in x.updates), get_zero())
    return reduce_sum(x.length, x.get_entry)


def _get_size(x: Value) -> int:
    return x.length if isinstance(x, Vector) else 1


def _compute_mean(x: Value) -> Scalar:
    return _compute_sum(x) / _get_size(x)


def _sum_squares(x: Value) -> Scalar:
    return _compute_sum(apply_elementwise(np.square, x.astype(float)))


def _compute_variance(x: Value, *, ddof: int = 0) -> Scalar:
    return _sum_squares(apply_elementwise(np.subtract, x, _compute_mean(x))) / max(_get_size(x) - ddof, 0)


def _compute_dot(x: Operand, y: Operand) -> Scalar:
    if not (isinstance(x, Vector) and isinstance(y, Vector) and x.length == y.length):
        shapes = " and ".join(str(getattr(v, "shape", ())) for v in (x, y))
        raise_rule_error(f"@ requires two vectors of equal length; got shapes {shapes}.")
    product = apply_elementwise(np.multiply, x, y)
    return _compute_sum(product) > 0 if product.dtype == "bool" else _compute_sum(product)


def _count_matches(comparison: np.ufunc, *operands: Operand) -> Scalar:
    return _compute_sum(apply_elementwise(comparison, *operands))


def _compute_max(x: Value) -> Scalar:
    if not isinstance(x, Vector) or x.length <= MAX_UNROLLED_LENGTH:
        return reduce(partial(apply_ufunc, np.maximum), _list_entries(x))
    if x.dtype != "float64" or x.get_entry(0).tangent:
        raise_rule_error(
            f"np.max and np.min of more than {MAX_UNROLLED_LENGTH} entries require floats that do not depend "
            "on the step sizes."
        )
    return select(_count_matches(np.isnan, x) > 0, np.nan, reduce_max(x.length, x.get_entry))


def _find_argmax(x: Value) -> Scalar:
    """Return the index of the first NaN, or else of the first maximum."""
    (maximum, *entries), index = _list_entries(x), to_scalar(0)
    for k, entry in enumerate(entries, 1):
        is_greater = ~(entry <= maximum) & ~apply_ufunc(np.isnan, 1.0 * maximum)
        maximum, index = select(is_greater, entry, maximum), select(is_greater, k, index)
    return index


def _clip_values(
    a: Operand, a_min: Operand | None = None, a_max: Operand | None = None, **bounds: Operand
) -> Value:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    if bounds:
        raise TypeError(f"Unsupported options: {', '.join(bounds)}.")
    if low is not None and high is not None:
        return apply_elementwise(np.clip, a, low, high)
    if low is not None:
        return apply_elementwise(np.maximum, a, low)
    return apply_elementwise(np.positive, a) if high is None else apply_elementwise(np.minimum, a, high)


def _fill_like(fill: ScalarLike, x: Value) -> Value:
    value = to_scalar(fill, x.dtype)
    if not isinstance(x, Vector):
        return value
    return Vector(x.length, None if fill == 0 and x.dtype == "float64" else lambda _: value)


FUNCTIONS: dict[Callable[..., object], Callable[..., Value]] = {
    np.where: lambda condition, x, y: apply_elementwise(np.where, condition, x, y),
    np.clip: _clip_values,
    np.sum: _compute_sum,
    np.mean: _compute_mean,
    np.var: _compute_variance,
    np.std: lambda x, *, ddof=0: np.sqrt(_compute_variance(x, ddof=ddof)),
    np.dot: _compute_dot,
    np.max: _compute_max,
    np.min: lambda x: -_compute_max(apply_elementwise(np.negative, x)),
    np.argmax: _find_argmax,
    np.argmin: lambda x: _find_argmax(apply_elementwise(np.negative, x)),
    np.any: lambda x: _count_matches(np.not_equal, x, 0) > 0,
    np.all: lambda x: _count_matches(np.equal, x, 0) == 0,
    np.linalg.norm: lambda x: np.sqrt(_sum_squares(x)),
    np.copy: lambda x: x,
    np.zeros_like: partial(_fill_like, 0),
    np.ones_like: partial(_fill_like, 1),
}
