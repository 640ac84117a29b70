"""The wheels that an installation needs, at the versions in constraints.txt."""

import platform
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import PackageMetadata, PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from release import ReleaseError

EXTRA = "server"
# RHEL 8's. Left to itself, pip would choose by the glibc of the machine that builds.
GLIBC_MINOR = 28
MACHINE = platform.machine()
TARGET = f"cp3{sys.version_info.minor}-manylinux_2_{GLIBC_MINOR}_{MACHINE}"


@dataclass(frozen=True)
class Wheel:
    path: Path
    metadata: PackageMetadata

    @classmethod
    def read(cls, path: Path) -> "Wheel":
        with zipfile.ZipFile(path) as archive:
            (info,) = (p for p in zipfile.Path(archive).iterdir() if p.name.endswith(".dist-info"))
            return cls(path, PathDistribution(info).metadata)

    @property
    def name(self) -> str:
        return canonicalize_name(self.metadata["Name"])

    @property
    def version(self) -> str:
        return self.metadata["Version"]

    def requirements(self, extra: str) -> list[Requirement]:
        declared = map(Requirement, self.metadata.get_all("Requires-Dist") or ())
        return [r for r in declared if r.marker is None or r.marker.evaluate({"extra": extra})]


def download(wheel: Path, constraints: Path, folder: Path) -> list[Wheel]:
    """Puts `wheel` and all that its server extra needs into `folder`."""
    # pip does not infer the older manylinux tags from a newer one.
    systems = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)] + ["manylinux2014"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    options = ["--only-binary=:all:", f"--constraint={constraints}", f"--dest={folder}"]
    options += [f"--platform={system}_{MACHINE}" for system in systems]
    subprocess.run([*pip, *options, f"{wheel}[{EXTRA}]"], check=True)
    wheels = [Wheel.read(path) for path in sorted(folder.iterdir())]
    require_pinned([(w.name, w.version) for w in wheels if w.path.name != wheel.name], constraints)
    return wheels


def require_pinned(packages: Iterable[tuple[str, str]], constraints: Path) -> None:
    """A package at any other version could differ in tomorrow's build."""
    lines = constraints.read_text(encoding="utf-8").splitlines()
    pins = {
        (canonicalize_name(name), version)
        for name, _, version in (line.partition("==") for line in lines)
    }
    if loose := [f"{name} {version}" for name, version in packages if (name, version) not in pins]:
        raise ReleaseError(
            f"the committed constraints.txt does not pin {', '.join(loose)}: "
            "run `make constraints install` and commit"
        )
