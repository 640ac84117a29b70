import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from gpusleuth.detectors.hardware.device_errors import reported
from gpusleuth.detectors.hardware.fault import Fault, Proof
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.readings import (
    Readings,
    diagnosed_faults,
    gauge_faults,
    gpus,
    pci_devices,
)
from gpusleuth.detectors.hardware.xids import by_device, xids_of
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import AMDGPU, PCI
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import name_gpu
from gpusleuth.schemas.verdict import Culprit

_LOST = r"Unable to determine the device handle|GPU is lost|GPU_IS_LOST|fallen off the bus"
_FEWEST_PEERS = 2


def _missing(every: list[Readings]) -> Iterator[Fault]:
    """A node that lists all of its peers' GPUs but one."""
    by_machine = defaultdict(list)
    for read in every:
        by_machine[read.machine].append(read)
    layouts = {
        machine: frozenset(gpu.device.pci for gpu in own) for machine, own in by_machine.items()
    }
    for usual, peers in Counter(layouts.values()).most_common(1):
        for machine, layout in layouts.items():
            if peers >= _FEWEST_PEERS and layout < usual and len(absent := usual - layout) == 1:
                witness = by_machine[machine][0]
                gpu = Culprit(witness.device.node, pci=next(iter(absent)))
                seen = witness.cite("answers", "")
                seen.text = (
                    f"{len(layout)} GPUs are listed; {peers} other nodes also have {gpu.pci}"
                )
                summary = f"{name_gpu(gpu)} is missing"
                yield Fault(summary, gpu, [seen], proof=Proof.NO_ALIBI, lasting=True)


def find_faults(machines: Machines) -> Iterator[Fault]:
    lost = [*xids_of(machines, "gpu_off_bus"), *machines.of("gpu_lost")]
    for findings in by_device(machines, lost):
        gpu = machines.gpu_of(findings[0])
        code = " (Xid 79)" if findings[0].kind == "xid" else ""
        # The driver repeats an Xid 79 in plain words, which adds nothing.
        telling = [found for found in findings if found.kind == findings[0].kind]
        yield Fault(f"{name_gpu(gpu)} fell off the bus{code}", gpu, telling)
    every = gpus(machines)
    for read in every:
        if re.search(_LOST, error := str(read.latest("error")), re.IGNORECASE):
            yield read.fault("no longer answers the driver", "error", error)
    for read in pci_devices(machines):
        # A device that is gone reads as all ones.
        if read.latest("is_gpu") and "(rev ff)" in (text := str(read.latest("description"))):
            yield read.fault("no longer answers on the bus", "description", text)
    yield from _missing(every)
    yield from gauge_faults(machines, "gpu_off_bus")
    yield from diagnosed_faults(machines, "gpu_off_bus")


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    return reported(job, "gpu_lost_error", "a GPU that no longer answers")


PATTERN = Pattern(
    id="gpu_off_bus",
    title="A GPU no longer answers on the PCIe bus",
    severity="critical",
    # A lost GPU sets off link and memory errors on its neighbours.
    depth=Depth.HARDWARE + 5,
    remedy=Remedy(
        "drain_node",
        "Drain the node and power-cycle it. Restart the job elsewhere from its last checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Drain the node, and run `nvidia-bug-report.sh` before the driver is unloaded.
2. Power-cycle it. A GPU reset cannot reach a device that is off the bus.
3. Look in the BMC's event log for a power or temperature event at the same time.
4. If it happens again, reseat the GPU and check its power cables, then return it.""",
    signatures=(
        Signature(
            "gpu_lost",
            ("has fallen off the bus",),
            rf"NVRM: GPU (?:at )?(?P<pci>{PCI}):? (?:GPU )?has fallen off the bus",
            printed_by="kernel",
        ),
        # A GPU that is lost when the driver loads has no Xid, and a message of three lines.
        Signature(
            "gpu_lost",
            ("The NVIDIA GPU ",),
            rf"\s*NVRM: The NVIDIA GPU (?P<pci>{PCI})",
            printed_by="kernel",
            remember=True,
        ),
        Signature(
            "gpu_lost",
            ("fallen off the bus and is not responding",),
            r"(?s)\s*NVRM: (?:The NVIDIA GPU .*)?fallen off the bus and is not responding",
            printed_by="kernel",
            recall=("pci",),
        ),
        Signature(
            "gpu_lost",
            ("device lost from bus",),
            AMDGPU + "device lost from bus",
            printed_by="kernel",
        ),
        Signature(
            "gpu_lost_error",
            ("Unable to determine the device handle", "GPU is lost", "GpuIsLost"),
            rf"Unable to determine the device handle for GPU ?(?:\d+: )?(?P<pci>{PCI})?"
            r"|GPU is lost|NVMLError_GpuIsLost",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
