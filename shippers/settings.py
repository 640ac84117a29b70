"""The `ship` section of the configuration."""

import glob
import os
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from gpusleuth.schemas.security import Secret
from gpusleuth.schemas.settings import Section, state_home
from gpusleuth.schemas.vitals import Listen

PLACEHOLDERS = {"job": str, "node": str, "rank": int, "attempt": int}


def _absolute_pattern(pattern: str) -> str:
    if not pattern.strip() or "\0" in pattern:
        raise ValueError(f"{pattern!r} is not a path")
    for name in re.findall(r"\{([^{}]*)\}", pattern):
        if name not in PLACEHOLDERS:
            known = ", ".join(f"{{{known}}}" for known in PLACEHOLDERS)
            raise ValueError(f"{{{name}}} is not a placeholder; use {known}")
    path = os.path.expanduser(pattern)  # noqa: PTH111 - pathlib raises for an unknown user
    if not path.startswith("/"):
        path = f"{glob.escape(str(Path.cwd()))}/{path}"
    return "/" + os.path.normpath(path).lstrip("/")


PathPattern = Annotated[str, AfterValidator(_absolute_pattern)]


class LogEntry(Section):
    path: PathPattern
    """A pattern."""
    machine: bool = False
    """The machine's own log, which no job can write to: its lines may get the node drained."""

    @model_validator(mode="before")
    @classmethod
    def _from_pattern(cls, entry: Any) -> Any:
        return {"path": entry} if isinstance(entry, str) else entry


def _plain_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise ValueError("a user name or password in a URL is not supported")
    if not parts.hostname or parts.port == 0 or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("give a URL such as http://localhost:8000/metrics")
    return url


class ScrapeEntry(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^\s/]+"), AfterValidator(_plain_url)]
    """Of a Prometheus exporter or an inference server."""
    job: str | None = None
    """The job that a server's metrics belong to, where its process can't be found by its port."""
    machine: bool = False
    """A GPU exporter of the machine's own, at a port that no job can take: it may get the node
    drained."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, entry: Any) -> Any:
        return {"url": entry} if isinstance(entry, str) else entry


class OtlpSettings(Section):
    listen: Listen = "4318"
    """Where to accept them."""
    machine_token: Secret | None = None
    """A request that bears it speaks for the machine: its GPU readings may get the node drained."""

    @model_validator(mode="before")
    @classmethod
    def _from_address(cls, value: Any) -> Any:
        return {"listen": value} if isinstance(value, str | int) else value


class ShipSettings(Section):
    node: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,252}$")] = Field(
        default_factory=lambda: socket.gethostname().partition(".")[0]
    )
    """The name that the scheduler uses. By default the short host name. Flag: `--node`."""
    logs: list[LogEntry] = Field(default_factory=list)
    """Files to follow. A pattern alone will do. Flag: `--log`."""
    dumps: list[PathPattern] = Field(default_factory=list)
    """Patterns of Flight Recorder dumps. Flag: `--dumps`."""
    kernel_log: bool = True
    """Reads `/dev/kmsg`. Flag: `--no-kernel-log`."""
    journal: bool = True
    """Runs `journalctl --follow` for this boot. Flag: `--no-journal`."""
    ranks: bool = True
    """Watches this node's ranks, for live hangs. Flag: `--no-ranks`."""
    probes: Literal["auto", "multi", "perf", "off"] = "auto"
    """The eBPF probes. `multi` and `perf` force a kind of uprobe, which `auto` chooses by the
    kernel. Flag: `--no-probes`."""
    exact: bool = False
    """Counts every call, where launches are otherwise sampled."""
    gpus: bool = True
    """Samples NVML. Flag: `--no-gpus`."""
    host: bool = True
    """Samples the host, cgroups, InfiniBand and PCIe. Flag: `--no-host`."""
    annotations: bool = True
    """Reads programs' marks and NVTX ranges."""
    scrape: list[ScrapeEntry] = Field(default_factory=list)
    """Metrics to fetch. A URL alone will do. Flag: `--scrape`."""
    kubernetes: bool = False
    """Follows this node's pods."""
    otlp: OtlpSettings | None = None
    """Accepts OTLP logs and metrics. An address alone will do. Flag: `--otlp`."""
    listen: Listen | None = None
    """Where to serve metrics and health. Flag: `--listen`."""
    spool_mb: Annotated[int, Field(ge=0, le=65_536)] = 256
    """The most that the spool holds. 0 turns it off."""
    state_dir: Path | None = None
    """Keep it on a local disk. By default `gpusleuth/ship/NODE` in `XDG_STATE_HOME` or
    `~/.local/state`. Flag: `--state-dir`."""
    tick_seconds: Annotated[float, Field(ge=0.05, le=10)] = 1.0
    """The time between batches."""

    @field_validator("probes", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        """YAML reads a bare `off` as false."""
        return {False: "off", True: "auto"}[value] if isinstance(value, bool) else value

    @field_validator("otlp", mode="before")
    @classmethod
    def _otlp_from_switch(cls, value: Any) -> Any:
        return {"true": {}, "false": None}.get(str(value).lower(), value)

    def state_folder(self) -> Path:
        # Named after the node, since nodes often share one home folder.
        return (self.state_dir or state_home() / "ship" / self.node).expanduser()
