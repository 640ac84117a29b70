"""Replaces dist/ with the release of the last commit. docs/releases.md lists its files."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Literal

from build import BuildBackendException, ProjectBuilder
from pyproject_hooks import quiet_subprocess_runner

from release import ReleaseError, deployment, wheels
from release.archives import pack, write_checksums
from release.sbom import bill_of_materials

ROOT = Path(__file__).parents[1]


def git(*arguments: str) -> str:
    command = ["git", "-c", "core.autocrlf=false", "-C", str(ROOT), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def unpack(archive: Path, folder: Path) -> Path:
    folder.mkdir()
    options = ["--no-same-owner", "--no-same-permissions", "--strip-components=1"]
    subprocess.run(["tar", "-xf", archive, "-C", folder, *options], check=True)
    return folder


def build_package(source: Path, stem: str, work: Path, dist: Path, epoch: int) -> Path:
    """Writes the sdist, and returns the wheel built from it, which shows that it is complete."""
    wheels.require_pinned(
        [("setuptools", installed_version("setuptools"))], source / "constraints.txt"
    )

    def build(kind: Literal["sdist", "wheel"], tree: Path, folder: Path) -> Path:
        try:
            return Path(ProjectBuilder(tree, runner=quiet_subprocess_runner).build(kind, folder))
        except BuildBackendException as error:
            said = getattr(error.exception, "output", None) or b""
            raise ReleaseError(f"{error}\n{said[-2000:].decode(errors='replace')}") from error

    # setuptools honours SOURCE_DATE_EPOCH in a wheel, but leaves times and owners in an sdist.
    tree = unpack(build("sdist", source, work), work / stem)
    pack(tree, dist / f"{stem}.tar.gz", epoch)
    return build("wheel", tree, dist)


def build_release(work: Path) -> Path:
    epoch = int(git("log", "-1", "--no-show-signature", "--format=%ct"))
    os.environ["SOURCE_DATE_EPOCH"] = str(epoch)
    os.umask(0o022)  # a wheel records the modes of its files
    git("-c", "tar.umask=022", "archive", "--prefix=source/", f"--output={work}/source.tar", "HEAD")
    source = unpack(work / "source.tar", work / "source")
    project = tomllib.loads((source / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    name, version = project["name"], project["version"]
    stem = f"{name}-{version}"
    dist, bundle = work / "dist", work / f"{stem}-airgap"
    dist.mkdir()

    chart = deployment.pack_chart(source, version, dist, epoch)
    wheel = build_package(source, stem, work, dist, epoch)
    needed = wheels.download(wheel, source / "constraints.txt", bundle / "wheels")
    sbom = dist / f"{stem}.cdx.json"
    sbom.write_text(bill_of_materials(name, needed, epoch), encoding="utf-8")

    for path in (chart, sbom, source / "LICENSE"):
        shutil.copy(path, bundle)
    deployment.copy_folders(source, bundle)
    images = deployment.images(source, version)
    (bundle / "images.txt").write_text("\n".join(images) + "\n", encoding="utf-8")
    write_checksums(bundle)
    # Not gzipped: nearly all of it is wheels, which are compressed already.
    pack(bundle, dist / f"{bundle.name}-{wheels.TARGET}.tar", epoch)
    write_checksums(dist)
    return dist


def main() -> None:
    if git("status", "--porcelain", "--untracked-files=no"):
        print("Changes that are not committed are left out.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as work:
        built = build_release(Path(work))
        shutil.rmtree(ROOT / "dist", ignore_errors=True)
        shutil.move(built, ROOT)
    print((ROOT / "dist/SHA256SUMS").read_text(encoding="utf-8"), end="")


if __name__ == "__main__":
    try:
        main()
    except (ReleaseError, subprocess.CalledProcessError) as error:
        sys.exit(f"No release: {error}")
