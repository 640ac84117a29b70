"""What to say of the moment at which a loss went wrong."""

from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.metrics.names import step_in
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.stamps import gap
from gpusleuth.detectors.verdicts.wording import cite, shortened
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Evidence

_JUST_BEFORE_S = 600


def standing(job: Job, kind: str) -> list[Finding]:
    """The troubles that have not ended, the best documented first."""
    found = [each for each in job.of(kind) if each.role != Role.CONTEXT]
    return sorted(found, key=lambda f: ("checkpoint" not in f.details, f.line is None))


def at_step(step: object) -> str:
    return "" if step is None else f" at step {step}"


def _events_before(began: Finding, job: Job, machines: Machines) -> list[Finding]:
    return [
        event
        for event in machines.of("xid")
        if not job.roster.excludes(event.node, event.pci)
        and (between := gap(event.last, began.first))
        and 0 <= between.seconds <= _JUST_BEFORE_S
    ]


def account_of(began: Finding, summary: str, job: Job, machines: Machines) -> Hypothesis:
    """With the last good checkpoint, and any GPU error just before."""
    hypothesis = Hypothesis(summary, [], [cite(began)], explains_failure=False)
    for event in _events_before(began, job, machines)[:1]:
        hypothesis.summary += f", just after Xid {event.variant} on {event.node or 'a node'}"
        hypothesis.evidence.append(cite(event))
    if saved := began.details.get("checkpoint"):
        line = began.details["checkpoint_line"]
        number = line if isinstance(line, int) else None
        hypothesis.evidence.append(Evidence(source=began.source, line=number, text=str(saved)))
        hypothesis.summary += f"; the last good checkpoint is {_checkpoint_name(str(saved))}"
    else:
        hypothesis.missing.append("No checkpoint is logged before the first bad step")
    return hypothesis


def _checkpoint_name(line: str) -> str:
    words = [word.strip("'\".,()[]") for word in line.split()]
    path = next((word for word in reversed(words) if word.count("/") > 1 or "ckpt" in word), None)
    step = step_in(line.lower())
    if step is not None and str(step) not in (path or ""):
        return f"that of step {step}"
    return shortened(path) if path else "the one cited"
