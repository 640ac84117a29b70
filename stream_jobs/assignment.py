"""The work on the partitions that the group has given this worker, from restore to hand-over.

Everything here runs on the worker's one thread, and may wait there for a service.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from gpusleuth.schemas.errors import UserError
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.checkpoints import Checkpoint, CheckpointLog
from gpusleuth.stream_jobs.clock import Clock, first_snapshot
from gpusleuth.stream_jobs.fold import Fold
from gpusleuth.stream_jobs.records import Partition, Record, Rejected
from gpusleuth.stream_jobs.refusals import store_around_refusals
from gpusleuth.stream_jobs.stages import Stage
from gpusleuth.stream_jobs.tally import Position, Tally

log = logging.getLogger(__name__)

# After this long without a message that the log is known to hold, the log is read directly.
_STALL_SECONDS = 3.0
# One with a backlog of its own waits longer for its turn, since what is read so is fetched twice.
_BACKLOG_MESSAGES, _BACKLOG_STALL_SECONDS = 500, 15.0
# It is also read when a partition falls this far behind another. Kafka shares a backlog out
# by bytes, and the job stage must hold all that the lighter partitions say meanwhile.
_MOST_SKEW_MS = 120_000
# What one partition may have processed before the others get their turn.
_SHARE_BYTES = 32 << 20
# A large state is saved less often, so that saving takes no more than this share of the CPU.
_SAVING_SHARE, _MOST_UNSAVED_SECONDS = 0.01, 60.0
_DEAD_LETTER_LOG_SECONDS = 60.0

AnyStage = Stage[Any, Any, Any]


class Group(Protocol):
    def log_end(self, partition: Partition) -> int | None:
        """As of the last fetch; None before the first."""

    def commit(self, offsets: Mapping[Partition, int]) -> None: ...


@dataclass
class _Lane:
    partition: Partition
    fold: Fold[Any, Any, Any]
    checkpoints: CheckpointLog
    offset: int  # the next message to process
    saved_offset: int
    moved_at: float = field(default_factory=time.monotonic)
    watermark_s: float = field(default_factory=time.time)
    reached_ms: int | None = None  # the time of the last message that was processed
    # The log has been read past Faust, whose idea of its end is then out of date.
    is_ahead: bool = False


class Assignment:
    """Discard it once a method has raised: its state may be ahead of what was written."""

    def __init__(
        self,
        partitions: Collection[Partition],
        stages: Mapping[str, AnyStage],
        broker: Broker,
        group: Group,
        checkpoint_seconds: float,
        on_progress: Callable[[], None],
        tally: Tally,
    ) -> None:
        self._stages = stages
        self._broker = broker
        self._clock = Clock(broker)
        self._group = group
        self._checkpoint_seconds = checkpoint_seconds
        self._on_progress = on_progress
        self._tally = tally
        self._lanes = {partition: self._restore(partition) for partition in partitions}
        self._save_at = time.monotonic() + checkpoint_seconds
        self._dead_letter_logged_at = -_DEAD_LETTER_LOG_SECONDS

    def _restore(self, partition: Partition) -> _Lane:
        checkpoints = CheckpointLog(self._broker, partition)
        saved = checkpoints.load()
        held = self._broker.span(partition)
        stage = self._stages[partition.topic]
        state = (
            saved.snapshot if saved else first_snapshot(stage.new_engine(), partition, self._broker)
        )
        try:
            fold = Fold(stage, state, partial(self._broker.read, partition))
        except UserError as error:
            raise UserError(f"cannot restore {partition}: {error}") from error
        offset = saved.offset if saved else held.start
        if offset > held.stop:
            log.warning("%s ends before its checkpoint; reading it from the start", partition)
            offset = held.start
        self._on_progress()
        return _Lane(partition, fold, checkpoints, offset, saved.offset if saved else offset)

    def process(self, records: Sequence[Record]) -> None:
        """Messages of one topic as Faust delivered them: perhaps repeated, perhaps with gaps."""
        queues: dict[Partition, deque[Record]] = {partition: deque() for partition in self._lanes}
        for record in records:
            if (queue := queues.get(record.partition)) is not None:
                queue.append(record)
        while True:
            self._apply({p: self._next_share(self._lanes[p], queue) for p, queue in queues.items()})
            if not any(queues.values()):
                return
            self.tend()

    def _next_share(self, lane: _Lane, queue: deque[Record]) -> list[Record]:
        share: list[Record] = []
        expected, room = lane.offset, _SHARE_BYTES
        while queue and room > 0:
            if queue[0].offset > expected:
                return share or self._read_from_log(lane, queue[0].offset)
            record = queue.popleft()
            lane.is_ahead = record.offset + 1 < lane.offset
            if record.offset == expected:
                share.append(record)
                expected, room = expected + 1, room - len(record.value)
        return share

    def positions(self) -> list[Position]:
        """Any thread may ask."""
        positions = []
        for lane in self._lanes.values():
            end = self._group.log_end(lane.partition)
            lag = None if end is None else max(0, end - lane.offset)
            positions.append(Position(lane.partition, lag, lane.watermark_s))
        return positions

    def tend(self) -> None:
        """What time alone makes due. Call it several times a second."""
        for lane in self._lanes.values():
            end = self._group.log_end(lane.partition)
            if end is None:
                continue
            if lane.is_ahead or lane.offset > end:
                end = self._broker.span(lane.partition).stop
            if lane.offset > end:
                raise UserError(f"{lane.partition} has lost messages; a restart reads it afresh")
            now, has_backlog = time.monotonic(), end - lane.offset > _BACKLOG_MESSAGES
            patience_s = _BACKLOG_STALL_SECONDS if has_backlog else _STALL_SECONDS
            if lane.offset >= end:
                lane.moved_at, lane.watermark_s = now, time.time()
                self._clock.tick_if_idle(lane.partition, lane.offset, lane.fold.engine)
            elif now - lane.moved_at > patience_s or self._trails(lane):
                # Its messages queue behind another partition's backlog, or the group's offset is
                # past them and none follow.
                self._apply({lane.partition: self._read_from_log(lane, end)})
        self._save_if_due()

    def _trails(self, lane: _Lane) -> bool:
        peers = (p for p in self._lanes.values() if p.partition.topic == lane.partition.topic)
        foremost_ms = max(peer.reached_ms or 0 for peer in peers)
        return lane.reached_ms is not None and foremost_ms - lane.reached_ms > _MOST_SKEW_MS

    def save(self) -> None:
        """Checkpoints each partition that has moved, and then commits the offsets."""
        offsets, began_s = {}, time.thread_time()
        for lane in self._lanes.values():
            if lane.offset != lane.saved_offset:
                snapshot, rejected = lane.fold.snapshot()
                self._dead_letter(rejected)
                lane.checkpoints.save(Checkpoint(lane.offset, snapshot))
                offsets[lane.partition] = lane.saved_offset = lane.offset
        if offsets:
            self._group.commit(offsets)
        rest_s = min((time.thread_time() - began_s) / _SAVING_SHARE, _MOST_UNSAVED_SECONDS)
        self._save_at = time.monotonic() + max(rest_s, self._checkpoint_seconds)

    def _save_if_due(self) -> None:
        if time.monotonic() >= self._save_at:
            self.save()

    def _read_from_log(self, lane: _Lane, stop: int) -> list[Record]:
        """The lane's next messages before `stop`: as many as one read gives."""
        start = self._broker.span(lane.partition).start
        if (expired := start - lane.offset) > 0:
            log.warning("%d messages of %s expired before they were read", expired, lane.partition)
            self._tally.expired += expired
            lane.offset = start
        lane.is_ahead = True
        records = next(self._broker.read(lane.partition, range(lane.offset, stop)), [])
        if not records:
            lane.offset = max(lane.offset, stop)
        return records

    def _apply(self, shares: Mapping[Partition, Sequence[Record]]) -> None:
        """Decodes and stores all the partitions together, since each call has a fixed cost."""
        if not (fresh := {partition: share for partition, share in shares.items() if share}):
            return
        stage = self._stages[next(iter(fresh)).topic]
        every = [record for some in fresh.values() for record in some]
        decoded, rejected = stage.decode(every)
        unreadable = {(reject.record.partition, reject.record.offset) for reject in rejected}
        rejected += _store(stage, decoded, [r for r in every if r[:2] not in unreadable])
        outputs = []
        start = 0
        for partition, records in fresh.items():
            if readable := [r for r in records if (partition, r.offset) not in unreadable]:
                own = stage.between(decoded, start, start + len(readable))
                results, failed = self._lanes[partition].fold.advance(readable, own)
                outputs += results
                rejected += failed
                start += len(readable)
        if outputs:
            rejected += stage.publish(outputs)
        self._dead_letter(rejected)
        for partition, records in fresh.items():
            lane = self._lanes[partition]
            lane.offset, lane.moved_at = records[-1].offset + 1, time.monotonic()
            lane.reached_ms = records[-1].timestamp_ms
            lane.watermark_s = lane.reached_ms / 1000
        self._tally.messages += len(every)
        self._save_if_due()
        self._on_progress()

    def _dead_letter(self, rejected: Sequence[Rejected]) -> None:
        if not rejected:
            return
        topic = self._broker.kafka.topic("dlq")
        self._broker.send(reject.dead_letter(topic) for reject in rejected)
        self._tally.dead_letters += len(rejected)
        if time.monotonic() - self._dead_letter_logged_at >= _DEAD_LETTER_LOG_SECONDS:
            self._dead_letter_logged_at = time.monotonic()
            record, reason = rejected[0]
            log.warning(
                "offset %d of %s went to %s, as may others in the next minute: %.200r",
                *(record.offset, record.partition, topic, reason),
            )


def _store(stage: AnyStage, decoded: Any, records: Sequence[Record]) -> list[Rejected]:
    """Those that the store refuses. They are judged all the same: no fault waits for a re-drive."""

    def write(start: int, stop: int) -> None:
        is_whole = stop - start == len(records)
        stage.store_input(decoded if is_whole else stage.between(decoded, start, stop))

    refused = store_around_refusals(write, len(records))
    return [Rejected(records[index], reason) for index, reason in refused.items()]
