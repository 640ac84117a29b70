"""Tables of timings and profiler traces as rounds for the comparison of ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median

import msgspec

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics.ranks import Moment, RankReadings
from gpusleuth.detectors.metrics.timings import from_waits, stages_of
from gpusleuth.detectors.pace.rank_comparison import Lag, Round, compare
from gpusleuth.detectors.scan.signals.step_times import StepTimes
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Evidence

_Table = dict[Moment, dict[int, float]]

_NS = 1e9
_PAUSE_SHARE = 0.05
_NEARLY_ALL = 0.9
_LOADING_SHARE = 0.1


@dataclass
class Run:
    """The timings that belong together."""

    findings: dict[int, Finding] = field(default_factory=dict)
    steps: dict[int, dict[int, StepTimes]] = field(default_factory=dict)
    has_table: bool = False

    def clashes_with(self, other: "Run") -> bool:
        """A rank's traces of different steps go together, but two tables of one rank don't."""
        shared = self.steps.keys() & other.steps.keys()
        if self.has_table or other.has_table:
            return bool(shared)
        return any(self.steps[rank].keys() & other.steps[rank].keys() for rank in shared)

    def take(self, other: "Run") -> None:
        self.findings |= other.findings
        self.has_table |= other.has_table
        for rank, steps in other.steps.items():
            self.steps.setdefault(rank, {}).update(steps)


def _joined(parts: Iterable[Run]) -> list[Run]:
    runs: list[Run] = []
    for part in parts:
        if run := next((run for run in runs if not run.clashes_with(part)), None):
            run.take(part)
        else:
            runs.append(part)
    return runs


def runs_in(job: Job) -> list[Run]:
    folders: dict[str, dict[str, Run]] = defaultdict(lambda: defaultdict(Run))
    for found in sorted(job.of("step_times"), key=lambda found: found.source):
        if found.rank is not None:
            run = folders[found.source.rpartition("/")[0]][found.source]
            steps = msgspec.json.decode(str(found.details["steps"]), type=list[StepTimes])
            run.findings[found.rank] = found
            run.steps[found.rank] = {times.step: times for times in steps}
            run.has_table = len(run.steps) > 1
    return _joined(run for files in folders.values() for run in _joined(files.values()))


def _stages(run: Run) -> dict[int, int]:
    roles = {rank: str(f.details["role"]) for rank, f in run.findings.items() if f.details["role"]}
    if all(role.isdecimal() for role in roles.values()):
        return {rank: int(role[:9]) for rank, role in roles.items()}
    # Roles with names are numbered in the order of their ranks.
    order = dict.fromkeys(roles[rank] for rank in sorted(roles))
    numbers = {role: number for number, role in enumerate(order)}
    return {rank: numbers[role] for rank, role in roles.items()}


def _busy(times: StepTimes) -> int:
    own = times.compute or times.phases + times.backward or times.other
    return own and own + times.loading


def _length(times: StepTimes) -> int:
    if times.whole or times.last_start > times.start:
        return times.whole or times.end - times.start
    return _busy(times) and _busy(times) + times.wait


def _reported_by_few(run: Run) -> set[int]:
    """Running nodes report at different moments, so their oldest and newest steps differ."""
    if any(found.source_id for found in run.findings.values()):
        return set()
    ranks = Counter(step for steps in run.steps.values() for step in steps)
    most = max(ranks.values(), default=0)
    return {step for step, count in ranks.items() if count < _NEARLY_ALL * most}


def _tables(run: Run) -> tuple[_Table, _Table, _Table]:
    """Busy, waiting and whole times, without the steps in which any rank saved or evaluated."""
    every = [(rank, times) for rank, steps in run.steps.items() for times in steps.values()]
    paused = {times.step for _, times in every if times.pause > _PAUSE_SHARE * _length(times)}
    left_out = paused | _reported_by_few(run)
    tables: tuple[_Table, _Table, _Table] = ({}, {}, {})
    for rank, times in sorted(every, key=lambda each: (each[1].step, each[0])):
        if times.step not in left_out:
            for table, ns in zip(tables, (_busy(times), times.wait, _length(times)), strict=True):
                table.setdefault((0, times.step), {})[rank] = ns / _NS
    busy, waits, whole = (
        {at: times for at, times in table.items() if any(times.values())} for table in tables
    )
    return busy, waits, whole


def _without_hidden_waits(run: Run, busy: _Table) -> _Table:
    """DDP waits for its peers inside backward, so what exceeds the shortest one is waiting."""
    own: _Table = {}
    for at, times in busy.items():
        backward = {rank: run.steps[rank][at[1]].backward / _NS for rank in times}
        least = min(backward.values())
        own[at] = {rank: seconds - backward[rank] + least for rank, seconds in times.items()}
    return own


def _cite(run: Run, lag: Lag, rank: int) -> Evidence:
    if lag.cause == "changing":
        last = lag.rounds[-1]
        text = f"rank {rank} is busy for {last.busy[rank]:.3g} s in step {last.step}"
    else:
        times = [each.busy[rank] for each in lag.rounds if rank in each.busy]
        text = (
            f"rank {rank} is busy for {median(times):.3g} s a step (median of {len(times)} steps)"
        )
        loading_s = median(each.loading for each in run.steps[rank].values()) / _NS
        if loading_s > _LOADING_SHARE * median(times):
            text += f", {loading_s:.3g} s of it for its data"
    found = run.findings[rank]
    return Evidence(source=found.source, line=None, node=found.node, time=None, text=text)


def timed_lag(job: Job, run: Run) -> tuple[Lag, list[Evidence]] | None:
    measured, waits, whole = _tables(run)
    readings = RankReadings(job)
    work, stages = readings.of("work"), _stages(run) or stages_of(job, readings)
    lengths = {at: median(times.values()) for at, times in whole.items()}
    inferred = from_waits(waits, whole, None) if waits else _without_hidden_waits(run, measured)
    for busy in (measured or ({} if waits else whole), inferred):
        rounds = [
            Round(at[1], times, {}, work.get(at, {}), lengths.get(at)) for at, times in busy.items()
        ]
        lag = compare(rounds, stages)
        # Transfers overlap with work and with each other, so beside measured work the waits
        # only add a rank that is late for some other reason.
        if lag and (busy is measured or lag.cause == "rank" or (lengths and not measured)):
            last = lag.rounds[-1]
            slowest = lag.slowest_in(last)
            peers = [r for r in last.busy if last.busy[r] == last.typical[slowest]]
            return lag, [_cite(run, lag, rank) for rank in (slowest, peers[0])]
    return None
