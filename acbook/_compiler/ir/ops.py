"""The operation table. One row makes an elementwise NumPy function available to rules on every backend."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

#: A NumPy expression of an operation's operands and then its result. It accepts arrays and traced scalars.
Formula = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class OpInfo:
    """A row of the table. A backend handles an operation itself where its column is empty."""

    ufunc: np.ufunc | None = None
    #: A C and CUDA expression, as a format string of the operands.
    c: str = ""
    #: The partial derivative in each operand. Empty if the result is piecewise constant, or no expression.
    partials: tuple[Formula, ...] = ()
    #: Set for a non-smooth operation: it is 0 where the result has a kink or a jump.
    switching_function: Formula | None = None
    #: The LLVM instructions for floats, for signed integers and booleans, and for unsigned integers.
    llvm_instructions: tuple[str, str, str] | None = None
    llvm_intrinsic: str = ""
    #: The C library function that computes it on floats. LLVM may lower the intrinsic to a call of it.
    libm_symbol: str = ""
    #: The C expression for integers, where it differs from ``c``.
    c_integer: str = ""


def _define_operator(ufunc: np.ufunc, symbol: str, llvm: str, *partials: Formula) -> OpInfo:
    """``llvm`` is the integer instruction."""
    return OpInfo(ufunc, f"{{0}} {symbol} {{1}}", partials, None, (f"f{llvm} contract", llvm, llvm))


def _define_bitwise(ufunc: np.ufunc, symbol: str, signed: str, unsigned: str = "") -> OpInfo:
    return OpInfo(ufunc, f"{{0}} {symbol} {{1}}", llvm_instructions=("", signed, unsigned or signed))


def _define_comparison(ufunc: np.ufunc, symbol: str, *predicates: str) -> OpInfo:
    instructions = f"fcmp {predicates[0]}", f"icmp {predicates[1]}", f"icmp {predicates[-1]}"
    return OpInfo(ufunc, f"{{0}} {symbol} {{1}}", (), _subtract_operands, instructions)


def _define_function(
    ufunc: np.ufunc, symbol: str, *partials: Formula, intrinsic: bool = True, switch: Formula | None = None
) -> OpInfo:
    """A function of the C library. ``intrinsic`` says whether LLVM has one of the same name."""
    c = f"{symbol}({', '.join(f'{{{k}}}' for k in range(ufunc.nin))})"
    return OpInfo(ufunc, c, partials, switch, None, symbol if intrinsic else "", symbol)


def _subtract_operands(x: Any, y: Any, _: object) -> Any:
    return x - y


class Op(Enum):
    """An operation, with its row in ``info``. In a formula, ``z`` is the result."""

    ADD = _define_operator(np.add, "+", "add", lambda x, y, z: 1, lambda x, y, z: 1)
    SUBTRACT = _define_operator(np.subtract, "-", "sub", lambda x, y, z: 1, lambda x, y, z: -1)
    MULTIPLY = _define_operator(np.multiply, "*", "mul", lambda x, y, z: y, lambda x, y, z: x)
    DIVIDE = OpInfo(
        np.divide, "{0} / {1}", (lambda x, y, z: 1 / y, lambda x, y, z: -z / y), None, ("fdiv", "", "")
    )
    NEGATIVE = OpInfo(np.negative, "-{0}", (lambda x, z: -1,))
    #: The quotient of two integers, of which the first is a multiple of the second.
    EXACT_QUOTIENT = OpInfo(np.floor_divide, "{0} / {1}", llvm_instructions=("", "sdiv", "udiv"))
    FMOD = OpInfo(
        np.fmod,
        "fmod({0}, {1})",
        partials=(lambda x, y, z: 1, lambda x, y, z: (z - x) / y),
        switching_function=lambda x, y, z: (abs(y) - abs(z)) * (abs(z) + (abs(x) < abs(y))),
        llvm_instructions=("frem", "srem", "urem"),
        libm_symbol="fmod",
        c_integer="{0} % {1}",
    )

    POWER = _define_function(np.power, "pow", lambda x, y, z: y * x ** (y - 1), lambda x, y, z: z * np.log(x))
    SQRT = _define_function(np.sqrt, "sqrt", lambda x, z: 0.5 / z)
    EXP = _define_function(np.exp, "exp", lambda x, z: z)
    #: ``exp`` of an operand that is at most 0. A backend may flush a subnormal result to 0.
    EXP_NONPOSITIVE = _define_function(np.exp, "exp", lambda x, z: z)
    EXPM1 = _define_function(np.expm1, "expm1", lambda x, z: np.exp(x), intrinsic=False)
    LOG = _define_function(np.log, "log", lambda x, z: 1 / x)
    LOG1P = _define_function(np.log1p, "log1p", lambda x, z: 1 / (1 + x), intrinsic=False)
    SIN = _define_function(np.sin, "sin", lambda x, z: np.cos(x))
    COS = _define_function(np.cos, "cos", lambda x, z: -np.sin(x))
    TANH = _define_function(np.tanh, "tanh", lambda x, z: 1 - z * z)
    ABS = _define_function(np.absolute, "fabs", lambda x, z: np.sign(x), switch=lambda x, z: x)
    FLOOR = _define_function(np.floor, "floor", switch=lambda x, z: (x - z) * (z + 1 - x))

    #: A backend may ignore a NaN in the second operand of ``MAX`` and ``MIN``.
    MAX = OpInfo(
        np.maximum,
        "{0} < {1} ? {1} : {0}",
        (lambda x, y, z: x >= y, lambda x, y, z: x < y),
        _subtract_operands,
    )
    MIN = OpInfo(
        np.minimum,
        "{1} < {0} ? {1} : {0}",
        (lambda x, y, z: x <= y, lambda x, y, z: x > y),
        _subtract_operands,
    )
    LESS = _define_comparison(np.less, "<", "olt", "slt", "ult")
    LESS_EQUAL = _define_comparison(np.less_equal, "<=", "ole", "sle", "ule")
    EQUAL = _define_comparison(np.equal, "==", "oeq", "eq")
    NOT_EQUAL = _define_comparison(np.not_equal, "!=", "une", "ne")
    AND = _define_bitwise(np.bitwise_and, "&", "and")
    OR = _define_bitwise(np.bitwise_or, "|", "or")
    XOR = _define_bitwise(np.bitwise_xor, "^", "xor")
    RIGHT_SHIFT = _define_bitwise(np.right_shift, ">>", "ashr", "lshr")

    #: ``(condition, x, y)``. Its tangent is the same selection of the tangents.
    SELECT = OpInfo(c="{0} ? {1} : {2}")
    CAST = OpInfo(c="{0}")
    COPY = OpInfo(c="{0}", partials=(lambda x, z: 1,))
    #: A copy with no tangent. The program's outputs do not depend on its value, except through rounding.
    STOP_GRADIENT = OpInfo(c="{0}")

    CONSTANT = OpInfo()  # the value is the node's literal
    STEP_INDEX = OpInfo()  # counts the steps of one kernel call
    LOAD = OpInfo()  # (index)
    STORE = OpInfo()  # (index, value)
    ACCUMULATE = OpInfo()  # array[index] += value
    READ_REGISTER = OpInfo()  # array[literal], as it was before the step
    WRITE_REGISTER = OpInfo()  # (value)
    LOOP = OpInfo()  # its value is the index, which runs over range(literal)
    REDUCE_SUM = OpInfo(np.add)
    REDUCE_MAX = OpInfo(np.maximum)  # non-smooth where the maximum is tied; it may ignore a NaN
    PREFIX_SUM = OpInfo()

    # Only the LLVM backend's gather pass creates these.
    ADDRESS = OpInfo()
    GATHER = OpInfo()
    GATHERED_ENTRY = OpInfo()
    SCATTER = OpInfo()

    def __init__(self, info: OpInfo) -> None:
        self.info = info


WRITES = Op.STORE, Op.ACCUMULATE
REDUCTIONS = Op.REDUCE_SUM, Op.REDUCE_MAX
LOOP_CARRIED = *REDUCTIONS, Op.PREFIX_SUM
