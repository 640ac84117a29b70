"""Each tick: read what the probes have summed, and decide what they look at next."""

import struct
import threading
import time
from collections import defaultdict

from gpusleuth.bpf.loader import ProbesUnavailableError, Program, load, missing_requirement
from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.notation import NCCL_PROBES
from gpusleuth.shippers.live.ranks.sampler import Sampler, Target
from gpusleuth.shippers.live.samplers.probes import collectives
from gpusleuth.shippers.live.samplers.probes.delays import take_delays
from gpusleuth.shippers.live.samplers.probes.follower import Follower
from gpusleuth.shippers.live.samplers.probes.lives import Lives
from gpusleuth.shippers.live.samplers.probes.process import Process
from gpusleuth.shippers.live.samplers.probes.slow_calls import SlowCalls
from gpusleuth.shippers.live.samplers.probes.totals import Totals
from gpusleuth.shippers.live.source import Source, Stamper
from gpusleuth.shippers.live.workloads import Workloads

SOURCE = "probes"
_SOURCES = {
    "process_events": "workloads",
    "host_delays": "scheduler",
    "cuda_calls": SOURCE,
    "slow_calls": SOURCE,
    "progress": NCCL_PROBES,
}
_DROPPED = ("calls", "slow calls", "host delays", "process events")
_MODES = {
    "multi": "multi-uprobe links; launches are sampled",
    "perf": "perf-event uprobes; launches are timed only during an anomaly",
}
_UNTIMED = (
    "this kernel's return probes may kill a process under seccomp, so its calls are not timed"
)
_RETRY_S = 300.0
_STACKS_EVERY_S = 1.9
_DROPS_EVERY_S = 30.0


class _Session:
    """What exists once the program is loaded."""

    def __init__(self, program: Program, workloads: Workloads, is_exact: bool) -> None:
        self.program = program
        self.mode = program.mode
        self.absent = program.attach_tracepoints()
        self.totals = Totals(program)
        self.slow_calls = SlowCalls(program.ring("slow_calls"))
        self.follower = Follower(program, self.totals, workloads, is_exact=is_exact)
        self.read_at_ns = time.monotonic_ns()


