"""Where a stall began, by the dumps and by what the ranks' watchdogs logged."""

from collections import defaultdict
from functools import cached_property

from gpusleuth.detectors.dumps.process_groups import Group
from gpusleuth.detectors.dumps.wait_graph import Wait
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import whole_number
from gpusleuth.schemas.findings import Finding

# More dumps than one in this many are missing because no one collected them.
_FEW_UNDUMPED = 8
_KILLED = -9


class Origins:
    def __init__(self, job: Job, communicating: set[int]) -> None:
        """`communicating`: ranks whose stacks show a call that the dumps may not record."""
        self._job, self._graph = job, job.graph
        self.expired = bool(job.symptoms) or any(op["timed_out"] for op in job.graph.operations())
        self._counters: dict[int | None, list[Finding]] = defaultdict(list)
        for found in job.causes("work_counters"):
            self._counters[found.rank].append(found)
        self._undumped = set(range(job.roster.world_size)) - job.graph.dumped
        pending = {rank for rank in self._undumped if any(map(_is_pending, self._counters[rank]))}
        # A rank that logged a timeout was waiting, even if it dumped before it got there.
        self._waiting = job.logged_waiters | communicating | pending
        self._timeouts = [found for found in job.symptoms if found.kind == "collective_timeout"]
        self.stalled = job.graph.stalled()

    @cached_property
    def absent(self) -> dict[int, Wait]:
        """Ranks that never arrived where others wait, and that wait for no one themselves."""
        awaited = self._graph.awaited()
        free = {rank: wait for rank, wait in awaited.items() if rank not in self._waiting}
        unheard = self._undumped - self._waiting
        if unheard and (blind := self._blind_waits()):
            free = {rank: wait for rank, wait in free.items() if rank not in blind}
            free = dict.fromkeys(unheard, next(iter(blind.values()))) | free
        known = {
            rank: wait
            for rank, wait in free.items()
            if rank in self._graph.dumped or self.counters_behind(rank, wait)
        }
        absent = free if self._is_silence_telling(free.keys() - known.keys(), known) else known
        return absent or self._woken(awaited)

    def counters_behind(self, rank: int, wait: Wait) -> list[Finding]:
        """The rank's own word that it was idle, short of this collective."""
        return [
            found
            for found in self._counters.get(rank, ())
            if found.variant == wait.group.name
            and not (wait.operation["is_p2p"] or _is_pending(found))
            and (whole_number(found, "enqueued") or 0) < wait.operation["seq"]
        ]

    def _blind_waits(self) -> dict[int, Wait]:
        """Gloo's last calls that may have failed for want of a member that left no dump."""
        waits: dict[Group, Wait] = {}
        for number, rank in self._graph.ranks.items():
            group = rank.last_group
            if not (rank.is_gloo and group) or rank.operations[-1]["seq"] <= group.last_left:
                continue
            is_waiting = number in self._waiting or number in self._graph.waiters
            # With no log, a finished call tells nothing unless others wait for its caller.
            may_wait = is_waiting or (group.lacks_member and not self._job.logged_waiters)
            if group.lacks_dump and may_wait:
                waits.setdefault(group, Wait(rank.operations[-1], group)).waiters.append(number)
        return {number: wait for wait in waits.values() for number in wait.waiters}

    def _is_silence_telling(self, undumped: set[int], known: dict[int, Wait]) -> bool:
        """A missing dump points at its rank only if the others' were collected."""
        job = self._job
        lacking = self._undumped if known else undumped
        if len(lacking) > max(1, job.roster.world_size // _FEW_UNDUMPED):
            # A frozen process ignores the launcher's SIGTERM, and has to be killed.
            killed = {f.rank for f in job.causes("rank_exit") if f.details.get("code") == _KILLED}
            return undumped <= killed and len(undumped) < len(job.logged_waiters)
        if job.logged_waiters:
            return True
        if known or self.stalled:
            return False
        return self.expired or (job.quiet and len(self._graph.waiters) > 1)

    def _woken(self, awaited: dict[int, Wait]) -> dict[int, Wait]:
        """A rank that comes back after the others timed out finds them gone, and logs that."""
        timed_out = {found.rank for found in self._timeouts}
        is_whole = not self._undumped and self._job.logged_waiters >= self._graph.dumped
        return awaited if timed_out and is_whole and timed_out.isdisjoint(awaited) else {}

    @cached_property
    def late(self) -> dict[int, Wait]:
        """Ranks that made their last call only after it had timed out on the others."""
        logged = (whole_number(found, "timeout_ms") for found in self._timeouts)
        timeout_ms = min(filter(None, logged), default=None)
        timed_out = {found.rank for found in self._timeouts}
        arrivals: dict[tuple[Group, int], dict[int, int]] = defaultdict(dict)
        for number, rank in self._graph.ranks.items():
            for op in rank.operations[-1:]:
                if op["time_ms"] and not op["is_p2p"]:
                    arrivals[rank.groups[op["group"]], op["seq"]][number] = op["time_ms"]
        late: dict[int, Wait] = {}
        for (group, _), times in arrivals.items():
            if not timeout_ms or not (waiters := [rank for rank in times if rank in timed_out]):
                continue
            wait = Wait(self._graph.ranks[waiters[0]].operations[-1], group, waiters)
            deadline_ms = min(times[rank] for rank in waiters) + timeout_ms
            late |= {n: wait for n, ms in times.items() if ms > deadline_ms and n not in timed_out}
        return late


def _is_pending(counters: Finding) -> bool:
    return counters.details["enqueued"] != counters.details["completed"]
