"""A source whose every read goes through the wire format to the engine."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from gpusleuth.schemas.batch import Block
from gpusleuth.shippers.packing import pack
from tests.engine.support import Fleet, alarms
from tests.services.processes import wait_until


class Node:
    def __init__(self, source, restarting=False):
        self.source, self.fleet = source, Fleet([source.node], restarting)
        self.blocks = []

    def read(self, times=1):
        """Each read is a second on the fleet's clock. Returns the last one's blocks."""
        for _ in range(times):
            chunks = self.source.read() + self.source.health.changes()
            list(pack(chunks))  # refuses a value that its schema can't hold
            self.fleet.now_ms += 1000
            blocks = [self._on_fleet_time(block) for chunk in chunks for block in chunk]
            self.blocks += blocks
            self.fleet.send(self.source.node, blocks)
        return blocks

    def _on_fleet_time(self, block):
        times = {"time_ms": [self.fleet.now_ms] * len(block)}
        return Block(block.signal, block.columns | times, block.shared)

    def read_until(self, condition):
        wait_until(lambda: self.read() is not None and condition(), timeout=30)

    def rows(self, signal, blocks=None):
        blocks = self.blocks if blocks is None else blocks
        return [row for block in blocks if block.signal == signal for row in block.rows()]

    def status(self):
        """The latest state and problem."""
        rows = self.rows("source_statuses") or [{"state": None, "problem": None}]
        return rows[-1]["state"], rows[-1]["problem"]

    def verdicts(self):
        self.fleet.wait(40)
        return [verdict for verdict in self.fleet.latest() if verdict.status == "open"]

    def alarms(self):
        return alarms(self.verdicts())


@contextmanager
def serving(handler, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.handle_error = lambda *_: None  # clients hang up on purpose
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
