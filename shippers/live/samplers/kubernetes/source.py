"""scheduler_events: this node's events, its GPU pods' states, and the events of those in trouble.

Events can't be selected by node, and a watch of them all from every node would swamp the server.
"""

import threading
import time
from collections import deque
from pathlib import Path

from gpusleuth.schemas.batch import Chunk
from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.framing.stamps import iso_stamp
from gpusleuth.shippers.live.samplers.kubernetes.api import ACCOUNT, Api, NotInClusterError, Watch
from gpusleuth.shippers.live.samplers.kubernetes.rows import event_rows, pod_rows
from gpusleuth.shippers.live.source import Source, Stamper, now_ms
from gpusleuth.shippers.live.web import RefusedError

SOURCE = "kubernetes"
PAUSE_S = 1.0
_PATIENCE_S = 6.0
_MOST_WAITING, _MOST_REMEMBERED, _MOST_LISTS_A_READ = 2000, 10_000, 4
_OLD_MS = 3_600_000
_ROUTINE = ("Scheduled", "ContainerCreating", "PodInitializing", "Completed")
_ADVICE = {
    401: "the service account's token is not accepted",
    403: "let the service account list and watch pods and events in all namespaces",
}


class Kubernetes(Source):
    def __init__(self, node: str, account: Path = ACCOUNT, pause_s: float = PAUSE_S) -> None:
        super().__init__(SOURCE, node, subject=SOURCE)
        self._api, self._pause_s = Api(account), pause_s
        of_node = f"involvedObject.kind=Node,involvedObject.name={node}"
        self._watches = [
            Watch(self._api, "pods", f"spec.nodeName={node}", self._take_pod, pause_s),
            Watch(self._api, "events", of_node, self._take_event, pause_s),
        ]
        self._stamper = Stamper("scheduler_events", SOURCE, node)
        self._lock = threading.Lock()
        self._waiting: list[Row] = []
        self._said: dict[int, None] = {}
        # When to list a pod's events, its namespace and uid, and its job.
        self._troubled: deque[tuple[float, str, str, Row]] = deque(maxlen=_MOST_WAITING)
        self._dropped = self._reported = 0
        self._list_error: OSError | None = None
        self._is_started = False

    def read(self) -> list[Chunk]:
        if not self._is_started:
            self._is_started = True
            for watch in self._watches:
                watch.start()
            for watch in self._watches:
                watch.has_tried.wait(_PATIENCE_S)
        for _ in range(_MOST_LISTS_A_READ):
            if self._troubled and self._troubled[0][0] <= time.monotonic():
                self._list_events(*self._troubled.popleft()[1:])
        self._report()
        with self._lock:
            rows, self._waiting = self._waiting, []
        return self._stamper.chunks(rows)

    def describe(self) -> str:
        is_fine = self._is_started and not any(watch.error for watch in self._watches)
        return f"watching the GPU pods and events of node {self.node}" if is_fine else ""

    def close(self) -> None:
        for watch in self._watches:
            watch.stopped.set()

    def _report(self) -> None:
        errors = (*(watch.error for watch in self._watches), self._list_error)
        if (error := next(filter(None, errors), None)) is None:
            self.health.only({})
        elif isinstance(error, NotInClusterError):
            self.health.only({SOURCE: str(error)}, missing=SOURCE)
        elif isinstance(error, RefusedError) and error.status in _ADVICE:
            self.health.only({SOURCE: f"{error}; {_ADVICE[error.status]}"})
        else:
            self.health.only({SOURCE: f"the API server cannot be read: {error}"})
        self._list_error = None
        if self._dropped > self._reported:
            self._reported = self._dropped
            self.health.lost(SOURCE, "changes come faster than they are sent", self._dropped)

    def _add(self, uid: str, rows: list[Row]) -> list[Row]:
        """Queues and returns those that are new. Each change repeats a pod's whole state."""
        fresh = []
        with self._lock:
            for row in rows:
                # A container's end is the same one when it has become the last state.
                said = (
                    row.get(name) for name in ("attempt", "state", "time_ms", "address", "text")
                )
                key = hash((uid, *said))
                if key in self._said:
                    del self._said[key]
                elif len(self._waiting) < _MOST_WAITING:
                    fresh.append(row)
                    self._waiting.append(row | {"time_ms": row.get("time_ms") or now_ms()})
                else:
                    self._dropped += 1
                    continue
                self._said[key] = None
                if len(self._said) > _MOST_REMEMBERED:
                    del self._said[next(iter(self._said))]
        return fresh

    def _take_event(self, event: Row) -> None:
        self._add(event["metadata"]["uid"], event_rows(event))

    def _take_pod(self, pod: Row) -> None:
        meta, rows = pod["metadata"], pod_rows(pod)
        if not rows or _ended_long_ago(pod):
            return
        oldest_ms = now_ms() - _OLD_MS
        fresh = self._add(
            meta["uid"], [r for r in rows if (r.get("time_ms") or oldest_ms) >= oldest_ms]
        )
        if any(row["state"] not in _ROUTINE for row in fresh):
            job = {"job": rows[0]["job"], "attempt": fresh[-1]["attempt"]}
            # The event that explains a change may be written just after it.
            due = time.monotonic() + 2 * self._pause_s
            self._troubled.append((due, meta["namespace"], meta["uid"], job))

    def _list_events(self, namespace: str, uid: str, job: Row) -> None:
        try:
            events = self._api.items(f"namespaces/{namespace}/events", f"involvedObject.uid={uid}")
        except OSError as error:
            self._list_error = error
            return
        for event in events:
            rows = [row | job for row in event_rows(event) if row["state"] != "Scheduled"]
            # The pod is on this node, so its wait for one is over.
            past = {"object": "pod_history"} if event.get("reason") == "FailedScheduling" else {}
            self._add(event["metadata"]["uid"], [row | past for row in rows])


def _ended_long_ago(pod: Row) -> bool:
    """A pod that has failed stays listed, for days."""
    status = pod.get("status") or {}
    changes = [each.get("lastTransitionTime") for each in status.get("conditions") or ()]
    last = max(filter(None, (*changes, pod["metadata"].get("creationTimestamp"))), default="")
    last_ms = iso_stamp(last).get("time_ms", now_ms())
    return status.get("phase") in ("Failed", "Succeeded") and now_ms() - last_ms > _OLD_MS
