"""The job of the process that listens on a port of this machine."""

import os
import time
from contextlib import suppress
from pathlib import Path

from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import proc
from gpusleuth.shippers.live.ranks import naming
from gpusleuth.shippers.live.workloads import Workloads

_SEARCH_EVERY_S = 60.0
_LISTENING = "0A"


def _sockets(port: int) -> set[str]:
    """As the links in /proc/PID/fd name them."""
    found = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path("/proc/self/net", table).open() as lines:
            next(lines, None)
            for fields in map(str.split, lines):
                if fields[3] != _LISTENING:
                    break  # listeners come first, and connections may be very many
                if fields[1].endswith(f":{port:04X}"):
                    found.add(f"socket:[{fields[9]}]")
    return found


def _holds(pid: int, sockets: set[str]) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor.path) in sockets:  # noqa: PTH115
                    return True
    return False


class Owner:
    def __init__(self, workloads: Workloads) -> None:
        self._workloads = workloads
        self._place: Row = {}
        self._started = 0
        self._due = 0.0

    def of(self, port: int) -> Row:
        """Job, attempt and pid. Empty if the process is not to be seen."""
        if self._place and not proc.is_alive(self._place["pid"], self._started):
            self._place, self._due = {}, 0.0
        if not self._place and time.monotonic() >= self._due:
            self._due = time.monotonic() + _SEARCH_EVERY_S
            with suppress(OSError):
                self._find(port)
        if workload := self._workloads.current().get(self._place.get("pid", 0)):
            return workload.place
        return self._place

    def _find(self, port: int) -> None:
        sockets = _sockets(port)
        candidates = [*self._workloads.current(), *sorted(proc.pids())] if sockets else []
        if pid := next((pid for pid in candidates if _holds(pid, sockets)), None):
            self._started = proc.stat(pid).started
            # A server's front end, such as TGI's router, may load no GPU library.
            cgroup = naming.telling_cgroup(proc.read(pid, "cgroup")) or ""
            node = self._workloads.node
            job = naming.job_of(cgroup, proc.variables(pid), {}, node=node, parent=pid)
            self._place = job | {"pid": pid}
