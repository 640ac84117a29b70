"""Keeps the probes on the right processes, between ticks too. Its callers hold `lock`."""

import os
import random
import select
import signal
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from gpusleuth.bpf.loader import Program
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import proc
from gpusleuth.shippers.live.samplers.probes.process import Process
from gpusleuth.shippers.live.samplers.probes.totals import Totals
from gpusleuth.shippers.live.source import now_ms
from gpusleuth.shippers.live.workloads import Workload, Workloads

_WATCH, _FOLLOW_FORKS, _HOLD_AT_LOADS = 1, 2, 4
_FORKED, _LOADED, _LOADED_AND_HELD, _EXITED, _OOM_KILLED = range(5)
_EVENT, _NUMBER = struct.Struct("=IIi"), struct.Struct("=I")

# One process at a time has its hot calls timed for a window.
WINDOW_S, _BETWEEN_WINDOWS_S = 0.02, (1.5, 2.5)
# `trace` follows a command that may be over in seconds, and has no budget for its own CPU.
_BETWEEN_TRACED_WINDOWS_S = (0.5, 1.0)
_LINGER_S, _LONG_CALL_NS = 0.05, 1_000_000
# A program that loads hundreds of libraries is looked at this often, not for each.
_BETWEEN_LOOKS_S = 0.1


