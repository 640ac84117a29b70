"""The job and rank in a file's path, by the conventions of schedulers and launchers."""

import re
from pathlib import PurePath
from typing import TypeVar

from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.notation import MAX_RANKS

DATE_IN_NAME = re.compile(
    r"(?<!\d)20\d\d-?(?:0[1-9]|1[0-2])-?(?:[0-2]\d|3[01])"
    r"(?:[T_ -]?(?:[01]\d|2[0-3])(?:[:_-]?[0-5]\d){1,2}Z?)?(?!\d)"
)
_JOB_ID = r"(\d{1,10}(?:_\d{1,7})?)"
_ROTATED = r"(?:\.\d{1,3}|-date)?"
_SLURM_FILE = re.compile(rf"slurm[-_.]{_JOB_ID}(?:[-_.].*)?")
_NUMBERED_FILE = re.compile(rf"(.*?[-_]|)(?=\d{{5,8}}\D){_JOB_ID}\.(?:out|err|log){_ROTATED}")
_PBS_FILE = re.compile(r".+\.[oe](\d{3,10})")
# After these words a number is something other than a job's id.
_COUNTS = re.compile(
    r"(?<![a-z])(?:rank|pid|step|steps|iter|epoch|seed|port|node|nid|host|worker|checkpoint|ckpt)"
    r"[-_]$|nccl"
)

_RANK = re.compile(r"(?:([a-z]+)[-_]?|(?<![a-z]))rank[-_.]?(\d{1,7})(?!\d)")
_OTHER_RANKS = {"node", "group", "machine", "tp", "pp", "dp", "mp", "ep", "cp", "lora", "low"}
_DUMP_EXTENSION = r"(?:\.(?:json|pkl|pickle))?"
_DUMP_NAME = re.compile(rf"(?:.*[-_.])?(?:rank|trace|dump|fr)[-_]?\d+{_DUMP_EXTENSION}")
_LAST_NUMBER = re.compile(rf"(?<!\d)(\d{{1,7}}){_DUMP_EXTENSION}$")

# torchrun makes the run's folder with mkdtemp, so its last eight characters differ by node.
_TORCHRUN = re.compile(
    r"(?:(?:^|/)(?P<run>[^/]+?)(?:_[a-z0-9_]{8})?/|^/?)"
    r"attempt_(?P<attempt>\d{1,6})/(?P<local_rank>\d{1,4})/[^/]+$"
)
_NAME = r"[a-z0-9][a-z0-9.-]*"
_POD_FOLDER = re.compile(
    rf"(?:^|/)(?P<namespace>{_NAME})_(?P<pod>{_NAME})_[0-9a-f-]{{32,36}}/{_NAME}/"
    r"(?P<attempt>\d{1,6})\.log[^/]*$"
)
_POD_LINK = re.compile(rf"(?P<pod>{_NAME})_(?P<namespace>{_NAME})_{_NAME}-[0-9a-f]{{64}}\.log")
_ROLE = r"-(?:master|worker|launcher|chief|head)"
# Kubernetes draws its random suffixes from an alphabet with no vowels.
_RANDOM = r"(?:-[b-df-hj-np-tv-xz24-9]{5})?"
_REPLICA = re.compile(rf"(?:{_ROLE}(?:-\d+)*|(?:-\d{{1,4}}){{1,2}}){_RANDOM}$")
_POD_FILE = re.compile(rf"({_NAME}{_ROLE}-\d+{_RANDOM})\.(?:log|txt){_ROTATED}")

_PACKING_SUFFIXES = {
    *(".gz", ".gzip", ".z", ".zst", ".zstd", ".bz2", ".xz"),
    *(".tar", ".tgz", ".tzst", ".tbz", ".tbz2", ".txz", ".zip"),
}
_P = TypeVar("_P", bound=PurePath)


def unpacked_name(path: _P) -> _P:
    while path.suffix.lower() in _PACKING_SUFFIXES:
        path = path.with_suffix("")
    return path


def identify(path: PurePath) -> Row:
    """Whichever of job, attempt, rank, local_rank and pod the path of a job's file shows."""
    found = _ranks(path.parent.name) | _ranks(path.name)
    if is_dump_name(path) and (rank := dump_rank(path)) is not None:
        found["rank"] = rank
    if run := _TORCHRUN.search(path.as_posix()):
        found |= {"attempt": int(run["attempt"]), "local_rank": int(run["local_rank"])}
        # "none" is torchrun's default, shared by unrelated runs.
        if run["run"] not in (None, "none"):
            found["job"] = run["run"]
    if pod := _pod(path):
        found["pod"] = pod["pod"]
        if attempt := pod.groupdict().get("attempt"):
            found["attempt"] = int(attempt)
    elif saved_by_kubectl := _POD_FILE.fullmatch(path.name):
        found["pod"] = saved_by_kubectl[1]
    if job := scheduler_job(path):
        found["job"] = job
    return found


def job_of_pod(namespace: str, pod: str) -> str:
    return f"{namespace}/{_REPLICA.sub('', pod)}"


def scheduler_job(path: PurePath) -> str | None:
    """The job as Slurm, PBS or Kubernetes knows it; for a pod, `namespace/workload`."""
    if pod := _pod(path):
        return job_of_pod(pod["namespace"], pod["pod"])
    if match := _SLURM_FILE.fullmatch(path.name) or _PBS_FILE.fullmatch(path.name):
        return match[1]
    match = _NUMBERED_FILE.fullmatch(DATE_IN_NAME.sub("date", path.name))
    return match[2] if match and not _COUNTS.search(match[1].lower()) else None


def is_dump_name(path: PurePath) -> bool:
    """Whether PyTorch or a framework would give a Flight Recorder dump this name."""
    return bool(_DUMP_NAME.fullmatch(path.name))


def dump_rank(path: PurePath) -> int | None:
    """The rank of a file known to be a dump. PyTorch appends it to a prefix of the user's."""
    rank: int | None = _ranks(path.name).get("rank")
    if rank is None and (match := _LAST_NUMBER.search(path.name)):
        rank = int(match[1])
    if rank is None:
        rank = _ranks(path.parent.name).get("rank")
    return rank if rank is not None and rank < MAX_RANKS else None


def _pod(path: PurePath) -> re.Match[str] | None:
    return _POD_FOLDER.search(path.as_posix()) or _POD_LINK.fullmatch(path.name)


def _ranks(name: str) -> Row:
    return {
        "local_rank" if word == "local" else "rank": int(number)
        for word, number in _RANK.findall(name.lower())
        if word not in _OTHER_RANKS and int(number) < MAX_RANKS
    }