class Probes(Source):
    def __init__(self, workloads: Workloads, *, mode: str = "auto", is_exact: bool = False) -> None:
        super().__init__(SOURCE, workloads.node, subject=SOURCE)
        self._workloads, self._mode, self._is_exact = workloads, mode, is_exact
        self._stampers = {each: Stamper(each, name, self.node) for each, name in _SOURCES.items()}
        self._session: _Session | None = None
        self._starting = threading.Lock()
        self._start_at_s = self._stacks_at_s = self._drops_at_s = 0.0
        self._lives = Lives()
        self._stacks: Sampler | None = None
        self._dropped = 0

    def read(self) -> list[Chunk]:
        if not (session := self._session or self._start()):
            return []
        current = self._workloads.current()
        with session.follower.lock:
            if self._session is None:
                return []
            session.follower.follow(current)
            rows = self._collect(session)
            self._note_health(session)
        chunks = [chunk for each in _SOURCES for chunk in self._stampers[each].chunks(rows[each])]
        return [*chunks, *(self._stacks.take(self.health) if self._stacks else ())]

    def describe(self) -> str:
        if not (session := self._session):
            return ""
        absent = f"; this kernel has no {', '.join(session.absent)}" if session.absent else ""
        return _MODES[session.mode] + absent

    def close(self) -> None:
        with self._starting:
            session, self._session, self._start_at_s = self._session, None, float("inf")
        if session:
            with session.follower.lock:
                session.follower.close()
                session.program.close()

    def _start(self) -> _Session | None:
        with self._starting:
            if time.monotonic() < self._start_at_s:
                return None
            self._start_at_s, program = time.monotonic() + _RETRY_S, None
            try:
                program = load("agent.c", probes=self._mode)
                self._session = _Session(program, self._workloads, self._is_exact)
            except (ProbesUnavailableError, OSError) as error:
                if program:
                    program.close()
                state = "missing" if missing_requirement() else "failing"
                self.health.trouble(SOURCE, str(error), state=state)
            return self._session

    def _collect(self, session: _Session) -> dict[str, list[Row]]:
        follower, maps, now_ns = session.follower, session.program.maps, time.monotonic_ns()
        interval_ms, session.read_at_ns = max((now_ns - session.read_at_ns) // 10**6, 1), now_ns
        processes = dict(follower.processes)
        threads = session.totals.threads()
        changes = session.totals.changes(processes, {t for own in threads.values() for t in own})
        delays, slow = take_delays(maps["delays"], interval_ms), session.slow_calls.take()
        counted = {pid for pid, each in processes.items() if not each.workload.is_hooked}
        communicators = collectives.read_communicators(maps["communicators"], counted)
        rows: dict[str, list[Row]] = defaultdict(list)
        endings, follower.endings = follower.endings, []
        rows["process_events"] = self._lives.rows([p.workload for p in processes.values()], endings)
        for pid, process in processes.items():
            place, own = process.workload.place, {"host_delays": delays[pid]}
            own["slow_calls"] = slow.get(pid, [])
            if process.probes.gates:
                open_calls = process.open_calls(threads[pid])
                calls = process.call_rows(session.totals, changes[pid], open_calls, now_ns)
                own["cuda_calls"] = calls
                process.anomaly.note(calls, delays[pid], threads[pid] or [pid], now_ns / 1e9)
                process.slump.note(calls)
                if communicators[pid] and not process.has_ended:
                    state = process.state(open_calls, now_ns)
                    rows["progress"] += self._progress(process, communicators[pid], state)
            for signal, found in own.items():
                rows[signal] += [row | place for row in found]
        follower.note_helpers()
        for pid, process in processes.items():
            if process.has_ended:
                follower.let_go(process)
                session.slow_calls.forget(pid)
            elif process.probes.gates:
                process.attach()
        self._ask_for_stacks(list(follower.processes.values()))
        return rows

    def _progress(
        self, process: Process, communicators: list[collectives.Communicator], state: Row
    ) -> list[Row]:
        place = process.workload.place
        if place["rank"] is None:
            place["rank"] = collectives.rank_among(communicators)
        if place["rank"] is None:
            return []
        if process.stall_clock.is_due(communicators, time.monotonic()):
            self._take_stack(process, place)
        return [row | place for row in collectives.progress(communicators, state)]

    def _ask_for_stacks(self, processes: list[Process]) -> None:
        is_asked_for = self._workloads.scope is not None  # so trouble from the start shows too
        troubled = [
            each
            for each in processes
            if each.has_called and (is_asked_for or each.anomaly.is_on or each.slump.is_on)
        ]
        if troubled and time.monotonic() >= self._stacks_at_s:
            self._stacks_at_s = time.monotonic() + _STACKS_EVERY_S
            process = min(troubled, key=lambda each: each.stack_at_s)
            process.stack_at_s = time.monotonic()
            self._take_stack(process, process.workload.place | {"source": SOURCE})

    def _take_stack(self, process: Process, place: Row) -> None:
        if process.probes.runs_python:
            self._stacks = self._stacks or Sampler()
            self._stacks.sample([Target(place | {"node": self.node}, None)])

    def _note_health(self, session: _Session) -> None:
        follower = session.follower
        failure, follower.failure = follower.failure, None
        attached = [each.probes for each in follower.processes.values() if each.probes.gates]
        problems = [each.problem or (None if each.is_timed else _UNTIMED) for each in attached]
        if problem := next(filter(None, [failure and repr(failure), *problems]), None):
            self.health.trouble(SOURCE, str(problem))
        else:
            self.health.fine(SOURCE)
        if time.monotonic() < self._drops_at_s:
            return
        counts = [struct.unpack("=Q", n)[0] for _, n in session.program.maps["dropped"].items()]
        if sum(counts) > self._dropped:
            self._dropped, self._drops_at_s = sum(counts), time.monotonic() + _DROPS_EVERY_S
            kinds = ", ".join(kind for kind, n in zip(_DROPPED, counts, strict=True) if n)
            self.health.lost(SOURCE, f"the kernel had no room for some {kinds}", self._dropped)
