"""The `detect` section of the configuration."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from gpusleuth.schemas.settings import Section


class SiteSignature(Section):
    """A log message of the site's own."""

    pattern: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]
    """A new id, or a known one whose severity and action the message shares."""
    contains: Annotated[str, Field(min_length=3, max_length=200)]
    """Text that the line holds, in this case. Choose text that ordinary lines lack: it keeps the
    scan fast."""
    regex: Annotated[str, Field(max_length=1000)] | None = None
    """A Python regular expression that must match too; for `log: kernel`, from the start of the
    message. Groups named `rank`, `node` and `pci` say who is meant."""
    log: Literal["job", "kernel"] = "job"
    """Whose message it is."""
    fatal: bool = False
    """The job's message is a failure by itself. Otherwise it only explains a job that failed right
    after it."""
    summary: str | None = None
    """What the verdict says."""
    severity: Literal["info", "warning", "critical"] | None = None
    """Of a new pattern, `critical` by default."""
    action: str | None = None
    """What the verdict tells people to do."""
    drain: bool | None = None
    """The action takes the node out of service. Only for `log: kernel`, with a `regex`."""

    @field_validator("regex")
    @classmethod
    def _compiles(cls, regex: str | None) -> str | None:
        try:
            re.compile(regex or "", re.ASCII)
        except (re.error, ValueError, OverflowError) as error:
            raise ValueError(f"not a regular expression: {error}") from error
        return regex

    @model_validator(mode="after")
    def _only_machines_drain(self) -> Self:
        if self.drain and self.log == "job":
            raise ValueError("drain needs `log: kernel`, since a job can print anything")
        if self.drain and not self.regex:
            raise ValueError(
                "drain needs a regex for the message from its start, since the kernel's lines"
                " also quote names that users choose"
            )
        return self


class DetectSettings(Section):
    scheduler: Literal["auto", "slurm", "kubernetes"] = "auto"
    """Whose commands a verdict prints. `auto` chooses Kubernetes if the evidence names pods."""
    settle_seconds: PositiveFloat = 5
    """How long a failure must show no new signs before it is judged."""
    grace_seconds: PositiveFloat = 20
    """How long a shipper may send nothing before it is silent. Its jobs' verdicts wait
    meanwhile."""
    signatures: tuple[SiteSignature, ...] = ()
    """Your own log messages."""
