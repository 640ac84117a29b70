"""The schedulers that can take a node out of service."""

from gpusleuth.act.schedulers.interface import Scheduler
from gpusleuth.act.schedulers.kubernetes import Kubernetes
from gpusleuth.act.schedulers.slurm import Slurm
from gpusleuth.act.settings import DrainSettings


def open_scheduler(settings: DrainSettings) -> Scheduler | None:
    if settings.scheduler == "kubernetes":
        return Kubernetes(settings.kubernetes, evict=settings.evict)
    return Slurm() if settings.scheduler == "slurm" else None
