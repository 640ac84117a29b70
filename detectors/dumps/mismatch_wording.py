"""A mismatch that Flight Recorder dumps show, put into words."""

from collections import defaultdict

from gpusleuth.detectors.dumps.calls import call_of
from gpusleuth.detectors.dumps.evidence import called_from, from_dump, missing_dumps
from gpusleuth.detectors.dumps.mismatches import Mismatch, agreed_last_call, mismatches_in
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits, name_ranks
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Evidence


def _side_by_side(job: Job, mismatch: Mismatch) -> list[Evidence]:
    """Each different call with who made it, the rarest first."""
    callers = defaultdict(list)
    for rank, operation in mismatch.operations.items():
        callers[call_of(operation)].append(rank)
    sides = sorted(callers.items(), key=lambda side: (side[0] == mismatch.usual, len(side[1])))
    return [
        from_dump(
            job,
            ranks[0],
            f"#{mismatch.seq} of {mismatch.group} on {name_ranks(ranks)}: {call}"
            + called_from(mismatch.operations[ranks[0]]),
        )
        for call, ranks in (*sides[:-1][:2], sides[-1])
    ]


def dumped_mismatch(job: Job) -> Hypothesis | None:
    if not job.dumps or (not job.failures and job.ran_on_after_dumps()):
        return None
    if not (mismatches := mismatches_in(job.graph)):
        return None
    first = max(mismatches, key=lambda mismatch: (mismatch.by_majority, bool(mismatch.usual)))
    place, evidence = f"#{first.seq} of {first.group}", _side_by_side(job, first)
    if not (odd := first.odd):
        calls = list(dict.fromkeys(map(call_of, first.operations.values())))
        summary = (
            f"the ranks made different calls as {place} ({' against '.join(map(str, calls[:3]))}),"
            " with no majority to go by"
        )
        return Hypothesis(summary, [], evidence, "medium", missing_dumps(job), overrules=True)
    ranks = sorted({*odd, *(rank for each in mismatches if each.by_majority for rank in each.odd)})
    call = call_of(first.operations[odd[0]])
    alike = [job.roster.seat(rank) for rank in odd if call_of(first.operations[rank]) == call]
    summary = (
        f"{name_culprits(alike)} called {call} as {place}, where"
        f" {counted(len(first.operations) - len(odd), 'other rank')} called {first.usual}"
    )
    if not first.by_majority:
        summary += ", as in earlier steps"
    if first.slip:
        summary += f": it seems to have {first.slip} a call"
    if len(ranks) > len(alike):
        summary += f"; {counted(len(ranks) - len(alike), 'more rank')} made an odd call"
    # A member that is not there may have failed first, and sent the others different ways.
    is_whole = len(first.operations) >= len(first.group.members) and not first.group.lacks_member
    is_sure = first.by_majority and (is_whole or bool(job.causes("collective_mismatch")))
    culprits = [job.roster.seat(rank) for rank in ranks]
    return Hypothesis(summary, culprits, evidence, "high" if is_sure else "medium", overrules=True)


def by_elimination(job: Job, reports: list[Finding]) -> Hypothesis | None:
    """Gloo aborts a rank that is sent too much. If all its peers agree, its own call was odd."""
    undumped = set(range(job.roster.world_size)) - job.graph.dumped
    if len(undumped) != 1 or not {found.rank for found in reports} <= {None, *undumped}:
        return None
    if not (wait := agreed_last_call(job.graph)):
        return None
    call, culprits = call_of(wait.operation), [job.roster.seat(undumped.pop())]
    summary = (
        f"{name_culprits(culprits)} was sent more than it expected in {wait}, where"
        f" {counted(len(wait.waiters), 'other rank')} called {call}"
    )
    text = f"{wait} on {name_ranks(wait.waiters)}: {call}{called_from(wait.operation)}"
    evidence = [cite(reports[0]), from_dump(job, wait.waiters[0], text)]
    return Hypothesis(summary, culprits, evidence, "medium", missing_dumps(job), overrules=True)
