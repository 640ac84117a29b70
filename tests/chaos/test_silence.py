"""Real Kafka and `stream`: a broker crash, a late worker, a dead node and a dead shipper."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Producer

from gpusleuth.schemas.batch import Block, batch_record
from gpusleuth.schemas.codec import own_codec
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.provisioning import WORKER_TOPICS, ensure_topics
from gpusleuth.stream_jobs.settings import StreamSettings
from tests.engine.cluster import LANES, Cluster
from tests.stream.support import messages, worker_environment

JOBS = {"41": ["a1", "a2", "a3"], "42": ["b1", "b2", "b3"]}
GRACE_S = 8
# One more than the nodes write to, so that only the worker's ticks move it.
PARTITIONS = LANES + 1


class Shippers:
    """Sends a simulated cluster in real time, and spools the batches of nodes that are cut off."""

    def __init__(self, kafka):
        self.cluster, self.cut_off = Cluster(JOBS, idle=["c1", "c2", "c3"]), set()
        self._topic, self._spool, self._due = kafka.topic("telemetry"), [], time.monotonic()
        settings = {"log_level": 0, "reconnect.backoff.max.ms": 500}
        self._producer = Producer(kafka.producer_config() | settings)

    def run(self, seconds):
        for _ in range(seconds):
            for log in self.cluster.run(1).logs:
                self._spool += ((header, rows) for _, header, rows in log if header.node)
                log.clear()
            for header, rows in self._spool:
                if header.node not in self.cut_off:
                    self._produce(header, rows)
            self._spool = [each for each in self._spool if each[0].node in self.cut_off]
            self._due += 1
            time.sleep(max(0, self._due - time.monotonic()))

    def _produce(self, header, rows):
        record = batch_record(header, [Block.of_rows(signal, [row]) for signal, row in rows])
        value, lane = own_codec("NodeBatch").encode(record), self.cluster.lane_of(header.node)
        self._producer.produce(self._topic, value, header.key, lane)


def said(kafka):
    verdicts = (
        own_codec("Verdict").decode_as(m.value(), Verdict) for m in messages(kafka, "verdicts")
    )
    return {(v.job, v.pattern, *(culprit.node for culprit in v.culprits)) for v in verdicts}


def test_only_the_node_that_died_is_blamed(kafka_server, kafka, store_settings, start_gpusleuth):
    ensure_topics(Broker(kafka, lambda: None), StreamSettings(partitions=PARTITIONS), WORKER_TOPICS)
    shippers = Shippers(kafka)
    shippers.run(3)

    kafka_server.stop()
    shippers.cut_off = set(shippers.cluster.nodes)
    with ThreadPoolExecutor(1) as background:
        restarted = background.submit(kafka_server.start)
        shippers.run(GRACE_S + 2)
        while not restarted.done():
            shippers.run(1)
        restarted.result()
    env = worker_environment(kafka, store_settings, partitions=PARTITIONS)
    start_gpusleuth(
        "stream", env=env | {"GPUSLEUTH_DETECT": json.dumps({"grace_seconds": GRACE_S})}
    )
    for late in ({"a3", "b1", "c2"}, {"a3"}, set()):
        shippers.cut_off = late
        shippers.run(1)

    shippers.cluster.dead.add("a2")
    shippers.cluster.mute.add("b2")
    expected = {
        (None, "node_silent", "a2"),
        ("41", "node_silent", "a2"),
        (None, "shipper_down", "b2"),
    }
    for _ in range(90):
        shippers.run(1)
        if said(kafka) >= expected:
            break
    assert said(kafka) == expected
