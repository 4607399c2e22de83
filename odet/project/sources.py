"""Read the project's source without running it: what it imports, registers and compiles."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from odet.diagnostics.findings import Finding
from odet.diagnostics.tracebacks import frames_of
from odet.diagnostics.user_code import is_installed, is_user_file, place
from odet.folders import walk
from odet.project.layout import project_folders, project_scripts
from odet.project.syntax import parsed, run_on_import

REPLACEMENTS = {
    "apex": "odet.ops.apex",
    "apex.amp": "odet.ops.apex.amp",
    "MultiScaleDeformableAttention": "odet.ops.deformable_detr",
}
"""The compiled packages for which odet has a replacement, each with its module."""

_NO_CODE = ("data", "work_dirs", "pretrained", "build", "site-packages")
_MOST_FOLDERS = 3000  # The working directory may be a home folder.
_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
# The packages that pip knows by another name. PyPI's `todd` is an unrelated program.
_DISTRIBUTIONS = {
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "todd": "todd-ai",
    "yaml": "pyyaml",
    "mmseg": '"mmsegmentation<1"',
    "mmcls": '"mmcls<1"',
    "mmrotate": '"mmrotate<1"',
}


class Source:
    """One Python file."""

    def __init__(self, file: Path) -> None:
        self.file, self.tree = file, parsed(file)

    @cached_property
    def module_name(self) -> str | None:
        for folder in project_folders():
            if self.file.is_relative_to(folder):
                parts = self.file.relative_to(folder).with_suffix("").parts
                if all(map(str.isidentifier, parts)):
                    return ".".join(parts).removesuffix(".__init__")
        return None

    @cached_property
    def registered_names(self) -> dict[str, int]:
        """The names that importing it puts into registries, each with its line."""
        names: dict[str, int] = {}
        for node in run_on_import(self.tree):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                for decorator in filter(_is_registration, node.decorator_list):
                    names |= dict.fromkeys(_given_names(decorator) or [node.name], node.lineno)
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                inner = call.func if isinstance(call.func, ast.Call) else call
                if _is_registration(inner):
                    given = (*call.args, *(word.value for word in call.keywords))
                    classes = [one.id for one in given if isinstance(one, ast.Name)]
                    names |= dict.fromkeys(_given_names(inner) or classes, node.lineno)
        return names

    @property
    def functions(self) -> dict[str, int]:
        return {one.name: one.lineno for one in self.tree.body if isinstance(one, ast.FunctionDef)}

    @property
    def is_script(self) -> bool:
        """Whether importing it would parse a command line or call its `main`."""
        simple = (one for one in self.tree.body if isinstance(one, ast.Expr | ast.Assign))
        calls = (node for one in simple for node in ast.walk(one) if isinstance(node, ast.Call))
        starters = {"parse_args", "parse_known_args", "main", "train", "train_detector"}
        return any(_last_name(call.func) in starters for call in calls)

    def is_guarded(self, line: int) -> bool:
        """Whether the line is in a `try` that would catch a failed import."""
        blocks = (node for node in ast.walk(self.tree) if isinstance(node, ast.Try))
        return any(
            block.lineno <= line <= (block.body[-1].end_lineno or 0)
            and any(map(_catches_import_errors, block.handlers))
            for block in blocks
        )

    def imports(self, *, certain: bool) -> Iterator[tuple[list[Path], str, int]]:
        """Each import on loading: the folders that it starts from, its dotted name and its line."""
        for node in self.tree.body if certain else run_on_import(self.tree):
            if isinstance(node, ast.Import):
                yield from ((project_folders(), one.name, node.lineno) for one in node.names)
            elif isinstance(node, ast.ImportFrom):
                starts = list(self.file.parents[node.level - 1 : node.level])
                for one in node.names:  # It may name a module.
                    name = f"{node.module}.{one.name}" if node.module else one.name
                    yield starts if node.level else project_folders(), name, node.lineno

    @cached_property
    def extensions(self) -> set[str]:
        """The last names of the compiled modules that a `setup.py` declares."""
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        declared = (call for call in calls if "ext" in _last_name(call.func).lower())
        return {name.rpartition(".")[2] for call in declared for name in _given_names(call)}


def source_of(file: Path) -> Source:
    return _source_of(file, file.stat().st_mtime_ns)


@cache
def _source_of(file: Path, modified: int) -> Source:
    return Source(file)


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_registration(node: ast.expr) -> bool:
    return _last_name(node.func if isinstance(node, ast.Call) else node) == "register_module"


def _given_names(call: ast.expr) -> list[str]:
    """The strings in a call's first argument, or in the one called `name`."""
    if not isinstance(call, ast.Call):
        return []
    given = [*call.args[:1], *(word.value for word in call.keywords if word.arg == "name")]
    items = (item for one in given for item in getattr(one, "elts", [one]))
    return [one.value for one in items if isinstance(one, ast.Constant) and type(one.value) is str]


