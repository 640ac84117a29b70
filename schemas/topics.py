"""Where the records travel: the broker's address, the topics' names and the clients' settings."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from gpusleuth.schemas.security import OptionalTls, Sasl, Secret
from gpusleuth.schemas.settings import Section

# Writers stay under Kafka's default limit of 1 MiB a message, so brokers need no tuning.
MAX_MESSAGE_BYTES = 900_000

_ADDRESS = r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?"


class RegistrySettings(Section):
    url: Annotated[str, Field(pattern=rf"^https?://{_ADDRESS}(/[\w./~-]*)?$")]
    """Its address."""
    username: str | None = None
    """For basic authentication."""
    password: Secret | None = None
    """That user's."""
    tls: OptionalTls = None
    """For a private authority."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("give both username and password")
        if self.tls and not self.url.startswith("https"):
            raise ValueError("tls needs a url that starts with https://")
        return self


class KafkaSettings(Section):
    brokers: Annotated[str, Field(pattern=rf"^{_ADDRESS}(, ?{_ADDRESS})*$")] = "127.0.0.1:9092"
    """Bootstrap servers, with commas between. Flag: `--brokers`."""
    topic_prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,200}$")] = "gpusleuth"
    """The start of every topic's and group's name."""
    tls: OptionalTls = None
    """How to check the brokers, and to prove oneself to them."""
    sasl: Sasl | None = None
    schema_registry: RegistrySettings | None = None
    """With one, the verdict topic has Confluent's framing. A URL alone will do."""

    def topic(self, name: str) -> str:
        """The full name of telemetry, findings, verdicts, schemas, dlq, and so on."""
        return f"{self.topic_prefix}.{name}"

    def client_config(self) -> dict[str, Any]:
        """What every confluent-kafka client starts from. It holds secrets: never log it."""
        config: dict[str, Any] = {"bootstrap.servers": self.brokers, "client.id": "gpusleuth"}
        if tls := self.tls:
            tls.check_files("kafka.tls")
            password = tls.key_password and tls.key_password.reveal("kafka.tls.key_password")
            given = {
                "security.protocol": "SSL",
                "ssl.ca.location": tls.ca_file,
                "ssl.certificate.location": tls.cert_file,
                "ssl.key.location": tls.key_file or tls.cert_file,
                "ssl.key.password": password,
            }
            config |= {name: str(value) for name, value in given.items() if value}
            if tls.cert_file:  # with no password at all, OpenSSL would ask the terminal
                config.setdefault("ssl.key.password", "none")
        if sasl := self.sasl:
            config |= {
                "security.protocol": "SASL_SSL" if self.tls else "SASL_PLAINTEXT",
                "sasl.mechanism": sasl.mechanism,
                "sasl.username": sasl.username,
                "sasl.password": sasl.password.reveal("kafka.sasl.password"),
            }
        return config

    def producer_config(self) -> dict[str, Any]:
        return self.client_config() | {
            "enable.idempotence": True,
            "compression.type": "zstd",
            # librdkafka's default hash differs from the Java client's and aiokafka's.
            "partitioner": "murmur2_random",
        }
