"""Finds the ranks that the others wait for, from dumps, stacks or logs."""

from collections import Counter

from gpusleuth.detectors.dumps.evidence import from_dump, missing_dumps, waiting
from gpusleuth.detectors.dumps.hangs import everyone_arrived, explain_dumps
from gpusleuth.detectors.dumps.stall_origins import Origins
from gpusleuth.detectors.jobs.activity import Activity
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.jobs.standstill import Stacks, silence_before, timeouts_of
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits, name_ranks
from gpusleuth.schemas.findings import Finding

_GET_DUMPS = (
    "Flight Recorder dumps: run with TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and"
    " TORCH_NCCL_DUMP_ON_TIMEOUT=1"
)
_FIND_CULPRIT = Remedy(
    "collect_evidence",
    "Restart the job from its last checkpoint, and collect what is missing. No rank can be blamed"
    " on this evidence, so drain nothing.",
)
_MOST_CITED = 3


def _behind(job: Job) -> list[Finding]:
    """Ranks whose own counters show them idle, short of where their group's waiters are."""
    counters = [found for found in job.causes("work_counters") if found.rank is not None]
    reached: Counter[str] = Counter()
    for found in counters:
        if found.rank in job.logged_waiters:
            enqueued = whole_number(found, "enqueued") or 0
            reached[found.variant] = max(reached[found.variant], enqueued)
    return [
        found
        for found in counters
        if found.rank not in job.logged_waiters
        and found.details["enqueued"] == found.details["completed"]
        and (whole_number(found, "enqueued") or 0) < reached[found.variant]
    ]


def _silent(job: Job) -> set[int]:
    return set(range(job.roster.world_size)) - job.logged_waiters - job.graph.waiters


def _from_logs(job: Job, timeouts: list[Finding]) -> Hypothesis | None:
    behind, silent = _behind(job), _silent(job)
    ranks = sorted({found.rank for found in behind if found.rank is not None})
    # A launcher kills a node's other ranks once one has timed out, often before they can log it,
    # so only a lone silent rank stands out.
    if not ranks and len(silent) == 1 and job.logged_waiters:
        ranks = list(silent)
    if not ranks or job.is_most_ranks(len(ranks)):
        return None
    culprits = [job.roster.seat(rank) for rank in ranks]
    details = timeouts[0].details
    place = f"{details['operation']} #{details['seq']}" if "seq" in details else "a collective"
    how = "never entered it" if behind else "is the only one with no timeout"
    placed = [found for found in job.of("rank_init") if found.rank in ranks]
    return Hypothesis(
        f"{counted(len(job.logged_waiters), 'rank')} timed out in {place};"
        f" {name_culprits(culprits)} {how}",
        culprits,
        [cite(found) for found in (timeouts[0], *(behind or placed)[:_MOST_CITED])],
        "medium",
        [] if job.dumps else [_GET_DUMPS],
    )


def _from_stops(job: Job, timeouts: list[Finding]) -> Hypothesis | None:
    """A process that was seen to be stopped stays the culprit once its peers have timed out."""
    states = (found for found in job.of("process_state") if found.details["is_stopped"])
    silent = _silent(job)
    stopped = {
        found.rank: found for found in states if found.rank is not None and found.rank in silent
    }
    if not stopped or job.is_most_ranks(len(stopped)):
        return None
    culprits = [job.roster.seat(rank) for rank in sorted(stopped)]
    waited = counted(len(job.logged_waiters), "rank")
    return Hypothesis(
        f"{name_culprits(culprits)} had been stopped; {waited} then timed out",
        culprits,
        [cite(found) for found in (*list(stopped.values())[:_MOST_CITED], timeouts[0])],
    )


def _without_culprit(job: Job, timeouts: list[Finding]) -> Hypothesis:
    silent, waits = _silent(job), job.graph.waits
    if not job.logged_waiters and not waits:
        detail = "the log numbers ranks only within their groups"
    elif silent:
        detail = f"there is no word from {name_ranks(silent)}, and too little to blame one"
    elif elsewhere := job.graph.awaited().keys() & job.graph.dumped:
        detail = (
            f"{name_ranks(elsewhere)} waited in a call that the dumps do not show, such as a send"
            " or receive, which points to a deadlock or the network"
        )
    else:
        detail = "every rank known was waiting, which points to the network or a deadlock"
    evidence = [cite(found) for found in timeouts[:2]] + [
        from_dump(job, wait.waiters[0], waiting(wait)) for wait in waits[:2]
    ]
    summary = f"a collective timed out; {detail}"
    missing = missing_dumps(job) if job.dumps else [_GET_DUMPS]
    return Hypothesis(summary, [], evidence, "medium", missing, remedy=_FIND_CULPRIT)


def _from_stacks(job: Job, stacks: Stacks, timeouts: list[Finding]) -> Hypothesis | None:
    if not (odd := stacks.odd_ones()):
        return None
    culprits = stacks.culprits(odd)
    waited = max(len(stacks.all) - len(odd), len(job.logged_waiters))
    place = str(odd[0].details["frames"]).partition(" < ")[0]
    is_whole = len(stacks.all) >= job.roster.world_size
    return Hypothesis(
        f"{name_culprits(culprits)} stood in {place}, in no communication"
        f" call; {counted(waited, 'rank')} waited",
        culprits,
        stacks.show(odd) + [cite(found) for found in timeouts[:1]],
        "high" if timeouts and is_whole else "medium",
        [] if is_whole else ["The stacks of the other ranks"],
    )


def _all_waiting(job: Job, stacks: Stacks) -> Hypothesis | None:
    """Stacks of a job that is known to stand still, none of which stands out."""
    stuck = stacks.doing(Activity.COMMUNICATING, Activity.AWAITING_GPU)
    if len(stuck) < max(2, len(stacks.all)) or silence_before(job, stuck[0]) is None:
        return None
    summary = "the job stands still, and every rank that was sampled waits for another"
    missing = [_GET_DUMPS]
    if len(stuck) < job.roster.world_size:
        missing.insert(0, "The stacks of the other ranks")
    return Hypothesis(summary, [], stacks.show(stuck), "medium", missing, remedy=_FIND_CULPRIT)


def explain_hang(job: Job) -> Hypothesis | None:
    timeouts, stacks = timeouts_of(job), Stacks(job)
    communicating = {s.rank for s in stacks.doing(Activity.COMMUNICATING) if s.rank is not None}
    origins = Origins(job, communicating) if job.dumps else None
    dumped = explain_dumps(job, origins) if origins else None
    if timeouts and not (dumped and dumped.culprits) and (stopped := _from_stops(job, timeouts)):
        return stopped
    logged = _from_logs(job, timeouts) if timeouts else None
    sampled = _from_stacks(job, stacks, timeouts)
    is_ranked = sampled and any(culprit.rank is not None for culprit in sampled.culprits)
    if sampled and not (dumped and dumped.culprits) and (is_ranked or not logged):
        return sampled
    if dumped:
        dumped.evidence += [cite(found) for found in (timeouts or job.symptoms)[:1]]
    if hypothesis := dumped or logged:
        ranks = {culprit.rank for culprit in hypothesis.culprits}
        hypothesis.evidence += stacks.show([stack for stack in stacks.all if stack.rank in ranks])
        return hypothesis
    if not timeouts and not (origins and origins.expired and not job.failures):
        return _all_waiting(job, stacks)
    if arrived := everyone_arrived(job):
        arrived.evidence += [cite(found) for found in timeouts[:1]]
    return arrived or _without_culprit(job, timeouts)
