"""Lists and watches on the API server, as the pod's own service account."""

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPResponse
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode

import msgspec

from gpusleuth.schemas.definitions import Row
from gpusleuth.shippers.live import web

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_BYTES = 2 << 20  # more than etcd stores for one object
_LIST_S, _MOST_LISTED = 5.0, 100
_WATCH_S = 300
_LONGEST_PAUSE = 30  # times the first
_GONE = 410
_T = TypeVar("_T")


class NotInClusterError(OSError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; run ship in a pod with a service account token")


def server_url() -> str:
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise NotInClusterError("KUBERNETES_SERVICE_HOST is not set")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


class Api:
    def __init__(self, account: Path) -> None:
        self._account = account

    @contextmanager
    def open(self, path: str, query: Row, within_s: float) -> Iterator[HTTPResponse]:
        url = f"{server_url()}/api/v1/{path}?{urlencode(query)}"
        try:
            token = (self._account / "token").read_text().strip()  # the kubelet renews it
        except OSError as error:
            raise NotInClusterError(f"{error.filename} cannot be read") from error
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json"}
        with web.get(url, within_s, headers, str(self._account / "ca.crt")) as answer:
            yield answer.body

    def items(self, path: str, selector: str) -> list[Row]:
        with self.open(path, {"fieldSelector": selector, "limit": _MOST_LISTED}, _LIST_S) as body:
            return _decoded(body.read(MAX_BYTES + 1), _List).items or []


class _List(msgspec.Struct):
    items: list[Row] | None = None


class _Change(msgspec.Struct):
    type: str
    object: Row


def _decoded(data: bytes, shape: type[_T]) -> _T:
    if len(data) > MAX_BYTES:
        raise OSError(f"an answer is larger than {MAX_BYTES >> 20} MiB")
    try:
        return msgspec.json.decode(data, type=shape)
    except (ValueError, RecursionError) as error:
        raise OSError("an answer is not the JSON of a Kubernetes API") from error


class Watch:
    """Hands `take` each object as it is now, and then each change, on a thread of its own."""

    def __init__(
        self, api: Api, path: str, selector: str, take: Callable[[Row], None], pause_s: float
    ) -> None:
        self.path, self._api, self._selector, self._take = path, api, selector, take
        self._pause_s = pause_s
        self._version = "0"  # the present state, from the server's cache
        self.error: Exception | None = None
        self.has_tried, self.stopped = threading.Event(), threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"watch {self.path}", daemon=True).start()

    def _run(self) -> None:
        failures = 0
        while not self.stopped.is_set():
            try:
                self._follow()
                failures = 0
            except Exception as error:  # the source reports it, and the watch must outlive it
                self.error, failures = error, min(failures + 1, _LONGEST_PAUSE)
                self.has_tried.set()
            # Spread out, since every node loses the API server at the same moment.
            pause_s = self._pause_s * min(2**failures, _LONGEST_PAUSE)
            self.stopped.wait(pause_s * random.uniform(1, 2))

    def _follow(self) -> None:
        seconds = random.randrange(_WATCH_S, 2 * _WATCH_S)
        query = {
            **{"watch": "true", "fieldSelector": self._selector, "allowWatchBookmarks": "true"},
            **{"resourceVersion": self._version, "timeoutSeconds": seconds},
        }
        try:
            with self._api.open(self.path, query, seconds + 30) as body:
                self.error = None
                self.has_tried.set()
                while not self.stopped.is_set() and (line := body.readline(MAX_BYTES + 1)):
                    self._change(line)
        except web.RefusedError as error:
            if error.status != _GONE:
                raise
            self._version = "0"

    def _change(self, line: bytes) -> None:
        # Until it is read, a line that cannot be would be the first of the next watch too.
        version, self._version = self._version, "0"
        change = _decoded(line, _Change)
        if change.type == "ERROR":
            raise web.RefusedError(int(change.object.get("code", 500)))
        if change.type != "BOOKMARK":
            self._take(change.object)
        # What is there at the start comes in no order, so only a later change marks a place.
        if version != "0" or change.type != "ADDED":
            self._version = change.object["metadata"]["resourceVersion"]
