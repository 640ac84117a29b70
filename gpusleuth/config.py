"""One YAML file, then `GPUSLEUTH_*` variables, then flags; the later wins."""

import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import yaml
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import ErrorDetails

from gpusleuth.act.settings import ActSettings
from gpusleuth.detectors.settings import DetectSettings
from gpusleuth.export.settings import ExportSettings
from gpusleuth.schemas.errors import UserError
from gpusleuth.schemas.security import Secret
from gpusleuth.schemas.settings import Section
from gpusleuth.schemas.topics import KafkaSettings, RegistrySettings
from gpusleuth.shippers.settings import OtlpSettings, ShipSettings
from gpusleuth.sql.settings import StoreSettings
from gpusleuth.stream_jobs.settings import StreamSettings

CONFIG_VARIABLE = "GPUSLEUTH_CONFIG"
MAX_CONFIG_BYTES = 1 << 20
# Sections that may be given as one plain value.
_SHORT_FORMS = (RegistrySettings, OtlpSettings)


class Config(Section):
    cluster: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,63}$")] = "default"
    """Keeps apart the jobs and nodes of clusters that share a broker."""
    kafka: KafkaSettings = KafkaSettings()
    store: StoreSettings = StoreSettings()
    ship: ShipSettings = Field(default_factory=ShipSettings)
    stream: StreamSettings = StreamSettings()
    detect: DetectSettings = DetectSettings()
    act: ActSettings = ActSettings()
    export: ExportSettings = ExportSettings()


class _StrictLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would silently drop a section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            # Its keys are commented out, perhaps, and silently off would be the wrong guess.
            if key.value == "tls" and value.tag.endswith(":null"):
                raise yaml.MarkedYAMLError(None, None, "set tls to true or false", key.start_mark)
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise UserError(f"{path}: a config file may have at most {MAX_CONFIG_BYTES} bytes")
        if not content.startswith((b"\xff\xfe", b"\xfe\xff")):
            content = content.decode(errors="replace").encode()  # a comment in Latin-1
        document = yaml.load(content, _StrictLoader)
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # An unquoted password that starts with * or ! would be quoted as an alias or a tag.
        problem = re.sub(
            r"(alias|tag|handle) ['\"].*", r"\1; put the value in quotes", str(error.problem)
        )
        raise UserError(f"{path}, line {line}: not valid YAML: {problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from error
    if not isinstance(document, dict | None):
        raise UserError(f"{path}: expected keys such as `kafka:` at the top level")
    # A section whose keys are all commented out reads as null.
    return {
        key: value
        for key, value in (document or {}).items()
        if value is not None or key not in Config.model_fields
    }


def _read_variables() -> dict[str, Any]:
    """pydantic-settings would add 7 MB to every node's agent."""
    values: dict[str, Any] = {}
    for name, text in sorted(os.environ.items()):
        keys = name.lower().removeprefix("gpusleuth_").split("__")
        if not name.upper().startswith("GPUSLEUTH_") or keys[0] not in Config.model_fields:
            continue
        kind = _type_at(keys)
        try:
            is_json = get_origin(kind) in (list, tuple, dict) or _is_section(kind)
            is_json &= kind is not Secret and (kind not in _SHORT_FORMS or text[:1] == "{")
            values = _merged(values, _nested(keys, json.loads(text) if is_json else text))
        except (ValueError, RecursionError) as error:
            raise UserError(f'check {name}: a list is given as JSON, such as ["a", "b"]') from error
    return values


def _nested(keys: Sequence[str], value: Any) -> Any:
    return {keys[0]: _nested(keys[1:], value)} if keys else value


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        below = merged.get(key)
        both_nested = isinstance(value, dict) and isinstance(below, dict)
        merged[key] = _merged(merged[key], value) if both_nested else value
    return merged


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _type_at(keys: Sequence[int | str]) -> Any:
    kind: Any = Config
    for name in keys:
        if get_origin(kind) in (dict, list) and _is_section(item := get_args(kind)[-1]):
            kind = item
            continue
        field = kind.model_fields.get(name) if _is_section(kind) else None
        kind = field and field.annotation
        if type(None) in get_args(kind):
            kind = next(filter(_is_section, get_args(kind)), kind)
    return kind


def _known_keys(section: Sequence[int | str]) -> list[str]:
    return list(kind.model_fields) if _is_section(kind := _type_at(section)) else []


def _explain(error: ErrorDetails) -> str:
    variable = "GPUSLEUTH_" + "__".join(map(str, error["loc"])).upper()
    return _describe(error) + (f", set by {variable}" if variable in os.environ else "")


def _describe(error: ErrorDetails) -> str:
    location = error["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    if error["type"] == "extra_forbidden":
        if run_on := re.match(r"(.*?)[:= ]", key):  # the rest may be a password
            return f"{run_on[1]}: put a colon and a space after the key"
        close = difflib.get_close_matches(str(location[-1]), _known_keys(location[:-1]), n=1)
        return f"{key}: unknown key" + (f" (did you mean {close[0]}?)" if close else "")
    if error["type"] == "string_pattern_mismatch":
        if "@" in error["input"] or "password" in key:
            return f"{key}: not a valid value, and no place for a password"
        return f"{key}: {error['input']!r} is not a valid value"
    if error["type"] == "model_type":
        return f"{key}: expected keys below it, not a single value"
    return f"{key}: {error['msg'].removeprefix('Value error, ')}"


def load_config(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """`flags` maps dotted keys, such as `kafka.brokers`, to values; None means not given."""
    if path is None and os.environ.get(CONFIG_VARIABLE):
        path = Path(os.environ[CONFIG_VARIABLE])
    values = _merged(_read_file(path) if path else {}, _read_variables())
    for dotted, value in (flags or {}).items():
        if value is not None:
            values = _merged(values, _nested(dotted.split("."), value))
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = "; ".join(map(_explain, error.errors()))
        raise UserError(f"bad configuration: {problems}") from error
