"""TLS, logins and secrets, as the configuration states them."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.settings import Section

if TYPE_CHECKING:
    import ssl

MAX_SECRET_BYTES = 16_384
# A listener that expects TLS or a login just hangs up, and librdkafka reports nothing.
NO_ANSWER = "no answer; if it is up, do kafka.tls and kafka.sasl match its listener?"


def _file(path: Path) -> Path:
    if "\0" in str(path) or "-----" in str(path):
        raise ValueError("give the name of a file, not its content")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib raises for an unknown user


File = Annotated[Path, AfterValidator(_file)]


def is_http_url(url: str) -> bool:
    """With no login, which would end up in messages."""
    try:
        parts = urlsplit(url)
        is_whole = parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        return False
    return bool(is_whole and re.fullmatch(r"https?://[!-~]+", url))


def _http_url(url: str) -> str:
    if not is_http_url(url) or set(url) & {"?", "#"}:
        raise ValueError("give a URL such as https://host:443/path, with no password and no query")
    return url.rstrip("/")


HttpUrl = Annotated[str, AfterValidator(_http_url)]


class Secret(Section):
    """The text itself, `{file: PATH}` or `{env: NAME}`. It is read each time that it is needed."""

    text: Annotated[str | None, Field(repr=False, exclude=True)] = None
    file: File | None = None
    env: Annotated[str | None, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"text": value}
        # YAML makes a number of 0123, and a mapping of {a}. No message may repeat either.
        given = [key for key in value if value[key] is not None] if isinstance(value, dict) else []
        if given not in (["file"], ["env"], ["text"]):
            raise ValueError("give a quoted text, {file: PATH} or {env: NAME}")
        return {key: value[key] for key in given}

    def reveal(self, key: str) -> str:
        """`key` names the setting in errors."""
        secret = os.environ.get(self.env) if self.env else self.text
        if self.file:
            try:
                with self.file.open("rb") as file:
                    content = file.read(MAX_SECRET_BYTES + 1)
            except OSError as error:
                raise UserError(f"{key}: cannot read {self.file}: {error.strerror}") from None
            if len(content) > MAX_SECRET_BYTES:
                raise UserError(f"{key}: {self.file} has over {MAX_SECRET_BYTES} bytes")
            secret = content.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        where = self.file or (self.env and f"the variable {self.env}") or "it"
        if not secret:
            raise UserError(f"{key}: {where} is {'not set' if secret is None else 'empty'}")
        if re.search("[\0\r\n\ud800-\udfff]", secret):
            raise UserError(f"{key}: {where} must hold one line of UTF-8")
        return secret


class Tls(Section):
    """The server's certificate and name are always checked. `tls: true` is enough to start."""

    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None
    key_password: Secret | None = None

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if (self.key_file or self.key_password) and not self.cert_file:
            raise ValueError("a key needs its cert_file")
        return self

    def context(self, key: str) -> "ssl.SSLContext":
        import ssl

        self.check_files(key)
        password = self.key_password.reveal(f"{key}.key_password") if self.key_password else ""
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError:
            raise UserError(f"{key}.ca_file: {self.ca_file} has no PEM certificate") from None
        try:
            if self.cert_file:  # with no password at all, OpenSSL would ask the terminal
                context.load_cert_chain(self.cert_file, self.key_file, lambda: password)
        except (OSError, ValueError):
            raise UserError(
                f"{key}: cert_file and key_file are no matching PEM pair, or key_password is wrong"
            ) from None
        return context

    def check_files(self, key: str) -> None:
        for name in ("ca_file", "cert_file", "key_file"):
            if path := getattr(self, name):
                try:
                    path.open("rb").close()
                except OSError as error:
                    raise UserError(f"{key}.{name}: cannot read {path}: {error.strerror}") from None


def _from_switch(value: Any) -> Any:
    if isinstance(value, bool | str) and str(value).lower() in ("true", "false"):
        return {} if str(value).lower() == "true" else None
    return value


OptionalTls = Annotated[Tls | None, BeforeValidator(_from_switch)]


class Sasl(Section):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "SCRAM-SHA-512"
    """Without `tls`, `PLAIN` sends the password in the clear."""
    username: Annotated[str, Field(min_length=1)]
    """The Kafka user."""
    password: Secret
    """That user's."""


def connection_problem(name: str, text: str) -> tuple[str, bool]:
    """A librdkafka error's cause in a few words, and whether the settings are at fault."""
    text = text.partition(" (after ")[0]
    cause = text.rpartition(": ")[2]
    if name == "_AUTHENTICATION" and "mechanism" in text and "nsupported" in text:
        return f"it does not offer this kafka.sasl.mechanism, only {cause}", True
    if name == "_AUTHENTICATION" and re.search("(?i)invalid|authentication failed", text):
        return "it refused the user name or password in kafka.sasl", True
    if name == "_AUTHENTICATION" and "not valid in current SASL state" in text:
        return "its listener takes no login; see kafka.sasl", True
    if "certificate verify failed" in text:
        return "its certificate is not trusted or not for this name; see kafka.tls.ca_file", True
    if re.search(r"alert (bad cert|cert|unknown ca)", text):
        return "it wants a client certificate that it trusts; see kafka.tls.cert_file", True
    if "PLAINTEXT broker listener" in text:
        return "it hung up, as a listener without TLS would; see kafka.tls", False
    if not cause.strip(" :") or "closed by peer" in text:
        return NO_ANSWER, False
    return cause, False
