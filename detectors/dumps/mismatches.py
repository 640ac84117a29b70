"""Collectives for which the members' dumps record different calls."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpusleuth.detectors.dumps.calls import Call, broke_habit, call_of
from gpusleuth.detectors.dumps.process_groups import Group, Rank
from gpusleuth.detectors.dumps.wait_graph import Wait, WaitGraph
from gpusleuth.schemas.definitions import Row

# In these formats a send or receive can move a rank's count of collectives.
_SHARED_COUNT_VERSIONS = ("1.4", "1.5", "2.0", "2.1", "2.2", "2.3", "2.4")

_Meetings = Mapping[int, Mapping[int, Row]]  # by sequence number, then by rank


@dataclass
class Mismatch:
    group: Group
    seq: int
    operations: Mapping[int, Row]
    usual: Call | None  # None where nothing tells which is right
    by_majority: bool
    slip: str | None = None  # "skipped" or "added", where the odd rank is out of step

    @property
    def odd(self) -> list[int]:
        if not self.usual:
            return []
        return [rank for rank, op in self.operations.items() if call_of(op) != self.usual]


def mismatches_in(graph: WaitGraph) -> list[Mismatch]:
    """For each group that did not get over one, the first. The earliest comes first."""
    meetings: dict[Group, dict[int, dict[int, Row]]] = defaultdict(lambda: defaultdict(dict))
    for number, rank in graph.ranks.items():
        for operation in _comparable(rank, graph.blocked_in.get(number)):
            meetings[rank.groups[operation["group"]]][operation["seq"]][number] = operation
    found = filter(None, (_first(graph, group, each) for group, each in meetings.items()))
    return sorted(found, key=lambda m: min(op["time_ms"] or 0 for op in m.operations.values()))


def agreed_last_call(graph: WaitGraph) -> Wait | None:
    """The call in which the dumps of a group all end, where one member has left none."""
    for group in dict.fromkeys(rank.last_group for rank in graph.ranks.values()):
        if not group or not group.lacks_dump or len(group.dumped) < 2:
            continue
        if all(rank.last_group is group for rank in group.dumped):
            ends = [rank.operations[-1] for rank in group.dumped]
            if len({(op["seq"], call_of(op)) for op in ends}) == 1:
                return Wait(ends[0], group, [rank.number for rank in group.dumped])
    return None


def _comparable(rank: Rank, blocked_in: Row | None) -> Iterator[Row]:
    shifted = set()
    if rank.snapshot.dump["version"] in _SHARED_COUNT_VERSIONS:
        shifted = {op["group"] for op in rank.operations if op["is_p2p"]}
    for operation in rank.operations:
        # Which entry of a batch a dump keeps depends on how far the batch has come.
        is_batch = operation["name"].endswith(("_oop", "coalesced"))
        if not (operation["is_p2p"] or is_batch or operation["group"] in shifted):
            yield operation
        # What a rank calls after a failure is its way out.
        if operation is blocked_in and operation["finished"]:
            return


def _first(graph: WaitGraph, group: Group, meetings: _Meetings) -> Mismatch | None:
    disputed = [seq for seq in sorted(meetings) if len(_tally(meetings[seq])) > 1]
    unsettled = next((seq for seq in disputed if _is_unsettled(graph, meetings[seq])), None)
    if unsettled is None:
        return None
    mismatch = _judged(graph, group, unsettled, meetings[unsettled])
    # Calls that are out of step can pair off for a while before the ranks stop.
    for seq in disputed[: disputed.index(unsettled)]:
        earlier = _judged(graph, group, seq, meetings[seq])
        if earlier.odd and mismatch.odd in ([], earlier.odd):
            mismatch = earlier
            break
    mismatch.slip = _slip(mismatch, meetings) if mismatch.odd else None
    return mismatch


def _tally(operations: Mapping[int, Row]) -> Counter[Call]:
    return Counter(map(call_of, operations.values()))


def _is_unsettled(graph: WaitGraph, operations: Mapping[int, Row]) -> bool:
    """Gloo also calls an operation finished that failed, and then it is the rank's last."""
    return any(
        not op["finished"] or op is graph.ranks[rank].operations[-1]
        for rank, op in operations.items()
    )


def _judged(graph: WaitGraph, group: Group, seq: int, operations: Mapping[int, Row]) -> Mismatch:
    [(commonest, count)] = _tally(operations).most_common(1)
    if count * 2 > len(operations):
        return Mismatch(group, seq, operations, commonest, by_majority=True)
    habits = [(call_of(op), broke_habit(graph.ranks[n], op)) for n, op in operations.items()]
    usual = {call for call, broke in habits if broke is False}
    if not usual:
        usual = {call for call, _ in habits} & {
            call_of(op)
            for rank in operations
            for op in graph.ranks[rank].operations
            if op["group"] == group.name and op["seq"] < seq
        }
    return Mismatch(group, seq, operations, usual.pop() if len(usual) == 1 else None, False)


def _slip(mismatch: Mismatch, meetings: _Meetings) -> str | None:
    """Compares what the odd rank called next, and what follows the usual call, with the two."""
    odd = mismatch.odd[0]
    right = next(n for n, op in mismatch.operations.items() if call_of(op) == mismatch.usual)
    own, theirs = (
        {seq: call_of(each[rank]) for seq, each in meetings.items() if rank in each}
        for rank in (odd, right)
    )
    seq = mismatch.seq
    followers = {theirs[n + 1] for n in theirs if theirs[n] == mismatch.usual and n + 1 in theirs}
    if own[seq] in followers:
        return "skipped"
    return "added" if own.get(seq + 1) == mismatch.usual != theirs.get(seq + 1) else None
