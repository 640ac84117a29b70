from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault, Harm
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.throttling import throttled
from gpusleuth.detectors.hardware.xids import xid_faults
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy


def find_faults(machines: Machines) -> Iterator[Fault]:
    yield from throttled(machines, "power_throttle")
    for fault in xid_faults(machines, "power_throttle"):
        fault.harm, fault.lasting = Harm.SPEED, True
        yield fault


PATTERN = Pattern(
    id="power_throttle",
    title="A GPU runs slowly because it is short of power",
    severity="warning",
    depth=Depth.HARDWARE,
    remedy=Remedy(
        "drain_node",
        "Drain the node, and check its power supplies and its GPUs' power limits. Every rank waits"
        " for the slowest GPU, so move the job at its next checkpoint.",
        drain=True,
    ),
    runbook="""\
1. `nvidia-smi -q -d POWER,PERFORMANCE` shows the limit and what holds the clock down.
2. A power brake comes from the chassis: look in `ipmitool sel elist` for a supply or a feed.
3. Put a lowered limit back with `nvidia-smi -pl WATTS`, and locked clocks with `nvidia-smi -rgc`.
4. A software power cap at the default limit, with clocks near the peers', is normal.""",
    find_faults=find_faults,
)
