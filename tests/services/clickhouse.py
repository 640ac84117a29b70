"""Runs clickhouse_front.py, and can take it away and bring it back."""

import importlib.util
import sys
from pathlib import Path

from tests.services import ServiceMissingError
from tests.services.processes import Process, free_ports


class LocalClickHouse:
    """`start` after `stop` gives the same `url` and data. `login` is `user:password`."""

    def __init__(self, folder, login=None, discarded_tables=()):
        if not importlib.util.find_spec("chdb"):
            raise ServiceMissingError("ClickHouse needs Docker, or the chdb package")
        (self.port,) = free_ports()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = folder
        front = Path(__file__).with_name("clickhouse_front.py")
        self._command = [sys.executable, "-P", front, folder / "clickhouse", self.port]
        self._command += [login] if login else []
        self._env = {"DISCARDED_TABLES": " ".join(discarded_tables)}
        self._process = None

    def start(self):
        self._process = Process(self._command, self._folder, self._env)
        self._process.wait_for_output("listening")
        self.pid = self._process.pid

    def stop(self):
        """As a crash would."""
        self._process.kill()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
