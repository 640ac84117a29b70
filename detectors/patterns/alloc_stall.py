from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="alloc_stall",
    title="A thread spends its time allocating and freeing CUDA memory",
    severity="warning",
    depth=Depth.SLOW + 1,
    remedy=Remedy(
        "fix_job",
        "Reuse buffers, and take `empty_cache()` out of the loop. If PyTorch's cache is being"
        " flushed for lack of memory, use a smaller batch or `expandable_segments:True`.",
    ),
    runbook="""\
1. `cudaFree` waits for all queued work, so each one also empties the GPU's queue.
2. Look for `torch.cuda.empty_cache()` in the loop, and for `PYTORCH_NO_CUDA_MEMORY_CACHING`.
3. If `num_alloc_retries` in `torch.cuda.memory_stats()` rises, memory is nearly full. Set
   `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or use a smaller batch.
4. In CUDA code, allocate once, or use `cudaMallocAsync`.""",
    explain=explainer("alloc_stall"),
)
