"""Names a stall while the job still hangs, and decides when it has become an alarm."""

from functools import cached_property

from gpusleuth.detectors.jobs.activity import Activity
from gpusleuth.detectors.jobs.hangs import explain_hang
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.open_saves import open_saves
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.detectors.jobs.standstill import duration
from gpusleuth.detectors.live.counters import Standings, counters_in
from gpusleuth.detectors.live.evidence import moved_ms, ran_until_ms
from gpusleuth.detectors.live.probed import ProbedRanks
from gpusleuth.detectors.pattern import Hypothesis
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.notation import NCCL_PROBES
from gpusleuth.schemas.verdict import Evidence

# A stall is an alarm after this many times the job's longest pause so far, within these bounds.
_TIMES_LONGEST_PAUSE = 3
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 180, 3600
_PATIENCE_WITH_A_REASON_S = 1200
_MOST_CITED = 2
_WAITING = (Activity.COMMUNICATING, Activity.AWAITING_GPU)
_DOING = {Activity.SAVING: "is writing a checkpoint", Activity.LOADING: "waits for its data loader"}
_WATCH = Remedy(
    "watch", "It may be an ordinary pause. The verdict is resolved as soon as the job moves again."
)
_CONTINUE = Remedy(
    "inspect_rank",
    "Find out who stopped the process: a debugger, Ctrl-Z or kill -STOP. `kill -CONT PID` on its"
    " node lets the job go on. Drain nothing.",
)


def is_watched(job: Job) -> bool:
    """Whether live counters decide if the job hangs. Once it has failed, its errors do."""
    return bool(job.of("motion")) and not job.failures


