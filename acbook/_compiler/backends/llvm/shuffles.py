"""Emit gathers and scatters as a short contiguous access for each run, and a transposition.

The processor's gather instruction takes over twice as long as these loads and shuffles.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping

from acbook._compiler.backends.llvm.instructions import InstructionBuilder
from acbook._compiler.ir.ops import Op


def emit_gather(
    builder: InstructionBuilder, pointers: list[str], offsets: Iterable[int], dtype: str
) -> dict[int, str]:
    """Return for each offset the vector of entries at that offset from ``pointers``."""
    load_columns, lengths = (
        (_load_uint32_columns, (4, 3, 2, 1)) if dtype == "uint32" else (_load_columns, (2, 1))
    )
    vectors: dict[int, str] = {}
    for segment in _split_segments(offsets, lengths):
        starts = [builder.emit_offset(pointer, segment[0], dtype) for pointer in pointers]
        vectors.update(zip(segment, load_columns(builder, starts, len(segment), dtype), strict=True))
    return vectors


def emit_scatter(
    builder: InstructionBuilder, pointers: list[str], vectors: Mapping[int, str], dtype: str
) -> None:
    """Store each of ``vectors`` at its offset from ``pointers``."""
    for segment in _split_segments(vectors, (4, 2, 1)):
        rows = _emit_transpose(builder, [vectors[offset] for offset in segment], len(pointers), dtype)
        with builder.use_width(len(segment)):
            for row, pointer in zip(rows, pointers, strict=True):
                builder.emit_store(row, builder.emit_offset(pointer, segment[0], dtype), dtype)


def _split_segments(offsets: Iterable[int], lengths: Iterable[int]) -> Iterator[range]:
    """Partition ``offsets`` into contiguous ranges, each of the first of ``lengths`` that fits."""
    remaining = set(offsets)
    while remaining:
        candidates = (range(min(remaining), min(remaining) + length) for length in lengths)
        segment = next(filter(remaining.issuperset, candidates))
        remaining -= set(segment)
        yield segment


def _load_columns(builder: InstructionBuilder, starts: list[str], count: int, dtype: str) -> list[str]:
    with builder.use_width(count):
        rows = [builder.emit_load(start, dtype) for start in starts]
    return _emit_transpose(builder, rows, count, dtype)


def _load_uint32_columns(builder: InstructionBuilder, starts: list[str], count: int, dtype: str) -> list[str]:
    """Load 32-bit integers in pairs, as 64-bit words. An odd count loads one entry twice."""
    if count == 1:
        return [builder.emit_conversion("zext", _load_columns(builder, starts, 1, dtype)[0], dtype, "int64")]
    words = _load_columns(builder, starts, count // 2, "int64")
    if count == 3:  # a fourth entry might lie outside the array
        words += _load_columns(
            builder, [builder.emit_offset(start, 1, dtype) for start in starts], 1, "int64"
        )
    columns: list[str] = []
    for word in words:
        pair = (
            builder.emit_integer(Op.AND, word, 2**32 - 1),
            builder.emit_binary(Op.RIGHT_SHIFT, word, 32, "uint64"),
        )
        columns += pair if sys.byteorder == "little" else pair[::-1]
    return [*columns[:2], columns[3]] if count == 3 else columns


def _emit_transpose(builder: InstructionBuilder, rows: list[str], column_count: int, dtype: str) -> list[str]:
    """Return the columns of ``rows``, whose number is a power of 2."""
    size = column_count * len(rows)
    with builder.use_width(size):
        if column_count == 1:
            return [builder.emit_pack(rows, dtype)]
        if len(rows) == 1:
            return [builder.emit_extract(rows[0], lane, dtype) for lane in range(size)]
        while len(rows) > 1:
            with builder.use_width(size // len(rows)):
                pairs = zip(rows[::2], rows[1::2], strict=True)
                rows = [builder.emit_shuffle(*pair, range(2 * builder.width), dtype) for pair in pairs]
        return [
            builder.emit_shuffle(rows[0], "poison", range(k, size, column_count), dtype)
            for k in range(column_count)
        ]
