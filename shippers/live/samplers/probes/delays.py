"""host_delays: what bpf/host.c has summed for each thread since the last read."""

import struct
from collections import Counter, defaultdict
from collections.abc import Sequence

from gpusleuth.bpf.maps import Map
from gpusleuth.schemas.definitions import Row

KINDS = ("run_queue", "throttled", "reclaim", "block_io", "page_alloc", "tcp_retransmit")
_KEY, _VALUE = struct.Struct("=4I16s"), struct.Struct("=3Q")
_LEAST_NS = 1_000_000
# A job with thousands of threads is told by its worst.
_MAX_ROWS_A_PROCESS = 64


def take_delays(delays: Map, interval_ms: int) -> dict[int, list[Row]]:
    """By pid. Each row blames whoever took the most, if that was at least a third."""
    parts = defaultdict(list)
    for key, value in delays.take():
        tid, pid, kind, blamed_pid, padded_name = _KEY.unpack(key)
        count, total_ns, max_ns = _VALUE.unpack(value)
        name = padded_name.partition(b"\0")[0].decode(errors="replace")
        parts[pid, tid, kind].append((total_ns, count, max_ns, blamed_pid, name))
    found = defaultdict(list)
    for (pid, tid, kind), each in parts.items():
        totals, counts, maxima, pids, names = zip(*each, strict=True)
        if 0 < sum(totals) < _LEAST_NS:
            continue
        row = {"tid": tid, "kind": KINDS[kind], "interval_ms": interval_ms, "count": sum(counts)}
        row |= {"total_ns": sum(totals), "max_ns": max(maxima)}
        found[pid].append(row | _blame(totals, pids, names))
    for rows in found.values():
        rows.sort(key=lambda row: (row["kind"] != "tcp_retransmit", -row["total_ns"]))
        del rows[_MAX_ROWS_A_PROCESS:]
    return found


def _blame(totals: Sequence[int], pids: Sequence[int], names: Sequence[str]) -> Row:
    """A process is one culprit under all its names, and gets the one it took the most under."""
    culprits: dict[int | str, Counter[str]] = defaultdict(Counter)
    for total_ns, pid, name in zip(totals, pids, names, strict=True):
        culprits[pid or name][name] += total_ns
    culprit, ns_by_name = max(culprits.items(), key=lambda each: each[1].total())
    if 3 * ns_by_name.total() < sum(totals):
        return {}
    [(name, _)] = ns_by_name.most_common(1)
    return {
        "blamed_pid": culprit if isinstance(culprit, int) else None,
        "blamed_name": name or None,
    }