class Stall:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._exits = {found.rank: found for found in job.of("process_exit")}
        motions = job.of("motion")
        heard = [found for found in motions if found.node not in job.silent_nodes]
        ran_ms = max(map(ran_until_ms, heard), default=0)
        # A node that no longer reports says nothing of now, unless all have stood still since.
        self._nodes = [
            found
            for found in motions
            if (
                found.details["is_still"] and found.seen_ms >= ran_ms
                if found.node in job.silent_nodes
                else found.details["is_still"] or not self._has_ended(found)
            )
        ]
        counters = [counter for found in self._nodes for counter in counters_in(found)]
        self._ranks = {counter.rank for counter in counters}
        self.standings = Standings(counters)
        self._probed = ProbedRanks(counters, job.roster.world_size)
        by_time = sorted(job.of("stack"), key=lambda stack: stack.seen_ms)
        self._stacks = {stack.rank: stack for stack in by_time if stack.rank is not None}

    @classmethod
    def of(cls, job: Job) -> "Stall":
        """Several patterns ask, and a large job's counters take long to compare."""
        return job.once(cls)

    def _has_ended(self, motion: Finding) -> bool:
        return bool(self._exits) and all(c.rank in self._exits for c in counters_in(motion))

    @property
    def since_ms(self) -> int:
        """When the last node to stop did so."""
        return max(map(moved_ms, self._nodes))

    @property
    def is_unexplained(self) -> bool:
        """Whether ranks wait, and no rank is seen to be halted or to take an ordinary pause."""
        if not self._stands_still or not self.waiters or self._halted:
            return False
        busy = self._culprits.keys() & self._stacks.keys()
        return not any(self._stacks[rank].details["is_pause"] for rank in busy)

    @property
    def _stands_still(self) -> bool:
        ended_well = {rank for rank, found in self._exits.items() if found.details["code"] == 0}
        return (
            all(found.details["is_still"] for found in self._nodes)
            and not self._ranks <= ended_well
            and not self._job.completed
        )

    def _doing(self, rank: int) -> object:
        return self._stacks[rank].details["activity"] if rank in self._stacks else None

    @cached_property
    def _halted(self) -> dict[int, Finding]:
        """Ranks whose process is stopped or gone while others live."""
        stopped = {f.rank: f for f in self._job.of("process_state") if f.details["is_stopped"]}
        gone = {} if self._ranks <= self._exits.keys() else self._exits
        halted = {rank: found for rank, found in (gone | stopped).items() if rank is not None}
        return {} if self._ranks <= halted.keys() else halted

    @cached_property
    def waiters(self) -> set[int]:
        communicating = {r for r in self._stacks if self._doing(r) == Activity.COMMUNICATING}
        # Probes watch jobs of every kind, and an idle server's ranks wait for requests that way.
        communicating -= self._probed.ranks
        waiters = self.standings.waiters | communicating | self._probed.stuck
        return waiters - self._halted.keys()

    def _is_surely_away(self, rank: int) -> bool:
        """Whether a rank that lags is not just waiting for its GPU while its peers run ahead."""
        doing = self._doing(rank)
        if rank not in self._probed.ranks:
            return True
        if doing in _WAITING or rank in self._probed.blocked:
            return False
        return doing in _DOING or self._probed.is_away(rank)

    def _cited(self, rank: int, text: str) -> Evidence:
        source = NCCL_PROBES if rank in self._probed.ranks else "progress"
        return Evidence(source=source, node=self._job.roster.seat(rank).node, text=text)

    @cached_property
    def _culprits(self) -> dict[int, Evidence]:
        if self._halted:
            return {rank: cite(found) for rank, found in self._halted.items()}
        # Counters leave out sends and receives, so a rank that waits in one looks idle.
        in_dumps = self._job.graph.waiters - self._job.graph.stalled().keys()
        lagging = {
            rank: self._cited(rank, why)
            for rank, why in (self.standings.culprits() or self._probed.bystanders()).items()
            if self._doing(rank) != Activity.COMMUNICATING
            and rank not in in_dumps
            and self._is_surely_away(rank)
        }
        if not lagging and self._ranks <= self._stacks.keys():
            busy = [rank for rank in self._ranks if self._doing(rank) not in _WAITING]
            lagging = {
                rank: self._cited(
                    rank, f"rank {rank} is in no communication call, as its peers are"
                )
                for rank in busy
                if rank not in self.waiters and rank not in self._probed.ranks
            }
        return {} if self._job.is_most_ranks(len(lagging)) else lagging

    @cached_property
    def _patience_s(self) -> float:
        pause_s = max(whole_number(found, "longest_pause_ms") or 0 for found in self._nodes) / 1000
        busy = self._culprits.keys() or self._stacks.keys()
        has_reason = (
            any(found.details["is_starting"] for found in self._nodes)
            or any(self._stacks[rank].details["is_pause"] for rank in busy & self._stacks.keys())
            or self._probed.is_any_working
            or open_saves(self._job)
        )
        least_s = _PATIENCE_WITH_A_REASON_S if has_reason else _LEAST_PATIENCE_S
        return min(max(least_s, _TIMES_LONGEST_PAUSE * pause_s), _MOST_PATIENCE_S)

    def _story(self, activity: Activity | None) -> str:
        ranks = sorted(self._culprits)
        waiting = counted(len(self.waiters - set(ranks)), "rank")
        if not ranks:
            return f"the job stands still with {waiting} waiting, and no rank can be singled out"
        if self._halted:
            is_stopped = self._halted[ranks[0]].kind == "process_state"
            how = "has been stopped" if is_stopped else "has exited"
        else:
            how = _DOING[activity] if activity else "holds up the job"
        return f"{name_culprits(map(self._job.roster.seat, ranks))} {how}, with {waiting} waiting"

    def explain(self, activity: Activity | None = None) -> Hypothesis | None:
        """With an `activity`, only if that is what the culprits are busy with."""
        if not self._stands_still or not self.waiters:
            return None
        ranks = sorted(self._culprits)
        if activity and (self._halted or {self._doing(rank) for rank in ranks} != {activity}):
            return None
        evidence = [self._culprits[rank] for rank in ranks[:_MOST_CITED]]
        lags = {} if ranks else self.standings.culprits()
        evidence += [self._cited(*each) for each in self._probed.remarks(lags)]
        for rank in (ranks or sorted(self.waiters))[:_MOST_CITED]:
            if stack := self._stacks.get(rank):
                text = f"rank {rank} is in {stack.details['frames']}"
                evidence.append(Evidence(source=stack.source, node=stack.node, text=text))
        hypothesis = Hypothesis(
            self._story(activity),
            [self._job.roster.seat(rank) for rank in ranks],
            evidence or [self._cited(min(self.waiters), "no rank's counters move")],
            "high" if self._halted else "medium",
            waiters=self.waiters,
        )
        # Dumps know more than counters: sends and receives, and cycles.
        if not ranks and self._ranks <= self._job.graph.dumped:
            hypothesis = explain_hang(self._job) or hypothesis
        if unseen := self._job.roster.world_size - len(self._ranks):
            hypothesis.missing.append(f"The counters of {counted(unseen, 'rank')}")
        if any(found.kind == "process_state" for found in self._halted.values()):
            hypothesis.remedy = _CONTINUE
        if self._halted:
            return hypothesis
        still_s = min(whole_number(found, "still_ms") or 0 for found in self._nodes) / 1000
        if not self.standings.waiters:
            still_s = min(still_s, self._probed.stuck_s)
        if still_s < self._patience_s:
            hypothesis.severity, hypothesis.remedy = "info", _WATCH
        else:
            hypothesis.summary += f", for over {duration(self._patience_s)}"
        return hypothesis
