"""Stand-ins for the paging services and `scontrol`, which keep each one's documented rules."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

ROUTING_KEY, TOKEN = "k" * 32, "xoxb-stand-in"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: object


class Service:
    """Answers with `interruptions` first: (status, headers, body) each."""

    def __init__(self):
        self.requests, self.interruptions = [], []

    def answer(self, request):
        return 200, "ok"

    @property
    def bodies(self):
        return [request.body for request in self.requests]


@contextmanager
def serving(service):
    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(
                self.command, self.path, self.headers, content and json.loads(content)
            )
            service.requests.append(request)
            if service.interruptions:
                status, headers, body = service.interruptions.pop(0)
            else:
                (status, body), headers = service.answer(request), {}
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_GET = do_POST = do_PATCH = handle_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        service.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield service
        finally:
            server.shutdown()


class PagerDuty(Service):
    """A trigger pages someone unless an alert with its key is open."""

    def __init__(self):
        super().__init__()
        self.open, self.pages = {}, []

    @property
    def settings(self):
        return {"pagerduty": {"routing_key": ROUTING_KEY, "url": f"{self.url}/v2/enqueue"}}

    def answer(self, request):
        event, key = request.body, request.body["dedup_key"]
        payload = event.get("payload", {})
        is_trigger = event["event_action"] == "trigger"
        is_whole = 0 < len(payload.get("summary", "")) <= 1024 and payload["source"]
        is_whole = is_whole and payload["severity"] in ("critical", "error", "warning", "info")
        if event["routing_key"] != ROUTING_KEY or len(key) > 255 or (is_trigger and not is_whole):
            return 400, {"status": "invalid event", "message": "Event object is invalid"}
        if is_trigger:
            self.pages += [payload] * (key not in self.open)
            self.open[key] = payload
        else:
            self.open.pop(key, None)
        return 202, {"status": "success", "dedup_key": key}


class Slack(Service):
    def __init__(self):
        super().__init__()
        self.messages = {}

    def settings(self, **more):
        return {"slack": {"token": TOKEN, "channel": "#ops", "api_url": self.url} | more}

    def answer(self, request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 200, {"ok": False, "error": "invalid_auth"}
        if len(request.body["text"]) > 4000:
            return 200, {"ok": False, "error": "msg_too_long"}
        if request.path == "/chat.postMessage":
            # An edit must name the channel by its id.
            place = request.body["channel"].replace("#", "C-"), f"{len(self.requests)}.0001"
        elif (place := (request.body["channel"], request.body["ts"])) not in self.messages:
            return 200, {"ok": False, "error": "message_not_found"}
        self.messages[place] = request.body
        return 200, {"ok": True, "channel": place[0], "ts": place[1]}

    @property
    def shown(self):
        return [(channel, body["text"]) for (channel, _), body in self.messages.items()]


class Kubernetes(Service):
    def __init__(self):
        super().__init__()
        self.nodes, self.pods, self.protected = {}, [], set()

    def add_node(self, name, labels=None):
        metadata = {"name": name, "resourceVersion": "7", "labels": labels or {}}
        self.nodes[name] = {"metadata": metadata, "spec": {}}

    @property
    def cordoned(self):
        return [name for name, node in self.nodes.items() if node["spec"].get("unschedulable")]

    def answer(self, request):
        match request.method, request.path.partition("?")[0].split("/")[3:]:
            case "GET", ["nodes"]:
                return 200, {"items": list(self.nodes.values())}
            case _, ["nodes", name] if name not in self.nodes:
                return 404, {"message": f'nodes "{name}" not found'}
            case "GET", ["nodes", name]:
                return 200, self.nodes[name]
            case "PATCH", ["nodes", name]:
                assert request.headers["Content-Type"] == "application/merge-patch+json"
                node = self.nodes[name]
                if (
                    request.body["metadata"]["resourceVersion"]
                    != node["metadata"]["resourceVersion"]
                ):
                    return 409, {"message": "the object has been modified"}
                node["metadata"] |= request.body["metadata"]
                node["spec"] |= request.body["spec"]
                return 200, node
            case "GET", ["pods"]:
                return 200, {"items": self.pods}
            case "POST", ["namespaces", _, "pods", name, "eviction"]:
                if name in self.protected:
                    return 429, {"message": "Cannot evict pod"}
                self.pods = [pod for pod in self.pods if pod["metadata"]["name"] != name]
                return 201, {}
        return 404, {}


_SCONTROL = r"""
import json, sys
from pathlib import Path

home, arguments = Path(__file__).parent, sys.argv[1:]
with (home / "calls").open("a") as calls:
    print(json.dumps(arguments), file=calls)
if (home / "down").exists():
    sys.exit("slurm_load_node error: Unable to contact slurm controller (connect failure)")
name = arguments[2] if arguments[0] == "show" else arguments[1].removeprefix("NodeName=")
own = home / f"node-{name}"
if name.startswith("unknown"):
    print(f"Node {name} not found")
    sys.exit(1)
if arguments[0] == "show":
    said = own.read_text() if own.exists() else "AvailableFeatures=(null)\n   State=ALLOCATED"
    print(f"NodeName={name} Arch=x86_64\n   {said}")
else:
    own.write_text(f"State=ALLOCATED+DRAIN\n   {arguments[3]} [root@2026-03-02T10:00:00]")
"""


class Scontrol:
    def __init__(self, folder):
        self.folder = folder
        (folder / "calls").touch()
        (folder / "scontrol").write_text(f"#!{sys.executable} -SI{_SCONTROL}")
        (folder / "scontrol").chmod(0o755)

    def describe(self, node, description):
        (self.folder / f"node-{node}").write_text(description)

    @property
    def calls(self):
        return list(map(json.loads, (self.folder / "calls").read_text().splitlines()))

    @property
    def drained(self):
        return [call[1].removeprefix("NodeName=") for call in self.calls if call[0] != "show"]
