"""Raises the action on a machine that keeps failing: from reset, to drain, to replace."""

from collections.abc import Collection
from itertools import pairwise

from msgspec.structs import replace

from gpusleuth.schemas.verdict import Action

MEMORY_DAYS = 30
# A node's GPUs often fail together, and that is one incident.
_SAME_INCIDENT_MS = 3_600_000
_DRAIN_AT, _REPLACE_DEVICE_AT, _REPLACE_NODE_AT = 2, 3, 4


def incidents_up_to(now_ms: int, offences_ms: Collection[int]) -> int:
    """Counting the one at `now_ms`, as the view `offenders` does."""
    oldest_ms = now_ms - MEMORY_DAYS * 86_400_000
    times = sorted(ms for ms in (*offences_ms, now_ms) if oldest_ms < ms <= now_ms)
    return 1 + sum(later - earlier > _SAME_INCIDENT_MS for earlier, later in pairwise(times))


def raised(action: Action, node: str, on_device: int, on_node: int) -> Action:
    """Only an action that already takes the node out is raised, so history alone drains nothing."""
    count = max(on_device, on_node)
    if not action.drain or count < _DRAIN_AT:
        return action
    if on_device >= _REPLACE_DEVICE_AT:
        count, kind, advice = on_device, "replace_hardware", "have the device replaced"
    elif on_node >= _REPLACE_NODE_AT:
        count, kind, advice = on_node, "replace_hardware", "have the vendor repair or replace it"
    else:
        kind, advice = "drain_node", "run full diagnostics (`dcgmi diag -r 3`) before it returns"
    whose = f"this device on {node}" if count == on_device else node
    text = (
        f"This is incident {count} of {whose} in {MEMORY_DAYS} days, so a reset is not enough."
        f" Drain the node, and {advice}. Restart its jobs elsewhere."
    )
    return replace(action, kind=kind, text=text)
