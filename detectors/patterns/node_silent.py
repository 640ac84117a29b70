from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.live.evidence import ran_until_ms
from gpusleuth.detectors.live.stall import Stall
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signatures.symptoms import WAITING_KINDS
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Culprit

# Peers can see a node die a little before its last batch is appended.
_AT_ONCE_MS = 3000
# Lines of progress trail a death, out of buffers and from ranks that run ahead.
_TRAILING_MS = 30_000
_LEAST_TIMEOUT_MS = 8000
_MOST_CITED = 3


def find_faults(machines: Machines) -> Iterator[Fault]:
    for found in machines.of("silence"):
        if found.variant == "stopped":
            summary = f"node {found.node} has gone silent, and its job has stopped"
            yield Fault(summary, Culprit(found.node), [found], proof=Proof.NO_ALIBI, on_gpu=False)
        elif not found.variant:
            yield Fault(
                f"node {found.node} has gone silent;"
                " no job shows whether it or only its shipper died",
                Culprit(found.node),
                [found],
                severity="warning",
                proof=Proof.NO_ALIBI,
                on_gpu=False,
            )


def _trouble_since_ms(job: Job) -> int | None:
    """When the job was first seen to wait for someone. None if it does not, or failed by itself."""
    if not job.failures:
        stall = Stall.of(job)
        return stall.since_ms if stall.is_unexplained else None
    waits_ms = min((found.seen_ms for found in job.symptoms), default=None)
    if waits_ms is None:
        # srun ends a job at once when Slurm loses one of its nodes.
        is_ended = all(found.role == Role.ENDING for found in job.failures)
        if job.causes("rank_exit") or not is_ended or not job.of("motion"):
            return None
        stall = Stall.of(job)
        return stall.since_ms if stall.is_unexplained else None
    own = (f for f in job.failures if f.kind not in WAITING_KINDS and f.role != Role.ENDING)
    return None if any(found.seen_ms < waits_ms for found in own) else waits_ms


def _was_needed(job: Job, silence: Finding) -> bool:
    """Whether the node fell silent while it worked for the job, and the job then got no further."""
    node, gone_by_ms = silence.node, whole_number(silence, "gone_by_ms") or 0
    if min(found.seen_ms for found in job.findings if found.seen_ms) > gone_by_ms + _TRAILING_MS:
        return False
    if any(found.node == node for found in (*job.symptoms, *job.of("process_exit"))):
        return False
    motions = job.of("motion")
    if any(found.node == node and found.details["is_still"] for found in motions):
        return False
    if peers := [found for found in motions if found.node not in job.silent_nodes]:
        stood = [ran_until_ms(found) for found in peers if found.details["is_still"]]
        # Ranks that lose a connection fail before they are seen to stand still.
        first_wait_ms = min((found.seen_ms for found in job.symptoms), default=0)
        return min(stood, default=first_wait_ms - _TRAILING_MS) <= gone_by_ms
    return all(found.seen_ms <= gone_by_ms + _TRAILING_MS for found in job.of("progress"))


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if not job.silences or job.completed or (since_ms := _trouble_since_ms(job)) is None:
        return None
    # A timeout reports a wait that began long before.
    since_ms -= (
        _LEAST_TIMEOUT_MS if any(f.kind == "collective_timeout" for f in job.symptoms[:1]) else 0
    )
    dead = [f for f in job.silences if f.seen_ms <= since_ms + _AT_ONCE_MS and _was_needed(job, f)]
    if not dead:
        return None
    names = {found.node for found in dead}
    others = f" and {counted(len(dead) - 1, 'other node')}" if len(dead) > 1 else ""
    waiters = set() if job.failures else Stall.of(job).waiters
    waiting = f", and the job stands still with {counted(len(waiters), 'rank')} waiting"
    return Hypothesis(
        f"node {dead[0].node}{others} went silent{waiting if waiters else ''}",
        [Culprit(found.node) for found in dead],
        [cite(found) for found in (*dead[:_MOST_CITED], *job.symptoms[:1])],
        "high" if all(found.details["rebooted_ms"] for found in dead) else "medium",
        overrules=bool(job.symptoms),
        waiters={rank for rank in waiters if job.roster.seat(rank).node not in names},
    )


PATTERN = Pattern(
    id="node_silent",
    title="A node stops reporting, and no job shows that it lives",
    severity="critical",
    # Below the fabric's errors, which a peer's death also raises.
    depth=Depth.HARDWARE + 1,
    likeness=Likeness(Harm.WORK | Harm.CONTACT),
    remedy=Remedy(
        "inspect_node",
        "See whether the node is up. If it is not, take it out of service and restart its job"
        " elsewhere from the last checkpoint. Silence alone drains nothing.",
        command="scontrol show node {node}",
        kubernetes_command="kubectl describe node {node}",
    ),
    runbook="""\
1. Ping the node, and ask the scheduler about it. If it answers, restart `gpusleuth ship` there.
2. If it does not, read its console and its BMC's event log: `ipmitool sel elist`.
3. Restart the job on other nodes from its last checkpoint.
4. Once the node is up, read the end of its last boot: `journalctl -k -b -1`.""",
    explain=explain,
    find_faults=find_faults,
)
