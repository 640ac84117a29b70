import re
from collections.abc import Iterator

from gpusleuth.detectors.hardware.device_errors import reported
from gpusleuth.detectors.hardware.fault import Fault, Proof
from gpusleuth.detectors.hardware.machines import Machines, machine_of, seconds_apart
from gpusleuth.detectors.hardware.readings import diagnosed_faults, gauge_faults, gpus
from gpusleuth.detectors.hardware.xids import (
    SECONDARY,
    asks_for_reset,
    by_device,
    xid_faults,
    xid_of,
    xids_beside,
    xids_of,
)
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.signatures.kernel import AMDGPU, PCI
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import name_gpu
from gpusleuth.schemas.findings import Finding

_NEEDS_RESET = re.compile(r"(?i)requires? reset|reset.required|ERR!|^Unknown Error|timed? ?out")
_UNRELATED_PROGRAMS = 3
_SAME_RESET_S = 120
# The kind of a line, what it says of the GPU, and how much that proves. The gravest first.
_MESSAGES = {
    "amd_uncorrectable": ("has an uncorrectable hardware error", Proof.ITSELF),
    "amd_reset_failed": ("could not be reset", Proof.ITSELF),
    "gsp_timeout": ("has GSP firmware that does not answer", Proof.ITSELF),
    "amd_interrupt": ("raised a fatal hardware error", Proof.NO_ALIBI),
    "amd_hang": ("hung", Proof.NO_ALIBI),
    "amd_reset": ("had to be reset", Proof.NO_ALIBI),
    "gpu_init_failed": ("failed to initialise", Proof.NO_ALIBI),
    "gsp_late": ("has GSP firmware that was late to answer", Proof.A_FAILURE),
}
# The number is the driver's own, and need not be the index that nvidia-smi shows.
_NVRM = r"NVRM: (?:GPU ?\d+:? )?"


def _names_a_failed_gpu(found: Finding) -> bool:
    xid = xid_of(found)
    if not xid or xid.pattern in (SECONDARY, "cuda_app_fault"):
        return asks_for_reset(found)
    return xid.proof == Proof.ITSELF


def _is_ours(machines: Machines, found: Finding) -> bool:
    # These lines give no address, so an Xid of the same time says more.
    if found.kind in ("gsp_timeout", "gsp_late"):
        return not any(map(_names_a_failed_gpu, xids_beside(machines, found)))
    if found.kind == "amd_uncorrectable":
        return found.variant.lower() != "umc" and "xgmi" not in found.variant.lower()
    # A kernel that runs wild hangs its queue, and the driver resets the GPU to be rid of it.
    return found.kind not in ("amd_hang", "amd_reset") or not any(
        fault.pci == found.pci and (seconds_apart(fault, found) or 0) <= _SAME_RESET_S
        for fault in machines.on(machine_of(found), "amd_page_fault")
    )


def _from_messages(machines: Machines) -> Iterator[Fault]:
    messages = [found for found in machines.of(*_MESSAGES) if _is_ours(machines, found)]
    for findings in by_device(machines, messages):
        what, proof = _MESSAGES[findings[0].kind]
        gpu = machines.gpu_of(findings[0])
        # A ring timeout may name no device; the reset after it does.
        unnamed = [
            found
            for found in machines.on(machine_of(findings[0]), "amd_unnamed_hang")
            if (seconds_apart(found, findings[0]) or 0) <= _SAME_RESET_S
        ]
        yield Fault(f"{name_gpu(gpu)} {what}", gpu, findings + unnamed, proof=proof, follower=True)


def _unexplained_resets(machines: Machines) -> Iterator[Fault]:
    for found in filter(asks_for_reset, machines.of("xid")):
        patterns = {xid.pattern for f in xids_beside(machines, found) if (xid := xid_of(f))}
        if patterns <= {SECONDARY, "cuda_app_fault"}:
            gpu = machines.gpu_of(found)
            summary = f"{name_gpu(gpu)} needs a reset (Xid 154)"
            yield Fault(summary, gpu, [found], proof=Proof.NO_ALIBI, follower=True)


def _faults_under_every_program(machines: Machines) -> Iterator[Fault]:
    """An application's Xid is the GPU's when unrelated programs get it there, and only there."""
    groups = list(by_device(machines, xids_of(machines, "cuda_app_fault")))
    for findings in groups:
        programs = {found.details.get("program") for found in findings} - {None, "<unknown>"}
        if len(programs) < _UNRELATED_PROGRAMS:
            continue
        if sum(machine_of(group[0]) == machine_of(findings[0]) for group in groups) == 1:
            gpu = machines.gpu_of(findings[0])
            summary = f"{name_gpu(gpu)} alone faults under {len(programs)} different programs"
            yield Fault(summary, gpu, findings[::-1], proof=Proof.A_FAILURE, follower=True)


