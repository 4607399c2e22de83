"""Put an unmodified MMCV 1.x into odet's wheel.

PyPI has MMCV 1.x only as a source archive whose setup.py no longer runs, so it cannot be a
dependency. The copy goes under `odet_mmcv/`, where it shadows no MMCV of the user's.
"""

import ast
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from unearth import PackageFinder
from unearth.fetchers import PyPIClient

CARRIED = ("mmcv", "LICENSE", "LICENSES.md")


class BundleMMCV(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        source = fetch_mmcv(
            self.config["mmcv-version"], self.config["mmcv-sha256"], Path(self._scratch.name)
        )
        for name in CARRIED:
            build_data["force_include"][str(source / name)] = f"odet_mmcv/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def fetch_mmcv(version: str, sha256: str, folder: Path) -> Path:
    """Download, verify and unpack the source archive, without running any of it."""
    finder = package_finder(pip_settings())
    found = finder.find_best_match(f"mmcv=={version}").best
    if found is None:
        searched = ", ".join(source["url"] for source in finder.sources)
        raise RuntimeError(
            f"The source archive of mmcv {version} is not at: {searched}. Name an index that has "
            f"it in PIP_INDEX_URL, or a folder with mmcv-{version}.tar.gz in PIP_FIND_LINKS."
        )
    return finder.download_and_unpack(found.link, folder / "mmcv", hashes={"sha256": [sha256]})


def pip_settings() -> dict[str, str]:
    """What `pip install` would use, from its configuration files and the environment."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    entries = dict(line.split("=", 1) for line in listing.splitlines())
    return {
        key.removeprefix(scope): ast.literal_eval(value)
        for scope in ("global.", "install.", ":env:.")  # Weakest first.
        for key, value in entries.items()
        if key.startswith(scope)
    }


def package_finder(pip: dict[str, str]) -> PackageFinder:
    index = (
        os.environ.get("UV_DEFAULT_INDEX")
        or os.environ.get("UV_INDEX_URL")
        or pip.get("index-url", "https://pypi.org/simple/")
    )
    offline = pip.get("no-index", "").lower() in ("1", "true", "yes", "on")
    session = PyPIClient(
        trusted_hosts=pip.get("trusted-host", "").split(), verify=pip.get("cert", True), timeout=120
    )
    return PackageFinder(
        session=session,
        index_urls=[] if offline else [index, *pip.get("extra-index-url", "").split()],
        find_links=pip.get("find-links", "").split(),
        no_binary=["mmcv"],
    )
