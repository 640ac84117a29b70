"""Decodes many NodeBatches at once into one frame a signal, without a Python object a row."""

import contextlib
import io
import json
import secrets
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import fastavro
import polars as pl
import pyarrow as pa
import pyruhvro

from gpusleuth.detectors.frames import Telemetry, frame_schema
from gpusleuth.schemas.batch import BatchHeader
from gpusleuth.schemas.codec import PREFIX_BYTES, Codec, DecodeError, writer_fingerprint
from gpusleuth.schemas.definitions import schema_of, signals
from gpusleuth.stream_jobs.records import Record, Rejected

_SENTINEL = "_sentinel"


def _avro(schema: Any, value: Any) -> bytes:
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, value)
    return buffer.getvalue()


def _widened(node: Any) -> Any:
    """Ints and booleans as longs. The decoder wraps an int that is too large; a cast won't."""
    if isinstance(node, list):
        return [_widened(branch) for branch in node]
    if isinstance(node, dict):
        nested = {key: _widened(node[key]) for key in ("type", "fields", "items") if key in node}
        return nested | ({"name": node["name"]} if "name" in node else {})
    return "long" if node in ("int", "boolean") else node


@cache
def _reading_schema() -> str:
    schema = _widened(schema_of("NodeBatch"))
    schema["fields"].append({"name": _SENTINEL, "type": "long"})
    return json.dumps(schema)


def _read_columns(records: Sequence[Record]) -> Telemetry:
    """Raises DecodeError if any of the messages is corrupt."""
    # The decoder ignores what follows a record. So a number that no writer can know follows each
    # message, and must be what it reads last.
    sentinel = secrets.randbits(62)
    ending = _avro("long", sentinel)
    values = [b"".join((memoryview(record.value)[PREFIX_BYTES:], ending)) for record in records]
    try:
        table = pyruhvro.deserialize_array(values, _reading_schema())
        if set(table[_SENTINEL].to_pylist()) != {sentinel}:
            raise DecodeError("not a NodeBatch: the record does not end with the message")
        table.validate(full=True)  # above all, that strings are UTF-8
        lists = {signal: table[signal] for signal in signals() if len(table[signal].values)}
        rows = {name: pa.RecordBatch.from_struct_array(lists[name].values) for name in lists}
        frames = {name: _signal_frame(name, rows[name], lists[name]) for name in lists}
        scalars = table.select(BatchHeader.__struct_fields__).to_pylist()
    except (ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DecodeError(f"not a NodeBatch: {str(error).splitlines()[0]}") from error
    headers = [BatchHeader(**row | {"final": bool(row["final"])}) for row in scalars]
    return Telemetry(headers, [record.timestamp_ms for record in records], frames, as_decoded=rows)


def _signal_frame(signal: str, rows: pa.RecordBatch, lists: pa.ListArray) -> pl.DataFrame:
    schema = frame_schema(signal)
    columns = [*pl.DataFrame(rows), pl.Series("batch", lists.value_parent_indices())]
    return pl.DataFrame(
        [c if c.dtype == schema[c.name] else c.cast(schema[c.name]) for c in columns]
    )


def _joined(parts: Sequence[Telemetry]) -> Telemetry:
    headers: list[BatchHeader] = []
    frames: dict[str, list[pl.DataFrame]] = {}
    for part in parts:
        for signal, frame in part.frames.items():
            shifted = frame.with_columns(frame["batch"] + len(headers))
            frames.setdefault(signal, []).append(shifted)
        headers += part.headers
    return Telemetry(
        headers,
        [time for part in parts for time in part.appended_ms],
        {signal: pl.concat(pieces) for signal, pieces in frames.items()},
    )


def batches_between(telemetry: Telemetry, start: int, stop: int) -> Telemetry:
    """Batches `start` to `stop`, numbered from 0. The frames share the whole's memory."""
    frames = {}
    for signal, frame in telemetry.frames.items():
        batches = frame["batch"]
        low, high = bisect_left(batches, start), bisect_left(batches, stop)
        if low < high:
            part = frame.slice(low, high - low)
            frames[signal] = part.replace_column(part.width - 1, part["batch"] - start)
    return Telemetry(telemetry.headers[start:stop], telemetry.appended_ms[start:stop], frames)


def _rewritten(codec: Codec, record: Record) -> Record:
    """In this version's schema, by way of fastavro, which also explains what is corrupt."""
    row = codec.decode(record.value)
    try:
        return record._replace(value=codec.encode(row))
    except (ValueError, TypeError, OverflowError) as error:
        raise DecodeError(f"not a NodeBatch: {error}") from error


def _read_around_corrupt(codec: Codec, some: Sequence[Record]) -> Iterator[Telemetry | Rejected]:
    with contextlib.suppress(DecodeError):
        yield _read_columns(some)
        return
    if half := len(some) // 2:
        yield from _read_around_corrupt(codec, some[:half])
        yield from _read_around_corrupt(codec, some[half:])
        return
    try:
        yield _read_columns([_rewritten(codec, some[0])])
    except DecodeError as error:
        yield Rejected(some[0], str(error))


def decode_telemetry(codec: Codec, records: Sequence[Record]) -> tuple[Telemetry, list[Rejected]]:
    """The readable messages in their order, and the others.

    What becomes of a message never depends on the messages beside it.
    """
    parts: list[Telemetry] = []
    rejected: list[Rejected] = []
    current: list[Record] = []
    for record in records:
        try:
            is_current = writer_fingerprint(record.value) == codec.fingerprint
            current.append(record if is_current else _rewritten(codec, record))
        except DecodeError as error:
            rejected.append(Rejected(record, str(error)))
    originals = {record[:2]: record for record in records}
    for part in _read_around_corrupt(codec, current) if current else ():
        if isinstance(part, Rejected):
            rejected.append(part._replace(record=originals[part.record[:2]]))
        else:
            parts.append(part)
    return parts[0] if len(parts) == 1 else _joined(parts), rejected
