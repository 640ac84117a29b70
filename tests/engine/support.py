"""Short forms of verdicts, and a live fleet without Kafka."""

from collections import Counter

from gpusleuth.detectors.frames import Telemetry
from gpusleuth.detectors.job_stage import JobStage
from gpusleuth.detectors.node_stage import NodeStage
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.schemas.batch import LANE_TICK, BatchHeader, Block
from gpusleuth.schemas.codec import own_codec
from gpusleuth.schemas.findings import FindingBatch
from gpusleuth.schemas.notation import source_id

START_MS = 1_772_445_600_000  # 2026-03-02 10:00 UTC


def gist(verdict):
    """(pattern, [(node, rank), ...], drain)"""
    return verdict.pattern, [(c.node, c.rank) for c in verdict.culprits], verdict.action.drain


def alarms(verdicts):
    return [verdict for verdict in verdicts if verdict.is_alarm]


class Fleet:
    """Shippers and both stages on one clock, with findings sent through their wire format."""

    def __init__(self, nodes=("cn1", "cn2"), restarting=False):
        self.now_ms = START_MS
        self.boots = dict.fromkeys(nodes, "boot-1")
        self.verdicts = []
        self.sent = []
        self._restarting = restarting
        self._seq, self._lines = Counter(), Counter()
        self.stages = [NodeStage(DetectSettings()), JobStage(DetectSettings())]

    def log(self, node, lines, /, source="train.log", **shared):
        shared = shared or {"job": "41", "channel": "job"}
        first = self._lines[node, source] + 1
        self._lines[node, source] += len(lines)
        numbers = range(first, first + len(lines))
        known = {"source": source, "source_id": source_id(node, source), "time_ms": self.now_ms}
        columns = {"text": lines, "line": numbers, "position": numbers}
        self.send(node, [Block("logs", columns, known | shared)])

    def kernel(self, node, *messages):
        self.log(node, messages, "/dev/kmsg", channel="kernel", node=node)

    def send(self, node, blocks, epoch=1):
        self._seq[node] += 1
        header = BatchHeader(
            cluster="c",
            node=node,
            boot_id=self.boots[node],
            epoch=epoch,
            seq=self._seq[node],
            watermark_ms=self.now_ms,
        )
        self.sent.append((header, blocks))
        for batch in self.stages[0].process(Telemetry.of_blocks(header, blocks)):
            self.deliver(batch)

    def deliver(self, batch):
        codec = own_codec("FindingBatch")
        received = codec.decode_as(codec.encode(batch), FindingBatch)
        self.verdicts += self.stages[1].process(received, self.now_ms)
        if self._restarting:
            snapshots = [stage.snapshot() for stage in self.stages]
            for stage, snapshot in zip(self.stages, snapshots, strict=True):
                stage.restore(snapshot)

    def wait(self, seconds, silent=()):
        for _ in range(seconds):
            self.now_ms += 1000
            for node in self.boots.keys() - set(silent):
                self.send(node, [])
            for batch in self.stages[0].process(Telemetry([LANE_TICK], [self.now_ms], {})):
                self.deliver(batch)

    def latest(self):
        return list({verdict.id: verdict for verdict in self.verdicts}.values())
