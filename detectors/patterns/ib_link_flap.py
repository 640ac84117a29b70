from collections import defaultdict
from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import BREAKING, Fault, Harm, Proof
from gpusleuth.detectors.hardware.folding import CHECK_SWITCH
from gpusleuth.detectors.hardware.machines import (
    Machines,
    machine_of,
    seconds_apart,
    seconds_between,
)
from gpusleuth.detectors.hardware.readings import Growth, Readings, on_node, ports
from gpusleuth.detectors.hardware.xids import by_device
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import PCI
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted
from gpusleuth.schemas.findings import Finding, Stamp
from gpusleuth.schemas.verdict import Culprit

# Links go down and up as a machine starts.
_BOOT_S = 300
# Drops, and drops an hour, that make a flapping link rather than a replugged cable.
_FLAPPING = ((3, 0.5), (6, 0.05))
_COUNTED_FLAPPING = (2, 0.1)
_NODES_THAT_SHARE_A_SWITCH = 3
_NIC = rf"(?:mlx[45]_core|bnxt_en|ionic|hfi1) (?P<pci>{PCI}):?"


def _at_boot(machines: Machines, found: Finding, stamp: Stamp) -> bool:
    if stamp.uptime_us is not None:
        return stamp.uptime_us < _BOOT_S * 1e6
    ages = (seconds_between(boot.last, stamp) for boot in machines.on(machine_of(found), "boot"))
    return any(age is not None and 0 <= age < _BOOT_S for age in ages)


def _is_in_service(machines: Machines, found: Finding) -> bool:
    """False for a link that went down as its machine started, or stopped."""
    boots = machines.on(machine_of(found), "boot")
    waits = (seconds_between(Stamp(found.first.time_ms, found.first.clock), b.last) for b in boots)
    stopping = any(wait is not None and 0 <= wait < _BOOT_S for wait in waits)
    return not stopping and not _at_boot(machines, found, found.last)


def _from_log(machines: Machines, findings: list[Finding]) -> Fault:
    # A RoCE port logs each drop twice, as a network interface and as an RDMA device.
    most = max(findings, key=lambda found: found.count)
    drops = max(most.count - _at_boot(machines, most, most.first), 1)
    rate = Growth(drops, seconds_between(most.first, most.last))
    device = Culprit(most.node, pci=most.pci)
    cables = [
        found
        for found in machines.on(machine_of(most), "cable_error")
        if found.pci == most.pci and (seconds_apart(found, most) or 0) <= _BOOT_S
    ]
    summary = f"the link of NIC {most.pci or most.variant}{on_node(device)} went down"
    summary += f" {drops:,} times" * (drops > 1) + "".join(f" ({f.variant})" for f in cables[:1])
    fault = Fault(summary, device, [most, *cables], harm=Harm.CONTACT, on_gpu=False)
    if any(rate.exceeds(*flapping) for flapping in _FLAPPING):
        fault.harm |= Harm.SPEED
    else:
        fault.proof = Proof.A_FAILURE
    return fault


def _is_active(port: Readings) -> bool:
    return "active" in str(port.latest("state")).lower()


def _from_readings(port: Readings, peers: list[Readings]) -> Fault | None:
    growth, total = port.growth("link_downed"), int(port.number("link_downed") or 0)
    state = port.latest("state")
    if growth and growth.exceeds(*_COUNTED_FLAPPING):
        what = f"went down {growth.amount:,} times"
        return port.fault(what, "link_downed", f"the count of link drops {growth}")
    if state and not _is_active(port):
        others = [peer for peer in peers if peer.machine != port.machine and peer.latest("state")]
        active = sum(map(_is_active, others))
        if active * 2 > len(others):
            figures = f"state {state}, but active on {counted(active, 'other node')}"
            return port.fault("is down", "state", figures, Proof.NO_ALIBI)
        if port.latest("was_active"):
            return port.fault("went down", "state", f"state {state}", Proof.A_FAILURE)
    if growth.amount if growth else total >= _FLAPPING[0][0]:
        figures = f"the count of link drops {growth or f'is {total:,}'}"
        return port.fault("has gone down", "link_downed", figures, Proof.A_FAILURE)
    return None


def find_faults(machines: Machines) -> Iterator[Fault]:
    drops = [f for f in machines.of("link_down") if _is_in_service(machines, f)]
    for findings in by_device(machines, drops):
        yield _from_log(machines, findings)
    by_name = defaultdict(list)
    for port in ports(machines):
        by_name[port.summaries[0].variant].append(port)
    for peers in by_name.values():
        for fault in filter(None, (_from_readings(port, peers) for port in peers)):
            fault.harm, fault.on_gpu = Harm.CONTACT | Harm.SPEED, False
            yield fault


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    """A port event belongs to the node that prints it."""
    if not (events := job.causes("port_error")):
        return None
    nodes = sorted({found.node for found in events if found.node})
    evidence = [cite(found) for found in (events[0], *job.causes("retries_exceeded")[:1])]
    if len(nodes) >= _NODES_THAT_SHARE_A_SWITCH:
        summary = f"ports went down on {len(nodes)} nodes, which points to a switch"
        return Hypothesis(summary, [], evidence, "medium", remedy=CHECK_SWITCH)
    summary = f"NCCL saw a port go down on {' and '.join(nodes) or 'a node'}"
    missing = ["The node's kernel log, or two readings of its port counters"]
    culprits = [Culprit(node) for node in nodes]
    return Hypothesis(summary, culprits, evidence, "medium", missing, overrules=True)


PATTERN = Pattern(
    id="ib_link_flap",
    title="An InfiniBand or RoCE link went down",
    severity="critical",
    # Below a crash: what the job prints of the network never outweighs a rank's own death.
    depth=Depth.CRASH - 1,
    likeness=Likeness(BREAKING, is_of_network=True),
    remedy=Remedy(
        "drain_node",
        "Drain the node, and have the port's cable and transceivers cleaned or replaced. Restart"
        " the job elsewhere from its last checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Drain the node. `ibstat` or `rdma link` shows whether the port is up now.
2. `mlxlink -d DEVICE -m -c` shows the module's temperature, light levels and bit error rate.
3. Clean and reseat both ends, then replace the cable or the transceiver, then try another port.
4. Run `ib_write_bw` for some minutes, and check that `link_downed` does not move.""",
    signatures=(
        Signature(
            "link_down",
            ("Link down", "Link DOWN", "Link Down", "Link is Down"),
            rf"(?:{_NIC}|infiniband|mlx4_en:) (?P<variant>[\w.-]+): (?:Port: \d+ |NIC )?"
            r"Link (?:is )?(?:down|DOWN|Down)",
            printed_by="kernel",
        ),
        Signature(
            "cable_error",
            ("Cable error",),
            _NIC + r" .*Port module event\[error\]: module \d+, Cable error, (?P<variant>.{1,60})",
            printed_by="kernel",
        ),
        Signature(
            "port_error",
            ("async event", "async error event"),
            r"NET/IB ?: .*Got (?:non-fatal )?async (?:error )?event ?: port error",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
