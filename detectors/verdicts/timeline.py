"""An incident from cause to symptom. Roles give the order, since clocks often can't."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpusleuth.detectors.hardware.arbitration import Ruling
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics.names import CHECKPOINT
from gpusleuth.detectors.stamps import exact_seconds
from gpusleuth.detectors.verdicts.wording import cite, counted
from gpusleuth.schemas.findings import Finding, Role, Stamp
from gpusleuth.schemas.notation import unix_ms
from gpusleuth.schemas.verdict import Culprit, Evidence, Moment, MomentRole

_ROLES = ("before", "cause", "peer", "symptom", "end")
_SYMPTOMS = {"collective_timeout": "logged a timeout", "peer_lost": "logged a lost connection"}
_ENDS = {
    "rank_exit": "The launcher reports an exit",
    "task_exit": "The launcher reports an exit",
    "launcher_exit": "The launcher gives up",
    "job_state": "The scheduler records the end",
    "step_state": "The scheduler records the end",
}
_LAST_STEP = "The last step"
_BACKGROUND = {"rank_init": "", "checkpoint": "A checkpoint", "progress": _LAST_STEP}
# Evidence that is worked out from dumps, counters and stacks names its subject first.
_ABOUT_RANKS = re.compile(r"\branks? (\d{1,7})")
_MOST_ENDS = 3


class _Entry(NamedTuple):
    role: MomentRole
    title: str
    evidence: Evidence
    stamp: Stamp


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """By time where they all have one of a kind, else as their logs have them."""
    listed = list(findings)
    offsets = [exact_seconds(listed[0].first, found.first) for found in listed]
    if None in offsets:
        return sorted(listed, key=lambda found: (found.source, found.position))
    return [listed[i] for i in sorted(range(len(listed)), key=lambda i: offsets[i] or 0)]


def last_step(job: Job) -> Finding | None:
    steps = job.of("progress")
    dated = [found for found in steps if found.last.time_ms or found.last.clock] or steps
    latest = dated[0] if dated else None
    for found in dated:
        if latest and (exact_seconds(latest.last, found.last) or 0) > 0:
            latest = found
    return latest


def last_save(job: Job) -> Finding | None:
    saves = in_order(found for found in job.of("save") if not found.details["open"])
    return saves[-1] if saves else None


def _is_of_peer(cited: Evidence, found: Finding | None, culprits: Sequence[Culprit]) -> bool:
    """Evidence often quotes an innocent rank, which must not appear as a cause."""
    about = None if found or cited.line else _ABOUT_RANKS.search(cited.text)
    rank = found.rank if found else about and int(about[1])
    ranks, nodes = {c.rank for c in culprits}, {c.node for c in culprits}
    if rank is not None and ranks and None not in ranks:
        return rank not in ranks
    return bool(cited.node and nodes and None not in nodes and cited.node not in nodes)


def _cited(
    evidence: Sequence[Evidence], findings: Iterable[Finding], ruling: Ruling | None
) -> Iterator[_Entry]:
    culprits = ruling.hypothesis.culprits if ruling else []
    of_fault = ruling.fault.fault.findings if ruling and ruling.fault else None
    texts = {each.text for each in evidence}
    behind = {cite(found): found for found in findings if found.text in texts}
    for each in evidence:
        found = behind.get(each)
        time_ms = unix_ms(each.time) if each.time else None
        stamp = found.first if found else Stamp(time_ms)
        who = f"Rank {found.rank}" if found and found.rank is not None and culprits else None
        title = " on ".join(filter(None, (who, each.node))) or each.source
        if found and found.kind in _BACKGROUND:
            yield _Entry("before", _BACKGROUND[found.kind] or title, each, stamp)
        elif not found and each.line and re.search(CHECKPOINT, each.text.lower()):
            yield _Entry("before", _BACKGROUND["checkpoint"], each, stamp)
        elif found and found.kind in _SYMPTOMS:
            continue
        elif found and of_fault and not found.trusted and found not in of_fault:
            yield _Entry("symptom", title, each, stamp)  # what the job made of a machine's fault
        else:
            yield _Entry(
                "peer" if _is_of_peer(each, found, culprits) else "cause", title, each, stamp
            )


def _aftermath(job: Job) -> Iterator[_Entry]:
    for title, last in (("The last checkpoint", last_save(job)), (_LAST_STEP, last_step(job))):
        if last:
            yield _Entry("before", title, cite(replace(last, first=last.last)), last.last)
    told: set[int | None] = set()  # a watchdog reports one timeout in both ways
    for kind, fate in _SYMPTOMS.items():
        if alike := in_order(f for f in job.symptoms if f.kind == kind and f.rank not in told):
            told |= {found.rank for found in alike}
            ranks = {found.rank for found in alike} - {None}
            title = f"{counted(len(ranks), 'rank') if ranks else 'Ranks'} {fate}"
            yield _Entry("symptom", title, cite(alike[0]), alike[0].first)
    ends: dict[str, list[Finding]] = defaultdict(list)
    for found in job.failures:
        if found.role == Role.ENDING:
            ends[_ENDS.get(found.kind, "The job is ended")].append(found)
    for title, alike in list(ends.items())[:_MOST_ENDS]:
        first = in_order(alike)[0]
        yield _Entry("end", title, cite(first), first.first)


def _distance_from_cause(entry: _Entry) -> tuple[bool, bool, bool]:
    return entry.role != "cause", entry.title != _LAST_STEP, entry.role == "before"


def _moments(entries: Iterable[_Entry]) -> list[Moment]:
    # What is cited as the cause is not told again as an end.
    distinct: dict[Evidence, _Entry] = {}
    for entry in entries:
        distinct.setdefault(entry.evidence, entry)
    ordered = sorted(distinct.values(), key=lambda entry: _ROLES.index(entry.role))
    # Times count from the cause, or from the last step if more of them can be compared with it.
    zero = max(
        (entry.stamp for entry in sorted(ordered, key=_distance_from_cause)),
        key=lambda stamp: sum(exact_seconds(stamp, entry.stamp) is not None for entry in ordered),
        default=Stamp(),
    )
    moments = [
        Moment(
            role=role,
            title=title,
            after_s=exact_seconds(zero, stamp),
            clock=None if evidence.time else stamp.clock,
            evidence=evidence,
        )
        for role, title, evidence, stamp in ordered
    ]
    undated = {moment.role for moment in moments if moment.after_s is None}
    return sorted(
        moments, key=lambda m: (_ROLES.index(m.role), 0 if m.role in undated else m.after_s)
    )


def timeline_of_fault(evidence: Sequence[Evidence], findings: Iterable[Finding]) -> list[Moment]:
    return _moments(_cited(evidence, findings, None))


def timeline_of_job(job: Job, ruling: Ruling, evidence: Sequence[Evidence]) -> list[Moment]:
    faulty = ruling.fault.fault.findings if ruling.fault else ()
    cited = _cited(evidence, (*job.findings, *faulty), ruling)
    # A job that runs on has a new last step each moment, which would each be a revision.
    return _moments((*cited, *(_aftermath(job) if ruling.hypothesis.explains_failure else ())))
