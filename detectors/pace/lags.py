"""Who holds a job up, from the best source that it left, and what that costs."""

from typing import NamedTuple

from gpusleuth.detectors.dumps.arrivals import arrival_lag
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics.timings import logged_lag
from gpusleuth.detectors.pace.rank_comparison import Lag
from gpusleuth.detectors.pace.timed_steps import runs_in, timed_lag
from gpusleuth.schemas.verdict import Evidence


class CitedLag(NamedTuple):
    lag: Lag
    evidence: list[Evidence]
    # Ends a summary, where the input holds the timings of several runs.
    where: str = ""


def _find(job: Job) -> list[CitedLag]:
    runs = runs_in(job)
    lags = [
        CitedLag(*found, f" (in {found[1][0].source})" if len(runs) > 1 else "")
        for run in runs
        if (found := timed_lag(job, run))
    ]
    if lags:
        return sorted(lags, key=lambda each: -each.lag.cost)
    # Dumps come last: they know nothing of tokens or stages.
    found = logged_lag(job) or arrival_lag(job)
    return [CitedLag(*found)] if found else []


def lags_in(job: Job) -> list[CitedLag]:
    """The costliest first."""
    return job.once(_find)  # two patterns ask, and thousands of ranks take a while to compare


def cost_of(lag: Lag) -> str:
    others = "in the other stages" if lag.cause == "stage" else "on the other ranks"
    return (
        f"{lag.slow_s:.3g} s a step against {lag.typical_s:.3g} s {others},"
        f" which costs {lag.cost:.0%} of each step;"
        f" the job could run up to {1 / (1 - lag.cost):.2f} times as fast"
    )
