"""Weighs the machines' faults against a job's trouble."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec

from gpusleuth.detectors.catalog import Catalog
from gpusleuth.detectors.hardware.fault import WATCH, Fault, Harm, Proof
from gpusleuth.detectors.hardware.folding import MachineFault, first_causes, standing
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.ties import Trouble, is_timed, is_unused
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Hypothesis, Pattern
from gpusleuth.detectors.verdicts.wording import cite, counted
from gpusleuth.schemas.verdict import Confidence, Culprit

_MOST_FAULT_LINES = 3


@dataclass
class Ruling:
    pattern: Pattern
    hypothesis: Hypothesis
    fault: MachineFault | None = None
    ruled_out: list[str] = field(default_factory=list)


def find_faults(catalog: Catalog, machines: Machines) -> list[MachineFault]:
    """At most one fault a device, without those that another set off."""
    faults = (
        MachineFault(pattern, fault, all(map(machines.rebooted_since, fault.findings)))
        for pattern in catalog.patterns
        if pattern.find_faults
        for fault in pattern.find_faults(machines)
    )
    return first_causes(faults, machines)


def _seated(fault: Fault, job: Job) -> Culprit:
    device = fault.device
    if not fault.on_gpu or not (seat := job.roster.seat_on_gpu(device)):
        return device
    index = seat.gpu_index if device.gpu_index is None else device.gpu_index
    return msgspec.structs.replace(
        device, node=seat.node, rank=seat.rank, gpu_index=index, pci=device.pci or seat.pci
    )


def _from_faults(causes: Sequence[MachineFault], trouble: Trouble) -> Ruling:
    found, job, below = causes[0], trouble.job, trouble.hypothesis
    fault, devices = found.fault, [_seated(cause.fault, job) for cause in causes]
    tied = trouble.began_at(fault) or is_timed(fault, job)
    sure = fault.findings[0].trusted and tied and fault.proof != Proof.A_FAILURE
    confidence: Confidence = "high" if sure else "medium"
    lines = [*(cause.fault.findings[0] for cause in causes), *fault.findings[1:]]
    evidence = [cite(seen) for seen in lines[:_MOST_FAULT_LINES]]
    evidence += [cited for cited in below.evidence if cited not in evidence][:2]
    summary = fault.summary
    if devices[0].rank is not None:
        summary += f", under rank {devices[0].rank}"
    if len(causes) > 1:
        summary += f", with the same fault on {counted(len(causes) - 1, 'other device')}"
    hypothesis = Hypothesis(
        summary,
        [device for device in devices if device != Culprit()],
        evidence,
        confidence,
        explains_failure=below.explains_failure,
        remedy=fault.remedy,
        severity=fault.severity,
    )
    return Ruling(found.pattern, hypothesis, found)


def _doubt(found: MachineFault, trouble: Trouble) -> tuple[object, ...]:
    fault = found.fault
    first = fault.findings[0]
    return (
        not first.trusted,
        fault.proof == Proof.A_FAILURE,
        not trouble.began_at(fault),
        not is_timed(fault, trouble.job),
        standing(found),
        -found.pattern.depth,
        first.first.time_ms or 0,
        first.position,
    )


def deepen(ruling: Ruling, job: Job, faults: Sequence[MachineFault]) -> Ruling:
    """The machine faults behind the job's trouble if there are any, else `ruling` itself."""
    trouble, related = Trouble(job, ruling.pattern, ruling.hypothesis), []
    for found in faults:
        if found.is_notice:
            continue
        if reason := trouble.why_not(found):
            ruling.ruled_out.append(f"{found.fault.summary}: {reason}")
        else:
            related.append(found)
    if not related:
        return ruling
    best, *others = sorted(related, key=lambda found: _doubt(found, trouble))
    # Others share the blame only if the case against them is as strong.
    trusted, weak, elsewhere, untimed, *_ = _doubt(best, trouble)
    equals = [
        found
        for found in others
        if found.pattern is best.pattern
        and (doubt := _doubt(found, trouble))[:2] == (trusted, weak)
        and (doubt[2] == elsewhere or not (weak or untimed or doubt[3]))
    ]
    deeper = _from_faults([best, *equals], trouble)
    deeper.ruled_out = ruling.ruled_out
    return deeper


def _is_history(fault: Fault, job: Job) -> bool:
    """Whether the job began after the fault was last seen, and then ran well on that device."""
    if is_unused(fault, job) or (fault.lasting and fault.harm == Harm.SPEED):
        return False
    return all(
        job.started_after(seen.last) and (job.progressed_after(seen.last) or job.completed)
        for seen in fault.findings
    )


def _has_alibi(found: MachineFault, jobs: Sequence[Job], causes: Sequence[MachineFault]) -> bool:
    fault = found.fault
    if any(cause.pattern is found.pattern and cause.machine == found.machine for cause in causes):
        return False
    users = [job for job in jobs if not is_unused(fault, job)]
    # A passing fault of unknown age weighs little beside the proven cause on another node.
    passing = not fault.lasting and Harm.SPEED in fault.harm
    if passing and causes and not any(is_timed(fault, job) for job in users):
        return bool(users)
    return fault.proof == Proof.NO_ALIBI and any(job.of("progress") for job in users)


def _as_notice(found: MachineFault) -> MachineFault:
    return replace(found, fault=replace(found.fault, severity="info", remedy=WATCH))


def worth_a_verdict(
    faults: Sequence[MachineFault], jobs: Sequence[Job], causes: Sequence[MachineFault]
) -> list[MachineFault]:
    """The faults that broke one of the jobs, and those that still stand."""
    worth = []
    for found in faults:
        if found in causes:
            worth.append(found)
        elif found.rebooted or any(_is_history(found.fault, job) for job in jobs):
            continue
        elif found.fault.proof == Proof.A_FAILURE or _has_alibi(found, jobs, causes):
            worth.append(_as_notice(found))
        else:
            worth.append(found)
    return worth
