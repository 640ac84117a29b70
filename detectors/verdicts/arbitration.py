"""Picks a job's root cause among all that the patterns saw."""

from collections.abc import Sequence

from gpusleuth.detectors.catalog import Catalog
from gpusleuth.detectors.hardware.arbitration import Ruling, deepen
from gpusleuth.detectors.hardware.folding import MachineFault
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.ties import overlap
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth
from gpusleuth.detectors.verdicts.wording import name_culprits

SEVERITIES = ("critical", "warning", "info")


def _gravity(ruling: Ruling) -> int:
    return -SEVERITIES.index(ruling.hypothesis.severity or ruling.pattern.severity)


def _cause_of_failure(offers: Sequence[Ruling], notes: list[str]) -> Ruling | None:
    """Works down from the symptom: a deeper cause wins if it lies where the trouble began."""
    ruling: Ruling | None = None
    for offer in offers:
        deeper = offer.hypothesis
        if ruling and not deeper.overrules and ruling.hypothesis.confidence == "high":
            suspects = ruling.hypothesis.culprits
            if overlap(deeper.culprits, suspects) is False:
                notes.append(f"{deeper.summary}: the trouble began with {name_culprits(suspects)}")
                continue
        if ruling and ruling.pattern.depth == Depth.HANG:
            deeper.evidence += ruling.hypothesis.evidence[:1]
        ruling = offer
    return ruling


def arbitrate(
    catalog: Catalog, job: Job, machines: Machines, faults: Sequence[MachineFault]
) -> Ruling | None:
    offers = [
        Ruling(pattern, hypothesis)
        for pattern in reversed(catalog.patterns)
        if pattern.explain and (hypothesis := pattern.explain(job, machines))
    ]
    notes: list[str] = []
    failure = _cause_of_failure([o for o in offers if o.hypothesis.explains_failure], notes)
    troubles = [offer for offer in reversed(offers) if not offer.hypothesis.explains_failure]
    if failure:
        failure.ruled_out = notes
        failure = deepen(failure, job, faults)
    # Of equally grave ones the failure comes first, then the deepest.
    candidates = [failure, *troubles] if failure else troubles
    if not candidates:
        return None
    ruling = max(candidates, key=_gravity)
    others = [
        f"also seen: {other.hypothesis.summary}" for other in candidates if other is not ruling
    ]
    if ruling is not failure and not ruling.hypothesis.is_traced:
        ruling = deepen(ruling, job, faults)
    ruling.ruled_out += others
    return ruling
