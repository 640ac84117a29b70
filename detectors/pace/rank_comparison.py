"""Compares the time that ranks take for the same steps: is one slow, or is the work uneven?

It knows nothing of where the times came from.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import comb
from statistics import fmean, median, median_low
from typing import Literal, Self

_SLOW = 1.15
# With no one rank to point at, it takes more to tell uneven work from jitter.
_UNEVEN = 1.25
_LEAST_COST = 0.05
_FEWEST_ROUNDS, _FEWEST_FOR_A_SHARE, _ALWAYS_ENOUGH = 4, 8, 16
_MOST_CHANCE = 0.02


@dataclass(frozen=True)
class Round:
    """One step, or one report. Times are seconds, by rank."""

    step: int | None
    busy: Mapping[int, float]
    waits: Mapping[int, float] = field(default_factory=dict)
    work: Mapping[int, float] = field(default_factory=dict)
    length: float | None = None
    # A rank's peers are those with the same role.
    roles: Mapping[int, int] = field(default_factory=dict)

    def _of_peers(self, values: Mapping[int, float]) -> dict[int | None, list[float]]:
        by_role = defaultdict(list)
        for rank, value in values.items():
            by_role[self.roles.get(rank)].append(value)
        return by_role

    @cached_property
    def typical(self) -> dict[int, float]:
        """For each rank, how long its peers are busy."""
        levels = {role: median_low(times) for role, times in self._of_peers(self.busy).items()}
        return {rank: levels[self.roles.get(rank)] for rank in self.busy}

    @cached_property
    def slow(self) -> set[int]:
        least = _LEAST_COST * (self.length or 0)
        # A rank that waits as long as the others holds no one up.
        usual = {role: median(w) for role, w in self._of_peers(self.waits).items() if len(w) > 1}
        return {
            rank
            for rank, typical in self.typical.items()
            if self.busy[rank] > max(_SLOW * typical, typical + least)
            and self.waits.get(rank, -1) < usual.get(self.roles.get(rank), float("inf"))
        }

    @property
    def is_uneven(self) -> bool:
        return any(self.busy[rank] > _UNEVEN * self.typical[rank] for rank in self.slow)

    def levelled(self) -> Self:
        """With each rank as busy as its peers, so that roles are compared with each other."""
        return replace(self, busy=self.typical, roles={})


@dataclass(frozen=True)
class Lag:
    # A slow rank; one with more work; a heavier pipeline stage; or another rank each time.
    cause: Literal["rank", "work", "stage", "changing"]
    ranks: list[int]
    rounds: list[Round]  # those in which it held up the others
    stages: Mapping[int, int]

    def slowest_in(self, each: Round) -> int:
        return max(
            sorted(each.slow.intersection(self.ranks) or each.slow), key=each.busy.__getitem__
        )

    @cached_property
    def slow_s(self) -> float:
        return median(each.busy[self.slowest_in(each)] for each in self.rounds)

    @cached_property
    def typical_s(self) -> float:
        return median(each.typical[self.slowest_in(each)] for each in self.rounds)

    @cached_property
    def cost(self) -> float:
        """The share of a step that would be saved, at best."""
        length = median(each.length or 0 for each in self.rounds)
        at_best = self.typical_s
        if self.cause in ("stage", "work"):
            # The surplus does not vanish: the others take it on.
            at_best = min(self.slow_s, median(fmean(each.busy.values()) for each in self.rounds))
        return (self.slow_s - at_best) / max(length, self.slow_s)


def _keeps_lagging(slow: Sequence[bool]) -> bool:
    count = len(slow)
    latest = slow[-min(max(count // 4, _FEWEST_ROUNDS + 1), _ALWAYS_ENOUGH) :]
    return count >= _FEWEST_ROUNDS and sum(latest) > 0.8 * len(latest)


def _on_and_off(rank: int, slow_sets: Sequence[set[int]]) -> bool:
    """Slow in many rounds until the end, while hardly any other rank ever is."""
    own = sum(rank in slow for slow in slow_sets)
    others = sum(bool(slow) and rank not in slow for slow in slow_sets)
    lately = any(rank in slow for slow in slow_sets[-len(slow_sets) // 8 :])
    return lately and own >= max(_FEWEST_FOR_A_SHARE, 0.3 * len(slow_sets), 5 * others)


def _beyond_chance(ranks: list[int], history: Mapping[int, list[bool]], size: int) -> list[int]:
    """Among many ranks that are each slow now and then, some have a run of bad luck."""
    chosen = set(ranks)
    others = [slow for rank, slow in history.items() if rank not in chosen]
    if not ranks or not others:
        return ranks
    rate = sum(map(fmean, others)) / max(size - len(ranks), len(others))

    def chance(slow: list[bool]) -> float:
        return min(
            size * comb(len(latest), sum(latest)) * rate ** sum(latest)
            for latest in (slow[-_FEWEST_FOR_A_SHARE:], slow[-_ALWAYS_ENOUGH:], slow[-256:])
        )

    return [rank for rank in ranks if chance(history[rank]) < _MOST_CHANCE]


def _has_more_work(rank: int, rounds: Sequence[Round]) -> bool:
    shares = [
        (each.work[rank] / typical - 1) / (each.busy[rank] / each.typical[rank] - 1)
        for each in rounds
        if rank in each.work and rank in each.slow and (typical := median_low(each.work.values()))
    ]
    # Attention costs more than in proportion to length.
    return bool(shares) and median(shares) > 0.35


def _are_whole_stages(ranks: Sequence[int], stages: Mapping[int, int], seen: set[int]) -> bool:
    heavy = {stages.get(rank) for rank in ranks}
    members = {rank for rank, stage in stages.items() if stage in heavy}
    return set(ranks) == members & seen


def _lasting(rounds: Sequence[Round], stages: Mapping[int, int]) -> Lag | None:
    """The same ranks, round after round."""
    slow_sets = [each.slow for each in rounds]
    suspects = set().union(*slow_sets)
    history: dict[int, list[bool]] = defaultdict(list)
    for each in rounds:
        # A round of two may be just the fastest and the slowest, and so speaks of every rank.
        for rank in suspects if len(each.busy) == 2 else suspects & each.busy.keys():
            history[rank].append(rank in each.slow)
    seen = set().union(*(each.busy for each in rounds))
    ranks = sorted(r for r in suspects if _keeps_lagging(history[r]) or _on_and_off(r, slow_sets))
    if not (ranks := _beyond_chance(ranks, history, len(seen))):
        return None
    lagged = [each for each in rounds if not each.slow.isdisjoint(ranks)]
    if _are_whole_stages(ranks, stages, seen):
        lag = Lag("stage", ranks, lagged, stages)
        # The first and last stages also hold the embedding and the loss.
        if lag.slow_s <= _UNEVEN * lag.typical_s:
            return None
        if all(any(history[rank][:_FEWEST_ROUNDS]) for rank in ranks):
            return lag
    unexplained = [rank for rank in ranks if not _has_more_work(rank, lagged[-_ALWAYS_ENOUGH:])]
    return Lag("rank" if unexplained else "work", unexplained or ranks, lagged, stages)


def _changing(rounds: Sequence[Round], stages: Mapping[int, int]) -> Lag | None:
    uneven = [each for each in rounds if each.is_uneven]
    often = len(uneven) >= max(_FEWEST_FOR_A_SHARE, len(rounds) / 2)
    lately = any(each.slow for each in rounds[-3:])
    return Lag("changing", [], uneven, stages) if often and lately else None


def compare(rounds: Sequence[Round], stages: Mapping[int, int]) -> Lag | None:
    """`rounds` are oldest first. `stages` gives each rank's pipeline stage, if there are any."""
    rounds = [
        # A report of just the fastest and the slowest rank has no peers to go by.
        replace(each, roles=stages) if len(each.busy) > 2 else each
        for each in rounds
        if len(each.busy) > 1 and min(each.busy.values()) > 0
    ]
    within = _lasting(rounds, stages if all(not each.roles for each in rounds) else {})
    if within and within.cause == "rank":
        return within
    across = _lasting([each.levelled() for each in rounds], stages) if stages else None
    lags = [lag for lag in (within or _changing(rounds, stages), across) if lag]
    return max(lags, key=lambda lag: (lag.cause == "rank", lag.cost), default=None)
