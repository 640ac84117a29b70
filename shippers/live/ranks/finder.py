"""Tells the ranks among a node's processes from launchers, shells and helpers."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import proc
from gpusleuth.shippers.live.patterns import Pattern
from gpusleuth.shippers.live.ranks import naming
from gpusleuth.shippers.live.ranks.page import Page, Report

MAX_RANKS_A_NODE = 512
_MAX_ANCESTORS = 16
# A process may still exec, import torch or join a group, so it is looked at again, ever later.
_MAX_PAUSE_S, _MAX_PAUSE_OTHERS_S = 10.0, 300.0
_LAUNCHER = re.compile(
    r"(?:^|[/\0])(?:torchrun|accelerate|deepspeed|srun|mpirun|mpiexec[.\w]*|orted|prted|ft_launcher"
    r"|torch\.distributed\.(?:run|launch)|(?:deepspeed|accelerate)\.(?:launcher|commands)\.\w+)\0"
)
_LIBRARY = re.compile(r"/(?:libtorch|lib[nr]ccl|libmpi|jaxlib/)")


@dataclass(eq=False)
class Process:
    pid: int
    started: int
    parent: int
    due: float = 0.0
    pause: float = 0.5
    page: Page | None = None
    is_helper: bool = False
    # Set for a rank: job, attempt, rank, local_rank, world_size, name, owner and cgroup.
    identity: Row | None = None
    is_confirmed: bool = False  # by its hook
    exit: proc.ExitWatch | None = None


class Finder:
    def __init__(self, node: str, patterns: Sequence[Pattern]) -> None:
        self._node = node
        self._patterns = patterns
        self._processes: dict[int, Process] = {}
        self.is_forbidden = False

    def scan(self) -> list[Process]:
        """The ranks found by this scan. It may block: a hung process can lock its /proc files."""
        pids = set(proc.pids())
        self._processes = {pid: each for pid, each in self._processes.items() if pid in pids}
        for pid in pids - self._processes.keys():
            with suppress(OSError):
                stat = proc.stat(pid)
                due = float("inf") if stat.is_kernel else 0
                self._processes[pid] = Process(pid, stat.started, stat.parent, due)
                # Its parent goes first, or a rank's worker would be taken for the rank.
                parent = self._processes.get(stat.parent)
                if stat.is_fork and parent and parent.due != float("inf"):
                    parent.due = 0
        now, found = time.monotonic(), []
        waiting = [each for each in self._processes.values() if each.due <= now]
        for process in sorted(waiting, key=lambda each: (each.started, each.pid)):
            try:
                if self._examine(process):
                    found.append(process)
            except PermissionError:
                self.is_forbidden |= os.geteuid() != 0
                process.due = now + _MAX_PAUSE_OTHERS_S
            except OSError:
                process.due = now + _MAX_PAUSE_S
        return found

    def _examine(self, process: Process) -> bool:
        pid, stat = process.pid, proc.stat(process.pid)
        if stat.started != process.started:
            del self._processes[pid]
            return False
        variables = proc.variables(pid)
        place = naming.layout(variables)
        is_python = "python" in Path(f"/proc/{pid}/exe").readlink().name
        if is_python and process.page is None:
            process.page = Page.find(pid, *proc.uid_and_inner_pid(pid))
        longest = _MAX_PAUSE_S if is_python or place else _MAX_PAUSE_OTHERS_S
        process.pause = min(process.pause * 1.5, longest)
        is_imminent = process.page and process.identity
        process.due = time.monotonic() + (0 if is_imminent else process.pause)
        report = process.page.report() if process.page else None
        if report and report.rank is not None and not self._is_private(report, place):
            # Ray and torch.multiprocessing number a process only after it has started.
            variables |= report.variables
            place = naming.layout(variables)
            local_rank = place.get("local_rank") if place.get("rank") == report.rank else None
            place = {"rank": report.rank, "local_rank": local_rank, "world_size": report.world_size}
            process.is_confirmed, process.due = True, float("inf")
        elif process.identity or process.is_helper or not place or not self._looks_like_rank(pid):
            return False
        return self._adopt(process, self._identity(process, stat, variables) | place)

    @staticmethod
    def _is_private(report: Report, place: Row) -> bool:
        """A group of one inside a larger job, such as a checkpoint writer's."""
        return report.world_size == 1 and (place.get("world_size") or 1) > 1

    @staticmethod
    def _looks_like_rank(pid: int) -> bool:
        command = "\0".join(proc.read(pid, "cmdline", 4096).split("\0")[:4]) + "\0"
        return not _LAUNCHER.search(command) and bool(_LIBRARY.search(proc.read(pid, "maps")))

    def _identity(self, process: Process, stat: proc.Stat, variables: dict[str, str]) -> Row:
        pid = process.pid
        cgroup = naming.telling_cgroup(proc.read(pid, "cgroup"))
        # With --tee or through a pipe, it is the launcher that holds the log.
        outputs = (naming.followed_output(each, self._patterns) for each in (pid, stat.parent))
        output = next(filter(None, outputs), {})
        job = naming.job_of(cgroup or "", variables, output, node=self._node, parent=stat.parent)
        owner = proc.user_name(proc.uid_and_inner_pid(pid)[0])
        return job | {"name": stat.name, "owner": owner, "cgroup": cgroup}

    def _adopt(self, process: Process, identity: Row) -> bool:
        ranks = [each for each in self._processes.values() if each.identity and each is not process]
        living = [each for each in ranks if each.exit and not each.exit.ending]
        ancestors = set(self._ancestors(process))
        for other in living:
            theirs = other.identity or {}
            is_same = all(theirs[key] == identity[key] for key in ("rank", "world_size"))
            is_twin = is_same and all(theirs[key] == identity[key] for key in ("job", "attempt"))
            if other in ancestors and not other.is_confirmed:
                if process.is_confirmed or not is_same:
                    other.identity, other.is_helper = None, True  # it was a launcher after all
                    continue
            elif is_twin and process.is_confirmed and not other.is_confirmed:
                other.identity, other.is_helper = None, True
                continue
            # A DataLoader worker has its rank's environment and libraries.
            if is_twin or (other in ancestors and (is_same or not process.is_confirmed)):
                process.identity, process.is_helper = None, True
                return False
        if len(living) >= MAX_RANKS_A_NODE:
            return False
        is_new = process.identity is None
        process.exit = process.exit or proc.ExitWatch(process.pid, process.started)
        process.identity = identity
        return is_new

    def _ancestors(self, process: Process) -> Iterator[Process]:
        for _ in range(_MAX_ANCESTORS):
            if (parent := self._processes.get(process.parent)) is None:
                return
            yield (process := parent)
