"""`gpusleuth patterns`"""

import difflib
from typing import Annotated

import typer

from gpusleuth.cli.options import ConfigFile
from gpusleuth.schemas.errors import UserError


def patterns(
    pattern_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    config_file: ConfigFile = None,
) -> None:
    """List the failures that gpusleuth knows, or print one with its runbook."""
    from gpusleuth.config import load_config
    from gpusleuth.detectors.catalog import Catalog
    from gpusleuth.report.patterns import describe

    known = Catalog(load_config(config_file).detect).by_id
    if pattern_id is None:
        width = max(map(len, known))
        for name, pattern in sorted(known.items()):
            print(f"{name:{width}}  {pattern.severity:8}  {pattern.title}")
    elif pattern_id in known:
        print(describe(known[pattern_id]).removeprefix("## "), end="")
    else:
        close = difflib.get_close_matches(pattern_id, known, n=1)
        hint = f"did you mean {close[0]}?" if close else "`gpusleuth patterns` lists them"
        raise UserError(f"there is no pattern {pattern_id}; {hint}")
