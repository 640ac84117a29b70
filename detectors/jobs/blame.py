"""Which processes failed of their own accord, and whom an error can be pinned on."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.jobs.stops import TEARDOWN_KINDS
from gpusleuth.detectors.signatures.symptoms import WAITING_KINDS
from gpusleuth.detectors.verdicts.wording import counted, name_culprits
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Culprit

# Errors that say something went wrong between ranks, and not which of them began it.
_BETWEEN_RANKS = ("bootstrap_error", "collective_mismatch")
_NOT_OWN = (*WAITING_KINDS, *_BETWEEN_RANKS, "comm_error", "relayed_error", "oom_killed")
_NEVER = 1 << 62
# Not SIGTERM: launchers end the victims with it.
_SIGNALS = {4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV"}
_SIGNAL_WORDS = {
    "Illegal instruction": "SIGILL",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Killed": "SIGKILL",
    "Segmentation fault": "SIGSEGV",
}
_SHELL_SIGNAL_BASE = 128
_OWN_EXITS = ("Exited with exit code 1", "Aborted", "Aborted (core dumped)")
_AFTER_END_S = 60
_HANDLED = re.compile(
    r"(?i)retry|skipp|trying (?!to alloc)|fall(?:ing)?[ -]?back|reducing|halving|ignoring"
)


class Kill(NamedTuple):
    signal: str
    exit: Finding


def unprovoked(job: Job, findings: Iterable[Finding]) -> list[Finding]:
    """Those that a process logged before it had lost a peer or been told to stop."""
    waiting_since: dict[tuple[object, ...], int] = {}
    raised = [found for found in job.causes(*_BETWEEN_RANKS) if found.role != Role.CLUE]
    for symptom in (*job.symptoms, *raised):
        key = _process(symptom)
        waiting_since[key] = min(waiting_since.get(key, _NEVER), symptom.position)
    torn_down: dict[str, int] = {}
    for mark in job.causes(*TEARDOWN_KINDS):
        torn_down[mark.source] = min(torn_down.get(mark.source, _NEVER), mark.position)
    return [
        found
        for found in findings
        if found.position <= waiting_since.get(_process(found), _NEVER)
        and found.position < torn_down.get(found.source, _NEVER)
    ]


def _process(found: Finding) -> tuple[object, ...]:
    if found.rank is not None:
        return found.source, found.rank
    return found.source, found.node, found.task, found.local_rank, found.pid


def own_errors(job: Job) -> list[Finding]:
    """Errors that are not the echo of another process's trouble."""
    # One line can hold both an echo and a word that another signature knows.
    echoes = {(found.source, found.position) for found in job.of(*WAITING_KINDS)}
    errors = (
        found
        for found in job.failures
        if found.role in (Role.RAISED, Role.FATAL)
        and found.kind not in _NOT_OWN
        and (found.source, found.position) not in echoes
    )
    return unprovoked(job, errors)


def _signal_of(exit_: Finding) -> str | None:
    how = str(exit_.details.get("how", "")).partition(" (")[0]
    code = whole_number(exit_, "code") or 0
    if how.startswith("Exited with exit code ") and how[-3:].isdigit():
        code = int(how[-3:])
    number = whole_number(exit_, "signal") or (-code if code < 0 else code - _SHELL_SIGNAL_BASE)
    return _SIGNALS.get(number) or (how if how in _SIGNALS.values() else _SIGNAL_WORDS.get(how))


def kills(job: Job) -> list[Kill]:
    """Processes that died of a signal which no launcher, scheduler or watchdog sent.

    Where there is no such death and no error, those that left without a word.
    """
    stopped = {(found.source, found.task, found.pid) for found in job.of("stopped_by_launcher")}
    torn_down = job.causes(*TEARDOWN_KINDS)
    # The watchdog aborts a victim, whose last words may be in a log that is not here.
    troubled = job.symptoms or job.causes(*_BETWEEN_RANKS, "comm_error")
    found_kills = []
    for found in job.causes("rank_exit", "task_exit", "launcher_exit"):
        signal = _signal_of(found)
        if not signal or (found.source, found.task, found.pid) in stopped:
            continue
        if found.rank in job.logged_waiters or (signal == "SIGABRT" and troubled):
            continue
        # Whatever ignores the signal to stop is killed soon after.
        if signal == "SIGKILL" and any(
            mark.position < found.position if mark.source == found.source else mark.variant
            for mark in torn_down
        ):
            continue
        found_kills.append(Kill(signal, found))
    return found_kills or _wordless_exits(job)


