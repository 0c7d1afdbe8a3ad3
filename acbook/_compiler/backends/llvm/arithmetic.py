"""Lower a program's elementwise operations to LLVM instructions."""

import math
from collections.abc import Sequence
from functools import cache

from numpy.polynomial import Chebyshev, Polynomial

from acbook._compiler.backends.llvm.instructions import InstructionBuilder, Operand
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import Node

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_NATIVE_INTRINSICS = "sqrt", "fabs", "floor"


@cache
def _compute_exp_coefficients() -> list[float]:
    """Return a polynomial for ``exp(r)`` on ``|r| <= ln(2) / 2``, exact at 0 and at 11 Chebyshev nodes."""
    nodes = Chebyshev.basis(11, [-math.log(2) / 2, math.log(2) / 2]).convert(kind=Polynomial)
    taylor_series = Polynomial([1 / math.factorial(k) for k in range(1, 20)])
    return [1.0, *(taylor_series % nodes).coef.tolist()]


def _emit_exp(builder: InstructionBuilder, x: str, ln2_parts: Sequence[float]) -> str:
    """Emit ``exp(x) = 2 ** n * exp(r)`` for ``|x| <= 708``, which unlike the C library's is vectorised.

    With ``ln(2)`` in one part, the error grows to that of rounding ``x``; with two it is a few ulps.
    """

    def emit_multiply_add(a: Operand, b: Operand, c: Operand) -> str:
        return builder.emit_binary(Op.ADD, builder.emit_binary(Op.MULTIPLY, a, b), c)

    shifter = (
        1.5 * 2**52 + 1023
    )  # adding it rounds to an integer, and leaves a biased exponent in the low bits
    shifted = emit_multiply_add(x, 1 / math.log(2), shifter)
    n, r = builder.emit_binary(Op.SUBTRACT, shifted, shifter), x
    for part in ln2_parts:
        r = emit_multiply_add(n, -part, r)
    # Horner's scheme in r ** 2, on pairs of terms, has half the latency of Horner's scheme in r.
    coefficients, r_squared = _compute_exp_coefficients(), builder.emit_binary(Op.MULTIPLY, r, r)
    polynomial = emit_multiply_add(r, coefficients[11], coefficients[10])
    for degree in (8, 6, 4, 2, 0):
        pair = emit_multiply_add(r, coefficients[degree + 1], coefficients[degree])
        polynomial = emit_multiply_add(polynomial, r_squared, pair)
    bits = builder.emit_conversion("bitcast", shifted, "float64", "int64")
    power = builder.emit_conversion(
        "bitcast", builder.emit_integer(Op.MULTIPLY, bits, 2**52), "int64", "float64"
    )
    return builder.emit_binary(Op.MULTIPLY, polynomial, power)


def _emit_cast(builder: InstructionBuilder, source: Node, value: str, dtype: str) -> str:
    if dtype != "float64":
        return builder.emit_conversion("zext", value, "bool", dtype) if source.dtype == "bool" else value
    if source.dtype != "bool" and source.bounds and 0 <= source.bounds[0] <= source.bounds[1] < 2**52:
        # AVX2 cannot convert 64-bit integers, so write this one into the mantissa of 2 ** 52.
        bits = builder.emit_integer(Op.OR, value, 0x4330000000000000)
        return builder.emit_binary(
            Op.SUBTRACT, builder.emit_conversion("bitcast", bits, "int64", dtype), 2**52
        )
    return builder.emit_conversion(
        "sitofp" if source.dtype == "int64" else "uitofp", value, source.dtype, dtype
    )


def _emit_function(builder: InstructionBuilder, name: str, args: list[str]) -> str:
    """Call a function of the C library on each lane, unless the processor has an instruction for it."""
    if name in _NATIVE_INTRINSICS:
        vector_type = builder.format_type("float64")
        return builder.emit_call(
            builder.format_intrinsic(name, "float64"), vector_type, (vector_type, args[0])
        )
    lanes = ([("double", builder.emit_extract(arg, lane)) for arg in args] for lane in range(builder.width))
    return builder.emit_pack([builder.emit_call(name, "double", *arguments) for arguments in lanes])


def emit_elementwise(builder: InstructionBuilder, node: Node, args: list[str]) -> str:
    """Emit ``node``, given the values of its operands."""
    match node.op:
        case Op.COPY | Op.STOP_GRADIENT:
            return args[0]
        case Op.CAST:
            return _emit_cast(builder, node.args[0], args[0], node.dtype)
        case Op.SELECT:
            return builder.emit_select(args[0], args[1], args[2], node.dtype)
        case Op.MAX | Op.MIN:
            return builder.emit_extremum(node.op, args[0], args[1], node.dtype)
        case Op.NEGATIVE:
            return builder.emit_binary(Op.SUBTRACT, -0.0, args[0], node.dtype)
        case Op.EXP_NONPOSITIVE:
            underflows = builder.emit_binary(Op.LESS, args[0], -708)
            return builder.emit_select(underflows, 0, _emit_exp(builder, args[0], [math.log(2)]))
        case Op.EXP:  # squaring exp(x / 2) overflows and underflows correctly
            half = builder.emit_extremum(Op.MAX, builder.emit_binary(Op.MULTIPLY, args[0], 0.5), -700)
            root = _emit_exp(builder, builder.emit_extremum(Op.MIN, half, 700), [_LN2_HIGH, _LN2_LOW])
            return builder.emit(f"fmul {builder.format_typed_operand(root)}, {root}")
    if node.op.info.libm_symbol and node.dtype == "float64":
        return _emit_function(builder, node.op.info.libm_symbol, args)
    return builder.emit_binary(node.op, args[0], args[1], node.args[0].dtype)
