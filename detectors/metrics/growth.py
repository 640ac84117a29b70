"""A bounded, evenly thinned history of memory in use, and whether it shows a leak."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

import msgspec

from gpusleuth.schemas.findings import Detail

_MOST_SAMPLES = 72
# Odd, so that thinning cannot fall in step with two kinds of line that alternate.
_THINNING = 3
_FEWEST_SAMPLES = 10
_LEAST_GROWTH = 0.05


class History(msgspec.Struct):
    values: list[float] = []
    stride: int = 1
    skip: int = 0
    name: str = ""
    last_step: int | None = None
    first_work: float = 0
    said: str | None = None
    works_since_ms: int | None = None

    def due(self, indices: Sequence[int]) -> Iterator[int]:
        """Those of the next readings that are to be sampled."""
        at = self.skip
        while at < len(indices):
            yield indices[at]
            at += self.stride
        self.skip = at - len(indices)

    def add(self, value: float) -> None:
        self.values.append(value)
        if len(self.values) > _MOST_SAMPLES:
            self.values = self.values[::_THINNING]
            self.stride *= _THINNING

    def start_again(self) -> None:
        self.values, self.stride = [], 1

    def shape(self) -> str | None:
        """Growth that is `steady`, growth that `levelled` off only near the end, or neither."""
        values, count = self.values, len(self.values)
        if _rises(values[count // 10 :]) or _rises(values[count // 2 :]):
            return "steady"
        return "levelled" if _rises(values[count // 10 : count * 3 // 4]) else None

    def figures(self) -> dict[str, Detail]:
        return {
            "as_of": len(self.values) * self.stride,
            "start": self.values[len(self.values) // 10] if self.values else None,
            "end": self.values[-1] if self.values else None,
            "shape": self.shape(),
        }


def _rises(values: Sequence[float]) -> bool:
    """By about as much in each fifth: a cache that fills rises ever less."""
    count = len(values)
    if count < _FEWEST_SAMPLES or max(values) - min(values) <= _LEAST_GROWTH * min(values):
        return False
    levels = [median(values[count * part // 5 : count * (part + 1) // 5]) for part in range(5)]
    growth = levels[-1] - levels[0]
    if growth <= _LEAST_GROWTH * levels[0]:
        return False
    rises = [later - earlier for earlier, later in pairwise(levels)]
    falls = sum(max(earlier - later, 0) for earlier, later in pairwise(values))
    return min(rises) > growth / 10 and rises[-1] > rises[0] / 2 and falls < 2 * growth