def _catches_import_errors(handler: ast.ExceptHandler) -> bool:
    kinds = getattr(handler.type, "elts", [handler.type])
    return any(kind is None or _last_name(kind) in _CATCH_IMPORT_ERRORS for kind in kinds)


def python_files() -> list[Path]:
    """Those of the whole project, without its data, runs and environments."""
    entered = count()

    def skips(folder: Path) -> bool:
        is_environment = any(os.path.lexists(folder / one) for one in ("pyvenv.cfg", "conda-meta"))
        is_other = folder.name in _NO_CODE and not os.path.lexists(folder / "__init__.py")
        return is_other or is_environment or next(entered) > _MOST_FOLDERS

    found = (walk(top, skips=skips, follows_links=False) for top in project_folders())
    files = (folder / name for top in found for folder, names in top for name in names)
    return list(
        dict.fromkeys(file for file in files if file.suffix == ".py" and os.access(file, os.R_OK))
    )


def imported_by(files: Iterable[Path], *, certain: bool = False) -> list[Source]:
    """These files, and those of the user's that they import, directly or not."""
    reached = list(dict.fromkeys(files))
    for file in reached:  # The list grows as it is read.
        for starts, name, _ in source_of(file).imports(certain=certain):
            reached += [
                one
                for one in _files_of_module(starts, name)
                if one not in reached and is_user_file(str(one))
            ]
    return list(map(source_of, reached))


def _files_of_module(starts: list[Path], name: str) -> list[Path]:
    """The module's file and those of its packages, as far as they are in one of the folders."""
    parts = name.split(".")
    for start in starts:
        stems = [start.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
        files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
        if found := list(filter(Path.is_file, files)):
            return found
    return []


def script_for_mmdetection_3() -> Path | None:
    """A training script of the project's that uses the runner of MMDetection 3."""
    return next(filter(uses_mmengines_runner, project_scripts()), None)


def uses_mmengines_runner(script: Path) -> bool:
    names = (name for _, name, _ in source_of(script).imports(certain=True))
    return any(name.startswith("mmengine.runner") for name in names)


def extension_declared_in(name: str) -> Path | None:
    """The project's `setup.py` that would compile this module."""
    setups = (file for file in python_files() if file.name == "setup.py")
    last = name.rpartition(".")[2]
    return next((file for file in setups if last in source_of(file).extensions), None)


def missing_packages(error: ModuleNotFoundError, more: Iterable[Path] = ()) -> Finding | None:
    """Name every absent package that the files on the way to `error`, and `more`, import."""
    first = (error.name or "").partition(".")[0]
    frames = [frame for frame in frames_of(error) if is_user_file(frame.filename)]
    if not (first and frames) or _can_be_imported(first):
        return None
    places = {first: place(frames[-1].filename, frames[-1].lineno)}
    files = [Path(frame.filename).absolute() for frame in frames]
    own = [file for file in (*files, *more) if not is_installed(str(file))]
    for source in imported_by(own, certain=True):
        for starts, name, line in source.imports(certain=True):
            top = name.partition(".")[0]
            is_absolute = starts == project_folders()
            if is_absolute and not (top in places or _can_be_imported(top) or _is_supplied(top)):
                places[top] = place(str(source.file), line)
    listing = "".join(f"\n{name}, imported at {where}" for name, where in places.items())
    return Finding(
        "missing-module",
        "error",
        places[first],
        f"The project needs packages that are not installed:{listing}",
        f"Run `{install_command(places)}`, unless the project's README names another source.",
    )


def absent_optional_packages(source: Source) -> list[str]:
    """Those that a file imports inside a `try`."""
    imports = source.imports(certain=False)
    tried = (
        name
        for starts, name, line in imports
        if starts == project_folders() and source.is_guarded(line)
    )
    tops = dict.fromkeys(name.partition(".")[0] for name in tried)
    return [top for top in tops if not _can_be_imported(top)]


def install_command(packages: Iterable[str]) -> str:
    return f"pip install {' '.join(_DISTRIBUTIONS.get(name, name) for name in packages)}"


def _can_be_imported(name: str) -> bool:
    is_own = any((folder / name).is_dir() for folder in project_folders())
    return is_own or name in sys.modules or find_spec(name) is not None


def _is_supplied(name: str) -> bool:
    return name in REPLACEMENTS or extension_declared_in(name) is not None
