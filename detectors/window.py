"""The event-time window of one live job or node: when there is enough to judge it."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from operator import attrgetter

import msgspec

from gpusleuth.detectors.ledger import Ledger
from gpusleuth.detectors.scan.prefixes import short_host
from gpusleuth.detectors.state import Cursor, pack, unpack
from gpusleuth.schemas.findings import FindingBatch, RankSnapshot, Role
from gpusleuth.schemas.verdict import Verdict

# A traceback with nothing after it for this long was not caught after all.
QUIET_MS = 120_000
# What a machine does this long after a job has ended concerns the jobs that came next.
_AFTERMATH_MS = 120_000
# However long the errors keep coming, they are judged after this many settling times.
_MOST_SETTLES = 6
# A chain has lasted for seconds before it is reported, so it waits only for its peers'.
_CHAIN_SETTLE_MS = 1000
_NODES_A_SETTLE = 32
# Judging takes time in proportion to the evidence, so a rest of some ten times as long follows it.
_REST_MS_A_FINDING, _REST_MS_A_NODE, _REST_MS_A_DUMP = 1, 2, 5
_MOST_PENDING = 50_000
_MOST_OF_A_KIND_IN_A_JOB = 70_000
MOST_OF_A_KIND_ON_A_NODE = 500

event_time = attrgetter("watermark_ms")


class Window(msgspec.Struct):
    opened_by: FindingBatch  # without its findings: it names the subject
    members: dict[str, Cursor] = {}  # the shippers that report on it
    lanes: set[int] = set()
    nodes: set[str] = set()  # its members, and those that its findings named when last judged
    pending: list[FindingBatch] = []
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    snapshots: dict[str, RankSnapshot] = {}
    # Event times.
    unsettled_since_ms: int | None = None
    judge_at_ms: int | None = None
    last_sign_ms: int = 0
    rested_ms: int = 0
    ended_ms: int | None = None  # of a job that runs no more
    # What has been said, so that revisions only rise.
    published: dict[str, Verdict] = {}
    episode: int = 0
    arrived_ms: int = 0
    # The members, the ledger and the snapshots of a window at rest, such as an ended job's.
    packed: bytes = b""

    @property
    def is_waiting(self) -> bool:
        return bool(self.pending) or self.judge_at_ms is not None

    @property
    def has_open_verdict(self) -> bool:
        return any(verdict.status == "open" for verdict in self.published.values())

    def can_be_explained_by(self, happened_ms: int) -> bool:
        """Whether this is a job to which what one of its machines did then can matter."""
        is_over = self.ended_ms is not None and happened_ms > self.ended_ms + _AFTERMATH_MS
        return not self.opened_by.node and not is_over

    @property
    def _rest_ms(self) -> int:
        return (
            len(self.ledger.entries) * _REST_MS_A_FINDING
            + len(self.nodes) * _REST_MS_A_NODE
            + len(self.snapshots) * _REST_MS_A_DUMP
        )

    def pack_unless_waiting(self) -> None:
        if not self.packed and not self.is_waiting:
            self.packed = pack((self.members, self.ledger, self.snapshots))
            self.members, self.ledger, self.snapshots = {}, Ledger(), {}

    def _wake(self) -> None:
        if self.packed:
            self.members, self.ledger, self.snapshots = unpack(
                self.packed, tuple[dict[str, Cursor], Ledger, dict[str, RankSnapshot]]
            )
            self.packed = b""

    def accept(self, batch: FindingBatch) -> bool:
        """False for a batch that was accepted before."""
        self._wake()
        cursor = self.members.setdefault(batch.origin, Cursor())
        if not cursor.advance(batch.epoch, batch.seq, batch.part):
            return False
        self.lanes.add(batch.lane)
        self.nodes.add(short_host(batch.origin))
        if batch.findings or batch.snapshots:
            insort(self.pending, batch, key=event_time)
        return True

    def advance(self, watermark_ms: int, settle_ms: int) -> Iterator[int]:
        """Takes in findings in event-time order, and stops at each time that calls for judging."""
        if len(self.pending) > _MOST_PENDING:
            watermark_ms = max(watermark_ms, self.pending[-_MOST_PENDING].watermark_ms)
        ready = self.pending[: bisect_right(self.pending, watermark_ms, key=event_time)]
        del self.pending[: len(ready)]
        for batch in ready:
            yield from self._judgements_before(batch.watermark_ms)
            self.take(batch)
            if batch.snapshots or any(found.role != Role.CONTEXT for found in batch.findings):
                self._unsettle(batch.watermark_ms, settle_ms)
            elif any(found.kind == "chain" for found in batch.findings):
                self.look_again(batch.watermark_ms + min(settle_ms, _CHAIN_SETTLE_MS))
            elif any(found.kind == "step_times" for found in batch.findings):
                # Comparing ranks takes time in proportion to their number.
                settles = 1 + len(self.members) // _NODES_A_SETTLE
                self.look_again(batch.watermark_ms + settles * settle_ms)
            elif self.has_open_verdict:
                self.look_again(batch.watermark_ms + settle_ms)
        yield from self._judgements_before(watermark_ms + 1)

    def take(self, batch: FindingBatch) -> None:
        most = MOST_OF_A_KIND_ON_A_NODE if batch.node else _MOST_OF_A_KIND_IN_A_JOB
        for finding in batch.findings:
            self.ledger.add(finding, most)
        self.snapshots |= {str(snapshot.dump["source"]): snapshot for snapshot in batch.snapshots}

    def close_episode(self) -> None:
        """The job runs again, so its next failure is another incident, with evidence of its own."""
        self.episode += 1
        self.snapshots.clear()
        self.published.clear()
        earlier, self.ledger = self.ledger, Ledger()
        for finding in earlier.entries.values():
            if finding.role not in (Role.FATAL, Role.ENDING):
                self.ledger.add(finding)

    def look_again(self, at_ms: int) -> None:
        self._wake()
        if self.unsettled_since_ms is None:
            self.judge_at_ms = min(at_ms, self.judge_at_ms or at_ms)

    def _unsettle(self, at_ms: int, settle_ms: int) -> None:
        if self.unsettled_since_ms is None:
            self.unsettled_since_ms = at_ms
        self.last_sign_ms = max(self.last_sign_ms, at_ms)
        latest_ms = self.unsettled_since_ms + _MOST_SETTLES * settle_ms
        self.judge_at_ms = min(self.last_sign_ms + settle_ms, latest_ms)

    def _judgements_before(self, end_ms: int) -> Iterator[int]:
        while self.judge_at_ms is not None:
            if (at_ms := max(self.judge_at_ms, self.rested_ms)) >= end_ms:
                return
            self.rested_ms = at_ms + self._rest_ms
            quiet_at_ms = self.last_sign_ms + QUIET_MS
            self.judge_at_ms = quiet_at_ms if at_ms < quiet_at_ms else None
            self.unsettled_since_ms = None
            yield at_ms
            self._retire_chains(at_ms)

    def _retire_chains(self, at_ms: int) -> None:
        """A chain that is over has been judged once, however short it was. Now it resolves."""
        chains = [found for found in self.ledger.entries.values() if found.kind == "chain"]
        for found in chains:
            if found.details["is_over"]:
                self.ledger.discard(found)
                self.look_again(at_ms + _CHAIN_SETTLE_MS)
