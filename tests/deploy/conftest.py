import shutil
import subprocess
from pathlib import Path

import pytest

from gpusleuth.config import load_config
from tests.cluster.conftest import kubernetes_api, start_tool  # noqa: F401
from tests.conftest import skipped_when_missing
from tests.services.processes import environment
from tests.services.tools import tool

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def run(name, *arguments, refused=False, cwd=ROOT, env=None):
    """Its standard output, or its complaint if it is to be `refused`."""
    with skipped_when_missing():
        command = [tool(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment(env))
    assert bool(done.returncode) == refused, done.stdout + done.stderr
    return done.stderr if refused else done.stdout


@pytest.fixture
def validated(run_gpusleuth, tmp_path, monkeypatch):
    """Passes a config's text and variables through `gpusleuth validate`, and gives the Config."""

    def validate(text, variables=None):
        (file := tmp_path / "validated.yaml").write_text(text)
        with monkeypatch.context() as patch:
            for name, value in (variables or {}).items():
                if name.startswith("GPUSLEUTH_"):
                    patch.setenv(name, value)
            done = run_gpusleuth("validate", file)
            assert done.returncode == 0, done.stderr
            return load_config(file)

    return validate


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The Compose files, with new passwords, away from the developer's own."""
    folder = tmp_path_factory.mktemp("checkout")
    for file in ROOT.glob("docker-compose*.yml"):
        shutil.copy(file, folder)
    for name in ("deploy", "gpusleuth"):
        (folder / name).symlink_to(ROOT / name)
    run("sh", "deploy/compose/passwords", cwd=folder)
    return folder
