"""The deployment files of a release: the chart, what goes beside it, and the images they name."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from release import ReleaseError
from release.archives import pack

CHART = Path("deploy/helm/gpusleuth")
# Their place in the bundle, and in the repository.
FOLDERS = {
    "dashboards": "deploy/grafana/dashboards",
    "prometheus": "deploy/prometheus",
    "slurm": "deploy/slurm",
    "systemd": "deploy/systemd",
}


def pack_chart(source: Path, version: str, folder: Path, epoch: int) -> Path:
    """As `helm package` would, whose bytes depend on Helm's version and on the time."""
    chart = _read(source / CHART / "Chart.yaml")
    for key in ("version", "appVersion"):
        if chart[key] != version:
            raise ReleaseError(f"the chart's {key} is {chart[key]}, and the package's {version}")
    archive = folder / f"{CHART.name}-{version}.tgz"
    pack(source / CHART, archive, epoch)
    return archive


def copy_folders(source: Path, bundle: Path) -> None:
    for name, origin in FOLDERS.items():
        shutil.copytree(source / origin, bundle / name)


def images(source: Path, version: str) -> list[str]:
    """Those that the chart runs, and those that Compose pulls."""
    values = _read(source / CHART / "values.yaml")
    own = {f"{part['image']['repository']}:{version}" for part in (values, values["ship"])}
    services = _read(source / "docker-compose.yml")["services"].values()
    built = {service.get("image") for service in services if "build" in service}
    return sorted(own | {service["image"] for service in services if "image" in service} - built)


def _read(path: Path) -> Any:
    return yaml.safe_load(path.read_text(encoding="utf-8"))
