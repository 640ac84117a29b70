"""Events and verdicts in the shape that their tables take."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

import msgspec
import pyarrow as pa

from gpusleuth.schemas.definitions import signals
from gpusleuth.schemas.verdict import Verdict

_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "double": pa.float64(),
    "string": pa.string(),
    "array": pa.large_list(pa.int64()),
}
# What each row takes from its batch. A signal's own field of the same name wins.
_ENVELOPE = {
    "cluster": "string",
    "replay": "string",
    "origin": "string",
    "epoch": "long",
    "seq": "long",
    "received_ms": "long",
}
# What DateTime64 holds in every ClickHouse version.
_EARLIEST = datetime(1900, 1, 1, tzinfo=UTC)
_LATEST = datetime(2299, 12, 31, tzinfo=UTC)


@cache
def event_schema(signal: str) -> pa.Schema:
    types = _ENVELOPE | {field.name: field.type for field in signals()[signal]}
    return pa.schema({name: _ARROW_TYPES[type_name] for name, type_name in types.items()})


def event_rows(signal: str, rows: pa.Table) -> pa.Table:
    """The table's columns only, in plain Arrow types that any server version reads.

    A column of nothing but nulls is left to the server, since Arrow would send it at full size.
    """
    schema = pa.schema(f for f in event_schema(signal) if rows[f.name].null_count < len(rows))
    return rows.select(schema.names).cast(schema)


def _column_value(value: Any) -> Any:
    if isinstance(value, datetime):
        moment = value if value.tzinfo else value.replace(tzinfo=UTC)
        return f"{min(max(moment, _EARLIEST), _LATEST).astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3]
    if isinstance(value, dict):
        return {name: _column_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_column_value, value))
    if type(value) is int:
        return min(max(value, -(2**63)), 2**63 - 1)
    return value


def verdict_rows(verdicts: Sequence[Verdict]) -> bytes:
    """JSONEachRow: a column a field for SQL, and `document`, which loses nothing."""
    lines = []
    for verdict in verdicts:
        row = _column_value(msgspec.to_builtins(verdict, builtin_types=(datetime,)))
        row["document"] = json.dumps(msgspec.to_builtins(verdict))
        lines.append(json.dumps(row, ensure_ascii=False))
    return "\n".join(lines).encode(errors="replace")
