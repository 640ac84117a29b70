"""All that a pattern in another package may import. docs/extending.md says what is stable."""

from gpusleuth.detectors.hardware.fault import Fault
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite
from gpusleuth.schemas.verdict import Culprit

__all__ = [
    "Culprit",
    "Depth",
    "Fault",
    "Hypothesis",
    "Job",
    "Machines",
    "Pattern",
    "Remedy",
    "Signature",
    "cite",
]
