from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="cold_start",
    title="A new process spends its time loading code and weights",
    severity="info",
    depth=Depth.SLOW + 1,
    remedy=Remedy(
        "fix_job",
        "If start-up time matters, keep the compile caches on a volume that lasts, build for this"
        " GPU's architecture, and warm the process up before it takes requests.",
    ),
    runbook="""\
1. Long module loads are often PTX being compiled for a GPU that the build did not include.
   Keep `CUDA_CACHE_PATH` between runs, or build for that architecture.
2. Keep `TORCHINDUCTOR_CACHE_DIR` and `TRITON_CACHE_DIR` between runs too.
3. If copies take the time, load the weights from a local disk through pinned memory.
4. Send warm-up requests before the readiness probe passes.""",
    explain=explainer("cold_start"),
)
