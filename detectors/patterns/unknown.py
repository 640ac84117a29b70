from gpusleuth.detectors.hardware.fault import BREAKING
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, shortened
from gpusleuth.schemas.findings import Role

_NOISE_AT_EXIT = ("peer_lost", "exception")


def _unanswered(job: Job) -> Hypothesis | None:
    """A log that was cut short must not read as healthy."""
    errors = [
        found
        for found in job.findings
        if found.role in (Role.CLUE, Role.RAISED)
        and found.kind not in _NOISE_AT_EXIT
        and found.line
        and "as_of" not in found.details
        and not job.went_on_after(found)
    ]
    if not errors or not job.quiet or job.completed:
        return None
    return Hypothesis(
        "no progress follows this message, and nothing shows whether the job failed",
        [],
        [cite(errors[0])],
        "low",
        ["The rest of the log, or the job's exit status"],
        explains_failure=False,
        severity="info",
    )


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if not job.failures:
        return _unanswered(job)
    summary = "the job failed, and the evidence does not show why"
    missing = []
    if silence := job.silence_before_stop_s:
        summary = (
            f"the job had made no step for {counted(round(silence / 60), 'minute')} when it was"
            " ended, and the evidence does not show why"
        )
        missing.append("Each rank's stack while it stands still: `py-spy dump -p PID`")
    elif job.causes("signalled") and not job.symptoms:
        summary = "the job was told to stop by a signal, and the evidence does not show by whom"
        missing.append("The scheduler's record: `sacct -j JOB`, or `kubectl get events`")
    elif job.causes("comm_error"):
        missing.append("NCCL's own reason for the failed call: run with NCCL_DEBUG=WARN")
    elif all(found.kind.endswith("_state") for found in job.failures):
        missing.append("The job's standard error: no log here holds an error")
    elif job.symptoms:
        missing.append("The log of the rank that went away: these ranks only lost contact with it")
    if unseen := sorted(job.roster.nodes - machines.nodes):
        missing.append(f"The kernel logs of {shortened(', '.join(unseen))}")
    elif not machines.nodes:
        missing.append("The kernel logs of the job's nodes")
    endings = [found for found in job.failures if found.role == Role.ENDING]
    cited = (*endings[:1], *job.symptoms[:1], *job.failures[:1], *job.of("progress")[-1:])
    return Hypothesis(summary, [], [cite(found) for found in cited], "low", missing)


PATTERN = Pattern(
    id="unknown",
    title="The job failed, and the evidence does not show why",
    severity="warning",
    depth=Depth.UNKNOWN,
    likeness=Likeness(BREAKING),
    remedy=Remedy(
        "collect_evidence", "Collect what is missing and diagnose again. Drain nothing on this."
    ),
    runbook="""\
1. Gather the job's standard output and standard error from every node, and `sacct -j JOB`.
2. Add each node's kernel log (`journalctl -k -o short-iso`), in a folder named after the node.
3. Add the Flight Recorder dumps, if the job wrote any, and diagnose again.""",
    explain=explain,
)
