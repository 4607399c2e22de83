"""Put unmodified copies of both generations of MMDetection and MMCV into odet's wheel.

They cannot be dependencies. The generations share their import names, MMCV 1.x has a setup.py that
no longer runs, and pip would replace a working copy of the user's. Each goes into a folder of its
own below `odet_frameworks/`, where it shadows nothing.
"""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PIP_NAMES = {
    "UV_INDEX_URL": "PIP_INDEX_URL",
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_INDEX": "PIP_EXTRA_INDEX_URL",
    "UV_FIND_LINKS": "PIP_FIND_LINKS",
    "UV_INSECURE_HOST": "PIP_TRUSTED_HOST",
}
"""uv's variables, the weaker first, each with pip's name for it."""


class BundleFrameworks(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        releases = self.config["releases"]
        with ThreadPoolExecutor() as pool:
            sources = list(pool.map(self._fetch, releases, releases.values()))
        for name, source in zip(releases, sources, strict=True):
            licences = [*source.glob("LICENSE*"), *source.glob("*.dist-info/LICENSE*")]
            for path in (source / name.partition("-")[0], *licences):
                build_data["force_include"][str(path)] = f"odet_frameworks/{name}/{path.name}"

    def _fetch(self, name: str, release: dict[str, str]) -> Path:
        (folder := Path(self._scratch.name, name)).mkdir()
        return fetch(release["requirement"], release["sha256"], folder)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def fetch(requirement: str, sha256: str, folder: Path) -> Path:
    """Have pip download and verify a release, with the user's indexes and credentials.

    Returns the folder of its unpacked files. pip fails to build MMCV's source archive, which does
    not matter: `--no-clean` leaves the files.
    """
    (wanted := folder / "wanted.txt").write_text(f"{requirement} --hash=sha256:{sha256}")
    flags = ("--no-deps", "--no-binary=mmcv", "--no-build-isolation", "--no-clean", "--no-input")
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "download", *flags, "--dest", folder, "-r", wanted],
        env=os.environ | uv_settings() | {"TMPDIR": str(folder), "PIP_REQUIRE_VIRTUALENV": "0"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "unpacked")
        return folder / "unpacked"
    for licences in folder.glob("pip-download-*/*/LICENSES.md"):
        return licences.parent
    output = re.sub(r"://[^/@\s]+@", "://****@", pip.stdout + pip.stderr)
    raise RuntimeError(
        f"pip could not fetch {requirement}. Name an index that has it in PIP_INDEX_URL, or a "
        f"folder with its file in PIP_FIND_LINKS.\n{output}"
    )


def uv_settings() -> dict[str, str]:
    """uv separates some lists by commas, and may put `NAME=` before an index."""
    return {
        pip_name: re.sub(r"(^|(?<= ))[\w-]+=", "", value.replace(",", " "))
        for name, pip_name in PIP_NAMES.items()
        if (value := os.environ.get(name))
    }
