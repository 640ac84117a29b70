"""The job stage's clock: how far the node stage has read each partition of the telemetry."""

from collections.abc import Iterable

import msgspec

from gpusleuth.detectors.silence.roll import SLOW_PULSE_MS
from gpusleuth.detectors.state import dump_state, load_state
from gpusleuth.schemas.findings import Advance, FindingBatch

# A lane with nothing to report may be this far behind without holding up the others.
_SLACK_MS = SLOW_PULSE_MS + 3000
# One that is not read at all stops holding them up, after this long of the others being read.
_PATIENCE_MS = 300_000
_LONGEST_STEP_MS = SLOW_PULSE_MS


class Lane(msgspec.Struct):
    # Pulses from beyond the horizon wait, so that all lanes are seen at one event time. They are
    # encoded, with their times, since hours of them can wait for a lane that another worker reads.
    waiting: list[tuple[int, bytes]] = []
    last: tuple[int, bool] = (0, False)
    heard_ms: int = 0  # on the running clock
    watermark_ms: int = 0
    sizes: dict[str, int] = {}
    behind: dict[str, int] = {}
    jobs: dict[str, Advance] = {}


class Lanes(msgspec.Struct):
    lanes: list[Lane] = []
    horizon_ms: int = 0
    arrived_ms: int = 0
    # Stands still while nothing is appended, which is no one lane's fault.
    running_ms: int = 0

    def receive(self, batch: FindingBatch, arrived_ms: int) -> list[FindingBatch]:
        """The pulses that this one lets take effect, oldest first."""
        assert batch.pulse
        if self.arrived_ms:
            self.running_ms += min(max(arrived_ms - self.arrived_ms, 0), _LONGEST_STEP_MS)
        self.arrived_ms = arrived_ms
        self.lanes += (
            Lane(heard_ms=self.running_ms) for _ in range(len(self.lanes), batch.pulse.lanes)
        )
        lane = self.lanes[batch.lane]
        lane.heard_ms = self.running_ms
        if (batch.watermark_ms, batch.broadcast) <= lane.last:
            return []
        lane.last = batch.watermark_ms, batch.broadcast
        lane.waiting.append((batch.watermark_ms, dump_state(batch)))
        slowest_ms = min(each.last[0] for each in self._read(self.lanes))
        self.horizon_ms = max(self.horizon_ms, slowest_ms + _SLACK_MS)
        due = [pulse for each in self.lanes for pulse in _take_due(each, self.horizon_ms)]
        return sorted(due, key=lambda pulse: (pulse.watermark_ms, pulse.lane))

    def skip_to(self, now_ms: int) -> None:
        self.horizon_ms = max(self.horizon_ms, now_ms)
        for lane in self.lanes:
            lane.watermark_ms = max(lane.watermark_ms, now_ms)

    def watermark(self, numbers: Iterable[int] | None = None) -> int:
        """The event time up to which these lanes, or all, have been heard."""
        count = len(self.lanes)
        lanes = self.lanes if numbers is None else [self.lanes[n] for n in numbers if n < count]
        return min([self.horizon_ms, *(lane.watermark_ms for lane in self._read(lanes))])

    def size_of(self, cluster: str) -> int:
        return sum(lane.sizes.get(cluster, 0) for lane in self.lanes)

    def advance_of(self, job: str) -> Advance | None:
        """None if no node that still reports has the job's counters."""
        whole = None
        for lane in self._read(self.lanes):
            if part := lane.jobs.get(job):
                whole = part.with_peer(whole or part)
        return whole

    def _read(self, lanes: list[Lane]) -> list[Lane]:
        return [lane for lane in lanes if self.running_ms - lane.heard_ms <= _PATIENCE_MS]


def _take_due(lane: Lane, horizon_ms: int) -> list[FindingBatch]:
    due = []
    while lane.waiting and lane.waiting[0][0] <= horizon_ms:
        due.append(batch := load_state(lane.waiting.pop(0)[1], FindingBatch))
        assert batch.pulse
        if batch.broadcast:
            lane.watermark_ms = max(lane.watermark_ms, batch.watermark_ms)
            lane.sizes, lane.behind = batch.pulse.sizes, batch.pulse.behind
        else:
            lane.jobs = batch.pulse.jobs
    return due
