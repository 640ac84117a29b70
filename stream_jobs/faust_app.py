"""The Faust app: two agents, and membership of the consumer group.

This is the only module that knows Faust, and the only one that reaches past its public API.
"""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any, Protocol, cast

import faust
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from aiokafka.record._crecords import default_records
from faust.app.base import BootStrategy
from faust.auth import Credentials, SASLCredentials, SSLCredentials
from faust.tables.manager import TableManager
from faust.transport.utils import DefaultSchedulingStrategy
from faust.types import TP
from mode.threads import WorkerThread

from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.schemas.zstd import zstd
from gpusleuth.stream_jobs.records import Partition, Record
from gpusleuth.stream_jobs.settings import StreamSettings

_POLL_RECORDS = 500
_QUEUED_POLLS = 4
# Of one partition, compressed. A turn of a backlog then holds few partitions and much of each, and
# the node stage has a fixed cost for each partition of each turn.
_FETCH_BYTES = 4 << 20
_TURN_BYTES, _BUSY_BYTES = 32 << 20, 200_000
# How long an agent lets messages gather. ClickHouse and polars want few, large calls.
_GATHER_SECONDS = {"telemetry": 0.5, "findings": 0.05}
_TIMES_LONGER_WHEN_BUSY, _FETCH_SECONDS = 4, 0.02
_COMMIT_SECONDS = 2.0
# A subclass would otherwise log Faust's chatter under this module's name.
_FAUST_LOG = logging.getLogger("faust")

# aiokafka's own goes through a stream, and then copies the result.
default_records.zstd_decode = zstd.decompress


class Listener(Protocol):
    async def on_assigned(self, partitions: list[Partition]) -> None: ...
    async def on_revoked(self) -> None: ...
    async def on_records(self, records: list[Record]) -> None: ...


class _WholePolls(DefaultSchedulingStrategy):
    """Makes one Faust event of a topic's poll: an event costs more than decoding a batch does."""

    def iterate(self, records: Mapping[TP, list[Any]]) -> Iterator[tuple[TP, Any]]:
        polls: dict[str, list[Record]] = {}
        carriers = {}
        for tp, messages in records.items():
            partition = Partition(tp.topic, tp.partition)
            for message in messages:
                polls.setdefault(tp.topic, []).append(
                    Record(
                        partition,
                        message.offset,
                        message.timestamp or 0,
                        message.key,
                        message.value or b"",
                    )
                )
                carriers[tp.topic] = tp, message
        for topic, (tp, carrier) in carriers.items():
            carrier.value = polls[topic]
            yield tp, carrier


class _Undecoded(faust.Schema):  # type: ignore[type-arg]
    def loads_key(self, app: Any, message: Any, **_: Any) -> None:
        return None

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class _NoTables(TableManager):
    logger = _FAUST_LOG

    async def on_start(self) -> None:
        """Faust's own first waits a second for tables to be declared."""
        await self._update_channels()
        await self.recovery.start()


class _QuietThread(WorkerThread):
    def run(self) -> None:
        with contextlib.suppress(Exception, asyncio.CancelledError):
            super().run()


class _ConsumerOnly(BootStrategy):
    enable_kafka_producer = False  # outputs go through confluent-kafka
    enable_web = False


class _App(faust.App):
    logger = _FAUST_LOG
    BootStrategy = _ConsumerOnly

    def _create_directories(self) -> None:
        """It has no tables to keep."""


def _before_last_partition(records: list[Record]) -> int:
    """Where to end a turn of a backlog, so that one partition's fetch is not judged in two."""
    last = records[-1].partition
    others = (at for at in range(len(records), 0, -1) if records[at - 1].partition != last)
    return next(others, len(records))


