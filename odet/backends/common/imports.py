"""Import the frameworks, after checking their versions."""

import importlib
import logging
import sys
from pathlib import Path

from odet import ops
from odet.backends.common import collectives, extensions, old_libraries
from odet.backends.common.old_libraries import pass_for_mmpycocotools
from odet.backends.common.slow_imports import slow_imports_deferred
from odet.diagnostics.findings import OdetError
from odet.diagnostics.packages import package_folder
from odet.diagnostics.releases import changed_files
from odet.diagnostics.tracebacks import blamed_frame, describe, place_of_crash
from odet.diagnostics.user_code import is_user_file
from odet.project.generation import (
    PACKAGES,
    Generation,
    choose_generation,
    generation,
    put_frameworks_on_path,
    version_on_disk,
)
from odet.project.layout import own_copy
from odet.project.sources import missing_packages

_OLDEST_INSTALLED = {("mmcv", "1"): "1.7"}


def prepare(of: Generation) -> None:
    """The frameworks themselves may need these patches in order to load, if they are forks."""
    choose_generation(of, f"odet.backends.mmdet{of}")
    put_frameworks_on_path()
    for patches in (old_libraries, extensions, collectives):
        patches.install()


def import_mmcv() -> None:
    # MMCV imports torch's extension builder, which warns of a missing GPU. Nothing gets built.
    builder_log = logging.getLogger("torch.utils.cpp_extension")
    builder_log.disabled = True
    try:
        import_checked("mmcv")
        importlib.import_module("torch.utils.cpp_extension")
    finally:
        builder_log.disabled = False
    extensions.install_compiler_fallback()
    ops.install()


def import_mmdet(*parts: str) -> None:
    """`parts` are the modules that fill the registries."""
    if folder := package_folder("mmdet"):
        pass_for_mmpycocotools(folder)
    with slow_imports_deferred():
        import_checked("mmdet", *parts)


def import_checked(name: str, *parts: str) -> None:
    folder = package_folder(name)
    # One of the other generation fails while importing, so the version is checked first.
    if version := version_on_disk(name, folder):
        _require_series(name, version)
    try:
        module = importlib.import_module(name)
        for part in parts:
            importlib.import_module(f"{name}.{part}")
    except OdetError:
        raise
    except Exception as error:
        raise _import_failure(name, folder, error) from error
    _require_series(name, module.__version__)


def _require_series(name: str, version: str) -> None:
    own = own_copy(name)
    # The project's own MMCV must run, whatever its age. An installed one can simply be removed.
    series = PACKAGES[generation()][name] if own else _series(name)
    if version.startswith(f"{series}."):
        return
    if own:
        message = f"This needs {name} {series}.x, but the project's own is {version}."
        remedy = "Use the project's own scripts, in the environment that its README describes."
        raise OdetError(message, code="unusable-fork", where=str(own), remedy=remedy)
    raise _wrong_stack(name, f"this environment has {name} {version}.")


def _import_failure(name: str, folder: Path | None, error: Exception) -> OdetError:
    if getattr(error, "name", None) == "cv2":
        return _without_opencv(error)
    if getattr(error, "name", None) == "mmdet.version" and (own := own_copy(name)):
        return _without_version_file(own)
    if isinstance(error, ModuleNotFoundError) and folder:
        files = changed_files(folder) if name == "mmdet" else []
        if finding := missing_packages(error, (one for one in files if one.name == "__init__.py")):
            return OdetError.of(finding)
    if not (own_copy(name) or is_user_file(blamed_frame(error).filename)):
        return _wrong_stack(name, f"the one here fails to import: {error}")
    return OdetError(
        f"The project's {name} fails to import: {describe(error)}",
        code="unusable-fork",
        where=place_of_crash(error),
        remedy=f"Mend it there. odet never runs another {name} in its place.",
    )


def _without_version_file(own: Path) -> OdetError:
    message = "The project's mmdet has no version.py. In early releases, setup.py writes that file."
    remedy = "Write it by hand, with `__version__` and `short_version` as in mmdet/VERSION."
    if (own / "ops" / "nms" / "nms_wrapper.py").is_file():
        message = "The project's mmdet is older than 2.3, and compiles operators of its own."
        remedy = "Use the project's own scripts, in the environment that its README describes."
    return OdetError(message, code="unusable-fork", where=str(own), remedy=remedy)


def _series(name: str) -> str:
    major = PACKAGES[generation()][name]
    return _OLDEST_INSTALLED.get((name, major), major)


def _wrong_stack(name: str, problem: str) -> OdetError:
    return OdetError(
        f"odet needs {name} {_series(name)}.x, but {problem}",
        code="wrong-stack",
        where=str(package_folder(name) or name),
        remedy=f"Install odet in a fresh virtual environment, or uninstall that {name}: odet "
        "carries its own copy.",
    )


def _without_opencv(error: Exception) -> OdetError:
    return OdetError(
        f"OpenCV fails to import: {error}. Another package may have installed its desktop build.",
        code="wrong-stack",
        where="cv2",
        remedy="Run `pip install --force-reinstall --no-deps opencv-python-headless`.",
    )


def import_todd() -> None:
    """Import todd, which closes the root logger's handlers and writes colour codes to pipes.

    Early releases have no `loggers`, and do neither. They are left for the project to import.
    """
    if not any((package_folder("todd") or Path("todd")).glob("loggers*")):
        return
    root = logging.getLogger()
    users_handlers, root.handlers = root.handlers, []
    try:
        from todd.loggers import logger
    finally:
        root.handlers = users_handlers
    if not sys.stderr.isatty():
        for handler in logger.handlers:
            handler.setFormatter(logging.Formatter("%(name)s %(levelname)s: %(message)s"))
