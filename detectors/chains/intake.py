"""Picks the rows that a chain can be made of, in columns, and files them under their process."""

from collections.abc import Callable
from typing import Any

import polars as pl

from gpusleuth.detectors.chains.callers import is_loading, native_frame, python_frame
from gpusleuth.detectors.chains.state import (
    NS_A_MS,
    WAITS,
    Delay,
    Hold,
    Place,
    Process,
    Sample,
    Series,
    SlowCall,
    Tick,
    Watch,
)
from gpusleuth.detectors.frames import spans_of

TIMED_KINDS = ("run_queue", "throttled", "reclaim", "block_io")

_MOST_PROCESSES, _MOST_SERIES, _MOST_ROWS = 1024, 256, 2048
_LONGEST_NAME = 64
_LEAST_DELAY_SHARE, _NOTABLE_DELAY_SHARE = 0.05, 0.1
_NOTABLE_SHARE = 0.05
_WHO = ("batch", "pid", "time_ms", "node", "job", "attempt", "rank")

Record = tuple[Any, ...]
Filer = Callable[[Process, int, Record], None]


def _name(column: str) -> pl.Expr:
    return pl.col(column).str.slice(0, _LONGEST_NAME)


def _file_call(process: Process, time_ms: int, row: Record) -> None:
    tid, function, family, direction, is_notable = row[:5]
    function, direction = function[:_LONGEST_NAME], direction and direction[:_LONGEST_NAME]
    key, family = f"{tid} {function} {direction or ''}", family[:_LONGEST_NAME]
    if not (series := process.calls.get(key)):
        if len(process.calls) >= _MOST_SERIES:
            return
        series = process.calls[key] = Series(tid, function, family, direction, time_ms)
        series.unseen_ms = process.unseen_ms
    tick = Tick(time_ms, *row[5:])
    # Sampled rows come at any pace, and each speaks for its own interval.
    is_sampled = tick.estimated or family == "launch"
    gap_ms = 0 if is_sampled else time_ms - series.last_ms - process.unseen_ms + series.unseen_ms
    tick.span_ms = gap_ms if gap_ms > 1.5 * tick.interval_ms else tick.interval_ms
    series.last_ms, series.unseen_ms = time_ms, process.unseen_ms
    _add(series.recent, tick)
    if is_notable:
        process.notable_ms = max(process.notable_ms, time_ms)


def _file_delay(process: Process, time_ms: int, row: Record) -> None:
    delay = Delay(time_ms, *row)
    _add(process.delays, delay)
    if delay.kind == "tcp_retransmit" or delay.share >= _NOTABLE_DELAY_SHARE:
        process.delayed_ms = max(process.delayed_ms, time_ms)


def _file_slow_call(process: Process, time_ms: int, row: Record) -> None:
    call = SlowCall(time_ms, *row)
    call.frame = call.frame and native_frame(call.frame)
    _add(process.slow, call)


def _file_stack(process: Process, time_ms: int, row: Record) -> None:
    tid, frames = row
    _add(process.samples, Sample(time_ms, tid, python_frame(frames), is_loading(frames)))


def _file_hold(process: Process, time_ms: int, row: Record) -> None:
    process.name = process.name or row[0]
    _add(process.holds, Hold(time_ms, *row[1:]))


def _file_event(process: Process, time_ms: int, row: Record) -> None:
    kind, name, started_ms = row
    process.name = name or process.name
    process.started_ms = started_ms or process.started_ms
    if kind in ("exited", "oom_killed"):
        process.ended_ms = time_ms


def _add(rows: list[Any], row: object) -> None:
    if len(rows) < _MOST_ROWS:
        rows.append(row)


def _selections() -> dict[str, tuple[pl.Expr, list[pl.Expr | str], Filer]]:
    """For each signal: which rows, which columns, and what files them."""
    family, kind, tid = pl.col("family"), pl.col("kind"), pl.col("tid").fill_null(pl.col("pid"))
    has_interval, interval_ns = pl.col("interval_ms") > 0, pl.col("interval_ms") * float(NS_A_MS)
    in_flight, histogram = pl.col("in_flight_ns").fill_null(0), pl.col("histogram").list
    is_notable = family.is_in(["capture", "instantiate"]) | (
        family.is_in(["copy", "alloc", "free", "load"])
        & (pl.col("total_ns") + in_flight >= _NOTABLE_SHARE * interval_ns)
    )
    parts = [f"{each}_ns" for each in TIMED_KINDS]
    gpu = pl.coalesce("gpu_uuid", "pci", pl.col("gpu_index").cast(pl.String))
    return {
        "process_events": (pl.lit(True), ["kind", _name("name"), "started_ms"], _file_event),
        "cuda_calls": (
            has_interval & (pl.min_horizontal("count", "total_ns", "bytes") >= 0),
            [
                *(tid, "function", "family", "direction"),
                *(is_notable.alias("is_notable"), "interval_ms", "count", "total_ns", "bytes"),
                *("estimated", in_flight, pl.when(histogram.sum() > 0).then(histogram.arg_max())),
            ],
            _file_call,
        ),
        "host_delays": (
            has_interval
            & (
                (kind == "tcp_retransmit")
                | kind.is_in(TIMED_KINDS) & (pl.col("total_ns") >= _LEAST_DELAY_SHARE * interval_ns)
            ),
            ["interval_ms", tid, "kind", "count", "total_ns", "blamed_pid", _name("blamed_name")],
            _file_delay,
        ),
        "slow_calls": (
            (pl.col("duration_ns") > 0)
            & (
                (pl.sum_horizontal(parts) >= pl.col("duration_ns") / 4)
                | (pl.col("frames").is_not_null() & ~family.is_in(WAITS))
            ),
            [tid, _name("function"), _name("family"), "duration_ns", *parts, "frames"],
            _file_slow_call,
        ),
        "stacks": (pl.col("source") == "probes", [tid, "frames"], _file_stack),
        "gpu_processes": (
            gpu.is_not_null(),
            [
                *(_name("name"), gpu.alias("gpu"), "gpu_index"),
                pl.when(pl.col("memory_used_bytes").is_between(0, 2.0**60)).then(
                    "memory_used_bytes"
                ),
                pl.col("utilization_pct").fill_nan(None),
            ],
            _file_hold,
        ),
    }


