"""Ranks that wait for each other in a circle, and which of them left the common order."""

from collections import defaultdict
from collections.abc import Iterable

from gpusleuth.detectors.dumps.calls import broke_habit
from gpusleuth.detectors.dumps.wait_graph import Wait, WaitGraph

# A rank that skips a call gets through a few more before it needs the peer that it left behind.
_RECENT_CALLS = 4


def circle_in(graph: WaitGraph) -> list[Wait]:
    """One circle of waits: each lacks a rank that is blocked in the next."""
    waits_of: dict[int, list[Wait]] = defaultdict(list)
    for wait in graph.waits:
        for rank in wait.waiters:
            waits_of[rank].append(wait)

    def following(wait: Wait) -> Iterable[Wait]:
        return (each for rank in wait.absent for each in waits_of.get(rank, ()))

    seen: set[Wait] = set()
    for start in graph.waits:
        path = {} if start in seen else {start: iter(following(start))}
        seen.add(start)
        while path:
            step = next(path[next(reversed(path))], None)
            if step is None:
                path.popitem()
            elif step in path:
                waits = list(path)
                return waits[waits.index(step) :]
            elif step not in seen:
                seen.add(step)
                path[step] = iter(following(step))
    return []


def out_of_order(graph: WaitGraph, circle: list[Wait]) -> list[int]:
    """The few that went the other way or, with no majority, that did not do as in earlier steps."""
    sides = [
        set(wait.absent).intersection(after.waiters)
        for wait, after in zip(circle, [*circle[1:], circle[0]], strict=True)
    ]
    if len(sides) == 2 and len(sides[0]) != len(sides[1]):
        fewer = min(sides, key=len)
        return sorted(fewer)
    strayed = {number for number in graph.waiters if _strayed(graph, number)}
    # What most ranks do for the first time is a new phase of the job.
    if len(strayed) * 2 > len(graph.dumped):
        return []
    involved = set().union(*sides)
    return [] if involved <= strayed else sorted(involved & strayed)


def _strayed(graph: WaitGraph, number: int) -> bool:
    rank, end = graph.ranks[number], graph.blocked_in[number]["position"]
    recent = [op for op in rank.operations if op["position"] <= end][-_RECENT_CALLS:]
    return any(broke_habit(rank, operation) for operation in recent)
