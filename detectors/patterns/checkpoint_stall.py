from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.activity import Activity
from gpusleuth.detectors.jobs.hangs import explain_hang
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.open_saves import (
    began_at,
    earlier_seconds,
    open_saves,
    overlong_saves,
    reports_ends,
    usual_seconds,
)
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.jobs.standstill import (
    Stacks,
    duration,
    seconds_between,
    silence_before,
    stopped_after,
    timeouts_of,
)
from gpusleuth.detectors.live.stall import Stall, is_watched
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, name_culprits
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Culprit, Evidence

# A save is overdue after this many times the usual length, and never sooner than the floor.
_TIMES_USUAL = 4
_FLOOR_S = 600
_FLOOR_WITHOUT_HISTORY_S = 1200
# How long after a save's first line the ranks may begin the wait that times out.
_WAIT_BEGINS_WITHIN_S = 120


def _is_overdue(job: Job, save: Finding, seconds: float) -> bool:
    if not earlier_seconds(job, save):
        return seconds > _FLOOR_WITHOUT_HISTORY_S
    return seconds > max(_FLOOR_S, _TIMES_USUAL * usual_seconds(job, save))


def _caused_timeout(job: Job, save: Finding, timeout: Finding) -> bool:
    """Not if the save came after the wait began, or training had gone on unlogged."""
    if timeout.source == save.source and (timeout.line or 0) < (save.line or 0):
        return False
    seconds = seconds_between(save.first, timeout.first)
    limit_ms = whole_number(timeout, "timeout_ms")
    if seconds is None or limit_ms is None:
        return True
    began_s = seconds - limit_ms / 1000
    return began_s > -_WAIT_BEGINS_WITHIN_S and (
        reports_ends(job) or began_s < _WAIT_BEGINS_WITHIN_S
    )


def _history(job: Job, save: Finding) -> list[Evidence]:
    if not (earlier := earlier_seconds(job, save)):
        return []
    grew = earlier[-1] > _TIMES_USUAL * max(earlier[0], 1)
    text = f"the saves before it {'grew ever longer:' if grew else 'took'} "
    return [Evidence(source=save.source, text=text + ", ".join(map(duration, earlier)))]


def _unfinished_ranks(job: Job, saves: list[Finding]) -> list[Culprit] | None:
    """None where the ranks do not each report their own save."""
    if len({save.rank for save in job.of("save") if save.details["begun"]} - {None}) < 2:
        return None
    ranks = {save.rank for save in saves if save.rank is not None} - job.logged_waiters
    return [] if job.is_most_ranks(len(ranks)) else list(map(job.roster.seat, sorted(ranks)))


def _from_stacks(job: Job, stacks: Stacks, saves: list[Finding]) -> Hypothesis | None:
    if not (saving := stacks.doing(Activity.SAVING)):
        return None
    silence, timeouts = silence_before(job, saving[0]), timeouts_of(job)
    known = next(iter(saves or job.of("save")), None)
    if not timeouts and silence is not None:
        if not (_is_overdue(job, known, silence) if known else silence > _FLOOR_S):
            return None
    # An ordinary save looks the same, so a stack with no time needs the job to have failed.
    elif not job.failures:
        return None
    is_most = len(saving) > 1 and len(saving) * 2 > len(stacks.all)
    culprits = [] if is_most else stacks.culprits(saving)
    who = "most ranks" if is_most else name_culprits(culprits)
    evidence = [cite(found) for found in (*saves[:1], *timeouts[:1])]
    return Hypothesis(f"{who} stood writing a checkpoint", culprits, stacks.show(saving) + evidence)


def _with_timeouts(job: Job, stacks: Stacks, saves: list[Finding]) -> Hypothesis | None:
    timeout = timeouts_of(job)[0]
    saves = [save for save in saves if _caused_timeout(job, save, timeout)]
    saves = saves or overlong_saves(job, whole_number(timeout, "timeout_ms"))
    waiting_in_save = [stack for stack in stacks.all if stack.details["in_save"]]
    if not saves and not waiting_in_save:
        return None
    hang = explain_hang(job)
    suspects = hang.culprits if hang else []
    unfinished = _unfinished_ranks(job, saves)
    culprits = unfinished or suspects
    # A rank that never reached the save hangs for a reason of its own.
    in_save = {found.rank for found in (*saves, *waiting_in_save)}
    elsewhere = {stack.rank for stack in stacks.doing(Activity.OTHER, Activity.LOADING)} - in_save
    if any(
        c.rank in elsewhere or (unfinished is not None and c.rank not in in_save) for c in culprits
    ):
        return None
    saves.sort(key=lambda save: all(save.rank != culprit.rank for culprit in culprits))
    evidence = [cite(found) for found in (*saves[:1], timeout)]
    evidence += _history(job, saves[0]) if saves else stacks.show(waiting_in_save)
    summary = "a collective timed out during a checkpoint save"
    if culprits:
        summary = f"{name_culprits(culprits)} did not finish saving a checkpoint in time"
    return Hypothesis(summary, culprits, evidence, "high" if unfinished else "medium")


def _with_silence(job: Job, saves: list[Finding]) -> Hypothesis | None:
    save = saves[0]
    since = began_at(job, save)
    seen = stopped_after(job, since)
    if not job.failures:
        # A later finding shows how long the job has been alive without finishing.
        others = (found for found in job.findings if found.source == save.source)
        timed = [(s, found) for found in others if (s := seconds_between(since, found.last))]
        seen = max(timed, key=lambda pair: pair[0], default=None)
    if not seen or not _is_overdue(job, save, seen[0]):
        return None
    culprits = _unfinished_ranks(job, saves) or []
    where = f" of {name_culprits(culprits)}" if culprits else ""
    return Hypothesis(
        f"a checkpoint save{where} had not finished {duration(seen[0])} after it began",
        culprits,
        [cite(save), *_history(job, save), cite(seen[1])],
        "high" if reports_ends(job) else "medium",
        [] if culprits else ["The ranks' stacks during the save, which show the one that is stuck"],
    )


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if is_watched(job):
        return Stall.of(job).explain(Activity.SAVING)
    if job.completed and not job.failures:
        return None
    stacks, saves = Stacks(job), open_saves(job)
    if hypothesis := _from_stacks(job, stacks, saves):
        return hypothesis
    if timeouts_of(job):
        return _with_timeouts(job, stacks, saves)
    return _with_silence(job, saves) if saves and not stacks.odd_ones() else None


PATTERN = Pattern(
    id="checkpoint_stall",
    title="A checkpoint save began and never finished",
    severity="critical",
    depth=Depth.HANG + 2,
    likeness=Likeness(needs_timing=True),
    remedy=Remedy(
        "check_storage",
        "Check the checkpoint's file system, then restart from the last complete checkpoint: the"
        " newest one is partial. Nothing points to the GPUs, so drain nothing.",
        command="ssh {node} 'ps -eo stat,pid,wchan:32,cmd | grep ^D'",
        kubernetes_command="kubectl exec {pod} -- py-spy dump --subprocesses -p 1",
    ),
    runbook="""\
1. Move the partial checkpoint aside, so that a restart does not load it.
2. Check the file system's space, quota and servers. Saves that grew ever longer point to it.
3. If one rank is named, check that node's mount and kernel log. A process in state D waits for I/O.
4. If one rank writes while the rest wait, shard the save, make it asynchronous, or raise the
   process group's timeout above the save's length.
5. A save that gathers weights is a collective: every rank must call it, not rank 0 alone.""",
    explain=explain,
)
