"""The parts of `make release`. .ci/check-release runs the whole."""

import json
import os
import tarfile
import zipfile

import pytest

from release import ReleaseError, deployment
from release.archives import pack, sha256
from release.sbom import bill_of_materials
from release.wheels import Wheel, require_pinned

EPOCH = 1_700_000_000


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def wheel(folder, name, *fields):
    path = folder / f"{name}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        lines = ["Metadata-Version: 2.4", f"Name: {name}", "Version: 1.0", *fields]
        archive.writestr(f"{name}-1.0.dist-info/METADATA", "\n".join(lines))
    return Wheel.read(path)


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_an_archive_keeps_no_trace_of_who_made_it_or_when(tmp_path, suffix):
    for maker, mode, time in (("a", 0o775, 1), ("b", 0o700, 2)):
        top = write(tmp_path / maker / "top", {"run": "x"})
        (top / "run").chmod(mode)
        os.utime(top / "run", (time, time))
        if os.geteuid() == 0:
            os.chown(top / "run", time, time)
        pack(top, tmp_path / f"{maker}{suffix}", EPOCH)
    assert sha256(tmp_path / f"a{suffix}") == sha256(tmp_path / f"b{suffix}")
    with tarfile.open(tmp_path / f"a{suffix}") as tar:
        assert [(m.name, m.mode, m.mtime) for m in tar] == [("top/run", 0o755, EPOCH)]


def test_the_chart_holds_what_its_links_lead_to(tmp_path):
    chart = write(
        tmp_path / deployment.CHART, {"Chart.yaml": "{version: 1.2.3, appVersion: 1.2.3}"}
    )
    (chart / "dashboards").symlink_to(write(tmp_path / "boards", {"job.json": "{}"}))
    with tarfile.open(deployment.pack_chart(tmp_path, "1.2.3", tmp_path, EPOCH)) as tar:
        assert tar.extractfile("gpusleuth/dashboards/job.json").read() == b"{}"

    with pytest.raises(ReleaseError, match=r"version is 1\.2\.3"):
        deployment.pack_chart(tmp_path, "1.2.4", tmp_path, EPOCH)

    (chart / "rules.yaml").symlink_to("moved.yaml")
    with pytest.raises(FileNotFoundError):
        deployment.pack_chart(tmp_path, "1.2.3", tmp_path, EPOCH)


def test_images_are_the_charts_and_those_that_compose_pulls(tmp_path):
    values = "{image: {repository: server}, ship: {image: {repository: ship}}}"
    services = "{a: {image: 'kafka:4'}, b: {build: ., image: own}, c: {image: own}, d: {build: .}}"
    write(tmp_path / deployment.CHART, {"values.yaml": values})
    write(tmp_path, {"docker-compose.yml": f"services: {services}"})
    assert deployment.images(tmp_path, "1.0") == ["kafka:4", "server:1.0", "ship:1.0"]


@pytest.mark.parametrize("loose", [("other", "1.0"), ("py-yaml", "6.1")])
def test_a_package_without_its_pin_stops_the_release(tmp_path, loose):
    constraints = write(tmp_path, {"pins": "# pins\nPy_YAML==6.0\n"}) / "pins"
    require_pinned([("py-yaml", "6.0")], constraints)
    with pytest.raises(ReleaseError, match=" ".join(loose)):
        require_pinned([loose], constraints)


def test_the_sbom_follows_extras_and_markers(tmp_path):
    wheels = [
        wheel(
            tmp_path,
            "app",
            "Requires-Dist: Base_Lib",
            "Requires-Dist: broker[zip]; extra == 'server'",
            "Requires-Dist: pytest; extra == 'dev'",
            "Requires-Dist: old; python_version < '3'",
        ),
        wheel(tmp_path, "base_lib", "License-Expression: MIT OR Apache-2.0"),
        wheel(tmp_path, "broker", "Requires-Dist: codec; extra == 'zip'", "License: MIT"),
        wheel(tmp_path, "codec", "Requires-Dist: broker", "Classifier: License :: Freeware"),
    ]
    text = bill_of_materials("app", wheels, EPOCH)
    assert text == bill_of_materials("app", wheels, EPOCH)
    sbom = json.loads(text)
    assert {c["purl"]: (c["scope"], c["licenses"]) for c in sbom["components"]} == {
        "pkg:pypi/base-lib@1.0": ("required", [{"expression": "MIT OR Apache-2.0"}]),
        "pkg:pypi/broker@1.0": ("optional", [{"license": {"id": "MIT"}}]),
        "pkg:pypi/codec@1.0": ("optional", [{"license": {"name": "Freeware"}}]),
    }
    assert {d["ref"]: d.get("dependsOn") for d in sbom["dependencies"]} == {
        "app==1.0": ["base-lib==1.0", "broker==1.0"],
        "base-lib==1.0": None,
        "broker==1.0": ["codec==1.0"],
        "codec==1.0": ["broker==1.0"],
    }
    assert sbom["metadata"]["component"]["hashes"][0]["content"] == sha256(wheels[0].path)
