"""All that is known of one job, and the questions that patterns ask of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from msgspec.structs import replace

from gpusleuth.detectors.dumps.wait_graph import WaitGraph
from gpusleuth.detectors.jobs.roster import Roster, only, whole_number
from gpusleuth.detectors.jobs.stops import TEARDOWN_KINDS, Stop, reason_of, stop_among
from gpusleuth.detectors.signatures.symptoms import WAITING_KINDS
from gpusleuth.detectors.stamps import gap, surely_before
from gpusleuth.schemas.findings import Finding, RankSnapshot, Role, Stamp
from gpusleuth.schemas.verdict import Culprit

T = TypeVar("T")

# A few progress lines may trail a failure, from other ranks or out of a buffer.
_STEPS_THAT_SHOW_RECOVERY = 3
_SECONDS_THAT_SHOW_RECOVERY = 120
_ZONE_STEP_S = 900
_RESTART_KINDS = ("restart", "rank_init", "world_size")
# A silence is a stall once it is this long, and this many times the usual wait for a step.
_LONG_SILENCE_S = 1200
_LONG_SILENCE_STEPS = 10
_HOUR_S = 3600


class Job:
    def __init__(
        self,
        name: str | None,
        attempt: int | None,
        findings: Sequence[Finding],
        snapshots: Sequence[RankSnapshot],
        *,
        quiet: bool = True,
    ) -> None:
        """`quiet`: nothing more is expected, as at the end of saved files."""
        self.name, self.attempt = name, attempt
        self.quiet = quiet
        self.silent_nodes: Collection[str] = ()
        # Of those of its nodes that fell silent alone and unannounced, and so may have died.
        self.silences: list[Finding] = []
        self._views: dict[object, Any] = {}
        findings = _with_host_names(findings)
        self.roster = Roster(findings, snapshots)
        self._steps = {found.source: found.era for found in findings if found.kind == "progress"}
        restarted_after = self._restarts(findings)
        self.findings = [
            self.roster.locate(found)
            for found in findings
            if found.role == Role.CONTEXT or found.era > restarted_after.get(found.source, -1)
        ]
        self._by_kind: dict[str, list[Finding]] = defaultdict(list)
        for found in self.findings:
            self._by_kind[found.kind].append(found)
        # Of several dumps of one rank, the latest; none from a run before this one.
        self.dumps: dict[int, RankSnapshot] = {
            snapshot.dump["rank"]: snapshot
            for snapshot in sorted(
                snapshots, key=lambda s: (_taken(s).time_ms or 0, s.dump["source"])
            )
            if snapshot.dump["rank"] is not None and not self.started_after(_taken(snapshot), 3600)
        }

    def _restarts(self, findings: Sequence[Finding]) -> dict[str, int]:
        """For each log, the last era that ended in a failure from which the job was restarted."""
        last_start = {f.source: f.position for f in findings if f.kind in _RESTART_KINDS}
        return {
            found.source: found.era
            for found in findings
            if found.role == Role.ENDING
            and found.position < last_start.get(found.source, -1)
            and self._steps.get(found.source, 0) - found.era >= _STEPS_THAT_SHOW_RECOVERY
        }

    def once(self, view: Callable[["Job"], T]) -> T:
        if view not in self._views:
            self._views[view] = view(self)
        made: T = self._views[view]
        return made

    def of(self, *kinds: str) -> list[Finding]:
        return [found for kind in kinds for found in self._by_kind.get(kind, ())]

    def went_on_after(self, found: Finding) -> bool:
        steps_after = self._steps.get(found.source, found.era) - found.era
        return steps_after >= _STEPS_THAT_SHOW_RECOVERY or self.progressed_after(found.last)

    def progressed_after(self, stamp: Stamp) -> bool:
        signs = self.of("progress", "finished")
        return any(surely_before(stamp, sign.last, _SECONDS_THAT_SHOW_RECOVERY) for sign in signs)

    def started_after(self, stamp: Stamp, by_s: float = 0) -> bool:
        starts = self.of("log_start")
        return bool(starts) and all(surely_before(stamp, start.first, by_s) for start in starts)

    def ended_before(self, stamp: Stamp, by_s: float) -> bool:
        if self._exits and all(surely_before(found.last, stamp) for found in self._exits):
            return True
        ends = [found.last for found in self.failures if gap(found.last, stamp)]
        return bool(ends) and all(surely_before(end, stamp, by_s) for end in ends)

    @cached_property
    def _exits(self) -> list[Finding]:
        """Of its processes, if all have exited with no error."""
        exits = [found for found in self.of("process_exit") if found.details["code"] == 0]
        living = {(f.node, f.pid) for f in self.of("rank_place")} - {(f.node, f.pid) for f in exits}
        return [] if living else exits

    @property
    def has_ended(self) -> bool:
        return bool(self._exits) or any(found.role == Role.ENDING for found in self.failures)

    @cached_property
    def completed(self) -> bool:
        # A requeued job has a record for each run, the latest last.
        states = {found.variant for found in self.of("job_state")[-1:]}
        finished = any(not self.went_on_after(found) for found in self.of("finished"))
        return finished or states == {"COMPLETED"}

    @cached_property
    def stop(self) -> Stop | None:
        """Set if a scheduler or a person ended the job, and nothing had failed before."""
        return stop_among(self._lasting_signs)

    @cached_property
    def failures(self) -> list[Finding]:
        """The signs of failure that the job did not outlive. Empty for a job that is well.

        What follows from a stop from outside is not among them.
        """
        if self.stop:
            return [f for f in self._lasting_signs if reason_of(f) or f.kind in TEARDOWN_KINDS]
        return self._lasting_signs

    @cached_property
    def silence_before_stop_s(self) -> float | None:
        """How long the job had made no step when it was ended, if that is far from its habit."""
        steps = max(self.of("progress"), key=lambda found: found.era, default=None)
        if not self.stop or self.stop.is_partial or not steps:
            return None
        since = (gap(f.last, self.stop.notices[0].first) for f in self.of("progress", "finished"))
        silence = min((each.seconds for each in since if each and not each.slack), default=0)
        spans = (gap(start.first, steps.last) for start in self.of("log_start"))
        usual = max((span.seconds for span in spans if span), default=0) / max(steps.era, 1)
        # The scheduler and a container may print their clocks in different zones.
        if silence % _HOUR_S <= min(2 * usual, _LONG_SILENCE_S):
            return None
        return silence if silence > max(_LONG_SILENCE_S, _LONG_SILENCE_STEPS * usual) else None

    @cached_property
    def _lasting_signs(self) -> list[Finding]:
        signs = [found for found in self.findings if found.role not in (Role.CONTEXT, Role.CLUE)]
        if self.completed:
            for last in self.of("job_state")[-1:]:
                signs = [f for f in signs if f.source != last.source or f.position >= last.position]
            # A batch script can exit 0 around a launcher that failed.
            lasting = [f for f in signs if f.role == Role.ENDING and not self.went_on_after(f)]
            return lasting and [f for f in signs if not self.went_on_after(f)]
        lasting = [found for found in signs if not self.went_on_after(found)]
        if any(found.role != Role.RAISED for found in lasting):
            # Output flushed at exit can follow an error that was fatal all the same.
            trailed = [
                f for f in signs if f.role == Role.FATAL and not self.progressed_after(f.last)
            ]
            kept = {id(found) for found in (*lasting, *trailed)}
            return [found for found in signs if id(found) in kept]
        return [found for found in lasting if self.quiet and not found.details.get("logged")]

    def causes(self, *kinds: str) -> list[Finding]:
        """Findings of these kinds that can explain the failure: the job did not get past them."""
        failing = {id(found) for found in self.failures}
        return [
            found
            for found in self.of(*kinds)
            if id(found) in failing
            or (failing and not self.went_on_after(found) and not self._is_teardown(found))
        ]

    def _is_teardown(self, found: Finding) -> bool:
        if not self.stop or found.role == Role.CONTEXT:
            return False
        return found.role != Role.CLUE or found.kind in WAITING_KINDS or self.stop.led_to(found)

    @cached_property
    def symptoms(self) -> list[Finding]:
        """What the waiting ranks logged."""
        symptoms = self.causes(*WAITING_KINDS)
        # Before PyTorch 2.2 a timeout names only its rank in the group, which is the global
        # one if every timeout is in the same collective and no two have the same rank.
        unranked = [f for f in symptoms if f.rank is None and "group_rank" in f.details]
        if len({found.details.get("seq") for found in unranked}) == 1:
            for found in unranked:
                found.rank = whole_number(found, "group_rank")
        return symptoms

    @cached_property
    def logged_waiters(self) -> set[int]:
        return {found.rank for found in self.symptoms if found.rank is not None}

    @cached_property
    def graph(self) -> WaitGraph:
        return WaitGraph(self.dumps, self.roster.world_size)

    def ran_on_after_dumps(self) -> bool:
        taken_ms = [ms for snapshot in self.dumps.values() if (ms := _taken(snapshot).time_ms)]
        if self.completed or not taken_ms:
            return self.completed
        for progress in self.of("progress"):
            if between := gap(Stamp(max(taken_ms)), progress.last):
                # A log with no zone is off by some number of quarter hours.
                zone_s = (
                    round(between.seconds / _ZONE_STEP_S) * _ZONE_STEP_S if between.slack else 0
                )
                if between.seconds - zone_s > 1:
                    return True
        return False

    def culprit_of(self, found: Finding) -> Culprit | None:
        if found.rank is not None:
            return self.roster.seat(found.rank)
        return Culprit(found.node) if found.node else None

    def culprits_of(self, findings: Iterable[Finding]) -> list[Culprit]:
        return list(dict.fromkeys(filter(None, map(self.culprit_of, findings))))

    def is_most_ranks(self, count: int) -> bool:
        """A fault on this many ranks at once is the job's, not any one rank's or machine's."""
        return count > 1 and count * 2 > self.roster.world_size


def _with_host_names(findings: Sequence[Finding]) -> list[Finding]:
    """Ray knows a node by its address, and everything else by its name."""
    owners = defaultdict(list)
    for found in findings:
        if found.kind == "address":
            owners[found.variant].append(found.node)
    hosts: dict[str, str | None]
    hosts = {address: host for address, nodes in owners.items() if (host := only(nodes))}
    hosts["localhost"] = None  # torchrun's name for any machine that it cannot resolve
    return [replace(f, node=hosts[f.node]) if f.node in hosts else f for f in findings]


def _taken(snapshot: RankSnapshot) -> Stamp:
    """When the rank last queued an operation."""
    return Stamp(max((op["time_ms"] or 0 for op in snapshot.operations), default=0) or None)
