from gpusleuth.detectors.hardware.fault import BREAKING
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.hangs import explain_hang
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.live.stall import Stall, is_watched
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    return Stall.of(job).explain() if is_watched(job) else explain_hang(job)


PATTERN = Pattern(
    id="nccl_hang",
    title="Ranks wait in a collective for one that does not arrive",
    severity="critical",
    depth=Depth.HANG,
    likeness=Likeness(BREAKING),
    remedy=Remedy(
        "inspect_rank",
        "If the job still hangs, take the culprit's stack on its node; then restart from the last"
        " checkpoint. Nothing points to the hardware, so drain nothing.",
        command="for pid in $(pgrep 'python|pt_main'); do py-spy dump -p $pid; done",
        kubernetes_command="kubectl exec {pod} -- py-spy dump --subprocesses -p 1",
    ),
    runbook="""\
1. Look only at the culprit. Every rank that logged a timeout was waiting for it.
2. While the job hangs, `py-spy dump -p PID` shows where the culprit is.
3. Look for code that only some ranks run: a data-dependent branch, an early end of the data.
4. If its GPU stalled, or the hang follows one node, diagnose again with that node's kernel log.""",
    explain=explain,
)
