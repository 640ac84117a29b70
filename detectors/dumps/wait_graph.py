"""Who waits for whom, from each rank's Flight Recorder dump."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from gpusleuth.detectors.dumps.process_groups import Group, Rank, line_up
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import RankSnapshot

# No member finishes one of these before every member has entered it.
_SYNCHRONISING = ("all", "reduce_scatter", "barrier")
_OTHER_END = {"send": "recv", "recv": "send"}


@dataclass(eq=False)
class Wait:
    """Ranks that are blocked in one operation, and those that have not arrived there.

    A rank that is also missing from an earlier wait of the group is listed only there.
    """

    operation: Row
    group: Group
    waiters: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        name, peer = self.operation["name"], self.operation["peer"]
        if self.operation["is_p2p"] and peer is not None:
            return f"{name} {'to' if name == 'send' else 'from'} rank {peer} in {self.group}"
        return f"{name} #{self.operation['seq']} of {self.group}"


class WaitGraph:
    """Ranks point to operations and operations to ranks, which keeps the graph linear in size."""

    def __init__(self, snapshots: Mapping[int, RankSnapshot], world_size: int) -> None:
        self.ranks = line_up(snapshots, world_size)
        self.dumped = set(self.ranks)
        self.blocked_in = {
            number: operation
            for number, rank in self.ranks.items()
            if (operation := _blocking_operation(rank))
        }
        self.waiters = set(self.blocked_in)
        self.waits = [*self._collective_waits(), *self._transfer_waits()]

    def _collective_waits(self) -> Iterator[Wait]:
        by_group: dict[Group, dict[int, Wait]] = defaultdict(dict)
        for number, operation in self.blocked_in.items():
            if not operation["is_p2p"]:
                group = self.ranks[number].groups[operation["group"]]
                wait = by_group[group].setdefault(operation["seq"], Wait(operation, group))
                wait.waiters.append(number)
        for group, waits in by_group.items():
            behind = sorted(((self._reached(m, group), m) for m in group.members), reverse=True)
            for seq, wait in sorted(waits.items()):
                while behind and behind[-1][0] < seq:
                    wait.absent.append(behind.pop()[1])
                yield wait

    def _reached(self, member: int, group: Group) -> int:
        """The last collective of the group at which the member has arrived."""
        if not (rank := self.ranks.get(member)):
            return -1
        # Gloo runs a call at once, and NCCL only when the GPU is done with those before it.
        reached = rank.count(group, "enqueued" if rank.is_gloo else "completed")
        blocked = self.blocked_in.get(member)
        if blocked and not blocked["is_p2p"] and blocked["group"] == group.name:
            return max(reached, int(blocked["seq"]))
        return reached

    def _transfer_waits(self) -> Iterator[Wait]:
        """The two ends of a transfer count differently, so they pair by direction."""
        batches = {
            number: [op for op in self.ranks[number].operations if _is_same_batch(op, first)]
            for number, first in self.blocked_in.items()
            if first["is_p2p"]
        }
        posted = {
            (number, op["group"], op["name"], op["peer"])
            for number, batch in batches.items()
            for op in batch
        }
        for number, batch in batches.items():
            unmet = [
                op
                for op in batch
                if op["peer"] is not None
                and (op["peer"], op["group"], _OTHER_END.get(op["name"]), number) not in posted
            ]
            group = self.ranks[number].groups[batch[0]["group"]]
            for op in unmet:
                yield Wait(op, group, [number], [op["peer"]])
            if not unmet:
                yield Wait(batch[0], group, [number])

    def awaited(self) -> dict[int, Wait]:
        """Ranks that others wait for and that wait for no one, each with the fullest such wait."""
        waits = sorted(self.waits, key=lambda wait: len(wait.waiters))
        return {rank: wait for wait in waits for rank in wait.absent if rank not in self.waiters}

    def attended(self) -> list[Wait]:
        """The waits from which no one is missing."""
        first: dict[object, Wait] = {}
        for wait in self.waits:
            key = wait.waiters[0] if wait.operation["is_p2p"] else wait.group
            first.setdefault(key, wait)
        return [wait for wait in first.values() if not wait.absent and not wait.group.lacks_member]

    def stalled(self) -> dict[int, Wait]:
        """Ranks whose GPU has not finished, or not begun, a collective that their peers have."""
        stalled: dict[int, Wait] = {}
        for wait in self.attended():
            if not wait.operation["is_p2p"] and not self.ranks[wait.waiters[0]].is_gloo:
                stalled |= dict.fromkeys(self._not_begun(wait) or _left_behind(wait), wait)
        return stalled

    def _not_begun(self, wait: Wait) -> list[int]:
        """Only a job that times its collectives records their starts."""
        ranks = [self.ranks[number] for number in wait.waiters]
        late = [rank for rank in ranks if rank.count(wait.group, "started") < wait.operation["seq"]]
        is_timed = all(any(row["started"] for row in rank.counters.values()) for rank in late)
        return [rank.number for rank in late] if is_timed and len(late) < len(ranks) else []

    def is_one_moment(self) -> bool:
        """False if a rank got past a collective that a peer has yet to enter: the job moved."""
        for rank in self.ranks.values():
            # A dump may leave out finished calls. The root of a broadcast can be one ahead.
            for group in () if rank.is_gloo else rank.groups.values():
                least = group.least_enqueued
                if least is not None and rank.count(group, "completed") > least + 1:
                    return False
            operations = rank.operations[:-1] if rank.is_gloo else rank.operations
            if any(op["finished"] and rank.is_ahead(op) and _synchronises(op) for op in operations):
                return False
        return True

    def operations(self) -> Iterable[Row]:
        return (op for rank in self.ranks.values() for op in rank.operations)


def _blocking_operation(rank: Rank) -> Row | None:
    if not rank.is_gloo:
        return next((op for op in rank.operations if not op["finished"]), None)
    # Gloo retires a call that failed too, and one that succeeded only a moment later.
    for operation in rank.operations:
        if rank.is_ahead(operation) and _synchronises(operation):
            return operation
    if not (group := rank.last_group):
        return None
    last = rank.operations[-1]
    is_open = not last["finished"] and last["seq"] > group.last_left
    return last if is_open or rank.is_ahead(last) else None


def _left_behind(wait: Wait) -> list[int]:
    """When a few members finish and most do not, it is the way between them that failed."""
    waiting, members = len(wait.waiters), len(wait.group.members)
    most = max(members // 2, 2 if _synchronises(wait.operation) else 0)
    return wait.waiters if waiting < members and waiting <= most else []


def _is_same_batch(operation: Row, first: Row) -> bool:
    return all(operation[key] == first[key] for key in ("seq", "group", "is_p2p", "finished"))


def _synchronises(operation: Row) -> bool:
    return bool(operation["name"].lstrip("_").startswith(_SYNCHRONISING))
