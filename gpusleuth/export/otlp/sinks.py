"""Where OTLP requests go: an endpoint, with the retries that the protocol asks for, or a file."""

import gzip
import logging
import random
import time
from collections.abc import Callable
from typing import Any, BinaryIO, Protocol

import urllib3
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from urllib3.exceptions import HTTPError, SSLError

from gpusleuth.export.settings import ExportSettings
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.retry_after import asked_pause_s
from gpusleuth.schemas.security import Tls
from gpusleuth.shippers.otlp import wire

log = logging.getLogger(__name__)

PATIENCE_S = 60.0
_RETRYABLE = (429, 502, 503, 504)
# These are about one request. Any other refusal would meet every request alike.
_BAD_DATA = (400, 413)
_LONGEST_PAUSE_S = 30.0
_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_ANSWER_BYTES = 1 << 16


class Sink(Protocol):
    def send(self, signal: str, request: Any, records: int) -> int:
        """How many of the records were rejected. `signal` is logs or metrics."""


class File:
    """OTLP's file format: one request a line, as JSON."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def send(self, signal: str, request: Any, records: int) -> int:
        self._file.write(wire.encode(request, wire.JSON) + b"\n")
        self._file.flush()
        return 0


def _quoted(text: str) -> str:
    return repr(" ".join(text[:300].split()))[1:-1]


class Endpoint:
    def __init__(
        self,
        url: str,
        settings: ExportSettings,
        patience_s: float = PATIENCE_S,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        """`patience_s` is how long it pauses in all for one request, before it gives up."""
        if settings.tls and not url.startswith("https"):
            raise UserError("export.tls needs an endpoint that starts with https://")
        self._url, self._secrets = url, settings.headers
        self._patience_s, self._sleep = patience_s, sleep
        tls = (settings.tls or Tls()).context("export.tls") if url.startswith("https") else None
        # With no retries it follows no redirect, which would take the headers elsewhere.
        self._pool = urllib3.PoolManager(ssl_context=tls, retries=False, timeout=_TIMEOUT)
        self._headers()

    def send(self, signal: str, request: Any, records: int) -> int:
        url = f"{self._url}/v1/{signal}"
        body = gzip.compress(request.SerializeToString(), compresslevel=3)
        waited_s, backoff_s = 0.0, 1.0
        while True:
            try:
                status, retry_after, answer = self._post(url, body)
            except HTTPError as error:
                problem, retry_after = _problem(url, error), ""
            else:
                if status not in _RETRYABLE:
                    if waited_s:
                        log.info("%s answers again", url)
                    return _rejected(url, status, answer, records)
                problem = _refusal(status, answer)
            pause_s = max(asked_pause_s(retry_after), backoff_s * random.uniform(0.8, 1.2))
            if waited_s + pause_s > self._patience_s:
                raise UserError(f"gave up on {url}: {problem}")
            if not waited_s:
                log.warning("%s: %s; retrying", url, problem)
            self._sleep(pause_s)
            waited_s, backoff_s = waited_s + pause_s, min(2 * backoff_s, _LONGEST_PAUSE_S)

    def _headers(self) -> urllib3.HTTPHeaderDict:
        """Read anew each time, since tokens are rotated."""
        headers = urllib3.HTTPHeaderDict({"User-Agent": "gpusleuth"})
        for name, secret in self._secrets.items():
            headers[name] = secret.reveal(f"export.headers.{name}").strip()
            if not headers[name].isascii():
                raise UserError(f"export.headers.{name}: a header's value must be ASCII")
        headers.update({"Content-Type": wire.PROTOBUF, "Content-Encoding": "gzip"})
        return headers

    def _post(self, url: str, body: bytes) -> tuple[int, str, bytes]:
        response = self._pool.request(
            "POST", url, body=body, headers=self._headers(), preload_content=False
        )
        answer = response.read(_ANSWER_BYTES)
        if len(answer) == _ANSWER_BYTES:
            response.close()
        response.release_conn()
        return response.status, response.headers.get("Retry-After", "").strip(), answer


def _problem(url: str, error: HTTPError) -> str:
    """Raises for what no retry can mend."""
    if isinstance(error, SSLError):
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise UserError(
                f"{url}: its certificate is not trusted or not for this name; "
                "see export.tls.ca_file"
            ) from error
        if "WRONG_VERSION_NUMBER" in str(error):
            raise UserError(f"{url}: it does not speak TLS; try http://") from error
    if "BadStatusLine" in str(error):
        raise UserError(f"{url}: it does not speak HTTP/1.1; is that the gRPC port?") from error
    return _quoted(getattr(error.__cause__, "strerror", None) or str(error))


def _refusal(status: int, answer: bytes) -> str:
    return f"HTTP {status} {_quoted(wire.decode_status(answer))}".strip()


def _rejected(url: str, status: int, answer: bytes, records: int) -> int:
    if status in _BAD_DATA:
        log.warning("%s refused %d records: %s", url, records, _refusal(status, answer))
        return records
    if not 200 <= status < 300:
        hint = "export.headers" if status in (401, 403) else "that it is an OTLP/HTTP receiver"
        raise UserError(f"{url}: {_refusal(status, answer)}; check {hint}")
    try:
        # The answers for logs and for metrics differ only in the name of a field.
        partial = wire.decode(answer, wire.PROTOBUF, ExportLogsServiceResponse()).partial_success
    except wire.RefusedError:
        return 0  # the status says that it has them
    rejected = min(max(int(partial.rejected_log_records), 0), records)
    if rejected or partial.error_message:
        reason = _quoted(partial.error_message) or "it gave no reason"
        log.warning("%s rejected %d of %d records: %s", url, rejected, records, reason)
    return rejected
