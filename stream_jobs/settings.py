"""The `stream` section of the configuration."""

from typing import Annotated

from pydantic import Field

from gpusleuth.schemas.settings import Section
from gpusleuth.schemas.vitals import Listen


class StreamSettings(Section):
    partitions: Annotated[int, Field(ge=1, le=10_000)] = 6
    """Of `telemetry`, `findings` and `checkpoints`, when they are created."""
    replication: Annotated[int, Field(ge=1, le=100)] | None = None
    """Of every topic, when it is created. By default 3, or the number of brokers if fewer."""
    retention_hours: Annotated[int, Field(ge=1, le=1_000_000)] = 72
    """Of the topics that are not compacted, when they are created."""

    checkpoint_seconds: Annotated[float, Field(gt=0, le=3600)] = 5
    """The least time between checkpoints. A large state is saved less often, down to once a minute,
    so that saving takes at most 1% of a core."""
    session_timeout_seconds: Annotated[float, Field(ge=1, le=1800)] = 20
    """How long a dead worker, or a dead `act`, keeps its partitions. Brokers refuse less than 6 by
    default."""

    listen: Listen | None = None
    """Where to serve metrics and health. Flag: `--listen`."""
    unhealthy_after_seconds: Annotated[float, Field(ge=1, le=86_400)] = 60
    """How long the work may stand still before `/healthz` fails."""
