from gpusleuth.detectors.chains.telling import tell
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.activity import Activity
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.jobs.standstill import Stacks, processes_of, timeouts_of
from gpusleuth.detectors.live.stall import Stall, is_watched
from gpusleuth.detectors.pattern import Depth, Hypothesis, Likeness, Pattern
from gpusleuth.detectors.patterns import rank_crash
from gpusleuth.detectors.signature import Signature
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits
from gpusleuth.schemas.findings import Finding, Role
from gpusleuth.schemas.verdict import Culprit

_SAMPLES_THAT_SHOW_STARVING = 3
_FEED_FASTER = Remedy(
    "fix_job",
    "The GPUs wait for data. Check the data's storage and the nodes' CPUs, then add workers or"
    " prefetching, or copy the data to local disks. Drain nothing.",
)


def _who(job: Job, findings: list[Finding], known: int = 0) -> tuple[str, list[Culprit]]:
    """A loader that fails on most ranks, or on all `known` processes, is the job's."""
    culprits = job.culprits_of(findings)
    culprits = [culprit for culprit in culprits if culprit.rank is not None] or culprits
    count = max(len(culprits), len(findings) if known else 0)
    if count > 1 and count * 2 > max(known, job.roster.world_size):
        return counted(count, "rank"), []
    return name_culprits(culprits), culprits


def _timed_out(job: Job) -> Hypothesis | None:
    failing = [found for found in job.failures if found.kind == "loader_timeout"]
    if not failing:
        return None
    who, culprits = _who(job, failing)
    summary = f"the data loader of {who} gave no batch for {failing[0].details['seconds']} s"
    return Hypothesis(summary, culprits, [cite(found) for found in failing[:2]])


def _stuck(job: Job, machines: Machines) -> Hypothesis | None:
    stacks = Stacks(job)
    loading = stacks.doing(Activity.LOADING)
    if not loading or rank_crash.explain(job, machines):
        return None
    # Ranks that are busy in many different places belong to a job that moves.
    elsewhere = {stack.variant for stack in stacks.doing(Activity.OTHER, Activity.SAVING)}
    timeouts = timeouts_of(job)
    if len(elsewhere) > 1 and not timeouts:
        return None
    who, culprits = _who(job, loading, len(stacks.all))
    evidence = stacks.show(loading) + [cite(found) for found in timeouts[:1]]
    summary = f"{who} stood waiting for a batch from the data loader"
    return Hypothesis(summary, culprits, evidence, "high" if timeouts else "medium")


def _mostly_loading(stacks: list[Finding]) -> bool:
    loading = sum(s.count for s in stacks if s.details["activity"] == Activity.LOADING)
    return loading >= _SAMPLES_THAT_SHOW_STARVING and loading * 2 > sum(s.count for s in stacks)


def _starved(job: Job) -> Hypothesis | None:
    if traced := tell(job, "dataloader_stall"):
        traced.remedy = _FEED_FASTER
        return traced
    if waits := [found for found in job.of("data_wait") if found.role == Role.CLUE]:
        how = f"{min(float(waits[0].details['share'] or 0), 1):.0%} of each step"
    else:
        sampled = (stacks for stacks in processes_of(job) if _mostly_loading(stacks))
        waits = [max(stacks, key=lambda stack: stack.count) for stacks in sampled]
        how = "most of the time"
    if not waits:
        return None
    who, culprits = _who(job, waits)
    # Where only one rank logs its steps, it speaks for all.
    if {culprit.rank for culprit in culprits} <= {None, 0} and len(job.of("progress")) <= 1:
        who, culprits = "the job", []
    return Hypothesis(
        f"{who} waited for data {how}",
        culprits,
        [cite(found) for found in waits[:2]],
        "medium",
        explains_failure=False,
        remedy=_FEED_FASTER,
        severity="warning",
    )


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    if is_watched(job):
        return Stall.of(job).explain(Activity.LOADING) or _starved(job)
    return _timed_out(job) or _stuck(job, machines) or _starved(job)


PATTERN = Pattern(
    id="dataloader_stall",
    title="The data loader gives a rank no batches, or too few",
    severity="critical",
    # The loader's own timeout is an exception. To any other crash the rule gives way.
    depth=Depth.CRASH + 1,
    likeness=Likeness(needs_timing=True),
    remedy=Remedy(
        "inspect_rank",
        "If the job still hangs, take the stacks of the loader's workers and check that the data"
        " can be read from that node; then restart from the last checkpoint. Drain nothing.",
        command="for pid in $(pgrep 'python|pt_data_worker'); do py-spy dump -p $pid; done",
        kubernetes_command="kubectl exec {pod} -- py-spy dump --subprocesses -p 1",
    ),
    runbook="""\
1. Take the stacks of the culprit's worker processes: they show the file, socket or lock at fault.
2. A worker in state D waits for storage. Check the mount on that node and the file system's health.
3. A worker that waits for a lock was probably forked while it was held. Start workers with `spawn`.
4. Give the DataLoader a `timeout`, and each remote read one too, so that a stall names itself.
5. If the job is only slow, add workers or prefetching, or copy the data to local disks.""",
    signatures=(
        Signature(
            "loader_timeout",
            ("DataLoader timed out",),
            r"DataLoader timed out after (?P<seconds>[\d.]+) seconds",
        ),
    ),
    explain=explain,
)
