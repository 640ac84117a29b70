"""NVIDIA's Xid and SXid codes: what each means, and which pattern it belongs to.

After docs.nvidia.com/deploy/xid-errors. A code that is not here is never an alarm.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpusleuth.detectors.hardware.fault import Fault, Proof
from gpusleuth.detectors.hardware.machines import Machines, machine_of, seconds_apart
from gpusleuth.detectors.verdicts.wording import name_gpu
from gpusleuth.schemas.findings import Finding


class Xid(NamedTuple):
    meaning: str
    pattern: str
    # None for a notice that does not by itself stop the GPU's work.
    proof: Proof | None = Proof.ITSELF


# The pattern of codes that only follow another, or a killed process.
SECONDARY = "secondary"

XIDS = {
    8: Xid("stopped processing", "gpu_fault", Proof.A_FAILURE),
    13: Xid("a graphics engine exception", "cuda_app_fault"),
    31: Xid("a memory page fault", "cuda_app_fault"),
    32: Xid("a corrupted command stream", "gpu_fault", Proof.A_FAILURE),
    38: Xid("a firmware watchdog timeout", "gpu_fault", Proof.A_FAILURE),
    43: Xid("a channel that stopped processing", "cuda_app_fault"),
    44: Xid("a fault during a context switch", "gpu_fault", Proof.A_FAILURE),
    45: Xid("a channel that was cleaned up", SECONDARY),
    46: Xid("timed out", "gpu_fault"),
    48: Xid("a double-bit ECC error", "hbm_ecc"),
    54: Xid("no auxiliary power", "power_throttle"),
    61: Xid("a micro-controller breakpoint", "gpu_fault", Proof.NO_ALIBI),
    62: Xid("a halted micro-controller", "gpu_fault"),
    63: Xid("a memory row marked for remapping", "hbm_ecc", None),
    64: Xid("a memory row that could not be remapped", "hbm_ecc"),
    69: Xid("a graphics engine class error", "cuda_app_fault"),
    74: Xid("an NVLink error", "nvlink_fault"),
    79: Xid("fallen off the bus", "gpu_off_bus"),
    80: Xid("been sent corrupted data", "gpu_fault", Proof.A_FAILURE),
    92: Xid("a high rate of single-bit ECC errors", "hbm_ecc", None),
    94: Xid("a contained memory error", "hbm_ecc", Proof.NO_ALIBI),
    95: Xid("an uncontained memory error", "hbm_ecc"),
    109: Xid("a context switch that timed out", "gpu_fault", Proof.NO_ALIBI),
    110: Xid("a security fault", "gpu_fault"),
    119: Xid("GSP firmware that does not answer", "gpu_fault"),
    120: Xid("a GSP firmware error", "gpu_fault"),
    121: Xid("a corrected error on its link to the CPU", "nvlink_fault", None),
    136: Xid("an NVLink that failed to train", "nvlink_fault"),
    137: Xid("an illegal access to a peer's memory", "cuda_app_fault"),
    140: Xid("an unrecovered ECC error", "hbm_ecc"),
    143: Xid("failed to initialise", "gpu_fault"),
    **dict.fromkeys(range(144, 151), Xid("an NVLink error", "nvlink_fault")),
    151: Xid("a key rotation error", "gpu_fault"),
    154: Xid("asked for a reset", SECONDARY),
    155: Xid("an NVLink that software took down", "nvlink_fault", Proof.NO_ALIBI),
    156: Xid("retired a compute unit", "gpu_fault", Proof.NO_ALIBI),
    157: Xid("a compute unit that could not be retired", "gpu_fault", Proof.A_FAILURE),
    158: Xid("a fatal timeout", "gpu_fault"),
    160: Xid("a memory channel marked for retirement", "hbm_ecc", None),
    161: Xid("a memory channel that could not be retired", "hbm_ecc", Proof.A_FAILURE),
    167: Xid("a fatal PCIe timeout", "gpu_fault"),
    169: Xid("a halted micro-controller", "gpu_fault"),
    171: Xid("an uncorrectable DRAM error", "hbm_ecc"),
    172: Xid("an uncorrectable SRAM error", "hbm_ecc"),
}

# An SXid's line says whether it is fatal. Of the others, these never cost a job its traffic.
HARMLESS_SXIDS = frozenset({10001, 10002, 11012, 11021, 11022, 11023, 12021, 12023, 22013})

_FATAL_OR_NOT = range(144, 151)  # only the kernel's line says which
_NON_FATAL = re.compile(r"\bnon-?fatal\b", re.IGNORECASE)
_RESET_ASKED = re.compile(r" to 0x0*[1-9a-f]")
_SAME_EVENT_S = 600


def xid_of(found: Finding) -> Xid | None:
    return XIDS.get(int(found.variant[:9])) if found.kind == "xid" else None


def xids_of(machines: Machines, pattern: str) -> list[Finding]:
    ours = [f for f in machines.of("xid") if (xid := xid_of(f)) and xid.pattern == pattern]
    return [found for found in ours if not _is_also_logged(machines, found)]


def _is_bare(found: Finding) -> bool:
    """NVML gives only the code, without the kernel's words."""
    return found.line is None and "message" not in found.details


