"""host_samples: one row for the machine, and one for each job in each of its cgroups."""

import os
import time
from pathlib import Path

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live.samplers.host import cgroups
from gpusleuth.shippers.live.small_files import table, text, whole
from gpusleuth.shippers.live.source import Source, Stamper
from gpusleuth.shippers.live.workloads import Workload, Workloads

SOURCE = "host"
EVERY_S = 5.0
_KIB = 1024


def _shm(root: Path) -> Row:
    try:
        shm = os.statvfs(root / "dev/shm")
    except OSError:
        return {}
    used, size = (shm.f_blocks - shm.f_bfree) * shm.f_frsize, shm.f_blocks * shm.f_frsize
    return {"shm_used_bytes": used, "shm_limit_bytes": size} if size else {}


def _retransmits(process: Path) -> int | None:
    """Those of the process's network namespace."""
    lines = [line.split() for line in text(process, "net/snmp").splitlines() if line[:4] == "Tcp:"]
    values = dict(zip(*lines, strict=False)) if len(lines) == 2 else {}
    return whole(values.get("RetransSegs", ""))


def _network(process: Path) -> str | None:
    try:
        return str((process / "ns/net").readlink())
    except OSError:
        return None


class Host(Source):
    def __init__(
        self, workloads: Workloads, proc: Path = Path("/proc"), every_s: float = EVERY_S
    ) -> None:
        super().__init__(SOURCE, workloads.node, subject=SOURCE)
        self._workloads, self._proc, self._every_s = workloads, proc, every_s
        self._stamper = Stamper("host_samples", SOURCE, self.node)
        self._cgroups: cgroups.Cgroups | None = None
        self._cpu_ticks: tuple[int, int] | None = None
        self._due = 0.0
        self._description = ""

    def read(self) -> list[Chunk]:
        if time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + self._every_s
        self._cgroups = self._cgroups or cgroups.Cgroups(self._proc)
        machine = self._machine()
        if machine["memory_limit_bytes"] is None:
            self.health.trouble(SOURCE, f"cannot read {self._proc}; mount it", state="missing")
            return []
        self.health.fine(SOURCE)
        self._describe(machine, self._cgroups)
        eldest: dict[tuple[str, int, str | None], Workload] = {}
        for each in sorted(self._workloads.current().values(), key=lambda each: each.started):
            eldest.setdefault((each.job, each.attempt, each.cgroup), each)
        jobs = [row for each in eldest.values() if (row := self._job(each, self._cgroups))]
        return self._stamper.chunks([machine, *jobs])

    def describe(self) -> str:
        return self._description

    def _describe(self, machine: Row, mounted: cgroups.Cgroups) -> None:
        versions = {"v2" if each.is_v2 else "v1" for each in mounted.of(os.getpid()).values()}
        layout = f"cgroups {' and '.join(sorted(versions))}" if versions else "no cgroups"
        has_pressure = machine["cpu_pressure_us"] is not None
        self._description = f"{layout}; {'pressure' if has_pressure else 'no pressure (psi=1)'}"

    def _machine(self) -> Row:
        memory = {name: size * _KIB for name, size in table(self._proc, "meminfo").items()}
        total, load = memory.get("MemTotal"), text(self._proc, "loadavg").partition(" ")[0]
        return {
            "cpu_busy_pct": self._cpu_busy_pct(),
            "load": float(load) if load else None,
            "memory_used_bytes": total and total - memory.get("MemAvailable", 0),
            "memory_limit_bytes": total,
            "swap_used_bytes": memory.get("SwapTotal", 0) - memory.get("SwapFree", 0),
            "oom_kills": table(self._proc, "vmstat").get("oom_kill"),
            "tcp_retransmits": _retransmits(self._proc / "self"),
            **cgroups.pressure(self._proc / "pressure"),
            **_shm(self._proc / "self/root"),
        }

    def _cpu_busy_pct(self) -> float | None:
        # The columns after these, guests' time, are counted in the first two as well.
        ticks = [whole(word) or 0 for word in text(self._proc, "stat").split(None, 9)[1:9]]
        total, idle = sum(ticks), sum(ticks[3:5])
        before, self._cpu_ticks = self._cpu_ticks, (total, idle)
        if before is None or total <= before[0]:
            return None
        return min(max(100 - 100 * (idle - before[1]) / (total - before[0]), 0.0), 100.0)

    def _job(self, workload: Workload, mounted: cgroups.Cgroups) -> Row | None:
        process = self._proc / str(workload.pid)
        row = cgroups.sample(mounted.of(workload.pid)) | _shm(process / "root")
        # In the machine's own namespace, the counter is everyone's.
        if _network(process) not in (None, _network(self._proc / "self")):
            row["tcp_retransmits"] = _retransmits(process)
        place = {"job": workload.job, "attempt": workload.attempt, "cgroup": workload.cgroup or "/"}
        return row | place if row else None
