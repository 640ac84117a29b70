"""Whether a machine's fault is what lies behind a job's trouble."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gpusleuth.detectors.hardware.fault import BREAKING, Fault, Harm, Proof
from gpusleuth.detectors.hardware.folding import MachineFault
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.network import link_ends
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.stamps import gap, surely_before
from gpusleuth.schemas.findings import Role
from gpusleuth.schemas.verdict import Culprit

# A fault this long before a job's first line, or after its last error, is no part of its run.
_BEFORE_START_S = 900
_AFTER_END_S = 60
# A job that was stopped this long after a fault had been standing still, not working.
_STALLED_S = 120

_DEVICE_ERROR = re.compile(
    r"(?i)(?:\b|_)(?:CUDA|HIP|HSA|NVML|cuBLAS|cuDNN|rocBLAS|GPUs?|ECC|Xid|NVLink)(?:\b|_|Error)"
    r"|AcceleratorError|device ordinal|NVIDIA driver|XlaRuntimeError"
)
_NETWORK_ERROR = re.compile(
    r"(?i)[NR]CCL|gloo|ibv_|\bUCX|nvshmem|DeepEP|Dist\w+Error|Connection|Timeout|timed out"
)


def overlap(ours: Sequence[Culprit], theirs: Sequence[Culprit]) -> bool | None:
    """Whether two lists of culprits meet; None when that cannot be told."""
    answers = {
        one.rank == other.rank
        if one.rank is not None and other.rank is not None
        else (one.node == other.node if one.node and other.node else None)
        for one in ours
        for other in theirs
    }
    return True if True in answers else (False if answers == {False} else None)


def is_unused(fault: Fault, job: Job) -> bool:
    return job.roster.excludes(fault.device.node, fault.device.pci if fault.on_gpu else None)


def is_timed(fault: Fault, job: Job) -> bool:
    """Whether the fault can be placed against the job's progress."""
    marks = () if fault.lasting else job.of("progress")
    return any(gap(seen.last, mark.last) for seen in fault.findings for mark in marks)