class Follower:
    def __init__(
        self, program: Program, totals: Totals, workloads: Workloads, *, is_exact: bool
    ) -> None:
        self.lock = threading.Lock()
        self.processes: dict[int, Process] = {}
        self.endings: list[tuple[Workload, Row]] = []
        self.failure: Exception | None = None
        self._program, self._totals, self._workloads = program, totals, workloads
        self._is_exact = is_exact
        self._events = program.ring("process_events")
        self._flags = _WATCH | (_FOLLOW_FORKS if workloads.scope else 0)
        # Only our own child is stopped: anyone else's parent, such as a shell, would react.
        with suppress(OSError):
            if (
                is_exact
                and workloads.scope
                and proc.stat(workloads.scope.pid).parent == os.getpid()
            ):
                self._flags |= _HOLD_AT_LOADS
        self._turn = 0
        self._is_closed = False
        threading.Thread(target=self._serve, name="probes", daemon=True).start()

    def follow(self, workloads: Mapping[int, Workload]) -> None:
        """Takes up the new ones, and marks those that have gone."""
        self._take_events()
        for pid, workload in workloads.items():
            if pid not in self.processes:
                self._take_up(workload)
            elif self.processes[pid].workload.started == workload.started:
                self.processes[pid].workload = workload
        for pid, process in self.processes.items():
            is_listed = pid in workloads and workloads[pid].started == process.workload.started
            # One that was found by its fork may not be listed yet.
            if not is_listed and not (self._workloads.scope and process.workload.is_alive()):
                process.has_ended = True

    def let_go(self, process: Process) -> None:
        process.probes.close()
        self._program.maps["watched"].delete(_NUMBER.pack(process.workload.pid))
        del self.processes[process.workload.pid]

    def note_helpers(self) -> None:
        for process in self.processes.values():
            process.is_helper = self._is_helper(process)

    def close(self) -> None:
        """No process stays stopped."""
        self._is_closed = True
        self._program.maps["watched"].take()
        if self._flags & _HOLD_AT_LOADS:
            time.sleep(0.01)  # for a probe that has read its flag already
            for kind, pid, _ in map(_EVENT.unpack, self._events.take()):
                if kind == _LOADED_AND_HELD:
                    _release(pid)

    def _is_helper(self, process: Process) -> bool:
        parent = self.processes.get(process.workload.forked_from or 0)
        if parent is None or self._is_exact or process.has_called:
            return False
        return parent.has_called or parent.is_helper

    def _take_up(self, workload: Workload) -> None:
        if not workload.is_alive():
            return
        self._program.maps["watched"].set(_NUMBER.pack(workload.pid), _NUMBER.pack(self._flags))
        process = Process(self._program, workload, is_exact=self._is_exact)
        process.is_helper = self._is_helper(process)
        self.processes[workload.pid] = process
        if not process.is_helper:
            process.probes.find_libraries()
            process.attach()

    def _take_events(self) -> None:
        events = list(map(_EVENT.unpack, self._events.take()))
        try:
            for pid in {pid for kind, pid, _ in events if kind <= _LOADED_AND_HELD}:
                self._look_at(pid)
        finally:
            for pid in {pid for kind, pid, _ in events if kind == _LOADED_AND_HELD}:
                _release(pid)
        for kind, pid, status in events:
            if kind >= _EXITED and (process := self.processes.get(pid)):
                process.has_ended |= kind == _EXITED
                self.endings.append((process.workload, _ending(kind, status)))

    def _look_at(self, pid: int) -> None:
        if process := self.processes.get(pid):
            if process.workload.forked_from:  # it may have run another program since
                process.workload = self._workloads.at_once(pid) or process.workload
                process.is_helper = self._is_helper(process)
            if not process.is_helper:
                process.probes.find_libraries()
                process.attach()
        elif workload := self._workloads.at_once(pid):
            self._take_up(workload)

    def _serve(self) -> None:
        waiting = select.poll()
        waiting.register(self._events, select.POLLIN)
        is_traced = self._workloads.scope is not None
        between_s = _BETWEEN_TRACED_WINDOWS_S if is_traced else _BETWEEN_WINDOWS_S
        window_at_s = time.monotonic() + _BETWEEN_LOOKS_S
        while True:
            has_events = waiting.poll(1000 * max(window_at_s - time.monotonic(), 0))
            with self.lock:
                if self._is_closed:
                    return
                try:
                    self._take_events()
                    if time.monotonic() >= window_at_s:
                        # At random, so as not to meet the same part of every step.
                        window_at_s = time.monotonic() + random.uniform(*between_s)
                        self._sample_one()
                except Exception as error:  # the next read reports it
                    self.failure = error
            if has_events and not (self._is_exact or is_traced):
                time.sleep(_BETWEEN_LOOKS_S)

    def _sample_one(self) -> None:
        candidates = [each for each in self.processes.values() if each.sampled_groups]
        callers = [each for each in candidates if each.has_called]
        others = [each for each in candidates if not each.has_called]
        self._turn += 1
        # Launchers and idle servers hold the libraries too, and get only every fourth turn.
        if others and (not callers or self._turn % 4 == 0):
            self._sample(random.choice(others))
        elif callers:
            self._sample(min(callers, key=lambda each: each.sampled_at_s))

    def _sample(self, process: Process) -> None:
        """The window stays open over a long call, whose return would otherwise be missed."""
        groups, process.sampled_at_s = process.sampled_groups, time.monotonic()
        process.attach(with_sampled=True)
        time.sleep(WINDOW_S)
        ended_ns = time.monotonic_ns()
        while True:
            threads, now_ns = self._totals.threads()[process.workload.pid], time.monotonic_ns()
            began = [c.began_ns for c in process.open_calls(threads) if c.function.group in groups]
            if min(began, default=now_ns) > ended_ns - _LONG_CALL_NS:
                break
            if now_ns - ended_ns > _LINGER_S * 1e9:
                process.anomaly.begin(now_ns / 1e9)
                break
            time.sleep(_LINGER_S / 10)
        process.attach()


def _ending(kind: int, status: int) -> Row:
    if kind == _OOM_KILLED:
        return {"kind": "oom_killed", "time_ms": now_ms()}
    cause = {"signal": status & 0x7F} if status & 0x7F else {"exit_code": status >> 8 & 0xFF}
    return cause | {"kind": "exited", "time_ms": now_ms()}


def _release(pid: int) -> None:
    """Once it has stopped, since the kernel may send the stop a moment after the event."""
    with suppress(OSError):
        for _ in range(100):
            if proc.stat(pid).state in "TtZX":
                break
            time.sleep(0.001)
        os.kill(pid, signal.SIGCONT)
