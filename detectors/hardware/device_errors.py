"""A device's fault as the job saw it, for when the node's own records are not at hand."""

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.verdicts.wording import cite, name_culprits


def reported(job: Job, kind: str, what: str) -> Hypothesis | None:
    if not (errors := job.causes(kind)):
        return None
    culprits = job.culprits_of(errors)
    culprits = [culprit for culprit in culprits if culprit.rank is not None] or culprits
    return Hypothesis(
        f"{name_culprits(culprits)} reported {what}",
        culprits,
        [cite(errors[0])],
        "medium",
        ["The node's kernel log, which would name the device"],
    )
