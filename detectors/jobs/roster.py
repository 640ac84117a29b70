"""Which rank runs where, pieced together from whatever the job printed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from gpusleuth.detectors.jobs.pods import Placement
from gpusleuth.detectors.scan.prefixes import short_host
from gpusleuth.schemas.findings import Finding, RankSnapshot
from gpusleuth.schemas.notation import MAX_RANKS, parse_ranks
from gpusleuth.schemas.verdict import Culprit

T = TypeVar("T")

_HOST_RANKS = re.compile(r"'([\w.-]+)': \[(\d{1,7}(?:, \d{1,7})*)\]")


def only(values: Iterable[T | None]) -> T | None:
    """The one value on which all that have one agree."""
    distinct = {value for value in values if value is not None}
    return distinct.pop() if len(distinct) == 1 else None


def whole_number(finding: Finding, name: str) -> int | None:
    value = finding.details.get(name)
    return value if isinstance(value, int) else None


class Roster:
    def __init__(self, findings: Sequence[Finding], snapshots: Sequence[RankSnapshot]) -> None:
        self._placement = Placement(findings)
        findings = [self._placement.on_node(found) for found in findings]
        self.nodes = {found.node for found in findings if found.node}
        self.world_size = _world_size(findings, snapshots)
        # Every node may have the same address on a bridge such as docker0.
        owners = defaultdict(list)
        for found in findings:
            if found.kind == "address":
                owners[found.variant].append(found.node)
        self._node_by_address = {address: only(nodes) for address, nodes in owners.items()}
        self._node_by_address |= self._placement.addresses
        self._seats: dict[int, Culprit] = {}
        self._rank_by_process: dict[tuple[str | None, int], int] = {}
        self._first_rank: dict[str, int] = {}
        self._gpus: dict[str, set[str]] = defaultdict(set)
        self._most_local = max((found.local_rank or 0 for found in findings), default=0)

        placed = [*self._global_inits(findings), *findings]
        for found in placed:
            self._learn(found)
        for snapshot in snapshots:
            rank, node = snapshot.dump["rank"], snapshot.dump["node"]
            if rank is not None and node:
                self._seat(rank, short_host(node))

        labelled = [(f.task, f.rank) for f in placed if f.task is not None and f.rank is not None]
        self._task_is_rank = any(task for task, _ in labelled) and all(
            task == rank for task, rank in labelled
        )
        # Without labels: srun started the ranks itself, unless a launcher stood between.
        launched = any(found.kind in ("rank_exit", "launcher_exit") for found in findings)
        self._srun_starts_ranks = self._task_is_rank or not (labelled or launched)
        hosts: dict[tuple[str, int | None], list[str | None]] = defaultdict(list)
        bases: dict[tuple[str, int | None], list[int]] = defaultdict(list)
        for found in findings:
            if found.kind == "task_exit":
                for task in _ranks(found.variant):
                    hosts[found.source, task].append(found.node)
                continue
            hosts[found.source, found.task].append(found.node)
            if found.rank is not None and found.local_rank is not None:
                bases[found.source, found.task].append(found.rank - found.local_rank)
        self._node_by_label = {label: only(names) for label, names in hosts.items()}
        self._base_by_label = {label: only(ranks) for label, ranks in bases.items()}
        if self._task_is_rank:
            for (_, label), node in self._node_by_label.items():
                if label is not None and node:
                    self._seat(label, node)

    def _global_inits(self, findings: Sequence[Finding]) -> list[Finding]:
        """NCCL counts ranks within a communicator, so only the world's own are global."""
        inits = [found for found in findings if found.kind == "rank_init"]
        whole = [found for found in inits if found.details["world_size"] == self.world_size]
        places = defaultdict(set)
        for found in whole:
            places[found.era, found.details["comm_rank"]].add((found.node, found.pci))
        if any(len(seen) > 1 for seen in places.values()):
            return []  # sibling groups of one size, with no world communicator in the log
        return [
            msgspec.structs.replace(
                found,
                rank=whole_number(found, "comm_rank"),
                local_rank=found.local_rank or whole_number(found, "device") or None,
            )
            for found in sorted(whole, key=lambda found: found.era)
        ]

    def _learn(self, found: Finding) -> None:
        if found.kind == "node_ranks":
            for host, ranks in _HOST_RANKS.findall(str(found.details["mapping"])):
                self._first_rank[short_host(host)] = int(ranks.partition(",")[0])
                for rank in ranks.split(","):
                    self._seat(int(rank), short_host(host))
        elif found.kind == "job_state":
            self.nodes |= {short_host(n) for n in str(found.details["nodes"] or "").split(",") if n}
        if found.kind == "rank_init" and found.node and found.pci:
            self._gpus[found.node].add(found.pci)
        if found.rank is None:
            return
        if found.pid is not None:
            self._rank_by_process[found.node, found.pid] = found.rank
            self._rank_by_process.setdefault((None, found.pid), found.rank)
        if found.node and found.kind == "rank_init":
            self._seats[found.rank] = Culprit(
                found.node, found.rank, found.gpu_index, None, found.pci
            )
        elif found.node:
            self._seat(
                found.rank, found.node, found.gpu_index if found.kind == "rank_place" else None
            )
        if found.node and found.local_rank is not None:
            self._first_rank[found.node] = found.rank - found.local_rank
            self._most_local = max(self._most_local, found.local_rank)

    def _seat(self, rank: int, node: str, gpu_index: int | None = None) -> None:
        self.nodes.add(node)
        self._seats.setdefault(rank, Culprit(node, rank, gpu_index))

    def seat(self, rank: int) -> Culprit:
        """The rank with its node and GPU, as far as they are known."""
        if rank in self._seats:
            return self._seats[rank]
        # Launchers give a node consecutive ranks, and every node equally many.
        hosts = (
            n for n, first in self._first_rank.items() if 0 <= rank - first <= self._most_local
        )
        return Culprit(only(hosts), rank)

    def ranks_by_node(self) -> dict[str, list[int]]:
        """In the order of their first ranks. A rank whose node is not known is left out."""
        claims: dict[int, list[str | None]] = defaultdict(list)
        for name, first in self._first_rank.items():
            for rank in range(max(first, 0), min(first + self._most_local + 1, self.world_size)):
                claims[rank].append(name)
        claims |= {rank: [seat.node] for rank, seat in self._seats.items()}
        seated = defaultdict(list)
        for rank in sorted(claims):
            if (node := only(claims[rank])) and 0 <= rank < self.world_size:
                seated[node].append(rank)
        return dict(seated)

    def rank_of_process(self, node: str | None, pid: int) -> int | None:
        if (node, pid) in self._rank_by_process:
            return self._rank_by_process[node, pid]
        rank = self._rank_by_process.get((None, pid))
        return (
            rank
            if rank is not None and (not node or self.seat(rank).node in (None, node))
            else None
        )

    def node_at(self, address: str) -> str | None:
        """The node behind an IP address or a host name that a peer's error quotes."""
        name = self._placement.node_of(short_host(address))
        return self._node_by_address.get(address) or (name if name in self.nodes else None)

    def seat_on_gpu(self, gpu: Culprit) -> Culprit | None:
        """The rank that holds this GPU, going by its address or else its index."""
        seats = (seat for seat in self._seats.values() if gpu.node in (None, seat.node))
        if gpu.pci:
            return only(seat for seat in seats if seat.pci == gpu.pci)
        return only(s for s in seats if gpu.gpu_index is not None and s.gpu_index == gpu.gpu_index)

    def excludes(self, node: str | None, pci: str | None) -> bool:
        """Whether the job is known not to run on this node, or not on this GPU of it."""
        everyone_seated = 0 < self.world_size <= len(self._seats)
        if not node or not everyone_seated or any(map(self._placement.is_container, self.nodes)):
            return False
        seats = [seat for seat in self._seats.values() if seat.node == node]
        if not seats:
            return node not in self.nodes
        return pci is not None and all(seat.pci for seat in seats) and pci not in self._gpus[node]

    def locate(self, found: Finding) -> Finding:
        """The finding with its rank and node filled in, where the rest of the log tells them."""
        found = self._placement.on_node(found)
        label = (found.source, found.task)
        rank = found.rank
        if rank is None and self._task_is_rank:
            rank = found.task
        if found.kind == "task_exit" and self._srun_starts_ranks and found.variant.isdigit():
            task = int(found.variant[:7])
            if task < self.world_size and self.seat(task).node in (None, found.node):
                rank = task
        labelled_node = self._node_by_label.get(label)
        node = found.node or (labelled_node if found.task is not None else None)
        if rank is None and found.pid is not None:
            rank = self.rank_of_process(node, found.pid)
        if rank is None and found.local_rank is not None:
            first = self._first_rank.get(node or "", self._base_by_label.get(label))
            if first is None and self.world_size == self._most_local + 1:
                first = 0
            rank = None if first is None else first + found.local_rank
        if rank is not None:
            node = node or self.seat(rank).node
        elif len(self.nodes) == 1 or found.pod:
            node = node or labelled_node
        return msgspec.structs.replace(found, rank=rank, node=node)


def _ranks(text: str | None) -> list[int]:
    with suppress(ValueError):
        return parse_ranks(text or "")
    return []


def _world_size(findings: Sequence[Finding], snapshots: Sequence[RankSnapshot]) -> int:
    """The number of ranks, or a lower bound of it."""
    sizes = [whole_number(found, "world_size") or 0 for found in findings]
    sizes += [found.rank + 1 for found in findings if found.rank is not None]
    sizes += [(snapshot.dump["rank"] or 0) + 1 for snapshot in snapshots]
    memberships = {group["members"] for snapshot in snapshots for group in snapshot.groups}
    sizes += [max(_ranks(members), default=-1) + 1 for members in memberships]
    return max((size for size in sizes if size <= MAX_RANKS), default=0)
