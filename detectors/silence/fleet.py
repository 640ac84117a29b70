"""The verdicts about silence, which only the partition that holds the fleet's key gives."""

from collections.abc import Callable

import msgspec

from gpusleuth.detectors.silence.absences import Absence, Absences
from gpusleuth.detectors.silence.findings import shared_silence_of, silence_of
from gpusleuth.detectors.silence.lanes import Lanes
from gpusleuth.detectors.verdicts.judge import Judge
from gpusleuth.detectors.verdicts.revisions import revise
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Verdict

# A job whose steps are slow gets this long to show whether it needs the node.
_LONGEST_WAIT_MS = 300_000


def incident_of(absence: Absence) -> tuple[object, ...]:
    """The same whichever pattern explains it, and however late it is noticed."""
    return "silence", absence.last.node, absence.last.epoch, absence.last.seq


class _Case(msgspec.Struct):
    seen: Finding
    verdict: Verdict


class Fleet(msgspec.Struct):
    cases: dict[str, _Case] = {}

    def judge(
        self, absences: Absences, lanes: Lanes, judge_for: Callable[[str], Judge]
    ) -> list[Verdict]:
        now_ms = lanes.watermark()
        seen: dict[str, tuple[str, tuple[object, ...], Finding]] = {}
        for cluster, outage in absences.outages.items():
            incident: tuple[object, ...] = ("shared silence", outage.since_ms)
            seen[repr((cluster, incident))] = cluster, incident, shared_silence_of(outage)
        for absence in absences.current.values():
            if absence.kind in ("alone", "left"):
                cluster, incident = absence.last.cluster, incident_of(absence)
                key = repr((cluster, incident))
                before = self.cases[key].seen.variant if key in self.cases else None
                if (jobs := _what_jobs_did(absence, lanes, before)) is not None:
                    seen[key] = cluster, incident, silence_of(absence, jobs)
        revised = []
        for key in [key for key in self.cases if key not in seen]:
            said = self.cases.pop(key).verdict
            revised += revise({said.id: said}, [], now_ms)
        for key, (cluster, incident, finding) in seen.items():
            case = self.cases.get(key)
            if not case or case.seen != finding:
                published = {case.verdict.id: case.verdict} if case else {}
                revised += revise(
                    published, [judge_for(cluster).silence(finding, incident)], now_ms
                )
                self.cases[key] = _Case(finding, *published.values())
        return revised


def _what_jobs_did(absence: Absence, lanes: Lanes, before: str | None) -> str | None:
    """None while it is too soon to say. A job that ran on has proved it, whatever follows."""
    last = absence.last
    advances = [advance for job in last.jobs if (advance := lanes.advance_of(job))]
    if before == "ran_on" or any(advance.ran_ms > last.gone_by_ms for advance in advances):
        return "ran_on"
    if not any(advance.is_moving for advance in advances):
        return "stopped" if advances else before or ""
    if before is None and lanes.watermark() - absence.noticed_ms > _LONGEST_WAIT_MS:
        return ""
    return before
