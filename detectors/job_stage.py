"""The second stage, keyed by job or node: findings in, verdicts and their revisions out."""

from bisect import bisect_right, insort

import msgspec

from gpusleuth.detectors.catalog import Catalog
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.ledger import Ledger
from gpusleuth.detectors.live.evidence import current_findings, current_snapshots, is_moving
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.detectors.silence.absences import Absences
from gpusleuth.detectors.silence.findings import silence_of
from gpusleuth.detectors.silence.fleet import Fleet, incident_of
from gpusleuth.detectors.silence.lanes import Lanes
from gpusleuth.detectors.state import Cursor, dump_state, load_state, pack, unpack
from gpusleuth.detectors.verdicts.judge import Judge
from gpusleuth.detectors.verdicts.revisions import revise
from gpusleuth.detectors.window import MOST_OF_A_KIND_ON_A_NODE, QUIET_MS, Window, event_time
from gpusleuth.schemas.findings import Finding, FindingBatch
from gpusleuth.schemas.verdict import Verdict

_DAY_MS = 86_400_000
_KEEP_JOB_MS = 2 * _DAY_MS
_KEEP_NODE_MS = 30 * _DAY_MS
_EXPIRE_EVERY_MS = _PACK_AFTER_MS = 600_000


class _Node(msgspec.Struct):
    """A copy of a node's findings. Every partition has every node's, so they are kept packed."""

    packed: bytes = b""
    cursors: dict[str, Cursor] = {}
    arrived_ms: int = 0

    def ledger(self) -> Ledger:
        return unpack(self.packed, Ledger) if self.packed else Ledger()

    def add(self, findings: list[Finding]) -> None:
        ledger = self.ledger()
        for finding in findings:
            ledger.add(finding, MOST_OF_A_KIND_ON_A_NODE)
        self.packed = pack(ledger)


class _State(msgspec.Struct):
    windows: dict[str, Window] = {}
    nodes: dict[str, _Node] = {}
    node_news: list[FindingBatch] = []  # from beyond the horizon
    lanes: Lanes = msgspec.field(default_factory=Lanes)
    absences: Absences = msgspec.field(default_factory=Absences)
    fleet: Fleet | None = None  # on the partition that holds the fleet's key
    arrived_ms: int = 0
    expired_ms: int = 0


