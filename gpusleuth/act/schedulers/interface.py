"""What the drainer needs of a scheduler. Calls raise UnavailableError or RefusedError."""

from typing import NamedTuple, Protocol


class Node(NamedTuple):
    name: str  # the scheduler's own
    # Why it must be left alone, if so.
    objection: str | None = None
    is_drained: bool = False
    # The reason that gpusleuth gave, if it drained the node.
    reason: str = ""
    # Tells whether the node has changed since.
    version: str = ""


class Scheduler(Protocol):
    def look(self, name: str) -> Node:
        """Changes nothing."""

    def drain(self, node: Node, reason: str) -> str:
        """Safe to repeat. Returns what a person should know of the result, if anything."""
