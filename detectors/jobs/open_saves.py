"""Checkpoint saves that began, and that neither ended nor were followed by more steps."""

import re
from statistics import median_low

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.stamps import gap
from gpusleuth.schemas.findings import Finding, Stamp

# Other ranks' lines for the same step may trail a save's first line by this much.
_TRAILING_S = 5
_STEP = re.compile(
    r"(?i)(?:step|iter|iteration|checkpoint-|ckpt[-_])[ :=_-]{0,12}(\d{1,9})\b|\| ?(\d{1,9})/\d+ \["
)


def _step(found: Finding) -> int | None:
    match = _STEP.search(found.text)
    return int(match[1] or match[2]) if match else None


def _follows(save: Finding, later: Finding, margin_s: float) -> bool:
    if (between := gap(save.first, later.last)) and not between.slack:
        return between.seconds > margin_s
    return later.source == save.source and (later.line or 0) > (save.line or 0)


def _stepped_past(save: Finding, progress: Finding) -> bool:
    saved, reached = _step(save), _step(progress)
    if saved is not None and reached is not None and reached >= saved:
        return reached > saved
    return _follows(save, progress, _TRAILING_S)


def _ends(save: Finding, other: Finding) -> bool:
    """One process often announces the end of a save that several began."""
    if other.details["open"] or save.details["ended"]:
        return False
    return _follows(save, other, -1) and (not other.details["begun"] or other.rank in (None, 0))


def open_saves(job: Job) -> list[Finding]:
    saves, steps = job.of("save"), job.of("progress")
    closed = [save for save in saves if not save.details["open"]]
    announcers = [save for save in closed if not save.details["begun"] or save.rank in (None, 0)]
    # Where most ranks report their own end, no one speaks for the others.
    if len(closed) > 1 and len(closed) * 2 > len(saves):
        announcers = [save for save in announcers if not save.details["begun"]]
    return [
        save
        for save in saves
        if save.details["open"]
        and not any(_stepped_past(save, step) for step in steps)
        and not any(_ends(save, other) for other in announcers[:8])
    ]


def overlong_saves(job: Job, timeout_ms: int | None) -> list[Finding]:
    """Saves that ended, but only after the ranks that waited for them had given up."""
    return [
        save
        for save in job.of("save")
        if timeout_ms
        and not save.details["open"]
        and int(str(save.details["took_s"]).rpartition(",")[2] or 0) * 1000 >= timeout_ms
        and not any(_stepped_past(save, step) for step in job.of("progress"))
    ]


def began_at(job: Job, save: Finding) -> Stamp:
    """A save whose line has no time began with the last step."""
    stamps = [save.first, *(step.last for step in job.of("progress"))]
    return next((stamp for stamp in stamps if stamp != Stamp()), Stamp())


def earlier_seconds(job: Job, save: Finding) -> list[int]:
    """How long the latest saves took, oldest first."""
    histories = (str(each.details["took_s"]) for each in (save, *job.of("save")))
    return [int(seconds) for seconds in next(filter(None, histories), "").split(",") if seconds]


def usual_seconds(job: Job, save: Finding) -> int:
    return median_low(earlier_seconds(job, save) or [0])


def reports_ends(job: Job) -> bool:
    """Some frameworks only ever say that a save begins."""
    return any(whole_number(save, "ended") for save in job.of("save"))
