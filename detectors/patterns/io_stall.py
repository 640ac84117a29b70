from gpusleuth.detectors.chains.telling import explainer
from gpusleuth.detectors.pattern import Depth, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy

PATTERN = Pattern(
    id="io_stall",
    title="A thread that feeds the GPU waits for a disk",
    severity="warning",
    depth=Depth.SLOW + 2,
    remedy=Remedy(
        "fix_job",
        "Take the reads and writes off this thread, with loader workers or asynchronous saves, or"
        " move the files to a faster disk. Check for an I/O limit on the job. Drain nothing.",
        command="ssh {node} iostat -x 1 3",
    ),
    runbook="""\
1. The frame shows what the thread reads or writes. Memory-mapped files wait in page faults.
2. Run `iostat -x 1` on the node. A long wait on a busy device means that someone else uses it.
3. A long wait on an idle device means a limit: read `io.max` in the job's cgroup.
4. Read in loader workers, and write logs and checkpoints from another thread.""",
    explain=explainer("io_stall"),
)
