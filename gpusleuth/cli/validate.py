"""`gpusleuth validate`"""

from pathlib import Path
from typing import Annotated

import typer

from gpusleuth.schemas.errors import UserError


def validate(
    file: Annotated[Path, typer.Argument(envvar="GPUSLEUTH_CONFIG", help="The YAML config.")],
) -> None:
    """Check a config file, together with the GPUSLEUTH_* variables that are set."""
    from gpusleuth.config import load_config
    from gpusleuth.report.text import printable

    config = load_config(file)
    if config.detect.grace_seconds < 2 * config.ship.tick_seconds:
        raise UserError(
            "detect.grace_seconds must be twice ship.tick_seconds or more, or nodes look silent"
        )
    if any(route.patterns for route in config.act.routes):
        from gpusleuth.act.routes import misspelt_pattern

        if problem := misspelt_pattern(config.act, config.detect):
            raise UserError(problem)
    print(printable(f"{file} is valid."))
