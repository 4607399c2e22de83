"""Choose the generation of MMDetection that this process runs, and the copies that it imports.

MMDetection 2 and 3 share their import names, so a process gets one of them. A copy of the user's
wins if it is of that generation. Otherwise the one in odet's wheel goes on the search path.
"""

import re
import sys
from importlib import invalidate_caches, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from odet.diagnostics.findings import OdetError
from odet.diagnostics.packages import package_folder
from odet.diagnostics.user_code import BUNDLE
from odet.project.layout import own_copy, put_project_on_path

Generation = Literal[2, 3]
GENERATIONS: tuple[Generation, ...] = (2, 3)

PACKAGES: dict[Generation, dict[str, str]] = {
    2: {"mmdet": "2", "mmcv": "1"},
    3: {"mmdet": "3", "mmcv": "2", "mmengine": "0"},
}
"""The packages of each generation, with their major versions."""

_chosen: Generation | None = None


def generation() -> Generation:
    """The one that was chosen or imported, or else that of the project or the installation."""
    return _chosen or imported_generation() or default_generation()


def imported_generation() -> Generation | None:
    file = getattr(sys.modules.get("mmdet"), "__file__", None)
    return generation_of_package(Path(file).parent) if file else None


def default_generation() -> Generation:
    """For a config that could be of either."""
    return generation_of_package(own_copy("mmdet") or package_folder("mmdet")) or 2


def generation_of_package(mmdet: Path | None) -> Generation | None:
    major = (version_on_disk("mmdet", mmdet) or "").partition(".")[0]
    return next((one for one in GENERATIONS if PACKAGES[one]["mmdet"] == major), None)


def choose_generation(wanted: Generation | None, where: str) -> None:
    """Raise if this process or the project cannot run it. None leaves the choice to those two."""
    global _chosen
    running, own = imported_generation(), own_copy("mmdet")
    if wanted and running not in (None, wanted):
        raise OdetError(
            f"This is for MMDetection {wanted}, but this process has imported MMDetection "
            f"{running}. The two share their import names.",
            code="mixed-generations",
            where=where,
            remedy="Use a process of its own for each generation.",
        )
    if wanted and (of_project := generation_of_package(own)) not in (None, wanted):
        raise OdetError(
            f"This is for MMDetection {wanted}, but the project's own {own} is MMDetection "
            f"{of_project}.",
            code="mixed-generations",
            where=where,
            remedy=f"Use a config for MMDetection {of_project}, or run odet outside the project.",
        )
    _chosen = running or wanted


def put_frameworks_on_path() -> Generation:
    """Settle the generation. Spawned workers inherit the search path, and so get the same."""
    global _chosen
    _chosen = generation()
    put_project_on_path()
    for name, major in PACKAGES[_chosen].items():
        version = version_on_disk(name, folder := package_folder(name)) or major
        is_usable = folder is not None and version.partition(".")[0] == major
        if not (is_usable or own_copy(name) or name in sys.modules):
            sys.path.insert(0, str(bundled(name, _chosen).parent))
            invalidate_caches()
    put_project_on_path()  # The project's modules come first.
    return _chosen


def place_in_bundle(name: str, of: Generation) -> Path:
    """Where odet's wheel has a package. A submitted job has those of one generation only."""
    spec = find_spec(BUNDLE)
    folders = (spec and spec.submodule_search_locations) or [BUNDLE]
    places = [Path(folder, f"{name}-{PACKAGES[of][name]}", name) for folder in folders]
    return next(filter(Path.is_dir, places), places[0])


def bundled(name: str, of: Generation) -> Path:
    if (package := place_in_bundle(name, of)).is_dir():
        return package
    raise OdetError(
        f"{name} {PACKAGES[of][name]}.x is missing. It comes with odet's installation.",
        code="wrong-stack",
        where=name,
        remedy="Run `pip install -e .` in odet's folder.",
    )


def version_on_disk(name: str, folder: Path | None) -> str | None:
    """The version of the package in `folder`, without importing it."""
    if folder and (file := folder / "version.py").is_file():
        match = re.search(rb"""(?m)^__version__ = ['"](.+)['"]""", file.read_bytes())
        return match[1].decode() if match else None
    installed = metadata.distributions(name=name, path=[str(folder.parent)]) if folder else ()
    return next((one.version for one in installed), None)