async def _gathered(stream: Any, seconds: float) -> AsyncIterator[list[Record]]:
    """Joins polls. While it waits, the short queue also keeps Faust from fetching in dribbles."""
    records: list[Record] = []
    size, began, queue = 0, 0.0, stream.channel.queue

    def is_enough() -> bool:
        patience = seconds * (_TIMES_LONGER_WHEN_BUSY if size > _BUSY_BYTES else 1)
        return size >= _TURN_BYTES or (queue.empty() and time.monotonic() - began >= patience)

    async for poll in stream:
        began = began if records else time.monotonic()
        records += poll
        size += sum(len(record.value) for record in poll)
        while queue.empty() and not is_enough():
            await asyncio.sleep(seconds if len(poll) < _POLL_RECORDS // 10 else _FETCH_SECONDS)
        if is_enough():
            cut = len(records) if queue.empty() else _before_last_partition(records)
            turn, records = records[:cut], records[cut:]
            size, began = sum(len(record.value) for record in records), time.monotonic()
            yield turn


def _credentials(kafka: KafkaSettings) -> Credentials | None:
    context = kafka.tls.context("kafka.tls") if kafka.tls else None
    if sasl := kafka.sasl:
        password = sasl.password.reveal("kafka.sasl.password")
        return SASLCredentials(
            username=sasl.username, password=password, mechanism=sasl.mechanism, ssl_context=context
        )
    return SSLCredentials(context) if context else None


class FaustApp:
    """One run of the app. Create it inside the event loop."""

    def __init__(self, kafka: KafkaSettings, stream: StreamSettings, listener: Listener) -> None:
        session = stream.session_timeout_seconds
        app = _App(
            kafka.topic("stream"),
            loop=asyncio.get_running_loop(),
            broker=[f"kafka://{address.strip()}" for address in kafka.brokers.split(",")],
            broker_credentials=_credentials(kafka),
            broker_client_id=f"gpusleuth-{socket.gethostname()}-{os.getpid()}",
            broker_session_timeout=session,
            broker_heartbeat_interval=min(1.0, session / 4),
            broker_request_timeout=max(40.0, session + 10),
            broker_rebalance_timeout=30.0,
            # A worker that waits for a sink keeps its partitions, however long that takes.
            broker_max_poll_interval=1e9,
            broker_max_poll_records=_POLL_RECORDS,
            consumer_max_fetch_size=_FETCH_BYTES,
            stream_buffer_maxsize=_QUEUED_POLLS,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            table_standby_replicas=0,  # selects round-robin assignment
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
            ConsumerScheduler=_WholePolls,
            TableManager=_NoTables,
        )
        self._app = cast(Any, app)
        self._listener = listener
        self._failure: BaseException | None = None
        self._generation: int | None = None
        for name, seconds in _GATHER_SECONDS.items():
            # No acks: Faust's commits can pass unprocessed messages, so `commit` is used instead.
            topic = self._app.topic(kafka.topic(name), schema=_Undecoded(), acks=False)
            self._app.agent(topic, name=name)(self._agent(seconds))
        self._app.on_partitions_assigned.connect(self._on_assigned)
        self._app.on_partitions_revoked.connect(self._on_revoked)
        consumer = self._app.consumer
        # A full queue already blocks the fetcher, and Faust can forget a partition it paused.
        consumer.on_buffer_full = lambda _: None
        # Its thread would print tracebacks: of a failure, which `check` reports, and of being
        # stopped while the broker is down.
        consumer._thread.on_crash = lambda *_: None
        consumer._thread.Worker = _QuietThread

    def _agent(self, gather_seconds: float) -> Callable[[Any], Awaitable[None]]:
        async def agent(stream: Any) -> None:
            try:
                async for records in _gathered(stream, gather_seconds):
                    await self._listener.on_records(records)
            except Exception as error:
                self._failure = error

        return agent

    async def _on_assigned(self, _: object, assigned: set[TP], **__: object) -> None:
        self._generation = self._app.consumer_generation_id
        await self._listener.on_assigned(sorted(Partition(*tp) for tp in assigned))

    async def _on_revoked(self, *_: object, **__: object) -> None:
        await self._listener.on_revoked()

    def start(self) -> None:
        self._starting = asyncio.create_task(self._app.start())

    async def stop(self) -> None:
        """Leaves the group. With the broker down this can take long."""
        if not self._starting.done():
            self._starting.cancel()
        await self._app.stop()

    async def check(self) -> None:
        """Raises what has stopped the app. Faust would idle on, or retry for ever."""
        if self._starting.done():
            self._starting.result()
        thread = self._app.consumer._thread
        if failure := self._failure or self._app.crash_reason or thread.crash_reason:
            raise failure
        if coordinator := self._client and self._client._coordinator:

            async def check_errors() -> None:
                coordinator.check_errors()

            await asyncio.wrap_future(self._in_client_thread(check_errors()))

    @property
    def is_consuming(self) -> bool:
        return not self._app.rebalancing

    @property
    def _client(self) -> Any:
        return self._app.consumer._thread._consumer

    def _in_client_thread(self, call: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(call, self._app.consumer._thread.thread_loop)

    # The worker's thread calls the rest.

    def is_member(self) -> bool:
        """False from the moment the broker says that the group has moved on without us."""
        return bool(self._client._coordinator.generation == self._generation)

    def log_end(self, partition: Partition) -> int | None:
        try:
            end: int | None = self._client.highwater(TopicPartition(*partition))
        except AssertionError:  # aiokafka's way to say that a rebalance has taken it
            return None
        return end

    def commit(self, offsets: Mapping[Partition, int]) -> None:
        """May fail silently: checkpoints decide where to resume, and this only saves reading."""
        positions = {TopicPartition(*partition): offset for partition, offset in offsets.items()}
        pending = self._in_client_thread(self._client.commit(positions))
        with contextlib.suppress(KafkaError, TimeoutError, CancelledError):
            pending.result(_COMMIT_SECONDS)
        pending.cancel()
