"""The `export` section of the configuration."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from gpusleuth.schemas.security import OptionalTls, Secret, is_http_url
from gpusleuth.schemas.settings import Section


def _base_url(url: str) -> str:
    # No message repeats the URL, since it may hold a password.
    if re.search(r"^[^/]*//[^/]*@|[?#]", url):
        raise ValueError("a password or a query in the URL is not supported; use export.headers")
    if not is_http_url(url):
        raise ValueError("give the URL of an OTLP/HTTP receiver, such as http://collector:4318")
    if re.search(r"/v1/(logs|metrics|traces)/?$", url):
        raise ValueError("leave out /v1/logs and /v1/metrics, which are appended")
    return url.rstrip("/")


class ExportSettings(Section):
    endpoint: Annotated[str, AfterValidator(_base_url)] | None = None
    """An OTLP/HTTP receiver; `/v1/logs` and `/v1/metrics` are appended. Flag: `--to`."""
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Secret] = Field(
        default_factory=dict
    )
    """Read anew for each request."""
    tls: OptionalTls = None
    """For a private authority, or a client certificate."""
    interval_seconds: Annotated[int, Field(ge=1, le=3600)] = 30
    """A series has one point in this time: its last value."""
