"""A loaded recipe: its settings, the line of each, and the findings about them."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from odet.config.files import has_prefix, is_recipe_file, locate
from odet.diagnostics.findings import Finding, OdetError, did_you_mean, some_of
from odet.recipes.reading import (
    GivenSettings,
    Item,
    bad_recipe,
    normalise_key,
    read_yaml,
    typed,
    unknown_key,
)
from odet.recipes.settings import TrainingConfig, gather_settings

_NAME_KEYS = ("name", "name_", "type")
_TYPE_WORDS = {bool: "true or false", float: "a number", tuple: "a list"}


@dataclass(frozen=True)
class Recipe:
    settings: TrainingConfig
    gathered: GivenSettings
    file: Path | None
    name: str

    @classmethod
    def of(cls, source: Any, overrides: Mapping[str, Any]) -> Self:
        """Load a recipe from a file's name or a `TrainingConfig`."""
        if isinstance(source, TrainingConfig):
            file, name = None, "TrainingConfig"
            document = Item.of(source.to_dict(), name)
        else:
            file, name = locate(source), os.fspath(source)
            document = read_yaml(file, name)
        gathered = gather_settings(document, overrides)
        return cls(TrainingConfig(**gathered.values), gathered, file, name)

    def where(self, setting: str) -> str:
        item = self.gathered.items.get(setting.partition(".")[0])
        if item and item.where == "override":
            return f"override {setting}"
        inner = item and item.entries.get(setting.partition(".")[2], item)
        return f"{inner.where if inner else self.name}: {setting}"

    def fault(self, setting: str, message: str, remedy: str) -> OdetError:
        return bad_recipe(message, self.where(setting), remedy)

    def placed(self, error: OdetError, setting: str) -> OdetError:
        """The same error, at the line of that setting."""
        return OdetError.of(replace(error.finding, where=self.where(setting)))

    def note(self, setting: str, message: str, remedy: str) -> None:
        finding = Finding("recipe-change", "note", self.where(setting), message, remedy)
        self.gathered.findings.append(finding)

    def first_given(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if getattr(self.settings, name) is not None), None)

    def refuse_both(self, one: str, other: str) -> None:
        if None not in (getattr(self.settings, one), getattr(self.settings, other)):
            raise self.fault(other, f"{one} is set too.", "Keep one of the two.")

    def path(self, text: str) -> str:
        """Resolve a path from the working directory, or else from the recipe's folder."""
        if "://" in text or has_prefix(text):
            return text
        path = Path(text if os.path.lexists(text) else text.replace("\\", "/")).expanduser()
        beside = self.file.parent / path if self.file else path
        return (beside if beside.exists() and not path.exists() else path).as_posix()

    def text(self) -> str:
        """The recipe's part of `cfg.text`, where MMCV starts each file with its absolute path."""
        return f"{self.file.absolute()}\n{self.settings.model}\n" if self.file else ""

    def model_file(self) -> Path:
        remedy = "`odet configs` lists the zoo. A .py config of your own will do too."
        if self.settings.model is None:
            unread = "".join(f"\n{finding}" for finding in self.gathered.findings)
            raise self.fault("model", f"The recipe names no model.{unread}", remedy)
        try:
            file = locate(self.path(self.settings.model))
        except OdetError as error:
            if not has_prefix(name := self.settings.model):
                message = f"There is no {name} in {Path.cwd()}, or beside the recipe."
                remedy = f"Give its whole path. `odet configs {Path(name).stem}` searches the zoo."
                raise self.fault("model", message, remedy) from None
            raise self.fault("model", f"There is no {name}.", error.finding.remedy) from None
        if file.suffix != ".py":
            raise self.fault("model", f"{self.settings.model} is not a .py config.", remedy)
        return file


def listed(names: str | list[str] | None) -> list[str]:
    """`cat, dog` is a list, though YAML takes it for one text."""
    parts = names.split(",") if isinstance(names, str) else names or []
    return [part.strip() for part in parts]


@dataclass(frozen=True)
class Choice:
    """A setting that names a component, such as an optimizer, and may give its options."""

    recipe: Recipe
    setting: str
    name: str | None
    """None keeps the model's component, and changes only its options."""
    options: dict[str, Any]

    @classmethod
    def of(cls, recipe: Recipe, setting: str, value: Any) -> Self:
        given = value if isinstance(value, dict) else {"name": value}
        options = {normalise_key(key): item for key, item in given.items() if item is not None}
        names = [str(options.pop(key)) for key in _NAME_KEYS if key in options]
        return cls(recipe, setting, next(iter(names), None), options)

    def among(self, names: Collection[str], ending: str = "") -> str:
        """The chosen one of `names`. Letter case does not matter, nor does their common ending."""
        wanted = normalise_key(str(self.name)).removesuffix(ending.lower())
        if found := [name for name in names if name.removesuffix(ending).lower() == wanted]:
            return found[0]
        remedy = did_you_mean(str(self.name), names, f"Choose from {some_of(sorted(names), 16)}.")
        raise self.recipe.fault(self.setting, f"There is none named {self.name!r}.", remedy)

    def options_among(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The options that the component takes, typed like their defaults. Others get a warning."""
        for key in self.options.keys() - defaults.keys():
            remedy = did_you_mean(key, defaults, f"It takes {', '.join(defaults)}.")
            item = self.recipe.gathered.items[self.setting.partition(".")[0]]
            finding = unknown_key(f"{self.setting}.{key}", item.entries.get(key, item), remedy)
            self.recipe.gathered.findings.append(finding)
        return {
            key: self._typed_like(key, defaults[key]) for key in self.options if key in defaults
        }

    def _typed_like(self, key: str, default: Any) -> Any:
        value, wanted = self.options[key], _kind(default)
        if wanted in _TYPE_WORDS and isinstance(value, str):  # It was written in quotes.
            value = typed(value)
        if wanted in _TYPE_WORDS and _kind(value) is not wanted:
            remedy = f"Give {_TYPE_WORDS[wanted]}, such as {default}."
            raise self.recipe.fault(f"{self.setting}.{key}", f"It is {value!r}.", remedy)
        return tuple(value) if isinstance(default, tuple) else value


def _kind(value: Any) -> type:
    return {int: float, list: tuple}.get(type(value), type(value))


def defaults_of(cls: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that its own constructor names, with None for one that has no default."""
    return {
        name: None if parameter.default is parameter.empty else parameter.default
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def is_recipe(source: object) -> bool:
    return is_recipe_file(source) or isinstance(source, TrainingConfig)
