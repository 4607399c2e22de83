"""Find the project's folders, and make its own `mmdet` and `mmcv` the ones that are imported."""

import importlib
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from odet.diagnostics.findings import OdetError, some_of
from odet.diagnostics.user_code import is_installed
from odet.project.search_path import AddedFolder, folders_added_by

FRAMEWORKS = ("mmengine", "mmcv", "mmdet")

# A folder that has one of these, and is no package, holds files to copy over a checkout.
_SUBPACKAGES = {
    "mmengine": ("runner", "hooks", "model"),
    "mmcv": ("runner", "cnn", "ops"),
    "mmdet": ("apis", "core", "datasets", "models"),
}
_SCRIPT_PATTERNS = ("train*.py", "tools/train*.py", "tools/*/train.py")

_more_folders: list[Path] = []
_first_folders: list[Path] = []
_added_by_scripts: list[AddedFolder] = []


def enter_project(file: Path | None, recorded: Iterable[Path] = ()) -> None:
    """Choose the project by a config or script, and by the folders that a run has recorded."""
    around = _project_around(file) if file else None
    recorded = [folder for folder in recorded if folder.is_dir()]
    # A run folder may have been put anywhere, so where it lies counts least.
    _first_folders[:] = [around] if around and not recorded else []
    _more_folders[:] = [*recorded, *filter(None, [around])]
    _added_by_scripts[:] = [
        added
        for folder in _own_folders()
        for script in _training_scripts(folder)
        for added in folders_added_by(script, folder)
        if not _is_public(added.path)
    ]


def project_folders() -> list[Path]:
    """Where the project's modules are imported from, in order."""
    return list(dict.fromkeys([*_own_folders(), *(added.path for added in _added_by_scripts)]))


def _own_folders() -> list[Path]:
    return list(dict.fromkeys([*_first_folders, Path.cwd(), *_more_folders]))


def _is_public(folder: Path) -> bool:
    """Such as /tmp, where anybody may put code."""
    return bool(folder.stat().st_mode & stat.S_ISVTX)


def _project_around(file: Path) -> Path | None:
    """The nearest folder above a file with a fork or a training script, within its repository."""
    if is_installed(str(file)):
        return None
    for folder in file.resolve().parents:
        if _is_public(folder):
            return None
        has_script = folder.name != "tools" and any(_training_scripts(folder))
        if (folder / "mmdet" / "__init__.py").is_file() or has_script:
            return folder
        if (folder / ".git").exists():
            return None
    return None


def project_scripts() -> list[Path]:
    """The project's training scripts."""
    return [script for folder in _own_folders() for script in _training_scripts(folder)]


def _training_scripts(folder: Path) -> Iterator[Path]:
    files = (file for pattern in _SCRIPT_PATTERNS for file in sorted(folder.glob(pattern)))
    # A config may have such a name too, but it takes no arguments.
    return (file for file in files if file.is_file() and b"argparse" in file.read_bytes())


def own_copy(name: str) -> Path | None:
    """The project's own `mmdet`, `mmcv` or `mmengine`, if it has one."""
    for package in (folder / name for folder in project_folders()):
        if (package / "__init__.py").is_file():
            return package
        if parts := [part for part in _SUBPACKAGES[name] if any((package / part).rglob("*.py"))]:
            raise OdetError(
                f"This folder has {some_of(parts)} but no __init__.py, so it is only a part of "
                f"{name}. The installed {name} would run without this code.",
                code="unusable-fork",
                where=str(package),
                remedy=f"Copy the project's files over a checkout of the {name} release that it "
                "was written for, and run odet there.",
            )
    return None


def put_project_on_path() -> None:
    """Spawned workers inherit the search path, and so import the same code."""
    forks = [package.parent for name in FRAMEWORKS if (package := own_copy(name))]
    inserted = [added.path for added in _added_by_scripts if added.comes_first]
    for folder in map(str, reversed([*forks, *_first_folders, Path.cwd(), *inserted])):
        if folder in sys.path:
            sys.path.remove(folder)
        sys.path.insert(0, folder)
    sys.path.extend(str(folder) for folder in project_folders() if str(folder) not in sys.path)
    importlib.invalidate_caches()


def require_own_copies_in_use() -> None:
    """Raise if this process has imported another copy than the project's."""
    for name in FRAMEWORKS:
        own, file = own_copy(name), getattr(sys.modules.get(name), "__file__", None)
        if own and file and not own.samefile(Path(file).parent):
            raise OdetError(
                f"The project has its own {name}, but this process has imported the one in "
                f"{Path(file).parent}.",
                code="unusable-fork",
                where=str(own),
                remedy=f"Start a new process in {own.parent}, for this project's configs alone.",
            )
