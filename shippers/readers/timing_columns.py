"""Tells a table of per-rank timings by its columns, and turns its rows into `ranges`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.notation import MAX_RANKS
from gpusleuth.shippers.hostlist import HOST_NAME
from gpusleuth.shippers.identity import identify
from gpusleuth.shippers.readers.table import number

MAX_ROWS = 5_000_000
TOO_MANY_ROWS = f"over {MAX_ROWS:,} rows of timings: keep a few hundred steps"
_CELLS_A_CHUNK = 200_000
_LONGEST_NAME = 200
# With no unit stated, a range is taken to last less than this many seconds.
_LONGEST_LIKELY_S = 1000

_UNITS = {
    "ns|nanos|nanoseconds|nsecs?": 1,
    "us|µs|μs|micros|microseconds|usecs?": 10**3,
    "ms|millis|milliseconds|msecs?": 10**6,
    "s|secs?|seconds": 10**9,
}
_UNIT = f"(?:_(?:in_)?(?:{'|'.join(_UNITS)}))"
_RANK = "(?:global_|world_)?rank(?:_?id)?|worker(?:_id)?"
_STEP = "(?:global_|train_)?(?:step|iter|iteration)(?:_(?:id|idx|num|no))?"
_ROLE = "(?:pp_|pipeline_|pipe_)?stage(?:_id)?|(?:pp|pipeline)_rank|role"
_NAME = "op(?:eration)?(?:_?(?:type|name))?|(?:phase|event|range|timer)(?:_name)?|name|section"
_START, _END = (
    f"(?:t_?)?(?:{w})(?:_?(?:ts|time))?{_UNIT}?" for w in ("start|begin|ts", "end|stop")
)
_DURATION = f"(?:duration|dur|elapsed(?:_time)?|latency|time){_UNIT}?|{'|'.join(_UNITS)}"
_PHASE = re.compile(
    rf"(?!.*(?:(?:^|_)(?:start|end|begin|unix|epoch|wall|eta|per|ts)(?:_|$)|stamp|tokens|samples))"
    rf"(?:.+(?:_?time|_duration|_latency){_UNIT}?|time_.+|.+{_UNIT}"
    r"|forward|backward|fwd|bwd|compute|optimizer|all_?reduce|comm|wait)"
)
_OF_RANK = re.compile(rf"(?:.*_)?rank_?(\d{{1,7}})(?:_time)?{_UNIT}?")
_OF_TIME = re.compile(r"tim(?:e|ing)|duration|latency")
_WORK = "(?:num_|n_)?(?:tokens|samples)|seq_?len|batch_size"

# Some rows of a table, by column name.
Columns = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Layout:
    """Which column holds what."""

    step: str
    rank: str | None
    role: str | None
    node: str | None
    work: str | None
    name: str | None
    start: str | None
    end: str | None
    # The columns of durations, each with the rank that its name gives, if any.
    times: dict[str, int | None]

    @property
    def columns(self) -> list[str]:
        single = (self.step, self.rank, self.role, self.node, self.work, self.name, self.start)
        return [*dict.fromkeys(name for name in (*single, self.end, *self.times) if name)]

    @property
    def rows_a_chunk(self) -> int:
        return max(1, _CELLS_A_CHUNK // max(len(self.times), 1))


def _plain(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:_LONGEST_NAME]).lower()
    return re.sub(r"[\W_]+", "_", words).strip("_")


def layout_of(names: Iterable[str], path: PurePath) -> Layout | None:
    plain = {name: _plain(name) for name in names}

    def first(pattern: str) -> str | None:
        return next((name for name, text in plain.items() if re.fullmatch(pattern, text)), None)

    if not (step := first(_STEP)):
        return None
    rank, name, start, end = first(_RANK), first(_NAME), first(_START), first(_END)
    times: dict[str, int | None] = {}
    if rank or identify(path).get("rank") is not None:
        # A bare "time" may be the clock's, so any other name comes first.
        duration = first(f"(?!time$)(?:{_DURATION})") or (first("time") if name else None)
        if not (name and (duration or (start and end))):
            times = {each: None for each, text in plain.items() if _PHASE.fullmatch(text)}
        if times:
            name = start = end = None
        elif duration:
            times, end = {duration: None}, None
    else:
        # A column for each rank may as well hold losses.
        timed = _OF_TIME.search(path.name.lower())
        times = {
            each: int(match[1])
            for each, text in plain.items()
            if (match := _OF_RANK.fullmatch(text)) and (timed or _unit(each) or "time" in text)
        }
        start = end = None
    if not times and not (start and end):
        return None
    node = first("host(?:_?name)?|node(?:_name)?")
    return Layout(step, rank, first(_ROLE), node, first(_WORK), name, start, end, times)


def _unit(name: str) -> int | None:
    """In nanoseconds."""
    last = _plain(name).rpartition("_")[2]
    return next((ns for pattern, ns in _UNITS.items() if re.fullmatch(pattern, last)), None)


def _numbers(cells: Sequence[Any]) -> list[float | None]:
    values = (number(cell) if isinstance(cell, str) else cell for cell in cells)
    return [v if isinstance(v, int | float) and math.isfinite(v) else None for v in values]


def _counts(cells: Sequence[Any], limit: int) -> list[int | None]:
    """Also from cells such as `rank3`."""
    cells = [re.sub(r"^[A-Za-z_ ]+", "", c) if isinstance(c, str) else c for c in cells]
    return [int(n) if n is not None and 0 <= n < limit else None for n in _numbers(cells)]


def _likely_unit(starts: Iterable[float | None], lengths: Iterable[float | None]) -> int:
    if start := next((start for start in starts if start), None):
        for ns in _UNITS.values():
            if 1e18 < start * ns < 4e18:  # Unix time
                return ns
    ordered = sorted(length for length in lengths if length)
    long = ordered[len(ordered) * 9 // 10] if ordered else 0
    return next((ns for ns in (10**9, 10**6, 10**3) if long * ns < _LONGEST_LIKELY_S * 1e9), 1)


def _in_ns(values: Iterable[float | None], unit: int) -> list[int | None]:
    return [round(v * unit) if v is not None and 0 <= v * unit < 4e18 else None for v in values]


def _lengths(layout: Layout, columns: Columns) -> dict[str, list[float | None]]:
    if not (layout.start and layout.end):
        return {name: _numbers(columns[name]) for name in layout.times}
    pairs = zip(_numbers(columns[layout.start]), _numbers(columns[layout.end]), strict=True)
    return {layout.end: [None if a is None or b is None else b - a for a, b in pairs]}


def _places(layout: Layout, columns: Columns, shared: Row) -> dict[str, Sequence[Any]]:
    steps = _counts(columns[layout.step], 1 << 62)
    places: dict[str, Sequence[Any]] = {"step": steps, "rank": [shared.get("rank")] * len(steps)}
    if layout.rank:
        places["rank"] = _counts(columns[layout.rank], MAX_RANKS)
    if layout.node:
        hosts = {h: h for h in set(columns[layout.node]) if HOST_NAME.fullmatch(str(h or ""))}
        places["node"] = [hosts.get(host) for host in columns[layout.node]]
    return places


def _block(signal: str, columns: Columns, done: int, shared: Row) -> Block:
    """Of the rows that have all but the optional cells."""
    needed = (cells for name, cells in columns.items() if name not in ("node", "role"))
    kept = [index for index, row in enumerate(zip(*needed, strict=True)) if None not in row]
    picked: dict[str, Sequence[Any]] = {
        name: [cells[index] for index in kept] for name, cells in columns.items()
    }
    return Block(signal, picked | {"position": range(done + 1, done + 1 + len(kept))}, shared)


def _texts(cells: Sequence[Any]) -> list[str | None]:
    texts = {cell: str(cell)[:_LONGEST_NAME].removesuffix(".0") for cell in set(cells) - {None, ""}}
    return [texts.get(cell) for cell in cells]


def chunks_of(
    layout: Layout, parts: Iterable[Columns], shared: Row, units: Mapping[str, int]
) -> Iterator[Chunk]:
    """`units` are those of the columns whose type states one, in nanoseconds."""
    done, likely = 0, None
    for columns in parts:
        places, lengths = _places(layout, columns, shared), _lengths(layout, columns)
        count = len(places["step"])
        starts = _numbers(columns[layout.start]) if layout.start else [0.0] * count
        likely = likely or _likely_unit(starts, (n for each in lengths.values() for n in each))
        role: Columns = {"role": _texts(columns[layout.role])} if layout.role else {}
        blocks = []
        for name, values in lengths.items():
            unit = units.get(name) or _unit(name) or likely
            start_unit = units.get(layout.start or "") or _unit(layout.start or "") or unit
            rank = layout.times.get(name)
            label = _plain(name) if _PHASE.fullmatch(_plain(name)) and rank is None else "step"
            ranges: Columns = {
                "name": _texts(columns[layout.name]) if layout.name else [label] * count,
                "start_ns": [start or 0 for start in _in_ns(starts, start_unit)],
                "duration_ns": _in_ns(values, unit),
                **({} if rank is None else {"rank": [rank] * count}),
            }
            blocks.append(_block("ranges", {**places, **role, **ranges}, done, shared))
            done += len(blocks[-1])
        if done and layout.work:
            work: Columns = {"name": ["tokens"] * count, "value": _numbers(columns[layout.work])}
            blocks.append(_block("metrics", {**places, **work}, done, shared))
            done += len(blocks[-1])
        yield [block for block in blocks if len(block)]
    if not done:
        raise UserError("a table of timings in which no row has a rank, a step and a time")