@dataclass
class Trouble:
    """A job's trouble, as its own output tells it."""

    job: Job
    pattern: Pattern
    hypothesis: Hypothesis

    @property
    def is_slowness(self) -> bool:
        return (
            not self.hypothesis.explains_failure and Depth.SLOW <= self.pattern.depth < Depth.HANG
        )

    @cached_property
    def _errors(self) -> str:
        """The cited errors that a process raised itself."""
        cited = {(seen.source, seen.line) for seen in self.hypothesis.evidence}
        return "\n".join(
            f"{found.details.get('exception', '')} {found.details.get('message', found.text)}"
            for found in self.job.failures
            if found.role in (Role.RAISED, Role.FATAL)
            and (found.source, found.line) in cited
            and ("exception" in found.details or _DEVICE_ERROR.search(found.text))
        )

    @cached_property
    def _harms(self) -> Harm:
        """The harms that would look like this trouble."""
        if self.is_slowness:
            return Harm.SPEED
        if self.pattern.likeness.harms:
            return self.pattern.likeness.harms
        if self.pattern.depth >= Depth.HARDWARE:
            return Harm.WORK | Harm.START
        if self.pattern.depth == Depth.STOPPED:
            return Harm.WORK | Harm.CONTACT
        if not self.pattern.likeness.goes_by_error:
            return Harm(0)
        if _NETWORK_ERROR.search(self._errors):
            return BREAKING
        if _DEVICE_ERROR.search(self._errors):
            return Harm.WORK | Harm.START
        return Harm(0) if self._errors else Harm.WORK

    @cached_property
    def _link_ends(self) -> set[str]:
        return link_ends(self.job)

    def hit_a_rank(self, fault: Fault) -> bool:
        """Whether the fault names one of the job's own processes."""
        return any(
            self.job.roster.rank_of_process(seen.node, seen.pid) is not None
            for seen in fault.findings
            if seen.pid and seen.trusted
        )

    def began_at(self, fault: Fault) -> bool | None:
        if self.hit_a_rank(fault):
            return True
        # Retries run out at both ends of a bad link.
        if Harm.CONTACT in fault.harm and fault.device.node in self._link_ends:
            return True
        return overlap([Culprit(fault.device.node)], self.hypothesis.culprits)

    def _can_come_of(self, fault: Fault) -> bool:
        if self.pattern.likeness.needs_timing and self.hypothesis.explains_failure:
            firm = fault.proof == Proof.ITSELF and fault.harm == Harm.WORK
            return firm and is_timed(fault, self.job)
        harms = fault.harm & self._harms
        if harms == Harm.START:
            return not self.job.of("progress") or self.pattern.likeness.is_of_start
        if self.pattern.depth == Depth.STOPPED:
            stops = [found.first for found in self.job.failures if found.role == Role.ENDING]
            since = fault.findings[0].last
            stalled = any(surely_before(since, stop, _STALLED_S) for stop in stops)
            return bool(harms) and stalled and is_timed(fault, self.job)
        return bool(harms)

    def _bears_out(self, fault: Fault) -> bool:
        """Whether the job's own output supports a fault that proves nothing by itself."""
        if self.hit_a_rank(fault):
            return True
        if self.is_slowness or self.pattern.likeness.needs_proof:
            return False
        began_there = self.began_at(fault)
        if is_timed(fault, self.job):
            during = not all(self.job.started_after(seen.last) for seen in fault.findings)
            return during and (began_there is not False or self.hypothesis.confidence != "high")
        if Harm.CONTACT in fault.harm and self.pattern.likeness.is_of_network:
            culprits = self.hypothesis.culprits
            named = overlap([Culprit(fault.device.node)], culprits)
            return bool(named or (began_there and len(self._link_ends) == 2))
        of_device = self.pattern.depth >= Depth.HARDWARE or _DEVICE_ERROR.search(self._errors)
        return bool(began_there and of_device and fault.harm & (Harm.WORK | Harm.START))

    def _why_out_of_time(self, fault: Fault) -> str | None:
        job, findings = self.job, fault.findings
        if fault.lasting:
            return None
        if self.is_slowness:
            earlier = all(job.started_after(seen.last, _BEFORE_START_S) for seen in findings)
            return "it is older than the job" if earlier else None
        if all(job.progressed_after(seen.last) for seen in findings):
            return "the job ran on after it"
        if all(job.ended_before(seen.first, _AFTER_END_S) for seen in findings):
            return "it came after the job had failed"
        return None

    def why_not(self, found: MachineFault) -> str | None:
        """Why the fault is not the cause, or None if it may be."""
        fault, job = found.fault, self.job
        if is_unused(fault, job):
            return "the job did not use it"
        if reason := self._why_out_of_time(fault):
            return reason
        if found.pattern is not self.pattern and not self._can_come_of(fault):
            return "it would not cause this"
        old_count = fault.proof == Proof.NO_ALIBI and fault.lasting and fault.harm == Harm.WORK
        if (fault.proof == Proof.A_FAILURE and not self._bears_out(fault)) or (
            old_count and not self.began_at(fault)
        ):
            return "nothing ties it to the job's trouble"
        # A node that could not start work then still cannot.
        persists = fault.lasting or (fault.harm == Harm.START and not job.of("progress"))
        earlier = not persists and all(
            job.started_after(seen.last, _BEFORE_START_S) for seen in fault.findings
        )
        if self.hit_a_rank(fault) or (is_timed(fault, job) and not earlier):
            return None
        if found.rebooted:
            return "the machine has been rebooted since"
        began_there = self.began_at(fault)
        if began_there is False or (earlier and not began_there):
            suspects = self.hypothesis.culprits
            return "the job's trouble began elsewhere" if suspects else "it is older than the job"
        return None
