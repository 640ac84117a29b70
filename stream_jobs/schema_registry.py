"""Confluent's schema registry, as far as the verdict topic needs it."""

import json

import urllib3

from gpusleuth.schemas.definitions import Schema
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.security import Tls
from gpusleuth.schemas.topics import RegistrySettings
from gpusleuth.sql.errors import reason

_KEY = "kafka.schema_registry"
_REQUEST_SECONDS = 5.0
_MOST_ANSWER_BYTES = 1 << 20


class RegistryUnavailableError(Exception):
    pass


def schema_id(registry: RegistrySettings, subject: str, schema: Schema) -> int:
    """Looks before it registers, so that an account that may only read will do."""
    status, answer = _ask(registry, f"/subjects/{subject}", schema)
    if status == 404:
        status, answer = _ask(registry, f"/subjects/{subject}/versions", schema)
    match status, answer:
        case 200, {"id": int(found)} if 0 <= found < 1 << 31:
            return found
        case _, {"message": str(message)}:
            raise UserError(f"{name_of(registry)} refuses the schema of {subject}: {message[:400]}")
    raise UserError(f"{registry.url} does not answer like a schema registry (HTTP {status})")


def registered_schema(registry: RegistrySettings, number: int) -> str | None:
    """As JSON. None if no schema has this id."""
    status, answer = _ask(registry, f"/schemas/ids/{number}")
    match status, answer:
        case 200, {"schema": str(text)}:
            return text
        case 404, {"error_code": 40403}:
            return None
    raise UserError(f"{name_of(registry)} gives no schema {number} (HTTP {status})")


def name_of(registry: RegistrySettings) -> str:
    return f"the schema registry at {registry.url}"


def _ask(registry: RegistrySettings, path: str, schema: Schema | None = None) -> tuple[int, object]:
    headers = {"Content-Type": "application/vnd.schemaregistry.v1+json"}
    if registry.password:
        login = f"{registry.username}:{registry.password.reveal(f'{_KEY}.password')}"
        headers |= urllib3.make_headers(basic_auth=login, basic_auth_encoding="utf-8")
    try:
        with urllib3.PoolManager(ssl_context=(registry.tls or Tls()).context(f"{_KEY}.tls")) as web:
            response = web.request(
                "POST" if schema else "GET",
                registry.url.rstrip("/") + path,
                body=json.dumps({"schema": json.dumps(schema)}) if schema else None,
                headers=headers,
                timeout=_REQUEST_SECONDS,
                retries=False,  # nor does it follow a redirect
                preload_content=False,
            )
            with response:
                content = response.read(_MOST_ANSWER_BYTES)
    except urllib3.exceptions.HTTPError as error:
        raise RegistryUnavailableError(
            f"cannot reach {name_of(registry)} ({reason(error)})"
        ) from error
    if response.status == 401:
        raise UserError(f"{name_of(registry)} refused the user name or password in {_KEY}")
    if response.status >= 500 or response.status in (408, 429):
        raise RegistryUnavailableError(f"{name_of(registry)} answers HTTP {response.status}")
    try:
        return response.status, json.loads(content)
    except (ValueError, RecursionError):
        return response.status, None
