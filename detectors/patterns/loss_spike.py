from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics.onset import account_of, at_step, standing
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if errors := job.causes("spike_error"):
        summary = "the job stopped itself on a spike in its loss or gradient"
        return Hypothesis(summary, [], [cite(errors[0])], overrules=True)
    for began in standing(job, "loss_spike")[:1]:
        figures = began.details
        summary = (
            f"the loss left its level of {figures['before']:.3g}{at_step(figures['step'])},"
            f" rose to {figures['peak']:.3g} and has not come back"
        )
        return account_of(began, summary, job, machines)
    return None


PATTERN = Pattern(
    id="loss_spike",
    title="The loss jumped and has not recovered",
    severity="warning",
    depth=Depth.CRASH + 6,
    remedy=Remedy(
        "fix_job",
        "Resume from a checkpoint before the spike, and skip the batches around it or lower the"
        " learning rate.",
    ),
    runbook="""\
1. Check whether the data mix, the sequence length or the learning rate changed at that step.
2. Resume from a checkpoint some hundred steps before the spike, and skip the batches around it.
3. If it returns at another step, lower the learning rate or clip gradients harder.
4. If the same batches pass on other nodes, see `silent_data_corruption`.""",
    signatures=(
        Signature(
            "spike_error",
            ("Spiky loss", "unexpected large grads"),
            r"Unexpected result .*(?:Spiky loss|unexpected large grads)",
        ),
    ),
    explain=explain,
)
