"""Creates the topics that are missing, and checks those that someone else created."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.topics import KafkaSettings
from gpusleuth.stream_jobs.broker import REQUEST_SECONDS, Broker
from gpusleuth.stream_jobs.settings import StreamSettings

log = logging.getLogger(__name__)

WORKER_TOPICS = ("telemetry", "findings", "verdicts", "schemas", "checkpoints", "dlq")
_DEFAULT_REPLICATION = 3
_CREATE_SECONDS = 30
_APPEND_TIME = {"message.timestamp.type": "LogAppendTime"}
_COMPACTED = {"cleanup.policy": "compact"}
# A restore reads a whole partition, and Kafka never compacts the segment that it is writing.
_COMPACTED_SOON = {
    "segment.bytes": str(32 << 20),
    "segment.ms": "600000",
    "min.cleanable.dirty.ratio": "0.1",
    "delete.retention.ms": "600000",
}


class TopicPlan(NamedTuple):
    name: str
    partitions: int
    required: Mapping[str, str]  # results depend on these
    preferred: Mapping[str, str]

    @property
    def config(self) -> dict[str, str]:
        return {**self.required, **self.preferred}


def topic_plans(kafka: KafkaSettings, stream: StreamSettings) -> list[TopicPlan]:
    retained = {"retention.ms": str(stream.retention_hours * 3_600_000)}
    return [
        TopicPlan(kafka.topic("telemetry"), stream.partitions, _APPEND_TIME, retained),
        TopicPlan(kafka.topic("findings"), stream.partitions, _APPEND_TIME, retained),
        TopicPlan(kafka.topic("verdicts"), 1, {}, retained),
        TopicPlan(kafka.topic("schemas"), 1, _COMPACTED, {}),
        TopicPlan(kafka.topic("checkpoints"), stream.partitions, _COMPACTED, _COMPACTED_SOON),
        TopicPlan(kafka.topic("dlq"), 1, {}, retained),
        TopicPlan(kafka.topic("actions"), 1, _COMPACTED, _COMPACTED_SOON),
    ]


def ensure_topics(broker: Broker, stream: StreamSettings, names: Iterable[str]) -> None:
    wanted = set(map(broker.kafka.topic, names))
    plans = [plan for plan in topic_plans(broker.kafka, stream) if plan.name in wanted]
    admin = broker.admin(auto_create=False)
    cluster = broker.patiently(lambda: admin.list_topics(timeout=REQUEST_SECONDS))
    missing = [plan for plan in plans if plan.name not in cluster.topics]
    if cluster.controller_id in cluster.brokers:
        replication = stream.replication or min(_DEFAULT_REPLICATION, len(cluster.brokers))
        if missing:
            broker.patiently(lambda: _create(admin, broker.kafka, missing, replication))
        _check(admin, broker.kafka, [plan for plan in plans if plan not in missing])
    else:
        # librdkafka's mock cluster has no controller; it creates a topic that is asked for.
        asker = broker.admin(auto_create=True)
        broker.patiently(lambda: [asker.list_topics(p.name, REQUEST_SECONDS) for p in missing])
    for plan in missing:
        broker.await_topic(plan.name)


def _create(
    admin: AdminClient, kafka: KafkaSettings, plans: list[TopicPlan], replication: int
) -> None:
    topics = [NewTopic(p.name, p.partitions, replication, config=p.config) for p in plans]
    outcomes = admin.create_topics(
        topics, request_timeout=_CREATE_SECONDS, operation_timeout=_CREATE_SECONDS
    )
    refused: list[tuple[TopicPlan, KafkaError]] = []
    for plan in plans:
        try:
            outcomes[plan.name].result()
            log.info(
                "created the topic %s (partitions: %d, replication: %d)",
                *(plan.name, plan.partitions, replication),
            )
        except KafkaException as failure:
            error = failure.args[0]
            # Negative codes are the client's own: time-outs and lost connections.
            if error.code() < 0 or error.code() == KafkaError.REQUEST_TIMED_OUT:
                raise
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:  # another worker was quicker
                refused.append((plan, error))
    if refused:
        commands = "; ".join(_create_command(kafka, plan, replication) for plan, _ in refused)
        names = ", ".join(plan.name for plan, _ in refused)
        reason = refused[0][1].str().rstrip(".")
        raise UserError(f"cannot create {names}: {reason}. To create them yourself: {commands}")


def _bootstrap(kafka: KafkaSettings) -> str:
    return f"--bootstrap-server {kafka.brokers.replace(' ', '')}"


def _create_command(kafka: KafkaSettings, plan: TopicPlan, replication: int) -> str:
    configs = "".join(f" --config {key}={value}" for key, value in plan.config.items())
    return (
        f"kafka-topics.sh {_bootstrap(kafka)} --create --topic {plan.name} "
        f"--partitions {plan.partitions} --replication-factor {replication}{configs}"
    )


def _check(admin: AdminClient, kafka: KafkaSettings, plans: list[TopicPlan]) -> None:
    for plan in plans:
        for key, wanted in plan.required.items():
            resource = ConfigResource("topic", plan.name)
            try:
                answer = admin.describe_configs([resource], request_timeout=REQUEST_SECONDS)
                found = answer[resource].result().get(key)
            except KafkaException:
                continue  # the worker needs no right to read a topic's configuration
            if found and found.value != wanted:
                log.warning(
                    f"the topic {plan.name} has {key}={found.value} but needs {wanted}; run: "
                    f"kafka-configs.sh {_bootstrap(kafka)} --alter --topic {plan.name} "
                    f"--add-config {key}={wanted}"
                )
