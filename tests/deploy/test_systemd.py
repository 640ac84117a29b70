import re
import sys

import pytest

from tests.deploy.conftest import DEPLOY, run

FOLDER = DEPLOY / "systemd"


@pytest.mark.parametrize("part", ["ship", "stream", "act"])
def test_a_unit_verifies_and_its_config_is_valid(part, tmp_path, validated):
    text = (FOLDER / f"gpusleuth-{part}.service").read_text()
    (unit := tmp_path / "unit.service").write_text(text.replace("/opt/gpusleuth", sys.prefix))
    # It exits 0 for a misspelt key, and only complains.
    run("systemd-analyze", "verify", unit)
    assert unit.name not in run("sh", "-c", 'systemd-analyze verify "$0" 2>&1', unit)
    name = re.search(rf"gpusleuth {part} --config /etc/gpusleuth/(\S+)", text)[1]
    assert validated((FOLDER / name).read_text()).act.drain.dry_run


def test_the_scripts_pass_shellcheck():
    files = [file for file in DEPLOY.glob("*/*") if file.is_file()]
    scripts = [file for file in files if file.read_bytes().startswith(b"#!/bin/")]
    assert len(scripts) >= 3
    run("shellcheck", *scripts)
