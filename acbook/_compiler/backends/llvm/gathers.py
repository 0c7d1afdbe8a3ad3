"""A pass that turns a step's loads and writes into gathers and scatters over a vector of runs.

An ``ADDRESS`` is one pointer for each run. A ``GATHER`` or a ``SCATTER`` accesses constant offsets from it,
so that adjacent entries, such as a state's logits, move together.
"""

from dataclasses import replace

from acbook._compiler.ir.ops import WRITES, Op
from acbook._compiler.ir.passes import eliminate_dead_code
from acbook._compiler.ir.program import PER_RUN, Node, Program

OFFSET_LIMIT = 128  # exclusive


def _split_index(index: Node) -> tuple[Node | None, int]:
    """Split an index into a base, which a small constant lacks, and a constant offset."""
    if index.op is Op.CONSTANT and index.literal < OFFSET_LIMIT:
        return None, index.literal
    if index.op is Op.ADD and index.args[1].op is Op.CONSTANT and index.args[1].literal > 0:
        base, offset = _split_index(index.args[0])
        if 0 <= (offset := offset + index.args[1].literal) < OFFSET_LIMIT:
            return base, offset
    return index, 0


class _GatherBuilder:
    def __init__(self) -> None:
        self.operations: list[Node] = []
        #: By array, the writes that await a scatter: their address, and the value at each offset.
        self.pending_writes: dict[str, tuple[Node, dict[int, Node]]] = {}
        self._addresses: dict[tuple[str, Node | None], Node] = {}
        self._gathers: dict[Node, Node] = {}  # by address; valid until its array is written

    def _emit_node(self, op: Op, *args: Node, dtype: str = "int64", array: str = "") -> Node:
        self.operations.append(Node("", op, args, dtype, PER_RUN, array=array))
        return self.operations[-1]

    def _get_address(self, array: str, base: Node | None) -> Node:
        """Two addresses may alias, so this flushes the writes that are pending at another."""
        if (array, base) not in self._addresses:
            self._addresses[array, base] = self._emit_node(Op.ADDRESS, *[base] if base else [], array=array)
        address = self._addresses[array, base]
        if array in self.pending_writes and self.pending_writes[array][0] is not address:
            self.flush_writes(array)
        return address

    def _get_entry(self, address: Node, offset: int, dtype: str) -> Node:
        _, pending_values = self.pending_writes.get(address.array, (address, {}))
        if offset in pending_values:
            return pending_values[offset]
        if address not in self._gathers:
            self._gathers[address] = self._emit_node(Op.GATHER, address, dtype=dtype, array=address.array)
        entries = self._gathers[address].body
        if all(entry.literal != offset for entry in entries):
            entries.append(Node("", Op.GATHERED_ENTRY, (), dtype, PER_RUN, literal=offset))
        return next(entry for entry in entries if entry.literal == offset)

    def lower_load(self, load: Node) -> Node:
        index = load.args[0]
        if index.op is Op.ADD and index.args[1].op is Op.CAST and index.args[1].args[0].dtype == "bool":
            # array[i + flag]: extending an existing gather to both candidates avoids a dependent gather.
            (base, offset), flag = _split_index(index.args[0]), index.args[1].args[0]
            if self._addresses.get((load.array, base)) in self._gathers:
                address = self._get_address(load.array, base)
                candidates = [self._get_entry(address, offset + k, load.dtype) for k in (1, 0)]
                return self._emit_node(Op.SELECT, flag, *candidates, dtype=load.dtype)
        base, offset = _split_index(index)
        return self._get_entry(self._get_address(load.array, base), offset, load.dtype)

    def lower_write(self, write: Node) -> None:
        (base, offset), value = _split_index(write.args[0]), write.args[1]
        address = self._get_address(write.array, base)
        if write.op is Op.ACCUMULATE:
            value = self._emit_node(
                Op.ADD, self._get_entry(address, offset, write.dtype), value, dtype=write.dtype
            )
        self.pending_writes.setdefault(write.array, (address, {}))[1][offset] = value

    def flush_writes(self, array: str) -> None:
        """Scatter the pending writes to ``array``, and invalidate its gathers."""
        if array in self.pending_writes:
            address, values = self.pending_writes.pop(array)
            self._emit_node(Op.SCATTER, address, *values.values(), array=array).literal = tuple(values)
        self._gathers = {address: node for address, node in self._gathers.items() if address.array != array}


def lower_to_gathers(program: Program, excluded_arrays: set[str]) -> Program:
    """Return an equivalent program. Loops, and writes to shared or ``excluded_arrays``, are unchanged."""
    builder, replacements = _GatherBuilder(), dict[Node, Node]()

    def copy_node(node: Node) -> Node:
        replacements[node] = copy = replace(node, args=tuple(replacements.get(arg, arg) for arg in node.args))
        copy.body = list(map(copy_node, node.body))
        return copy

    scattered_arrays = {name for name, spec in program.arrays.items() if spec.variability == PER_RUN}
    for node in program.get_operations(PER_RUN):
        copy = copy_node(node)
        if node.op is Op.LOAD:
            replacements[node] = builder.lower_load(copy)
        elif node.op in WRITES and node.array in scattered_arrays - excluded_arrays:
            builder.lower_write(copy)
        else:
            for child in node.walk():
                if child.op in WRITES or child.array in builder.pending_writes:
                    builder.flush_writes(child.array)
            builder.operations.append(copy)
    for array in list(builder.pending_writes):
        builder.flush_writes(array)
    shared_operations = [node for node in program.operations if node.variability != PER_RUN]
    return replace(program, operations=shared_operations + eliminate_dead_code(builder.operations))
