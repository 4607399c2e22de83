"""Find the file and line, the override or the recipe's setting that set a config key."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from odet.config.files import has_prefix, short_name
from odet.config.sections import ABSENT, is_within, lookup, plain, same
from odet.config.syntax import Syntax, Trace
from odet.diagnostics.findings import Finding
from odet.diagnostics.releases import enclosing_package
from odet.diagnostics.user_code import is_user_file
from odet.framework import ParsedFile

_KEY = re.compile(r"\w+(\.[\w-]+)*")
_FILE_NAME = re.compile(r".+\.(pth?|py|json|txt|xml|pkl|log|safetensors|jpe?g|png)")
_WHOLE_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


@dataclass(eq=False)
class ConfigFile:
    name: str
    source: bytes
    values: dict[str, Any]
    """Its settings with those that it inherits, before any `${key}` is filled in."""
    bases: list["ConfigFile"]
    is_in_package: bool = False
    """Whether it is one of the pure-Python configs inside the `mmdet` package."""

    @classmethod
    def of(cls, parsed: ParsedFile) -> "ConfigFile":
        path, bases = parsed.path, [cls.of(base) for base in parsed.bases]
        source = path.read_bytes() if path.suffix == ".py" else b""  # A base may be YAML.
        is_in_package = enclosing_package(path, "mmdet") is not None and not is_user_file(str(path))
        return cls(short_name(path), source, plain(parsed.values), bases, is_in_package)

    @property
    def is_users(self) -> bool:
        return not (has_prefix(self.name) or self.is_in_package)

    @cached_property
    def syntax(self) -> Syntax:
        return Syntax(self.source)

    def lineage(self) -> Iterator["ConfigFile"]:
        """This file, then all that it inherits from."""
        yield self
        for base in self.bases:
            yield from base.lineage()

    def origin(self, path: list[str]) -> "Origin":
        """Where a key of `values` was set.

        If this file's text does not show the key, it comes from a base that has the same value.
        """
        trace, value = self.syntax.trace(path), lookup(self.values, path)
        if trace.depth < len(path):
            for base in self.bases:
                if same(lookup(base.values, path), value):
                    return base.origin(path)
        return Origin(self, trace)


@dataclass(frozen=True)
class Origin:
    """Where one key was set."""

    file: ConfigFile | None = None
    """None for an override, and for a recipe's setting."""
    trace: Trace = field(default_factory=Trace)
    setting: str | None = None
    """The recipe's setting that set the key, with its file and line."""

    @property
    def is_users(self) -> bool:
        return self.file is None or self.file.is_users

    def __str__(self) -> str:
        if self.file is None:
            return self.setting or "override"
        return f"{self.file.name}:{self.trace.line}" if self.trace.line else self.file.name


@dataclass(frozen=True)
class RecipeOrigins:
    places: Mapping[str, str]
    """For each config key, the setting that changed it, with its line. Later entries win."""
    remedies: Mapping[str, str]
    """For each config key, the setting with which a recipe can change it."""

    def place_of(self, key: str) -> str | None:
        return next(
            (at for name, at in reversed([*self.places.items()]) if is_within(key, name)), None
        )

    def hint(self, key: str) -> str:
        names = sorted((name for name in self.remedies if is_within(key, name)), key=len)
        setting = self.remedies[names[-1]] if names else "overrides"
        return f" The recipe's setting for it is `{setting}`."


@dataclass(frozen=True)
class Origins:
    """Where each key of a config was set. It is empty for a config that is passed as an object."""

    top: ConfigFile | None = None
    name: str = ""
    """The config as the user named it."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    recipe: RecipeOrigins | None = None

    @classmethod
    def of(cls, parsed: ParsedFile, name: str, overrides: Mapping[str, Any]) -> Self:
        return cls(ConfigFile.of(parsed), name, plain(overrides))

    @property
    def files(self) -> list[ConfigFile]:
        return list(self.top.lineage()) if self.top else []

    @cached_property
    def zoo_values(self) -> dict[str, Any]:
        """What the config would be with the zoo's files alone."""
        zoo = (file for file in reversed(self.files) if not file.is_users)
        return {name: value for file in zoo for name, value in file.values.items()}

    def find(self, key: str) -> Origin | None:
        """What set the key, or else its nearest parent that exists."""
        if self.top is None:
            return None
        path = self._past_references(key.split("."), self.top.values)
        for length in range(len(path), 0, -1):
            is_in_files = lookup(self.top.values, path[:length]) is not ABSENT
            if self._is_overridden(".".join(path[:length]), is_new=not is_in_files):
                return Origin()
            if self.recipe and (setting := self.recipe.place_of(".".join(path[:length]))):
                return Origin(setting=setting)
            if is_in_files:
                return self.top.origin(path[:length])
        return None

    def is_users(self, key: str) -> bool:
        origin = self.find(key)
        return origin is not None and origin.is_users

    def place(self, finding: Finding) -> Finding:
        """The same finding with its key's file and line. Any other place stays as it is."""
        key = finding.where.removeprefix(f"{self.name}: ")
        is_path = key == finding.where and (_FILE_NAME.fullmatch(key) or os.path.lexists(key))
        origin = self.find(key) if _KEY.fullmatch(key) and not is_path else None
        if origin is None:
            return finding
        if self.recipe and origin.file and not origin.is_users and "." in key:
            finding = replace(finding, remedy=finding.remedy + self.recipe.hint(key))
        return replace(finding, where=self.place_of(key))

    def place_of(self, key: str) -> str:
        """The key with the file and line, the override or the recipe's setting that set it."""
        if (origin := self.find(key)) is None:
            return key
        if origin.setting:
            return f"{origin} ({key})"
        return f"{origin}: {key}" if origin.file else f"{origin} {key}"

    def _is_overridden(self, key: str, *, is_new: bool) -> bool:
        for name, value in self.overrides.items():
            if is_within(key, name):
                rest = key.split(".")[name.count(".") + 1 :]
                # A dictionary is merged, so it sets only the keys that it has.
                if not isinstance(value, Mapping) or lookup(value, rest) is not ABSENT:
                    return True
            elif is_new and is_within(name, key):
                return True
        return False

    def _past_references(self, path: list[str], values: Mapping[str, Any]) -> list[str]:
        """Follow a "${key}" on the path, because its content was set where that key was."""
        for length in range(1, len(path)):
            value = lookup(values, path[:length])
            if isinstance(value, str) and (reference := _WHOLE_REFERENCE.fullmatch(value)):
                is_replaced = self._is_overridden(".".join(path), is_new=False)
                return path if is_replaced else [*reference[1].split("."), *path[length:]]
        return path
