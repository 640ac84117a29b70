"""Saved files give the same verdicts through Kafka, Faust and ClickHouse as through diagnose."""

import msgspec

from gpusleuth.detectors.engine import judge_saved
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.shippers.replay import replay_files
from gpusleuth.shippers.saved import SavedFiles
from gpusleuth.sql.reader import open_reader
from tests.engine.incidents import incident_folders
from tests.services.processes import wait_until
from tests.stream.support import worker_environment


def comparable(verdicts):
    """Without the ids, which differ for each replay."""
    bare = (
        msgspec.structs.replace(
            v, id="", caused_by=v.caused_by and "set", replayed=False, replay=None
        )
        for v in verdicts
    )
    return sorted(map(msgspec.json.encode, bare))


def test_replay_agrees_with_diagnose(kafka, store_settings, start_gpusleuth, run_gpusleuth):
    environment = worker_environment(kafka, store_settings)
    start_gpusleuth("stream", env=environment).wait_for_output("worker ready")
    first, *rest = folders = incident_folders()
    assert run_gpusleuth("replay", first, env=environment).returncode == 0
    for index, folder in enumerate(rest):
        replay_files([folder], kafka, f"case-{index}")
    clusters = ["default", *(f"case-{index}" for index in range(len(rest)))]
    expected = [
        verdict
        for folder, cluster in zip(folders, clusters, strict=True)
        for verdict in judge_saved(SavedFiles([folder]).chunks(), DetectSettings(), cluster)
    ]
    reader = open_reader(store_settings)
    wait_until(lambda: len(reader.verdicts(limit=9999)) >= len(expected), 180)
    stored = reader.verdicts(limit=9999)
    assert all(verdict.replayed for verdict in stored)
    assert comparable(stored) == comparable(expected)
