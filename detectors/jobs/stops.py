"""Tells a job that was ended from outside from one that had already failed by then."""

from collections.abc import Sequence
from enum import Enum

from gpusleuth.detectors.signatures.symptoms import WAITING_KINDS
from gpusleuth.detectors.stamps import gap, surely_before
from gpusleuth.schemas.findings import Finding, Role

TEARDOWN_KINDS = ("cancelled", "signalled")
# A signal reaches the nodes, and their lines the log, some time apart.
_SKEW_S = 90
# Deaths by SIGILL, SIGBUS, SIGFPE, SIGKILL and SIGSEGV, none of which a stop begins with.
_CRASH_CODES = (-4, -7, -8, -9, -11)


class Reason(Enum):
    """Where notices disagree, the first of these holds."""

    NODE_FAILURE = "lost a node"
    PREEMPTION = "was preempted"
    EVICTION = "had a pod evicted"
    TIME_LIMIT = "reached its time limit"
    REQUEUE = "was requeued"
    CANCEL = "was cancelled"


_WORDS = {
    Reason.NODE_FAILURE: ("NODE FAILURE", "NODE_FAIL", "BOOT_FAIL", "NODELOST"),
    Reason.PREEMPTION: ("PREEMPTION", "PREEMPTED", "TERM_PREEMPT"),
    Reason.EVICTION: ("EVICTED",),
    Reason.TIME_LIMIT: (
        *("TIME LIMIT", "TIMEOUT", "DEADLINE", "DEADLINEEXCEEDED"),
        *("WALLTIME", "TERM_RUNLIMIT"),
    ),
    Reason.REQUEUE: ("JOB REQUEUE", "REQUEUED"),
    Reason.CANCEL: ("", "JOB", "CANCELLED", "TERM_OWNER", "TERM_ADMIN"),
}
_REASONS = {word: reason for reason, words in _WORDS.items() for word in words}
_NOTICE_KINDS = ("cancelled", "job_state", "step_state", "pod_state")


def reason_of(found: Finding) -> Reason | None:
    if found.kind == "node_failed":
        return Reason.NODE_FAILURE
    if found.kind == "signalled" and found.variant:  # the launcher got a Ctrl-C
        return Reason.CANCEL
    if found.kind not in _NOTICE_KINDS or (found.kind != "cancelled" and not found.variant):
        return None
    return _REASONS.get(found.variant.upper())


def is_oom_kill(found: Finding) -> bool:
    """A scheduler's own word that the OOM killer struck."""
    if found.kind == "task_exit":
        return str(found.details.get("how")).startswith("Out Of Memory")
    in_state = found.kind in _NOTICE_KINDS and found.variant in ("OUT_OF_MEMORY", "OOMKilled")
    return in_state or found.kind == "oom_killed"


class Stop:
    """The scheduler's notices that it ended a job."""

    def __init__(self, reason: Reason, signs: Sequence[Finding]) -> None:
        self.reason = reason
        # A line in the job's log is printed as it happens; accounting records come later.
        self.notices = sorted(
            (found for found in signs if reason_of(found) == reason),
            key=lambda found: (found.kind.endswith("_state"), found.source, found.position),
        )
        self._marks = {f.source: f.position for f in reversed(signs) if f.kind in TEARDOWN_KINDS}
        # Then part of the job vanished, and the rest may have waited long for it.
        self.is_partial = reason == Reason.NODE_FAILURE or any(
            found.kind == "pod_state" for found in self.notices
        )

    def _is_clearly_earlier(self, found: Finding) -> bool | None:
        """None if the two times cannot be compared."""
        for notice in self.notices:
            between = gap(found.first, notice.first)
            if between and (not between.slack or abs(between.seconds) > between.slack):
                return surely_before(found.first, notice.first, _SKEW_S)
        return None

    def led_to(self, found: Finding) -> bool:
        """Whether this was logged in the teardown."""
        if found.source in self._marks:
            return found.position >= self._marks[found.source]
        return any(surely_before(notice.first, found.first, -1) for notice in self.notices)

    def came_after(self, sign: Finding) -> bool:
        """Whether this sign shows that the job had failed before it was ended."""
        if reason_of(sign) or sign.kind in TEARDOWN_KINDS:
            return False
        if is_oom_kill(sign):
            return True
        if self.reason == Reason.CANCEL:
            # srun also cancels a step once one of its tasks has failed.
            if all(not notice.variant for notice in self.notices):
                return sign.details.get("how") not in ("Terminated", "Killed")
            return sign.kind == "job_state" or not (sign.kind == "step_state" or self.led_to(sign))
        if self.led_to(sign):
            return False
        is_echo = sign.role == Role.ENDING or sign.kind in (*WAITING_KINDS, "comm_error")
        if not is_echo and not (self.is_partial and sign.kind == "bootstrap_error"):
            return True
        if self.reason == Reason.NODE_FAILURE:
            return False
        if sign.source in self._marks and sign.details.get("code") in _CRASH_CODES:
            return True
        if sign.kind == "collective_timeout" and not self.is_partial:
            return True
        return bool(self._is_clearly_earlier(sign))


def stop_among(signs: Sequence[Finding]) -> Stop | None:
    """The stop from outside, if no sign of failure came before it."""
    reasons = {reason_of(found) for found in signs}
    reason = next((reason for reason in Reason if reason in reasons), None)
    if reason is None:
        return None
    stop = Stop(reason, signs)
    return None if any(map(stop.came_after, signs)) else stop
