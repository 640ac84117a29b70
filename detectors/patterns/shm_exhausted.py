import re

from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.storage import is_in_shared_memory
from gpusleuth.detectors.jobs.blame import errors_of
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite

_ECHO = re.compile(r"DataLoader|NCCL|nccl|Bus error|SIGBUS|SIGABRT|No space left|Empty|EOFError")
_FULL_VOLUME = re.compile(r"(?i)emptydir volume \W{0,2}[\w-]{0,60}shm")


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    errors = errors_of(job, "shm_error", _ECHO)
    errors += [found for found in job.causes("storage_error") if is_in_shared_memory(found)]
    errors += [
        found
        for found in job.causes("pod_state")
        if _FULL_VOLUME.search(str(found.details.get("message")))
    ]
    if not errors:
        return None
    user = "NCCL" if "nccl" in errors[0].text.lower() else "the job"
    user = "the data loader's workers" if "worker" in errors[0].text else user
    # Whichever process asks next is the one that fails, so no rank is named.
    summary = f"shared memory (/dev/shm) ran out under {user}"
    return Hypothesis(summary, [], [cite(found) for found in errors[:2]])


PATTERN = Pattern(
    id="shm_exhausted",
    title="Shared memory (/dev/shm) ran out",
    severity="critical",
    # A file that vanishes under a mapping gives a bus error too, and a full /dev/shm counts as RAM.
    depth=Depth.RESOURCE - 1,
    remedy=Remedy(
        "fix_job",
        "Give the container a larger /dev/shm (--shm-size, or an emptyDir with medium: Memory), or"
        " use fewer loader workers. The ranks that failed first are not to blame.",
        command="df -h /dev/shm",
        kubernetes_command="kubectl exec {pod} -- df -h /dev/shm",
    ),
    runbook="""\
1. Run `df -h /dev/shm` where the job runs. A container has 64 MB unless it asks for more.
2. Docker: `--shm-size=32g` or `--ipc=host`. Kubernetes: mount an `emptyDir` with `medium: Memory`.
3. A loader needs about ranks x workers x `prefetch_factor` batches of it.
4. On a bare node, look for `torch_*` and `nccl-*` files that killed jobs left there.""",
    signatures=(
        Signature(
            "shm_error",
            (
                *("Unexpected bus error", "by signal: Bus error", "shared memory", "/dev/shm/"),
                "</torch_",
            ),
            r"Unexpected bus error encountered in worker|is killed by signal: Bus error"
            r"|Error while creating shared memory segment|unable to allocate shared memory"
            r"|failed to extend /dev/shm/|unable to (?:write to|resize) file </torch_"
            r"|No space left on device.{0,20}/dev/shm/|/dev/shm/.{0,200}No space left on device",
        ),
    ),
    explain=explain,
)
