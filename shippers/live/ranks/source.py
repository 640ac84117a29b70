"""Each tick: how far every rank has come, and which have stopped or ended."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from queue import SimpleQueue

from gpusleuth.schemas.batch import Block, Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live.patterns import Pattern
from gpusleuth.shippers.live.ranks.finder import Finder, Process
from gpusleuth.shippers.live.ranks.page import Report, checked_members
from gpusleuth.shippers.live.ranks.sampler import Sampler, Target
from gpusleuth.shippers.live.ranks.stalls import StallClock
from gpusleuth.shippers.live.source import Source, now_ms

PROCESSES = "processes"
REPEAT_S = 30.0
SCAN_S = 2.0

_JobKey = tuple[str, int]


class _Rank:
    def __init__(self, process: Process, identity: Row, node: str) -> None:
        self.process = process
        self.identity = identity
        self.report: Report | None = None
        self.kind = "running"
        self._node = node
        self._was_stopped = False
        self._stated: tuple[str, Row] | None = None
        self._stated_at = 0.0

    @property
    def shared(self) -> Row:
        place = {name: self.identity[name] for name in ("job", "attempt", "rank")}
        return place | {"node": self._node, "pid": self.process.pid}

    @property
    def target(self) -> Target:
        """Waiting for a stopped rank's dump would only hold up the others'."""
        return Target(self.shared, None if self._was_stopped else self.process.page)

    def look(self, now: float) -> Row | None:
        """Reads its state and counters, and returns an event if one is due."""
        assert self.process.exit is not None
        if self.kind == "exited":
            return None
        state = self.process.exit.state()
        if page := self.process.page:
            self.report = page.report() or page.report() or self.report
        is_stopped = state == "T"  # a debugger's stop is "t"
        if state is None:
            self.kind = "exited"
        elif state not in "ZX":
            self.kind = "stopped" if is_stopped and self._was_stopped else "running"
        self._was_stopped = is_stopped
        if self._stated == (self.kind, self.identity) and now - self._stated_at < REPEAT_S:
            return None
        self._stated, self._stated_at = (self.kind, self.identity), now
        event = self.identity | self.shared | {"kind": self.kind, "time_ms": now_ms()}
        if ending := self.process.exit.ending if state is None else None:
            return event | {"time_ms": ending.time_ms} | self._cause(ending.wait_status)
        return event

    def _cause(self, status: int | None) -> Row:
        if status is None:
            return {"exit_code": 0} if self.report and self.report.clean else {}
        if os.WIFSIGNALED(status):
            return {"signal": os.WTERMSIG(status)}
        return {"exit_code": os.WEXITSTATUS(status)}

    def progress(self) -> Iterator[Row]:
        for group in self.report.groups if self.report and self.process.is_confirmed else ():
            yield self.shared | {
                "group": group.name,
                "description": group.description or None,
                "members": checked_members(group.members),
                "enqueued": group.enqueued,
                "completed": group.completed,
            }


class Ranks(Source):
    def __init__(
        self, *, node: str, job_patterns: Sequence[Pattern], finder: Finder | None = None
    ) -> None:
        super().__init__("ranks", node, subject=PROCESSES)
        self._finder = finder or Finder(node, job_patterns)
        self._found: SimpleQueue[Process] = SimpleQueue()
        self._scan_problem: str | None = None
        self._closed = threading.Event()
        self._sampler = Sampler()
        self._ranks: dict[Process, _Rank] = {}
        self._identities: dict[int, Row] = {}
        self._clocks: dict[_JobKey, StallClock] = {}
        self._positions = count(time.time_ns() // 1000)
        threading.Thread(target=self._scan, name="rank finder", daemon=True).start()

    def identities(self) -> dict[int, Row]:
        """The ranks as of the last read, by pid. Any thread may ask."""
        return self._identities

    def close(self) -> None:
        self._closed.set()

    def _scan(self) -> None:
        while not self._closed.is_set():
            try:
                for process in self._finder.scan():
                    self._found.put(process)
                forbidden = "other users' ranks cannot be read without root"
                self._scan_problem = forbidden if self._finder.is_forbidden else None
            except Exception as error:  # the next scan may work
                self._scan_problem = f"{type(error).__name__}: {error}"
            self._closed.wait(SCAN_S)

    def read(self) -> list[Chunk]:
        now = time.monotonic()
        jobs = self._jobs()
        events = [row for rank in self._ranks.values() if (row := rank.look(now))]
        self._identities = {
            process.pid: rank.identity | {"is_hooked": process.is_confirmed}
            for process, rank in self._ranks.items()
            if rank.kind != "exited"
        }
        progress: list[Row] = []
        for key, ranks in jobs.items():
            living = [rank for rank in ranks if rank.kind != "exited"]
            successors = {rank.identity["rank"] for rank in living}
            for rank in ranks:
                is_replaced = rank.kind == "exited" and rank.identity["rank"] in successors
                if not is_replaced:
                    progress += rank.progress()
                if is_replaced or not living:
                    del self._ranks[rank.process]
            self._sample_if_stalled(key, living, now)
        self._clocks = {key: clock for key, clock in self._clocks.items() if key in jobs}
        if self._scan_problem:
            self.health.trouble(PROCESSES, self._scan_problem)
        else:
            self.health.fine(PROCESSES)
        return [
            *self._chunk("process_events", events, {"source": PROCESSES}),
            *self._chunk("progress", progress, {"source": "progress", "time_ms": now_ms()}),
            *self._sampler.take(self.health),
        ]

    def _jobs(self) -> dict[_JobKey, list[_Rank]]:
        while not self._found.empty():
            process = self._found.get()
            self._ranks[process] = _Rank(process, {}, self.node)
        jobs = defaultdict(list)
        for process, rank in list(self._ranks.items()):
            if identity := process.identity:
                rank.identity = identity
                jobs[identity["job"], identity["attempt"]].append(rank)
            else:
                del self._ranks[process]
        return jobs

    def _sample_if_stalled(self, key: _JobKey, living: list[_Rank], now: float) -> None:
        reports = [rank.report for rank in living if rank.report and rank.report.groups]
        counters = [(report.activity, report.groups) for report in reports]
        if counters and self._clocks.setdefault(key, StallClock(now)).is_due(counters, now):
            self._sampler.sample([rank.target for rank in living])

    def _chunk(self, signal: str, rows: list[Row], shared: Row) -> list[Chunk]:
        placed = [row | {"position": next(self._positions)} for row in rows]
        return [[Block.of_rows(signal, placed, shared)]] if rows else []
