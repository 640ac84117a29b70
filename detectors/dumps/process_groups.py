"""The ranks that left a dump, sorted into their process groups."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.findings import RankSnapshot
from gpusleuth.schemas.notation import parse_ranks

_WORLD = "0"


@dataclass(eq=False)
class Group:
    name: str
    description: str | None
    listed: list[int]
    dumped: list["Rank"] = field(default_factory=list)  # those whose dumps name the group
    lacks_member: bool = False  # one that is not listed, and left no dump

    @cached_property
    def members(self) -> list[int]:
        """Gloo does not list a group's members; those whose dumps name it are in it."""
        return self.listed or [rank.number for rank in self.dumped]

    @property
    def lacks_dump(self) -> bool:
        return self.lacks_member or len(self.dumped) < len(self.members)

    @cached_property
    def least_enqueued(self) -> int | None:
        counts = (rank.counters[self.name]["enqueued"] for rank in self.dumped)
        return min((count for count in counts if count is not None), default=None)

    @cached_property
    def last_left(self) -> int:
        """The latest collective after which some member made another call."""
        return max(rank.count(self, "enqueued") - (rank.last_group is self) for rank in self.dumped)

    def __str__(self) -> str:
        is_labelled = self.description not in (None, "", "undefined")
        return f"group {self.name}" + f" ({self.description})" * is_labelled


@dataclass(eq=False)
class Rank:
    number: int
    snapshot: RankSnapshot
    counters: dict[str, Row]
    groups: dict[str, Group] = field(default_factory=dict)

    @cached_property
    def operations(self) -> list[Row]:
        return [op for op in self.snapshot.operations if op["group"] in self.groups]

    @property
    def is_gloo(self) -> bool:
        return bool(self.snapshot.dump["backend"] == "gloo")

    @property
    def last_group(self) -> Group | None:
        return self.groups[self.operations[-1]["group"]] if self.operations else None

    def count(self, group: Group, counter: str) -> int:
        return self.counters.get(group.name, {}).get(counter) or 0

    def is_ahead(self, operation: Row) -> bool:
        """Whether some member's dump ends before this collective."""
        least = self.groups[operation["group"]].least_enqueued
        return not operation["is_p2p"] and least is not None and operation["seq"] > least


def line_up(snapshots: Mapping[int, RankSnapshot], world_size: int) -> dict[int, Rank]:
    ranks = {
        number: Rank(number, snapshot, {row["group"]: row for row in snapshot.groups})
        for number, snapshot in sorted(snapshots.items())
        if snapshot.groups
    }
    # Groups that were split from one parent share a name, and differ in their members.
    lists: dict[str, set[str]] = defaultdict(set)
    for rank in ranks.values():
        for name, row in rank.counters.items():
            if row["members"]:
                lists[name].add(row["members"])
    groups: dict[tuple[str, str], Group] = {}
    for rank in ranks.values():
        for name, row in rank.counters.items():
            listed = row["members"] or (min(lists[name]) if len(lists[name]) == 1 else "")
            if (name, listed) not in groups:
                groups[name, listed] = Group(name, None, _members(name, listed, world_size))
            group = rank.groups[name] = groups[name, listed]
            group.description = group.description or row["description"]
            group.dumped.append(rank)
    if len(ranks) < world_size:
        _mark_short_groups(ranks)
    return ranks


def _members(name: str, listed: str, world_size: int) -> list[int]:
    with suppress(ValueError):
        if members := parse_ranks(listed):
            return members
    return list(range(world_size)) if name == _WORLD else []


def _mark_short_groups(ranks: Mapping[int, Rank]) -> None:
    """Every rank makes its groups in one order, and those of one kind are equally large."""
    kinds: dict[tuple[int, str | None], set[Group]] = defaultdict(set)
    for rank in ranks.values():
        unlisted = (group for group in rank.groups.values() if not group.listed)
        for place, group in enumerate(sorted(unlisted, key=lambda g: (len(g.name), g.name))):
            kinds[place, group.description].add(group)
    for siblings in kinds.values():
        usual = max(2, *(len(group.dumped) for group in siblings))
        for group in siblings:
            # One with no sibling to go by may be short too.
            group.lacks_member |= len(group.dumped) < usual or len(siblings) == 1
