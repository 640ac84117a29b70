from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="memory_pressure",
    title="A thread that feeds the GPU waits for the kernel to free host memory",
    severity="warning",
    depth=Depth.SLOW + 2,
    remedy=Remedy(
        "fix_job",
        "Ask for more host memory, or use fewer loader workers and less prefetching or pinned"
        " memory. An OOM kill may follow. Drain nothing.",
        command="ssh {node} cat /proc/pressure/memory /proc/meminfo",
        kubernetes_command="kubectl describe pod {pod}",
    ),
    runbook="""\
1. Compare `memory.current` with `memory.high` and `memory.max` in the job's cgroup.
2. If the job is under its limit, the machine is short: look for the largest processes and for swap.
3. Pinned memory and `/dev/shm` cannot be dropped, so the page cache pays for them.
4. A job that is bound to one NUMA node can be short there alone: see `numastat -m`.""",
    explain=explainer("memory_pressure"),
)
