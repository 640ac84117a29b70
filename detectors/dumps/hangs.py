"""What Flight Recorder dumps say of a hang."""

from gpusleuth.detectors.dumps.deadlocks import circle_in, out_of_order
from gpusleuth.detectors.dumps.evidence import called_from, from_dump, last_call, waiting
from gpusleuth.detectors.dumps.stall_origins import Origins
from gpusleuth.detectors.dumps.wait_graph import Wait
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits, name_ranks
from gpusleuth.schemas.verdict import Evidence

_FIX_ORDER = Remedy(
    "fix_job",
    "Make every rank call its groups in one order, and pair each send with a receive. A restart"
    " will meet this again. The hardware is not at fault.",
)
_CHECK_FABRIC = Remedy(
    "collect_evidence",
    "Diagnose again with the kernel logs and port counters of these ranks' nodes, then restart"
    " from the last checkpoint. No rank can be blamed on this evidence, so drain nothing.",
)
_GET_STARTS = "Whether each GPU began the collective: run with TORCH_NCCL_ENABLE_TIMING=1"
_MOST_CITED = 3


def _who(job: Job, ranks: dict[int, Wait] | list[int]) -> str:
    return name_culprits(map(job.roster.seat, sorted(ranks)))


def _place(waits: dict[int, Wait]) -> str:
    wait, *others = set(waits.values())
    if others:
        return "the collectives that their peers are in"
    if wait.operation["is_p2p"]:
        return f"the transfer that rank {wait.waiters[0]} waits for in {wait.group}"
    return str(wait)


def _absence(job: Job, origins: Origins, rank: int) -> list[Evidence]:
    wait = origins.absent[rank]
    if rank in job.graph.dumped:
        text = f"rank {rank} has nothing pending, while {waiting(wait)}"
        return [from_dump(job, rank, text), *last_call(job, rank)]
    text = f"{waiting(wait)} for rank {rank}, which left no usable dump"
    evidence = [from_dump(job, wait.waiters[0], text)]
    if rank in job.dumps and (problem := job.dumps[rank].dump["problem"]):
        evidence.append(from_dump(job, rank, f"rank {rank}: {problem}"))
    return evidence + [cite(found) for found in origins.counters_behind(rank, wait)[:1]]


def _stall(job: Job, rank: int, wait: Wait) -> Evidence:
    how = "finished" if len(wait.waiters) < len(wait.group.members) else "began"
    text = f"rank {rank} queued {wait} but never {how} it, and its peers did"
    return from_dump(job, rank, text + called_from(job.graph.blocked_in[rank]))


def _of_origins(job: Job, origins: Origins) -> Hypothesis | None:
    absent, stalled = origins.absent, origins.stalled
    late = {} if absent or stalled else origins.late
    if not (ranks := sorted({*absent, *stalled, *late})):
        return None
    parts, evidence = [], []
    if absent:
        parts.append(f"{_who(job, absent)} never entered {_place(absent)}")
    if stalled:
        parts.append(f"the GPU work of {_who(job, stalled)} stalled while their peers' went on")
    if late:
        parts.append(f"{_who(job, late)} entered {_place(late)} only after it had timed out")
    for rank in ranks[:_MOST_CITED]:
        if rank in stalled:
            evidence.append(_stall(job, rank, stalled[rank]))
        else:
            evidence += last_call(job, rank) if late else _absence(job, origins, rank)
    victims = (job.graph.waiters | job.logged_waiters) - set(ranks)
    unheard = job.graph.awaited().keys() - job.graph.dumped - job.logged_waiters - set(ranks)
    is_sure = job.graph.dumped.issuperset(ranks) and job.logged_waiters.isdisjoint(absent)
    return Hypothesis(
        f"{', and '.join(parts)}; {counted(len(victims), 'rank')} waited",
        [job.roster.seat(rank) for rank in ranks],
        evidence,
        "high" if origins.expired and is_sure else "medium",
        [f"The dumps of {name_ranks(unheard)}"] if unheard else [],
    )


def _cite_wait(job: Job, wait: Wait) -> Evidence:
    lacking = f", which {name_ranks(wait.absent)} did not reach" if wait.absent else ""
    return from_dump(job, wait.waiters[0], waiting(wait) + lacking + called_from(wait.operation))


def _of_deadlock(job: Job) -> Hypothesis | None:
    if not (circle := circle_in(job.graph)):
        return None
    odd = out_of_order(job.graph, circle)
    summary = f"deadlock: {', while '.join(map(waiting, circle[:2]))}"
    if len(circle) > 2:
        summary += f", in a circle of {len(circle)} calls"
    if odd:
        summary += f"; {_who(job, odd)} left the usual order"
    evidence = [_cite_wait(job, wait) for wait in circle[: _MOST_CITED + 1]]
    return Hypothesis(
        summary, list(map(job.roster.seat, odd)), evidence, "medium", remedy=_FIX_ORDER
    )


def everyone_arrived(job: Job) -> Hypothesis | None:
    """For a job that is known to hang, and in which no rank stands out."""
    graph = job.graph
    waits = sorted(graph.attended(), key=lambda wait: -len(wait.waiters))
    if not waits or graph.awaited():
        return None
    wait, is_gloo = waits[0], graph.ranks[waits[0].waiters[0]].is_gloo
    is_transfer = wait.operation["is_p2p"]
    who = f"rank {wait.waiters[0]} and its peer both" if is_transfer else "every member"
    is_timed = any(row["started"] for row in graph.ranks[wait.waiters[0]].counters.values())
    return Hypothesis(
        f"{who} entered {wait} and it never finished, which points to the network",
        [],
        [_cite_wait(job, each) for each in waits[:_MOST_CITED]],
        "medium",
        [] if is_gloo or is_timed or is_transfer else [_GET_STARTS],
        remedy=_CHECK_FABRIC,
    )


def explain_dumps(job: Job, origins: Origins) -> Hypothesis | None:
    """The ranks at which the stall began, or else a deadlock."""
    if not origins.expired and (
        job.failures or job.ran_on_after_dumps() or not job.graph.is_one_moment()
    ):
        return None
    return _of_origins(job, origins) or _of_deadlock(job)
