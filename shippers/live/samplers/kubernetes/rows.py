"""Pods and events as scheduler_events, by the reader of `kubectl get -o json`."""

import re
from contextlib import suppress
from pathlib import PurePath

from gpusleuth.schemas.definitions import Row
from gpusleuth.schemas.errors import UserError
from gpusleuth.shippers.identity import scheduler_job
from gpusleuth.shippers.readers.formats.kubectl_objects import event_of, take_pod
from gpusleuth.shippers.readers.kubernetes.records import Cited, Records
from gpusleuth.shippers.readers.kubernetes.tree import Tree

_GPU_RESOURCE = re.compile(r"[^/]+/(?:.*gpu|mig-)")
_MAX_TEXT = 1000


def _tree(value: object) -> Tree:
    if isinstance(value, dict):
        return Tree(children=[_tree(each) for pair in value.items() for each in pair])
    if isinstance(value, list):
        return Tree(children=[_tree(each) for each in value])
    text = "" if value is None else str(value)[:_MAX_TEXT]
    return Tree(text, Cited(0, text))


def _rows(records: Records) -> list[Row]:
    """Without the kernel lines that an event may quote: many accounts can write an event."""
    with suppress(UserError):  # it had nothing to say
        blocks = [block for chunk in records.chunks({}) for block in chunk]
        rows = [row for block in blocks if block.signal != "logs" for row in block.rows()]
        return [
            {key: row[key] for key in row.keys() - {"line", "position", "node"}} for row in rows
        ]
    return []


def event_rows(event: Row) -> list[Row]:
    records = Records()
    if event.get("reason"):
        records.events.append(event_of(_tree(event)))
    return _rows(records)


def gpu_containers(pod: Row) -> set[str]:
    return {
        container["name"]
        for container in pod["spec"]["containers"]
        if (resources := container.get("resources") or {}).get("claims")
        or any(
            _GPU_RESOURCE.match(name) and amount != "0"
            for name, amount in (resources.get("limits") or {}).items()
        )
    }


def _state_rows(name: str, status: Row, node: str | None = None) -> list[Row]:
    records = Records()
    pod = {"metadata": {"name": name}, "spec": {"nodeName": node}, "status": status}
    take_pod(_tree(pod), records)
    return _rows(records)


def pod_rows(pod: Row) -> list[Row]:
    """With the job and attempt that its logs have. None for a pod that asks for no GPU."""
    if not (wanted := gpu_containers(pod)):
        return []
    meta, status = pod["metadata"], pod.get("status") or {}
    name, is_deleted = meta["name"], bool(meta.get("deletionTimestamp"))
    # A sidecar's end is not the job's.
    containers = [each for each in status.get("containerStatuses") or () if each["name"] in wanted]
    attempt = max((each.get("restartCount", 0) for each in containers), default=0)
    of_pod = {key: status.get(key) for key in ("podIP", "reason", "message", "conditions")}
    rows = [
        row | {"attempt": attempt} for row in _state_rows(name, of_pod, pod["spec"]["nodeName"])
    ]
    for container in containers:
        restarts, state = container.get("restartCount", 0), container.get("state") or {}
        # The count rises only once the next run has begun.
        earlier = restarts if "waiting" in state else max(restarts - 1, 0)
        for each, its_attempt in ((container.get("lastState"), earlier), (state, restarts)):
            for row in _state_rows(name, {"containerStatuses": [{"state": each}]}):
                if row["exit_code"] is not None:
                    row["text"] = f"{row['state']}, exit code {row['exit_code']}"
                # Deleting a pod kills its containers, which is no failure of theirs.
                if is_deleted and row["state"] not in ("OOMKilled", "Completed"):
                    row["object"] = "pod_history"
                rows.append(row | {"attempt": its_attempt})
    job = scheduler_job(PurePath(f"{meta['namespace']}_{name}_{meta['uid']}/main/0.log"))
    return [row | {"job": job or f"{meta['namespace']}/{name}"} for row in rows]
