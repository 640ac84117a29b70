"""Where `ship` puts its batches: in Kafka or, while that takes none, in the spool."""

import logging
import time
from collections import deque
from collections.abc import Iterable

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.vitals import Metric, Vitals
from gpusleuth.shippers.batches import Batch, Batches
from gpusleuth.shippers.courier import Courier
from gpusleuth.shippers.live.source import Health, now_ms
from gpusleuth.shippers.spool.queue import Spool
from gpusleuth.shippers.spool.tiers import Tier

log = logging.getLogger(__name__)

# How long Kafka may take before a batch goes to the disk.
PATIENCE_S = 2.0
_GLANCE_S = 0.02
_RETRY_DISK_S = 1.0
_REPORT_EVERY_S = 60.0
_REASONS = {Tier.ALL: "shed_bulk", Tier.ERRORS: "shed_errors", Tier.MACHINE: "shed_machine"}


class Outbox:
    """The loop's sink. Only `vitals` and `active_at` are for other threads."""

    def __init__(
        self,
        courier: Courier,
        spool: Spool,
        tick_s: float,
        *,
        cluster: str,
        node: str,
        boot_id: str | None = None,
    ) -> None:
        self.active_at = time.monotonic()
        self._courier = courier
        self._spool = spool
        self._tick_s = tick_s
        self._batches = Batches(self._note_unfit, cluster=cluster, node=node, boot_id=boot_id)
        self._unsafe: deque[Batch] = deque()
        self._health = Health(node)
        self._disk_problem: str | None = None
        self._delivered = 0
        self._delivered_ms = now_ms()
        self._unfit, self._unfit_problem = 0, ""
        self._reported: dict[str, tuple[object, float]] = {}

    def send(self, chunks: Iterable[Chunk], watermark_ms: int, *, final: bool = False) -> None:
        self._report_losses(at_once=final or not self._courier.problem)
        self._unsafe += self._batches.of([*self._health.changes(), *chunks], watermark_ms, final)

    def flush(self) -> None:
        """Returns once every batch is safe. With neither Kafka nor a disk, the sources wait."""
        catching_up = self._spool and not (self._unsafe and self._unsafe[-1].header.final)
        usual_s = min(PATIENCE_S, self._tick_s * 0.8) if catching_up else PATIENCE_S
        self._deliver(_GLANCE_S if self._courier.problem else usual_s)
        while not self._spooled():
            self._deliver(_RETRY_DISK_S)
        if not self._spool and self._reported.get("spool", (0,))[0] == self._spool.shed.total():
            self._spool.forget_shed()

    def _deliver(self, within_s: float) -> None:
        self.active_at = time.monotonic()
        deadline = self.active_at + within_s
        while (left_s := deadline - time.monotonic()) > 0:
            spooled = self._spool.first()
            parcel = spooled or (self._unsafe[0].parcel if self._unsafe else None)
            if parcel is None or not self._courier.deliver(parcel, left_s):
                return
            self._delivered += 1
            if spooled:
                self._delivered_ms = self._spool.oldest_ms or self._delivered_ms
                self._spool.remove_first()
            else:
                self._delivered_ms = self._unsafe.popleft().header.watermark_ms

    def _spooled(self) -> bool:
        if self._unsafe and not self._spool.max_bytes:
            return False
        try:
            while self._unsafe:
                self._spool.append(self._unsafe[0])
                self._unsafe.popleft()
        except OSError as error:
            self._disk_problem = f"cannot write it ({error.strerror}); the sources wait for Kafka"
            self._health.trouble("spool", self._disk_problem)
            return False
        self._disk_problem = None
        self._health.fine("spool")
        return True

    def _note_unfit(self, rows: int, problem: str) -> None:
        self._unfit += rows
        self._unfit_problem = ascii(problem[:200])[1:-1]

    def _report_losses(self, *, at_once: bool) -> None:
        shed, damaged = self._spool.shed, self._spool.damaged
        if lost := shed.total():
            errors = lost - shed[Tier.ALL]
            what = f"also {errors} error lines and events" if errors else "only samples and chatter"
            self._report("spool", f"it was full and gave up {what}", lost, at_once)
        if damaged:
            self._report("spool files", "skipped torn or damaged batches", damaged, at_once)
        if self._unfit:
            self._report("encoding", self._unfit_problem, self._unfit, at_once=False)

    def _report(self, subject: str, problem: str, lost: int, at_once: bool) -> None:
        known, due = self._reported.get(subject, (0, 0.0))
        if lost != known and (at_once or time.monotonic() >= due):
            self._reported[subject] = lost, time.monotonic() + _REPORT_EVERY_S
            self._health.lost(subject, problem, lost)

    def vitals(self) -> Vitals:
        spool, problem = self._spool, self._courier.problem
        lag_ms = now_ms() - (spool.oldest_ms or self._delivered_ms)
        dropped = {reason: spool.shed[tier] for tier, reason in _REASONS.items()}
        metrics = [
            Metric("ship_kafka_up", "Whether Kafka takes batches.", not problem),
            Metric("ship_lag_seconds", "How far what Kafka has is behind.", max(0, lag_ms) / 1000),
            Metric("ship_spool_bytes", "The spool's size on disk.", spool.disk_bytes),
            Metric("ship_spool_limit_bytes", "The size at which it sheds.", spool.max_bytes),
            _counter("ship_spool_damaged_total", "Places skipped in the spool.", spool.damaged),
            _counter("ship_batches_total", "Batches that Kafka has acknowledged.", self._delivered),
            *(
                _counter("ship_dropped_rows_total", "Rows read but given up.", rows, reason=reason)
                for reason, rows in (dropped | {"unencodable": self._unfit}).items()
            ),
        ]
        if problem and self._disk_problem:
            problem += f"; spool: {self._disk_problem}"
        return Vitals(metrics, unready=problem or (None if self._delivered else "starting"))


def _counter(name: str, help: str, value: int, **labels: str) -> Metric:
    return Metric(name, help, value, labels, "counter")
