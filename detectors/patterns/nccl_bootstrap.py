import re

from gpusleuth.detectors.hardware.fault import BREAKING
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import only
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, shortened
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Culprit

_STEPS_THAT_SHOW_A_START = 3
_PREPARING = re.compile(r"Loading|Download|Fetching|Resolving|Map\b|Tokeniz|Generating|Capturing")
_NEVER_RAN = (
    *("FailedScheduling", "Unschedulable", "ImagePullBackOff", "ErrImagePull"),
    *("CreateContainerConfigError", "FailedMount"),
)
_SCHEDULE = Remedy(
    "fix_job",
    "Make room for that pod or ask for less, and have the job's pods start together (gang"
    " scheduling). No machine is at fault.",
    kubernetes_command="kubectl get pods --field-selector status.phase=Pending",
)
_CHECK_ROUTE = Remedy(
    "inspect_node",
    "Check that node's interface, route and firewall, and that NCCL_SOCKET_IFNAME names an"
    " interface which all nodes can reach.",
    command="ssh {node} ip -brief address",
    kubernetes_command="kubectl describe node {node}",
)
# By the detail that a signature sets.
_MISTAKES = {
    "duplicate": (
        "two ranks opened the same GPU",
        "Have each rank call torch.cuda.set_device(LOCAL_RANK) first, and start no more ranks on a"
        " node than it has GPUs.",
    ),
    "port_taken": (
        "the rendezvous port is already in use",
        "Stop the process that an earlier run left on that port, or give each job its own"
        " MASTER_PORT.",
    ),
    "interface": (
        "NCCL or Gloo found no network interface to use",
        "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that every node has.",
    ),
    "unset": (
        "the rendezvous variables are not set",
        "Start the job with torchrun, or set MASTER_ADDR, MASTER_PORT, RANK and WORLD_SIZE.",
    ),
}


def _is_under_way(job: Job) -> bool:
    steps = job.of("progress")
    return any(f.era >= _STEPS_THAT_SHOW_A_START and not _PREPARING.search(f.text) for f in steps)


def _absent_pod(job: Job) -> Finding | None:
    ran = {found.pod for found in job.findings if not found.kind.startswith("pod_")}
    ran |= {found.pod for found in job.of("pod_state") if found.role == Role.ENDING}
    placed = {found.pod for found in job.of("pod_placed")}
    for found in job.of("pod_state"):
        was_placed = "chedul" in found.variant and found.pod in placed
        if found.variant in _NEVER_RAN and found.pod not in ran and not was_placed:
            return found
    return None


def _owner(job: Job, address: str) -> str | None:
    # Every node has a loopback, and may have the same address on a container bridge.
    owners = {found.node for found in job.of("address") if found.variant == address}
    return job.roster.node_at(address) if len(owners) <= 1 else None


def _cut_off(job: Job, attempts: list[Finding]) -> str | None:
    """The one node that is at an end of every failed connection."""
    links = {(found.node, _owner(job, found.variant)) for found in attempts}
    links = {(caller, owner) for caller, owner in links if caller != owner}
    owners, callers = {owner for _, owner in links}, {caller for caller, _ in links}
    is_store = all("store" in found.details for found in attempts)
    # A store that counted its clients was up, and the others did reach it.
    if is_store and any("joined" in found.details for found in job.causes("bootstrap_error")):
        return only(callers) if len(callers) == 1 else None
    if len(owners) == 1:
        return owners.pop()
    return only(node for node in owners | callers if all(node in link for link in links))


