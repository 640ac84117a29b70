"""What a verdict carries so that its incident can be drawn and costed."""

from collections.abc import Sequence
from statistics import median

from gpusleuth.detectors.hardware.arbitration import Ruling
from gpusleuth.detectors.hardware.fault import Harm
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pace.lags import lags_in
from gpusleuth.detectors.pace.rank_comparison import Lag
from gpusleuth.detectors.pattern import Depth
from gpusleuth.detectors.stamps import exact_seconds
from gpusleuth.detectors.verdicts.timeline import (
    last_save,
    last_step,
    timeline_of_job,
)
from gpusleuth.detectors.verdicts.wait_chain import wait_chain
from gpusleuth.schemas.notation import format_ranks
from gpusleuth.schemas.verdict import Evidence, NodeRanks, Scene

# Beyond this, the lists of ranks could make a verdict too large for a Kafka message.
_MOST_RANKS_DRAWN, _MOST_RANKS_TIMED = 32_768, 16_384
_ROUNDS_DRAWN = 9


def _lag_behind(job: Job, ruling: Ruling) -> Lag | None:
    is_slow = ruling.pattern.depth == Depth.SLOW or (
        ruling.fault and Harm.SPEED in ruling.fault.fault.harm
    )
    lags = lags_in(job) if is_slow and not ruling.hypothesis.is_traced else []
    return lags[0].lag if lags and not ruling.hypothesis.explains_failure else None


def _busy_by_rank(lag: Lag, size: int) -> list[float]:
    rounds = lag.rounds[-_ROUNDS_DRAWN:]
    times = ([each.busy[rank] for each in rounds if rank in each.busy] for rank in range(size))
    return [float(f"{median(own):.3g}") if own else 0.0 for own in times]


def _lost_seconds(job: Job) -> tuple[float | None, float | None]:
    """How long it stood still, and how much of its work no checkpoint holds."""
    if not job.failures or not (step := last_step(job)):
        return None, None
    stalls = (exact_seconds(step.last, found.last) for found in job.failures)
    saved = last_save(job)
    unsaved_s = exact_seconds(saved.last, step.last) if saved else None
    return (
        max((seconds for seconds in stalls if seconds is not None and seconds >= 0), default=None),
        unsaved_s and max(unsaved_s, 0.0),
    )


def scene_of(job: Job, ruling: Ruling, evidence: Sequence[Evidence], victims: set[int]) -> Scene:
    has_stopped, size = ruling.hypothesis.explains_failure, job.roster.world_size
    seated = job.roster.ranks_by_node() if size <= _MOST_RANKS_DRAWN else {}
    has_waits = has_stopped and size <= _MOST_RANKS_DRAWN
    stalled_s, unsaved_s = _lost_seconds(job) if has_stopped else (None, None)
    lag = _lag_behind(job, ruling)
    return Scene(
        ranks=size,
        nodes=[NodeRanks(node, format_ranks(ranks)) for node, ranks in seated.items()],
        waits=wait_chain(job, ruling.hypothesis.culprits, seated, victims) if has_waits else [],
        timeline=timeline_of_job(job, ruling, evidence),
        busy_s=_busy_by_rank(lag, size) if lag and size <= _MOST_RANKS_TIMED else [],
        lost_share=1.0 if has_stopped else round(lag.cost, 2) if lag else None,
        stalled_s=stalled_s,
        unsaved_s=unsaved_s,
    )
