"""Read-only queries, wherever the store is and whoever holds it."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.verdict import Verdict
from gpusleuth.sql.connection import engine_path
from gpusleuth.sql.errors import QueryError, StoreUnavailableError
from gpusleuth.sql.folder import ask_holder, is_served, try_lock
from gpusleuth.sql.requests import (
    Audit,
    Limits,
    Mark,
    Parameters,
    Query,
    Request,
    named_sql,
    perform,
)
from gpusleuth.sql.settings import StoreSettings, demo_folder

_RETRY_PAUSES = (0.2, 0.5)
_WAIT_FOR_FOLDER_SECONDS = 30
# An insert can become visible this long after the time that it was given.
_LATE_MS = 30_000
_MOST_NEWS = 100_000


class Wanted(NamedTuple):
    """Which verdicts. `node` is a culprit's, and the times are of the incident's start."""

    job: str | None = None
    node: str | None = None
    pattern: str | None = None
    since_ms: int | None = None
    until_ms: int | None = None
    incident: str | None = None
    id_prefix: str = ""


class Reader:
    """Holds nothing between queries, so it never keeps a worker out of a folder."""

    def __init__(self, settings: StoreSettings) -> None:
        self._settings = settings

    def query(
        self, sql: str, parameters: Parameters | None = None, limits: Limits | None = None
    ) -> list[dict[str, Any]]:
        """Rows by column name, as JSON values. `parameters` fill in `{name:Type}`."""
        answer = self._perform_retrying(Query(sql, dict(parameters or {}), limits or Limits()))
        try:
            result = json.loads(answer.decode(errors="replace"))
            if failure := result.get("exception"):  # it arose after the first rows were sent
                raise QueryError(f"the query failed: {failure}")
            names = [column["name"] for column in result["meta"]]
            return [dict(zip(names, row, strict=True)) for row in result["data"]]
        except (ValueError, KeyError) as error:
            raise QueryError("the statement gave no table; try a SELECT") from error

    def named(self, name: str, parameters: Parameters | None = None) -> list[dict[str, Any]]:
        """The rows of `sql/queries/NAME.sql`."""
        return self.query(named_sql(name), parameters)

    def verdicts(
        self, job: str | None = None, node: str | None = None, limit: int = 100
    ) -> list[Verdict]:
        return self.matching(Wanted(job=job, node=node), limit)

    def matching(self, wanted: Wanted, limit: int = 100) -> list[Verdict]:
        """The latest revisions, newest incident first."""
        return [verdict for verdict, _ in self._stored(wanted, limit, 0)]

    def verdict(self, id_or_prefix: str) -> Verdict:
        found = self.matching(Wanted(id_prefix=id_or_prefix)) if id_or_prefix else []
        if exact := [verdict for verdict in found if verdict.id == id_or_prefix]:
            return exact[0]
        if len(found) != 1:
            problem = "more than one verdict's id starts with" if found else "no verdict has the id"
            raise UserError(f"{problem} {id_or_prefix!r}; `gpusleuth verdicts` lists them")
        return found[0]

    def follow(self, wanted: Wanted, limit: int) -> Iterator[list[Verdict]]:
        """The newest `limit`, then at each turn what has been stored since. Oldest first."""
        newest = self.query("SELECT toUnixTimestamp64Milli(now64(3)) AS ms")[0]["ms"]
        told = {(v.id, v.revision) for v, _ in self._stored(wanted, _MOST_NEWS, newest - _LATE_MS)}
        first = self.matching(wanted, limit)
        told |= {(verdict.id, verdict.revision) for verdict in first}
        yield first[::-1]
        while True:
            stored = self._stored(wanted, _MOST_NEWS, newest - _LATE_MS)
            yield [v for v, _ in reversed(stored) if (v.id, v.revision) not in told]
            told = {(verdict.id, verdict.revision) for verdict, _ in stored}
            newest = max([newest, *(stored_ms for _, stored_ms in stored)])

    def write(self, note: Mark | Audit) -> None:
        """The only things that it writes."""
        self._perform_retrying(note)

    def _stored(self, wanted: Wanted, limit: int, after_ms: int) -> list[tuple[Verdict, int]]:
        rows = self.named(
            "verdicts", wanted._asdict() | {"limit": limit, "stored_after_ms": after_ms}
        )
        try:
            return [
                (msgspec.convert(json.loads(r["document"]), Verdict), r["stored_ms"]) for r in rows
            ]
        except ValueError as error:
            raise UserError(f"this version cannot read a stored verdict: {error}") from error

    def _perform_retrying(self, request: Request) -> bytes:
        attempt = perform if self._settings.url else _perform_in_folder
        for pause in _RETRY_PAUSES:
            try:
                return attempt(self._settings, request)
            except StoreUnavailableError:
                time.sleep(pause)
        return attempt(self._settings, request)


def _perform_in_folder(settings: StoreSettings, request: Request) -> bytes:
    deadline = time.monotonic() + _WAIT_FOR_FOLDER_SECONDS
    while (answer := ask_holder(settings, request)) is None:
        _require_store(settings)
        if lock := try_lock(settings.folder):
            with lock:
                return perform(settings, request)
        # Another reader has it for one query, or a worker is starting.
        if time.monotonic() > deadline:
            raise UserError(f"another process holds {settings.label} and does not answer")
        time.sleep(0.1)
    return answer


def _require_store(settings: StoreSettings) -> None:
    try:
        engine_path(settings.folder).stat()
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"there is no store in {settings.label} yet: run `gpusleuth stream` or "
            "`gpusleuth demo --stay`, or name another with --store"
        ) from None
    except OSError as error:
        raise UserError(f"cannot read the store {settings.label}: {error.strerror}") from error


def demo_or(settings: StoreSettings) -> StoreSettings:
    if settings.location is None and is_served(demo_folder()):
        print("gpusleuth: reading the store of the running demo", file=sys.stderr)
        return StoreSettings(location=str(demo_folder()))
    return settings


def open_reader(settings: StoreSettings) -> Reader:
    settings = demo_or(settings)
    if settings.url is None:
        _require_store(settings)
    return Reader(settings)
