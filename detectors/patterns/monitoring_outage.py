from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.verdict import Culprit


def find_faults(machines: Machines) -> Iterator[Fault]:
    for found in machines.of("shared_silence"):
        yield Fault(f"{found.text}, and are not watched", Culprit(), [found], on_gpu=False)


PATTERN = Pattern(
    id="monitoring_outage",
    title="Much of the fleet stops reporting at once",
    severity="warning",
    depth=Depth.UNKNOWN,
    remedy=Remedy(
        "check_monitoring",
        "Check what the shippers share: the network to Kafka, their credentials, a recent"
        " roll-out. Drain nothing.",
        command="sinfo --list-reasons",
        kubernetes_command="kubectl get nodes",
    ),
    runbook="""\
1. Ask the scheduler whether the nodes are up. If they are not, look at power and switches.
2. Read the log of one silent shipper. It says why it cannot reach Kafka.
3. Look for an expired certificate or password, or a change to the shippers or the firewall.""",
    find_faults=find_faults,
)
