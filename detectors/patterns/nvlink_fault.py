from collections import Counter, defaultdict
from collections.abc import Iterator

from gpusleuth.detectors.hardware.device_errors import reported
from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import Machines, machine_of, seconds_apart
from gpusleuth.detectors.hardware.readings import (
    Readings,
    diagnosed_faults,
    gauge_faults,
    gpus,
    on_node,
)
from gpusleuth.detectors.hardware.xids import HARMLESS_SXIDS, by_device, xid_faults
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import PCI
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import name_gpu
from gpusleuth.schemas.verdict import Culprit

_SAME_EVENT_S = 60
_ERROR_STORM = 1000
_STORM_PER_HOUR = 6000  # DCGM's health watch fails a link at 100 CRC errors a minute


def _from_switches(machines: Machines, on_gpus: list[Fault]) -> Iterator[Fault]:
    errors = defaultdict(list)
    for found in machines.of("sxid"):
        fatal = found.details["severity"] == "Fatal"
        if fatal or int(found.variant) not in HARMLESS_SXIDS:
            errors[machine_of(found), machines.rebooted_since(found), fatal].append(found)
    for (machine, _, fatal), findings in errors.items():
        first, node = findings[0], Culprit(findings[0].node)
        beside = [
            fault
            for fault in on_gpus
            if machine_of(fault.findings[0]) == machine
            and fault.proof == Proof.ITSELF
            and (seconds_apart(fault.findings[0], first) or 0) <= _SAME_EVENT_S
        ]
        # An error at both ends of one link is best known by its GPU.
        if len(beside) == 1:
            beside[0].findings += findings
            continue
        if fatal:
            on_gpus[:] = [fault for fault in on_gpus if fault not in beside]
        kind = "a fatal" if fatal else "a non-fatal"
        yield Fault(
            f"NVSwitch {first.pci}{on_node(node)} has {kind} error (SXid {first.variant})",
            node,
            findings,
            proof=Proof.ITSELF if fatal else Proof.A_FAILURE,
            on_gpu=False,
            follower=True,
        )


def _from_counters(every: list[Readings]) -> Iterator[Fault]:
    # Many cards have links that are never bridged, so only a difference counts.
    down = Counter((gpu.latest("model"), gpu.number("nvlinks_down")) for gpu in every)
    for gpu in every:
        links = int(gpu.number("nvlinks_down") or 0)
        model = gpu.latest("model")
        was_fewer = links > (gpu.number("fewest_nvlinks_down") or 0)
        if links and (was_fewer or down[model, 0] > down[model, links]):
            fault = gpu.fault("has NVLinks that are down", "nvlinks_down", f"{links} links down")
        elif (growth := gpu.growth("nvlink_errors")) and growth.exceeds(
            _ERROR_STORM, _STORM_PER_HOUR
        ):
            fault = gpu.fault("has a noisy NVLink", "nvlink_errors", f"NVLink errors {growth}")
        else:
            continue
        fault.harm, fault.follower = Harm.WORK | Harm.SPEED, True
        yield fault


def find_faults(machines: Machines) -> Iterator[Fault]:
    on_gpus = list(xid_faults(machines, "nvlink_fault", follower=True))
    yield from _from_switches(machines, on_gpus)
    yield from on_gpus
    errors = [f for f in machines.of("amd_uncorrectable") if "xgmi" in f.variant.lower()]
    for findings in by_device(machines, errors):
        gpu = machines.gpu_of(findings[0])
        summary = f"{name_gpu(gpu)} has an uncorrectable error on an XGMI link"
        yield Fault(summary, gpu, findings, follower=True)
    yield from _from_counters(gpus(machines))
    yield from gauge_faults(machines, "nvlink_fault")
    yield from diagnosed_faults(machines, "nvlink_fault")


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    return reported(job, "cuda_nvlink_error", "an uncorrectable NVLink error")


PATTERN = Pattern(
    id="nvlink_fault",
    title="A link or switch between GPUs failed",
    severity="critical",
    depth=Depth.HARDWARE + 2,
    remedy=Remedy(
        "reset_gpu",
        "Drain the node, then reset all its GPUs and NVSwitches or reboot it. Restart the job"
        " elsewhere from its last checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Drain the node. Save `nvidia-bug-report.sh` and `/var/log/fabricmanager.log`.
2. `nvidia-smi nvlink -s` shows links that are down, and `nvidia-smi nvlink -e` their errors.
3. Stop the fabric manager, run `nvidia-smi -r`, and start it again; or reboot.
4. Run `dcgmi diag -r 3`. If the same link fails again, reseat or return the board.""",
    signatures=(
        Signature(
            "sxid",
            ("SXid (PCI:",),
            rf"(?:nvidia-nvswitch\d*: )?SXid \(PCI:(?P<pci>{PCI})\): (?P<variant>\d{{1,9}}),"
            r" (?P<severity>Fatal|Non-fatal)",
            printed_by="kernel",
        ),
        Signature(
            "cuda_nvlink_error",
            ("uncorrectable NVLink error", "NVLINK_UNCORRECTABLE", "NvlinkUncorrectable"),
            r"uncorrectable NVLink error|_NVLINK_UNCORRECTABLE|ErrorNvlinkUncorrectable",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
