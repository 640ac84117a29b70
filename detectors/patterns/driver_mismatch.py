import re
from collections import defaultdict
from collections.abc import Iterator

from gpusleuth.detectors.hardware.fault import Fault, Harm, Proof
from gpusleuth.detectors.hardware.machines import Machines, machine_of
from gpusleuth.detectors.hardware.readings import diagnosed_faults, gpus, on_node
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits, shortened
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Culprit

_MISMATCH = "the NVIDIA libraries{} do not match the loaded kernel module"
_NO_DRIVER = re.compile(r"couldn't communicate with the NVIDIA driver|[Dd]river [Nn]ot [Ll]oaded")
# The kind of a line, what it says, the kind that ends it, and how much it proves.
_MESSAGES = {
    "api_mismatch": (_MISMATCH, "driver_loaded", Proof.NO_ALIBI),
    "fabric_manager_mismatch": (
        "the fabric manager{} does not match the driver, and will not start",
        "fabric_ready",
        Proof.NO_ALIBI,
    ),
    # It also fails on every node that has no NVSwitch, where nothing needs it.
    "fabric_manager_failed": ("the fabric manager{} is down", "fabric_ready", Proof.A_FAILURE),
}
_FIX_IMAGE = Remedy(
    "fix_job",
    "Every node refuses alike, so the job's CUDA build or container does not suit their driver, or"
    " one update broke them all. Run `nvidia-smi` outside the job to tell which. Drain nothing.",
)
# syslog may leave the daemon's name before its message.
_DAEMON = r"(?:[\w.-]+(?:\[\d+\])?: )?(?:\[[^\]]*\] ?){0,3}"


def _fault(summary: str, findings: list[Finding], proof: Proof, lasting: bool = False) -> Fault:
    node = Culprit(findings[0].node)
    summary = summary.format(on_node(node))
    return Fault(summary, node, findings, harm=Harm.START, proof=proof, lasting=lasting)


def find_faults(machines: Machines) -> Iterator[Fault]:
    for kind, (summary, cure, proof) in _MESSAGES.items():
        standing = defaultdict(list)
        for found in machines.of(kind):
            if not machines.followed_by(found, cure):
                standing[machine_of(found), machines.rebooted_since(found)].append(found)
        for findings in standing.values():
            yield _fault(summary, findings, proof)
    for gpu in gpus(machines):
        error = str(gpu.latest("error"))
        seen = gpu.cite("error", error)
        seen.text = error
        if "version mismatch" in error:
            yield _fault(_MISMATCH, [seen], Proof.ITSELF, lasting=True)
        elif _NO_DRIVER.search(error):
            yield _fault("the NVIDIA driver{} is not loaded", [seen], Proof.NO_ALIBI, lasting=True)
    yield from diagnosed_faults(machines, "driver_mismatch", Harm.START)


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    errors = job.causes("driver_refused")
    # A monitoring library may warn of it in a job that goes on to use its GPUs.
    if job.of("progress"):
        errors = [found for found in errors if found.role != Role.CLUE]
    if not errors:
        return None
    what, evidence = shortened(errors[0].variant), [cite(errors[0])]
    nodes = sorted({found.node for found in errors if found.node})
    if len(nodes) > 1 and job.roster.nodes <= set(nodes):
        summary = f"CUDA could not start on any of {counted(len(nodes), 'node')}: {what}"
        return Hypothesis(summary, [], evidence, remedy=_FIX_IMAGE)
    culprits = [Culprit(node) for node in nodes]
    culprits = culprits or job.culprits_of(errors)
    where = f"on {shortened(', '.join(nodes))}" if nodes else f"for {name_culprits(culprits)}"
    summary = f"CUDA could not start {where}: {what}"
    missing = ["The node's system log, or what `nvidia-smi` prints there"]
    return Hypothesis(summary, culprits, evidence, "medium", missing, overrules=True)


PATTERN = Pattern(
    id="driver_mismatch",
    title="A node's driver, libraries and fabric manager do not work together",
    severity="critical",
    depth=Depth.HARDWARE,
    likeness=Likeness(is_of_start=True),
    remedy=Remedy(
        "drain_node",
        "Drain the node. Bring its driver, libraries and fabric manager to one version, and reboot"
        " it. Start the job again elsewhere.",
        drain=True,
    ),
    runbook="""\
1. Compare `cat /proc/driver/nvidia/version` with the packages. A reboot loads the new module.
2. For Error 802, see `systemctl status nvidia-fabricmanager`. Its version must be the driver's.
3. Hold the NVIDIA packages, so that an unattended upgrade cannot do this to the other nodes.
4. If `nvidia-smi` works on the node, the job's container brings libraries of its own.""",
    signatures=(
        Signature(
            "api_mismatch", ("NVRM: API mismatch",), r"NVRM: API mismatch", printed_by="kernel"
        ),
        Signature(
            "driver_loaded",
            ("NVRM: loading NVIDIA",),
            r"NVRM: loading NVIDIA",
            Role.CONTEXT,
            "kernel",
        ),
        Signature(
            "fabric_manager_mismatch",
            ("driver interface version",),
            _DAEMON
            + r"fabric manager NVIDIA GPU driver interface version \S+ do\S+ (?:not )?match",
            printed_by="system",
        ),
        Signature(
            "fabric_manager_failed",
            ("nvidia-fabricmanager.service: ", "NVIDIA fabric manager"),
            _DAEMON + r"(?:nvidia-fabricmanager\.service: (?:Failed|Main process exited)"
            r"|Failed to start (?:\S+ - )?NVIDIA fabric manager)",
            printed_by="system",
        ),
        Signature(
            "fabric_ready",
            ("Successfully configured all", "NVIDIA fabric manager"),
            _DAEMON + r"(?:Successfully configured all the available"
            r"|Started (?:\S+ - )?NVIDIA fabric manager)",
            Role.CONTEXT,
            "system",
        ),
        Signature(
            "driver_refused",
            (
                *("library version mismatch", "system not yet initialized", "SYSTEM_NOT_READY"),
                *("cudaErrorSystem", "SYSTEM_DRIVER_MISMATCH", "driver version is insufficient"),
                *("unsupported display driver", "forward compatibility was", "system is too old"),
                *("does not match DSO version", "LibRmVersionMismatch"),
            ),
            r"(?P<variant>[Dd]river/library version mismatch|system not yet initialized"
            r"|CUDA_ERROR_SYSTEM_(?:NOT_READY|DRIVER_MISMATCH)|NVMLError_LibRmVersionMismatch"
            r"|cudaErrorSystem(?:NotReady|DriverMismatch)"
            r"|CUDA driver version is insufficient for CUDA runtime version"
            r"|system has unsupported display driver / cuda driver combination"
            r"|forward compatibility was attempted on non supported HW"
            r"|NVIDIA driver on your system is too old"
            r"|kernel version [\d.]+ does not match DSO version [\d.]+)",
        ),
    ),
    explain=explain,
    find_faults=find_faults,
)
