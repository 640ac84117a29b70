"""The tick: read every source, send one batch, and save positions once it is safe."""

import logging
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from itertools import count, takewhile
from queue import Empty, SimpleQueue
from typing import Protocol

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.vitals import Metric
from gpusleuth.shippers.live.footprint import return_free_memory
from gpusleuth.shippers.live.source import Health, Source, now_ms
from gpusleuth.shippers.live.state import Positions

log = logging.getLogger(__name__)

BLOCKED_AFTER_S = 30.0
STOP_WITHIN_S = 5.0
_LAST_READ_S = 1.0
_TICKS_A_TRIM = 10


class Sink(Protocol):
    """The outbox, or the engine itself on one machine."""

    def send(self, chunks: Iterable[Chunk], watermark_ms: int, *, final: bool = False) -> None: ...
    def flush(self) -> object: ...


class _OutOfTime(BaseException):
    """Raised by the timer that a stop signal starts, wherever the loop is waiting."""


class _Reader:
    """A source on a daemon thread, which a read that never returns cannot keep from exiting."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._requests: SimpleQueue[Future[list[Chunk]]] = SimpleQueue()
        self._reading: Future[list[Chunk]] | None = None
        self._started = 0.0
        self._blocked = Health(source.node)
        self._crashed = Health(source.node)
        threading.Thread(target=self._serve, name=source.name, daemon=True).start()

    def start(self) -> list[Future[list[Chunk]]]:
        """Starts a read unless one is under way, and returns what is worth waiting for."""
        if self._reading is not None:
            return []
        self._reading, self._started = Future(), time.monotonic()
        self._requests.put(self._reading)
        return [self._reading]

    def under_way(self) -> list[Future[list[Chunk]]]:
        return [self._reading] if self._reading else []

    def take(self) -> tuple[list[Chunk], bool]:
        """What there is to send, and whether the read has ended."""
        if self._reading is not None and self._reading.done():
            chunks, self._reading = self._reading.result(), None
            self._blocked.fine(self.source.name)
            return self._blocked.changes() + chunks, True
        if time.monotonic() - self._started > BLOCKED_AFTER_S:
            self._blocked.trouble(self.source.name, "a read does not return; is a mount hung?")
        return self._blocked.changes(), False

    def metrics(self) -> Iterator[Metric]:
        source, labels = self.source, {"source": self.source.name}
        states = (self._blocked.state, self._crashed.state, source.health.state)
        now = next((state for state in states if state != "ok"), "ok")
        for state in ("ok", "missing", "failing"):
            yield Metric(
                "ship_source_state", "1 for its state.", state == now, labels | {"state": state}
            )
        lost, unread = source.health.dropped, source.backlog_bytes
        yield Metric("ship_source_dropped_total", "Records lost unread.", lost, labels, "counter")
        yield Metric("ship_source_backlog_bytes", "Bytes of logs yet to read.", unread, labels)

    def _serve(self) -> None:
        while True:
            self._requests.get().set_result(self._read())

    def _read(self) -> list[Chunk]:
        try:
            chunks = self.source.read()
            self._crashed.fine(self.source.name)
        except Exception as error:  # one source's fault must not silence the node
            self._crashed.trouble(self.source.name, f"{type(error).__name__}: {error}")
            return self._crashed.changes()  # without the source's own first "ok"
        return self._crashed.changes() + self.source.health.changes() + chunks


class Shipper:
    def __init__(
        self, sources: Sequence[Source], state: Positions, sink: Sink, tick_s: float
    ) -> None:
        self._readers = [_Reader(source) for source in sources]
        self._positions = {source.name: source.position(delivered=False) for source in sources}
        self._state = state
        self._sink = sink
        self._tick_s = tick_s
        self._stop_signals: SimpleQueue[None] = SimpleQueue()  # safe in a handler, unlike Event
        self._stopping = False
        self._ids_given = {source.name: 0 for source in sources}

    def metrics(self) -> list[Metric]:
        """Any thread may ask."""
        return [metric for reader in self._readers for metric in reader.metrics()]

    def tick(self, *, final: bool = False, patience_s: float = 0) -> None:
        """Returns once the sink has the batch. Until then the sources wait where they are.

        With `patience_s`, every read gets that long, also one that an earlier tick began.
        """
        watermark_ms = now_ms()
        readings = [reading for reader in self._readers for reading in reader.start()]
        if patience_s:
            wait([each for reader in self._readers for each in reader.under_way()], patience_s)
        else:
            wait(readings, _LAST_READ_S if final else self._tick_s / 2)
        chunks: list[Chunk] = []
        delivered = {}
        ids_given = dict(self._ids_given)
        for reader in self._readers:
            taken, ended = reader.take()
            chunks += taken
            if ended:
                source = reader.source
                self._positions[source.name] = source.position(delivered=False)
                delivered[source.name] = source.position(delivered=True)
                ids_given[source.name] = source.ids_given
        if ids_given == self._ids_given:
            self._state.save(self._positions)
        else:
            self._state.save_durably(self._positions)
            self._ids_given = ids_given
        self._sink.send(chunks, watermark_ms, final=final)
        self._sink.flush()
        self._positions |= delivered  # reaches the disk with the next tick

    def run(self) -> None:
        """Ticks until SIGTERM or SIGINT, and then once more."""
        signal.signal(signal.SIGALRM, self._give_up)
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGINT, self._stop)
        names = ", ".join(reader.source.name for reader in self._readers)
        log.info("shipping %s", names or "heartbeats only")
        try:
            due = time.monotonic()
            for number in takewhile(lambda _: not self._stopping, count()):
                self.tick()
                if number % _TICKS_A_TRIM == 0:
                    return_free_memory()
                due = max(due + self._tick_s, time.monotonic())
                with suppress(Empty):
                    self._stop_signals.get(timeout=max(0, due - time.monotonic()))
            for reader in self._readers:
                reader.source.wind_down()
            self.tick(final=True)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except _OutOfTime:
            log.warning("stopping without Kafka's answer; the next start sends those lines again")
        finally:
            self.close()

    def close(self) -> None:
        for reader in self._readers:
            reader.source.close()
        self._state.save(self._positions)

    def _stop(self, *_: object) -> None:
        if not self._stopping:
            self._stopping = True
            signal.setitimer(signal.ITIMER_REAL, STOP_WITHIN_S)
            self._stop_signals.put(None)

    def _give_up(self, *_: object) -> None:
        raise _OutOfTime
