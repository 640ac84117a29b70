"""The processes worth watching: ranks, whatever has loaded a GPU library, and their children."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import proc
from gpusleuth.shippers.live.patterns import Pattern
from gpusleuth.shippers.live.ranks import naming

MAX_WORKLOADS = 512
_SCAN_S = 0.5
_PATIENCE_S = 0.25
# A process may load CUDA at any time, so it is looked at again, ever later.
_MAX_PAUSE_S = 30.0
_MAX_MAPS_BYTES = 8 << 20
_GPU_LIBRARY = re.compile(r"/lib(?:cuda|cudart|[nr]ccl|amdhip64)[-.]")


class Scope(NamedTuple):
    """One process and all its descendants, whatever they load, under one job name."""

    pid: int
    job: str


@dataclass(frozen=True)
class Workload:
    pid: int
    started: int  # in clock ticks since boot; with the pid, it names one process
    name: str
    owner: str | None
    cgroup: str | None
    job: str
    attempt: int
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    is_hooked: bool = False  # its start-up hook reports its progress
    forked_from: int | None = None  # the parent, while it still runs the parent's program

    @property
    def place(self) -> Row:
        """The fields that tie a record to this process."""
        return {"job": self.job, "attempt": self.attempt, "rank": self.rank, "pid": self.pid}

    def is_alive(self) -> bool:
        return proc.is_alive(self.pid, self.started)


@dataclass
class _Seen:
    stat: proc.Stat
    is_in_scope: bool = False
    due: float = 0.0
    pause: float = _SCAN_S / 2
    workload: Workload | None = None


class Workloads:
    """Shared by the samplers. It scans when asked, and one that is blocked holds up no other."""

    def __init__(
        self,
        node: str,
        patterns: Sequence[Pattern] = (),
        ranks: Callable[[], Mapping[int, Row]] = dict,
        *,
        scope: Scope | None = None,
    ) -> None:
        self.node, self.scope = node, scope
        self._patterns, self._ranks = patterns, ranks
        self._seen: dict[int, _Seen] = {}
        self._current: dict[int, Workload] = {}
        self._noticed: set[int] = set()
        self._scanning = threading.Lock()
        self._is_blocked = False
        self._due = 0.0

    def current(self) -> Mapping[int, Workload]:
        """By pid. The mapping is never changed once it has been returned."""
        # Sources are read at the same moment, and all should get what one of them is finding.
        if not self._scanning.acquire(timeout=0 if self._is_blocked else _PATIENCE_S):
            self._is_blocked = True
            return self._current
        try:
            if time.monotonic() >= self._due:
                # Set first, so that a `look_again` during the scan is not undone.
                self._due = time.monotonic() + _SCAN_S
                self._scan()
        finally:
            self._is_blocked = False
            self._scanning.release()
        return self._current

    def notice(self, pid: int) -> None:
        """Counts the process in, as one that holds a GPU or annotates itself."""
        if pid not in self._current:
            self._noticed.add(pid)

    def look_again(self, pid: int) -> None:
        """It has started, or run another program: the next call looks at it afresh."""
        if seen := self._seen.get(pid):
            seen.due, seen.pause = 0.0, _SCAN_S / 2
        self._due = 0.0

    def at_once(self, pid: int) -> Workload | None:
        self.look_again(pid)
        return self.current().get(pid)

    def _scan(self) -> None:
        # Taken before the listing, which so holds every one of them that still lives.
        noticed = {self._noticed.pop() for _ in range(len(self._noticed))}
        pids = set(proc.pids())
        seen = {
            pid: each
            for pid, each in self._seen.items()
            if pid in pids and _is_same_process(pid, each)
        }
        fresh = {}
        for pid in pids - seen.keys() - {os.getpid()}:
            try:
                fresh[pid] = _Seen(proc.stat(pid))
            except OSError:
                continue
        for pid in sorted(fresh, key=lambda pid: (fresh[pid].stat.started, pid)):
            each = seen[pid] = fresh[pid]
            parent = seen.get(each.stat.parent)
            is_at_the_top = bool(self.scope and self.scope.pid in (pid, each.stat.parent))
            each.is_in_scope = is_at_the_top or bool(parent and parent.is_in_scope)
        self._seen = dict(seen)
        ranks, now, current = self._ranks(), time.monotonic(), {}
        changed = set()
        for pid, each in seen.items():  # parents come before their children
            if each.stat.is_kernel or (self.scope and not each.is_in_scope):
                continue
            is_known = pid in noticed or pid in ranks or each.is_in_scope
            is_outdated = _rank_of(each.workload) != _rank_in(ranks.get(pid)) and pid in ranks
            is_outdated |= each.stat.parent in changed
            if each.due <= now or is_outdated or (is_known and not each.workload):
                before = each.workload
                self._examine(pid, each, is_known, ranks.get(pid))
                if each.workload and each.workload != before:
                    changed.add(pid)
            if each.workload:
                current[pid] = each.workload
        if len(current) > MAX_WORKLOADS:  # one job's forks must not crowd out the next job
            order = sorted(
                current, key=lambda pid: (pid not in ranks, seen[pid].stat.parent in current)
            )
            current = {pid: current[pid] for pid in order[:MAX_WORKLOADS]}
        self._current = current

    def _examine(self, pid: int, seen: _Seen, is_known: bool, rank: Row | None) -> None:
        seen.pause = min(seen.pause * 1.5, _MAX_PAUSE_S)
        seen.due = time.monotonic() + seen.pause
        try:
            stat = proc.stat(pid)
            if stat.started != seen.stat.started:
                seen.workload = None
                del self._seen[pid]  # the next scan meets the pid's new holder
            elif stat.state in "ZX":
                seen.workload = None
            elif is_known or seen.workload or self._forked_from(pid) or _uses_gpu(pid):
                seen.workload = self._describe(pid, stat, rank)
        except OSError:
            seen.workload = None

    def _describe(self, pid: int, stat: proc.Stat, rank: Row | None) -> Workload:
        cgroup = naming.telling_cgroup(proc.read(pid, "cgroup"))
        seen = self._seen[pid]
        if rank is None and (parent := self._forked_from(pid)):
            rank = {"job": parent.job, "attempt": parent.attempt}
        elif rank is None and seen.workload and stat.parent != seen.stat.parent:
            rank = {"job": seen.workload.job, "attempt": seen.workload.attempt}  # an orphan
        elif rank is None:
            output = naming.followed_output(pid, self._patterns)
            # A process that no launcher ties to others is a job of its own.
            rank = naming.job_of(
                cgroup or "", proc.variables(pid), output, node=self.node, parent=pid
            )
        return Workload(
            pid,
            stat.started,
            stat.name,
            proc.user_name(proc.uid_and_inner_pid(pid)[0]),
            cgroup,
            self.scope.job if self.scope else rank["job"],
            rank["attempt"],
            rank.get("rank"),
            rank.get("local_rank"),
            rank.get("world_size"),
            rank.get("is_hooked", False),
            stat.parent if stat.is_fork else None,
        )

    def _forked_from(self, pid: int) -> Workload | None:
        """Not across cgroups: slurmd may load a GPU library, and its jobs are not its workers."""
        parent = self._seen.get(self._seen[pid].stat.parent)
        if parent is None or parent.workload is None:
            return None
        cgroup = naming.telling_cgroup(proc.read(pid, "cgroup"))
        return parent.workload if cgroup == parent.workload.cgroup else None


def _is_same_process(pid: int, seen: _Seen) -> bool:
    """Whether a workload is still alive, and its pid not another's. Others are not worth a read."""
    if seen.workload is None:
        return True
    try:
        stat = proc.stat(pid)
    except OSError:
        return False
    if stat.state in "ZX" or stat.name != seen.workload.name:
        seen.due = 0.0
    return stat.started == seen.stat.started


def _uses_gpu(pid: int) -> bool:
    return bool(_GPU_LIBRARY.search(proc.read(pid, "maps", _MAX_MAPS_BYTES)))


def _rank_of(workload: Workload | None) -> tuple[int | None, bool] | None:
    return (workload.rank, workload.is_hooked) if workload else None


def _rank_in(identity: Row | None) -> tuple[int | None, bool] | None:
    return (identity["rank"], identity["is_hooked"]) if identity else None
