from gpusleuth.detectors.chains.telling import chains_of, links_of, tell
from gpusleuth.detectors.hardware.machines import Machines
from gpusleuth.detectors.jobs.allocator import figures_in
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.pattern import Depth, Hypothesis, Pattern
from gpusleuth.detectors.verdicts.actions import Remedy
from gpusleuth.detectors.verdicts.wording import cite, counted, name_culprits
from gpusleuth.schemas.findings import Finding
from gpusleuth.schemas.verdict import Culprit

_GIB = 1 << 30
# Before memory has run out, growth must be this plain: a share of the start, over many readings.
_PLAIN_GROWTH, _PLAIN_READINGS = 0.15, 20


def _figures(found: Finding) -> tuple[float, float]:
    return float(found.details["start"] or 0), float(found.details["end"] or 0)


def _growth(found: Finding) -> str:
    start, end = _figures(found)
    if found.details["in_bytes"]:
        return f"grew steadily from {start / _GIB:.1f} to {end / _GIB:.1f} GiB"
    return f"grew steadily from {start:g} to {end:g}"


def _is_plain(found: Finding) -> bool:
    start, end = _figures(found)
    enough = end - start > max(_PLAIN_GROWTH * start, _GIB / 2 if found.details["in_bytes"] else 0)
    long = int(found.details["as_of"] or 0) >= _PLAIN_READINGS
    return found.details["shape"] == "steady" and enough and long


def _is_of_a_later_job(job: Job, found: Finding) -> bool:
    exits_ms = [f.last.time_ms or 0 for f in job.of("process_exit") if f.node == found.node]
    return bool(exits_ms) and max(exits_ms) < int(found.details.get("since_ms") or 0)


def _on_job_gpus(job: Job, machines: Machines) -> list[Finding]:
    return [
        found
        for found in machines.of("gpu_memory_growth")
        if not job.roster.excludes(found.node, found.pci)
        and not job.started_after(found.last)
        and not _is_of_a_later_job(job, found)
    ]


def _seat(job: Job, found: Finding) -> Culprit | None:
    if found.trusted:
        return job.roster.seat_on_gpu(Culprit(found.node, None, found.gpu_index, None, found.pci))
    return None if found.rank is None else job.roster.seat(found.rank)


def _has_other_cause(error: Finding) -> bool:
    """Fragments and another process make memory in use grow too."""
    figures = figures_in(str(error.details.get("figures", "")))
    return bool(figures and (figures.is_shared or figures.is_fragmented))


def _ran_out(job: Job, errors: list[Finding], growths: list[Finding]) -> Hypothesis | None:
    ranks = {found.rank for found in errors if found.rank is not None}
    # Often only one rank logs its memory, but a GPU's own samples speak for that GPU alone.
    related = [
        found
        for found in growths
        if not (found.trusted and ranks and (seat := _seat(job, found))) or seat.rank in ranks
    ]
    if not related:
        return None
    culprits = [job.roster.seat(rank) for rank in sorted(ranks)]
    who = name_culprits(culprits)
    if job.is_most_ranks(len(culprits)):
        who, culprits = counted(len(culprits), "rank"), []
    summary = f"GPU memory in use {_growth(related[0])}, until {who} ran out"
    return Hypothesis(summary, culprits, [*map(cite, related[:2]), cite(errors[0])])


def _leaked_until(job: Job, errors: list[Finding]) -> Hypothesis | None:
    """A process that was seen to leak, and is among those that ran out."""
    ranks = {found.rank for found in errors}
    leaks = [f for f in (*chains_of(job, "gpu_memory_leak"), *job.of("leaked")) if f.rank in ranks]
    if not leaks:
        return None
    culprits = job.culprits_of(leaks)
    summary = f"{name_culprits(culprits[:1])} {leaks[0].text}, until it ran out"
    culprits = [] if job.is_most_ranks(len(culprits)) else culprits
    return Hypothesis(summary, culprits, [*links_of(leaks[0]), cite(errors[0])])


def explain(job: Job, machines: Machines) -> Hypothesis | None:
    growths = [
        found
        for found in (*job.of("memory_growth"), *_on_job_gpus(job, machines))
        # Memory also grows steadily while a model is being loaded.
        if found.details["shape"] and (found.details.get("in_steps") or job.of("progress"))
    ]
    if errors := job.causes("cuda_oom"):
        if any(map(_has_other_cause, errors)):
            return None
        return _ran_out(job, errors, growths) or _leaked_until(job, errors)
    plain = [found for found in growths if _is_plain(found)]
    if not plain:
        return tell(job, "gpu_memory_leak", slows=False)
    seats = list(dict.fromkeys(seat for found in plain if (seat := _seat(job, found))))
    return Hypothesis(
        f"GPU memory in use {_growth(plain[0])}, and has not levelled off",
        [] if job.is_most_ranks(len(seats)) else seats,
        [cite(found) for found in plain[:2]],
        "medium",
        explains_failure=False,
        severity="info" if job.completed else "warning",
    )


PATTERN = Pattern(
    id="gpu_memory_leak",
    title="GPU memory in use grows from step to step",
    severity="critical",
    depth=Depth.RESOURCE + 1,
    remedy=Remedy(
        "fix_job",
        "The program keeps tensors from earlier steps, so a smaller batch only puts off the"
        " failure. Look for a list, a metric or a callback that holds outputs without"
        " `.detach()` or `.item()`.",
    ),
    runbook="""\
1. If one rank alone grows, read what only that rank does: logging, metrics and saving samples.
2. Look for tensors that are summed or appended across steps without `.detach()` or `.item()`.
3. Call `torch.cuda.memory._record_memory_history()`, run some hundred steps, and open the file
   that `torch.cuda.memory._dump_snapshot()` writes to see which line's allocations stay.
4. Until it is fixed, restart from a checkpoint before memory runs out.""",
    explain=explain,
)
