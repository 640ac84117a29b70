"""What a process was doing, going by the stack of its main thread."""

import re
from collections.abc import Sequence
from enum import StrEnum

from gpusleuth.schemas.findings import Detail


class Activity(StrEnum):
    COMMUNICATING = "communicating"
    # NCCL's calls return at once, so a rank waits for its peers wherever it next needs the GPU.
    AWAITING_GPU = "awaiting_gpu"
    LOADING = "loading"
    SAVING = "saving"
    OTHER = "other"


# Each frame reads "function (file:line)".
_NOT_A_RANK = re.compile(
    r"\b_worker_loop \(|_bootstrap_inner \(|\b_process_worker \(|^worker \(\S*multiprocessing/pool"
    r"|elastic/agent/|elastic_launch|distributed/launcher/api\.py|deepspeed/launcher/"
    r"|accelerate/commands/launch|compile_worker/|resource_tracker\.py|wandb/(?:sdk/service|__main)"
    r"|\bjoin \(\S*torch/multiprocessing/spawn|\bserve_forever \(|\basync_loop \("
    r"|\bwrite_preloaded_data \(|\b_checkpointing_subprocess \(",
    re.MULTILINE,
)
_COMMUNICATING = re.compile(
    r"distributed_c10d\.py|c10d_logger\.py|deepspeed/comm/|_functional_collectives|pynccl|horovod/"
    r"|p2p_communication\.py|pipe/p2p\.py|shm_broadcast\.py|\bc10d::|\bgloo::|libnccl|librccl|libmpi"
    r"|(?:^|\.)_?(?:all_?reduce|all_?gather|reduce_scatter|all_to_all|barrier|wait_for_everyone"
    r"|batch_isend_irecv|sync_global_devices)\w* \(",
)
_AWAITING_GPU = re.compile(
    r"(?:^|\.)(?:synchronize|_engine_run_backward|block_until_ready) \(|^backward \(\S*torch/"
    r"|^cu(?:da)?\w*(?:Synchronize|Memcpy)|^hip\w*Synchronize|_local_scalar_dense"
)
_LOADING = re.compile(
    r"utils/data/(?:dataloader\.py|_utils/fetch\.py)|stateful_dataloader|webdataset/|nvidia/dali/"
    r"|datasets/iterable_dataset|streaming/base/|litdata/|megatron/energon/|ray/data/"
    r"|(?:^|\.)(?:_try_get_data|_next_data) \("
    r"|(?:^|\.)(?:__next__|__iter__|__getitem__|(?:get|next|fetch|load)_batch) "
    r"\(\S*(?:data|loader|prefetch)[\w/]*\.py"
)
# Where a stack names the class, that decides. Otherwise the file must be the program's own, since
# a package's iterator may be anything. A shortened path has a folder only inside a package.
_ITERATES_OVER_DATA = re.compile(
    r"(?:Loader|Dataset|DataIter|Prefetch|Batches|BatchIter)\w*\.__(?:next|iter|getitem)__ \("
    r"|^__next__ \((?:[^/\s]+|(?!\S*(?:-packages|/lib(?:64)?/python[\d.]*)/)/\S+)\.py"
)
_RUNS_A_MODEL = re.compile(r"(?:^|\.)(?:forward|_call_impl|generate) \(")
_SAVING = re.compile(
    r"(?i)(?:^|\.)_?(?:\w*save\w*_(?:checkpoint|ckpt|model|pretrained|state|optimizer|shard)\w*"
    r"|(?:write|dump)_(?:checkpoint|ckpt)\w*|(?:checkpoint|ckpt)_save|save_file) \("
    r"|(?:^|\.)_?(?:\w+_)?(?:save|write)\w* \(\S*(?:checkpoint|ckpt|torch/serialization)"
)
# Work for which a job ordinarily pauses: saving or loading state, evaluating, compiling.
_PAUSE = re.compile(
    r"(?i)(?:^|[._])(?:eval(?:uate|uation)?|validat(?:e|ion)|compile|autotune|warm_?up"
    r"|load_(?:checkpoint|ckpt|state_dict)|from_pretrained)(?:_\w*)? \("
    r"|_inductor/|_dynamo/(?:convert_frame|output_graph|symbolic)|triton/(?:compiler|runtime/autot)"
    r"|cpp_extension\.py|evaluation_loop\.py"
)
_PLUMBING = re.compile(
    r"\((?:\S*/)?(?:threading|queues?|selectors|connection|c10d_logger|contextlib)\.py"
    r"|\((?![^()]*\.py)[^()]*\)$"
)
_MOST_SHOWN = 4


def activity_of(frames: Sequence[str]) -> Activity:
    """The innermost frame that tells: a barrier inside a save is communication."""
    runs_a_model = False
    for frame in frames:
        for activity, pattern in (
            (Activity.COMMUNICATING, _COMMUNICATING),
            (Activity.AWAITING_GPU, _AWAITING_GPU),
            (Activity.LOADING, _LOADING),
            (Activity.SAVING, _SAVING),
        ):
            if pattern.search(frame):
                return activity
        runs_a_model = runs_a_model or bool(_RUNS_A_MODEL.search(frame))
        if not runs_a_model and _ITERATES_OVER_DATA.search(frame):
            return Activity.LOADING
    return Activity.OTHER


def _brief(frame: str) -> str:
    return re.sub(r"\(\S*/([^/]+/[^/]+)$", r"(\1", frame)[:120]


def describe(frames: Sequence[str]) -> tuple[str, dict[str, Detail]] | None:
    """A stack finding's variant and details, from frames that run from the innermost outwards.

    None for a launcher, a worker process or a thread other than the main one.
    """
    if not frames or _NOT_A_RANK.search("\n".join(frames)):
        return None
    activity = activity_of(frames)
    shown = [_brief(frame) for frame in frames if not _PLUMBING.search(frame)] or [frames[0][:120]]
    details: dict[str, Detail] = {
        "activity": activity.value,
        "frames": " < ".join(shown[:_MOST_SHOWN]),
        "in_save": any(map(_SAVING.search, frames)),
        "is_pause": any(_SAVING.search(frame) or _PAUSE.search(frame) for frame in frames),
    }
    # Two samples of one variant show a process that has not moved.
    stays_put = activity in (Activity.LOADING, Activity.SAVING)
    return activity.value if stays_put else shown[0], details
