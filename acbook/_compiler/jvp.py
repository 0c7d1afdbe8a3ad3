"""Forward-mode differentiation of a program: its Jacobian-vector product (JVP)."""

from collections.abc import Collection

from acbook._compiler.ir.builder import ACTIVE_BUILDER, Trace, build_program
from acbook._compiler.ir.ops import WRITES, Op
from acbook._compiler.ir.program import INVARIANT, ArraySpec, Node, Program
from acbook._compiler.tracing.loops import ArrayRef
from acbook._compiler.tracing.scalar import Scalar, apply_op, get_zero, select, to_scalar

#: Counts the branch conditions that a move along the tangent can change. It needs one entry for each
#: iteration of the longest loop, since iterations may not share one.
TIES = "ties"
_FLOAT_ARRAY = ArraySpec("float64", INVARIANT)


def get_tangent_name(array: str) -> str:
    return f"tangent.{array}"


def differentiate_program(trace: Trace, inputs: Collection[str], outputs: Collection[str]) -> Trace:
    """Return the program that reads the tangents of the shared arrays ``inputs``, and writes those of
    ``outputs``, and ``TIES``. A tangent array is laid out as its primal array."""
    specs = {**trace.program.arrays, "primal.literals": _FLOAT_ARRAY, TIES: _FLOAT_ARRAY}
    specs |= {get_tangent_name(name): _FLOAT_ARRAY for name in (*inputs, *outputs)}
    jvp = build_program(
        lambda: _Differentiator(trace.program, inputs, outputs).emit_block(trace.program.operations), specs
    )
    primal_constants = {**trace.constant_arrays, "primal.literals": trace.constant_arrays["literals"]}
    return jvp._replace(constant_arrays=primal_constants | jvp.constant_arrays)


class _Differentiator:
    """Emits a program again, with a tangent beside each value that depends on an input."""

    def __init__(self, program: Program, inputs: Collection[str], outputs: Collection[str]) -> None:
        self._builder, self._scratch = ACTIVE_BUILDER.get(), program.scratch_lengths
        self._values: dict[Node, Scalar] = {}
        self._array_names = {name: self._builder.allocate_scratch(n) for name, n in self._scratch.items()}
        self._array_names["literals"] = "primal.literals"
        self._tangent_names = {name: get_tangent_name(name) for name in (*inputs, *outputs)}
        #: The nodes that an output depends on, other than through ``STOP_GRADIENT``.
        self._active: set[Node] = set()
        read_arrays = set(outputs)
        for node in reversed([node for operation in program.operations for node in operation.walk()]):
            if (node in self._active and node.op is not Op.STOP_GRADIENT) or (
                node.op in WRITES and node.array in read_arrays
            ):
                self._active.update((node, *node.args))
                read_arrays.add(node.array)

    def emit_block(self, operations: list[Node], index: Scalar | int = 0) -> None:
        """``index`` is that of the innermost loop."""
        for node in operations:
            operands = [self._values[arg] for arg in node.args]
            if node.op is Op.LOOP:
                self._emit_loop(node)
            elif node.op in WRITES:
                self._emit_write(node, *operands)
            elif node.op not in (Op.REDUCE_SUM, Op.REDUCE_MAX):
                self._values[node] = self._emit_value(node, operands, index)

    def _emit_value(self, node: Node, operands: list[Scalar], index: Scalar | int) -> Scalar:
        array, args = self._array_names.get(node.array, node.array), tuple(x.node for x in operands)
        if node.op is Op.READ_REGISTER:
            value = ArrayRef(array)[node.literal].node
        else:
            value = self._builder.emit(node.op, args, node.dtype, node.variability, array, node.literal)
        value.bounds = node.bounds
        if node.array in self._tangent_names:
            return Scalar(value, ArrayRef(self._tangent_names[node.array])[operands[0]].node)
        if node not in self._active or not any(x.tangent for x in operands):
            return Scalar(value)
        if node.op is Op.SELECT:
            return select(*operands)
        result = apply_op(node.op, *operands) if node.dtype == "float64" else Scalar(value)
        if node.op.info.switching_function:
            self._count_tie(node.op.info.switching_function(*operands, result), index)
        if node.op in (Op.SQRT, Op.POWER):  # at a base of 0 the partial derivative may be infinite
            base = Scalar(operands[0].node)
            ArrayRef(TIES).accumulate(
                index, to_scalar(abs(base) <= abs(operands[0].get_tangent()), "float64")
            )
            is_constant = (operands[0].get_tangent() == 0) & (operands[-1].get_tangent() == 0)
            return Scalar(value, select(is_constant, 0.0, result.get_tangent()).node)
        return Scalar(value, result.tangent)

    def _count_tie(self, switch: Scalar, index: Scalar | int) -> None:
        ArrayRef(TIES).accumulate(
            index, to_scalar(abs(Scalar(switch.node)) < abs(switch.get_tangent()), "float64")
        )

    def _emit_write(self, node: Node, index: Scalar, value: Scalar) -> None:
        if node.array in self._scratch:
            self._builder.emit_write(node.op, self._array_names[node.array], index.node, value.node)
            if value.tangent and node.array not in self._tangent_names:
                self._tangent_names[node.array] = self._builder.allocate_scratch(self._scratch[node.array])
        if value.tangent and node.array in self._tangent_names:
            self._builder.emit_write(node.op, self._tangent_names[node.array], index.node, value.tangent)

    def _emit_loop(self, loop: Node) -> None:
        def emit_reduction(op: Op, term: Node) -> Node:
            if term.loop_depth >= index.loop_depth:
                return self._builder.emit_reduction(op, term)
            return term if op is Op.REDUCE_MAX else (Scalar(term) * loop.literal).node

        maxima = []
        with self._builder.emit_loop(loop.literal) as index:
            self._values[loop] = Scalar(index)
            self.emit_block(loop.body, Scalar(index))
            for node in (node for node in loop.body if node.op in (Op.REDUCE_SUM, Op.REDUCE_MAX)):
                term = self._values[node.args[0]]
                tangent = (
                    term.tangent and emit_reduction(Op.REDUCE_SUM, term.tangent)
                    if node.op is Op.REDUCE_SUM
                    else None
                )
                self._values[node] = Scalar(emit_reduction(node.op, term.node), tangent)
                maxima += [node] if node.op is Op.REDUCE_MAX and term.tangent else []
        for node in maxima:  # a second pass averages the tangents of the terms that attain the maximum
            maximum = self._values[node]
            with self._builder.emit_loop(loop.literal) as index:
                self._values[loop] = Scalar(index)
                self.emit_block(loop.body, Scalar(index))
                term = self._values[node.args[0]]
                is_maximal = Scalar(term.node) == maximum
                tangents = emit_reduction(
                    Op.REDUCE_SUM, select(is_maximal, term.get_tangent(), get_zero()).node
                )
                count = emit_reduction(Op.REDUCE_SUM, to_scalar(is_maximal, "float64").node)
            self._values[node] = Scalar(maximum.node, (Scalar(tangents) / Scalar(count)).node)
            with self._builder.emit_loop(loop.literal) as index:
                self._values[loop] = Scalar(index)
                self.emit_block(loop.body, Scalar(index))
                self._count_tie(self._values[node.args[0]] - self._values[node], Scalar(index))
