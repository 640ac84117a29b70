"""The blocking half of the worker: its connections, and the assignment that it is working on."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.sql.errors import StoreUnavailableError
from gpusleuth.sql.reader import Reader
from gpusleuth.sql.settings import StoreSettings
from gpusleuth.sql.store import Store, open_store
from gpusleuth.stream_jobs.assignment import AnyStage, Assignment, Group
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.outage import Outage, Permit
from gpusleuth.stream_jobs.provisioning import WORKER_TOPICS, ensure_topics
from gpusleuth.stream_jobs.records import Partition
from gpusleuth.stream_jobs.schema_directory import SchemaDirectory
from gpusleuth.stream_jobs.settings import StreamSettings
from gpusleuth.stream_jobs.stages import FindingsStage, Services, TelemetryStage
from gpusleuth.stream_jobs.tally import Tally
from gpusleuth.stream_jobs.tuning import return_unused_memory

log = logging.getLogger(__name__)

_PULSE_SECONDS = 2.0
_TRIM_SECONDS = 30.0


class Pipeline:
    """Use it from one thread. `permit` interrupts whatever that thread is waiting for."""

    def __init__(
        self,
        kafka: KafkaSettings,
        store: StoreSettings,
        stream: StreamSettings,
        detect: DetectSettings,
        permit: Permit,
    ) -> None:
        self._kafka = kafka
        self._store_settings = store
        self._stream = stream
        self._detect = detect
        self._permit = permit
        self._broker = Broker(kafka, permit)
        self._store: Store | None = None
        self._stages: dict[str, AnyStage] = {}
        self._store_outage = Outage(f"ClickHouse at {store.label}", StoreUnavailableError)
        self._pulsed_at = -_PULSE_SECONDS
        self._trimmed_at = time.monotonic()
        self.tally = Tally()

    @property
    def outage(self) -> str | None:
        """What the work waits for. Any thread may ask."""
        return self._broker.outage.problem or self._store_outage.problem

    def open(self) -> None:
        outage = self._store_outage
        insist: Callable[[Callable[[], None]], None] = partial(outage.outlast, permit=self._permit)
        # Topics first: shippers can then send while the store is still down.
        ensure_topics(self._broker, self._stream, WORKER_TOPICS)
        schemas = SchemaDirectory(self._broker)
        schemas.publish("NodeBatch", "FindingBatch", "Verdict")
        self._store = outage.outlast(self._migrated_store, self._permit)
        reader = Reader(self._store_settings)
        services = Services(
            self._broker, schemas, self._store, reader, insist, self._detect, self.tally
        )
        self._stages = {
            self._kafka.topic("telemetry"): TelemetryStage(services),
            self._kafka.topic("findings"): FindingsStage(services),
        }

    def _migrated_store(self) -> Store:
        self._store = self._store or open_store(self._store_settings)
        self._store.migrate()
        return self._store

    def take_over(self, partitions: Sequence[Partition], group: Group) -> Assignment:
        seconds = self._stream.checkpoint_seconds
        assignment = Assignment(
            partitions, self._stages, self._broker, group, seconds, self.pulse, self.tally
        )
        log.info("worker ready: %s", " ".join(map(str, partitions)) or "standing by, no partitions")
        return assignment

    def await_broker(self) -> None:
        self._broker.partitions(self._kafka.topic("telemetry"))

    def pulse(self) -> None:
        """Shows that work is moving. The group's client would keep an outage to itself."""
        if time.monotonic() - self._pulsed_at >= _PULSE_SECONDS:
            self.await_broker()
            self._pulsed_at = time.monotonic()
        if time.monotonic() - self._trimmed_at >= _TRIM_SECONDS:
            return_unused_memory()
            self._trimmed_at = time.monotonic()
        self.tally.worked_at = time.monotonic()

    def close(self) -> None:
        if self._store:
            self._store.close()
