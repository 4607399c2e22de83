"""A setting that names a class, and brings that class's options."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from odet.config.recipes.kinds import spelt, unknown_key
from odet.config.recipes.reading import typed
from odet.config.recipes.recipe import Recipe
from odet.findings import did_you_mean, some_of

_NAME_KEYS = ("name", "name_", "type")
_SAID = {bool: "true or false", float: "a number", tuple: "a list"}


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    setting: str
    name: str | None
    """None keeps the model's own, and changes only options."""
    options: dict[str, Any]

    @classmethod
    def of(cls, recipe: Recipe, setting: str, value: Any) -> Self:
        given = value if isinstance(value, dict) else {"name": value}
        options = {spelt(key): item for key, item in given.items() if item is not None}
        names = [str(options.pop(key)) for key in _NAME_KEYS if key in options]
        return cls(recipe, setting, next(iter(names), None), options)

    def among(self, names: Collection[str], ending: str = "") -> str:
        """In any letter case, and with or without an ending that they all have."""
        wanted = spelt(str(self.name)).removesuffix(ending.lower())
        if found := [name for name in names if name.removesuffix(ending).lower() == wanted]:
            return found[0]
        remedy = did_you_mean(str(self.name), names, f"Choose from {some_of(sorted(names), 16)}.")
        raise self.recipe.fault(self.setting, f"There is none named {self.name!r}.", remedy)

    def options_among(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Those that it takes, each of the type of its default. Any other is warned of."""
        for key in self.options.keys() - defaults.keys():
            remedy = did_you_mean(key, defaults, f"It takes {', '.join(defaults)}.")
            item = self.recipe.gathered.items[self.setting.partition(".")[0]]
            finding = unknown_key(f"{self.setting}.{key}", item.entries.get(key, item), remedy)
            self.recipe.gathered.findings.append(finding)
        return {key: self._like(key, defaults[key]) for key in self.options if key in defaults}

    def _like(self, key: str, default: Any) -> Any:
        value, wanted = self.options[key], _kind(default)
        if wanted in _SAID and isinstance(value, str):  # In quotes.
            value = typed(value)
        if wanted in _SAID and _kind(value) is not wanted:
            remedy = f"Give {_SAID[wanted]}, such as {default}."
            raise self.recipe.fault(f"{self.setting}.{key}", f"It is {value!r}.", remedy)
        return tuple(value) if isinstance(default, tuple) else value


def _kind(value: Any) -> type:
    return {int: float, list: tuple}.get(type(value), type(value))


def defaults_of(cls: type) -> dict[str, Any]:
    """The arguments that its own constructor names, with None for one that has no default."""
    return {
        name: None if parameter.default is parameter.empty else parameter.default
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
