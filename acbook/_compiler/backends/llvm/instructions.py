"""Emit LLVM instructions and control flow, on scalars or on vectors of any width."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from acbook._compiler.ir.ops import Op

LLVM_TYPES = {"bool": "i1", "uint32": "i32", "int64": "i64", "uint64": "i64", "float64": "double"}

#: The name of an LLVM value, or a number that stands for a constant.
Operand = str | float


class InstructionBuilder:
    """Collects the body of one function. Instructions act on vectors of ``width`` lanes."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: set[str] = set()
        self.width = 1
        self._identifiers = count()

    @contextmanager
    def use_width(self, width: int) -> Iterator[None]:
        previous, self.width = self.width, width
        yield
        self.width = previous

    def format_type(self, dtype: str) -> str:
        return LLVM_TYPES[dtype] if self.width == 1 else f"<{self.width} x {LLVM_TYPES[dtype]}>"

    def format_operand(self, value: Operand, dtype: str = "float64") -> str:
        if isinstance(value, str):
            return value
        text = "0x" + struct.pack(">d", value).hex() if dtype == "float64" else str(int(value))
        return text if self.width == 1 else f"splat ({LLVM_TYPES[dtype]} {text})"

    def format_typed_operand(self, value: Operand, dtype: str = "float64") -> str:
        return f"{self.format_type(dtype)} {self.format_operand(value, dtype)}"

    def emit(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = f"%v{next(self._identifiers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_binary(self, op: Op, x: Operand, y: Operand, dtype: str = "float64") -> str:
        assert op.info.llvm_instructions
        instruction = op.info.llvm_instructions[{"float64": 0, "uint64": 2}.get(dtype, 1)]
        return self.emit(
            f"{instruction} {self.format_typed_operand(x, dtype)}, {self.format_operand(y, dtype)}"
        )

    def emit_integer(self, op: Op, x: Operand, y: Operand) -> str:
        return self.emit_binary(op, x, y, "int64")

    def emit_select(self, condition: str, x: Operand, y: Operand, dtype: str = "float64") -> str:
        """The metadata prevents conversion to a branch, which a sampled condition would mispredict."""
        operands = (
            self.format_typed_operand(condition, "bool"),
            self.format_typed_operand(x, dtype),
            self.format_typed_operand(y, dtype),
        )
        return self.emit(f"select {', '.join(operands)}, !unpredictable !{{}}")

    def emit_extremum(self, op: Op, x: Operand, y: Operand, dtype: str = "float64") -> str:
        """Emit ``Op.MIN`` or ``Op.MAX``. The result is ``x`` if either operand is NaN."""
        low, high = (y, x) if op is Op.MIN else (x, y)
        return self.emit_select(self.emit_binary(Op.LESS, low, high, dtype), y, x, dtype)

    def emit_conversion(self, instruction: str, x: str, source_dtype: str, target_dtype: str) -> str:
        return self.emit(
            f"{instruction} {self.format_typed_operand(x, source_dtype)} to {self.format_type(target_dtype)}"
        )

    def emit_call(self, function: str, result_type: str, *arguments: tuple[str, str], flags: str = "") -> str:
        """Call a pure function with ``(type, value)`` arguments.

        ``nobuiltin`` keeps LLVM from substituting other library functions, such as ``sincos``.
        """
        types = ", ".join(argument_type for argument_type, _ in arguments)
        attributes = "" if function.startswith("llvm.") else "nobuiltin nounwind memory(none)"
        self.declarations.add(f"declare {result_type} @{function}({types}) {attributes}")
        return self.emit(f"call {flags} {result_type} @{function}({', '.join(map(' '.join, arguments))})")

    def format_intrinsic(self, name: str, dtype: str) -> str:
        vector = f"v{self.width}" if self.width > 1 else ""
        return f"llvm.{name}.{vector}{'f64' if dtype == 'float64' else LLVM_TYPES[dtype]}"

    # Memory

    def emit_offset(self, pointer: str, index: Operand, dtype: str = "int64") -> str:
        return self.emit(f"getelementptr {LLVM_TYPES[dtype]}, ptr {pointer}, i64 {index}")

    def emit_load(self, pointer: str, dtype: str = "int64") -> str:
        return self.emit(f"load {self.format_type(dtype)}, ptr {pointer}, align 4")

    def emit_store(self, value: Operand, pointer: str, dtype: str = "int64") -> None:
        self.lines.append(f"store {self.format_typed_operand(value, dtype)}, ptr {pointer}, align 8")

    def emit_fields(self, table: str, index: Operand, *types: str) -> list[str]:
        """Load consecutive 8-byte fields of ``table``, from ``index`` on."""
        start = self.emit_offset(table, index)
        return [self.emit(f"load {name}, ptr {self.emit_offset(start, k)}") for k, name in enumerate(types)]

    def allocate_variable(self, initial_value: Operand, dtype: str) -> str:
        pointer = f"%m{next(self._identifiers)}"
        self.allocations.append(f"{pointer} = alloca {self.format_type(dtype)}")
        self.emit_store(initial_value, pointer, dtype)
        return pointer

    # Lanes

    def emit_shuffle(self, x: Operand, y: Operand, lanes: Sequence[int], dtype: str = "float64") -> str:
        """Select ``lanes`` from the concatenation of two vectors."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        first, second = self.format_typed_operand(x, dtype), self.format_typed_operand(y, dtype)
        return self.emit(f"shufflevector {first}, {second}, {mask}")

    def emit_extract(self, vector: str, lane: int, dtype: str = "float64") -> str:
        if self.width == 1:
            return vector
        return self.emit(f"extractelement {self.format_typed_operand(vector, dtype)}, i64 {lane}")

    def emit_insert(self, vector: Operand, lane: int, scalar: str, dtype: str = "float64") -> str:
        if self.width == 1:
            return scalar
        target = self.format_typed_operand(vector, dtype)
        return self.emit(f"insertelement {target}, {LLVM_TYPES[dtype]} {scalar}, i64 {lane}")

    def emit_pack(self, scalars: Sequence[str], dtype: str = "float64") -> str:
        vector = "poison"
        for lane, scalar in enumerate(scalars):
            vector = self.emit_insert(vector, lane, scalar, dtype)
        return vector

    def emit_broadcast(self, scalar: str, dtype: str = "float64") -> str:
        if self.width == 1:
            return scalar
        return self.emit_shuffle(self.emit_pack([scalar], dtype), "poison", [0] * self.width, dtype)

    # Control flow

    @contextmanager
    def emit_range_loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[str]:
        """Emit ``for index in range(start, stop, step)`` around the block, and yield the index."""
        n = next(self._identifiers)
        self.lines += [
            f"br label %preheader{n}",
            f"preheader{n}:",
            f"%enters{n} = icmp slt i64 {start}, {stop}",
            f"br i1 %enters{n}, label %body{n}, label %exit{n}",
            f"body{n}:",
            f"%index{n} = phi i64 [{start}, %preheader{n}], [%next{n}, %latch{n}]",
        ]
        yield f"%index{n}"
        self.lines += [
            f"br label %latch{n}",
            f"latch{n}:",
            f"%next{n} = add i64 %index{n}, {step}",
            f"%continues{n} = icmp slt i64 %next{n}, {stop}",
            f"br i1 %continues{n}, label %body{n}, label %exit{n}",
            f"exit{n}:",
        ]

    @contextmanager
    def emit_if(self, condition: str) -> Iterator[None]:
        n = next(self._identifiers)
        self.lines += [f"br i1 {condition}, label %then{n}, label %exit{n}", f"then{n}:"]
        yield
        self.lines += [f"br label %exit{n}", f"exit{n}:"]
