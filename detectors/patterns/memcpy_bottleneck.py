from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="memcpy_bottleneck",
    title="A thread spends its time copying to or from the GPU",
    severity="warning",
    depth=Depth.SLOW + 1,
    remedy=Remedy(
        "fix_job",
        "Copy less, or from pinned memory with `non_blocking=True` on a stream of its own. If the"
        " same copies were faster before, check the GPU's PCIe link.",
        command="ssh {node} nvidia-smi"
        " --query-gpu=index,pcie.link.gen.current,pcie.link.width.current --format=csv",
    ),
    runbook="""\
1. The frame shows what is copied. Keep tensors on the GPU, and convert types after the copy.
2. Copies from pageable memory block the thread. Set `pin_memory=True` in the DataLoader.
3. If the speed is far below the link's, compare its generation and width with their maximums.
4. `nvidia-smi topo -m` shows each GPU's NUMA node. Bind the rank to that one.""",
    explain=explainer("memcpy_bottleneck"),
)
