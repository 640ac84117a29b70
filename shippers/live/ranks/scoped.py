"""Finds the ranks of one process tree, for `gpusleuth trace`."""

from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import proc
from gpusleuth.shippers.live.ranks.finder import Finder, Process
from gpusleuth.shippers.live.workloads import Scope


class ScopedFinder(Finder):
    """Leaves other people's processes alone, and gives its ranks the scope's job name."""

    def __init__(self, scope: Scope, node: str) -> None:
        super().__init__(node, ())
        self._scope = scope

    def _examine(self, process: Process) -> bool:
        if process.identity or proc.descends(process.pid, self._scope.pid):
            return super()._examine(process)
        process.due = float("inf")
        return False

    def _identity(self, process: Process, stat: proc.Stat, variables: dict[str, str]) -> Row:
        return super()._identity(process, stat, variables) | {"job": self._scope.job}
