"""Turns a training's records, each a mapping of names to values, into `metrics` rows."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.hostlist import HOST_NAME
from gpusleuth.shippers.readers.table import number

_RECORDS_A_BLOCK = 5000
_MOST_NAMES = 256
_DEEPEST = 3
_OF_TRAINING = re.compile(
    r"loss|grad.?norm|reward|checksum|(?:compute|forward|backward|fwd|step|iter|wait).?(?:time|ms|s$)"
    r"|(?:mem\w*|max|peak).?(?:alloc|reserved)|(?:allocated|reserved).?(?:bytes|[mg]i?b)|gpu.?mem"
)
_STEPS = (
    *("global_step", "trainer/global_step", "train/global_step", "step", "_step", "steps"),
    *("iteration", "iter", "it", "update", "num_updates", "batch"),
)
_RANKS = ("rank", "global_rank")
_NODES = ("host", "hostname", "node")
# A table with one value a row, as MLflow and TensorBoard's readers export them.
_NAME_COLUMNS = ("name", "metric", "tag", "key")
_CHECKSUM = re.compile(r"checksum|hash|crc|digest")
_HEX = re.compile(r"(?:0x)?([0-9a-f]{6,12})[0-9a-f]*")

Record = tuple[int | None, Mapping[str, Any]]


def flat(record: Mapping[str, Any], depth: int = 1) -> dict[str, Any]:
    """With nested names joined by slashes."""
    values: dict[str, Any] = {}
    for name, value in islice(record.items(), _MOST_NAMES):
        if isinstance(value, dict) and depth < _DEEPEST:
            values |= {f"{name}/{key}": inner for key, inner in flat(value, depth + 1).items()}
        else:
            values[name] = value
    return values


def _own_names(record: Mapping[str, Any]) -> dict[str, Any]:
    """Without the name and value of a one-value record, which become one entry."""
    keys = {name.lower(): name for name in record}
    label = next((keys[name] for name in _NAME_COLUMNS if name in keys), None)
    if label is None or "value" not in keys or not isinstance(record[label], str):
        return dict(record)
    rest = {name: value for name, value in record.items() if name not in (label, keys["value"])}
    return rest | {record[label]: record[keys["value"]]}


def is_of_training(record: Mapping[str, Any]) -> bool:
    names = [name.lower() for name in _own_names(record)]
    counted = any(name in (*_STEPS, "epoch") for name in names)
    return any(_OF_TRAINING.search(name) and (counted or "loss" in name) for name in names)


def _value(name: str, value: object) -> float | None:
    if isinstance(value, str):
        # Checksums are only ever compared, for which their first digits will do.
        if _CHECKSUM.search(name.lower()) and (digits := _HEX.fullmatch(value.lower())):
            return float(int(digits[1], 16))
        return number(value) if value else None
    if isinstance(value, int) and not isinstance(value, bool):
        return float(value) if value.bit_length() < 1000 else None
    return value if isinstance(value, float) else None


def _take_count(values: dict[str, float], names: Iterable[str], limit: int) -> int | None:
    keys = {name.lower(): name for name in values}
    taken = [values.pop(keys[name]) for name in names if name in keys]
    return next((int(n) for n in taken if math.isfinite(n) and 0 <= n < limit), None)


def _rows(line: int | None, record: Mapping[str, Any], shared: Row) -> Iterator[Row]:
    record = _own_names(record)
    values = {name: n for name, value in record.items() if (n := _value(name, value)) is not None}
    step, rank = _take_count(values, _STEPS, 1 << 62), _take_count(values, _RANKS, 1 << 31)
    hosts = (value for name, value in record.items() if name.lower() in _NODES)
    node = next(
        (host for host in hosts if isinstance(host, str) and HOST_NAME.fullmatch(host)), None
    )
    place = {
        "line": line,
        "step": step,
        "rank": shared.get("rank") if rank is None else rank,
        "node": node or shared.get("node"),
    }
    for name, value in islice(values.items(), _MOST_NAMES):
        yield place | {"name": name[:200].encode(errors="replace").decode(), "value": value}


def chunks_of(records: Iterable[Record], shared: Row) -> Iterator[Chunk]:
    positions, remaining = count(1), iter(records)
    while block := list(islice(remaining, _RECORDS_A_BLOCK)):
        rows = [row for line, record in block for row in _rows(line, record, shared)]
        for row in rows:
            row["position"] = next(positions)
        if rows:
            yield [Block.of_rows("metrics", rows, shared)]
