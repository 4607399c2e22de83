"""What a job needs from this machine, and whether it will still have that on a worker."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from odet.config.files import ZOO_PREFIX, has_prefix, locate, prefixed_folders
from odet.config.sections import Section, flatten
from odet.config.splits import locations, sources
from odet.diagnostics.findings import Finding, OdetError, some_of
from odet.flags import flags_on
from odet.project.layout import own_copy, project_folders
from odet.project.stack import running_stack
from odet.submit.selection import BUCKET_NAMES, Selection

_MOUNT = re.compile(r"/data/oss_bucket_\d+(/|$)")
# These settings are not paths from the working directory.
_PARTS_OF_PATHS = ("_suffix", "_subdir", "file_client_args")
_WEIGHTS_SETTINGS = ("load_from", "resume_from", "checkpoint", "pretrained", "ckpt")


def config_on_worker(name: str) -> str:
    """The config's name from the top of the archive."""
    if has_prefix(name):
        return name.replace("\\", "/")
    path = _absolute(locate(name))
    # The project itself may have been reached through a link.
    top = next((folder for folder in reversed(path.parents) if folder.samefile(".")), None)
    if top is None:
        raise _not_packed(path, "it is outside the working directory")
    return path.relative_to(top).as_posix()


def data_paths(root: Section) -> dict[str, Path]:
    """Where the config reads its data, by key."""
    paths = {}
    for split in ("train", "val", "test"):
        for source in sources(root, split):
            if source.get("file_client_args", {}).get("backend", "disk") != "disk":
                continue
            for name, value in locations(source).items():
                base = "" if name == "data_root" else source.get("data_root", "")
                listed = isinstance(value, list | tuple)
                for index, entry in enumerate(value if listed else [value]):
                    if isinstance(entry, str) and not name.endswith(_PARTS_OF_PATHS):
                        key = source.key_of(f"{name}.{index}" if listed else name)
                        paths[key] = Path(base, entry)
    return paths


def local_data(root: Section) -> set[Path]:
    """Every place on this machine that holds the config's data."""
    paths = [*data_paths(root).values(), root.get("data_root"), os.environ.get("MMDET_DATASETS")]
    return {Path(os.path.realpath(str(path))) for path in paths if path}


def require_configs(cfg: Any, project: Selection) -> None:
    """Refuse a config if the worker would lack its file or one of its bases."""
    # MMCV keeps the text of every file that it read, each under its absolute path.
    lines = (line for line in cfg.text.splitlines() if Path(line).is_absolute())
    files = [Path(line) for line in lines if Path(line).is_file()]
    for file in files:
        if re.search(f"['\"]{re.escape(file.as_posix())}['\"]", cfg.text):
            raise OdetError(
                "A config names this base by its absolute path, which a worker does not have.",
                code="not-packed",
                where=str(file),
                remedy=f"In _base_, give it relative to that config, or as {ZOO_PREFIX}FILE.",
            )
        named = (
            at for prefix, at in prefixed_folders().items() if prefix in cfg.filename + cfg.text
        )
        if not any(map(file.is_relative_to, named)):
            _require_packed(file, project)


def require_modules(names: Iterable[str], project: Selection) -> None:
    """Refuse a module of the project's that was imported here, but is not in the archive."""
    for name in sorted(names):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or os.sep)
        ours = name.partition(".")[0] == "odet"
        is_projects = any(map(file.is_relative_to, (project.root, *project_folders())))
        if is_projects and "site-packages" not in file.parts and not ours:
            _require_packed(file, project)


def require_forks(project: Selection) -> None:
    """Refuse a job that would run the image's MMDetection in place of the project's own."""
    for name, about in running_stack().items():
        if own_copy(name) or about.get("changed_files"):
            for module in [one for key, one in sys.modules.items() if key.startswith(f"{name}.")]:
                if (file := vars(module).get("__file__") or "").endswith(".py"):
                    _require_packed(Path(file), project)


def _require_packed(file: Path, project: Selection) -> None:
    if not file.is_relative_to(project.root):
        raise _not_packed(file, "it is outside the working directory")
    if file not in project.files:
        reason = f"it is left out under {project.why_absent(file)!r}"
        raise _not_packed(file.relative_to(project.root), reason)


def _not_packed(file: Path, reason: str) -> OdetError:
    return OdetError(
        f"The job needs this file, but {reason}.",
        code="not-packed",
        where=str(file),
        remedy="Put the file with the project's code, and submit from a folder above it. It must "
        "hold no access key, and git must not ignore it.",
    )


def check_paths(root: Section, run_folder: Path, project: Selection) -> Iterator[Finding]:
    """Warn of data, weights and results that are neither in the archive nor on the bucket."""
    weights = {
        key: Path(value)
        for key, value in flatten(root.values)
        if key.endswith(_WEIGHTS_SETTINGS) and isinstance(value, str) and os.path.lexists(value)
    }
    absent = {
        key: path
        for key, path in (data_paths(root) | weights).items()
        if not (_is_on_bucket(path) or _is_packed(path, project))
    }
    if absent:
        yield Finding(
            "off-bucket/submitted-path",
            "warning",
            some_of(absent, 2),
            f"Neither the archive nor the bucket has {some_of(dict.fromkeys(absent.values()))}.",
            "Upload it, and use a path under data/ or pretrained/, which link to the bucket.",
        )
    if not _is_on_bucket(run_folder):
        message = "The run folder is not on the bucket, so it is lost when the job ends."
        remedy = "Choose a --work-dir under work_dirs/."
        yield Finding("off-bucket/submitted-path", "warning", str(run_folder), message, remedy)


def _is_on_bucket(path: Path) -> bool:
    return path.as_posix().partition("/")[0] in BUCKET_NAMES or bool(_MOUNT.match(path.as_posix()))


def _is_packed(path: Path, project: Selection) -> bool:
    return not path.is_absolute() and (path == Path() or _absolute(path) in project.files)


def _absolute(path: Path) -> Path:
    """Without `..`, but with links left as they are, which is how MMCV and the archive see it."""
    return Path(os.path.normpath(path.absolute()))


def check_variables() -> Iterator[Finding]:
    """Warn of settings in this environment, which the job will not see."""
    if flags := flags_on():
        message = "The job does not get this environment, so it runs without these debug flags."
        remedy = "Unset the flags. To shorten the job, change the config with -o."
        yield Finding("local-variable", "warning", ", ".join(flags), message, remedy)
    if os.environ.get("MMDET_DATASETS"):
        message = "The job does not get this variable, so it reads its data where the config says."
        remedy = "If the bucket has the data elsewhere, pass -o data_root=data/FOLDER/."
        yield Finding("local-variable", "note", "MMDET_DATASETS", message, remedy)
