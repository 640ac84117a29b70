"""Sorts a watched job's evidence before it is judged: what is out of date, and who died first."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.live.counters import counters_in
from gpusleuth.schemas.findings import Finding, RankSnapshot, Role, Stamp
from gpusleuth.schemas.notation import NCCL_PROBES

_SIGTERM, _SIGINT, _SIGHUP, _SIGABRT = 15, 2, 1, 6
_ASKED_TO_STOP = (_SIGTERM, _SIGINT, _SIGHUP)
# Nodes' clocks may differ by this much.
_AT_ONCE_MS = 1000


def current_snapshots(
    findings: Sequence[Finding], snapshots: Sequence[RankSnapshot]
) -> list[RankSnapshot]:
    """Without the dumps of an earlier pause, which would blame whoever was busy then."""
    motions = [found for found in findings if found.kind == "motion"] if snapshots else []
    reached = {(c.rank, c.group): c.enqueued for found in motions for c in counters_in(found)}
    return [
        snapshot
        for snapshot in snapshots
        if all(
            group["enqueued"] >= reached.get((snapshot.dump["rank"], group["group"]), 0)
            for group in snapshot.groups
            if group["enqueued"] is not None
        )
    ]


def _is_failure(exit_: Finding) -> bool:
    signal = whole_number(exit_, "signal")
    return signal not in _ASKED_TO_STOP if signal else bool(whole_number(exit_, "code"))


def _first_deaths(findings: Sequence[Finding]) -> list[Finding]:
    """As a launcher would report them. It kills the other ranks next, so only the first tell."""
    exits = [f for f in findings if f.kind == "process_exit" and f.details["code"] != 0]
    first_ms = min((found.first.time_ms or 0 for found in exits), default=0)
    first = [found for found in exits if (found.first.time_ms or 0) - first_ms <= _AT_ONCE_MS]
    failed = [found for found in first if _is_failure(found)]
    # A victim exits with an error or aborts; a rank that was killed left no message at all.
    killed = [found for found in failed if found.details["signal"] not in (None, 0, _SIGABRT)]
    earliest = sorted(failed, key=lambda found: found.first.time_ms or 0)[:1]
    return [replace(found, kind="rank_exit", role=Role.ENDING) for found in killed or earliest]


def moved_ms(motion: Finding) -> int:
    return motion.seen_ms - (whole_number(motion, "still_ms") or 0)


def ran_until_ms(motion: Finding) -> int:
    """Its node could not have come so far without a peer that died before this time."""
    return moved_ms(motion) - (whole_number(motion, "lead_ms") or 0)


def _last_motion(motions: Sequence[Finding]) -> list[Finding]:
    """As a progress line, so that a fault from before it is known to have been outlived."""
    running = [found for found in motions if not found.details["is_starting"]]
    if not running:
        return []
    at = Stamp(min(map(moved_ms, running)) - _AT_ONCE_MS)
    text = "the job's collective counters last moved at this time"
    return [
        Finding(kind="progress", role=Role.CONTEXT, source="progress", text=text, first=at, last=at)
    ]


def _without_superseded(findings: Sequence[Finding]) -> list[Finding]:
    """Probes stop counting for a rank once its hook reports, and their last word goes stale."""
    motions = [found for found in findings if found.kind == "motion"]
    probed = [found for found in motions if found.source == NCCL_PROBES]
    others = [found for found in motions if found.source != NCCL_PROBES] if probed else []
    hooked = {counter.rank for found in others for counter in counters_in(found)}
    stale = {id(f) for f in probed if hooked and {c.rank for c in counters_in(f)} <= hooked}
    return [found for found in findings if id(found) not in stale]


def is_moving(findings: Sequence[Finding]) -> bool:
    motions = [found for found in _without_superseded(findings) if found.kind == "motion"]
    has_exits = any(found.kind == "process_exit" for found in findings)
    return not has_exits and any(not found.details["is_still"] for found in motions)


def current_findings(findings: Sequence[Finding]) -> list[Finding]:
    findings = _without_superseded(findings)
    motions = [found for found in findings if found.kind == "motion"]
    moved = {found.node: moved_ms(found) for found in motions}
    current = [f for f in findings if f.kind != "stack" or f.seen_ms > moved.get(f.node, -1)]
    return current + _last_motion(motions) + _first_deaths(findings)
