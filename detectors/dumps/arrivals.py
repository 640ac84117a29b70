"""Who enters collectives late, step after step, going by Flight Recorder dumps alone.

A dump says when each operation was queued, on that host's clock. Where the last rank to arrive goes
straight on to its next operation while the others take long, they were blocked until it came. Such
moments set the clocks right, and a rank is then busy for as long as it waits in none of its groups.
So lateness that is only passed on counts against no one, nor does a CPU that is less far ahead of
its GPU.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from gpusleuth.detectors.dumps.clock_skew import skews
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import only
from gpusleuth.detectors.pace.rank_comparison import Lag, Round, compare
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import RankSnapshot
from gpusleuth.schemas.verdict import Evidence

_FEWEST_STEPS = 8
# Anything shorter may be the operating system's scheduling.
_LEAST_LATE_MS = 20
_BLOCKED = 3
_MOST_OPERATIONS = 100_000
# With no count of tokens to bear it out, a changing laggard must cost this much.
_LEAST_UNEVEN_COST = 0.25

# Sibling groups may share a name.
_Group = tuple[str, str | None]


@dataclass(slots=True)
class _Collective:
    """By rank, in milliseconds."""

    queued: dict[int, int] = field(default_factory=dict)
    until_next: dict[int, int] = field(default_factory=dict)
    ran: dict[int, float] = field(default_factory=dict)

    @property
    def is_timed(self) -> bool:
        return len(self.ran) == len(self.queued)

    @property
    def shows_waiting(self) -> bool:
        spans = (self.ran if self.is_timed else self.until_next).values()
        if len(spans) < len(self.queued) or (gap := max(spans) - min(spans)) < _LEAST_LATE_MS:
            return False
        if self.is_timed:
            return True
        # If all came together, a few long spans are work that followed it.
        most_took_long = 2 * sum(span > min(spans) + gap / 2 for span in spans) > len(spans)
        apart = max(self.queued.values()) - min(self.queued.values())
        return max(spans) > _BLOCKED * min(spans) and (most_took_long or apart > gap / 4)

    @property
    def doubt_ms(self) -> int:
        """Work that follows it may differ between ranks, and so blurs their shared moment."""
        return 0 if self.is_timed else min(self.until_next.values())

    def shared_moment(self) -> Mapping[int, float]:
        if self.is_timed:
            return self.queued
        return {rank: time + self.until_next[rank] for rank, time in self.queued.items()}

    def waits(self, skew: Mapping[int, float]) -> tuple[float, dict[int, float]]:
        """When the last rank came, and how long each waited for it."""
        came = {rank: time - skew.get(rank, 0) for rank, time in self.queued.items()}
        last = max(came.values())
        if self.is_timed:
            shortest = min(self.ran.values())
            return last, {rank: ran - shortest for rank, ran in self.ran.items()}
        # A rank that went on well before the last one came was not blocked.
        return last, {
            rank: min(last - came[rank], span)
            for rank, span in self.until_next.items()
            if span > 0.75 * (last - came[rank])
        }


class _Timeline:
    def __init__(self, dumps: Mapping[int, RankSnapshot]) -> None:
        self.members: dict[_Group, set[int]] = defaultdict(set)
        self._groups: dict[int, dict[str, _Group]] = {}
        seen: dict[_Group, dict[int, _Collective]] = defaultdict(lambda: defaultdict(_Collective))
        for rank, snapshot in dumps.items():
            listed = {group["group"]: group["members"] for group in snapshot.groups}
            names = {op["group"] for op in snapshot.operations}
            self._groups[rank] = {name: (name, listed.get(name)) for name in names}
            own = {name: seen[group] for name, group in self._groups[rank].items()}
            for group in self._groups[rank].values():
                self.members[group].add(rank)
            later, later_position = None, None
            for op in reversed(snapshot.operations):
                if (time := op["time_ms"]) and not op["is_p2p"]:
                    collective = own[op["group"]][op["seq"]]
                    collective.queued[rank] = time
                    if later and later_position == op["position"] + 1:
                        collective.until_next[rank] = later - time
                    if op["duration_ms"] is not None:
                        collective.ran[rank] = op["duration_ms"]
                later, later_position = time, op["position"]
        self.collectives = {
            (group, seq): collective
            for group, by_seq in seen.items()
            for seq, collective in by_seq.items()
            if len(collective.queued) == len(self.members[group]) > 1
        }

    def key_of(self, rank: int, op: Row) -> tuple[_Group, int]:
        return self._groups[rank][op["group"]], op["seq"]

    def closest_to(self, rank: int) -> set[int]:
        groups = (self.members[group] for group in sorted(self._groups[rank].values(), key=str))
        return min((members for members in groups if len(members) > 1), key=len, default={rank})


def _surest(telling: Sequence[_Collective]) -> list[_Collective]:
    least = sorted(each.doubt_ms for each in telling)[_FEWEST_STEPS - 1]
    return [each for each in telling if each.doubt_ms <= 2 * least + _LEAST_LATE_MS]


def _unbroken(operations: Sequence[Row]) -> list[Row]:
    """The latest operations, as far back as none of a busy group has been left out."""
    finished = [op for op in operations if op["finished"] and op["time_ms"]]
    counts = Counter(op["group"] for op in finished)
    most = max(counts.values(), default=0)
    firsts = {op["group"]: index for index, op in reversed(list(enumerate(finished)))}
    return finished[max((firsts[g] for g, n in counts.items() if n == most), default=0) :]


def _shape(op: Row) -> tuple[str, str | None]:
    return op["name"], op["input_sizes"] if "reduce" in op["name"] else None


def _roles(recent: Mapping[int, list[Row]]) -> dict[int, int]:
    """Ranks that keep making the same calls do the same work."""
    numbers: dict[frozenset[object], int] = {}
    roles = {}
    for rank, operations in sorted(recent.items()):
        calls = Counter(map(_shape, operations))
        habit = frozenset[object](call for call, n in calls.items() if n >= _FEWEST_STEPS / 2)
        roles[rank] = numbers.setdefault(habit, len(numbers))
    return roles


def _step_ends(released: Sequence[tuple[object, float]]) -> list[tuple[float, float]]:
    """For each step of one rank: its end, and a moment of the quiet that follows it."""
    counts = Counter(call for call, _ in released)
    regular = [call for call, count in counts.items() if count >= _FEWEST_STEPS]
    if not regular:
        return []
    once_a_step = min(regular, key=counts.__getitem__)
    times = [time for _, time in released]
    marks = [index for index, (call, _) in enumerate(released) if call == once_a_step]
    usual = (times[marks[-1]] - times[marks[0]]) / len(marks)
    marks = [b for a, b in pairwise(marks) if times[b] - times[a] > usual / 4]
    gaps = (
        max(pairwise(times[a : b + 1]), key=lambda gap: gap[1] - gap[0]) for a, b in pairwise(marks)
    )
    return [(end, (end + following) / 2) for end, following in gaps]


def _lag_by_step(job: Job, timeline: _Timeline, skew: Mapping[int, float]) -> Lag | None:
    recent = {rank: _unbroken(job.dumps[rank].operations) for rank in skew}
    if not all(recent.values()):
        return None
    waits = {key: collective.waits(skew) for key, collective in timeline.collectives.items()}
    start = max(ops[0]["time_ms"] - skew[rank] for rank, ops in recent.items())
    first = min(recent)
    keys = ((op, timeline.key_of(first, op)) for op in recent[first] if not op["is_p2p"])
    released = [((key[0], _shape(op)), waits[key][0]) for op, key in keys if key in waits]
    ends = _step_ends([(call, time) for call, time in released if time >= start])
    if len(ends) <= _FEWEST_STEPS:
        return None
    cuts = [quiet for _, quiet in ends]
    waited = [dict.fromkeys(skew, 0.0) for _ in range(len(cuts) + 1)]
    for last, by_rank in waits.values():
        step = waited[bisect_left(cuts, last)]
        for rank in by_rank.keys() & step.keys():
            step[rank] += by_rank[rank] / 1000
    lengths = [(end - before) / 1000 for (before, _), (end, _) in pairwise(ends)]
    rounds = [
        Round(None, {rank: length - wait for rank, wait in step.items()}, length=length)
        for length, step in zip(lengths, waited[1:], strict=False)
    ]
    return compare(rounds, _roles(recent))


def _convinces(lag: Lag, job: Job, timeline: _Timeline) -> bool:
    if lag.slow_s - lag.typical_s < _LEAST_LATE_MS / 1000:
        return False
    if lag.cause != "rank":
        return lag.cause == "changing" and lag.cost >= _LEAST_UNEVEN_COST
    # A neighbour whose clock is unknown may be the one that makes it late.
    if not all(timeline.closest_to(rank) <= lag.rounds[-1].busy.keys() for rank in lag.ranks):
        return False
    # Gloo records no sends, so ranks that are late together may be a pipeline or one of its stages.
    nodes = {job.roster.seat(rank).node for rank in lag.ranks}
    on_one_node = len(nodes) == 1 and None not in nodes and len(job.roster.nodes) > 1
    return on_one_node or set(lag.ranks) < timeline.closest_to(lag.ranks[0])


def _is_worth_a_look(job: Job) -> bool:
    """A rank with no dump may be the one that made its neighbours late."""
    if job.failures or len(job.dumps) < max(job.roster.world_size, 2):
        return False
    if sum(len(snapshot.operations) for snapshot in job.dumps.values()) > _MOST_OPERATIONS:
        return False
    # The dumps of a very large job keep too short a history, which one of them shows.
    kept = Counter(op["group"] for op in job.dumps[min(job.dumps)].operations if op["finished"])
    return max(kept.values(), default=0) > _FEWEST_STEPS + 2


def _cite(job: Job, lag: Lag, rank: int) -> Evidence:
    waited = median((each.length or 0) - each.busy[rank] for each in lag.rounds)
    text = (
        f"rank {rank} waits {waited:.3g} s a step for other ranks to enter its collectives"
        f" (median of {len(lag.rounds)} steps)"
    )
    source, node = job.dumps[rank].dump["source"] or "", job.roster.seat(rank).node
    return Evidence(source=source, line=None, node=node, time=None, text=text)


def arrival_lag(job: Job) -> tuple[Lag, list[Evidence]] | None:
    if not _is_worth_a_look(job):
        return None
    timeline = _Timeline(job.dumps)
    telling = [each for each in timeline.collectives.values() if each.shows_waiting]
    blocking = only(snapshot.dump["backend"] for snapshot in job.dumps.values()) == "gloo"
    nodes = {job.roster.seat(rank).node for rank in job.dumps}
    if len(telling) >= _FEWEST_STEPS:
        skew = skews(each.shared_moment() for each in _surest(telling))
    elif blocking and len(nodes) == 1 and None not in nodes:
        skew = dict.fromkeys(job.dumps, 0.0)
    else:
        return None
    if not (lag := _lag_by_step(job, timeline, skew)) or not _convinces(lag, job, timeline):
        return None
    last = lag.rounds[-1]
    shown = (lag.slowest_in(last), min(sorted(last.busy), key=last.busy.__getitem__))
    return lag, [_cite(job, lag, rank) for rank in shown]
