"""All that `act` decides, with no Kafka: verdicts in, and errands that page, drain and audit."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpusleuth.act.auditor import Auditor
from gpusleuth.act.breaker import notices
from gpusleuth.act.drainer import Drainer
from gpusleuth.act.errands import Errand, Launcher
from gpusleuth.act.incidents import Incidents
from gpusleuth.act.memory import Memory
from gpusleuth.act.pager import Pager
from gpusleuth.act.receivers.interface import Receiver
from gpusleuth.act.records import Duty, Entry
from gpusleuth.act.schedulers.interface import Scheduler
from gpusleuth.act.settings import ActSettings
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.schemas.vitals import Metric
from gpusleuth.sql.requests import Audit

log = logging.getLogger(__name__)

_FORGET_EVERY_MS, _REPORT_EVERY_MS = 600_000, 60_000
# Counters that alerts watch start at 0, since a rise from nothing cannot be seen.
_WATCHED = [("page", "failed"), ("drain", "failed"), ("verdict", "unreadable")]


class World(NamedTuple):
    receivers: Mapping[str, Receiver]
    scheduler: Scheduler | None
    is_marked_wrong: Callable[[str], bool]
    store_audit: Callable[[Audit], None]


class Desk:
    def __init__(self, cluster: str, settings: ActSettings, memory: Memory, world: World) -> None:
        self._cluster, self._settings, self._memory = cluster, settings, memory
        incidents = self._incidents = Incidents(memory, settings)
        self._pagers = [
            Pager(name, receiver, memory, incidents, settings)
            for name, receiver in world.receivers.items()
        ]
        self._drainer = Drainer(
            world.scheduler, world.is_marked_wrong, memory, incidents, settings.drain
        )
        self._auditor = Auditor(world.store_audit, memory, cluster)
        self._paging = [Errand(pager.steps()) for pager in self._pagers]
        self._errands = [
            Errand(self._drainer.steps()),
            *self._paging,
            Errand(self._auditor.steps()),
        ]
        self._strangers: set[str] = set()
        self._forgot_ms = self._reported_ms = 0
        draining = "dry run" if settings.drain.dry_run else f"through {settings.drain.scheduler}"
        self.setup = f"receivers: {', '.join(settings.receivers) or 'none'}; draining: {draining}"

    def report_for_duty(self) -> None:
        self._reported_ms = self._memory.now_ms()
        self._memory.put("", Duty(self._reported_ms, self.setup))

    def take(self, verdict: Verdict) -> None:
        if verdict.cluster == self._cluster:
            self._incidents.take(verdict)
        elif verdict.cluster not in self._strangers and not verdict.replayed:
            self._strangers.add(verdict.cluster)
            log.warning(
                "ignoring the cluster %r: this act is for %r", verdict.cluster, self._cluster
            )

    def decide(self) -> None:
        """Save the memory next, and only then call `launch`."""
        for notice in notices(self._memory, self._settings.drain, self._cluster):
            self._incidents.take(notice)
        now_ms = self._memory.now_ms()
        if now_ms - self._reported_ms >= _REPORT_EVERY_MS:
            self.report_for_duty()
        if now_ms - self._forgot_ms >= _FORGET_EVERY_MS:
            self._forgot_ms = now_ms
            self._incidents.forget_the_past()
        for errand in self._errands:
            errand.advance()

    def launch(self, launcher: Launcher) -> None:
        for errand in self._errands:
            errand.launch(launcher)

    def collect_pages(self) -> bool:
        """Records the requests that have returned, and says whether any is still under way."""
        for errand in self._paging:
            if errand.is_busy:
                errand.advance()
        return any(errand.is_busy for errand in self._paging)

    @property
    def is_busy(self) -> bool:
        return any(errand.is_busy for errand in self._errands)

    def metrics(self) -> Iterator[Metric]:
        memory = self._memory
        is_tripped = memory.breaker.tripped_ms is not None
        yield Metric("act_breaker_tripped", "Whether draining waits for a reset.", is_tripped)
        yield Metric("act_audit_waiting", "Entries yet to be stored.", len(memory.all(Entry)))
        is_up = self._drainer.backoff.problem is None
        yield Metric("act_drainer_up", "Whether the last drain got its answers.", is_up)
        for pager in self._pagers:
            labels, is_up = {"receiver": pager.name}, pager.backoff.problem is None
            yield Metric("act_receiver_up", "Whether it took the last request.", is_up, labels)
            yield Metric("act_pages_waiting", "Changes yet to be sent.", pager.waiting, labels)
        for (kind, outcome), count in (dict.fromkeys(_WATCHED, 0) | memory.audited).items():
            labels = {"kind": kind, "outcome": outcome}
            yield Metric("act_actions_total", "Audit entries made.", count, labels, "counter")
