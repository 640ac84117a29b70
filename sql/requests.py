"""All that anyone but the worker may ask of a store: a read-only query, a mark, or an audit."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib.resources import files
from typing import Any, Literal

import msgspec
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from gpusleuth.sql.connection import (
    QUERY_SECONDS,
    UNKNOWN_DATABASE,
    connect,
    failures_as_unavailable,
)
from gpusleuth.sql.errors import QueryError, reason
from gpusleuth.sql.settings import StoreSettings
from gpusleuth.sql.statements import names_in, single_query

Parameters = Mapping[str, str | int | float | Sequence[str] | None]

_READONLY = 164
_READING_STATEMENTS = {
    "select",
    "with",
    "from",
    "(",
    "show",
    "describe",
    "desc",
    "explain",
    "exists",
}
# Not format(), whose data may hold expressions.
_HARMLESS_TABLES = {"numbers", "zeros", "view", "generate_series"}
# Refused wherever they stand, since APPLY and arrayMap call a function by its bare name.
_REACHING_OUT = {"file", "catboostevaluate", "hascolumnintable"}


class Limits(msgspec.Struct, frozen=True):
    seconds: int = QUERY_SECONDS
    bytes: int = 256 << 20
    rows: int = 0  # any number


class Query(msgspec.Struct, tag=True):
    sql: str
    parameters: dict[str, Any] = {}
    limits: Limits = Limits()


class Mark(msgspec.Struct, tag=True):
    cluster: str
    id: str
    mark: Literal["right", "wrong"]
    note: str
    marked_by: str


class Audit(msgspec.Struct, tag=True):
    rows: list[dict[str, str | int]]


Request = Query | Mark | Audit


def named_sql(name: str) -> str:
    return files(__package__).joinpath("queries", *f"{name}.sql".split("/")).read_text("utf-8")


def perform(settings: StoreSettings, request: Request) -> bytes:
    """A query's result as JSONCompact. Each request has its own client, so none affects another."""
    if isinstance(request, Audit):
        with closing(connect(settings)) as client, failures_as_unavailable(settings):
            rows = msgspec.json.Encoder().encode_lines(request.rows)
            client.raw_insert("actions_raw", None, rows, {"async_insert": 0}, "JSONEachRow")
        return b""
    if isinstance(request, Query):
        sql, parameters = single_query(request.sql), request.parameters
    else:
        sql, parameters = named_sql("mark"), msgspec.structs.asdict(request)
    try:
        json.dumps([sql, parameters], ensure_ascii=False).encode()
    except UnicodeError as error:
        raise QueryError("the query holds text that is not valid UTF-8") from error
    with closing(connect(settings)) as client, failures_as_unavailable(settings):
        try:
            if isinstance(request, Mark):
                client.command(sql, parameters, settings={"async_insert": 0})
                return b""
            _refuse_reaching_out(client, sql)
            _limit(client, request.limits)
            return client.raw_query(sql, parameters, fmt="JSONCompact")
        except ClickHouseError as error:
            code = getattr(error, "code", None)
            if code is None:
                raise
            if code == UNKNOWN_DATABASE and settings.database in reason(error):
                raise QueryError(
                    f"{settings.label} has no database {settings.database} yet: "
                    "`gpusleuth stream` creates it"
                ) from error
            what = "queries are read-only" if code == _READONLY else "the query failed"
            raise QueryError(f"{what}: {reason(error)}") from error


def _refuse_reaching_out(client: Client, sql: str) -> None:
    """`readonly` is not enough: it lets a few functions through, and at 2 all table functions."""
    names, called = names_in(sql)
    if names[0] not in _READING_STATEMENTS:
        raise QueryError(
            "queries are read-only: begin with SELECT, WITH, SHOW, DESCRIBE or EXPLAIN"
        )
    listed = client.raw_query("SELECT lower(name) FROM system.table_functions", fmt="TSV")
    tables = called.intersection(listed.decode().split()) - _HARMLESS_TABLES
    if outside := tables | _REACHING_OUT.intersection(names):
        raise QueryError(f"queries are read-only, and may not use the function {min(outside)}")


def _limit(client: Client, limits: Limits) -> None:
    wanted = {
        "max_execution_time": limits.seconds,
        "max_result_bytes": limits.bytes,
        "limit": limits.rows,
        "output_format_json_quote_64bit_integers": 0,
        "output_format_json_quote_denormals": 1,
        # The views ask for this themselves, but `readonly` would ignore them.
        "use_skip_indexes_if_final_exact_mode": 0,
        "readonly": 1,  # last, since it forbids changing the others
    }
    for name, value in wanted.items():
        # A server's read-only account may not change its settings, and need not.
        if (known := client.server_settings.get(name)) and not known.readonly:
            client.set_client_setting(name, value)