def _wordless_exits(job: Job) -> list[Kill]:
    """Ranks that went away with no error, while their peers log only the lost connection."""
    lost = job.symptoms
    if not lost or any(found.kind != "peer_lost" or found.rank is None for found in lost):
        return []
    said = [found for found in job.findings if found.role == Role.CLUE and found.line]
    clues = job.causes(*{found.kind for found in said} - {*WAITING_KINDS})
    if job.stop or clues or own_errors(job) or job.causes(*_BETWEEN_RANKS, "comm_error"):
        return []
    silent = set(range(job.roster.world_size)) - job.logged_waiters
    # Its error would be in the same log as its peers', had it printed one.
    logs = {found.source for found in lost}
    for found in job.causes("rank_exit"):
        code = whole_number(found, "code") or 0
        is_own = code > 1 or (code == 1 and found.source in logs and len(silent) == 1)
        if found.rank in silent and is_own and code < _SHELL_SIGNAL_BASE:
            return [Kill(f"an unexplained exit (status {code})", found)]
    if len(silent) == 1 and job.dumps and silent.isdisjoint(job.graph.dumped):
        return [Kill("an unknown cause", replace(lost[0], rank=silent.pop(), node=None))]
    return []


def others_than(job: Job, kind: str, echo: re.Pattern[str]) -> list[Finding]:
    """Errors and deaths that are not of this kind, nor among those that it is known to set off."""
    errors = [f for f in own_errors(job) if f.kind != kind and not echo.search(f.text)]
    return errors + [kill.exit for kill in kills(job) if not echo.search(kill.signal)]


def errors_of(job: Job, kind: str, echo: re.Pattern[str]) -> list[Finding]:
    """The messages of this kind that can have brought the job down.

    Programs catch and retry many errors, so one that was merely printed yields to any other
    failure, except for those that `echo` matches.
    """
    was_well = job.stop and not job.silence_before_stop_s
    found = [] if was_well else unprovoked(job, job.causes(kind))
    raised = [error for error in found if error.role != Role.CLUE]
    if not found or any(error.role != Role.RAISED for error in raised):
        return raised
    others = others_than(job, kind, echo)
    if raised:
        return [] if any(other.role == Role.FATAL for other in others) else raised
    return [] if others else [clue for clue in found if not _HANDLED.search(clue.text)]


def authors(job: Job, errors: Sequence[Finding]) -> list[Culprit]:
    """Who printed these errors, as nearly as the log tells."""
    ranks = [found.rank for found in errors if found.rank is not None]
    ranks = ranks or _exited_ranks(job, errors)
    culprits = map(job.roster.seat, ranks) if ranks else map(job.culprit_of, errors)
    return list(dict.fromkeys(filter(None, culprits)))


def _exited_ranks(job: Job, errors: Sequence[Finding]) -> list[int]:
    """An error with no rank is that of whoever exited with one, from the same place."""
    nodes, logs = {found.node for found in errors}, {found.source for found in errors}
    exits = [
        found
        for found in job.causes("rank_exit", "task_exit")
        if (found.details.get("code") in (1, -6) or found.details.get("how") in _OWN_EXITS)
        and found.rank not in job.logged_waiters
        and nodes & {None, found.node}
    ]
    exits = [found for found in exits if found.source in logs] or exits
    # Victims exit in the same way, so an exit counts only if no one in its log was waiting yet.
    waiting = [*job.symptoms, *job.causes(*_BETWEEN_RANKS, "comm_error")]
    since = {f.source: f.position for f in sorted(waiting, key=lambda f: -f.position)}
    return [
        found.rank
        for found in exits
        if found.rank is not None
        and (found.source in logs or not waiting)
        and found.position < since.get(found.source, _NEVER)
    ]


def accused(
    job: Job, culprits: list[Culprit], errors: Iterable[Finding]
) -> tuple[str, list[Culprit]]:
    """Their names for a summary, and those to blame: no one if the error is most ranks'."""
    # Ray prints one worker's line for all that printed the like.
    if hidden := max((whole_number(found, "repeated") or 0 for found in errors), default=0):
        return counted(max(hidden + 1, len(culprits)), "worker"), []
    ranked = [culprit for culprit in culprits if culprit.rank is not None]
    if job.is_most_ranks(len(ranked)):
        return counted(len(ranked), "rank"), []
    if not ranked and is_most_nodes(job, len(culprits)):
        return f"processes on {counted(len(culprits), 'node')}", []
    return name_culprits(culprits), culprits


def is_most_nodes(job: Job, count: int) -> bool:
    return count > 1 and count * 2 > len(job.roster.nodes)


def is_in_run(job: Job, found: Finding) -> bool:
    """Whether a machine's line may be of the time and place at which the job failed."""
    return not (
        job.roster.excludes(found.node, None)
        or job.started_after(found.last)
        or job.progressed_after(found.last)
        or job.ended_before(found.first, _AFTER_END_S)
    )
