from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="cpu_throttled",
    title="A cgroup's CPU limit stops a thread that feeds the GPU",
    severity="warning",
    depth=Depth.SLOW + 2,
    remedy=Remedy(
        "fix_job",
        "Raise or remove the job's CPU limit, or run fewer threads and loader workers under it."
        " The node is sound, so drain nothing.",
        kubernetes_command="kubectl describe pod {pod}",
    ),
    runbook="""\
1. Read `cpu.max` (v1: `cpu.cfs_quota_us`) and `cpu.stat` in the job's cgroup and its parents.
2. All threads share the quota, and all stop once it is spent. A wait for the GPU spins, and counts.
3. Thread pools size themselves by the machine's cores, not by the limit. Set `OMP_NUM_THREADS`.
4. In Kubernetes, raise `limits.cpu`, or keep the request and drop the limit.""",
    explain=explainer("cpu_throttled"),
)
