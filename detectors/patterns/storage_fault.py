import re
from collections import Counter
from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.storage import (
    KERNEL_SIGNATURES,
    by_machine,
    has_ended,
    is_in_shared_memory,
)
from gpusleuth.detectors.jobs.blame import errors_of, is_in_run, others_than
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.roster import only
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.stamps import gap, surely_before
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Confidence, Culprit

_ECHO = re.compile(r"DataLoader|(?i:checkpoint|stream|safetensor)|OSError|Bus error|SIGBUS|SIGABRT")
# Sockets, drivers and terminals return the same error numbers.
_NO_FILE = re.compile(r"(?i)nccl|gloo|c10d|socket|ibv_|/dev/(?:nvidia|infiniband|kfd|pts|tty)")
_FULL = re.compile(r"No space left|quota exceeded|File too large")
_LOCAL_PATH = re.compile(r"['\" ]/(?:tmp|var|raid|local\w*|(?:mnt|scratch)/(?:local|nvme)\w*)/")
_ERRORS_OF_A_BAD_DISK = 3
_TRAILING_STEP_S = 30
_FREE_SPACE = Remedy(
    "free_storage",
    "Free space or raise the quota, and keep fewer checkpoints. The last one may be cut short:"
    " restart from the one before.",
)
_CHECK_CLIENT = Remedy(
    "inspect_node",
    "The other nodes kept the file system, so check this node's mount and its link to the servers.",
    command="ssh {node} journalctl -k -p warning",
    kubernetes_command="kubectl describe node {node}",
)
_REPLACE_DISK = Remedy(
    "drain_node",
    "Drain the node and have its disk checked (`smartctl -a`, `nvme smart-log`). Restart the job"
    " elsewhere, from a checkpoint that is not on that disk.",
    drain=True,
)


def find_faults(machines: Machines) -> Iterator[Fault]:
    current = [f for f in machines.of("disk_lost", "disk_error") if not machines.rebooted_since(f)]
    for findings in by_machine(current).values():
        first = findings[0]
        if first.kind == "disk_lost" or sum(f.count for f in findings) >= _ERRORS_OF_A_BAD_DISK:
            summary = f"disk {first.variant} of {first.node or 'a node'} is failing"
            yield Fault(summary, Culprit(first.node), findings, remedy=_REPLACE_DISK)


def _outages(job: Job, machines: Machines, has_errors: bool) -> list[Finding]:
    """The file servers' outages that can be behind the job's trouble."""
    outages = [*machines.of("storage_outage"), *job.of("storage_outage")]
    outages = [found for found in outages if is_in_run(job, found)]
    if has_errors:
        return outages
    if job.completed or not job.quiet or others_than(job, "storage_error", _ECHO):
        return []
    if job.stop and not job.silence_before_stop_s:
        return []
    # With no error to tie it to the job, the steps must have stopped when it began.
    steps, back = job.of("progress"), machines.of("storage_back")
    return [
        found
        for found in outages
        if any((between := gap(found.first, s.last)) and not between.slack for s in steps)
        and not any(surely_before(found.last, s.last, _TRAILING_STEP_S) for s in steps)
        and (job.failures or not has_ended(found, back))
    ]


def _from_outages(
    job: Job, machines: Machines, outages: list[Finding], errors: list[Finding]
) -> Hypothesis:
    target = Counter(found.variant for found in outages).most_common(1)[0][0]
    clients = by_machine(found for found in outages if found.variant == target)
    evidence = [cite(seen[0]) for seen in clients.values()][:3] + [cite(f) for f in errors[:1]]
    name = target or "the shared file system"
    confidence: Confidence = "high" if errors else "medium"
    if len(clients) > 1:
        summary = f"{counted(len(clients), 'node')} lost {name}, so the fault is the file server's"
        return Hypothesis(summary, [], evidence, confidence, overrules=True)
    node = outages[0].node
    spared = (machines.nodes & job.roster.nodes) - {found.node for found in outages}
    if node and spared and all(found.node in (None, node) for found in errors):
        summary = f"node {node} lost {name}, which the other nodes kept"
        return Hypothesis(summary, [Culprit(node)], evidence, "medium", remedy=_CHECK_CLIENT)
    missing = ["The other nodes' kernel logs, to tell a server's fault from a client's"]
    return Hypothesis(
        f"contact with {name} was lost on {node or 'a node'}", [], evidence, confidence, missing
    )


