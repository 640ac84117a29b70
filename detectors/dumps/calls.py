"""What a rank asked of a collective, in the terms that its peers must share."""

import math
import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from gpusleuth.detectors.dumps.process_groups import Rank
from gpusleuth.detectors.verdicts.wording import counted
from gpusleuth.schemas.definitions import Row

# Not all_to_all, gather or scatter, whose sizes may rightly differ from rank to rank.
_EQUAL_SIZED = re.compile(r"_?(?:all_?reduce(?!_barrier)|all_?gather|reduce|broadcast)")
_SHAPE = re.compile(r"\[([\d, ]*)\]")
_TIMES_THAT_MAKE_A_HABIT = 2


class Call(NamedTuple):
    name: str
    elements: int | None
    dtypes: str | None

    def __str__(self) -> str:
        if self.elements is None:
            return self.name + f" of {self.dtypes}" * bool(self.dtypes)
        noun = f"{self.dtypes} element" if self.dtypes else "element"
        return f"{self.name} of {counted(self.elements, noun)}"


def call_of(operation: Row) -> Call:
    return _call(operation["name"], operation["input_sizes"], operation["dtypes"])


@lru_cache(maxsize=4096)
def _call(name: str, sizes: str | None, dtypes: str | None) -> Call:
    if not _EQUAL_SIZED.match(name):
        return Call(name, None, dtypes if name.startswith("all_to_all") else None)
    # A list that the reader cut short can't be added up.
    if not sizes or not sizes.endswith("]]"):
        return Call(name, None, dtypes)
    shapes = (re.findall(r"\d+", shape) for shape in _SHAPE.findall(sizes))
    return Call(name, sum(math.prod(map(int, shape)) for shape in shapes), dtypes)


def broke_habit(rank: Rank, operation: Row) -> bool | None:
    """Whether the call before this one had always been followed by another. None if unknown."""
    followers: dict[object, list[object]] = {}
    for before, after in pairwise(rank.operations):
        if after["position"] != before["position"] + 1:
            continue
        earlier = followers.setdefault(_step(before), [])
        if after is operation:
            is_habit = len(earlier) >= _TIMES_THAT_MAKE_A_HABIT and len(set(earlier)) == 1
            return earlier[0] != _step(after) if is_habit else None
        earlier.append(_step(after))
    return None


def _step(operation: Row) -> object:
    return operation["group"], operation["peer"], call_of(operation)