def _unreachable(job: Job, attempts: list[Finding]) -> Hypothesis:
    # A refusal comes from a host that is reachable, and whose process has most often given up.
    failed = [found for found in attempts if "refused" not in found.text]
    node = _cut_off(job, failed) if failed else None
    shown = [f for f in failed if node and _owner(job, f.variant) == node] or failed or attempts
    address = shown[0].variant
    owner = _owner(job, address)
    summary = f"the ranks could not connect to {address}"
    summary += f", an address of {owner}" if owner and owner != address else ""
    if node and node != owner:
        summary = f"node {node} could not connect to {address}"
    evidence = [cite(found) for found in shown[:2]]
    evidence += [cite(found) for found in job.of("address") if found.variant == address][:1]
    if not node:
        missing = [] if owner else [f"Which node has {address}: NCCL_DEBUG=INFO prints it"]
        return Hypothesis(summary, [], evidence, "medium", missing)
    return Hypothesis(summary, [Culprit(node)], evidence, "medium", remedy=_CHECK_ROUTE)


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if not job.failures or (job.stop and job.stop.is_partial):
        return None
    errors = job.causes("bootstrap_error")
    for detail, (summary, advice) in _MISTAKES.items():
        for found in errors:
            if detail in found.details and (found.role != Role.CLUE or not _is_under_way(job)):
                return Hypothesis(summary, [], [cite(found)], remedy=Remedy("fix_job", advice))
    # The same words in mid-run mean that a peer has gone.
    if _is_under_way(job):
        return None
    echoes = job.causes("comm_error", "peer_lost", "collective_timeout")
    errors += [found for found in echoes if found.details.get("connecting")]
    if (pod := _absent_pod(job)) and (errors or echoes or job.stop):
        why = shortened(str(pod.details.get("message") or pod.variant))
        evidence = [cite(found) for found in (pod, *errors[:1])]
        return Hypothesis(f"pod {pod.pod} never started: {why}", [], evidence, remedy=_SCHEDULE)
    if not errors:
        return None
    attempts = [f for f in errors if f.kind == "bootstrap_error" and f.variant]
    counts = [found for found in errors if "joined" in found.details]
    if (
        attempts
        and (hypothesis := _unreachable(job, attempts))
        and (hypothesis.culprits or not counts)
    ):
        return hypothesis
    summary = "the ranks never all found each other"
    if counts:
        details = counts[0].details
        summary += f": {details['joined']} of {counted(int(details['size'] or 0), 'member')} joined"
    missing = ["The logs of the nodes that did not join, and the scheduler's record of them"]
    return Hypothesis(summary, [], [cite(f) for f in (counts or errors)[:2]], "medium", missing)


PATTERN = Pattern(
    id="nccl_bootstrap",
    title="The ranks could not find or reach each other at start-up",
    severity="critical",
    # Below a crash: a rank that dies at start-up leaves the others with these errors.
    depth=Depth.HANG + 7,
    likeness=Likeness(BREAKING),
    remedy=Remedy(
        "fix_job",
        "Check that every node started, with the same MASTER_ADDR, MASTER_PORT and number of nodes,"
        " and that they can reach each other on the interface in NCCL_SOCKET_IFNAME.",
    ),
    runbook="""\
1. Count who started. A pending pod or a node that crashed early keeps all the others waiting.
2. From a node that failed, try the cited address and port: `nc -vz ADDRESS PORT`.
3. Run with `NCCL_DEBUG=INFO`, and compare the `Bootstrap: Using` line of every node.
4. If one uses another interface, such as `docker0`, set `NCCL_SOCKET_IFNAME`.
5. For a duplicate GPU, check `CUDA_VISIBLE_DEVICES` and the number of ranks on a node.""",
    signatures=(
        Signature(
            "bootstrap_error",
            ("onnect to ", "connectFullMesh", "trying to connect"),
            r"(?:socket\w{0,20}Connect|NCCL WARN|Net ?):? [Cc]onnect to "
            r"(?P<variant>[\w.:-]{1,253})(?:%\w+)?<\d+> (?:failed|returned)"
            r"|(?P<store>client socket) has (?:timed out after \w+ while trying|failed) to connect"
            r" to (?:any network address of )?\((?P<variant__2>[\w.:-]{1,253}), \d+\)"
            r"|Gloo connectFullMesh failed",
        ),
        Signature(
            "bootstrap_error",
            ("clients joined", "store based barrier", "endezvous", "retrieving ncclUniqueId"),
            r"waiting for clients\. (?P<joined>\d{1,7})/(?P<size>\d{1,7}) clients joined"
            r"|Timed out initializing process group in store based barrier"
            r"|RendezvousTimeoutError|retrieving ncclUniqueId from"
            r"|(?P<unset>using env:// rendezvous: environment variable)",
        ),
        Signature(
            "bootstrap_error",
            (
                *("Duplicate GPU detected", "server socket has failed to listen"),
                *("no socket interface found", "Unable to find address for"),
                *("IPv4 network addresses of (", "coordination service"),
            ),
            r"(?P<duplicate>Duplicate GPU detected)"
            r"|Error: .{0,40}(?P<port_taken>server socket has failed to listen)"
            r"|(?P<interface>no socket interface found|Unable to find address for)"
            r"|IPv4 network addresses of \((?P<variant>[\w.-]{1,253}), \d+\) cannot be retrieved"
            r"|(?i:failed to connect to|timed out waiting for) (?:the )?coordination service",
        ),
    ),
    explain=explain,
)
