import re

from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.allocator import figures_in
from gpusleuth.detectors.jobs.blame import accused, authors, errors_of
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Confidence

_ECHO = re.compile(r"NCCL|nccl|CUDA|HIP|CUBLAS|(?i:cudnn)|SIGABRT")
_LIST_PROCESSES = "nvidia-smi --query-compute-apps=gpu_bus_id,pid,name,used_memory --format=csv"
_EVICT = Remedy(
    "inspect_node",
    "Find the other process on that GPU and stop it: one left over from an earlier job, or ranks"
    " that all opened the same GPU. The hardware is not at fault.",
    command=f"ssh {{node}} {_LIST_PROCESSES}",
    kubernetes_command=f"kubectl exec {{pod}} -- {_LIST_PROCESSES}",
)
_DEFRAGMENT = Remedy(
    "fix_job",
    "Enough memory is unused, but in pieces. Let the allocator grow its segments, and pad inputs"
    " to a few fixed shapes.",
    command="export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
)
_LOOK_FOR_LIMIT = Remedy(
    "fix_job",
    "The batch is not too large. Look for a cap on the process's share of the GPU, a limit on its"
    " address space (ulimit -v), or another process that held the memory for a moment.",
)
_FIT_CACHE = Remedy(
    "fix_job",
    "The weights leave too little room for the KV cache. Lower the longest context"
    " (--max-model-len), raise the server's share of memory, or spread the model over more GPUs.",
)
_LEAVE_HEADROOM = Remedy(
    "fix_job",
    "The KV cache leaves too little room for a batch. Lower the server's share of memory"
    " (--gpu-memory-utilization, --mem-fraction-static) or the tokens in a batch.",
)
_FIT_XLA = Remedy(
    "fix_job",
    "Lower the batch size, rematerialise activations or shard further. JAX takes only 75% of a GPU"
    " unless XLA_PYTHON_CLIENT_MEM_FRACTION says more.",
)


def _why(error: Finding) -> tuple[str, Remedy | None]:
    details = error.details
    if "taken" in details:
        return ": another process held part of it at start-up", _EVICT
    if "cache" in details:
        return ": no room is left for the KV cache", _FIT_CACHE
    if "xla" in details:
        return "", _FIT_XLA
    figures = figures_in(str(details.get("figures", "")))
    serving = re.search("vllm|sglang", str(details.get("frame")) + error.text, re.IGNORECASE)
    remedy = _LEAVE_HEADROOM if serving else None
    if not figures:
        return "", remedy
    whole = f"of {figures.capacity:.1f} GiB"
    if figures.is_shared and (figures.foreign > figures.idle or not figures.is_fragmented):
        holder = "another process" if figures.others_named else "something outside its allocator"
        return f": {holder} holds {figures.foreign:.1f} {whole}", _EVICT
    if figures.is_fragmented:
        return f": fragmentation, with {figures.idle:.1f} {whole} reserved but unused", _DEFRAGMENT
    if figures.free > max(2 * figures.wanted, figures.capacity / 4):
        return f", although {figures.free:.1f} {whole} were free", _LOOK_FOR_LIMIT
    return f": the work does not fit, with {figures.allocated:.1f} {whole} in use", remedy


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    errors = errors_of(job, "cuda_oom", _ECHO)
    if not errors:
        return None
    who, culprits = accused(job, authors(job, errors), errors)
    error = next((found for found in errors if "figures" in found.details), errors[0])
    wanted = error.details.get("wanted")
    why, remedy = _why(error)
    summary = f"{who} ran out of GPU memory{f' asking for {wanted}' if wanted else ''}{why}"
    confidence: Confidence = "medium" if error.role == Role.CLUE else "high"
    return Hypothesis(summary, culprits, [cite(error)], confidence, remedy=remedy)


PATTERN = Pattern(
    id="cuda_oom",
    title="A rank ran out of GPU memory",
    severity="critical",
    depth=Depth.RESOURCE,
    remedy=Remedy(
        "fix_job",
        "The hardware is not at fault. Lower the batch size, the sequence length or the share of"
        " memory set aside for caches, or shard the model further.",
    ),
    runbook="""\
1. Compare the allocator's figures in the cited line with the GPU's capacity.
2. If much is reserved but unallocated, set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.
3. If another process holds memory, find it with `nvidia-smi` and stop it.
4. Otherwise use a smaller micro-batch, activation checkpointing or more sharding.
5. If it comes only after many steps, diagnose again with a series of the GPUs' memory use.""",
    signatures=(
        Signature(
            "cuda_oom",
            (
                *("out of memory", "OUT_OF_MEMORY", "ALLOC_FAILED", "hipErrorOutOfMemory"),
                *("cudaErrorMemoryAllocation", "Failed to CUDA calloc", "Out of memory alloc"),
            ),
            r"(?:CUDA|HIP) out of memory\. (?=(?P<figures>.{1,1500}))"
            r"Tried to allocate (?P<wanted>(?:more than )?[\d.]+ ?\w+)"
            r"|(?:CUDA|HIP|Cuda)\]?:? (?:(?:[Ee]rror|failure)(?: \d+)?:? '?)?out of memory"
            r"(?![\"\w])(?<!'CUDA out of memory)"
            r"|CUDA_ERROR_OUT_OF_MEMORY|CU[A-Z]{3,6}_STATUS_ALLOC_FAILED|hipErrorOutOfMemory"
            r"|cudaErrorMemoryAllocation|Failed to CUDA calloc"
            r"|Out of memory allocating [\d,]+ bytes"
            r"|(?:Prefill|Decode) out of memory\. Try",
        ),
        Signature(
            "cuda_oom",
            ("RESOURCE_EXHAUSTED", "OOM when allocating"),
            r"(?P<xla>RESOURCE_EXHAUSTED): (?:Out of memory|Failed to allocate)"
            r"(?:.{0,40}? (?P<wanted>[\d.]+ ?(?:bytes|[KMG]iB)))?|OOM when allocating tensor",
        ),
        Signature(
            "cuda_oom",
            (
                *("for the cache blocks", "stored in KV cache", "available KV cache memory"),
                *("Not enough memory. Please", "less than desired GPU memory"),
            ),
            r"(?P<cache>No available memory for the cache blocks|can be stored in KV cache"
            r"|larger than the available KV cache memory"
            r"|Not enough memory\. Please try to increase)"
            r"|(?P<taken>on startup is less than desired GPU memory)",
        ),
    ),
    explain=explain,
)
