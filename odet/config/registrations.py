"""Import the project's modules that register the classes which a config names.

In most repositories, only the training script imports them.
"""

import importlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from odet.config.sections import Section
from odet.diagnostics.findings import OdetError, some_of
from odet.diagnostics.user_code import is_user_class, place
from odet.framework import framework
from odet.project.layout import project_scripts
from odet.project.notes import add_note
from odet.project.sources import (
    Source,
    absent_optional_packages,
    imported_by,
    install_command,
    missing_packages,
    python_files,
    source_of,
)

_POLICY_HOOKS = {"lr_config": "LrUpdaterHook", "momentum_config": "MomentumUpdaterHook"}
# Their `type` is an attribute of `mmcv.ops`. Searching the project for it would slow every run.
_OPERATOR_SETTINGS = ("nms", "nms_cfg", "roi_layer")


def import_registering_modules(root: Section) -> None:
    """A name that nothing registers is left for the builder, which reports it."""
    keys = dict(reversed(list(_named_classes(root))))
    of_scripts = imported_by(project_scripts())
    # The script's imports also count for a name that the framework has: its class must not run
    # in place of the project's. Any other module may be a leftover that nothing uses.
    chosen = _choose(of_scripts, {n: key for n, key in keys.items() if not _is_users(n)})
    _import(chosen)
    if unknown := {name: key for name, key in keys.items() if not _classes_named(name)}:
        candidates = (file for file in python_files() if _may_register(file, unknown))
        _import(chosen := _choose(list(map(source_of, candidates)), unknown, must_be_unique=True))
        for source, names in chosen.items():
            for name in (name for name in names if not _classes_named(name)):
                raise _condition_not_met(source, name, keys[name])


def _named_classes(root: Section) -> Iterator[tuple[str, str]]:
    """Each name that a registry will be asked for, with its key."""
    for section in root.walk():
        if section.key.rpartition(".")[2] in _OPERATOR_SETTINGS:
            continue
        for setting in ("type", "constructor"):
            if isinstance(name := section.get(setting), str) and name.isidentifier():
                yield name, section.key_of(setting)
        if section.key in _POLICY_HOOKS and isinstance(policy := section.get("policy"), str):
            name = policy.title() if policy.islower() else policy
            yield name + _POLICY_HOOKS[section.key], section.key_of("policy")


def _classes_named(name: str) -> list[object]:
    return [held[name] for _, held in framework().registered_classes() if name in held]


def _is_users(name: str) -> bool:
    return any(isinstance(cls, type) and is_user_class(cls) for cls in _classes_named(name))


def _may_register(file: Path, names: Iterable[str]) -> bool:
    text = file.read_bytes()
    return b"register_module" in text and any(name.encode() in text for name in names)


def _choose(
    sources: list[Source], keys: dict[str, str], *, must_be_unique: bool = False
) -> dict[Source, list[str]]:
    """The modules to import, each with the names that it is imported for."""
    chosen: dict[Source, list[str]] = {}
    for name, key in keys.items():
        holders = [one for one in sources if name in one.registered_names and one.module_name]
        usable = [one for one in holders if not one.is_script]
        if must_be_unique and holders and len(usable) != 1:
            raise _no_single_module(name, key, usable or holders, are_scripts=not usable)
        for source in usable:
            chosen.setdefault(source, []).append(name)
    return chosen


def _no_single_module(
    name: str, key: str, holders: list[Source], *, are_scripts: bool
) -> OdetError:
    places = some_of(place(str(one.file), one.registered_names[name]) for one in holders)
    if are_scripts:
        message = f"{name!r} is registered only in a script, which importing would start: {places}."
        remedy = "Start it with `odet run`, or move the class to a module of its own."
    else:
        message = f"{name!r} is registered in several of the project's modules: {places}."
        remedy = "List the one that you mean in custom_imports."
    return OdetError(message, code="unknown-type", where=key, remedy=remedy)


def _condition_not_met(source: Source, name: str, key: str) -> OdetError:
    where = place(str(source.file), source.registered_names[name])
    message = f"{where} registers {name!r} only under a condition, which does not hold here."
    remedy = "Look at the `if` or `try` around it."
    if absent := absent_optional_packages(source):
        message += f" That file tries to import {some_of(absent)}, which is not installed."
        remedy = f"If the condition is about that, run `{install_command(absent)}`."
    return OdetError(message, code="unknown-type", where=key, remedy=remedy)


def _import(chosen: dict[Source, list[str]]) -> None:
    found: list[tuple[str | None, list[str]]] = []
    for source, names in chosen.items():
        before = [_classes_named(name) for name in names]
        try:
            # Old code is warned of at length, though it is the version that its authors left.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                module = importlib.import_module(str(source.module_name))
        except ModuleNotFoundError as error:
            if finding := missing_packages(error, (one.file for one in chosen)):
                raise OdetError.of(finding) from error
            raise
        if not source.file.samefile(module.__file__ or "."):
            raise OdetError(
                f"It registers {some_of(names)}, but `import {source.module_name}` gives "
                f"{module.__file__}.",
                code="missing-module",
                where=str(source.file),
                remedy="Rename the module, or uninstall the package of that name.",
            )
        if before != [_classes_named(name) for name in names] or found:
            found.append((source.module_name, names))
    if found:
        lines = "".join(f"\n{module}, for {some_of(names)}" for module, names in found)
        add_note(
            "found-classes",
            "custom_imports",
            f"The config names classes of the project's, so these modules were imported:{lines}",
            "To choose the modules yourself, list them in custom_imports.",
        )
