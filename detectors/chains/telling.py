"""A job's chains as the explanation that a pattern offers."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pace.lags import CitedLag, lags_in
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.stamps import as_datetime
from gpusleuth.detectors.verdicts.wording import counted, name_culprits
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Confidence, Culprit, Evidence, Verdict

_CONFIDENCES: dict[object, Confidence] = {"high": "high", "medium": "medium"}


def chains_of(job: Job, pattern: str) -> list[Finding]:
    """The costliest first. A node that has fallen silent says nothing of now."""
    chains = [
        found
        for found in job.of("chain")
        if found.details["pattern"] == pattern and found.node not in job.silent_nodes
    ]
    return sorted(
        chains, key=lambda f: (bool(f.details["is_habit"]), -float(f.details["cost"] or 0))
    )


def _who(found: Finding) -> str:
    if found.rank is not None:
        return name_culprits([Culprit(found.node, found.rank)])
    who = (
        f"{found.details['name']} (pid {found.pid})"
        if found.details["name"]
        else f"pid {found.pid}"
    )
    who = f"the process {who}"
    return f"{who} on {found.node}" if found.node else who


def links_of(found: Finding) -> list[Evidence]:
    """The cause, the effect and the place."""
    details, time = found.details, as_datetime(found.first.time_ms)
    thread = f"pid {found.pid}"
    if details["tid"] not in (None, found.pid):
        thread = f"thread {details['tid']} of {thread}"
    lines = [(str(details["cause_source"]), f"{thread} {found.text}")]
    lines.append((found.source, str(details["effect"])))
    if details["frame"]:
        lines.append((found.source, f"{thread} was in {details['frame']}"))
    return [
        Evidence(source=source, node=found.node, time=time, text=text) for source, text in lines
    ]


def _culprit(job: Job, found: Finding) -> Culprit:
    seat = job.culprit_of(found) or Culprit()
    index = seat.gpu_index if found.gpu_index is None else found.gpu_index
    return msgspec.structs.replace(seat, gpu_index=index)


def _straggling(job: Job) -> CitedLag | None:
    return next((each for each in lags_in(job) if each.lag.cause == "rank"), None)


def tell(job: Job, pattern: str, slows: bool = True) -> Hypothesis | None:
    """`slows`: this pattern can be why a rank straggles."""
    if not (chains := chains_of(job, pattern)):
        return None
    straggling = _straggling(job) if slows else None
    slow_ranks = set(straggling.lag.ranks) if straggling else set()
    behind = [found for found in chains if found.rank in slow_ranks]
    chains = behind or chains
    first, details = chains[0], chains[0].details
    summary = f"{_who(first)} {first.text}: {details['effect']}"
    if details["frame"]:
        summary += f", in {details['frame']}"
    if others := len({(found.node, found.pid) for found in chains}) - 1:
        summary += f"; likewise {counted(others, 'other')}"
    culprits = list(dict.fromkeys(_culprit(job, found) for found in chains))
    is_everywhere = job.is_most_ranks(len(culprits)) and len({c.node for c in culprits}) > 1
    hypothesis = Hypothesis(
        summary,
        [] if is_everywhere else [culprit for culprit in culprits if culprit != Culprit()],
        links_of(first),
        _CONFIDENCES.get(details["confidence"], "low"),
        explains_failure=False,
        is_traced=True,
        severity="warning",
    )
    if straggling and behind:
        lag = straggling.lag
        hypothesis.summary += f"; the other ranks wait for it, {lag.cost:.0%} of each step"
        hypothesis.evidence += straggling.evidence
        hypothesis.waiters = set(lag.rounds[-1].busy) - slow_ranks
    elif straggling or details["is_habit"]:
        # Beside a straggler elsewhere, this is not what holds the job up.
        hypothesis.severity = "info"
    return hypothesis


def explainer(pattern: str) -> Callable[[Job, Machines], Hypothesis | None]:
    return lambda job, machines: tell(job, pattern)


def all_told(revisions: Iterable[Verdict]) -> Sequence[Verdict]:
    """Each cause that a run's verdicts ever named, as last stated, for a report at its end.

    One that gave way to another under the same id is `superseded`.
    """
    told = {(verdict.id, verdict.pattern): verdict for verdict in revisions}
    latest = {v.id: v for v in sorted(told.values(), key=lambda verdict: verdict.revision)}
    return [
        each if each is latest[each.id] else msgspec.structs.replace(each, status="superseded")
        for each in told.values()
    ]