def find_faults(machines: Machines) -> Iterator[Fault]:
    # One hung GPU holds the driver's lock, so its neighbours soon time out too.
    yield from xid_faults(machines, "gpu_fault", follower=True)
    yield from _from_messages(machines)
    yield from _unexplained_resets(machines)
    yield from _faults_under_every_program(machines)
    for gpu in gpus(machines):
        if _NEEDS_RESET.search(error := str(gpu.latest("error"))):
            yield gpu.fault("gives errors in place of readings", "error", error)
    yield from gauge_faults(machines, "gpu_fault")
    yield from diagnosed_faults(machines, "gpu_fault")


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    # A kernel's own bad access ends in the same report.
    if machines.of("amd_page_fault") or any("Memory access fault" in f.text for f in job.findings):
        return None
    return reported(job, "gpu_hang_error", "a GPU that hung or needs a reset")


PATTERN = Pattern(
    id="gpu_fault",
    title="A GPU's hardware or firmware failed",
    severity="critical",
    depth=Depth.HARDWARE + 1,
    remedy=Remedy(
        "reset_gpu",
        "Drain the node and reset the GPU, or reboot if the reset fails. Restart the job elsewhere"
        " from its last checkpoint.",
        drain=True,
    ),
    runbook="""\
1. Drain the node, and run `nvidia-bug-report.sh` (on AMD, save the kernel log) before any reset.
2. Stop every process on the GPU and run `nvidia-smi --gpu-reset -i ADDRESS` or `amd-smi reset -G`.
3. Reboot if that hangs. The process named in a GSP timeout only touched the GPU next.
4. Run `dcgmi diag -r 3`. If many nodes have it, change the driver; if one, return the GPU.""",
    signatures=(
        Signature(
            "gsp_timeout",
            ("GSP Timeout", "GSP RPC timeout"),
            _NVRM + r"(?:\w+: )?(?:\*+ GSP Timeout \*|(?:nvAssert\w+: )?(?:Assertion failed: )?"
            r"Back to back GSP RPC timeout)",
            printed_by="kernel",
        ),
        Signature(
            "gsp_late",
            ("eartbeat timed out", "rpcRecvPoll timedout"),
            _NVRM + r"(?:_?kgsp\w+: (?:GSP RM |LibOS )?[Hh]eartbeat timed out"
            r"|_issueRpc\w+: rpcRecvPoll timedout)",
            printed_by="kernel",
        ),
        Signature(
            "gpu_init_failed",
            ("RmInitAdapter failed",),
            rf"NVRM: GPU (?P<pci>{PCI}): RmInitAdapter failed",
            printed_by="kernel",
        ),
        Signature(
            "amd_interrupt",
            ("ERREVENT_ATHUB_INTERRUPT",),
            AMDGPU + r"uncorrectable hardware error ?\(ERREVENT_ATHUB_INTERRUPT",
            printed_by="kernel",
        ),
        Signature(
            "amd_hang",
            (" timeout, signaled seq", "ueue preemption", "MES might be", "MES failed to respond"),
            AMDGPU + r"(?:ring \S+ timeout, signaled seq|[Qq]ueue preemption (?:failed|time ?out)"
            r"|MES (?:might be in unrecoverable state|failed to respond))",
            printed_by="kernel",
        ),
        Signature(
            "amd_unnamed_hang",
            (" timeout, signaled seq",),
            r"\[drm:amdgpu_job_timedout[^*]*\*ERROR\* ring \S+ timeout, signaled seq",
            printed_by="kernel",
        ),
        Signature(
            "amd_reset", ("GPU reset begin",), AMDGPU + "GPU reset begin", printed_by="kernel"
        ),
        Signature(
            "amd_reset_failed",
            ("GPU reset(", "ASIC reset failed", "GPU Recovery Failed", "mode1 reset failed"),
            AMDGPU + r"(?:(?:GPU reset\(\d+\)|ASIC reset|GPU mode1 reset) failed"
            r"|GPU Recovery Failed)",
            printed_by="kernel",
        ),
        Signature(
            "amd_page_fault",
            ("page fault (src_id",),
            AMDGPU + r"\[\w+\] (?:(?:no-)?retry )?page fault \(src_id",
            printed_by="kernel",
        ),
        Signature(
            "gpu_hang_error",
            ("reason :GPU Hang", "GPU requires reset"),
            r"HW Exception by GPU node-\d+ .*reason :GPU Hang|GPU requires reset",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
