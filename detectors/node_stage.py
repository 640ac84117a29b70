"""The first stage, keyed by sender: raw events in, findings by subject out."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain

import msgspec
import polars as pl

from gpusleuth.detectors.catalog import Catalog
from gpusleuth.detectors.chains.intake import Intake
from gpusleuth.detectors.chains.state import Watch
from gpusleuth.detectors.chains.watch import take_batch
from gpusleuth.detectors.frames import Telemetry
from gpusleuth.detectors.gaps import Arrival, Gap
from gpusleuth.detectors.outbox import Allowance, News, Subject, in_parts
from gpusleuth.detectors.scan.logs import LogScanner, Source
from gpusleuth.detectors.scan.prefixes import short_host
from gpusleuth.detectors.scan.records import scan_dumps, scan_records
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.detectors.silence.roll import Roll
from gpusleuth.detectors.state import Cursor, as_late, dump_state, load_state
from gpusleuth.schemas.batch import BatchHeader
from gpusleuth.schemas.findings import Finding, FindingBatch, Role

_FORGET_AFTER_MS = 7 * 86_400_000
_SWEEP_EVERY_MS = 3_600_000
_MOST_SUBJECTS_A_BATCH = 256
# Findings of context that can change a verdict within seconds.
_URGENT_CONTEXT = ("chain", "motion", "process_state", "boot")


class _Sender(msgspec.Struct):
    cursor: Cursor = msgspec.field(default_factory=Cursor)
    gaps: list[Gap] = []
    boot_id: str | None = None
    sources: dict[str, Source] = {}
    allowances: dict[str, Allowance] = {}
    watch: Watch = msgspec.field(default_factory=Watch)
    seen_ms: int = 0


class _State(msgspec.Struct):
    senders: dict[str, _Sender] = {}
    roll: Roll = msgspec.field(default_factory=Roll)
    swept_ms: int = 0


class NodeStage:
    def __init__(self, settings: DetectSettings) -> None:
        self._scanner = LogScanner(Catalog(settings).signatures)
        self._grace_ms = round(settings.grace_seconds * 1000)
        self._state = _State()

    def name_lane(self, number: int, count: int) -> None:
        """Which of how many partitions of the telemetry this stage reads. By default, the only."""
        self._state.roll.lane, self._state.roll.lanes = number, count

    def snapshot(self) -> bytes:
        return dump_state(self._state)

    def restore(self, snapshot: bytes) -> None:
        self._state = load_state(snapshot, _State)

    def process(self, telemetry: Telemetry) -> list[FindingBatch]:
        headers, appended_ms = telemetry.headers, telemetry.appended_ms
        known, keys = self._state.senders, [header.key for header in headers]
        senders = [known.get(key) or known.setdefault(key, _Sender()) for key in keys]
        arrival = Arrival(telemetry, senders)
        fresh, frames = arrival.fresh, arrival.rows_to_judge(telemetry.frames)

        @cache
        def source_of(batch: int, name: str | None) -> Source:
            sources = arrival.sources(batch)
            source = sources.get(name or "") or sources.setdefault(name or "", Source())
            source.wake(appended_ms[batch])
            return source

        news: dict[int, dict[str, News]] = defaultdict(dict)

        def news_of(batch: int, about: Subject) -> News:
            key, own = _subject_key(headers[batch], about), news[batch]
            if key not in own:
                own[key] = News(about if headers[batch].replay is None else Subject())
            return own[key]

        advances: dict[int, list[Finding]] = defaultdict(list)
        from_logs = self._scanner.scan(frames["logs"], source_of) if "logs" in frames else ()
        from_records = scan_records(
            frames, lambda batch, name: source_of(batch, name).notes, lambda i: headers[i].boot_id
        )
        from_logs, from_records = arrival.from_logs(from_logs), arrival.from_records(from_records)
        boots = ((i, boot) for i in fresh if (boot := _new_boot(headers[i], senders[i])))
        from_probes = _chains(frames, [(i, headers[i], senders[i].watch) for i in fresh])
        for batch, finding in chain(boots, from_logs, from_records, from_probes):
            if finding.kind == "advance":
                advances[batch].append(finding)
                continue
            finding.boot_id = headers[batch].boot_id if finding.trusted else None
            news_of(batch, _subject_of(finding, headers[batch])).ledger.add(finding)
        for batch, snapshot in scan_dumps(frames):
            about = Subject(snapshot.dump["job"], snapshot.dump["attempt"])
            news_of(batch, about).snapshots.append(snapshot)

        outputs: list[FindingBatch] = []
        roll, is_fresh = self._state.roll, set(fresh)
        for batch, header in enumerate(headers):
            sender, now_ms = senders[batch], appended_ms[batch]
            sender.seen_ms = now_ms
            if header.replay is not None:
                if batch in is_fresh:
                    outputs += _replayed(header, sender, news_of(batch, Subject()))
                if not header.replay:
                    continue  # saved files that are diagnosed in place know no time
            roll.pass_time(now_ms)
            if batch in is_fresh and header.replay is None:
                event_ms = roll.hear(keys[batch], header, now_ms)
                for found in advances.get(batch, ()):
                    job = _subject_key(header, Subject(found.job, found.attempt))
                    roll.note_advance(keys[batch], job, found)
                if batch in news:
                    outputs += self._report(header, sender, news[batch], event_ms)
            elif batch in news:
                outputs += map(as_late, self._report(header, sender, news[batch], now_ms))
            if roll.is_due:
                outputs += roll.pulse(self._grace_ms)
        self._forget(max(appended_ms, default=0))
        return outputs

    def _report(
        self, header: BatchHeader, sender: _Sender, news: dict[str, News], event_ms: int
    ) -> Iterator[FindingBatch]:
        roll = self._state.roll
        # The machine's own come first, so that no number of jobs can crowd them out.
        for key in sorted(news, key=lambda key: not news[key].about.node)[:_MOST_SUBJECTS_A_BATCH]:
            allowance = sender.allowances.setdefault(key, Allowance())
            findings = allowance.admit(news[key], header.node, event_ms)
            if news[key].snapshots or any(map(_is_urgent, findings)):
                roll.hurry()
            for batch in _batches(header, key, news[key], findings, event_ms):
                batch.lane = roll.lane
                if batch.node:
                    yield msgspec.structs.replace(batch, broadcast=True)
                yield batch

    def _forget(self, now_ms: int) -> None:
        if now_ms - self._state.swept_ms < _SWEEP_EVERY_MS:
            return
        self._state.swept_ms, oldest_ms = now_ms, now_ms - _FORGET_AFTER_MS
        senders = {
            k: sender for k, sender in self._state.senders.items() if sender.seen_ms > oldest_ms
        }
        self._state.senders = senders
        for sender in senders.values():
            sender.sources = {
                k: log for k, log in sender.sources.items() if log.seen_ms > oldest_ms
            }
            for log in sender.sources.values():
                if now_ms - log.seen_ms >= _SWEEP_EVERY_MS:
                    log.pack()
            sender.allowances = {
                k: each
                for k, each in sender.allowances.items()
                if now_ms - each.at_ms < _SWEEP_EVERY_MS
            }


def _chains(
    frames: dict[str, pl.DataFrame], batches: list[tuple[int, BatchHeader, Watch]]
) -> Iterator[tuple[int, Finding]]:
    intake = Intake(frames)
    for batch, header, watch in batches:
        for found in take_batch(watch, header, intake, batch):
            yield batch, found


def _subject_of(finding: Finding, header: BatchHeader) -> Subject:
    if finding.job is None and finding.trusted:
        return Subject(node=finding.node or short_host(header.node))
    return Subject(finding.job, finding.attempt)


def _subject_key(header: BatchHeader, about: Subject) -> str:
    if header.replay is not None:
        return header.key
    if about.node:
        return f"node/{header.cluster}/{about.node}"
    return f"job/{header.cluster}/{about.job or '@' + header.node}/{about.attempt or 0}"


def _new_boot(header: BatchHeader, sender: _Sender) -> Finding | None:
    previous, sender.boot_id = sender.boot_id, header.boot_id or sender.boot_id
    if previous in (None, sender.boot_id):
        return None
    return Finding(kind="boot", role=Role.CONTEXT, node=short_host(header.node), trusted=True)


def _is_urgent(found: Finding) -> bool:
    if found.role == Role.CONTEXT:
        return found.kind in _URGENT_CONTEXT
    return not (found.trusted and "as_of" in found.details)  # a device's running summary


def _replayed(header: BatchHeader, sender: _Sender, news: News) -> list[FindingBatch]:
    findings = list(news.ledger.entries.values())
    batches = _batches(header, header.key, news, findings, sender.seen_ms)
    if header.final:
        batches[-1].final = True
        sender.sources.clear()
        sender.watch = Watch()
    return batches


def _batches(
    header: BatchHeader, key: str, news: News, findings: list[Finding], event_ms: int
) -> list[FindingBatch]:
    for found in findings:
        found.seen_ms = event_ms
    return [
        FindingBatch(
            subject=key,
            cluster=header.cluster,
            replay=header.replay,
            job=news.about.job,
            attempt=news.about.attempt,
            node=news.about.node,
            origin=header.node,
            epoch=header.epoch,
            seq=header.seq,
            part=part,
            watermark_ms=event_ms,
            findings=some,
            snapshots=snapshots,
        )
        for part, (some, snapshots) in enumerate(in_parts(findings, news.snapshots))
    ]
