"""Tells a GPU that computes wrongly from data or a model that does."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import only, whole_number
from gpusleuth.detectors.metrics.ranks import Moment, RankReadings
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Confidence, Culprit, Evidence

_Table = Mapping[Moment, Mapping[int, str]]

_ROUNDING = 0.002
_OUTLIER = 20


@dataclass
class Suspicion:
    summary: str
    culprit: Culprit
    evidence: list[Evidence]
    confidence: Confidence
    repeats: bool


def _loners(table: _Table) -> Iterator[tuple[Moment, int]]:
    """A rank with a value of its own, where every other has a replica that agrees."""
    everyone = max(map(len, table.values()), default=0)
    peers: dict[int, set[int]] = {}
    for moment, values in table.items():
        groups: dict[str, set[int]] = defaultdict(set)
        for rank, value in values.items():
            groups[value].add(rank)
        alone = [min(group) for group in groups.values() if len(group) == 1]
        if len(alone) == 1 and len(groups) > 1:
            # Shards differ by design, so the rank must have had these replicas, if it had any.
            former = peers.get(alone[0], set()) & values.keys()
            if len(former) > 2 or (len(groups) == 2 and len(values) == everyone):
                yield moment, alone[0]
        peers |= {rank: group for group in groups.values() if len(group) > 1 for rank in group}


def _odd_norms(table: _Table) -> Iterator[tuple[Moment, int]]:
    """Reduced norms are equal on all ranks. Local ones are only of one size."""
    loners = dict(_loners(table))
    for moment, texts in table.items():
        norms = {rank: float(text) for rank, text in texts.items()}
        finite = [norm for norm in norms.values() if math.isfinite(norm)]
        if len(finite) < 3 or (typical := median(finite)) <= 0:
            continue
        wild = [rank for rank, norm in norms.items() if not norm < _OUTLIER * typical]
        # Two or three digits agree by chance, and differ by rounding.
        if (rank := loners.get(moment)) is not None and len(finite) > 3:
            last_digit = 10.0 ** -len(texts[rank].partition(".")[2])
            if abs(norms[rank] - typical) > max(_ROUNDING * typical, 5 * last_digit):
                wild = [rank]
        if len(wild) == 1:
            yield moment, wild[0]


def _figures(
    found: Finding, what: str, step: int, rank: int, values: Mapping[int, str]
) -> Evidence:
    usual, count = Counter(text for other, text in values.items() if other != rank).most_common(1)[
        0
    ]
    when = f" at step {step}" if step >= 0 else ""
    text = f"{what}{when}: {values[rank]} on rank {rank}, {usual} on {counted(count, 'other')}"
    return Evidence(source=found.source, node=found.node, text=text)


def odd_replica(job: Job) -> Suspicion | None:
    readings = RankReadings(job)
    checks = (("checksum", "checksum", _loners, 1), ("grad_norm", "gradient norm", _odd_norms, 3))
    for field, what, odd_ones, fewest in checks:
        table = readings.of(field)
        odd = dict(odd_ones(table))
        if not odd:
            continue
        rank, times = Counter(odd.values()).most_common(1)[0]
        # What strikes one rank after another is the data's doing, or the program's.
        if times < max(fewest, 0.8 * len(odd)):
            continue
        moments = [moment for moment in odd if odd[moment] == rank]
        before = dict(zip(list(table)[1:], table, strict=False))
        onsets = [
            m for m in moments if m in before and (before[m] not in odd or before[m][0] < m[0])
        ]
        if not (onsets or job.failures):
            continue
        seat, found = job.roster.seat(rank), readings.findings[rank]
        summary = f"the {what} of {name_culprits([seat])} disagrees with its replicas'"
        summary += f" in {counted(times, 'check')}"
        evidence = [_figures(found, what, m[1], rank, table[m]) for m in (onsets or moments)[:3]]
        # A rank that never agreed may just have been set up differently.
        confidence: Confidence = "high" if len(onsets) > 1 else "medium" if onsets else "low"
        return Suspicion(
            summary, seat, [*evidence, cite(found)], confidence, times > 1 and bool(onsets)
        )
    return None


def _node_of(job: Job, found: Finding) -> str | None:
    rank, node = whole_number(found, "rank"), found.details["node"]
    return str(node) if node else None if rank is None else job.roster.seat(rank).node


def nan_follows_node(job: Job) -> Suspicion | None:
    events: dict[tuple[str, object], list[Finding]] = defaultdict(list)
    for found in job.of("nan_origin"):
        events[found.source, found.details["event"]].append(found)
    nodes = {key: only(_node_of(job, f) for f in reports) for key, reports in events.items()}
    node, times = Counter(nodes.values()).most_common(1)[0] if nodes else (None, 0)
    if not node or times < max(2, 0.75 * len(events)):
        return None
    there = [reports for key, reports in events.items() if nodes[key] == node]
    ranks, devices, steps = (
        [only(whole_number(found, name) for found in reports) for reports in there]
        for name in ("rank", "device", "step")
    )
    if None in ranks:  # all of the node's ranks, as in a job of one node
        return None
    moved, device = len(set(ranks)) > 1, only(devices)
    on_one_gpu = device is not None or not moved
    if moved:
        convincing = on_one_gpu or (times > 2 and len(job.roster.nodes) > 1)
    else:
        # One rank at one step is one batch of data, and rank 0 often speaks for all.
        convincing = times > 2 and len(set(steps)) == times and ranks[0] != 0
    if not convincing:
        return None
    where = node if device is None else f"GPU {device} on {node}"
    summary = f"{where} was the first to compute NaN {times} times"
    summary += ", under different ranks" if moved else ", each at a different step"
    culprit = Culprit(node, ranks[-1] if on_one_gpu else None, device)
    evidence = [cite(reports[0]) for reports in there]
    return Suspicion(summary, culprit, evidence, "high" if moved and times > 2 else "medium", True)
