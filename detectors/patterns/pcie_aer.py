from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import Machines, machine_of, seconds_between
from gpusleuth.detectors.hardware.readings import (
    Growth,
    Readings,
    diagnosed_faults,
    gpus,
    on_node,
    pci_devices,
)
from gpusleuth.detectors.hardware.xids import by_device
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import PCI
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Culprit

_GPU_DRIVERS = {"nvidia", "amdgpu"}
# What lies on a job's path. Errors of a disk or a USB controller are someone else's.
_JOB_DRIVERS = _GPU_DRIVERS | {
    *("pcieport", "pci", "vfio-pci", "nvidia-nvswitch"),
    *("mlx5_core", "mlx4_core", "bnxt_en", "ionic", "hfi1", "efa"),
}
_BREAKS = Harm.WORK | Harm.CONTACT
# Errors, and errors an hour, that make a storm. The kernel logs only some of what it counts.
_LOGGED_STORMS = ((12, 20), (100, 1))
_COUNTED_STORM = (100, 100)
_REPLAY_STORM = (500, 480)  # DCGM's health watch allows 8 replays a minute
_SEVERITY = r"(?P<variant>Correct(?:ed|able)|Uncorrect(?:ed|able) \((?:Non-)?Fatal\))"


def _is_corrected(found: Finding) -> bool:
    return (
        not found.variant.lower().startswith(("uncorrect", "fatal", "recoverable"))
        and found.kind != "aer_lost"
    )


def _is_fatal(found: Finding) -> bool:
    return found.kind == "aer_lost" or found.variant == "fatal" or "(Fatal)" in found.variant


def _logged_storm(findings: list[Finding]) -> Growth | None:
    """Each error is logged in several kinds of line, so the commonest kind counts them."""
    most = max(findings, key=lambda found: found.count)
    growth = Growth(most.count, seconds_between(most.first, most.last))
    return growth if any(growth.exceeds(*storm) for storm in _LOGGED_STORMS) else None


def _from_log(machines: Machines, findings: list[Finding]) -> Fault | None:
    first, machine = findings[0], machine_of(findings[0])
    named = (*findings, *machines.on(machine, "aer_driver"))
    drivers = {found.details.get("driver") for found in named if found.pci == first.pci} - {None}
    on_gpu = bool(drivers & _GPU_DRIVERS) or first.pci in machines.gpus_on(machine)
    device = machines.gpu_of(first) if on_gpu else Culprit(first.node, pci=first.pci)
    name = f"{'GPU' if on_gpu else 'PCIe device'} {first.pci}{on_node(device)}"
    fault = Fault("", device, findings, harm=_BREAKS, on_gpu=on_gpu, follower=True)
    corrected = list(filter(_is_corrected, findings))
    if fatal := list(filter(_is_fatal, findings)):
        fault.summary, fault.findings = f"{name} has a fatal PCIe error", fatal
    elif corrected and (storm := _logged_storm(corrected)):
        fault.summary = f"{name} has a storm of corrected PCIe errors ({storm.amount:,} logged)"
        fault.harm, fault.severity = _BREAKS | Harm.SPEED, "warning"
    elif uncorrected := [found for found in findings if not _is_corrected(found)]:
        fault.summary, fault.findings = f"{name} has an uncorrected PCIe error", uncorrected
        fault.proof = Proof.NO_ALIBI if on_gpu else Proof.A_FAILURE
    else:
        return None
    if drivers and drivers.isdisjoint(_JOB_DRIVERS):
        fault.proof = Proof.A_FAILURE
    return fault


def _from_counters(device: Readings) -> Fault | None:
    fatal, replays = device.growth("aer_fatal"), device.growth("pcie_replays")
    corrected = device.growth("aer_corrected")
    if fatal and fatal.amount:
        fault = device.fault("has a fatal PCIe error", "aer_fatal", f"fatal errors {fatal}")
    elif corrected and corrected.exceeds(*_COUNTED_STORM):
        what = "has a storm of corrected PCIe errors"
        fault = device.fault(what, "aer_corrected", f"corrected errors {corrected}")
    elif replays and replays.exceeds(*_REPLAY_STORM):
        fault = device.fault("has a noisy PCIe link", "pcie_replays", f"replays {replays}")
    else:
        return None
    fault.harm, fault.on_gpu = _BREAKS, bool(replays or device.latest("is_gpu"))
    if not (fatal and fatal.amount):
        fault.harm, fault.severity = _BREAKS | Harm.SPEED, "warning"
    return fault


def find_faults(machines: Machines) -> Iterator[Fault]:
    logged = by_device(machines, machines.of("aer_error", "aer_received", "aer_record", "aer_lost"))
    yield from filter(None, (_from_log(machines, findings) for findings in logged))
    yield from filter(None, map(_from_counters, (*gpus(machines), *pci_devices(machines))))
    yield from diagnosed_faults(machines, "pcie_aer", _BREAKS | Harm.SPEED)


PATTERN = Pattern(
    id="pcie_aer",
    title="A PCIe link has uncorrected errors, or a storm of corrected ones",
    severity="critical",
    depth=Depth.HARDWARE + 4,
    remedy=Remedy(
        "drain_node",
        "Drain the node, and have the card, its riser and its cables reseated. Restart the job"
        " elsewhere from its last checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Drain the node. If the address is a bridge's, `lspci -tv` shows the cards behind it.
2. Save `lspci -vv -s ADDRESS` and `ipmitool sel elist`, then power-cycle the node.
3. Reseat the card and its riser, and watch `/sys/bus/pci/devices/ADDRESS/aer_dev_*` under load.
4. If the errors stay with the slot when the card is moved, replace the riser or the board.""",
    signatures=(
        Signature(
            "aer_error",
            ("PCIe Bus Error",),
            rf"(?P<driver>[\w-]+) (?P<pci>{PCI}): (?:AER: )?PCIe Bus Error: severity={_SEVERITY}",
            printed_by="kernel",
        ),
        # The root port reports it, and the last address is the device's.
        Signature(
            "aer_received",
            (" error received: ", " error message received from "),
            rf"pcieport {PCI}: AER: (?:Multiple )?{_SEVERITY} error"
            rf" (?:received:|message received from) (?P<pci>{PCI})",
            printed_by="kernel",
        ),
        Signature(
            "aer_lost",
            ("evice recovery failed", "DPC: containment event"),
            rf"pcieport (?P<pci>{PCI}): (?:AER: [Dd]evice recovery failed|DPC: containment event)",
            printed_by="kernel",
        ),
        # The firmware's own record, whose severity comes some lines before the address.
        Signature(
            "aer_record",
            ("]: event severity: ",),
            r"\{\d+\}\[Hardware Error\]: event severity: (?P<variant>\w+)",
            printed_by="kernel",
            remember=True,
        ),
        Signature(
            "aer_record",
            ("]:   device_id: ",),
            rf"\{{\d+\}}\[Hardware Error\]: +device_id: (?P<pci>{PCI})",
            printed_by="kernel",
            recall=("variant",),
        ),
        Signature(
            "aer_driver",
            ("aer_status: ",),
            rf"(?P<driver>[\w-]+) (?P<pci>{PCI}): (?:AER: )?aer_status: ",
            Role.CONTEXT,
            "kernel",
        ),
    ),
    find_faults=find_faults,
)
