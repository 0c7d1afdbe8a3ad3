"""Optimisation passes over a list of operations."""

from collections.abc import Mapping
from functools import cache

from acbook._compiler.ir.ops import WRITES, Op
from acbook._compiler.ir.program import INVARIANT, PER_RUN, ArraySpec, Node

_SIDE_EFFECTS = *WRITES, Op.WRITE_REGISTER, Op.SCATTER


def eliminate_dead_code(operations: list[Node], live: set[Node] | None = None) -> list[Node]:
    """Drop the operations on which no write depends. ``live`` collects the values that are used."""
    live = set() if live is None else live
    retained = []
    for node in reversed(operations):
        node.body = node.body and eliminate_dead_code(node.body, live)
        if node in live or node.body or node.op in _SIDE_EFFECTS:
            live.update(node.args)
            retained.append(node)
    return retained[::-1]


def promote_to_registers(
    operations: list[Node], arrays: Mapping[str, ArraySpec], unrolled_lengths: Mapping[str, int]
) -> list[Node]:
    """Keep in registers each per-run array that is accessed outside loops and at constant indices only.

    An array in ``unrolled_lengths`` may also be loaded at a variable index, which becomes a chain of selects.
    """
    promoted = {name for name, spec in arrays.items() if spec.variability == PER_RUN}
    for operation in operations:
        for node in operation.walk():
            if node.array and (
                operation.body or (node.args[0].op is not Op.CONSTANT and node.array not in unrolled_lengths)
            ):
                promoted.discard(node.array)
    result: list[Node] = []
    written: dict[tuple[str, int], Node] = {}
    replacements: dict[Node, Node] = {}

    @cache  # shares common subexpressions
    def emit_node(op: Op, dtype: str, *args: Node, array: str = "", literal: int | None = None) -> Node:
        variability = PER_RUN if array else max((arg.variability for arg in args), default=INVARIANT)
        result.append(Node("", op, args, dtype, variability, array=array, literal=literal))
        return result[-1]

    def read_register(access: Node, index: int) -> Node:
        return written.get((access.array, index)) or emit_node(
            Op.READ_REGISTER, access.dtype, array=access.array, literal=index
        )

    for node in operations:
        for child in node.walk():
            child.args = tuple(replacements.get(arg, arg) for arg in child.args)
        if node.array not in promoted:
            result.append(node)
            continue
        index, value = node.args[0], node.args[-1]
        if node.op is Op.LOAD and index.op is Op.CONSTANT:
            replacements[node] = read_register(node, index.literal)
        elif node.op is Op.LOAD:
            value = read_register(node, 0)
            for k in range(1, unrolled_lengths[node.array]):
                matches = emit_node(Op.EQUAL, "bool", index, emit_node(Op.CONSTANT, "int64", literal=k))
                value = emit_node(Op.SELECT, node.dtype, matches, read_register(node, k), value)
            replacements[node] = value
        else:
            if node.op is Op.ACCUMULATE:
                value = emit_node(Op.ADD, node.dtype, read_register(node, index.literal), value)
            elif value.op is Op.READ_REGISTER:  # that register may be overwritten first
                value = emit_node(Op.COPY, node.dtype, value)
            written[node.array, index.literal] = value
    for (array, position), value in written.items():
        emit_node(Op.WRITE_REGISTER, value.dtype, value, array=array, literal=position)
    return result
