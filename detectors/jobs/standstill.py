"""Whether a job has stopped moving, and where its ranks stand."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from gpusleuth.detectors.jobs.activity import Activity
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.stamps import gap
from gpusleuth.detectors.verdicts.wording import cite, name_culprits
from gpusleuth.schemas.findings import Finding, Role, Stamp
from gpusleuth.schemas.verdict import Culprit, Evidence

# Longer than the usual pause between two progress lines.
_LONG_SILENCE_S = 180


def seconds_between(earlier: Stamp, later: Stamp) -> float | None:
    """None also where only one of the two has a zone, and that could account for the gap."""
    between = gap(earlier, later)
    return between.seconds if between and abs(between.seconds) >= between.slack else None


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def timeouts_of(job: Job) -> list[Finding]:
    return [found for found in job.symptoms if found.kind == "collective_timeout"]


def stopped_after(job: Job, since: Stamp) -> tuple[float, Finding] | None:
    """How long after `since` the job was first seen to end, and the line that shows it."""
    ends = [found for found in job.failures if found.role == Role.ENDING]
    timed = [(s, end) for end in ends if (s := seconds_between(since, end.first)) is not None]
    return min(timed, key=lambda pair: pair[0], default=None)


def silence_before(job: Job, stack: Finding) -> float | None:
    """From the last step to the stack's time or, if it has none, to the job's end."""
    silences = []
    for step in job.of("progress"):
        if (seconds := seconds_between(step.last, stack.last)) is None:
            stopped = stopped_after(job, step.last)
            seconds = stopped[0] if stopped else None
        if seconds is not None:
            silences.append(seconds)
    return min(silences, default=None)


def _is_of_standstill(job: Job, stack: Finding) -> bool:
    steps, origin = job.of("progress"), stack.details["origin"]
    if any(s.source == stack.source and (s.line or 0) > (stack.line or 0) for s in steps):
        return False
    silence = silence_before(job, stack)
    if timeouts_of(job):
        return silence is None or silence >= 0
    if silence is not None:
        return silence >= _LONG_SILENCE_S
    # People sample a job because it hangs, but they interrupt healthy ones too.
    if origin == "dump":
        return bool(job.failures) or not steps or any(s.source == stack.source for s in steps)
    return origin == "sample"


def processes_of(job: Job) -> list[list[Finding]]:
    """Each rank's stacks, oldest first."""
    by_process: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    stacks = job.of("stack")
    hosts = {job.roster.seat(rank).node for rank in range(job.roster.world_size)} if stacks else ()
    for stack in stacks:
        found = stack
        # A word in a file's name need not be a host.
        if stack.rank is None and stack.pid and stack.node not in hosts:
            found = msgspec.structs.replace(stack, rank=job.roster.rank_of_process(None, stack.pid))
        unranked = (found.node or found.source, found.task, found.local_rank, found.pid)
        by_process[unranked if found.rank is None else (found.rank,)].append(found)
    ranked = [samples for samples in by_process.values() if samples[0].rank is not None]
    # With every rank accounted for, any other process is a helper.
    if ranked and len(ranked) >= job.roster.world_size:
        return ranked
    return list(by_process.values())


class Stacks:
    """The latest stack of each process of a job that stands still. Empty for one that moves."""

    def __init__(self, job: Job) -> None:
        self._job = job
        processes = [] if job.completed and not job.failures else processes_of(job)
        current = [[s for s in stacks if _is_of_standstill(job, s)] for stacks in processes]
        current = [stacks for stacks in current if stacks]
        moved = sum(
            len({s.variant for s in stacks if s.details["origin"] == "sample"}) > 1
            for stacks in current
        )
        is_moving = moved * 2 >= len(current) and not timeouts_of(job)
        self.all = [] if is_moving else [stacks[-1] for stacks in current]
        self.all.sort(key=lambda stack: (stack.rank is None, stack.rank or 0))

    def doing(self, *activities: Activity) -> list[Finding]:
        """Without the ranks that logged a timeout: they were waiting, wherever they stood."""
        waiters = self._job.logged_waiters
        return [
            s for s in self.all if s.details["activity"] in activities and s.rank not in waiters
        ]

    def odd_ones(self) -> list[Finding]:
        """The few that wait for no one, while the rest wait."""
        busy = self.doing(Activity.OTHER, Activity.LOADING, Activity.SAVING)
        places = Counter(stack.variant for stack in self.doing(Activity.OTHER))
        # A line at which most ranks stand is one that reads a result from the GPU.
        shared = {place for place, count in places.items() if count > max(1, len(self.all) / 2)}
        shared |= {stack.variant for stack in self.all if stack.rank in self._job.logged_waiters}
        odd = [stack for stack in busy if stack.variant not in shared]
        # Ranks that share a prefix overwrite each other's stacks, and one alone may be a waiter's.
        if len(odd) == len(self.all) or any(s.rank is None and s.pid is None for s in odd):
            return []
        waiting = max(len(self.all) - len(odd), len(self._job.logged_waiters))
        return odd if len({stack.variant for stack in odd}) == 1 and len(odd) <= waiting else []

    def culprits(self, stacks: Sequence[Finding]) -> list[Culprit]:
        return self._job.culprits_of(stacks)

    def show(self, stacks: Sequence[Finding]) -> list[Evidence]:
        """The first one's frames, and those of a process that is elsewhere."""
        if not stacks:
            return []
        others = [stack for stack in self.all if stack.variant != stacks[0].variant]
        evidence = [cite(stacks[0])] if stacks[0].line else []
        for stack in (stacks[0], *others[:1]):
            who = name_culprits(self.culprits([stack])) + (f", pid {stack.pid}," * bool(stack.pid))
            text = f"{who} is in {stack.details['frames']}"
            evidence.append(Evidence(source=stack.source, node=stack.node, text=text))
        return evidence + [cite(step) for step in self._job.of("progress")[-1:]]
