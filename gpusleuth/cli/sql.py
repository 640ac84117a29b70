"""`gpusleuth sql`: a read-only query of the store."""

import json
import sys
from typing import Annotated

import typer

from gpusleuth.cli.options import AsJson, ConfigFile, StoreLocation, require_server_extra
from gpusleuth.schemas.errors import UserError


def _read_stdin() -> str:
    from gpusleuth.sql.statements import MAX_QUERY_BYTES

    content = sys.stdin.buffer.read(MAX_QUERY_BYTES + 1)
    if len(content) > MAX_QUERY_BYTES:
        raise UserError(f"a query may have at most {MAX_QUERY_BYTES} bytes")
    wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    # A stray byte is harmless in a comment, and refused anywhere else.
    return (
        content.decode("utf-16", "replace")
        if wide
        else content.decode("utf-8-sig", "surrogateescape")
    )


def sql(
    query: Annotated[str, typer.Argument(help="One ClickHouse statement, or - to read stdin.")],
    as_json: AsJson = False,
    store: StoreLocation = None,
    config: ConfigFile = None,
) -> None:
    """Run a read-only SQL query on the stored events and verdicts.

    For example: gpusleuth sql "SELECT time, node, text FROM logs WHERE job = '81234' LIMIT 20"
    """
    require_server_extra("sql")
    from gpusleuth.config import load_config
    from gpusleuth.report.table import print_table
    from gpusleuth.sql.reader import open_reader

    reader = open_reader(load_config(config, {"store.location": store}).store)
    rows = reader.query(_read_stdin() if query == "-" else query)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print_table(rows)
    else:
        print("No rows.", file=sys.stderr)
