"""Symbolic scalars, and NumPy's ufuncs on them, with NumPy's type promotion.

A scalar may have a tangent, which every operation propagates in forward mode. A vanishing step size has the
value 0 and a tangent. Comparisons break ties by the tangents, as a small positive step size would.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from acbook._compiler.errors import raise_rule_error
from acbook._compiler.ir.builder import ACTIVE_BUILDER
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import Node, get_dtype_name
from acbook._compiler.tracing.folding import emit_folded_op

DTYPES = ("bool", "int64", "uint64", "float64")


class Scalar(NDArrayOperatorsMixin):
    """An immutable symbolic number. ``tangent`` is ``None`` where it is a structural zero."""

    shape = ()

    def __init__(self, node: Node, tangent: Node | None = None) -> None:
        self.node, self.dtype = node, node.dtype
        self.tangent = None if tangent and tangent is ACTIVE_BUILDER.get().zero else tangent

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: ScalarLike, **_: object) -> Scalar:
        return apply_ufunc(ufunc, *operands)

    @property
    def is_structural_zero(self) -> bool:
        return self.node is ACTIVE_BUILDER.get().zero and not self.tangent

    def astype(self, dtype: np.dtype | type | str) -> Scalar:
        name = get_dtype_name(dtype)
        if name not in DTYPES or (self.dtype == "float64" and "int" in name):
            raise_rule_error(f"A rule cannot convert {self.dtype} to {name}.")
        return to_scalar(self, name)

    def assume_bounds(self, low: int, high: int) -> Scalar:
        """Declare, without a check, that this integer lies in ``[low, high]``."""
        self.node.bounds = low, high
        return self

    def get_tangent(self) -> Scalar:
        return Scalar(self.tangent) if self.tangent else get_zero()


ScalarLike = Scalar | float | np.generic


def get_zero() -> Scalar:
    """Return the structural zero."""
    return Scalar(ACTIVE_BUILDER.get().zero)


def to_scalar(x: ScalarLike, dtype: str | None = None) -> Scalar:
    """Convert ``x`` to ``dtype``; by default to the supported dtype of its own kind."""
    if not isinstance(x, Scalar):
        dtype = dtype or {"b": "bool", "f": "float64"}.get(np.asarray(x).dtype.kind, "int64")
        return Scalar(ACTIVE_BUILDER.get().emit_constant(x, dtype))
    if dtype is None or dtype == x.dtype:
        return x
    return x != 0 if dtype == "bool" else Scalar(emit_folded_op(Op.CAST, x.node, dtype=dtype))


def apply_op(op: Op, *operands: Scalar) -> Scalar:
    """Apply ``op`` to operands of one dtype, and the chain rule to their tangents."""
    result = Scalar(emit_folded_op(op, *[x.node for x in operands]))
    if not (operands[0].tangent or operands[-1].tangent):
        return result
    values, tangent = [Scalar(x.node) for x in operands], get_zero()
    for x, derivative in zip(operands, op.info.partials, strict=False):
        if x.tangent:
            tangent += to_scalar(derivative(*values, result), "float64") * x.get_tangent()
    return Scalar(result.node, tangent.node)


def select(condition: ScalarLike, x: ScalarLike, y: ScalarLike) -> Scalar:
    """Return ``np.where(condition, x, y)``."""
    dtype = _validate_dtype(
        "where", np.result_type(*(v.dtype if isinstance(v, Scalar) else v for v in (x, y)))
    )
    test, x, y = to_scalar(condition, "bool").node, to_scalar(x, dtype), to_scalar(y, dtype)
    if test.op is Op.CONSTANT:
        return x if test.literal else y
    value = emit_folded_op(Op.SELECT, test, x.node, y.node)
    if not (x.tangent or y.tangent):
        return Scalar(value)
    return Scalar(value, emit_folded_op(Op.SELECT, test, x.get_tangent().node, y.get_tangent().node))


def _compare_scalars(op: Op, x: Scalar, y: Scalar) -> Scalar:
    if x.dtype == "bool":
        x, y = to_scalar(x, "int64"), to_scalar(y, "int64")
    result = Scalar(emit_folded_op(op, x.node, y.node, dtype="bool"))
    if not (x.tangent or y.tangent):
        return result
    return select(
        Scalar(x.node) == Scalar(y.node), _compare_scalars(op, x.get_tangent(), y.get_tangent()), result
    )


def _apply_by_dtype(boolean_op: Op, op: Op, x: Scalar, y: Scalar) -> Scalar:
    return apply_op(boolean_op if x.dtype == "bool" else op, x, y)


def _apply_logical_op(op: Op, *operands: Scalar) -> Scalar:
    return apply_op(op, *(to_scalar(x, "bool") for x in operands))


def _compute_extremum(boolean_op: Op, op: Op, x: Scalar, y: Scalar) -> Scalar:
    if x.dtype != "float64":
        return _apply_by_dtype(boolean_op, op, x, y)
    tangent = select(x < y if op is Op.MAX else x > y, y, x).tangent
    return select(apply_ufunc(np.isnan, y), y, Scalar(emit_folded_op(op, x.node, y.node), tangent))


def _compute_absolute_value(x: Scalar) -> Scalar:
    if x.dtype != "float64":
        return x if x.dtype == "bool" else apply_op(Op.MAX, x, -x)
    return Scalar(emit_folded_op(Op.ABS, x.node), select(x < 0, -x, x).tangent)


def _compute_power(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype == "float64":
        return apply_op(Op.POWER, x, y)
    if y.node.op is not Op.CONSTANT or not 0 <= y.node.literal <= 64:
        raise_rule_error("An integer's exponent must be a constant from 0 to 64. Convert the base to float.")
    return reduce(partial(apply_op, Op.MULTIPLY), [x] * y.node.literal, to_scalar(1, x.dtype))


def _compute_fmod(x: Scalar, y: Scalar) -> Scalar:
    if y.dtype != "float64" and not (y.node.op is Op.CONSTANT and y.node.literal > 0):
        raise_rule_error("The divisor of an integer // or % must be a positive integer constant.")
    return apply_op(Op.FMOD, x, y)


def _compute_remainder(x: Scalar, y: Scalar) -> Scalar:
    """``fmod`` has the sign of ``x``, and NumPy's remainder has that of ``y``."""
    remainder = _compute_fmod(x, y)
    result = select((remainder != 0) & ((remainder < 0) != (y < 0)), remainder + y, remainder)
    return result if y.dtype == "float64" else result.assume_bounds(0, y.node.literal - 1)


