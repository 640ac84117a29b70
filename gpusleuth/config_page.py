"""Prints docs/configuration.md, from each setting's type, default and docstring."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from gpusleuth.config import Config
from gpusleuth.schemas.security import Secret, Tls
from gpusleuth.schemas.settings import Section

_INTRODUCTION = """\
# Configuration

<!-- `make docs` writes this page from the settings' docstrings. -->

Settings come from one YAML file, then from variables, then from flags; the later wins. Name the
file with `--config` or `GPUSLEUTH_CONFIG`, and check it with `gpusleuth validate FILE`. An unknown
key is an error.

```yaml
cluster: east
kafka:
  brokers: kafka-1:9092,kafka-2:9092
store:
  location: http://clickhouse:8123
ship:
  logs:
    - /scratch/logs/slurm-*.out
```

- A key's variable is its path in capitals, with two underscores between the levels:
  `GPUSLEUTH_KAFKA__BROKERS`. Lists are given as JSON.
- A flag for a list repeats, and replaces the file's list.
- `listen` is a port on loopback, or an address such as `0.0.0.0:9400`.
- A [secret](security.md#secrets) is its text, `{file: PATH}` or `{env: NAME}`.
- [TLS](security.md#kafka) is `true`, or has keys of its own.
- [`annotate`](annotate.md) runs inside a job and reads no file, only `GPUSLEUTH_ANNOTATE`,
  `GPUSLEUTH_ANNOTATE_PORT` and `GPUSLEUTH_ANNOTATE_ADDRESS`.
"""
_READ_BY = {
    "kafka": "See [Security](security.md).",
    "store": "See [SQL](sql.md).",
    "ship": "For [`ship`](ship.md), and for [`trace`, `watch` and `check`](trace.md).",
    "stream": "For [the worker](stream.md).",
    "detect": "For every command that gives verdicts. See [Extending](extending.md).",
    "act": "For [paging and draining](act.md).",
    "export": "For [`export`](export.md).",
}
_HEADING = "| Key | Takes | Default | Meaning |\n| --- | --- | --- | --- |"
_PLAIN = {bool: "true or false", int: "whole number", float: "number", Secret: "secret", Tls: "TLS"}


def _meanings(section: type[Section]) -> dict[str, str]:
    """Read here, since pydantic's own option would parse the source in every command."""
    [definition] = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _bare(kind: Any) -> Any:
    if get_origin(kind) is Annotated or NoneType in get_args(kind):
        return _bare(get_args(kind)[0])
    return kind


def _item(kind: Any) -> Any:
    """What a list or a mapping holds."""
    if get_origin(kind) in (list, tuple, dict):
        return _bare(get_args(kind)[get_origin(kind) is dict])
    return None


def _has_keys(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section) and kind not in _PLAIN


def _takes(kind: Any, field: FieldInfo | None = None) -> str:
    if item := _item(kind):
        form = "mapping" if get_origin(kind) is dict else "list"
        return form if _has_keys(item) else f"{form} of {_takes(item)}"
    if get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(kind))
    signs = {"gt": "over", "ge": "from", "le": "to"}
    rules = field.metadata if field else []
    bounds = [
        f"{signs[s]} {getattr(rule, s):,}" for rule in rules for s in signs if hasattr(rule, s)
    ]
    return " ".join(["keys" if _has_keys(kind) else _PLAIN.get(kind, "text"), *bounds])


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    if not isinstance(value, str | int | float):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _rows(section: type[Section], path: str = "") -> Iterator[str]:
    meanings = _meanings(section)
    for name, field in section.model_fields.items():
        kind = _bare(field.annotation)
        if section is Config and _has_keys(kind):
            continue
        if name in meanings or not _has_keys(kind):
            cells = (f"`{path}{name}`", _takes(kind, field), _default(field), meanings[name])
            yield f"| {' | '.join(cells)} |"
        if _has_keys(kind):
            yield from _rows(kind, f"{path}{name}.")
        elif _has_keys(item := _item(kind)):
            yield from _rows(item, f"{path}{name}{'.NAME' if get_origin(kind) is dict else '[]'}.")


def as_page() -> str:
    parts = [_INTRODUCTION, _HEADING, *_rows(Config)]
    for name, field in Config.model_fields.items():
        if _has_keys(section := _bare(field.annotation)):
            parts += [f"\n## {name}\n\n{_READ_BY[name]}\n", _HEADING, *_rows(section)]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    print(as_page(), end="")
