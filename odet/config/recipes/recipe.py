"""A recipe in use: its settings, where each was written, and what there is to say of them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from odet.compat.config_files import RECIPE_SUFFIXES, ZOO_PREFIX, locate
from odet.config.recipes.gathering import Gathered
from odet.config.recipes.reading import Item, bad_recipe, read_yaml
from odet.config.recipes.settings import TrainingConfig, gather_settings
from odet.findings import Finding, OdetError

_NAMES_A_MODEL = re.compile(rb"""(?im)^[^\w#\n]*model["']?\s*:[^#\n]*\.py""")


def is_recipe(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() in RECIPE_SUFFIXES
    return isinstance(source, TrainingConfig)


def names_a_model(file: Path) -> bool:
    """Tells a recipe from a data.yaml, or another tool's file. Without zero bytes, UTF-16 does."""
    if not (is_recipe(file) and file.is_file()):
        return False
    return _NAMES_A_MODEL.search(file.read_bytes().replace(b"\0", b"")) is not None


@dataclass(frozen=True)
class Recipe:
    settings: TrainingConfig
    gathered: Gathered
    file: Path | None
    name: str

    @classmethod
    def of(cls, source: Any, overrides: Mapping[str, Any]) -> Self:
        """From a file's name or a `TrainingConfig`."""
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

    def note(self, setting: str, message: str, remedy: str) -> None:
        finding = Finding("recipe-change", "note", self.where(setting), message, remedy)
        self.gathered.findings.append(finding)

    def refuse_both(self, one: str, other: str) -> None:
        if None not in (getattr(self.settings, one), getattr(self.settings, other)):
            raise self.fault(other, f"{one} is set too.", "Keep one of the two.")

    def path(self, text: str) -> str:
        """From the working directory; or from the recipe's folder, if only that has it."""
        if "://" in text or ZOO_PREFIX in text:
            return text
        path = Path(text if os.path.lexists(text) else text.replace("\\", "/")).expanduser()
        beside = self.file.parent / path if self.file else path
        return (beside if beside.exists() and not path.exists() else path).as_posix()

    def text(self) -> str:
        """As MMCV keeps each file of a config: its absolute path, then what it names."""
        return f"{self.file.absolute()}\n{self.settings.model}\n" if self.file else ""

    def model_file(self) -> Path:
        remedy = "`odet configs` lists the zoo. A .py config of your own will do too."
        if self.settings.model is None:
            unread = "".join(f"\n{finding}" for finding in self.gathered.findings)
            raise self.fault("model", f"The recipe names no model.{unread}", remedy)
        try:
            file = locate(self.path(self.settings.model))
        except OdetError as error:
            if ZOO_PREFIX not in (name := self.settings.model):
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
