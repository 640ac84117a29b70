"""What a person does to a running `act`. It goes through Kafka, and so holds across restarts."""

import secrets
from datetime import UTC, datetime
from typing import Any

from gpusleuth.act.incidents import Incident, Incidents
from gpusleuth.act.journal import Journal
from gpusleuth.act.memory import Memory
from gpusleuth.act.page import Page
from gpusleuth.act.records import Breaker, Dismissal, Duty, Heard, Sent, Silence
from gpusleuth.act.settings import ActSettings, is_among
from gpusleuth.report.text import utc_time
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.schemas.verdict import Action, Verdict
from gpusleuth.stream_jobs.broker import impatient_broker

_LONGEST_SILENCE_MS = 90 * 86_400_000
_LONGEST_TEXT = 2000


class Controls:
    def __init__(
        self, kafka: KafkaSettings, cluster: str, settings: ActSettings, user: str
    ) -> None:
        broker, self._user = impatient_broker(kafka), user
        broker.require_topic("actions", created_by="act")
        self.memory = Memory()
        self._journal = Journal(broker, cluster, self.memory)
        self._journal.load()
        self._cluster, self._settings = cluster, settings
        self._incidents = Incidents(self.memory, settings)
        # A silence under a mistyped name would protect nothing.
        if not self.memory.all(Duty):
            raise UserError(
                f"no act has run for the cluster {cluster}; check the key `cluster`,"
                " or wait for the line `act ready`"
            )

    def status(self) -> dict[str, Any]:
        memory, now_ms = self.memory, self.memory.now_ms()
        duty, tripped_ms = memory.all(Duty)[""], memory.breaker.tripped_ms
        told: dict[str, list[str]] = {}
        for sent in memory.all(Sent).values():
            if incident := self._incidents.of_verdict(sent.anchor):
                told.setdefault(incident.id, []).append(sent.receiver)
        return {
            "cluster": self._cluster,
            "last_seen_at": utc_time(duty.seen_ms),
            "setup": duty.setup,
            "breaker_tripped_at": tripped_ms and utc_time(tripped_ms),
            "silences": [
                {"id": id, "nodes": each.nodes, "until": utc_time(each.until_ms)}
                | {"by": each.by, "reason": each.reason}
                for id, each in memory.silences().items()
            ],
            "incidents": [
                {"id": id, "title": Page(id, each).title, "paged": told.get(id, [])}
                | {"drain": Page(id, each).facts.get("drain")}
                for id, each in self._incidents.by_id().items()
                if id in told or not each.why_closed(now_ms, self._settings)
            ],
        }

    def close(self, id: str, reason: str) -> None:
        if not (incident := self._incidents.of_verdict(id)):
            raise UserError(f"no incident has the id {id!r}; `gpusleuth act status` lists them")
        self.memory.put(incident.id, Dismissal(self._user))
        self._save(kind="verdict", outcome="dismissed", incident=incident.id, detail=reason)

    def silence(self, nodes: str, lasts_ms: int, reason: str) -> str:
        """Returns its id."""
        if not 0 < lasts_ms <= _LONGEST_SILENCE_MS:
            raise UserError("a silence lasts at most 90 days, and more than nothing")
        if max(len(nodes), len(reason)) > _LONGEST_TEXT:
            raise UserError(f"the nodes and the reason may each have {_LONGEST_TEXT} characters")
        try:
            is_among("", nodes)
        except ValueError as error:
            raise UserError(f"{nodes!r}: {error}") from error
        id, reason = secrets.token_hex(4), _encodable(reason)
        self.memory.put(id, Silence(nodes, self.memory.now_ms() + lasts_ms, reason, self._user))
        self._save(kind="silence", outcome="set", target=nodes, detail=reason)
        return id

    def unsilence(self, id: str) -> None:
        if not (silence := self.memory.silences().get(id)):
            raise UserError(f"no silence has the id {id!r}; `gpusleuth act status` lists them")
        self.memory.drop(Silence, id)
        self._save(kind="silence", outcome="lifted", target=silence.nodes)

    def reset(self, reason: str) -> bool:
        """False if it had not tripped."""
        if self.memory.breaker.tripped_ms is None:
            return False
        self.memory.put("", Breaker())
        self._save(kind="breaker", outcome="reset", detail=reason)
        return True

    def _save(self, **entry: str) -> None:
        self.memory.audit(by=self._user, **entry)
        self._journal.save()


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def trial_page(cluster: str, user: str) -> Page:
    verdict = Verdict(
        id=f"test-{secrets.token_hex(4)}",
        pattern="test",
        severity="warning",
        confidence="high",
        cluster=cluster,
        owner=user,
        updated_at=datetime.now(UTC),
        summary=f"{user} is trying this receiver",
        action=Action("none", False, "Nothing is wrong."),
    )
    return Page(verdict.id, Incident(verdict.id, [Heard(verdict, 0, 0, True)], []))
