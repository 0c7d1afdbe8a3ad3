"""Static analysis: which terms can occur in the Taylor expansion of each value about chosen inputs of 0."""

from collections.abc import Mapping

import numpy as np

from acbook._compiler.ir.ops import WRITES, Op
from acbook._compiler.ir.program import Node, Program

#: A set of the three markers below, and of the names of the inputs that occur to first order.
Terms = frozenset[str]
CONSTANT, HIGHER_ORDER = "1", "higher order"
#: A branch depends on an input. The other terms are then those of all branches.
BRANCH = "branch"
_LINEAR = Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.COPY, Op.CAST, Op.STOP_GRADIENT, Op.REDUCE_SUM, *WRITES
_PIECEWISE_LINEAR = Op.ABS, Op.MAX, Op.MIN, Op.REDUCE_MAX


def analyse_terms(
    program: Program, inputs: Mapping[str, str], ignores_clips: bool = False
) -> dict[Node | str, Terms]:
    """The terms of each node, and of each array that is written. ``inputs`` maps arrays to input names.

    With ``ignores_clips``, a maximum, a minimum or a selection takes an operand that vanishes, if any.
    """
    terms: dict[Node | str, Terms] = {array: frozenset([name]) for array, name in inputs.items()}
    limits: dict[Node, Node] = {}  # the node that a sum equals when the inputs are 0
    for node in (node for operation in program.operations for node in operation.walk()):
        terms[node] = _compute_terms(node, [terms[arg] for arg in node.args], terms)
        if ignores_clips and node.op in (Op.MAX, Op.MIN, Op.SELECT):
            vanishing = [t for arg in node.args[-2:] if (t := terms[arg]) - {BRANCH} and CONSTANT not in t]
            terms[node] = frozenset().union(*vanishing) or terms[node]
        elif node.op in WRITES:
            terms[node.array] = terms.get(node.array, frozenset()) | terms[node]
        elif node.op in (Op.ADD, Op.SUBTRACT):
            x, y = (limits.get(arg, arg) for arg in node.args)
            if CONSTANT not in terms[node.args[1]]:
                limits[node] = x
            elif node.op is Op.SUBTRACT and x is y:
                terms[node] -= {CONSTANT}
    return terms


def _compute_terms(node: Node, operands: list[Terms], terms: Mapping[Node | str, Terms]) -> Terms:
    union: Terms = frozenset().union(*operands)
    is_constant = union <= {CONSTANT}
    if node.op is Op.CONSTANT:
        return frozenset([CONSTANT] if node.literal else [])
    if node.op is Op.LOAD:
        return terms.get(node.array, frozenset([CONSTANT])) | (union & {BRANCH})
    if node.op in (Op.SELECT, *WRITES):  # the first operand is a condition or an index
        return frozenset().union(*operands[1:], union & {BRANCH})
    if node.op in _LINEAR or (node.op in _PIECEWISE_LINEAR and is_constant):
        return union
    if node.op in _PIECEWISE_LINEAR:
        return union | {BRANCH}
    if node.op is Op.MULTIPLY:
        return _multiply_terms(*operands)
    if node.op is Op.DIVIDE:
        return _multiply_terms(operands[0], _add_higher_order(operands[1]) | {CONSTANT})
    if is_constant:
        return frozenset([CONSTANT])
    if not node.op.info.partials:  # piecewise constant
        return frozenset([CONSTANT, BRANCH])
    with np.errstate(all="ignore"):
        is_zero_at_zero = node.op.info.ufunc and node.op.info.ufunc(*np.zeros(len(operands))) == 0
    return _add_higher_order(union) | (set() if is_zero_at_zero else {CONSTANT})


def _add_higher_order(terms: Terms) -> Terms:
    return terms | {HIGHER_ORDER} if terms - {CONSTANT, BRANCH} else terms


def _multiply_terms(x: Terms, y: Terms) -> Terms:
    product = set((x | y) & {BRANCH})
    for a in x - {BRANCH}:
        product.update(b if a == CONSTANT else a if b == CONSTANT else HIGHER_ORDER for b in y - {BRANCH})
    return frozenset(product)
