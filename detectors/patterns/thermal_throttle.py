from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.throttling import throttled
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import AMDGPU
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import name_gpu


def find_faults(machines: Machines) -> Iterator[Fault]:
    yield from throttled(machines, "thermal_throttle")
    for found in machines.of("amd_overheated"):
        gpu = machines.gpu_of(found)
        yield Fault(f"{name_gpu(gpu)} overheated and shut down", gpu, [found], "critical")


PATTERN = Pattern(
    id="thermal_throttle",
    title="A GPU runs slowly because it is too hot",
    severity="warning",
    depth=Depth.HARDWARE,
    remedy=Remedy(
        "drain_node",
        "Drain the node and have its cooling checked. Every rank waits for the slowest GPU, so move"
        " the job at its next checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Confirm it under load: `nvidia-smi -q -d TEMPERATURE,PERFORMANCE`. Check the memory's too.
2. If it is one GPU, look at its heat sink or cold plate. If all, at the fans, filters or coolant.
3. `ipmitool sdr type Fan` and `ipmitool sel elist` show a failed fan or a hot inlet.
4. Run `dcgmi diag -r 3` before the node takes jobs again.""",
    signatures=(
        Signature(
            "amd_overheated",
            ("GPU over temperature range", "GPU HW Critical Temperature"),
            AMDGPU + r"ERROR: GPU (?:over temperature range|HW Critical Temperature)",
            printed_by="kernel",
        ),
    ),
    find_faults=find_faults,
)
