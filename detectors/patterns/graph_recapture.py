from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="graph_recapture",
    title="CUDA graphs are captured again and again instead of being replayed",
    severity="warning",
    depth=Depth.SLOW + 1,
    remedy=Remedy(
        "fix_job",
        "Pad inputs to a few fixed shapes and capture each once, or turn CUDA graphs off for the"
        " part whose shapes change.",
    ),
    runbook="""\
1. Each new shape or input address needs a new graph. Pad or bucket batch sizes and lengths.
2. With `torch.compile`, `TORCH_LOGS=recompiles,cudagraphs` says what changed.
3. Copy inputs into static buffers, and keep the graphs in a cache that holds every shape.
4. If only parameters change, update the graph with `cudaGraphExecUpdate`.""",
    explain=explainer("graph_recapture"),
)
