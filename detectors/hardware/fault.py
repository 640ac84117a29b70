"""Something wrong with one machine or device, whether or not a job runs there."""

from dataclasses import dataclass
from enum import Flag, IntEnum, auto

from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Culprit, Severity


class Harm(Flag):
    """What a fault can do to a job. It explains no other trouble."""

    WORK = auto()  # kills or hangs work on a GPU
    CONTACT = auto()  # cuts a rank off from its peers
    START = auto()  # keeps new processes from using the GPUs
    SPEED = auto()


BREAKING = Harm.WORK | Harm.CONTACT | Harm.START


class Proof(IntEnum):
    """What it takes for a fault to be an alarm, least first."""

    ITSELF = 0
    NO_ALIBI = 1  # unless a job used the device and came to no harm by it
    A_FAILURE = 2  # only as the cause of a job's failure


@dataclass
class Fault:
    summary: str
    device: Culprit  # empty for what many machines share, such as a switch
    findings: list[Finding]  # the most telling first
    # In place of the pattern's own.
    severity: Severity | None = None
    remedy: Remedy | None = None
    harm: Harm = Harm.WORK
    proof: Proof = Proof.ITSELF
    # False where the address is a NIC's, a bridge's or a switch's.
    on_gpu: bool = True
    # A state, not an event: it may have begun long before it was seen, and it has not passed.
    lasting: bool = False
    # Another device's failure can set it off.
    follower: bool = False


WATCH = Remedy("watch", "Nothing shows that this has harmed a job. Drain the node if it recurs.")
