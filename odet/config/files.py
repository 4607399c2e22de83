"""Find a config file and check its syntax, before the slow import of torch."""

import os
import re
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from odet.diagnostics.findings import OdetError, UsageError, did_you_mean
from odet.diagnostics.packages import package_folder
from odet.project.generation import (
    GENERATIONS,
    Generation,
    generation,
    generation_of_package,
    place_in_bundle,
)

ZOO_PREFIX, STARTER_PREFIX = "mmdet::", "odet::"
ZOO_PREFIXES: dict[Generation, str] = {2: ZOO_PREFIX, 3: "mmdet3::"}
RECIPE_SUFFIXES = (".yaml", ".yml")

_SUFFIXES = (".py", *RECIPE_SUFFIXES)
_NAMES_A_MODEL = re.compile(rb"""(?im)^[^\w#\n]*model["']?\s*:[^#\n]*\.py""")


def find_config_file(name: str | os.PathLike[str]) -> Path:
    """The config or recipe that a command was given. Any other name is a usage error."""
    try:
        path = locate(name)
    except OdetError as error:
        raise UsageError.of(error.finding) from None
    if path.suffix != ".py" and not is_recipe_file(path):
        remedy = "Give an MMCV config in Python, or a recipe in YAML."
        raise UsageError("This is not a .py or .yaml file.", where=str(path), remedy=remedy)
    return path


def locate(name: str | os.PathLike[str]) -> Path:
    """The file that a config's name stands for. Raises if there is none."""
    if (path := resolve(name)).is_file():
        return path
    prefix, rest = _split(name)
    if prefix:
        top = path.parents[len(Path(rest).parts) - 1] if rest else path
        known = (prefix + file.relative_to(top).as_posix() for file in top.rglob("*.py"))
        remedy = did_you_mean(prefix + rest, known, f"The configs of {prefix} are in {top}.")
    else:
        known = (str(file) for file in path.parent.glob("*") if file.suffix in _SUFFIXES)
        remedy = did_you_mean(
            str(path), known, f"Give a .py or .yaml file, or {ZOO_PREFIX}FAMILY/FILE.py."
        )
        # MMDetection's tutorials put a config beside the zoo's folders.
        for in_zoo in zoo_files(f"{ZOO_PREFIX}{path.parent.name}/{path.name}")[-1:]:
            remedy = f"Did you mean {short_name(in_zoo)!r}?"
    raise OdetError(
        "There is no such config file.", code="missing-config", where=prefix + rest, remedy=remedy
    )


def locate_base(name: str | os.PathLike[str], children: Sequence[Path]) -> Path:
    """The file for an entry of `_base_`. `children` are the files that lead to it, nearest last."""
    where = f"{children[-1]}: _base_"
    try:
        path = zoo_substitute(name) or locate(name)
    except OdetError as error:
        message, remedy = f"There is no config file {error.finding.where}.", error.finding.remedy
        raise OdetError(message, code="missing-config", where=where, remedy=remedy) from None
    if any(path.samefile(child) for child in children):
        raise OdetError(
            f"{path} inherits from itself.",
            code="bad-config",
            where=where,
            remedy="Remove one of the _base_ entries that form the cycle.",
        )
    return path


def resolve(name: str | os.PathLike[str]) -> Path:
    """The path that a name stands for, whether or not anything is there.

    MMEngine has the prefix `mmdet::` too, so in a config of MMDetection 3 it means that zoo.
    """
    prefix, rest = _split(name)
    if prefix != ZOO_PREFIX:
        return prefixed_folders()[prefix] / rest if prefix else Path(rest).expanduser()
    usual, files = zoo_folder(generation()) / rest, zoo_files(name)
    return files[0] if len(files) == 1 else usual


def zoo_files(name: str | os.PathLike[str]) -> list[Path]:
    """What a name with `mmdet::` stands for in each zoo that has it."""
    prefix, rest = _split(name)
    files = (zoo_folder(one) / rest for one in GENERATIONS if prefix == ZOO_PREFIX)
    return [file for file in files if file.exists()]


