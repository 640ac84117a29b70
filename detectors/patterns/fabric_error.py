from collections import Counter, defaultdict
from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import BREAKING, Fault, Harm, Proof
from gpusleuth.detectors.hardware.folding import CHECK_SWITCH
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.readings import Readings, on_node, ports
from gpusleuth.detectors.hardware.xids import by_device
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.network import failed_links, was_stopped_before
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import PCI
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted
from gpusleuth.schemas.verdict import Culprit

# Each counter's name, and the errors and errors an hour that make a bad link.
_ERRORS = {
    "symbol_errors": ("symbol errors", 500, 120),
    "receive_errors": ("receive errors", 200, 60),
    "link_recoveries": ("link recoveries", 10, 3),
}
_COUNTERS = "Two readings of the ports' counters (`perfquery`), and the nodes' kernel logs"
_CHECK_PATH = Remedy(
    "inspect_fabric",
    "Check the ports at both ends and the path between them, then restart the job from its last"
    " checkpoint. The evidence does not single out a node, so drain nothing yet.",
)
_CHECK_NODE = Remedy(
    "inspect_fabric",
    "The NIC refused work from its own node. There, check GPUDirect RDMA (PCIe ACS, the IOMMU,"
    " nvidia-peermem) and `ulimit -l`, and try `NCCL_NET_GDR_LEVEL=LOC`. Settings cause this more"
    " often than hardware, so drain nothing yet.",
)
# The local errors of ibv_wc_status. A flush (5) only follows another error.
_LOCAL_STATUS = r"(?:(?:[1-468]|14)\b|IBV_WC_(?:LOC_|MW_BIND))"
_COMPLETION = r"NET/IB ?: Got completion from peer (?P<variant>[\w.:-]+?)(?:%\w+)?<\d+> with "


def _from_counters(port: Readings) -> Fault | None:
    growths = {counter: growth for counter in _ERRORS if (growth := port.growth(counter))}
    if rising := [name for name, growth in growths.items() if growth.exceeds(*_ERRORS[name][1:])]:
        figures = ", ".join(f"{_ERRORS[name][0]} {growths[name]}" for name in rising)
        return port.fault("is corrupting packets", rising[0], figures)
    for counter, (words, least, _) in _ERRORS.items():
        total = int(port.number(counter) or 0)
        # One reading has no age, and a counter at its maximum cannot rise.
        if total >= least and (counter not in growths or total == 0xFFFF):
            return port.fault(f"has many {words}", counter, f"{total:,} {words}", Proof.A_FAILURE)
    return None