def _is_also_logged(machines: Machines, found: Finding) -> bool:
    return _is_bare(found) and any(
        (other.variant, other.pci) == (found.variant, found.pci) and not _is_bare(other)
        for other in xids_beside(machines, found)
    )


def by_device(machines: Machines, findings: Iterable[Finding]) -> Iterator[list[Finding]]:
    """Findings together by device, each boot's apart."""
    groups: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for found in findings:
        device = found.pci or found.gpu_index
        boot = found.boot_id, machines.rebooted_since(found)
        groups[machine_of(found), device, boot].append(found)
    yield from groups.values()


def asks_for_reset(found: Finding) -> bool:
    return found.variant == "154" and bool(_RESET_ASKED.search(found.text))


def xids_beside(machines: Machines, found: Finding) -> list[Finding]:
    """The machine's Xids of about the same time."""
    others = machines.on(machine_of(found), "xid")
    return [other for other in others if (seconds_apart(found, other) or 0) <= _SAME_EVENT_S]


def _proof(machines: Machines, found: Finding, xid: Xid) -> Proof | None:
    may_be_harmless = _is_bare(found) and int(found.variant) in _FATAL_OR_NOT
    proof = Proof.A_FAILURE if may_be_harmless or _NON_FATAL.search(found.text) else xid.proof
    if proof in (None, Proof.A_FAILURE) and any(
        asks_for_reset(other) and other.pci == found.pci for other in xids_beside(machines, found)
    ):
        return Proof.NO_ALIBI
    return proof


def xid_faults(machines: Machines, pattern: str, *, follower: bool = False) -> Iterator[Fault]:
    """For each GPU, its gravest Xids of this pattern. Mere notices have severity `info`."""
    for findings in by_device(machines, xids_of(machines, pattern)):
        known = [(f, xid, _proof(machines, f, xid)) for f in findings if (xid := xid_of(f))]
        harmful = [(found, xid, proof) for found, xid, proof in known if proof is not None]
        first, xid, proof = min(harmful, key=lambda seen: seen[2]) if harmful else known[0]
        gpu = machines.gpu_of(first)
        times = sum(found.count for found in findings if found.variant == first.variant)
        code = f"Xid {first.variant}" + (f", {times:,} times" if times > 1 else "")
        fault = Fault(
            f"{name_gpu(gpu)} has {xid.meaning} ({code})",
            gpu,
            [first, *(found for found, _, _ in harmful or known if found is not first)],
            follower=follower or proof != Proof.ITSELF,
        )
        if proof is None:
            fault.severity = "info"
        # A contained error that cost a memory row is no passing one.
        elif first.variant != "94" or all(found.variant != "63" for found in findings):
            fault.proof = proof
        yield fault