def _split(name: str | os.PathLike[str]) -> tuple[str, str]:
    # MMCV joins each `_base_` entry to its child's folder, so the prefix can be mid-path.
    prefixes = "|".join((*ZOO_PREFIXES.values(), STARTER_PREFIX))
    *_, prefix, rest = "", *re.split(f"({prefixes})", os.fspath(name))
    return prefix, rest.replace("\\", "/")


def has_prefix(name: str) -> bool:
    """Whether it names one of MMDetection's or odet's own configs, which are not the user's."""
    return bool(_split(name)[0])


def is_in_zoo(name: str) -> bool:
    return name.startswith(tuple(ZOO_PREFIXES.values()))


def prefixed_folders() -> dict[str, Path]:
    zoos = {prefix: zoo_folder(one) for one, prefix in ZOO_PREFIXES.items()}
    return zoos | {STARTER_PREFIX: Path(__file__).parents[1] / "starters"}


def zoo_generation(file: Path) -> Generation | None:
    """The generation whose zoo holds a file."""
    inside = (
        one for one in GENERATIONS if file.resolve().is_relative_to(zoo_folder(one).resolve())
    )
    return next(inside, None)


def zoo_folder(of: Generation | None = None) -> Path:
    """The configs inside an installed wheel of MMDetection, or else inside odet's.

    A fork's configs are the user's own, so a wheel's come first even while a fork runs.
    """
    return _zoo_folder(of or generation(), package_folder("mmdet"))


@cache
def _zoo_folder(of: Generation, package: Path | None) -> Path:
    wheels = (Path(str(one.locate_file("mmdet"))) for one in metadata.distributions(name="mmdet"))
    installed = (one for one in (package, *wheels) if one and generation_of_package(one) == of)
    # In a checkout, `.mim` has only links.
    packaged = (folder / ".mim" / "configs" for folder in installed)
    real = next(
        (folder for folder in packaged if folder.is_dir() and not folder.is_symlink()), None
    )
    return real or place_in_bundle("mmdet", of) / ".mim" / "configs"


def zoo_substitute(name: str | os.PathLike[str]) -> Path | None:
    """The zoo's file for a path into a checkout of MMDetection that is not there.

    A file that is missing from a folder which exists is a mistake, and gets no substitute.
    """
    path = Path(os.path.normpath(name))
    configs = next((folder for folder in path.parents if folder.name == "configs"), None)
    if configs is None or path.parent.exists() or has_prefix(str(name)):
        return None
    in_zoo = zoo_folder() / path.relative_to(configs)
    return in_zoo if in_zoo.is_file() else None


def short_name(path: Path) -> str:
    """The name that a user would type: with its prefix, or from the working directory."""
    path = path.resolve()
    for prefix, given in (*prefixed_folders().items(), ("", Path.cwd())):
        folder = given.resolve()
        if path.is_relative_to(folder):
            return prefix + path.relative_to(folder).as_posix()
    return str(path)


def check_syntax(path: str | Path) -> None:
    try:
        # Compiling bytes accepts a byte order mark, as Python does for any source file.
        compile(Path(path).read_bytes(), path, "exec")
    except (SyntaxError, ValueError) as error:
        line, text = getattr(error, "lineno", None), getattr(error, "text", None)
        raise OdetError(
            f"Syntax error: {getattr(error, 'msg', error)}."
            + (f"\n{text.strip()}" if text else ""),
            code="bad-config",
            where=f"{path}:{line}" if line else str(path),
            remedy="Correct it: a config is a Python file, saved as UTF-8.",
        ) from None


def is_recipe_file(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and Path(name).suffix.lower() in RECIPE_SUFFIXES


def names_a_model(file: Path) -> bool:
    """Whether a YAML file is a recipe, and not a `data.yaml` or another tool's file."""
    if not (is_recipe_file(file) and file.is_file()):
        return False
    # Without its zero bytes, UTF-16 matches too.
    return _NAMES_A_MODEL.search(file.read_bytes().replace(b"\0", b"")) is not None
