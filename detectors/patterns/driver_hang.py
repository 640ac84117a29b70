from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.readings import on_node
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.verdict import Culprit


def find_faults(machines: Machines) -> Iterator[Fault]:
    for found in machines.of("driver_hang"):
        # GPUs share the driver's locks, so the one that was being asked need not be the bad one.
        node = Culprit(found.node)
        is_over = machines.followed_by(found, "driver_ready")
        what = "stopped answering for a while" if is_over else "does not answer"
        yield Fault(
            f"the NVIDIA driver{on_node(node)} {what}",
            node,
            [found],
            harm=Harm.WORK | Harm.START,
            # Never ITSELF: an Xid of the same time says why, and so comes first.
            proof=Proof.A_FAILURE if is_over else Proof.NO_ALIBI,
            on_gpu=False,
            follower=True,
        )


PATTERN = Pattern(
    id="driver_hang",
    title="A call into the GPU driver does not return",
    severity="critical",
    depth=Depth.HARDWARE,
    remedy=Remedy(
        "drain_node",
        "Drain the node, save its kernel log and reboot it. Restart the job elsewhere from its"
        " last checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Drain the node. Confirm with `timeout 60 nvidia-smi`, once: each try may leave a stuck process.
2. Save `dmesg`, and look there for an Xid or a task that is blocked in the `nvidia` module.
3. `ps -eo pid,stat,wchan:30,cmd` shows who waits in the driver, in state D.
4. Reboot, and run `dcgmi diag -r 3`. If many nodes have it, change the driver.""",
    find_faults=find_faults,
)
