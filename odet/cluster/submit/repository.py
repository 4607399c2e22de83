"""Ask git which files belong to a project, and which commit they come from."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from odet.findings import OdetError


def in_repository(folder: Path) -> bool:
    """Whether git has a say here. It has none in a folder that an outer repository ignores."""
    if (folder / ".git").exists():
        return True
    if not any((parent / ".git").exists() for parent in folder.parents):
        return False
    return not _git(folder, "check-ignore", ".", may_say_no=True)


def unignored(folder: Path) -> set[Path]:
    """The files that git tracks or would add, and their folders. A submodule is one entry."""
    files = _listed(folder, "--cached", "--others", "--exclude-standard")
    return files | {parent for file in files for parent in file.parents}


def commit(folder: Path) -> str | None:
    """None in a repository with no commit yet."""
    return _git(folder, "rev-parse", "--verify", "--quiet", "HEAD", may_say_no=True).strip() or None


def is_dirty(folder: Path, packed: Iterable[Path]) -> bool:
    """Whether the code differs from the commit. Untracked files count only if they are packed."""
    changed = _git(folder, "status", "--porcelain", "--untracked-files=no", ".")
    return bool(changed) or not _listed(folder, "--recurse-submodules").issuperset(packed)


def _listed(folder: Path, *which: str) -> set[Path]:
    return {folder / name for name in _git(folder, "ls-files", "-z", *which).split("\0") if name}


def _git(folder: Path, *arguments: str, may_say_no: bool = False) -> str:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments], cwd=folder, capture_output=True
        )
    except OSError as error:
        problem = error.strerror
    else:
        if done.returncode == 0 or (may_say_no and done.returncode == 1):
            return os.fsdecode(done.stdout)
        problem = os.fsdecode(done.stderr).strip()
    # Going on without git would send the very files that .gitignore keeps private.
    raise OdetError(
        f"This is a git repository, but git cannot tell what it ignores: {problem}",
        code="cannot-pack",
        where=str(folder),
        remedy="Make `git status` work here, or submit from a copy without .git.",
    )
