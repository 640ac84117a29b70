"""One failure sets off many messages. This keeps the first cause and folds the rest into it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cmp_to_key

from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import (
    Machines,
    machine_of,
    seconds_apart,
    seconds_between,
    share_uptime,
)
from gpusleuth.detectors.pattern import Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.schemas.findings import Finding, Stamp
from gpusleuth.schemas.verdict import Culprit

_SAME_EVENT_S = 900
_ACROSS_NODES_S = 60
_NODES_THAT_SHARE_A_SWITCH = 3
_FEWEST_GPUS_OF_A_NODE = 4
# Their links end at a switch that other nodes share.
_SWITCHED = ("nvlink_fault", "ib_link_flap")
CHECK_SWITCH = Remedy(
    "inspect_fabric",
    "Look at the switch and the subnet or fabric manager that these nodes share, then restart the"
    " job from its last checkpoint. No one node is at fault, so drain nothing.",
)


@dataclass
class MachineFault:
    pattern: Pattern
    fault: Fault
    rebooted: bool

    @property
    def machine(self) -> str:
        return machine_of(self.fault.findings[0])

    @property
    def boot(self) -> tuple[str | None, bool]:
        """Saved files name no boot, and tell only the latest from those before."""
        return self.fault.findings[0].boot_id, self.rebooted

    @property
    def device_key(self) -> tuple[str, object]:
        device = self.fault.device
        return self.machine, device.pci or device.gpu_index

    @property
    def is_notice(self) -> bool:
        return (self.fault.severity or self.pattern.severity) == "info"


def _apart(one: MachineFault, other: MachineFault) -> float | None:
    if one.fault.lasting or other.fault.lasting:
        return None
    # A storm may hold hundreds of findings, and its first few date it well enough.
    pairs = ((a, b) for a in one.fault.findings[:8] for b in other.fault.findings[:8])
    return min((s for pair in pairs if (s := seconds_apart(*pair)) is not None), default=None)


def _lead(one: Finding, other: Finding) -> float:
    """Positive if `one` came first."""
    start = one.first if share_uptime(one, other) else Stamp(one.first.time_ms, one.first.clock)
    seconds = seconds_between(start, other.first)
    return seconds or (other.position - one.position if one.source == other.source else 0)


def standing(found: MachineFault) -> tuple[object, ...]:
    """Least for the fault that is likeliest a first cause, before time is looked at."""
    fault = found.fault
    lost = found.pattern.id == "gpu_off_bus"
    return found.is_notice, fault.proof, not lost, Harm.SPEED in fault.harm, fault.lasting


def _first_cause_first(one: MachineFault, other: MachineFault) -> int:
    if standing(one) != standing(other):
        return -1 if standing(one) < standing(other) else 1
    lead = 0 if one.fault.lasting else _lead(one.fault.findings[0], other.fault.findings[0])
    lead = lead or one.pattern.depth - other.pattern.depth
    return (lead < 0) - (lead > 0)


def _follows(found: MachineFault, cause: MachineFault) -> bool:
    if found.rebooted != cause.rebooted or cause.fault.harm == Harm.SPEED:
        return False
    apart = _apart(found, cause)
    if found.machine != cause.machine:
        # NVLink reaches across the nodes of a rack.
        on_nvlink = found.pattern.id == "nvlink_fault" and Harm.WORK in cause.fault.harm
        firm = cause.fault.proof != Proof.A_FAILURE and not cause.is_notice
        return on_nvlink and firm and apart is not None and apart <= _ACROSS_NODES_S
    if found.boot != cause.boot:
        return False
    if apart is None:
        # Readings that show the same fault on two GPUs leave neither as the first.
        equals = found.pattern is cause.pattern and standing(found) == standing(cause)
        return found.fault.follower and not (found.fault.lasting and equals)
    return apart <= _SAME_EVENT_S and (found.fault.follower or found.pattern is not cause.pattern)


def _at_a_switch(faults: list[MachineFault]) -> Iterator[MachineFault]:
    """Links that fail on many nodes at once, with nothing worse beside them, share a switch."""
    rest = list(faults)
    while rest:
        first = rest.pop(0)
        peers = [
            found
            for found in (rest if first.pattern.id in _SWITCHED and not first.is_notice else ())
            if found.pattern is first.pattern
            and found.fault.proof == first.fault.proof
            and (apart := _apart(first, found)) is not None
            and apart <= _ACROSS_NODES_S
        ]
        nodes = {found.machine for found in (first, *peers)}
        if len(nodes) >= _NODES_THAT_SHARE_A_SWITCH:
            gone = set(map(id, peers))
            rest = [found for found in rest if id(found) not in gone]
            fault = replace(
                first.fault,
                summary=f"links failed on {len(nodes)} nodes at once, which points to a switch",
                device=Culprit(),
                findings=[found.fault.findings[0] for found in (first, *peers)],
                remedy=CHECK_SWITCH,
            )
            first = replace(first, fault=fault)
        yield first


def _one_a_device(faults: Iterable[MachineFault]) -> list[MachineFault]:
    kept: dict[tuple[object, ...], MachineFault] = {}
    for found in faults:
        key = (*found.device_key, found.boot)
        known = kept.setdefault(key, found)
        if known is found:
            continue
        ours, theirs = known.fault.findings, found.fault.findings
        is_later = (_apart(known, found) or 0) > _SAME_EVENT_S and _lead(ours[0], theirs[0]) > 0
        if known.pattern is found.pattern:
            if known.fault.lasting == found.fault.lasting or found.fault.lasting:
                known.fault.findings = [*ours, *theirs]
        elif is_later and not found.is_notice and found.fault.proof <= Proof.NO_ALIBI:
            kept[key] = found
    return list(kept.values())


def _whole_nodes(faults: Sequence[MachineFault], machines: Machines) -> Iterator[MachineFault]:
    """What every GPU of a node has is the node's fault."""
    alike = defaultdict(list)
    for found in faults:
        is_gpu = found.fault.on_gpu and found.device_key[1] is not None and not found.is_notice
        key = (found.machine, found.pattern.id, found.boot, found.fault.proof)
        alike[key if is_gpu else id(found)].append(found)
    for group in alike.values():
        first = group[0]
        if len(group) < max(len(machines.gpus_on(first.machine)), _FEWEST_GPUS_OF_A_NODE):
            yield from group
            continue
        fault = replace(
            first.fault,
            summary=f"{first.fault.summary}; the node's {len(group) - 1} other GPUs show the same",
            device=Culprit(first.fault.device.node),
            findings=[*first.fault.findings, *(found.fault.findings[0] for found in group[1:])],
        )
        yield replace(first, fault=fault)


def first_causes(faults: Iterable[MachineFault], machines: Machines) -> list[MachineFault]:
    ordered = sorted(faults, key=cmp_to_key(_first_cause_first))
    causes: list[MachineFault] = []
    by_machine: dict[str, list[MachineFault]] = defaultdict(list)
    for found in _at_a_switch(_one_a_device(ordered)):
        near = causes if found.pattern.id == "nvlink_fault" else by_machine[found.machine]
        if not any(_follows(found, cause) for cause in near):
            causes.append(found)
            by_machine[found.machine].append(found)
    return list(_whole_nodes(causes, machines))
