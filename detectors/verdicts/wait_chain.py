"""The waits of a job as a short chain that leads away from its culprits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.live.counters import Holdup
from gpusleuth.detectors.live.stall import Stall
from gpusleuth.detectors.verdicts.wording import counted, shortened
from gpusleuth.schemas.notation import format_ranks
from gpusleuth.schemas.verdict import Culprit, Wait

_MOST_HOPS, _MOST_A_HOP = 8, 3


def _holdups(job: Job) -> list[Holdup]:
    if waits := job.graph.waits:
        return [Holdup(wait.waiters, wait.absent, str(wait)) for wait in waits]
    return Stall.of(job).standings.holdups if job.of("motion") else []


def _links(hop: int, holdups: Sequence[Holdup]) -> Iterator[Wait]:
    """A large job has the same wait in hundreds of groups, and they make one link."""
    for alike in [holdups] if len(holdups) > _MOST_A_HOP else ([each] for each in holdups):
        operation = shortened(alike[0].operation)
        waiters = {rank for each in alike for rank in each.waiters}
        yield Wait(
            hop,
            format_ranks(sorted(waiters)),
            format_ranks(sorted({rank for each in alike for rank in each.absent} - waiters)),
            f"{operation}, and {counted(len(alike) - 1, 'other')}" if alike[1:] else operation,
        )


def wait_chain(
    job: Job, blamed: Sequence[Culprit], seated: Mapping[str, list[int]], victims: set[int]
) -> list[Wait]:
    holdups = _holdups(job)
    # Where only a node is blamed, the chain starts at those of its ranks that wait for no one.
    on_nodes = {rank for c in blamed if c.rank is None for rank in seated.get(c.node or "", ())}
    culprits = on_nodes.difference(victims, *(holdup.waiters for holdup in holdups))
    culprits |= {culprit.rank for culprit in blamed if culprit.rank is not None}
    if not culprits and holdups:
        return list(_links(0, holdups))
    held_up_by: dict[int, list[int]] = defaultdict(list)
    for index, holdup in enumerate(holdups):
        # A culprit whose GPU has stalled is not absent: it sits in the operation with the others.
        for rank in holdup.absent or (rank for rank in holdup.waiters if rank in culprits):
            held_up_by[rank].append(index)
    chain: list[Wait] = []
    reached, front = set(culprits), set(culprits)
    for hop in range(1, _MOST_HOPS + 1):
        found = []
        for index in sorted({index for rank in front for index in held_up_by.get(rank, ())}):
            waiters, absent, operation = holdups[index]
            if new := [rank for rank in waiters if rank not in reached]:
                found.append(Holdup(new, [r for r in absent or waiters if r in front], operation))
                reached.update(new)
        chain += _links(hop, found)
        front = {rank for holdup in found for rank in holdup.waiters}
    if rest := victims - reached:
        chain.append(Wait(0, format_ranks(sorted(rest)), "", _logged_operation(job, rest)))
    return chain


def _logged_operation(job: Job, ranks: set[int]) -> str:
    names = {
        f"{found.details['operation']} #{found.details['seq']}"
        for found in job.symptoms
        if found.rank in ranks and found.details.keys() >= {"operation", "seq"}
    }
    return shortened(", ".join(sorted(names))) if 0 < len(names) <= _MOST_A_HOP else ""
