"""The programs that `.ci/tools` fetches."""

import shutil
from pathlib import Path

from tests.services import ServiceMissingError

FOLDER = Path(__file__).resolve().parents[2] / ".tools/bin"


def tool(name):
    if not (path := shutil.which(name, path=FOLDER) or shutil.which(name)):
        raise ServiceMissingError(f"{name} is missing; .ci/tools fetches it")
    return path
