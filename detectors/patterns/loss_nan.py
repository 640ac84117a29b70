from gpusleuth.detectors.hardware.fault import Harm
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics import nan_errors
from gpusleuth.detectors.metrics.names import step_in
from gpusleuth.detectors.metrics.onset import account_of, at_step, standing
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, name_culprits
from gpusleuth.schemas.findings import Role

_SKIPS_AT_THE_FLOOR = 3


def _from_error(job: Job) -> Hypothesis | None:
    errors = job.causes("nan_error")
    raised = [found for found in errors if found.role != Role.CLUE]
    # A warning about a skipped step explains no other error.
    if not raised and (not errors or job.causes("exception")):
        return None
    first = (raised or errors)[0]
    ranks = {found.rank for found in raised or errors}
    culprit = job.culprit_of(first) if len(ranks) == 1 and first.rank is not None else None
    what = "its loss scale fell to the minimum" if "scale" in first.text else "it met NaN"
    summary = f"the job stopped when {what}{at_step(step_in(first.text.lower()))}"
    if culprit:
        summary += f", on {name_culprits([culprit])}"
    return Hypothesis(summary, [culprit] if culprit else [], [cite(first)], overrules=bool(raised))


def _from_metrics(job: Job, machines: Machines) -> Hypothesis | None:
    for began in standing(job, "loss_nan"):
        if not (began.details["lasting"] or job.failures):
            continue
        step = at_step(began.details["step"])
        summary = (
            f"the loss or its gradient turned NaN{step} and has not recovered"
            if began.details["in_loss"]
            else f"training has made no finite update since it broke down{step}"
        )
        hypothesis = account_of(began, summary, job, machines)
        # A job that runs on with NaN is ended by hand or by its time limit, or fails by itself.
        crashed = any(found.role in (Role.RAISED, Role.FATAL) for found in job.failures)
        stopped_by_it = began.details["recent"] if crashed else began.details["lasting"]
        hypothesis.explains_failure = bool(job.failures and stopped_by_it)
        hypothesis.overrules = bool(began.details["lasting"])
        return hypothesis
    return None


def _from_loss_scale(job: Job) -> Hypothesis | None:
    for found in standing(job, "loss_scale_collapse"):
        summary = f"the loss scale collapsed to {found.details['scale']:.2g} as steps overflowed"
        return Hypothesis(summary, [], [cite(found)], explains_failure=False)
    for found in job.of("loss_scale_floor"):
        if found.count >= _SKIPS_AT_THE_FLOOR and not job.progressed_after(found.last):
            summary = "the loss scale is at its minimum and steps still overflow"
            return Hypothesis(summary, [], [cite(found)], explains_failure=False)
    return None


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    error, curve = _from_error(job), _from_metrics(job, machines)
    if error and curve:
        error.summary += f"; {curve.summary}"
        error.evidence += curve.evidence
    return error or curve or _from_loss_scale(job)


PATTERN = Pattern(
    id="loss_nan",
    title="The loss or its gradient became NaN",
    severity="critical",
    depth=Depth.CRASH + 7,
    likeness=Likeness(Harm.WORK, needs_proof=True),
    remedy=Remedy(
        "fix_job",
        "Weights saved after the first bad step are ruined. Stop the job if it still runs, and"
        " resume from a checkpoint before that step with a lower learning rate, with bf16 in"
        " place of fp16, or past the batch at fault.",
    ),
    runbook="""\
1. Stop the job: it learns nothing more, and may rotate away the last good checkpoint.
2. Resume from a checkpoint before the first bad step, on other nodes if you can.
3. If NaN returns at the same step, inspect that step's batch, and skip or repair it.
4. If the gradient norm rose first, lower the learning rate or clip harder. With fp16, try bf16.
5. If NaN returns at other steps but always on one node, see `silent_data_corruption`.""",
    signatures=(
        Signature(
            "nan_error",
            (
                *("NaN", " nan ", " nan,", " nan.", " nan!", "is nan", "me nan", "Nan ", "NAN"),
                *(
                    "finite",
                    "s inf",
                    " Inf ",
                    "result inf",
                    "already at minimum",
                    "loss scale reached",
                ),
            ),
            rf"(?:\bRank #?(?P<rank>\d+)[,:] (?:node (?P<node>[\w.-]+),)?.*?)?"
            rf"(?i:{nan_errors.ERROR})"
            r"(?:.*Device: \d+, node: (?P<node__2>[\w.-]+))?",
        ),
        Signature(
            "loss_scale_floor",
            ("Attempted loss scale: 1,", "Attempted loss scale: 1.0,", "loss scale to"),
            r"Attempted loss scale: 1(?:\.0)?, reducing to 1\b|loss scale to:? (?:0\.\d|[\d.]+e-)",
        ),
    ),
    explain=explain,
)
