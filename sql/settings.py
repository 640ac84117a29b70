"""The `store` section of the configuration."""

import os
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import Field, field_validator, model_validator

from gpusleuth.schemas.security import OptionalTls, Secret
from gpusleuth.schemas.settings import Section, state_home


def demo_folder() -> Path:
    """The store of `gpusleuth demo --stay`, which readers find without configuration."""
    return state_home() / "demo"


def _check_url(location: str) -> None:
    # No message repeats the URL, since it may hold a password.
    try:
        url = urlsplit(location)
        complete = url.hostname and url.port != 0
    except ValueError:
        complete = False
    if not location.lower().startswith(("http://", "https://")):
        raise ValueError("a ClickHouse URL starts with http:// or https://")
    if not complete or url.query or url.fragment or url.path.strip("/"):
        raise ValueError(
            "expected http[s]://[USER:PASSWORD@]HOST[:PORT] and nothing after it; "
            "percent-encode / ? # in a password, and name the database in store.database"
        )


class StoreSettings(Section):
    location: Annotated[str | None, Field(repr=False)] = None
    """`http[s]://[USER:PASSWORD@]HOST[:PORT]`, or a folder for chDB. By default `gpusleuth/store`
    in `XDG_STATE_HOME` or `~/.local/state`. Flag: `--store`."""
    database: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,99}$")] = "gpusleuth"
    """The first worker creates it."""
    username: str | None = None
    """Goes before the one in the URL."""
    password: Secret | None = None
    """Likewise."""
    tls: OptionalTls = None
    """For a private authority, or a client certificate."""

    @model_validator(mode="after")
    def _tls_is_used(self) -> Self:
        if self.tls and (url := self.url) and url.scheme != "https":
            raise ValueError("tls needs a location that starts with https://")
        return self

    @field_validator("location", mode="before")
    @classmethod
    def _path_as_text(cls, location: object) -> object:
        return str(location.absolute()) if isinstance(location, Path) else location or None

    @field_validator("location")
    @classmethod
    def _url_or_folder(cls, location: str | None) -> str | None:
        if location is None:
            return None
        if "://" in location:
            _check_url(location)
        elif "/" not in location and location.partition(":")[2].rpartition(":")[2].isdigit():
            raise ValueError("put http:// before a server's address, or ./ before a folder")
        elif "\0" in location:
            raise ValueError("a folder's name cannot hold a NUL character")
        return location

    @field_validator("database")
    @classmethod
    def _not_reserved(cls, database: str) -> str:
        if database.lower() in ("system", "information_schema"):
            raise ValueError(f"{database} belongs to ClickHouse itself")
        return database

    @property
    def url(self) -> SplitResult | None:
        """The server, or None when the store is a folder."""
        return urlsplit(self.location) if self.location and "://" in self.location else None

    @property
    def folder(self) -> Path:
        """Where chDB keeps its files when there is no `url`."""
        if self.location is None:
            return state_home() / "store"
        return Path(os.path.expanduser(self.location)).absolute()  # noqa: PTH111 (never raises)

    @property
    def label(self) -> str:
        """The location for messages: without user or password."""
        if url := self.url:
            return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        return str(self.folder)
