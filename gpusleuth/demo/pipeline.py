"""Starts a broker and a worker, replays the incidents, and reads the verdicts back."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.schemas.verdict import Input, Verdict
from gpusleuth.shippers.replay import replay_files
from gpusleuth.sql.folder import is_served
from gpusleuth.sql.reader import open_reader
from gpusleuth.sql.settings import StoreSettings, demo_folder
from gpusleuth.stream_jobs.embedded_broker import EmbeddedBroker

INCIDENTS = sorted((Path(__file__).parent / "incidents").iterdir())

_PATIENCE_S = 180
_STOP_S = 20


@dataclass
class Pipeline:
    kafka: KafkaSettings
    store: StoreSettings
    worker: subprocess.Popen[bytes]
    worker_output: IO[bytes]

    def replay_incidents(self) -> list[Input]:
        return [
            msgspec.structs.replace(file, source=f"{incident.name}/{file.source}")
            for incident in INCIDENTS
            for file in replay_files([incident], self.kafka, "demo")[1]
        ]

    def wait_for_verdicts(self) -> list[Verdict]:
        """What ClickHouse holds once every incident has its job's verdict."""
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            self.require_worker()
            if is_served(self.store.folder):
                # The tables appear a moment after the worker opens the store.
                with suppress(UserError):
                    verdicts = open_reader(self.store).verdicts()
                    if sum(verdict.attempt is not None for verdict in verdicts) >= len(INCIDENTS):
                        return verdicts
            time.sleep(0.2)
        raise UserError(f"no verdicts after {_PATIENCE_S} s; the worker said: {self._last_words()}")

    def require_worker(self) -> None:
        if self.worker.poll() is not None:
            raise UserError(f"the demo's worker stopped: {self._last_words()}")

    def _last_words(self) -> str:
        self.worker_output.seek(0)
        lines = self.worker_output.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "nothing"


@contextmanager
def _store_folder(findable: bool) -> Iterator[Path]:
    if findable and is_served(demo_folder()):
        raise UserError("another `gpusleuth demo --stay` is running; stop it first")
    folder = demo_folder() if findable else Path(tempfile.mkdtemp(prefix="gpusleuth-demo-"))
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def running_pipeline(findable: bool) -> Iterator[Pipeline]:
    """`findable` puts the store where `sql` and `verdicts` look for a demo."""
    # The user's own configuration must not lead the demo to a real cluster.
    environment = {k: v for k, v in os.environ.items() if not k.upper().startswith("GPUSLEUTH_")}
    with (
        _store_folder(findable) as folder,
        EmbeddedBroker() as broker,
        tempfile.TemporaryFile("a+b") as output,
    ):
        flags = ["--brokers", broker.brokers, "--store", str(folder)]
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpusleuth", "stream", *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            store = StoreSettings(location=str(folder))
            yield Pipeline(KafkaSettings(brokers=broker.brokers), store, worker, output)
        finally:
            worker.terminate()
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_STOP_S)
            worker.kill()
            worker.wait()
