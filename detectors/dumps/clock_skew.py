"""How far each rank's clock is off, from moments that several ranks are known to have shared."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median


def skews(moments: Iterable[Mapping[int, float]]) -> dict[int, float]:
    """Each moment is its time by rank. Among ranks that moments tie together, the median is 0."""
    samples: dict[tuple[int, int], list[float]] = defaultdict(list)
    for times in moments:
        first = min(times)
        for rank, time in times.items():
            samples[first, rank].append(time - times[first])
    ahead: dict[int, dict[int, float]] = defaultdict(dict)
    # The best attested ties are followed first.
    for (first, rank), offsets in sorted(samples.items(), key=lambda tie: (-len(tie[1]), tie[0])):
        ahead[first][rank] = median(offsets)
        ahead[rank][first] = -ahead[first][rank]
    found: dict[int, float] = {}
    for root in sorted(ahead):
        if root in found:
            continue
        tied, queue = {root: 0.0}, [root]
        for rank in queue:
            for other, offset in ahead[rank].items():
                if other not in tied:
                    tied[other] = tied[rank] + offset
                    queue.append(other)
        middle = median(tied.values())
        found |= {rank: offset - middle for rank, offset in tied.items()}
    return found
