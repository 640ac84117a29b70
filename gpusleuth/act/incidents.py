"""Takes verdicts in, and groups each machine's with those of the jobs that it broke."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from gpusleuth.act.memory import Memory
from gpusleuth.act.records import Dismissal, Drain, Heard, Sent, Silence
from gpusleuth.act.settings import ActSettings, Fault, Route, is_among
from gpusleuth.schemas.notation import unix_ms
from gpusleuth.schemas.verdict import Scene, Verdict

_HOUR_MS = 3_600_000
# Longer than a verdict can be fresh, so one that is forgotten and comes again does nothing.
_KEEP_CLOSED_MS = 48 * _HOUR_MS
# As long as the engine remembers a machine. Nothing would ever resolve it after that.
_KEEP_OPEN_MS = 30 * 24 * _HOUR_MS


def is_fresh(verdict: Verdict, now_ms: int, minutes: float) -> bool:
    updated_at = verdict.updated_at
    return updated_at is not None and abs(now_ms - unix_ms(updated_at)) <= minutes * 60_000


@dataclass(frozen=True)
class Incident:
    id: str
    members: Sequence[Heard]  # the cause first, if it has a verdict
    drains: Sequence[Drain]
    dismissal: Dismissal | None = None

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [heard.verdict for heard in self.members]

    @property
    def lead(self) -> Verdict:
        return self.verdicts[0]

    @cached_property
    def _standing(self) -> list[Verdict]:
        """A dead job's verdict stays open, so a machine that is well again has the last word."""
        if self.lead.id == self.id and self.lead.status != "open":
            return []
        return [each for each in self.verdicts if each.status == "open" and each.is_alarm]

    @property
    def severity(self) -> str:
        grave = any(each.severity == "critical" for each in self._standing or self.verdicts)
        return "critical" if grave else "warning"

    @property
    def fault(self) -> Fault:
        """A hardware error that only the job printed stays the job's: it could be forged."""
        lead = self.lead
        return "hardware" if lead.job is None or lead.caused_by or lead.action.drain else "software"

    @cached_property
    def nodes(self) -> list[str]:
        return sorted({culprit.node for culprit in self.lead.culprits if culprit.node})

    @cached_property
    def owners(self) -> list[str]:
        return sorted({each.owner for each in self.verdicts if each.owner})

    @cached_property
    def jobs(self) -> list[str]:
        return sorted({each.job for each in self.verdicts if each.job})

    @cached_property
    def last_ms(self) -> int:
        return max(heard.last_ms for heard in self.members)

    def why_closed(self, now_ms: int, settings: ActSettings) -> str | None:
        if not self._standing:
            return "resolved"
        if self.dismissal:
            return f"closed by {self.dismissal.by}"
        most_ms = settings.close_after_hours * _HOUR_MS if self.lead.job else _KEEP_OPEN_MS
        return "closed for lack of news" if now_ms - self.last_ms > most_ms else None

    def is_ripe(self, now_ms: int, settings: ActSettings) -> bool:
        firsts_ms = [heard.first_ms for heard in self.members if heard.is_fresh]
        return bool(firsts_ms) and now_ms - min(firsts_ms) >= 1000 * settings.gather_seconds

    def receivers(self, settings: ActSettings) -> list[str]:
        if not settings.routes:
            return list(settings.receivers)
        return next((route.to for route in settings.routes if self._takes(route)), [])

    def _takes(self, route: Route) -> bool:
        return (
            route.fault in (None, self.fault)
            and route.severity in ("warning", self.severity)
            and (not route.patterns or self.lead.pattern in route.patterns)
            and (not route.owners or any(owner in route.owners for owner in self.owners))
            and (not route.nodes or any(is_among(node, route.nodes) for node in self.nodes))
        )


class Incidents:
    def __init__(self, memory: Memory, settings: ActSettings) -> None:
        self._memory, self._settings = memory, settings
        self._grouped_at: list[int] | None = None
        self._by_id: dict[str, Incident] = {}

    def take(self, verdict: Verdict) -> None:
        known, now_ms = self._memory.all(Heard).get(verdict.id), self._memory.now_ms()
        if verdict.replayed or (known and verdict.revision <= known.verdict.revision):
            return
        is_in_time = is_fresh(verdict, now_ms, self._settings.stale_after_minutes)
        # One that is not open is kept too, in case an earlier revision is delivered again.
        if known or is_in_time:
            first_ms = known.first_ms if known else now_ms
            was_fresh = known is not None and known.is_fresh and known.verdict.status == "open"
            heard = Heard(
                replace(verdict, scene=Scene()), first_ms, now_ms, is_in_time or was_fresh
            )
            self._memory.put(verdict.id, heard)

    def by_id(self) -> dict[str, Incident]:
        version = [self._memory.changes[kind] for kind in (Heard, Drain, Dismissal)]
        if self._grouped_at != version:
            self._grouped_at, self._by_id = version, self._grouped()
        return self._by_id

    def of_verdict(self, id: str) -> Incident | None:
        heard = self._memory.all(Heard).get(id)
        return self.by_id().get((heard and heard.verdict.caused_by) or id)

    def _grouped(self) -> dict[str, Incident]:
        members: dict[str, list[Heard]] = defaultdict(list)
        drains: dict[str, list[Drain]] = defaultdict(list)
        for id, heard in self._memory.all(Heard).items():
            members[heard.verdict.caused_by or id].append(heard)
        for _, drain in sorted(self._memory.all(Drain).items()):
            drains[drain.verdict].append(drain)
        for some in members.values():
            some.sort(key=lambda h: (bool(h.verdict.caused_by), h.first_ms, h.verdict.id))
        dismissals = self._memory.all(Dismissal)
        return {
            id: Incident(id, some, drains[some[0].verdict.id], dismissals.get(id))
            for id, some in members.items()
        }

    def forget_the_past(self) -> None:
        memory, now_ms = self._memory, self._memory.now_ms()
        paged = set()
        for key, sent in list(memory.all(Sent).items()):
            if sent.receiver not in self._settings.receivers:
                memory.drop(Sent, key)
            elif incident := self.of_verdict(sent.anchor):
                paged.add(incident.id)
        for incident in list(self.by_id().values()):
            # A node that a person has resumed must not be drained again for the same verdict.
            keep_ms = _KEEP_OPEN_MS if incident.drains or incident.dismissal else _KEEP_CLOSED_MS
            is_over = incident.why_closed(now_ms, self._settings) and incident.id not in paged
            if is_over and now_ms - incident.last_ms > keep_ms:
                for verdict in incident.verdicts:
                    memory.drop(Heard, verdict.id)
                if incident.dismissal:
                    memory.drop(Dismissal, incident.id)
        for key, drain in list(memory.all(Drain).items()):
            if drain.verdict not in memory.all(Heard):
                memory.drop(Drain, key)
        for key in memory.all(Silence).keys() - memory.silences().keys():
            memory.drop(Silence, key)