_SELECTIONS = _selections()
_ESTIMATED = -3  # its place in a row of `cuda_calls`
_IS_LIVE = (pl.col("source_id") == 0) & pl.col("pid").is_not_null() & (pl.col("time_ms") > 0)


def _signs(signal: str, rows: pl.DataFrame, calls: pl.DataFrame | None) -> pl.Series:
    """The batches that hold something a chain could begin with."""
    if signal == "cuda_calls":
        rows = rows.filter(pl.col("is_notable") | pl.col("family").is_in(["alloc", "free"]))
    elif signal == "process_events":
        rows = rows.filter(pl.col("kind") != "running")
    elif signal == "gpu_processes":
        jobs = rows.group_by("batch", "gpu").agg(pl.col("job").n_unique())
        rows = jobs.filter(pl.col("job") > 1)
    elif signal == "host_delays" and calls is not None:
        is_long = pl.col("total_ns") >= _NOTABLE_DELAY_SHARE * NS_A_MS * pl.col("interval_ms")
        rows = rows.filter(is_long | (pl.col("kind") == "tcp_retransmit"))
        rows = rows.join(calls.select("batch", "pid"), ["batch", "pid"], "semi")
    elif signal == "slow_calls":  # they only bear out another row
        rows = rows.clear()
    return rows["batch"]


class _ByBatch:
    """One signal's rows. Those of a batch become Python objects only when it is asked for."""

    def __init__(self, filer: Filer, rows: pl.DataFrame) -> None:
        self._filer, self._rows, self._spans = filer, rows, spans_of(rows["batch"])

    def of(self, batch: int) -> list[tuple[Filer, Record]]:
        if not (span := self._spans.get(batch)):
            return []
        return [(self._filer, row) for row in self._rows.slice(span.start, len(span)).rows()]


class Intake:
    """One poll's rows, and what can be said of each batch without reading them one by one."""

    def __init__(self, frames: dict[str, pl.DataFrame]) -> None:
        self.with_signs: set[int] = set()
        self.held_bytes: dict[int, float] = {}
        self.sampled_threads: dict[int, list[int]] = {}
        self._signals: dict[str, _ByBatch] = {}
        for signal, (wanted, columns, filer) in _SELECTIONS.items():
            if signal not in frames:
                continue
            rows = frames[signal].lazy().filter(_IS_LIVE & wanted).select(*_WHO, *columns).collect()
            self._signals[signal] = _ByBatch(filer, rows)
            self.with_signs.update(_signs(signal, rows, frames.get("cuda_calls")).unique())
            if signal == "gpu_processes":
                held = rows.group_by("batch").agg(pl.col("memory_used_bytes").sum())
                self.held_bytes = dict(held.iter_rows())
            elif signal == "cuda_calls":
                sampled = rows.select("batch", "tid").filter(rows["estimated"])
                tids, spans = sampled["tid"].to_list(), spans_of(sampled["batch"])
                self.sampled_threads = {b: tids[s.start : s.stop] for b, s in spans.items()}

    def process_events(self, batch: int) -> list[tuple[Filer, Record]]:
        return events.of(batch) if (events := self._signals.get("process_events")) else []

    def sampled_calls(self, batch: int) -> list[tuple[Filer, Record]]:
        return [each for each in self._signals["cuda_calls"].of(batch) if each[1][_ESTIMATED]]

    def all_rows(self, batch: int) -> list[tuple[Filer, Record]]:
        return [each for rows in self._signals.values() for each in rows.of(batch)]


def file_rows(watch: Watch, rows: list[tuple[Filer, Record]]) -> None:
    processes = watch.processes
    for filer, row in rows:
        pid, time_ms = row[1], row[2]
        if not (process := processes.get(pid)):
            if len(processes) >= _MOST_PROCESSES:
                continue
            process = processes[pid] = Process(pid, Place(*row[3:7]), time_ms)
            watch.calm_ticks = 0
        if time_ms > process.last_ms:
            process.last_ms = time_ms
            # A process learns its rank late, and NVML may see it before its job is known.
            if row[4] and process.place[1:] != row[4:7]:
                process.place = Place(*row[3:7])
        process.unseen_ms = watch.unseen_ms
        filer(process, time_ms, row[7:])
