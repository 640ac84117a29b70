"""The life of `act`: standing by, taking turns of reading, deciding, saving and doing, stopping."""

import logging
import threading
import time
from contextlib import suppress

from gpusleuth.act.desk import Desk, World
from gpusleuth.act.errands import on_a_thread
from gpusleuth.act.feed import Feed
from gpusleuth.act.journal import Journal
from gpusleuth.act.memory import Memory
from gpusleuth.act.receivers import open_receiver
from gpusleuth.act.schedulers import open_scheduler
from gpusleuth.act.settings import ActSettings
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.schemas.vitals import Metric, Vitals
from gpusleuth.sql.reader import Reader
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.outage import InterruptedWork
from gpusleuth.stream_jobs.provisioning import ensure_topics
from gpusleuth.stream_jobs.settings import StreamSettings

log = logging.getLogger(__name__)

_IDLE_S, _BUSY_S = 0.25, 0.02
_FINISH_S, _LEAVE_S = 6.0, 2.0
_UNHEALTHY_AFTER_S = 120


class Service:
    def __init__(
        self,
        cluster: str,
        settings: ActSettings,
        kafka: KafkaSettings,
        stream: StreamSettings,
        reader: Reader,
    ) -> None:
        self._cluster, self._settings, self._stream = cluster, settings, stream
        self._world = World(
            {name: open_receiver(name, each) for name, each in settings.receivers.items()},
            open_scheduler(settings.drain),
            lambda id: bool(reader.named("marked_wrong", {"incidents": [id]})),
            reader.write,
        )
        self._broker = Broker(kafka, self._permit)
        self._stop_at: float | None = None
        self._turned_at = time.monotonic()
        self._has_started = False
        self._metrics: list[Metric] = []

    def stop(self) -> None:
        """Requests under way get a few seconds, so that they are recorded and not sent again."""
        self._stop_at = self._stop_at or time.monotonic() + _FINISH_S

    def run(self) -> None:
        with suppress(InterruptedWork):
            ensure_topics(self._broker, self._stream, ("verdicts", "schemas", "actions"))
            feed = Feed(self._broker, self._cluster, self._stream.session_timeout_seconds)
            self._has_started = True
            try:
                while not self._stop_at:
                    feed.wait(_IDLE_S)
                    self._turned_at, self._metrics = time.monotonic(), []
                    if feed.term:
                        self._serve_term(feed)
            finally:
                leaving = threading.Thread(target=feed.close, daemon=True)
                leaving.start()
                leaving.join(_LEAVE_S)
        log.info("act stopped")

    def _serve_term(self, feed: Feed) -> None:
        term, memory = feed.term, Memory()
        journal = Journal(self._broker, self._cluster, memory)
        desk = Desk(self._cluster, self._settings, memory, self._world)
        journal.load()
        # The controls refuse a cluster until Kafka has this, and a backlog may take long to read.
        desk.report_for_duty()
        journal.save()
        log.info("act ready: cluster %s; %s", self._cluster, desk.setup)
        while feed.term == term and not self._stop_at:
            journal.load()
            for read in feed.read():
                if isinstance(read, Verdict):
                    desk.take(read)
                else:
                    memory.audit(kind="verdict", outcome="unreadable", detail=str(read))
            desk.decide()
            journal.save()
            feed.commit()
            feed.wait(0)  # saving may have waited out an outage, in which another took over
            if feed.term == term:
                desk.launch(on_a_thread)
            self._turned_at, self._metrics = time.monotonic(), list(desk.metrics())
            feed.wait(_BUSY_S if desk.is_busy else _IDLE_S)
        finish_by = self._stop_at or time.monotonic() + _FINISH_S
        while desk.collect_pages() and time.monotonic() < finish_by - 1:
            time.sleep(_BUSY_S)
        journal.save()

    def _permit(self) -> None:
        if self._stop_at and time.monotonic() > self._stop_at:
            raise InterruptedWork

    def vitals(self) -> Vitals:
        """Any thread may ask. A restart would not mend an outage, so that is only unready."""
        idle_s, outage = time.monotonic() - self._turned_at, self._broker.outage.problem
        metrics = [
            Metric("act_active", "Whether it is this process's turn.", bool(self._metrics)),
            Metric("act_idle_seconds", "Time since the work last went round.", idle_s),
            *self._metrics,
        ]
        is_stuck = idle_s > _UNHEALTHY_AFTER_S and not outage
        unready = outage or (None if self._has_started else "it is starting")
        return Vitals(metrics, f"no work for {idle_s:.0f} seconds" if is_stuck else None, unready)
