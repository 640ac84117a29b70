import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from gpusleuth.schemas.codec import own_codec
from gpusleuth.schemas.errors import UserError
from gpusleuth.stream_jobs.broker import Broker
from gpusleuth.stream_jobs.provisioning import WORKER_TOPICS, ensure_topics
from gpusleuth.stream_jobs.schema_directory import SchemaDirectory
from gpusleuth.stream_jobs.settings import StreamSettings
from tests.stream.support import produce


def ensure(kafka, **settings):
    broker = Broker(kafka, lambda: None)
    ensure_topics(broker, StreamSettings(**settings), WORKER_TOPICS)
    return broker


def test_two_workers_create_the_topics_together(kafka, caplog):
    with ThreadPoolExecutor() as pool:
        broker, _ = pool.map(lambda _: ensure(kafka, partitions=3, retention_hours=2), range(2))

    admin = AdminClient(kafka.client_config())

    def setting(name, key):
        (answer,) = admin.describe_configs([ConfigResource("topic", kafka.topic(name))]).values()
        return answer.result()[key].value

    for name in ("telemetry", "findings"):
        assert len(broker.partitions(kafka.topic(name))) == 3
        assert setting(name, "message.timestamp.type") == "LogAppendTime"
    for name in ("telemetry", "findings", "verdicts", "dlq"):
        assert setting(name, "retention.ms") == "7200000"
    for name in ("schemas", "checkpoints"):
        assert setting(name, "cleanup.policy") == "compact"
    assert [entry for entry in caplog.records if entry.levelname == "WARNING"] == []


def test_topics_that_cannot_be_created_come_with_their_commands(kafka):
    with pytest.raises(UserError) as refusal:
        ensure(kafka, replication=99)

    assert (
        f"--create --topic {kafka.topic('telemetry')} --partitions 6 --replication-factor 99 "
        "--config message.timestamp.type=LogAppendTime"
    ) in str(refusal.value)
    assert str(refusal.value).count("kafka-topics.sh") == 6


def test_an_existing_topic_with_the_wrong_clock_is_reported(kafka, caplog):
    admin = AdminClient(kafka.client_config())
    topic = kafka.topic("telemetry")
    admin.create_topics([NewTopic(topic, 1, 1)])[topic].result()
    Broker(kafka, lambda: None).await_topic(topic)

    assert len(ensure(kafka).partitions(topic)) == 1
    assert f"--topic {topic} --add-config message.timestamp.type=LogAppendTime" in caplog.text


def test_the_embedded_broker_creates_topics_under_another_prefix(embedded_kafka):
    broker = ensure(embedded_kafka.model_copy(update={"topic_prefix": "other"}))

    assert len(broker.partitions("other.dlq")) == 4


def test_a_schema_is_found_once_it_is_published_and_only_under_its_own_fingerprint(broker):
    directory, codec = SchemaDirectory(broker), own_codec("Verdict")
    impostor = json.dumps(own_codec("Action").schema).encode()
    produce(broker.kafka, "schemas", [b"{", b"7", None, impostor], codec.fingerprint.encode())
    assert directory.look_up(codec.fingerprint) is None

    SchemaDirectory(broker).publish("Verdict")

    assert directory.look_up(codec.fingerprint) == codec.schema
