"""A job's logged timings as rounds for the comparison of ranks."""

from statistics import median

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.metrics.ranks import Moment, RankReadings
from gpusleuth.detectors.pace.rank_comparison import Lag, Round, compare
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.wording import cite
from gpusleuth.schemas.findings import Role
from gpusleuth.schemas.verdict import Evidence

_Table = dict[Moment, dict[int, float]]

# With no step time to weigh them against, shorter waits say nothing.
_LEAST_TELLING_WAIT_S = 0.1

PIPELINE_SIZE = Signature(
    "pipeline_size",
    (
        *(f"arallel{gap}{word}" for gap in "_ -" for word in ("size", "degree")),
        "pp=",
        "pp_size",
        "PP=",
    ),
    r"(?i)(?:pipeline[_ -](?:model[_ -])?parallel[_ -](?:size|degree)|\bpp(?:_size)?)"
    r"['\"]?(?: ?[=:] ?| \.{3,} )(?P<stages>\d{1,4})\b",
    Role.CONTEXT,
)


def _summed(forward: _Table, backward: _Table) -> _Table:
    if not forward or not backward:
        return forward or backward
    return {
        moment: {rank: times[rank] + rest[rank] for rank in times.keys() & rest.keys()}
        for moment, times in forward.items()
        if (rest := backward.get(moment))
    }


def from_waits(waits: _Table, whole: _Table, step_s: float | None) -> _Table:
    """A rank was busy for as much of the step as it did not wait."""
    busy = {}
    for moment, times in waits.items():
        longest = max(times.values())
        length = median(whole[moment].values()) if moment in whole else step_s
        if length is None or length <= longest:
            telling = longest > _LEAST_TELLING_WAIT_S and min(times.values()) < longest / 4
            times, length = (times, 2 * longest) if telling else (dict.fromkeys(times, 0.0), 1.0)
        busy[moment] = {rank: length - wait for rank, wait in times.items()}
    return busy


def stages_of(job: Job, readings: RankReadings) -> dict[int, int]:
    printed = {rank: n for each in readings.of("stage").values() for rank, n in each.items()}
    count = max((whole_number(f, "stages") or 0 for f in job.of("pipeline_size")), default=0)
    world = job.roster.world_size
    if printed or count < 2 or world < count:
        return printed
    # Frameworks make the pipeline their outermost dimension.
    return {rank: rank * count // world for rank in range(world)}


def logged_lag(job: Job) -> tuple[Lag, list[Evidence]] | None:
    readings = RankReadings(job)
    if len(readings.findings) < 2:
        return None
    waits, work, whole = readings.of("wait"), readings.of("work"), readings.of("whole")
    lengths = [length for times in whole.values() for length in times.values()]
    step_s = median(lengths) if lengths else None
    measured = readings.of("compute") or _summed(readings.of("forward"), readings.of("backward"))
    stages = stages_of(job, readings)
    # Waits also show a rank that is late for a reason outside its compute.
    for busy in (measured or whole, from_waits(waits, whole, step_s)):
        rounds = [
            Round(at[1] if at[1] >= 0 else None, times, waits.get(at, {}), work.get(at, {}), step_s)
            for at, times in busy.items()
        ]
        if (lag := compare(rounds, stages)) and (step_s or busy is measured or lag.ranks):
            last = lag.rounds[-1].busy
            slowest = lag.ranks[0] if lag.ranks else lag.slowest_in(lag.rounds[-1])
            shown = (readings.findings[rank] for rank in (slowest, min(last, key=last.__getitem__)))
            return lag, [cite(found) for found in shown]
    return None