def _slow_ports(every: list[Readings]) -> Iterator[Fault]:
    by_name = defaultdict(list)
    for port in every:
        if rate := port.number("rate_gbps"):
            by_name[port.summaries[0].variant].append((port, rate))
    for peers in by_name.values():
        usual = sorted(rate for _, rate in peers)[len(peers) // 2]
        for port, rate in peers:
            if rate < usual:
                what = f"runs at {rate:g} Gb/s, where its peers run at {usual:g}"
                fault = port.fault(what, "rate_gbps", f"rate {rate:g} Gb/s")
                fault.harm, fault.on_gpu, fault.severity = Harm.SPEED, False, "warning"
                yield fault


def find_faults(machines: Machines) -> Iterator[Fault]:
    every = ports(machines)
    for fault in filter(None, map(_from_counters, every)):
        fault.harm, fault.on_gpu = Harm.CONTACT | Harm.SPEED, False
        yield fault
    yield from _slow_ports(every)
    for findings in by_device(machines, machines.of("nic_failed")):
        nic = Culprit(findings[0].node, pci=findings[0].pci)
        summary = f"NIC {nic.pci}{on_node(nic)} had a fatal error"
        yield Fault(summary, nic, findings, harm=Harm.CONTACT, proof=Proof.NO_ALIBI, on_gpu=False)


def _from_retries(job: Job) -> Hypothesis | None:
    links = [link for link in failed_links(job) if not was_stopped_before(job, link[2])]
    if not links:
        return None
    pairs = {frozenset((node, peer)) for node, peer, _ in links}
    peers = {peer for _, peer, _ in links}
    evidence = [cite(found) for found in {link[:2]: link[2] for link in links}.values()][:3]
    ends = Counter(end for pair in pairs for end in pair if end)
    common = [end for end, count in ends.items() if count == len(pairs)]
    suspects = common if len(common) == 1 else [end for end in common if {end} == peers]
    if not suspects and len(pairs) > 1:
        summary = f"retries ran out between {len(pairs)} pairs of nodes, which points to a switch"
        return Hypothesis(summary, [], evidence, "medium", [_COUNTERS], remedy=CHECK_SWITCH)
    if not suspects or suspects[0] not in job.roster.nodes:
        summary = f"retries ran out on the way to {' and '.join(sorted(peers)[:2])}"
        return Hypothesis(summary, [], evidence, "low", [_COUNTERS], remedy=_CHECK_PATH)
    node = suspects[0]
    alive = any(found.node == node for found in job.symptoms)
    return Hypothesis(
        f"retries ran out between {node} and {counted(len(pairs), 'other node')}",
        [Culprit(node)],
        evidence,
        "medium" if alive and len(pairs) > 1 else "low",
        [_COUNTERS] + [f"Any word from {node}: a node that died looks the same"] * (not alive),
        overrules=True,
    )


def _from_local_errors(job: Job) -> Hypothesis | None:
    errors = [f for f in job.causes("local_completion") if not was_stopped_before(job, f)]
    if not errors:
        return None
    by_node = {found.node: found for found in reversed(errors) if found.node}
    nodes = sorted(by_node)
    where = counted(len(nodes), "node") if len(nodes) > 2 else " and ".join(nodes) or "a node"
    return Hypothesis(
        f"an InfiniBand transfer failed with a local error on {where}",
        [Culprit(node) for node in nodes],
        [cite(found) for found in [by_node[node] for node in nodes[:3]] or errors[:1]],
        "medium",
        [f"The kernel log and `lspci -vv` of {where}"],
        remedy=_CHECK_NODE,
        overrules=True,
    )


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if not (errors := job.causes("nic_error")):
        return _from_local_errors(job) or _from_retries(job)
    nodes = sorted({found.node for found in errors if found.node})
    summary = f"NCCL saw a NIC fail on {' and '.join(nodes[:4]) or 'a node'}"
    culprits = [Culprit(node) for node in nodes]
    return Hypothesis(summary, culprits, [cite(errors[0])], "medium", [_COUNTERS], overrules=True)


PATTERN = Pattern(
    id="fabric_error",
    title="The network loses packets, with no link seen to go down",
    severity="critical",
    # Below a crash: a rank that died leaves the same errors at its peers.
    depth=Depth.CRASH - 2,
    likeness=Likeness(BREAKING, is_of_network=True),
    remedy=Remedy(
        "drain_node",
        "Drain the node, and have its port's cable, transceivers and NIC checked. Restart the job"
        " elsewhere from its last checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Make sure that the peer was alive: a rank that crashed or was killed gives the same errors.
2. Read `perfquery` twice, minutes apart, at both ends. Only a counter that rises matters.
3. If one port's errors rise, read `mlxlink -d DEVICE -m -c` and replace its cable or optics.
4. If many nodes lose each other at once, run `ibdiagnet` and read the switches' logs.
5. On RoCE, errors from the first step on point to the GID index, the MTU or flow control.""",
    signatures=(
        Signature(
            "retries_exceeded",
            ("Got completion from peer",),
            _COMPLETION + r"(?:error |status=)(?:12\b|IBV_WC_RETRY_EXC_ERR)",
        ),
        Signature(
            "local_completion",
            ("Got completion ",),
            r"NET/IB ?: Got completion (?:from peer \S+ )?with (?:error |status=)" + _LOCAL_STATUS,
        ),
        # Whatever its status, the rank that prints it has lost a peer.
        Signature("peer_lost", ("Got completion ",), r"NET/IB ?: Got completion (?:from|with)"),
        Signature(
            "nic_error",
            ("catastrophic error",),
            r"NET/IB ?: .*async (?:fatal )?event.*local catastrophic error",
        ),
        Signature(
            "nic_failed",
            ("health compromised", "Fatal error ", "PCI slot is unavailable", "firmware internal"),
            rf"mlx5_core (?P<pci>{PCI}): .*(?:health compromised|Fatal error \d+ detected"
            r"|PCI slot is unavailable|firmware internal error)",
            printed_by="kernel",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
