"""Brings one receiver's pages into line with the incidents, a request at a time.

It compares what is so with what was sent. Revisions that come while a service is down therefore
make one request, and a verdict that is delivered again makes none.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from gpusleuth.act.errands import Backoff, Steps, calling
from gpusleuth.act.incidents import Incident, Incidents
from gpusleuth.act.memory import Memory
from gpusleuth.act.page import Page
from gpusleuth.act.receivers.interface import Receiver
from gpusleuth.act.records import Sent
from gpusleuth.act.settings import ActSettings
from gpusleuth.act.web import RefusedError, UnavailableError
from gpusleuth.schemas.errors import UserError

_LOOK_EVERY_S = 0.5
# In order of urgency.
_CHANGES = ("opened", "closed", "updated", "refreshed")


class _Due(NamedTuple):
    change: str
    page: Page
    sent: Sent | None

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.page.key, self.change, self.page.detail


class Pager:
    def __init__(
        self,
        name: str,
        receiver: Receiver,
        memory: Memory,
        incidents: Incidents,
        settings: ActSettings,
    ) -> None:
        self.name, self._receiver = name, receiver
        self._memory, self._incidents, self._settings = memory, incidents, settings
        self.backoff = Backoff(memory.now_ms)
        self._idle = Backoff(memory.now_ms)
        # Not saved, so that a restart with a mended configuration tries them again.
        self._refused: set[tuple[str, str, str]] = set()
        self._failed_ms: dict[str, int] = {}
        self.waiting = 0

    def steps(self) -> Steps[None]:
        while True:
            if self.backoff.is_resting or self._idle.is_resting or not (due := self._next()):
                yield None
            else:
                yield from self._send(due)

    def _next(self) -> _Due | None:
        every = list(self._differences())
        self._refused &= {due.identity for due in every}
        every = [due for due in every if due.identity not in self._refused]
        self.waiting = sum(due.change != "refreshed" for due in every)
        if not every:
            self._failed_ms.clear()
            self._idle.note_success(_LOOK_EVERY_S)
        return min(every, key=self._urgency, default=None)

    def _urgency(self, due: _Due) -> tuple[int, int, bool, int]:
        """One that has failed goes to the back, in case the service chokes on it alone."""
        return (
            self._failed_ms.get(due.page.key, 0),
            _CHANGES.index(due.change),
            due.page.incident.severity != "critical",
            due.sent.sent_ms if due.sent else due.page.incident.last_ms,
        )

    def _differences(self) -> Iterator[_Due]:
        now_ms, settings, paged = self._memory.now_ms(), self._settings, set()
        own = [sent for sent in self._memory.all(Sent).values() if sent.receiver == self.name]
        for sent in sorted(own, key=lambda sent: (sent.opened_ms, sent.anchor)):
            if incident := self._incidents.of_verdict(sent.anchor):
                merged = "merged into another page" if incident.id in paged else None
                paged.add(incident.id)
                page = Page(sent.anchor, incident, incident.why_closed(now_ms, settings) or merged)
                if change := self._change_to(sent, page, now_ms):
                    yield _Due(change, page, sent)
        taken = {sent.anchor for sent in own}
        for incident in self._incidents.by_id().values():
            if incident.id not in paged and self._is_wanted(incident, now_ms):
                # A job's verdict can lose its cause, so its own id is the surer anchor.
                page = Page(incident.lead.id, incident)
                if page.key not in taken and self._receiver.reaches(page):
                    yield _Due("opened", page, None)

    def _change_to(self, sent: Sent, page: Page, now_ms: int) -> str | None:
        receiver = self._receiver
        if page.ending:
            return "closed"
        if page.gist != sent.gist or (receiver.updates_quietly and page.detail != sent.detail):
            return "updated"
        is_fading = receiver.refresh_s and now_ms - sent.sent_ms >= 1000 * receiver.refresh_s
        return "refreshed" if is_fading else None

    def _is_wanted(self, incident: Incident, now_ms: int) -> bool:
        return (
            not incident.why_closed(now_ms, self._settings)
            and incident.is_ripe(now_ms, self._settings)
            and self.name in incident.receivers(self._settings)
            and not (incident.nodes and all(map(self._memory.is_silenced, incident.nodes)))
        )

    def _send(self, due: _Due) -> Steps[None]:
        (change, page, sent), memory = due, self._memory
        key = f"{self.name}/{page.key}"
        audit = partial(memory.audit, kind="page", target=self.name, incident=page.incident.id)
        try:
            handle = yield from calling(
                partial(self._receiver.send, page, sent.handle if sent else {})
            )
        except RefusedError as error:
            self._refused.add(due.identity)
            self.backoff.note_success(self._receiver.pause_s)
            audit(outcome="failed", detail=str(error))
            if page.ending:
                memory.drop(Sent, key)
            return
        except UserError as error:  # a secret's file may be in mid-rotation, too
            if self.backoff.problem is None:
                audit(outcome="delayed", detail=str(error))
            self._failed_ms[page.key] = memory.now_ms()
            asked_s = error.retry_after_s if isinstance(error, UnavailableError) else 0
            self.backoff.note_failure(error, asked_s)
            return
        self.backoff.note_success(self._receiver.pause_s)
        self._failed_ms.pop(page.key, None)
        now_ms = memory.now_ms()
        if page.ending:
            memory.drop(Sent, key)
        else:
            opened_ms = sent.opened_ms if sent else now_ms
            now_sent = Sent(self.name, page.key, opened_ms, now_ms, page.gist, page.detail, handle)
            memory.put(key, now_sent)
        if change != "refreshed":
            audit(outcome=change, detail=page.ending or page.title)