class JobStage:
    def __init__(self, settings: DetectSettings) -> None:
        self._settings = settings
        self._catalog = Catalog(settings)
        self._settle_ms = round(settings.settle_seconds * 1000)
        self._grace_ms = round(settings.grace_seconds * 1000)
        self._state = _State()

    def snapshot(self) -> bytes:
        return dump_state(self._state)

    def restore(self, snapshot: bytes) -> None:
        self._state = load_state(snapshot, _State)

    def process(self, batch: FindingBatch, arrived_ms: int) -> list[Verdict]:
        state = self._state
        state.arrived_ms = arrived_ms
        verdicts = []
        if batch.pulse:
            verdicts = self._take_pulse(batch)
        elif batch.broadcast:
            insort(state.node_news, batch, key=event_time)
        elif batch.subject:
            verdicts = self._accept(batch)
        else:
            state.lanes.skip_to(arrived_ms)
            verdicts = self._sweep()
        if arrived_ms - state.expired_ms >= _EXPIRE_EVERY_MS:
            self._expire()
        return verdicts

    def _take_pulse(self, batch: FindingBatch) -> list[Verdict]:
        state = self._state
        if not batch.broadcast:
            state.fleet = state.fleet or Fleet()
        if not (pulses := state.lanes.receive(batch, state.arrived_ms)):
            return []
        changed = [absence for pulse in pulses for absence in state.absences.note(pulse)]
        changed += state.absences.count(state.lanes, self._grace_ms)
        if heard_ms := {absence.host: absence.last.heard_ms for absence in changed}:
            for window in state.windows.values():
                ours = window.nodes & heard_ms.keys()
                if any(window.can_be_explained_by(heard_ms[host]) for host in ours):
                    window.look_again(state.lanes.watermark())
        judged = state.fleet.judge(state.absences, state.lanes, self._judge) if state.fleet else []
        return judged + self._sweep()

    def _accept(self, batch: FindingBatch) -> list[Verdict]:
        windows = self._state.windows
        if batch.subject not in windows:
            windows[batch.subject] = Window(
                msgspec.structs.replace(batch, findings=[], snapshots=[])
            )
        window = windows[batch.subject]
        window.arrived_ms = self._state.arrived_ms
        if not window.accept(batch) or batch.replay is None:
            return []
        # Saved files have an end, so they need no waiting: they are judged once, whole.
        window.pending.clear()
        window.take(batch)
        if not batch.final:
            return []
        findings, snapshots = window.ledger.findings(), list(window.snapshots.values())
        window.ledger, window.snapshots = Ledger(), {}
        return self._judge(batch.cluster, batch.replay).saved_files(findings, snapshots)

    def _note_node(self, batch: FindingBatch) -> None:
        node = self._state.nodes.setdefault(batch.subject, _Node())
        cursor = node.cursors.setdefault(batch.origin, Cursor())
        if not cursor.advance(batch.epoch, batch.seq, batch.part):
            return
        node.arrived_ms = self._state.arrived_ms
        node.add(batch.findings)
        # A fault can reach us after the job that it broke has been judged.
        times_ms = [batch.watermark_ms, *filter(None, (f.last.time_ms for f in batch.findings))]
        for window in self._state.windows.values():
            is_concerned = batch.node in window.nodes and window.can_be_explained_by(min(times_ms))
            if is_concerned and window.has_open_verdict:
                window.look_again(batch.watermark_ms + self._settle_ms)

    def _sweep(self) -> list[Verdict]:
        state, verdicts = self._state, []
        due = bisect_right(state.node_news, state.lanes.horizon_ms, key=event_time)
        for batch in state.node_news[:due]:
            self._note_node(batch)
        del state.node_news[:due]
        awaited = state.absences.awaited()
        for lane in state.lanes.lanes:
            awaited |= lane.behind
        for window in state.windows.values():
            if window.is_waiting:
                for at_ms in window.advance(self._watermark(window, awaited), self._settle_ms):
                    revised = revise(window.published, self._judge_live(window, at_ms), at_ms)
                    if not window.opened_by.node and any(v.status == "resolved" for v in revised):
                        window.close_episode()
                    verdicts += revised
        return verdicts

    def _watermark(self, window: Window, awaited: dict[str, int]) -> int:
        """The event time up to which every member that still reports has been heard."""
        watermark_ms, subject = self._state.lanes.watermark(window.lanes), window.opened_by
        if not awaited or subject.node:
            return watermark_ms
        names = (f"{subject.cluster}/{member}" for member in window.members)
        return min(watermark_ms, *(awaited.get(name, watermark_ms) for name in names))

    def _judge(self, cluster: str, replay: str | None = None) -> Judge:
        return Judge(self._catalog, self._settings, cluster, replay)

    def _judge_live(self, window: Window, at_ms: int) -> list[Verdict]:
        subject, findings = window.opened_by, window.ledger.findings()
        judge = self._judge(subject.cluster)
        if subject.node:
            return judge.live_machine(Machines(findings))
        job = Job(
            subject.job,
            subject.attempt,
            current_findings(findings),
            current_snapshots(findings, list(window.snapshots.values())),
            quiet=at_ms - window.last_sign_ms >= QUIET_MS and not is_moving(findings),
        )
        window.ended_ms = window.last_sign_ms if job.has_ended else None
        # A log that names no host is most likely about the machine that reads it.
        names = job.roster.nodes or set(window.members)
        window.nodes |= names
        gone = [a for a in self._state.absences.gone(subject.cluster) if a.host in window.nodes]
        # A node that has been rebooted is lost only to the jobs that it has not served since.
        served_ms = {found.node: found.seen_ms for found in job.of("motion")}
        gone = [a for a in gone if not a.rebooted_ms or served_ms.get(a.host, 0) < a.rebooted_ms]
        job.silent_nodes = {absence.host for absence in gone}
        alone = {a.host: a for a in gone if a.kind == "alone" and a.host in job.roster.nodes}
        job.silences = [silence_of(alone[host]) for host in sorted(alone)]
        nodes = (self._state.nodes.get(f"node/{subject.cluster}/{name}") for name in sorted(names))
        machines = Machines([each for node in nodes if node for each in node.ledger().findings()])
        verdicts = judge.live_job(job, machines, window.episode)
        for verdict in verdicts:
            if verdict.pattern == "node_silent" and verdict.culprits[0].node in alone:
                verdict.caused_by = judge.id_of(incident_of(alone[verdict.culprits[0].node]))
        return verdicts

    def _expire(self) -> None:
        state = self._state
        now_ms = state.expired_ms = state.arrived_ms
        state.windows = {
            key: window
            for key, window in state.windows.items()
            if window.is_waiting
            or now_ms - window.arrived_ms
            < (_KEEP_NODE_MS if window.opened_by.node else _KEEP_JOB_MS)
        }
        for window in state.windows.values():
            if now_ms - window.arrived_ms >= _PACK_AFTER_MS:
                window.pack_unless_waiting()
        state.absences.forget(now_ms)
        state.nodes = {
            key: node
            for key, node in state.nodes.items()
            if now_ms - node.arrived_ms < _KEEP_NODE_MS
        }
