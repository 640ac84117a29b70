#!/usr/bin/env python3
"""Prints each verdict from Kafka, with a stock deserializer and nothing of gpusleuth.

Set `kafka.schema_registry` for `gpusleuth stream`, then:

    pip install 'confluent-kafka[schemaregistry]' fastavro
    python read_verdicts.py --brokers kafka:9092 --registry http://registry:8081
"""

import argparse
from contextlib import closing, suppress
from pathlib import Path

from confluent_kafka import Consumer, KafkaException
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext


def properties(path: Path) -> dict[str, str]:
    lines = (line.partition("=") for line in path.read_text().splitlines())
    return {
        name.strip(): value.strip() for name, is_set, value in lines if is_set and name[:1] != "#"
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints gpusleuth's verdicts.")
    parser.add_argument("--brokers", default="127.0.0.1:9092")
    parser.add_argument("--registry", default="http://127.0.0.1:8081")
    parser.add_argument("--topic", default="gpusleuth.verdicts")
    parser.add_argument("--properties", type=Path, help="librdkafka's, as for TLS and SASL")
    options = parser.parse_args()

    deserialize = AvroDeserializer(SchemaRegistryClient({"url": options.registry}))
    context = SerializationContext(options.topic, MessageField.VALUE)
    settings = {
        "bootstrap.servers": options.brokers,
        "group.id": "read-verdicts",
        "auto.offset.reset": "earliest",
    } | (properties(options.properties) if options.properties else {})
    revisions: dict[str, int] = {}
    with closing(Consumer(settings)) as consumer, suppress(KeyboardInterrupt):
        consumer.subscribe([options.topic])
        while True:
            if (message := consumer.poll(1)) is None:
                continue
            if message.error():
                raise KafkaException(message.error())
            verdict = deserialize(message.value(), context)
            # Delivery is at least once, and of the messages with one id the highest revision holds.
            if verdict["revision"] > revisions.get(verdict["id"], -1):
                revisions[verdict["id"]] = verdict["revision"]
                # A summary may quote a job, so `!r` keeps its escapes from the terminal.
                line = "{id} revision {revision} {status} {severity} {pattern} {summary!r}"
                print(line.format(**verdict), flush=True)


if __name__ == "__main__":
    main()
