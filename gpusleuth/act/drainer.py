"""Decides whether a verdict may take a node out of service, and does it, one node at a time."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from gpusleuth.act.breaker import admit
from gpusleuth.act.errands import Backoff, Steps, calling
from gpusleuth.act.incidents import Incidents, is_fresh
from gpusleuth.act.memory import Memory
from gpusleuth.act.records import Drain
from gpusleuth.act.schedulers.interface import Node, Scheduler
from gpusleuth.act.settings import DrainSettings, is_among
from gpusleuth.act.web import RefusedError
from gpusleuth.detectors.verdicts.actions import is_plain_name
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.notation import unix_ms
from gpusleuth.schemas.verdict import Verdict

_LOOK_EVERY_S = 0.2
# A shipper that starts reads the whole boot's kernel log, and a GPU can be reset without a boot.
_OLDEST_EVIDENCE_MS = 86_400_000


def _doubt(verdict: Verdict, now_ms: int) -> str | None:
    if not verdict.trusted:
        return "no record of the machine's own shows the fault"
    # A job can make itself fail, and so make a machine's weak sign look like a cause.
    if verdict.job is not None:
        return "only the job's failure makes it sure"
    if verdict.confidence != "high":
        return f"the confidence is {verdict.confidence}"
    times_ms = [unix_ms(cited.time) for cited in verdict.evidence if cited.time]
    if now_ms - max(times_ms, default=now_ms) > _OLDEST_EVIDENCE_MS:
        return "its evidence is over a day old"
    return None


def _reason(verdict: Verdict) -> str:
    return "gpusleuth: " + re.sub(r"[^\w .-]", "_", f"{verdict.pattern} {verdict.id}", flags=re.A)


class Drainer:
    def __init__(
        self,
        scheduler: Scheduler | None,
        is_marked_wrong: Callable[[str], bool],
        memory: Memory,
        incidents: Incidents,
        settings: DrainSettings,
    ) -> None:
        self._scheduler, self._is_marked_wrong = scheduler, is_marked_wrong
        self._memory, self._incidents, self._settings = memory, incidents, settings
        self.backoff = Backoff(memory.now_ms)
        self._idle = Backoff(memory.now_ms)
        self._failed_ms: dict[str, int] = {}

    def steps(self) -> Steps[None]:
        while True:
            if self.backoff.is_resting or self._idle.is_resting or not (due := self._next()):
                yield None
                continue
            try:
                yield from self._weigh(*due)
                self.backoff.note_success()
            except RefusedError as error:
                self._record(*due, "failed", str(error))
            except UserError as error:
                if self.backoff.problem is None:
                    about = {"incident": due[0].id, "target": due[1], "detail": str(error)}
                    self._memory.audit(kind="drain", outcome="delayed", **about)
                self._failed_ms[due[1]] = self._memory.now_ms()
                self.backoff.note_failure(error)

    def _next(self) -> tuple[Verdict, str] | None:
        every = list(self._undecided())
        if not every:
            self._failed_ms.clear()
            self._idle.note_success(_LOOK_EVERY_S)
        return min(every, key=lambda due: self._failed_ms.get(due[1], 0), default=None)

    def _undecided(self) -> Iterator[tuple[Verdict, str]]:
        for incident in self._incidents.by_id().values():
            verdict, drains = incident.lead, {drain.node: drain for drain in incident.drains}
            advised = incident.nodes if verdict.action.drain and verdict.status == "open" else []
            for node in dict.fromkeys([*advised, *drains]):
                last = drains.get(node)
                is_news = not last or (
                    last.outcome != "drained" and last.revision < verdict.revision
                )
                if (is_news and node in advised) or (last and last.outcome == "begun"):
                    yield verdict, node

    def _objection(self, verdict: Verdict, node: str) -> str | None:
        memory, settings, now_ms = self._memory, self._settings, self._memory.now_ms()
        incident = self._incidents.of_verdict(verdict.id)
        latest = incident.lead if incident else verdict
        if latest.status != "open" or not latest.action.drain or node not in _nodes(latest):
            return "the verdict has been withdrawn"
        if incident and incident.dismissal:
            return f"{incident.dismissal.by} closed the incident"
        if doubt := _doubt(latest, now_ms):
            return doubt
        if not is_plain_name(node):
            return "that is no plain host name"
        if any(is_among(node, nodes) for nodes in settings.never):
            return "act.drain.never names it"
        if memory.is_silenced(node):
            return "it is silenced"
        if not is_fresh(latest, now_ms, settings.stale_after_minutes):
            return ": ".join(filter(None, ("the verdict is stale", self.backoff.problem)))
        return "the breaker has tripped" if memory.breaker.tripped_ms else None

    def _weigh(self, verdict: Verdict, name: str) -> Steps[None]:
        record = partial(self._record, verdict, name)
        last = self._memory.all(Drain).get(f"{verdict.id}/{name}")
        was_begun = last is not None and last.outcome == "begun"
        node, why = Node(name), self._objection(verdict, name)
        if self._scheduler and (was_begun or not why):
            node = yield from calling(partial(self._scheduler.look, name))
        is_ours = was_begun and node.is_drained and node.reason == _reason(verdict)
        if is_ours and (why or self._settings.dry_run):
            return record("drained", "")
        if not why and (yield from calling(partial(self._is_marked_wrong, verdict.id))):
            why = "the verdict is marked wrong"
        # Again, since a silence or a revision may have come during those calls.
        if why := why or node.objection or self._objection(verdict, name):
            return record("held", why)
        if node.is_drained and not is_ours:
            # Settled, so that it stays in service once a person has resumed it.
            return record("drained", "it already was")
        if self._settings.dry_run or not self._scheduler:
            return record("dry_run", self._rehearse(name))
        if not was_begun:
            if not admit(self._memory, self._settings):
                return record("held", "the breaker has tripped")
            record("begun", "")
        result = yield from calling(partial(self._scheduler.drain, node, _reason(verdict)))
        return record("drained", result)

    def _rehearse(self, node: str) -> str:
        since_ms = self._memory.now_ms() - 60_000 * self._settings.window_minutes
        drains = self._memory.all(Drain).values()
        nodes = {d.node for d in drains if d.outcome == "dry_run" and d.at_ms > since_ms}
        is_over = len(nodes | {node}) > self._settings.most_nodes
        return "the breaker would have tripped" if is_over else ""

    def _record(self, verdict: Verdict, node: str, outcome: Any, why: str) -> None:
        memory, key = self._memory, f"{verdict.id}/{node}"
        last = memory.all(Drain).get(key)
        memory.put(key, Drain(verdict.id, verdict.revision, node, outcome, why, memory.now_ms()))
        if not last or (last.outcome, last.why) != (outcome, why):
            incident = verdict.caused_by or verdict.id
            memory.audit(kind="drain", outcome=outcome, incident=incident, target=node, detail=why)


def _nodes(verdict: Verdict) -> set[str | None]:
    return {culprit.node for culprit in verdict.culprits}
