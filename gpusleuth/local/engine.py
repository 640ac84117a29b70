"""Both stages behind the shipper's loop, where the fleet has Kafka."""

import time
from collections.abc import Sequence

import msgspec

from gpusleuth.detectors.chains.telling import all_told
from gpusleuth.detectors.frames import Telemetry
from gpusleuth.detectors.job_stage import JobStage
from gpusleuth.detectors.node_stage import NodeStage
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.detectors.verdicts.arbitration import SEVERITIES
from gpusleuth.schemas.batch import BatchHeader, Block
from gpusleuth.schemas.findings import CLOCK_TICK
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.shippers.live.sources import read_boot_id
from gpusleuth.shippers.packing import MAX_RECORD_BYTES, clipped

_STEP_MS = 1000
_MOST_KEPT = 1000


class Engine:
    def __init__(self, settings: DetectSettings, cluster: str, node: str) -> None:
        self.node_stage, self.job_stage = NodeStage(settings), JobStage(settings)
        self._settle_ms = round(settings.settle_seconds * 1000)
        self._latest: dict[tuple[str, str], Verdict] = {}
        self._header = BatchHeader(
            cluster=cluster,
            node=node,
            boot_id=read_boot_id(),
            epoch=time.time_ns() // 1000,
            seq=-1,
            watermark_ms=0,
        )

    def batch(self, blocks: Sequence[Block], watermark_ms: int, final: bool) -> Telemetry:
        self._header = msgspec.structs.replace(
            self._header,
            seq=self._header.seq + 1,
            watermark_ms=max(watermark_ms, self._header.watermark_ms),  # clocks are set back
            final=final,
        )
        try:
            return Telemetry.of_blocks(self._header, blocks)
        except UnicodeEncodeError:  # a file's name need not be Unicode
            valid = [clipped(block, MAX_RECORD_BYTES) for block in blocks]
            return Telemetry.of_blocks(self._header, valid)

    def judge(self, telemetry: Telemetry) -> list[Verdict]:
        """The new revisions. After the last batch, what was waiting to settle is judged at once."""
        (header,) = telemetry.headers
        now_ms = header.watermark_ms
        arrivals = [(batch, now_ms) for batch in self.node_stage.process(telemetry)]
        ahead_ms = self._settle_ms + 2 * _STEP_MS if header.final else 0
        arrivals += [(CLOCK_TICK, now_ms + ms) for ms in range(0, ahead_ms + 1, _STEP_MS)]
        revised = [verdict for each in arrivals for verdict in self.job_stage.process(*each)]
        self._latest |= {(verdict.id, verdict.pattern): verdict for verdict in revised}
        while len(self._latest) > _MOST_KEPT:
            del self._latest[next(iter(self._latest))]
        return revised

    def verdicts(self) -> list[Verdict]:
        """The last word on each cause of this run, ended or not. The gravest come first."""
        return sorted(
            all_told(self._latest.values()),
            key=lambda verdict: (SEVERITIES.index(verdict.severity), verdict.pattern == "unknown"),
        )
