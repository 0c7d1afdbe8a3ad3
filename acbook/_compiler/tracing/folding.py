"""Emit one operation, with algebraic simplification and range analysis."""

import operator
from collections.abc import Callable

from acbook._compiler.ir.builder import ACTIVE_BUILDER
from acbook._compiler.ir.ops import Op
from acbook._compiler.ir.program import Node

#: Integer operations that attain their extremes at the operands' extremes.
_MONOTONE: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
}


def emit_folded_op(op: Op, *args: Node, dtype: str | None = None) -> Node:
    """Emit ``op`` on operands of one dtype, unless the result is an operand or the structural zero."""
    builder, x, y = ACTIVE_BUILDER.get(), args[0], args[-1]
    zero, dtype = builder.zero, dtype or y.dtype

    def is_identity(node: Node) -> bool:
        if op is Op.MULTIPLY:
            return node.op is Op.CONSTANT and node.literal == 1
        return node is zero or (node.op is Op.CONSTANT and node.literal == 0 and dtype != "float64")

    if (x is zero and op in (Op.MULTIPLY, Op.DIVIDE, Op.NEGATIVE)) or (y is zero and op is Op.MULTIPLY):
        return zero
    if op in (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.OR) and is_identity(y):
        return x
    if (op in (Op.ADD, Op.MULTIPLY, Op.OR) and is_identity(x)) or (op is Op.SELECT and args[1] is y):
        return y
    node = builder.emit(op, args, dtype)
    if "int" in dtype:  # an earlier occurrence may predate the operands' bounds
        node.bounds = node.bounds or _infer_bounds(op, args)
    return node


def _infer_bounds(op: Op, args: tuple[Node, ...]) -> tuple[int, int] | None:
    """Return the range of an integer result, which proves an index safe."""
    if op is Op.AND and args[1].op is Op.CONSTANT:
        return (0, args[1].literal) if args[1].literal >= 0 else None
    if op is Op.FMOD:
        return 1 - args[1].literal, args[1].literal - 1
    if op is Op.RIGHT_SHIFT and args[0].dtype == "uint64":
        return 0, (2**64 - 1) >> args[1].literal
    ranges = [bounds for arg in args if (bounds := (0, 1) if arg.dtype == "bool" else arg.bounds)]
    if len(ranges) < len(args):
        return None
    if op in _MONOTONE:
        extremes = [_MONOTONE[op](x, y) for x in ranges[0] for y in ranges[1]]
    elif op in (Op.CAST, Op.SELECT):
        extremes = [end for bounds in ranges[-2:] for end in bounds]
    else:
        return None
    return (min(extremes), max(extremes)) if max(map(abs, extremes)) < 2**63 else None
