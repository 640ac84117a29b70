"""Fixtures that every test may use: Kafka, ClickHouse and the command as a process."""

import os
import subprocess
import uuid
from contextlib import contextmanager

import pytest

from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.sql.settings import StoreSettings
from gpusleuth.stream_jobs.embedded_broker import EmbeddedBroker
from tests.services import ServiceMissingError
from tests.services.clickhouse import LocalClickHouse
from tests.services.containers import clickhouse_container, docker_runs, kafka_container
from tests.services.kafka import local_kafka
from tests.services.processes import GPUSLEUTH, SAMPLERS_OFF, Process, environment

# Each has a `make test-...` of its own.
collect_ignore = ["torch", "secure", "faults", "gpu", "chaos", "cluster", "deploy"]


@contextmanager
def skipped_when_missing():
    try:
        yield
    except ServiceMissingError as error:
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(str(error), pytrace=False)
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _own_surroundings(monkeypatch, tmp_path_factory):
    """No test sees the developer's configuration or state."""
    for name in list(os.environ):
        if name.upper().startswith("GPUSLEUTH_") and not name.startswith("GPUSLEUTH_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    # These would watch the whole machine. A test that wants one sets its variable again.
    for name, off in SAMPLERS_OFF.items():
        monkeypatch.setenv(name, off)


@pytest.fixture(scope="session")
def kafka_brokers(tmp_path_factory):
    if address := os.environ.get("GPUSLEUTH_TEST_KAFKA"):
        yield address
        return
    service = kafka_container() if docker_runs() else local_kafka(tmp_path_factory.mktemp("kafka"))
    with skipped_when_missing(), service as address:
        yield address


@pytest.fixture(scope="session")
def clickhouse_url(tmp_path_factory):
    if url := os.environ.get("GPUSLEUTH_TEST_CLICKHOUSE"):
        yield url
    elif docker_runs():
        with clickhouse_container() as url:
            yield url
    else:
        with skipped_when_missing(), LocalClickHouse(tmp_path_factory.mktemp("ch")) as server:
            yield server.url


@pytest.fixture
def own_clickhouse(tmp_path_factory):
    """A server for this test alone, with `url`, `stop()` and `start()`."""
    with skipped_when_missing(), LocalClickHouse(tmp_path_factory.mktemp("ch")) as server:
        yield server


@pytest.fixture
def kafka(kafka_brokers):
    """A topic prefix that nothing has used; no topic exists yet."""
    return KafkaSettings(brokers=kafka_brokers, topic_prefix=f"test-{uuid.uuid4().hex[:12]}")


@pytest.fixture
def embedded_kafka():
    with EmbeddedBroker() as broker:
        yield KafkaSettings(brokers=broker.brokers)


@pytest.fixture
def store_settings(clickhouse_url):
    """A database that does not exist yet."""
    return StoreSettings(location=clickhouse_url, database=f"test_{uuid.uuid4().hex[:12]}")


@pytest.fixture
def run_gpusleuth():
    """`run_gpusleuth("sql", "-", input=..., env={...})` gives a CompletedProcess, as text."""

    def run(*arguments, env=None, input="", cwd=None, timeout=120):
        return subprocess.run(
            [*GPUSLEUTH, *map(str, arguments)],
            input=input,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=environment(env),
            cwd=cwd,
            timeout=timeout,
        )

    return run


@pytest.fixture
def start_gpusleuth(tmp_path_factory):
    """`start_gpusleuth("stream", env={...})` gives a Process, killed when the test ends."""
    folder = tmp_path_factory.mktemp("processes")
    started = []

    def start(*arguments, env=None, cwd=None):
        started.append(Process([*GPUSLEUTH, *arguments], folder, env, cwd))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        # pytest shows this when the test has failed.
        print(f"--- {' '.join(process.command[2:])}\n{process.output[-10_000:]}")
