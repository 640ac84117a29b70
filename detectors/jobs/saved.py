"""Sorts the findings of saved files into jobs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from msgspec.structs import replace

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.pods import POD_KINDS, workload_of
from gpusleuth.schemas.findings import Finding, RankSnapshot, Role

# More folders than this are a job's nodes or ranks, not incidents laid side by side.
_MOST_FOLDERS = 32


@dataclass
class _Files:
    findings: list[Finding] = field(default_factory=list)
    snapshots: list[RankSnapshot] = field(default_factory=list)

    @property
    def sources(self) -> set[str]:
        dumps = {snapshot.dump["source"] or "" for snapshot in self.snapshots}
        return dumps | {found.source for found in self.findings}

    @property
    def world_size(self) -> int:
        sizes = (found.details.get("world_size") for found in self.findings)
        return max((size for size in sizes if isinstance(size, int)), default=0)

    @property
    def deaths(self) -> dict[int, set[str]]:
        deaths = defaultdict(set)
        for found in self.findings:
            if found.role == Role.FATAL and found.rank is not None:
                deaths[found.rank].add(f"{found.kind}/{found.variant}")
        return deaths

    def as_job(self, name: str | None) -> Job:
        """The last attempt, with the files that belong to no attempt in particular."""
        attempts = [f.attempt for f in self.findings] + [s.dump["attempt"] for s in self.snapshots]
        last = max((attempt for attempt in attempts if attempt is not None), default=None)
        findings = [found for found in self.findings if found.attempt in (None, last)]
        dumps = [
            snapshot for snapshot in self.snapshots if snapshot.dump["attempt"] in (None, last)
        ]
        return Job(name, last, findings, dumps)


def _are_different_jobs(one: _Files, other: _Files) -> bool:
    """One job has one size, and each of its ranks dies one way."""
    if one.world_size and other.world_size and one.world_size != other.world_size:
        return True
    ours, theirs = one.deaths, other.deaths
    return any(ours[rank].isdisjoint(theirs[rank]) for rank in ours.keys() & theirs.keys())


def _folders_of(source: str) -> list[str]:
    """An archive counts as a folder."""
    return source.replace("!", "/").split("/")[:-1]


def _by_folder(files: _Files) -> dict[str, _Files]:
    """By the first folder in which the files' paths differ."""
    paths = [_folders_of(source) for source in files.sources]
    shared = zip(*paths, strict=False)
    depth = next((i for i, names in enumerate(shared) if len(set(names)) > 1), None)
    depth = min(map(len, paths)) if depth is None else depth
    folders: dict[str, _Files] = defaultdict(_Files)

    def folder_of(source: str | None) -> _Files:
        return folders["".join(_folders_of(source or "")[depth : depth + 1])]

    for found in files.findings:
        folder_of(found.source).findings.append(found)
    for snapshot in files.snapshots:
        folder_of(snapshot.dump["source"]).snapshots.append(snapshot)
    return folders


def _split(name: str | None, files: _Files) -> Iterator[Job]:
    """Folders may be one job's nodes or several jobs; only their contents tell."""
    folders = _by_folder(files)
    pairs = combinations(folders.values(), 2) if len(folders) <= _MOST_FOLDERS else ()
    if not any(_are_different_jobs(*pair) for pair in pairs):
        yield files.as_job(name)
        return
    for folder, part in sorted(folders.items()):
        is_named = name is not None and any(name in source for source in part.sources)
        yield part.as_job(name if is_named or not folder else folder)


def _attach_pods(by_name: dict[str | None, _Files], pods: Sequence[Finding]) -> None:
    """A pod list covers a whole namespace, so each job takes only its own workload's pods."""
    workloads: dict[str | None, list[Finding]] = defaultdict(list)
    for found in pods:
        workloads[found.pod and workload_of(found.pod)].append(found)
    if not by_name:
        by_name |= {name: _Files(seen) for name, seen in workloads.items()}
        return
    for files in by_name.values():
        hosts = {name for found in files.findings for name in (found.pod, found.node) if name}
        own = sorted({workload_of(host) for host in hosts} & workloads.keys(), key=str)
        if own:
            files.findings += [found for workload in own for found in workloads[workload]]
        # A log that names no pod goes with the one workload that was handed over beside it.
        elif len(by_name) == 1 and len(workloads) == 1:
            files.findings += pods


def _pool_nan_origins(by_name: dict[str | None, _Files]) -> None:
    """NaN that starts on one GPU in job after job shows only across the jobs."""
    names = sorted(by_name, key=lambda name: (len(name or ""), name or ""))
    origins = {
        name: [f for f in by_name[name].findings if f.kind == "nan_origin"] for name in names
    }
    *earlier, last = [name for name in names if origins[name]] or [None]
    for name in reversed(earlier):
        by_name[last].findings[:0] = [replace(found, attempt=None) for found in origins[name]]


def jobs_in(findings: Sequence[Finding], snapshots: Sequence[RankSnapshot]) -> list[Job]:
    by_name: dict[str | None, _Files] = defaultdict(_Files)
    for found in findings:
        if found.kind not in POD_KINDS:
            by_name[found.job].findings.append(found)
    for snapshot in snapshots:
        by_name[snapshot.dump["job"]].snapshots.append(snapshot)
    _attach_pods(by_name, [found for found in findings if found.kind in POD_KINDS])
    _pool_nan_origins(by_name)
    names = sorted(by_name, key=lambda name: name or "")
    return [job for name in names for job in _split(name, by_name[name])]
