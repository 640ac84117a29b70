"""The catalog's command and page, and the examples of docs/extending.md as they are written."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from gpusleuth.detectors.catalog import built_in_patterns
from gpusleuth.report.patterns import as_page
from tests.engine.lines import all_but, inits, kernel, steps, timeouts, traceback

DOCS = Path(__file__).parents[2] / "docs"
RUN = inits() + steps()


def example(language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / "extending.md").read_text(), re.S)[1]


@pytest.fixture
def first_verdict(run_gpusleuth):
    def run(lines, *flags, env=None):
        ran = run_gpusleuth("diagnose", "-", "--json", *flags, input="\n".join(lines), env=env)
        return next(iter(json.loads(ran.stdout)["verdicts"]), None)

    return run


def install_plugin(folder, source):
    """As pip leaves it."""
    [(group, entries)] = tomllib.loads(example("toml"))["project"]["entry-points"].items()
    [(name, target)] = entries.items()
    (folder / "site_checks.py").write_text(source)
    (info := folder / "site_checks-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: site-checks\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    return {"PYTHONPATH": folder}


def test_the_page_is_current():
    assert (DOCS / "patterns.md").read_text() == as_page(), "run `make docs`"


def test_every_pattern_has_a_runbook_and_a_rule():
    for pattern in built_in_patterns():
        assert pattern.runbook.startswith("1. ")
        assert pattern.explain or pattern.find_faults


def test_the_command(run_gpusleuth):
    assert len(run_gpusleuth("patterns").stdout.splitlines()) == len(built_in_patterns())
    assert "kubectl drain NODE" in run_gpusleuth("patterns", "gpu_off_bus").stdout
    assert "did you mean nccl_hang?" in run_gpusleuth("patterns", "ncl_hang").stderr


def test_signatures_from_the_config(tmp_path, first_verdict):
    (config := tmp_path / "c.yaml").write_text(example("yaml"))
    refused = traceback("RuntimeError: FLEXlm error: -15", 3)
    verdict = first_verdict(RUN + refused, "-c", config)
    assert (verdict["pattern"], verdict["culprits"][0]["rank"]) == ("license_server", 3)
    assert first_verdict(["FLEXlm error: -15, retrying", *RUN], "-c", config) is None
    verdict = first_verdict(kernel("cn2", "bmc: leak sensor tripped"), "-c", config)
    assert verdict["pattern"] == "coolant_leak"
    assert "NodeName=cn2" in verdict["action"]["command"]


def test_another_spelling_of_a_known_pattern(first_verdict):
    entry = {"pattern": "cuda_oom", "contains": "arena exhausted", "fatal": True}
    env = {"GPUSLEUTH_DETECT__SIGNATURES": json.dumps([entry])}
    verdict = first_verdict([*RUN, "[rank2]: arena exhausted"], env=env)
    assert (verdict["pattern"], verdict["action"]["kind"]) == ("cuda_oom", "fix_job")


def test_a_programs_name_in_a_kernel_line_drains_nothing(tmp_path, first_verdict, run_gpusleuth):
    crash = "a.out[7]: segfault at 0 ip 0 sp 0 error 4 in bmc: leak sensor tripped[5500+1000]"
    (config := tmp_path / "c.yaml").write_text(example("yaml"))
    assert first_verdict(kernel("cn2", crash), "-c", config) is None

    entry = {"pattern": "gpu_fault", "contains": "leak sensor tripped", "log": "kernel"}
    env = {"GPUSLEUTH_DETECT__SIGNATURES": json.dumps([entry])}
    action = first_verdict(kernel("cn2", crash), env=env)["action"]
    assert (action["kind"], action["drain"]) == ("inspect_node", False)
    env = {"GPUSLEUTH_DETECT__SIGNATURES": json.dumps([entry | {"drain": True}])}
    assert "drain needs a regex" in run_gpusleuth("patterns", env=env).stderr


@pytest.mark.parametrize(("key", "value"), [("regex", "("), ("drain", True), ("contain", "x")])
def test_a_bad_signature_names_its_key(tmp_path, run_gpusleuth, key, value):
    entry = {"pattern": "a", "contains": "abc", key: value}
    (config := tmp_path / "c.yaml").write_text(json.dumps({"detect": {"signatures": [entry]}}))
    error = run_gpusleuth("validate", config).stderr
    assert "detect.signatures[0]" in error
    assert key in error


def test_a_detector_from_another_package(tmp_path, first_verdict):
    env = install_plugin(tmp_path, example("python"))
    log = RUN + ["[rank4]: featurestore: retrying fs-1:443"] * 3 + timeouts(all_but(4))
    verdict = first_verdict(log, env=env)
    assert verdict["pattern"] == "feature_store_down"
    assert "fs-1:443" in verdict["summary"]


@pytest.mark.parametrize(
    "source", ["import absent", "PATTERN = 1", example("python").replace("< 3", "< 1 / 0")]
)
def test_a_broken_plugin_is_named(tmp_path, run_gpusleuth, source):
    ran = run_gpusleuth("diagnose", "-", input="\n".join(RUN), env=install_plugin(tmp_path, source))
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)
    assert "site_checks:PATTERN" in ran.stderr