def _from_errors(job: Job, machines: Machines, errors: list[Finding]) -> Hypothesis:
    # torch.save's own message hides the reason, which an earlier line may give.
    reasoned = [f for f in (*errors, *job.causes("storage_error")) if "reason" in f.details]
    error = (reasoned or errors)[0]
    reason = error.details.get("reason")
    summary = f"reading or writing a file failed: {reason}" if reason else "a file was cut short"
    node = only(found.node for found in errors)
    disks = machines.of("disk_lost", "disk_error")
    disks = [found for found in disks if node and found.node == node and is_in_run(job, found)]
    is_local = node and len(job.roster.nodes) > 1 and _LOCAL_PATH.search(error.text)
    culprits = [Culprit(node)] if disks or is_local else []
    is_full = bool(_FULL.search(error.text))
    return Hypothesis(
        summary + (f", on {node}" if culprits else ""),
        culprits,
        [cite(found) for found in (error, errors[0], *disks[:1])],
        "high" if reason else "medium",
        [] if is_full or machines.nodes else ["The nodes' kernel logs, to name the server or disk"],
        remedy=_FREE_SPACE if is_full else None,
    )


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    in_shm = bool(job.causes("shm_error"))
    errors = [
        found
        for found in errors_of(job, "storage_error", _ECHO)
        if not _NO_FILE.search(str(found.details.get("message", found.text)).partition("'/")[0])
        and not is_in_shared_memory(found)
        and not (in_shm and "No space left" in found.text and "'/" not in found.text)
    ]
    is_full = any(_FULL.search(found.text) for found in errors)
    if not is_full and (outages := _outages(job, machines, bool(errors))):
        return _from_outages(job, machines, outages, errors)
    return _from_errors(job, machines, errors) if errors else None


_REASONS = (
    *("No space left on device", "Disk quota exceeded", "Input/output error", "Remote I/O error"),
    *("Stale file handle", "Stale NFS file handle", "Transport endpoint is not connected"),
    *("Cannot send after transport endpoint shutdown", "Structure needs cleaning"),
)

PATTERN = Pattern(
    id="storage_fault",
    title="A file system failed or filled up under the job",
    severity="critical",
    depth=Depth.RESOURCE,
    remedy=Remedy(
        "inspect_storage",
        "Have the file system checked, then restart from the last whole checkpoint. The ranks that"
        " failed only happened to be using it, so drain nothing.",
    ),
    runbook="""\
1. For a full disk or quota, check `df -h`, `df -i` and `lfs quota` or `quota` on the cited path.
2. If many nodes lost the same target or server, give its name to whoever runs the storage.
3. If one node alone lost it, check that node's mount and its link.
4. For a local disk's errors, drain the node and read `smartctl -a` or `nvme smart-log`.
5. A checkpoint that was being written may be cut short. Load it before you trust it.""",
    signatures=(
        Signature("storage_error", _REASONS, f"(?P<reason>{'|'.join(_REASONS)})"),
        Signature(
            "storage_error",
            (
                *("PytorchStreamWriter failed", "unexpected pos ", "iostream error"),
                *("Error: [Errno 30]", "Error: [Errno 27]"),
            ),
            r"PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+"
            r"|basic_ios::clear: iostream error"
            r"|Error: \[Errno \d+\] (?P<reason>Read-only file system|File too large)",
        ),
        *KERNEL_SIGNATURES,
    ),
    explain=explain,
    find_faults=find_faults,
)
