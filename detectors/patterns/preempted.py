from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.stops import Reason
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, shortened
from gpusleuth.schemas.verdict import Culprit

_REMEDIES = {
    Reason.NODE_FAILURE: Remedy(
        "inspect_node",
        "Restart the job from its last checkpoint. The scheduler has already taken the node out;"
        " read its log from before the failure.",
        command="sinfo --list-reasons",
        kubernetes_command="kubectl get nodes",
    ),
    Reason.EVICTION: Remedy(
        "restart_job",
        "Restart the job from its last checkpoint. If the node ran short of something, make the"
        " pod's requests cover what it uses.",
        kubernetes_command="kubectl get events --field-selector reason=Evicted",
    ),
    Reason.TIME_LIMIT: Remedy(
        "restart_job",
        "Submit the job again from its last checkpoint. Ask for more time, or have it save and"
        " requeue itself before the limit (sbatch --signal=USR1@300).",
        command="sacct -j {job} --format=JobID,State,Elapsed,Timelimit",
    ),
    Reason.CANCEL: Remedy(
        "none",
        "Nothing had failed. If no one meant to cancel it, the accounting record says who did.",
        command="sacct -j {job} --format=JobID,State%30,End",
    ),
}


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    stop = job.stop
    # A job that had long stood still was ended because it hung.
    if not stop or job.silence_before_stop_s:
        return None
    summary = f"the job {stop.reason.value}"
    culprits = []
    missing = []
    if stop.reason == Reason.NODE_FAILURE:
        # The node in a CANCELLED line is only where the line was printed.
        named = (f.node for f in stop.notices if f.kind in ("node_failed", "pod_state"))
        culprits = [Culprit(node) for node in sorted(set(filter(None, named)))]
        summary += f", {culprits[0].node}" if len(culprits) == 1 else ""
        missing = [
            "The failed node's log from before it went down"
            if culprits
            else "Which node failed: the controller's log names it"
        ]
    elif pod := next((found for found in stop.notices if found.kind == "pod_state"), None):
        why = pod.details.get("message")
        summary += f" (pod {pod.pod}{f': {shortened(str(why))}' if why else ''})"
    else:
        summary += ", with no failure before it"
    evidence = [cite(found) for found in (*stop.notices[:2], *job.of("progress")[-1:])]
    return Hypothesis(
        summary,
        culprits,
        evidence,
        missing=missing,
        remedy=_REMEDIES.get(stop.reason),
        severity="info" if stop.reason == Reason.CANCEL else None,
    )


PATTERN = Pattern(
    id="preempted",
    title="The scheduler ended the job: preemption, eviction, a time limit or a lost node",
    severity="warning",
    depth=Depth.STOPPED,
    remedy=Remedy(
        "restart_job",
        "Restart the job from its last checkpoint, unless the scheduler has requeued it. The errors"
        " after this line come from the teardown.",
        command="sacct -j {job} --duplicates --format=JobID,State,QOS,Start,End",
        kubernetes_command="kubectl get events --field-selector reason=Preempted",
    ),
    runbook="""\
1. Ignore the signals, lost connections and tracebacks that follow the scheduler's line.
2. Restart from the last checkpoint. With `sbatch --requeue`, Slurm does it for you.
3. To lose less, save on the warning signal: `sbatch --signal`, or a pod's grace period.
4. If it keeps happening, ask for a priority class or QOS that cannot be preempted.
5. After a node failure, diagnose again with that node's log: `journalctl -k -b -1`.""",
    explain=explain,
)
