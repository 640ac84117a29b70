"""How a verdict quotes Flight Recorder dumps."""

from gpusleuth.detectors.dumps.wait_graph import Wait
from gpusleuth.detectors.jobs.job import Job
from gpusleuth.detectors.verdicts.wording import name_ranks
from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.verdict import Evidence

_MOST_FRAMES = 4
_TORCH_ITSELF = ("/torch/", "(??:")


def from_dump(job: Job, rank: int, text: str) -> Evidence:
    dump = job.dumps[rank].dump
    return Evidence(source=dump["source"] or "", node=job.roster.seat(rank).node, text=text)


def called_from(operation: Row) -> str:
    """The innermost frames of the job's own code, as the end of a sentence."""
    frames = (operation["frames"] or "").splitlines()
    own = [frame for frame in frames if not any(part in frame for part in _TORCH_ITSELF)]
    return f", from {' < '.join((own or frames)[:_MOST_FRAMES])}" if frames else ""


def waiting(wait: Wait) -> str:
    return f"{name_ranks(wait.waiters)} wait{'s' * (len(wait.waiters) == 1)} in {wait}"


def last_call(job: Job, number: int) -> list[Evidence]:
    rank = job.graph.ranks.get(number)
    if not rank or not rank.last_group:
        return []
    last = rank.operations[-1]
    text = f"the last call of rank {number} was {Wait(last, rank.last_group)}{called_from(last)}"
    return [from_dump(job, number, text)]


def missing_dumps(job: Job) -> list[str]:
    undumped = set(range(job.roster.world_size)) - job.graph.dumped
    return [f"The dumps of {name_ranks(undumped)}"] if undumped else []
