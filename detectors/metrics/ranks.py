"""Keeps each rank's latest timings, workloads and checksums, to compare them with its peers'."""

import re
from collections import defaultdict
from typing import Any

import msgspec
import polars as pl

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics import names
from gpusleuth.detectors.metrics.points import LOWER, Found, Notes, cited, kept
from gpusleuth.schemas.findings import Finding, Role

_MOST_SPEAKERS = 20_000
_KEPT = 96
# After its first lines, a rank's summary is sent only so often, unless it has a new checksum.
_SEND_EVERY, _ALWAYS_SEND = 16, 48
_HOST = re.compile(names.HOST, re.IGNORECASE)

TELLING = "|".join([*names.DURATIONS.values(), names.CHECKSUM, names.GRAD_NORM, names.WORK])


class Reading(msgspec.Struct, array_like=True, gc=False):
    """What one line says of a rank. Times are in seconds."""

    step: int | None
    line: int | None
    compute: float | None
    forward: float | None
    backward: float | None
    wait: float | None
    whole: float | None
    work: float | None
    stage: int | None
    # As printed, since they are compared for equality.
    grad_norm: str | None
    checksum: str | None


class _Tail(msgspec.Struct):
    count: int = 0
    readings: list[Reading] = []


def _seconds(pattern: str) -> pl.Expr:
    text = LOWER.str.extract(pattern)
    number = text.str.extract(r"([0-9][0-9.e+-]*)(?: ?ms)?$").cast(pl.Float64, strict=False)
    return number / pl.when(text.str.contains("ms", literal=True)).then(1000).otherwise(1)


def _whole_number(*patterns: str) -> pl.Expr:
    texts = pl.coalesce(LOWER.str.extract(pattern) for pattern in patterns)
    return texts.str.replace_all(",", "", literal=True).cast(pl.Int64, strict=False)


_READING = [
    _whole_number(names.STEP).fill_null(pl.col("bar")).alias("step"),
    pl.col("line"),
    *(_seconds(pattern).alias(name) for name, pattern in names.DURATIONS.items()),
    _whole_number(names.WORK, names.SAMPLES).cast(pl.Float64).alias("work"),
    _whole_number(names.STAGE).alias("stage"),
    LOWER.str.extract(names.GRAD_NORM).alias("grad_norm"),
    LOWER.str.extract(names.CHECKSUM).alias("checksum"),
]


def scan(points: pl.DataFrame, notes: Notes) -> Found:
    room = _KEPT + _SEND_EVERY
    speakers = (
        points.select("run", "who")
        .with_row_index()
        .drop_nulls()
        .group_by("run", "who", maintain_order=True)
        .agg(pl.col("index").tail(room), pl.len())
    )
    if speakers.is_empty():
        return
    points = points[speakers["index"].explode()]
    readings = [Reading(*values) for values in points.lazy().select(_READING).collect().rows()]
    end = 0
    for run, who, count in speakers.select("run", "who", "len").iter_rows():
        tails = notes[run].setdefault("ranks", {})
        end += (fresh := min(count, room))
        if who not in tails and len(tails) >= _MOST_SPEAKERS:
            continue
        tail = kept(tails, who, _Tail)
        before, tail.count = tail.count, tail.count + count
        tail.readings = (tail.readings + readings[end - fresh : end])[-room:]
        unsent = _unsent(tail)
        # One line that happens to hold the word "rank" is no rank's series.
        if unsent < fresh and (tail.count > 1 or tail.readings[0].checksum):
            point = points.row(end - 1 - unsent, named=True)
            finding = cited(point, "rank_readings", Role.CONTEXT)
            finding.variant = who
            if _HOST.search(point["lower"]) and (host := _HOST.search(point["part"])):
                finding.node = host[1]
            sent = tail.readings[: len(tail.readings) - unsent][-_KEPT:]
            finding.details = {"as_of": tail.count, "readings": msgspec.json.encode(sent).decode()}
            yield run, finding
            if _calls_for_comparison(sent[-1], before, tail.count):
                due = {"kind": "ranks_due", "role": Role.CLUE, "details": {"as_of": tail.count}}
                yield run, msgspec.structs.replace(finding, **due)


def _unsent(tail: _Tail) -> int:
    """How many of the latest readings wait for the next summary."""
    waiting = tail.count % _SEND_EVERY if tail.count > _ALWAYS_SEND else 0
    return next((back for back in range(waiting) if tail.readings[-1 - back].checksum), waiting)


def _calls_for_comparison(latest: Reading, before: int, count: int) -> bool:
    """No rank knows by itself that it is the odd one, so a live job is looked at now and then."""
    timed = latest.compute or latest.forward or latest.backward or latest.wait
    return bool(latest.checksum or (timed and before // _ALWAYS_SEND < count // _ALWAYS_SEND))


# Runs before the last one count down from 0. Without steps, so do a rank's readings.
Moment = tuple[int, int]


class RankReadings:
    """A job's readings, lined up across its ranks."""

    def __init__(self, job: Job) -> None:
        self.findings: dict[int, Finding] = {}
        self._tails: list[tuple[int, list[Reading]]] = []
        for found in job.of("rank_readings"):
            if found.rank is not None:
                self.findings[found.rank] = found
                self._tails.append((found.rank, _decoded(found)))

    def of(self, field: str) -> dict[Moment, dict[int, Any]]:
        """Each moment's values by rank, oldest first."""
        table: dict[Moment, dict[int, Any]] = defaultdict(dict)
        for rank, readings in sorted(self._tails, key=lambda tail: tail[0]):
            run, later = 0, None
            telling = (each for each in reversed(readings) if getattr(each, field) is not None)
            for back, reading in enumerate(telling):
                step = -1 - back if reading.step is None else reading.step
                run -= later is not None and step > later
                table[run, step].setdefault(rank, getattr(reading, field))
                later = step
        return dict(sorted(table.items()))


def _decoded(found: Finding) -> list[Reading]:
    return msgspec.json.decode(str(found.details["readings"]), type=list[Reading])
