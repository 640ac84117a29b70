"""ranges and metrics: what each annotating process has written since the last tick."""

import os
import threading
import time
from dataclasses import dataclass, field
from itertools import count, islice

from gpusleuth.schemas import ring
from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import proc
from gpusleuth.shippers.live.samplers.annotations.finder import Finder, Found
from gpusleuth.shippers.live.samplers.annotations.reader import Record
from gpusleuth.shippers.live.samplers.annotations.thinning import Thinning
from gpusleuth.shippers.live.source import Source, now_ms
from gpusleuth.shippers.live.workloads import Workloads

SOURCE = "annotate"
MOST_RINGS = 512
# For the whole node. `trace` has no budget for its own CPU, and its user wants every range.
ROWS_A_TICK, ROWS_A_TRACED_TICK = 500, 50_000
_READ_FOR_EACH_SENT = 16
_RINGS_A_PROCESS = 4
SCAN_S, _TRACED_SCAN_S = 2.5, 0.05
_TELL_LOSSES_EVERY_S = 60.0
_LONGEST_NS = 10**15
_OLDEST_NS = 3600 * 10**9


@dataclass
class _Writer:
    found: Found
    place: Row | None = None
    thinning: Thinning = field(default_factory=Thinning)
    is_busy: bool = True
    has_joined_late: bool = False

    def exists(self) -> bool:
        """Also as a zombie."""
        try:
            return proc.stat(self.found.pid).started == self.found.started
        except OSError:
            return False


class Annotations(Source):
    def __init__(self, workloads: Workloads) -> None:
        super().__init__("annotations", workloads.node, subject=SOURCE)
        self._workloads, self._scope = workloads, workloads.scope
        self._finder = Finder(self._scope)
        self._writers: list[_Writer] = []
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._positions = count(time.time_ns() // 1000)
        self._has_scanned = False
        self._lost = self._told_lost = 0
        self._tell_at = self._scan_at = 0.0

    def describe(self) -> str:
        whose = "any process" if os.geteuid() == 0 else "this user's processes"
        return f"reads ranges and metrics from {whose}"

    def close(self) -> None:
        self._closed.set()

    def read(self) -> list[Chunk]:
        if self._scope and not self._has_scanned:
            threading.Thread(target=self._scan_often, name="ring finder", daemon=True).start()
        if self._scope or time.monotonic() >= self._scan_at:
            self._scan_at = time.monotonic() + SCAN_S
            self._scan()
        workloads, writers, blocks = self._workloads.current(), list(self._writers), []
        budget = ROWS_A_TRACED_TICK if self._scope else ROWS_A_TICK
        share = budget // max(sum(writer.is_busy for writer in writers), 1)
        for writer in writers:
            workload = workloads.get(writer.found.pid)
            if workload and workload.started == writer.found.started:
                writer.place = workload.place
            elif writer.exists():
                self._workloads.notice(writer.found.pid)
            else:
                with self._lock:
                    self._writers.remove(writer)
            if writer.place:  # until then the ring keeps its records
                blocks += self._blocks(writer, share if writer.is_busy else share // len(writers))
        self._tell_losses()
        return [[block] for block in blocks if len(block)]

    def _scan_often(self) -> None:
        """A traced command may be over within one tick, and its ring would go with it."""
        while not self._closed.wait(_TRACED_SCAN_S):
            self._scan()

    def _scan(self) -> None:
        with self._lock:
            for found in self._finder.scan():
                writer = _Writer(found, has_joined_late=not self._has_scanned)
                if writer.has_joined_late:  # an earlier run may have sent what it holds
                    found.ring.skip_to_end()
                if self._scope:
                    writer.place = {"job": self._scope.job, "attempt": 0, "pid": found.pid}
                own = [each for each in self._writers if each.found.pid == found.pid]
                if len(own) >= _RINGS_A_PROCESS:
                    self._writers.remove(own[0])
                if len(self._writers) < MOST_RINGS:
                    self._writers.append(writer)
                    self._workloads.notice(found.pid)
                else:
                    self.health.trouble(SOURCE, f"only {MOST_RINGS} processes are read")
            if len(self._writers) < MOST_RINGS:
                self.health.fine(SOURCE)
            self._has_scanned = True

    def _blocks(self, writer: _Writer, most: int) -> list[Block]:
        records, lost = writer.found.ring.read(max(most, 1) * _READ_FOR_EACH_SENT)
        writer.is_busy = bool(records)
        if not records:
            self._lost += lost
            return []
        kept = writer.thinning.within(most, records, bool(lost) or writer.has_joined_late)
        kept = list(filter(_is_sound, kept))
        self._lost += lost + (0 if writer.has_joined_late else len(records) - len(kept))
        writer.has_joined_late = False
        shared = {"source": SOURCE, "node": self.node, **(writer.place or {})}
        ranges = [each for each in kept if each[1] == ring.RANGE]
        metrics = [each for each in kept if each[1] == ring.METRIC]
        of_ranges = self._columns(ranges) | {
            "start_ns": [each[3] for each in ranges],
            "duration_ns": [each[4] - each[3] for each in ranges],
        }
        of_metrics = self._columns(metrics) | {"value": [each[5] for each in metrics]}
        return [Block("ranges", of_ranges, shared), Block("metrics", of_metrics, shared)]

    def _columns(self, records: list[Record]) -> Row:
        wall_ms, now_ns = now_ms(), time.monotonic_ns()
        return {
            "name": [each[0].partition(b"\0")[0].decode(errors="ignore") for each in records],
            "step": [None if each[2] == ring.NO_STEP else each[2] for each in records],
            # A container may have a monotonic clock of its own.
            "time_ms": [
                wall_ms - (age_ns // 10**6 if 0 < (age_ns := now_ns - each[4]) < _OLDEST_NS else 0)
                for each in records
            ],
            "position": list(islice(self._positions, len(records))),
        }

    def _tell_losses(self) -> None:
        if self._lost > self._told_lost and (self._scope or time.monotonic() >= self._tell_at):
            self._lost = self._told_lost = min(self._lost, ring.MOST_STEPS)
            self._tell_at = time.monotonic() + _TELL_LOSSES_EVERY_S
            self.health.lost(SOURCE, "ranges come faster than they are sent", self._lost)


def _is_sound(record: Record) -> bool:
    _, kind, step, start_ns, end_ns, _, _ = record
    is_timed = 0 <= start_ns <= end_ns < min(start_ns + _LONGEST_NS, 1 << 62)
    return is_timed and kind in (ring.RANGE, ring.METRIC) and ring.NO_STEP <= step < ring.MOST_STEPS
