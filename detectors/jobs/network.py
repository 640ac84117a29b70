"""What a job's own output says of the links between its nodes."""

from gpusleuth.detectors.jobs.job import Job
from gpusleuth.schemas.findings import Finding


def failed_links(job: Job) -> list[tuple[str, str, Finding]]:
    """Who gave up on whom. A peer that cannot be placed keeps its address."""
    errors = job.causes("retries_exceeded")
    # PyTorch repeats NCCL's last error without the host that printed it.
    errors = [found for found in errors if found.node] or errors
    return [(f.node or "", job.roster.node_at(f.variant) or f.variant, f) for f in errors]


def link_ends(job: Job) -> set[str]:
    return {end for link in failed_links(job) for end in link[:2] if end}


def was_stopped_before(job: Job, found: Finding) -> bool:
    """Ranks that are being killed leave the same errors at their peers as a dead link."""
    return any(
        stop.source == found.source and stop.position < found.position
        for stop in job.causes("cancelled")
    )
