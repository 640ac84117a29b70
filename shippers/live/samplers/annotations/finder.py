"""Finds the processes that have a ring, in containers too, at two system calls for each look."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from gpusleuth.schemas import ring
from gpusleuth.shippers.live import proc
from gpusleuth.shippers.live.memory_files import link_to, open_memory_file
from gpusleuth.shippers.live.samplers.annotations.reader import Ring
from gpusleuth.shippers.live.workloads import Scope

_LINK = link_to(ring.NAME)
_USUAL = (ring.PYTHON_DESCRIPTOR, ring.NVTX_DESCRIPTOR)
# A process may begin to annotate at any time, so it is looked at again, ever later.
_PAUSE_SHARE_OF_AGE, _MAX_PAUSE_S = 0.1, 10.0
_LIST_EVERY_S = 30.0
_MOST_LISTED = 8192


class Found(NamedTuple):
    pid: int
    started: int
    ring: Ring


@dataclass
class _Seen:
    since: float
    due: float = 0.0
    list_at: float = 0.0
    inodes: set[int] = field(default_factory=set)


def _target(pid: int, descriptor: int | str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")  # noqa: PTH115
    except OSError:
        return None


class Finder:
    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope
        self._seen: dict[int, _Seen] = {}

    def scan(self) -> list[Found]:
        """The rings that no earlier scan found."""
        now, found = time.monotonic(), []
        self._seen = {pid: self._seen.get(pid) or self._meet(pid, now) for pid in proc.pids()}
        for pid, seen in self._seen.items():
            if seen.due <= now:
                seen.due = now + min((now - seen.since) * _PAUSE_SHARE_OF_AGE, _MAX_PAUSE_S)
                with suppress(OSError):
                    for each in self._rings(pid, seen, now):
                        found.append(each)
        return found

    def _meet(self, pid: int, now: float) -> _Seen:
        is_ours = pid != os.getpid() and (not self._scope or proc.descends(pid, self._scope.pid))
        return _Seen(now, due=now if is_ours else float("inf"))

    def _rings(self, pid: int, seen: _Seen, now: float) -> Iterator[Found]:
        targets: dict[int | str, str | None] = {each: _target(pid, each) for each in _USUAL}
        is_crowded = any(target not in (None, _LINK) for target in targets.values())
        if is_crowded and now >= seen.list_at:
            seen.list_at = now + min(now - seen.since, _LIST_EVERY_S)
            with os.scandir(f"/proc/{pid}/fd") as entries:
                names = [entry.name for entry in islice(entries, _MOST_LISTED)]
            targets |= {name: _target(pid, name) for name in names if int(name) > _USUAL[-1]}
        descriptors = [each for each, target in targets.items() if target == _LINK]
        if not descriptors:
            return
        started, (uid, inner_pid) = proc.stat(pid).started, proc.uid_and_inner_pid(pid)
        for descriptor in descriptors[: len(_USUAL)]:
            link = f"/proc/{pid}/fd/{descriptor}"
            if (opened := open_memory_file(link, ring.NAME, uid, os.O_RDONLY)) is None:
                continue
            candidate = Ring(opened)
            # Not one that it inherited. After an exec it may have a new one.
            if candidate.inode not in seen.inodes and candidate.writer() == inner_pid:
                seen.inodes.add(candidate.inode)
                yield Found(pid, started, candidate)
