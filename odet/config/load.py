"""The steps of loading a config: read it, fill in references, override keys, import modules.

`odet.runtime.loading.load` takes them in order.
"""

import importlib
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import getitem
from pathlib import Path
from typing import Any

from odet.config.keys import SPLITS, keys
from odet.config.origins import Origins
from odet.config.sections import Section, flatten, plain
from odet.diagnostics.findings import Finding, OdetError, UsageError, did_you_mean, near_names
from odet.diagnostics.packages import install_remedy
from odet.framework import Config, framework

_DELETE = "_delete_"
_HIDDEN = "$\0{"
_REFERENCE = re.compile(r"\$\{([\w.]*)\}", re.ASCII)


@dataclass(frozen=True)
class Loaded:
    """A config, with the findings of loading it and the place where each key was set."""

    cfg: Config
    findings: list[Finding]
    origins: Origins = field(default_factory=Origins)


def read_config(path: Path, name: str, overrides: Mapping[str, Any]) -> tuple[Config, Origins]:
    cfg, parsed = framework().read_config(path)
    return cfg, Origins.of(parsed, name, overrides)


def copy_config(cfg: Config) -> Config:
    return make_config(plain(Section.of(cfg).values), cfg.filename, cfg.text)


def make_config(values: dict[str, Any], file: str | None = None, text: str = "") -> Config:
    return framework().make_config(values, file, text)


class _Text(str):
    """A loaded config's string that looks like a reference and is none, such as a class's name."""

    __slots__ = ()


def keeping_text(values: dict[str, Any], source: str = "") -> dict[str, Any]:
    """Mark each `${key}` that `source` does not spell out, so that it is never filled in."""

    def marked(text: str) -> str:
        references = re.findall(r"\$\{[\w.]*", text)
        return _Text(text) if references and not any(one in source for one in references) else text

    return _with_strings(values, marked)


def _with_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _with_strings(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_strings(item, change) for item in value)
    return change(value) if isinstance(value, str) else value


