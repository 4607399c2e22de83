"""Read configs in both of MMEngine's styles, and spell out what its runner implies."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import mmengine
from mmdet import registry as registries
from mmengine.config.lazy import LazyAttr, LazyObject
from mmengine.optim import AmpOptimWrapper
from mmengine.registry import DefaultScope, Registry

from odet.backends.common.configs import recording
from odet.backends.mmdet3.components import Lookup
from odet.config.dump import config_text
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError, did_you_mean
from odet.diagnostics.packages import package_folder
from odet.diagnostics.user_code import is_user_class
from odet.framework import ParsedFile

SCOPE = "mmdet"
_RANDOMNESS = {"seed": "seed", "deterministic": "deterministic", "diff_rank_seed": "diff_seed"}


class Config(mmengine.Config):
    @property
    def pretty_text(self) -> str:
        """MMEngine's takes seconds, and does not escape strings."""
        return config_text(self)


def read_config(path: Path) -> tuple[Config, ParsedFile]:
    with recording() as files:
        cfg = mmengine.Config.fromfile(str(path), import_custom_modules=False)
    imported = vars(cfg).get("_imported_names")
    is_pure_python = imported is not None
    has_usual_scope = is_pure_python or cfg.get("default_scope") == SCOPE
    for file in _lineage(files[-1]):
        for name, value in list(file.values.items()):
            if name in (imported or ()) or isinstance(value, FunctionType):
                del file.values[name]
        if is_pure_python:
            file.values.update(_with_names(file.values))
            if "default_scope" in file.values or file is files[-1]:  # Names need one.
                file.values["default_scope"] = file.values.get("default_scope") or SCOPE
        for section in Section(file.values).walk():
            if section.values.get("_scope_") in (None, SCOPE if has_usual_scope else None):
                section.values.pop("_scope_", None)
    return make_config(files[-1].values, str(path), cfg.text), files[-1]


def values_of(cfg: Any) -> dict[str, Any]:
    """The settings of a config that someone else has loaded, in either style."""
    imported = getattr(cfg, "__dict__", {}).get("_imported_names", ())
    values = {name: one for name, one in Section.of(cfg).values.items() if name not in imported}
    return _with_names(values)


def _lineage(file: ParsedFile) -> Iterator[ParsedFile]:
    yield file
    for base in file.bases:
        yield from _lineage(base)


def _with_names(value: Any, key: object = None) -> Any:
    """A pure-Python config's imports, with each `type` of a library as its registered name."""
    if isinstance(value, Mapping):
        return {name: _with_names(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_names, value))
    value = value.build() if isinstance(value, LazyObject | LazyAttr) else value
    if key == "type" and isinstance(value, type):
        held = (one for one in vars(registries).values() if isinstance(one, Registry))
        is_registered = any(Lookup(one).module_dict.get(value.__name__) is value for one in held)
        if is_registered and not is_user_class(value):  # A name would lose the module's import.
            return value.__name__
    return value


def make_config(values: dict[str, Any], file: str | None, text: str) -> Config:
    # Given no text, MMEngine would open `file`, which may be a name like mmdet3::x.py.
    return Config(values, cfg_text=text or "\n", filename=file)


def complete_config(root: Section) -> None:
    for theirs, ours in _RANDOMNESS.items():
        if root.get(ours) is None and root.get(f"randomness.{theirs}", False) is not False:
            root.set(ours, root.get(f"randomness.{theirs}"))
    if root.get("resume"):
        if root.get("load_from"):
            root.set("resume_from", root.get("resume_from", root.get("load_from")))
            root.set("load_from", None)
        elif not root.get("resume_from"):
            root.set("auto_resume", True)
        root.set("resume", False)
    if root.get("train_cfg"):
        implied = {"type": "CheckpointHook", "interval": 1}
        root.ensure("default_hooks").values.setdefault("checkpoint", implied)
        if not any(map(root.get, ("val_cfg", "val_dataloader", "val_evaluator"))):
            root.set("no_validate", True)
    enter_scope(root.get("default_scope", SCOPE))


def enter_scope(scope: str) -> None:
    DefaultScope._instance_dict.pop("odet", None)
    DefaultScope.get_instance("odet", scope_name=scope)


def require_scope(scope: str) -> None:
    """As in MMEngine, a package may make its registries only when they are imported."""
    if scope not in (known := mmengine.MODELS.children) and package_folder(scope):
        with suppress(ModuleNotFoundError):  # It has none, which is reported below.
            import_module(f"{scope}.registry")
    if scope not in known:
        raise OdetError(
            f"No imported or installed package has registries of the scope {scope!r}.",
            code="unknown-scope",
            where="default_scope",
            remedy=did_you_mean(scope, known, f"Set it to {SCOPE!r}, or install that package."),
        )


def _has_amp(wrapper: Section) -> bool:
    kind = wrapper.get("type")
    found = Lookup(registries.OPTIM_WRAPPERS).get(kind) if isinstance(kind, str) else kind
    return isinstance(found, type) and issubclass(found, AmpOptimWrapper)


def asks_for_fp16(root: Section) -> bool:
    wrapper = root.child("optim_wrapper")
    return _has_amp(wrapper) and wrapper.get("dtype", "float16") == "float16"


def mixes_precision(root: Section) -> bool:
    return _has_amp(root.child("optim_wrapper"))


def without_fp16(root: Section) -> None:
    for key in ("val_cfg.fp16", "test_cfg.fp16"):
        root.drop(key)
    if _has_amp(wrapper := root.child("optim_wrapper")):
        wrapper.set("type", "OptimWrapper")
        for name in ("loss_scale", "dtype", "use_fsdp"):
            wrapper.drop(name)
