"""The node stage's roll of the shippers in its lane, and the pulses that report on it.

A lane is one partition of the telemetry. Its time is the append time of its last message.
"""

from collections import Counter
from itertools import islice

import msgspec

from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.silence.timeline import Timeline
from gpusleuth.schemas.batch import BatchHeader
from gpusleuth.schemas.findings import FLEET, Advance, Finding, FindingBatch, Presence, Pulse

SLOW_PULSE_MS = 5000
_QUICK_PULSE_MS = 1000
# As long as a failure can take to settle.
_HURRY_MS = 35_000
_OVERDUE_MS = 3000
# The worker ticks an idle lane more often than this, so a longer gap is no node's doing.
_BLIND_GAP_MS = 8000
_RECONNECT_MS = 60_000
_MOST_CATCHING_UP_MS = 120_000
# These keep a pulse within Kafka's limit.
_MOST_CHANGES, _MOST_BEHIND, _MOST_JOBS, _MOST_JOBS_OF_A_NODE = 500, 4000, 2000, 8
_ADVANCE_HOLDS_MS = 15_000


class _Shipper(msgspec.Struct):
    cluster: str
    node: str
    timeline: Timeline = msgspec.field(default_factory=Timeline)
    boot_id: str | None = None
    epoch: int = 0
    seq: int = 0
    timely_ms: int = 0  # when it was last on time, or came back
    jobs: dict[str, tuple[int, Advance]] = {}  # each with its event time

    def jobs_at(self, at_ms: int) -> dict[str, Advance]:
        return {k: job for k, (ms, job) in self.jobs.items() if at_ms - ms <= _ADVANCE_HOLDS_MS}


class Roll(msgspec.Struct):
    lane: int = 0
    lanes: int = 1
    present: dict[str, _Shipper] = {}
    changes: list[Presence] = []
    now_ms: int = 0
    pulsed_ms: int = 0
    counted_ms: int = 0
    hurry_until_ms: int = 0
    blind_until_ms: int = 0

    def pass_time(self, appended_ms: int) -> None:
        if appended_ms > self.now_ms:
            if appended_ms - self.now_ms > _BLIND_GAP_MS and self.present:
                self.blind_until_ms = appended_ms
            self.now_ms = appended_ms

    def hear(self, key: str, header: BatchHeader, appended_ms: int) -> int:
        """The event time of this batch."""
        shipper = self.present.get(key)
        is_new = shipper is None
        if shipper is None:
            shipper = self.present[key] = _Shipper(header.cluster, header.node)
        timeline = shipper.timeline
        if not timeline.is_late:
            shipper.timely_ms = appended_ms
        timeline.advance(header.watermark_ms, appended_ms)
        shipper.boot_id, shipper.epoch, shipper.seq = header.boot_id, header.epoch, header.seq
        if header.final:
            self.changes.append(_presence(self.present.pop(key), "stopped"))
        elif is_new:
            self.changes.append(_presence(shipper, "heard"))
        return timeline.event_ms

    def note_advance(self, key: str, job: str, found: Finding) -> None:
        if shipper := self.present.get(key):
            at_ms = shipper.timeline.event_ms
            ran_ms = at_ms - (whole_number(found, "unproved_ms") or 0)
            shipper.jobs.pop(job, None)
            shipper.jobs[job] = at_ms, Advance(ran_ms, not found.details["is_still"])
            if len(shipper.jobs) > _MOST_JOBS_OF_A_NODE:
                del shipper.jobs[next(iter(shipper.jobs))]

    def hurry(self) -> None:
        """Something may need judging, so the job stage should hear of time more often."""
        self.hurry_until_ms = self.now_ms + _HURRY_MS

    @property
    def is_due(self) -> bool:
        is_quick = self.changes or self.now_ms <= self.hurry_until_ms
        return self.now_ms - self.pulsed_ms >= (_QUICK_PULSE_MS if is_quick else SLOW_PULSE_MS)

    def pulse(self, grace_ms: int) -> list[FindingBatch]:
        """One message for every partition, and now and then one for the fleet's key alone."""
        self.pulsed_ms = self.now_ms
        behind = self._call(grace_ms)
        changes, self.changes = self.changes[:_MOST_CHANGES], self.changes[_MOST_CHANGES:]
        sizes = Counter(shipper.cluster for shipper in self.present.values())
        pulse = Pulse(lanes=self.lanes, sizes=dict(sizes), behind=behind, changes=changes)
        messages = [self._message(pulse, broadcast=True)]
        if self.now_ms - self.counted_ms >= SLOW_PULSE_MS:
            self.counted_ms = self.now_ms
            counted = Pulse(lanes=self.lanes, jobs=self._advances())
            messages.insert(0, self._message(counted, broadcast=False))
        return messages

    def _call(self, grace_ms: int) -> dict[str, int]:
        """Strikes off the silent. Returns how far those have come who are still waited for."""
        now_ms, behind = self.now_ms, {}
        is_recovering = now_ms - self.blind_until_ms < _RECONNECT_MS
        for key, shipper in list(self.present.items()):
            timeline = shipper.timeline
            if now_ms - timeline.event_ms <= _OVERDUE_MS:
                continue
            unheard_ms = now_ms - timeline.appended_ms
            may_reconnect = is_recovering and timeline.appended_ms < self.blind_until_ms
            if unheard_ms > grace_ms and not may_reconnect:
                silent = _presence(self.present.pop(key), "silent")
                silent.gone_by_ms = max(timeline.appended_ms, self.blind_until_ms)
                silent.jobs = list(shipper.jobs_at(timeline.event_ms))
                self.changes.append(silent)
            elif not timeline.is_late or now_ms - shipper.timely_ms < _MOST_CATCHING_UP_MS:
                behind[f"{shipper.cluster}/{shipper.node}"] = timeline.event_ms
                self.hurry_until_ms = max(self.hurry_until_ms, now_ms + 2 * SLOW_PULSE_MS)
        return dict(islice(behind.items(), _MOST_BEHIND))

    def _advances(self) -> dict[str, Advance]:
        """Each job as far as its slowest node here has come."""
        jobs: dict[str, Advance] = {}
        for shipper in self.present.values():
            for job, advance in shipper.jobs_at(self.now_ms).items():
                jobs[job] = jobs[job].with_peer(advance) if job in jobs else advance
        return dict(islice(jobs.items(), _MOST_JOBS))

    def _message(self, pulse: Pulse, broadcast: bool) -> FindingBatch:
        return FindingBatch(
            subject=FLEET,
            lane=self.lane,
            watermark_ms=self.now_ms,
            broadcast=broadcast,
            pulse=pulse,
        )


def _presence(shipper: _Shipper, state: str) -> Presence:
    return Presence(
        cluster=shipper.cluster,
        node=shipper.node,
        state=state,
        boot_id=shipper.boot_id,
        epoch=shipper.epoch,
        seq=shipper.seq,
        heard_ms=shipper.timeline.event_ms,
    )
