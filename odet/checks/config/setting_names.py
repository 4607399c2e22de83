"""The names of the settings that the framework, odet and the user's code can read.

A setting whose name occurs nowhere in their source cannot be read, so the checks for unread
settings search that source.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from odet.checks.context import Context
from odet.config.extras import Extras
from odet.config.keys import keys
from odet.config.old_names import advice_on_old_name
from odet.config.sections import Section, is_within, lookup
from odet.diagnostics.findings import Finding, near_names
from odet.diagnostics.packages import package_folder
from odet.diagnostics.user_code import is_user_file
from odet.framework import framework
from odet.project.generation import generation

# For each key, the names that are probably meant as it: those of other frameworks and of
# MMDetection 3, and its own name where a config may lack the key.
_ALIASES_IN_2 = {
    "runner.max_iters": ("max_iters",),
    "runner.max_epochs": ("epochs", "num_epochs", "n_epochs", "max_epochs"),
    "data.samples_per_gpu": ("batch_size", "batch", "samples_per_gpu"),
    "data.workers_per_gpu": ("num_workers", "workers", "workers_per_gpu"),
    "data.train_dataloader.pin_memory": ("pin_memory",),
    "data.train_dataloader.shuffle": ("shuffle",),
    "data.train.classes": ("classes", "CLASSES", "class_names", "metainfo"),
    "data.train": ("train_dataloader",),
    "data.val": ("val_dataloader", "valid", "validation"),
    "data.test": ("test_dataloader",),
    "optimizer.lr": ("learning_rate", "base_lr"),
    "optimizer.paramwise_cfg": ("paramwise_cfg",),
    "optimizer": ("optim_wrapper",),
    "lr_config": ("param_scheduler", "lr_scheduler", "scheduler"),
    "evaluation": ("val_evaluator", "test_evaluator", "eval_config"),
    "evaluation.interval": ("val_interval", "eval_interval"),
    "evaluation.save_best": ("save_best",),
    "checkpoint_config.max_keep_ckpts": ("max_keep_ckpts",),
    **{f"odet_config.{name}": (name,) for name in Extras.__struct_fields__},
    "custom_hooks": ("hooks", "default_hooks"),
    "load_from": ("pretrained", "weights", "checkpoint"),
    "resume_from": ("resume",),
}

_ALIASES_IN_3 = {
    "train_cfg.max_iters": ("max_iters",),
    "train_cfg.max_epochs": ("epochs", "num_epochs", "n_epochs", "max_epochs"),
    "train_cfg.val_interval": ("val_interval", "eval_interval"),
    "train_dataloader.batch_size": ("batch_size", "batch", "train_batch_size_per_gpu"),
    "train_dataloader.num_workers": ("num_workers", "workers", "train_num_workers"),
    "train_dataloader.dataset.metainfo": ("metainfo", "METAINFO", "class_names", "class_name"),
    "optim_wrapper.optimizer.lr": ("learning_rate", "base_lr", "lr"),
    "optim_wrapper.paramwise_cfg": ("paramwise_cfg",),
    "optim_wrapper.clip_grad": ("clip_grad",),
    "param_scheduler": ("lr_scheduler", "scheduler", "param_schedulers"),
    "default_hooks.checkpoint.save_best": ("save_best",),
    "default_hooks.checkpoint.max_keep_ckpts": ("max_keep_ckpts",),
    "visualizer.vis_backends": ("vis_backends",),
    **{f"odet_config.{name}": (name,) for name in Extras.__struct_fields__},
    "custom_hooks": ("hooks",),
    "load_from": ("weights", "checkpoint"),
}
_WORD = re.compile(rb"[A-Za-z_]\w*")
# As an attribute or as a key, which is how a model reads its train_cfg and test_cfg.
_READ_NAME = re.compile(rb"""[.'"]([A-Za-z_]\w*)""")
_READ_OPTION = re.compile(rb"""cfg(?:\.get\(\s*['"]|\[['"]|\.)(\w+)""")
_CODES_ABOUT_NAMES = ("unknown-override", "stale-variable", "unread-setting")
_is_user_file = cache(is_user_file)


def unread(
    code: str, key: str, remedy: str, message: str = "Nothing reads this setting."
) -> Finding:
    return Finding(code, "warning", key, message, remedy)


def not_yet_reported(context: Context, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Leave out each finding whose key, or a key inside it, is known to have no effect."""
    for finding in findings:
        earlier = (one.where for one in context.findings if one.code in _CODES_ABOUT_NAMES)
        if not any(is_within(key.removeprefix("override "), finding.where) for key in earlier):
            yield finding


def active_sections(root: Section) -> Iterator[Section]:
    """Every dictionary that the run is built from. Those of mere variables are left out."""
    for name in keys().top_level:
        yield from root.walk(name)


def keys_named(sections: Iterable[Section], name: str) -> list[str]:
    """The keys of that name in any of the sections, outermost first."""
    found = [section.key_of(name) for section in sections if name in section.values]
    return sorted(found, key=lambda key: key.count("."))


def value_at(root: Section, key: str) -> Any:
    return lookup(root.values, key.split("."))


def suggestion(root: Section, key: str, siblings: Iterable[str]) -> str | None:
    """A remedy for an unread key: a similar name beside it, or its own name elsewhere."""
    parent, _, name = key.rpartition(".")
    near = [other for other in near_names(name, siblings, cutoff=0.8) if other != name]
    if advice := advice_on_old_name(name):
        return advice
    aliases = _ALIASES_IN_2 if generation() == 2 else _ALIASES_IN_3
    meant = [place for place, names in aliases.items() if name in names and place != key]
    family = key.partition(".")[0] if parent else None
    same_name = [
        other
        for other in keys_named(root.walk(family) if family else active_sections(root), name)
        if not is_within(other, key)
    ]
    if places := near or meant or same_name:
        return did_you_mean_keys(places)
    return "Set it at the top of the config." if parent and name in keys().top_level else None


def did_you_mean_keys(places: Iterable[str]) -> str:
    return f"Did you mean {' or '.join(map(repr, list(places)[:3]))}?"


@cache
def framework_words() -> frozenset[str]:
    """Every word in the framework's source."""
    return _matches(_WORD, _framework_files())


@cache
def certain_options() -> frozenset[str]:
    """The names that the framework reads straight from something called a `cfg`."""
    return _matches(_READ_OPTION, _framework_files())


@cache
def possible_options() -> frozenset[str]:
    """The names that the framework uses as any attribute or key."""
    return _matches(_READ_NAME, _framework_files())


def user_words(root: Section) -> frozenset[str]:
    """Every word in the config's `custom_imports`, in the modules of the classes that it names,
    and in the user's modules that those import.
    """
    imports = root.child("custom_imports").get("imports", [])
    names = imports if isinstance(imports, list | tuple) else [imports]
    packages = {str(name).partition(".")[0] for name in names}
    files = {
        name: str(file)
        for name, module in list(sys.modules.items())
        if str(file := getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
        and (name.partition(".")[0] in packages or _is_user_file(file))
    }
    # Not every module that happens to be imported, or the findings would depend on the process.
    types = {str(section.get("type")).rpartition(".")[2] for section in root.walk()}
    registered = (held for _, held in framework().registered_classes())
    used = (held[name] for held in registered for name in types & held.keys())
    own = {
        getattr(base, "__module__", None) for one in used for base in getattr(one, "__mro__", [one])
    }
    reached = [name for name in files if name in own or name in map(str, names)]
    for name in reached:  # The list grows by what those modules import.
        reached += sorted((_imports_of(name) & files.keys()) - {*reached})
    return _matches(_WORD, [Path(files[name]) for name in reached if Path(files[name]).is_file()])


def _imports_of(module: str) -> set[str]:
    values = list(vars(sys.modules[module]).values())
    return {value.__name__ for value in values if isinstance(value, ModuleType)} | {
        value.__module__ for value in values if isinstance(value, type | FunctionType)
    }


@cache
def _framework_files() -> list[Path]:
    return [
        file
        for folder in filter(None, map(package_folder, framework().PACKAGES))
        for file in folder.rglob("*.py")
        if ".mim" not in file.relative_to(folder).parts  # The zoo's configs only set names.
    ]


def _matches(pattern: re.Pattern[bytes], files: list[Path]) -> frozenset[str]:
    words = {word for file in files for word in pattern.findall(file.read_bytes())}
    return frozenset(word.decode() for word in words)
