from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="cpu_contention",
    title="Other work takes the CPU from a thread that feeds the GPU",
    severity="warning",
    depth=Depth.SLOW + 2,
    remedy=Remedy(
        "inspect_node",
        "Move the process that takes the CPU to other cores, or give the job cores of its own. If"
        " it is the job's own threads, use fewer loader workers or OMP_NUM_THREADS. Drain nothing.",
        command="ssh {node} ps -eLo pid,tid,psr,pcpu,comm --sort=-pcpu",
        kubernetes_command="kubectl top pod --all-namespaces --sort-by=cpu",
    ),
    runbook="""\
1. The verdict names who ran while the thread waited. Stop it, or move it with `taskset`.
2. Compare `taskset -pc PID` of the job's processes: ranks that are bound to one core take turns.
3. If the job competes with itself, lower `num_workers` and `OMP_NUM_THREADS`, or get more CPUs.
4. Keep jobs apart with Slurm's `ConstrainCores=yes`, or the kubelet's static CPU policy.""",
    explain=explainer("cpu_contention"),
)
