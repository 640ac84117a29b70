"""What a pattern is: its signatures, its rule, its severity, its remedy and its runbook."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from gpusleuth.detectors.hardware.fault import Fault, Harm
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.verdict import Confidence, Culprit, Evidence, Severity


class Depth(IntEnum):
    """How far down the chain of causes a pattern lies. The deepest on the culprit wins."""

    UNKNOWN = 0
    STOPPED = 2  # ended from outside
    SLOW = 5
    HANG = 10
    CRASH = 20
    RESOURCE = 30
    HARDWARE = 40


@dataclass
class Hypothesis:
    """One pattern's explanation of a job's trouble."""

    summary: str
    culprits: list[Culprit]
    evidence: list[Evidence]
    confidence: Confidence = "high"
    missing: list[str] = field(default_factory=list)
    # False for trouble that does not stop a job, such as slowness: it never hides a failure.
    explains_failure: bool = True
    # True where the evidence shows that the apparent culprit of a shallower pattern is a victim.
    overrules: bool = False
    # True where the cause was measured on the delayed thread, so no machine's fault lies below.
    is_traced: bool = False
    # Victims that neither the logs nor the dumps show.
    waiters: set[int] = field(default_factory=set)
    # In place of the pattern's own.
    remedy: Remedy | None = None
    severity: Severity | None = None


@dataclass(frozen=True)
class Likeness:
    """Which faults of a machine can pass for a pattern. By default its depth alone decides."""

    harms: Harm | None = None
    # The exception that the job raised tells which harms fit.
    goes_by_error: bool = False
    # A GPU that dies in mid-stall looks the same, but only the time of its fault can show that.
    needs_timing: bool = False
    # Jobs do this to themselves so often that a machine's weak sign does not count.
    needs_proof: bool = False
    # A fault at either end of the failed link fits.
    is_of_network: bool = False
    # A fault that keeps work from starting fits, even once the job has made steps.
    is_of_start: bool = False


@dataclass(frozen=True)
class Pattern:
    id: str
    title: str
    severity: Severity
    depth: int
    remedy: Remedy
    runbook: str
    likeness: Likeness = Likeness()
    signatures: Sequence[Signature] = ()
    explain: Callable[[Job, Machines], Hypothesis | None] | None = None
    find_faults: Callable[[Machines], Iterable[Fault]] | None = None