def with_references_filled(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `${key}`. An override of that key reaches all that refer to it."""
    hidden = _with_strings(values, lambda s: s.replace("${", _HIDDEN) if type(s) is _Text else s)
    filled = _filled(hidden, overrides)
    return _with_strings(filled, lambda s: s.replace(_HIDDEN, "${") if _HIDDEN in s else s)


def _filled(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    texts = {key: str(value) for key, value in flatten(values) if "${" in str(value)}
    referred = [key for key in overrides if any(f"${{{key}}}" in text for text in texts.values())]
    apply_overrides(values, {key: overrides[key] for key in referred})
    try:
        filled = _with_strings(values, partial(_filled_text, values))
    except (KeyError, TypeError) as error:
        name = error.args[0] if isinstance(error, KeyError) else ""
        key = next((key for key, text in texts.items() if f"{name}}}" in text), next(iter(texts)))
        raise OdetError(
            f"The reference in {texts[key]!r} cannot be filled in.",
            code="bad-config",
            where=key,
            remedy="${key} must name a setting. In a longer text, it must be a number or a string.",
        ) from None
    if filled.get("model_wrapper") is not None:  # MMDetection's way to wrap an inherited model.
        filled["model"] = filled.pop("model_wrapper")
    return filled


def _filled_text(values: dict[str, Any], text: str) -> Any:
    """Releases before 2.25 have no function for this."""

    def value_of(reference: re.Match[str]) -> Any:
        return plain(reduce(getitem, reference[1].split("."), values))

    def text_of(reference: re.Match[str]) -> str:
        if isinstance(value := value_of(reference), dict | list | tuple):
            raise TypeError(reference[0])
        return str(value)

    whole = _REFERENCE.fullmatch(text)
    return value_of(whole) if whole else _REFERENCE.sub(text_of, text)


def move_data_root(values: dict[str, Any]) -> None:
    """Apply MMDET_DATASETS. MMDetection's own function skips lists of paths, as VOC has."""
    old, new = values.get("data_root"), os.environ.get("MMDET_DATASETS")
    if not (old and new):
        return
    if old.endswith("/") and not new.endswith("/"):
        new += "/"

    def moved(text: str) -> str:
        return new + text.removeprefix(old) if text.startswith(old) else text

    names = {*keys().data, *map(keys().metrics, SPLITS), "data_root"} & values.keys()
    values.update({name: _with_strings(values[name], moved) for name in names})


def import_custom_modules(settings: Mapping[str, Any] | None) -> None:
    if not settings:
        return
    importlib.invalidate_caches()
    names = settings.get("imports") or []
    for name in [names] if isinstance(names, str) else names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            if settings.get("allow_failed_imports"):
                continue
            known = install_remedy(error.name or "")
            if not f"{name}.".startswith(f"{error.name}.") and not known:
                raise  # The module is there. What it imports is not.
            near = {module.name for module in pkgutil.iter_modules(["."])} - {name}
            otherwise = f"Install it, or run from the folder that holds it, not {Path.cwd()}."
            raise OdetError(
                f"Importing {name!r} failed: {error}.",
                code="missing-module",
                where="custom_imports",
                remedy=known[1] if known else did_you_mean(name, near, otherwise),
            ) from error


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` texts as the frameworks' `DictAction` does, without importing one."""
    parsed: dict[str, Any] = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        try:
            parsed[key] = _parsed(text)
        except ValueError:
            raise UsageError(
                "The brackets do not balance.",
                where=assignment,
                remedy='Write a list as "key=[1,2]", with the quotes.',
            ) from None
    return parsed


def _parsed(text: str) -> Any:
    text = text.strip("'\"").replace(" ", "")
    kind = {"()": tuple, "[]": list}.get(text[:1] + text[-1:])
    if kind is None and "," not in text:
        return _scalar(text)
    inside = text[1:-1] if kind else text
    if any(inside.count(opening) != inside.count(closing) for opening, closing in ("()", "[]")):
        raise ValueError(text)
    depths = accumulate((letter in "([") - (letter in ")]") for letter in inside)
    commas = [at for at, depth in enumerate(depths) if inside[at] == "," and depth == 0]
    items = [inside[start + 1 : end] for start, end in pairwise([-1, *commas, len(inside)])]
    if items == [text]:  # Its commas are inside brackets that do not enclose it.
        raise ValueError(text)
    return (kind or list)(map(_parsed, items if items[-1] else items[:-1]))


def _scalar(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return None if text == "None" else {"true": True, "false": False}.get(text.lower(), text)


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    # `a._delete_=True` empties `a` before the other overrides fill it.
    for key in sorted(overrides, key=lambda key: not key.endswith(_DELETE)):
        _assigned(values, key.split("."), overrides[key], key)


def _assigned(node: Any, path: list[str], value: Any, key: str) -> Any:
    """`node` with `value` at `path`. Dictionaries change in place and merge, as in `_base_`."""
    if not path:
        if not (isinstance(value, Mapping) and isinstance(node, dict)):
            return value
        apply_overrides(node, value)
        return node
    name, *rest = path
    if node is None:
        node = {}
    if isinstance(node, dict):
        if name != _DELETE:
            node[name] = _assigned(node.get(name), rest, value, key)
        elif value:
            node.clear()
        return node
    parent = key.removesuffix("." + ".".join(path))
    if not isinstance(node, list | tuple):
        raise UsageError(
            f"{parent} is {node!r}, which has no setting {name!r}.",
            where=f"override {key}",
            remedy=f"Set {parent} itself.",
        )
    if not (name.isdecimal() and int(name) < len(node)):
        raise UsageError(
            f"{parent} is a list of {len(node)}, with no entry {name!r}.",
            where=f"override {key}",
            remedy="Name an entry by its index, counting from 0.",
        )
    items = list(node)
    items[int(name)] = _assigned(items[int(name)], rest, value, key)
    return type(node)(items)


def misspelt_overrides(values: Mapping[str, Any], overrides: Iterable[str]) -> list[Finding]:
    """A warning for each override that adds a key beside one that is spelt almost the same."""
    findings = []
    for key in overrides:
        siblings, name = _first_new_name(values, key.split("."))
        if near := near_names(name, siblings, cutoff=0.85):
            message = f"The config has no {name!r}, so this adds a new setting."
            remedy = f"Did you mean {near[0]!r}?"
            findings.append(
                Finding("unknown-override", "warning", f"override {key}", message, remedy)
            )
    return findings


def _first_new_name(node: Any, path: list[str]) -> tuple[list[str], str]:
    """The names at the place where `path` leaves the config, and the name that it adds there."""
    for name in path:
        entries = dict(enumerate(node)) if isinstance(node, list | tuple) else node
        named = (
            {str(key): item for key, item in entries.items()} if isinstance(entries, dict) else {}
        )
        if name not in named:
            return list(named), name
        node = named[name]
    return [], ""
