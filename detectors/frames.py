"""The engine's input: any number of NodeBatches, as one polars frame a signal."""

import dataclasses
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, pairwise, starmap
from typing import Any, Self

import polars as pl

from gpusleuth.schemas.batch import BatchHeader, Block
from gpusleuth.schemas.definitions import signals

_DTYPES: dict[str, pl.DataType] = {
    "string": pl.String(),
    "long": pl.Int64(),
    "int": pl.Int32(),
    "double": pl.Float64(),
    "boolean": pl.Boolean(),
    "array": pl.List(pl.Int64()),
}

# Up to this many rows, copying a block's values costs less than a frame of its own.
_SMALL_BLOCK_ROWS = 2000
_ROWS_AT_ONCE = 2000


@cache
def frame_schema(signal: str) -> pl.Schema:
    """The signal's fields, then `batch`: the index of the row's header."""
    fields = {field.name: _DTYPES[field.type] for field in signals()[signal]}
    return pl.Schema({**fields, "batch": pl.UInt32()})


def _frame(block: Block, batch: int) -> pl.DataFrame:
    schema = frame_schema(block.signal)
    constants = {field.name: field.default for field in signals()[block.signal]}
    constants |= block.shared | {"batch": batch}
    frame = pl.DataFrame(
        [pl.Series(name, values, schema[name]) for name, values in block.columns.items()]
    )
    return frame.with_columns(
        pl.lit(value, schema[name]).alias(name)
        for name, value in constants.items()
        if name not in block.columns
    ).select(schema.names())


def _joined(blocks: list[Block]) -> list[Block]:
    """Many small blocks of one signal as one."""
    if len(blocks) == 1 or max(map(len, blocks)) > _SMALL_BLOCK_ROWS:
        return blocks
    signal = blocks[0].signal
    given = {name for block in blocks for name in (*block.columns, *block.shared)}
    fields = [field for field in signals()[signal] if field.name in given]
    columns: dict[str, Any] = {field.name: [] for field in fields}
    for block in blocks:
        rows = len(block)
        for field in fields:
            values = block.columns.get(field.name)
            columns[field.name] += values or [block.shared.get(field.name, field.default)] * rows
    return [Block(signal, columns)]


@dataclasses.dataclass(frozen=True)
class Telemetry:
    """Batches in the order of their arrival. A signal with no rows has no frame."""

    headers: list[BatchHeader]
    # When the broker appended each batch. Windows run on this, since node clocks jump.
    appended_ms: list[int]
    frames: dict[str, pl.DataFrame]
    # The dead letters among them, each with its append time.
    redriven: frozenset[tuple[BatchHeader, int]] = frozenset()
    # The same rows in Arrow, where a decoder has them. It saves the store a conversion.
    as_decoded: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_blocks(cls, header: BatchHeader, blocks: Iterable[Block]) -> Self:
        """One batch that did not come through a broker."""
        parts: dict[str, list[Block]] = {}
        for block in filter(len, blocks):
            parts.setdefault(block.signal, []).append(block)
        frames = {
            signal: pl.concat(_frame(block, 0) for block in _joined(own))
            for signal, own in parts.items()
        }
        return cls([header], [header.watermark_ms], frames)


def tuples_of(frame: pl.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Column by column, which for many rows takes half the time of `iter_rows`."""
    for part in frame.iter_slices(_ROWS_AT_ONCE):
        yield from zip(*(column.to_list() for column in part), strict=True)


def spans_of(keys: pl.Series) -> dict[int, range]:
    """The indices of each key's rows, which must lie together."""
    lengths, values = (column.to_list() for column in keys.rle().struct.unnest())
    return dict(zip(values, starmap(range, pairwise(accumulate(lengths, initial=0))), strict=True))


def with_printed_ranks(logs: pl.DataFrame) -> pl.DataFrame:
    """Fills `rank` from PyTorch's own `[rank3]:` prefix, for storing the lines."""
    # A group to capture the number would make the search several times slower.
    prefix = pl.col("text").str.extract(r"^(?:\S*\s*\S*: ?)?\[rank[0-9]{1,7}\]:", 0)
    digits = prefix.str.strip_suffix("]:").str.tail(7).str.strip_chars_start(": [rank")
    printed = digits.cast(pl.Int32)
    return logs.with_columns(pl.col("rank").fill_null(printed))
