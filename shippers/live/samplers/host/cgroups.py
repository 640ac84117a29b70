"""A process's cgroups under v1, v2 or both, and the limits that bind it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live.small_files import number, table, text, whole

# v1's names. "" is the unified hierarchy, which alone has pressure files.
_CONTROLLERS = ("cpu", "memory", "blkio", "")
_V1_NO_LIMIT = 1 << 62


class Cgroup(NamedTuple):
    folder: Path
    mount: Path
    is_v2: bool

    def and_ancestors(self) -> Iterator[Path]:
        yield self.folder
        yield from self.folder.parents[: len(self.folder.parts) - len(self.mount.parts)]


class Cgroups:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._mounts: dict[str, list[tuple[str, Path]]] = {}
        try:
            lines = (proc / "self/mountinfo").read_text(errors="replace").splitlines()
        except OSError:
            lines = []
        for line in lines:
            left, _, right = (half.split() for half in line.partition(" - "))
            if len(left) > 4 and len(right) > 2 and right[0] in ("cgroup", "cgroup2"):
                for name in right[2].split(",") if right[0] == "cgroup" else [""]:
                    self._mounts.setdefault(name, []).append((left[3], Path(left[4])))

    def of(self, pid: int) -> dict[str, Cgroup]:
        """By controller. One that v1 does not hold is looked for in the unified hierarchy."""
        paths: dict[str, str] = {}
        for line in text(self._proc, f"{pid}/cgroup").splitlines():
            names, _, listed = line.partition(":")[2].partition(":")
            paths |= dict.fromkeys(names.split(","), listed)
        found = {}
        for controller in _CONTROLLERS:
            name = controller if controller in paths else ""
            for root, mount in self._mounts.get(name, ()) if name in paths else ():
                path = Path(paths[name])
                # Seen from a cgroup namespace, what lies outside it begins with "..".
                if (
                    path.is_relative_to(root)
                    and ".." not in (inner := path.relative_to(root)).parts
                ):
                    found[controller] = Cgroup(mount / inner, mount, is_v2=not name)
        return found


def pressure(folder: Path, suffix: str = "") -> Row:
    """For how long some task has waited for each resource."""
    row = {}
    for name in ("cpu", "memory", "io"):
        some = re.match(r"some .*total=(\d+)", text(folder, name + suffix))
        row[f"{name}_pressure_us"] = whole(some[1]) if some else None
    return row


def throttled_us(cpu: Cgroup) -> int | None:
    """Time is counted where the quota is set, which for Slurm and pods is often an ancestor."""
    stats = [table(folder, "cpu.stat") for folder in cpu.and_ancestors()]
    name, unit = ("throttled_usec", 1) if cpu.is_v2 else ("throttled_time", 1000)
    times = [stat[name] // unit for stat in stats if name in stat]
    return sum(times) if times else None


def oom_kills(memory: Cgroup) -> int | None:
    name = "memory.events" if memory.is_v2 else "memory.oom_control"
    # Under v2, a leaf without the controller is counted in the nearest ancestor that has it.
    counts = (table(folder, name).get("oom_kill") for folder in memory.and_ancestors())
    return next((count for count in counts if count is not None), None)


def _memory_at(folder: Path, is_v2: bool) -> tuple[int, int | None] | None:
    """Use without the file cache, which is given up before anything is killed, and the limit."""
    used = number(folder, "memory.current" if is_v2 else "memory.usage_in_bytes")
    if used is None:
        return None
    stat, prefix = table(folder, "memory.stat"), "" if is_v2 else "total_"
    cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
    names = ("memory.max", "memory.high") if is_v2 else ("memory.limit_in_bytes",)
    limits = [limit for name in names if (limit := number(folder, name)) and limit < _V1_NO_LIMIT]
    return max(used - cache, 0), min(limits, default=None)


def _memory(memory: Cgroup) -> Row:
    """Use and limit are of one level: the one with the least room left."""
    levels = [level for at in memory.and_ancestors() if (level := _memory_at(at, memory.is_v2))]
    if not levels:
        return {}
    limited = [(limit - used, used, limit) for used, limit in levels if limit]
    used, limit = min(limited)[1:] if limited else levels[0]
    if memory.is_v2:
        swap = number(memory.folder, "memory.swap.current")
    else:
        swap = table(memory.folder, "memory.stat").get("total_swap")
    return {"memory_used_bytes": used, "memory_limit_bytes": limit, "swap_used_bytes": swap}


def sample(cgroups: Mapping[str, Cgroup]) -> Row:
    row: Row = {}
    # The root's pressure is the machine's, and says nothing about one job.
    if (unified := cgroups.get("")) and text(unified.folder, "cgroup.type"):
        row |= pressure(unified.folder, ".pressure")
    if cpu := cgroups.get("cpu"):
        row["throttled_us"] = throttled_us(cpu)
    if memory := cgroups.get("memory"):
        row |= _memory(memory) | {"oom_kills": oom_kills(memory)}
    return row
