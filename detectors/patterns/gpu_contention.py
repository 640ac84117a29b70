from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="gpu_contention",
    title="Another job's process takes turns on the same GPU",
    severity="warning",
    depth=Depth.SLOW + 1,
    remedy=Remedy(
        "inspect_node",
        "Stop the other process, or give each job a GPU or a MIG slice of its own. The GPU is"
        " sound, so drain nothing.",
        command="ssh {node} nvidia-smi pmon -c 5",
        kubernetes_command="kubectl describe node {node}",
    ),
    runbook="""\
1. `nvidia-smi pmon` shows each process's share. Find the other one's owner with `ps -o user,cmd`.
2. It may be left over from an earlier job, or have set `CUDA_VISIBLE_DEVICES` for itself.
3. Let the scheduler enforce its choice, as with Slurm's `ConstrainDevices=yes`.
4. If the GPU is shared on purpose, MIG gives each job a fixed part.""",
    explain=explainer("gpu_contention"),
)
