import re

from gpusleuth.detectors.hardware.fault import Harm
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.hardware.xids import xids_of
from gpusleuth.detectors.jobs.blame import accused, authors, errors_of, is_in_run, others_than
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Confidence

# A faulted context fails every later call, in whatever library makes it.
_ECHO = re.compile(r"(?i)cuda|hip|cublas|cudnn|nccl|triton|abort|SIGABRT")
_FIX_INPUT = Remedy(
    "fix_job",
    "A kernel refused its input, most often an index outside its table. Check the token ids and"
    " labels in that rank's batch against the model's sizes. The GPU is sound, so drain nothing.",
)


def _xids_by_rank(job: Job, machines: Machines) -> dict[int, Finding]:
    """Only a pid ties such an Xid to the job: other programs raise them all the time."""
    by_rank: dict[int, Finding] = {}
    for found in xids_of(machines, "cuda_app_fault"):
        rank = job.roster.rank_of_process(found.node, found.pid) if found.pid else None
        if rank is not None and rank not in job.logged_waiters and is_in_run(job, found):
            by_rank.setdefault(rank, found)
    return by_rank


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if not job.failures or job.stop:
        return None
    errors = errors_of(job, "cuda_app_fault", _ECHO)
    xids = _xids_by_rank(job, machines)
    # A rank that is killed in mid-kernel can raise an Xid as well.
    if not errors and (not xids or others_than(job, "cuda_app_fault", _ECHO)):
        return None
    if any(found.rank is not None for found in errors) or not xids:
        culprits = authors(job, errors)
    else:
        culprits = [job.roster.seat(rank) for rank in sorted(xids)]
    own_xids = [xids[c.rank] for c in culprits if c.rank is not None and c.rank in xids]
    who, culprits = accused(job, culprits, errors)
    asserts = [f for f in job.causes("cuda_app_fault") if "assertion" in f.details]
    asserted = bool(asserts) or any("assert" in found.text for found in errors)
    if asserted:
        check = f" (`{asserts[0].details['assertion']}`)" if asserts else ""
        what = f"tripped a device-side assertion{check}"
    else:
        words = next((str(f.details["fault"]) for f in errors if "fault" in f.details), None)
        what = "ran a GPU kernel that faulted" + (f": {words}" if words else "")
    if own_xids:
        what += f" (Xid {own_xids[0].variant})"
    evidence = [cite(found) for found in (*errors[:1], *asserts[:1], *own_xids[:1])]
    nodes = {culprit.node for culprit in culprits if culprit.node}
    missing = []
    confidence: Confidence = "high"
    if not asserted and not own_xids and not (nodes and nodes <= machines.nodes):
        confidence = "medium"
        where = ", ".join(sorted(nodes)) or "its node"
        missing.append(f"The kernel log of {where}, to rule out a failing GPU")
    remedy = _FIX_INPUT if asserted else None
    return Hypothesis(f"{who} {what}", culprits, evidence, confidence, missing, remedy=remedy)


PATTERN = Pattern(
    id="cuda_app_fault",
    title="The job's own GPU kernel faulted or tripped an assertion",
    severity="critical",
    depth=Depth.CRASH + 5,
    likeness=Likeness(Harm.WORK, needs_proof=True),
    remedy=Remedy(
        "fix_job",
        "Run that rank's batch again with blocking launches, to find the kernel. Nothing points to"
        " the hardware, so drain nothing.",
        command="export CUDA_LAUNCH_BLOCKING=1",
    ),
    runbook="""\
1. The traceback shows where the error was noticed. `CUDA_LAUNCH_BLOCKING=1` shows where it arose.
2. For an assertion, check that batch's token ids, labels and lengths against the model's sizes.
3. For an illegal access, run the batch under `compute-sanitizer`. Suspect custom kernels first.
4. Suspect the GPU only if different programs fault on the same one.""",
    signatures=(
        Signature(
            "cuda_app_fault",
            (
                *("illegal memory access", "device-side assert t", "misaligned address"),
                *("illegal instruction was", "invalid program counter", "hardware stack error"),
                *("invalid configuration argument", "too many resources requested for launch"),
                *("CUDA_ERROR_ILLEGAL", "CUDA_ERROR_ASSERT", "CUDA_ERROR_MISALIGNED"),
                *("cudaErrorIllegal", "cudaErrorAssert", "hipErrorIllegalAddress"),
            ),
            r"(?P<fault>an illegal (?:memory access|instruction)) was encountered"
            r"|device-side assert triggered"
            r"|(?i:error|failure).{0,20}?(?P<fault__2>misaligned address|invalid program counter"
            r"|hardware stack error|invalid configuration argument"
            r"|too many resources requested for launch)"
            r"|CUDA_ERROR_(?:ILLEGAL_(?:ADDRESS|INSTRUCTION)|ASSERT|MISALIGNED_ADDRESS)"
            r"|(?:cuda|hip)Error(?:Illegal(?:Address|Instruction)|Assert)",
        ),
        Signature(
            "cuda_app_fault",
            ("] Assertion `", "Device-side assertion `"),
            r"(?:thread: \[[\d,]{1,20}\] Assertion|Device-side assertion)"
            r" `(?P<assertion>[^`']{1,100})",
        ),
        # The ROCm runtime aborts the process after these.
        Signature(
            "cuda_app_fault",
            ("Memory access fault by GPU", "HSA_STATUS_ERROR_"),
            r"(?P<fault>Memory access fault) by GPU node"
            r"|(?P<fault__2>HSA_STATUS_ERROR_(?:MEMORY_APERTURE_VIOLATION|MEMORY_FAULT"
            r"|ILLEGAL_INSTRUCTION))",
            Role.FATAL,
        ),
    ),
    explain=explain,
)