def _compute_floor_quotient(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype == "float64":
        raise_rule_error("// requires integer operands. For floats write np.floor(a / b).")
    result = apply_op(Op.EXACT_QUOTIENT, x - _compute_remainder(x, y), y)
    bounds, divisor = x.node.bounds, y.node.literal
    return result.assume_bounds(bounds[0] // divisor, bounds[1] // divisor) if bounds else result


def _shift_right(x: Scalar, y: Scalar) -> Scalar:
    if y.node.op is not Op.CONSTANT or not 0 <= y.node.literal < 64:
        raise_rule_error("The shift count of >> must be a constant from 0 to 63.")
    return apply_op(Op.RIGHT_SHIFT, x, y)


#: A ufunc is lowered to its first row in the operation table, unless it is listed here.
UFUNCS: dict[np.ufunc, Callable[..., Scalar]] = {
    **{op.info.ufunc: partial(apply_op, op) for op in reversed(Op) if op.info.ufunc},
    np.add: partial(_apply_by_dtype, Op.OR, Op.ADD),
    np.multiply: partial(_apply_by_dtype, Op.AND, Op.MULTIPLY),
    np.positive: lambda x: x,
    np.square: lambda x: x * x,
    np.floor: lambda x: apply_op(Op.FLOOR, x) if x.dtype == "float64" else x,
    np.power: _compute_power,
    np.fmod: _compute_fmod,
    np.remainder: _compute_remainder,
    np.floor_divide: _compute_floor_quotient,
    np.absolute: _compute_absolute_value,
    np.sign: lambda x: select(x > 0, 1, select(x < 0, -1, abs(x))),  # 0 and NaN are unchanged
    np.maximum: partial(_compute_extremum, Op.OR, Op.MAX),
    np.minimum: partial(_compute_extremum, Op.AND, Op.MIN),
    np.less: partial(_compare_scalars, Op.LESS),
    np.less_equal: partial(_compare_scalars, Op.LESS_EQUAL),
    np.greater: lambda x, y: _compare_scalars(Op.LESS, y, x),
    np.greater_equal: lambda x, y: _compare_scalars(Op.LESS_EQUAL, y, x),
    np.equal: partial(_compare_scalars, Op.EQUAL),
    np.not_equal: partial(_compare_scalars, Op.NOT_EQUAL),
    np.isnan: lambda x: Scalar(x.node) != Scalar(x.node),
    np.isfinite: lambda x: abs(Scalar(x.node)) < np.inf,
    np.right_shift: _shift_right,
    np.invert: lambda x: x ^ (True if x.dtype == "bool" else -1),
    np.logical_and: partial(_apply_logical_op, Op.AND),
    np.logical_or: partial(_apply_logical_op, Op.OR),
    np.logical_not: lambda x: ~to_scalar(x, "bool"),
}


def _validate_dtype(function_name: str, dtype: np.dtype) -> str:
    if (name := get_dtype_name(dtype)) not in DTYPES:
        raise_rule_error(f"NumPy would compute this {function_name} in {name}. Multiply its operands by 1.0.")
    return name


@cache
def _resolve_dtypes(ufunc: np.ufunc, *types: str | type) -> list[str]:
    try:
        dtypes = ufunc.resolve_dtypes((*(np.dtype(t) if isinstance(t, str) else t for t in types), None))
    except TypeError as error:
        raise_rule_error(f"NumPy rejects these operands: {error}")
    return [_validate_dtype(ufunc.__name__, dtype) for dtype in dtypes[:-1]]


def _get_promotion_type(x: ScalarLike) -> str | type:
    """A Python int or float is weakly typed: it adopts the precision of the other operand."""
    if isinstance(x, Scalar):
        return x.dtype
    return type(x) if type(x) in (int, float) else get_dtype_name(np.asarray(x).dtype)


def apply_ufunc(ufunc: np.ufunc, *operands: ScalarLike) -> Scalar:
    """Return ``ufunc(*operands)``, computed in the dtypes that NumPy would use."""
    if ufunc not in UFUNCS:
        names = ", ".join(sorted(known.__name__ for known in UFUNCS))
        raise_rule_error(f"np.{ufunc.__name__} is not available in a rule. The available ufuncs are {names}.")
    types = [_get_promotion_type(x) for x in operands]
    is_constant_power = ufunc is np.power and types[0] == "float64" and types[1] in (int, float)
    if is_constant_power and operands[1] in (2, 0.5):
        return apply_ufunc(np.square if operands[1] == 2 else np.sqrt, operands[0])
    return UFUNCS[ufunc](*map(to_scalar, operands, _resolve_dtypes(ufunc, *types)))
