from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.verdict import Culprit


def find_faults(machines: Machines) -> Iterator[Fault]:
    for found in machines.of("silence"):
        if found.variant == "ran_on":
            summary = f"the shipper on {found.node} has stopped reporting, while its job ran on"
            yield Fault(summary, Culprit(found.node), [found], on_gpu=False)


PATTERN = Pattern(
    id="shipper_down",
    title="A node works, but its shipper does not report",
    severity="warning",
    depth=Depth.UNKNOWN,
    remedy=Remedy(
        "restart_shipper",
        "Restart `gpusleuth ship` on the node, which is not watched until then. Drain nothing.",
        command="ssh {node} pgrep -af 'gpusleuth ship'",
        kubernetes_command="kubectl get pods -A --field-selector spec.nodeName={node}",
    ),
    runbook="""\
1. See whether `gpusleuth ship` runs on the node, and read the end of its log.
2. If it runs, check that the node reaches Kafka.
3. If it was killed, look for the OOM killer in `journalctl -k`, and start it again.""",
    find_faults=find_faults,
)
