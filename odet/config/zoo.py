"""Find experiments among many config files, and list the framework's own."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from odet.config.files import (
    find_config_file,
    is_recipe_file,
    locate,
    names_a_model,
    resolve,
    short_name,
    zoo_folder,
)
from odet.diagnostics.findings import OdetError, UsageError
from odet.folders import walk
from odet.project.generation import GENERATIONS

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # The compiled one is much faster.
_ESSENTIALS = ({"model", "data", "optimizer"}, {"model", "train_dataloader", "optim_wrapper"})
# Loading a file runs it, so one that sets none of these is taken for a script and left alone.
_CONFIG_NAMES = {"_base_", "model", "data", "train_dataloader"}


@dataclass(frozen=True)
class _Outline:
    """What a config's text shows, without running it."""

    names: frozenset[str]
    """The top-level names that it sets or inherits."""
    ancestors: frozenset[Path]
    is_read: bool = True


def is_folder(name: str) -> bool:
    return bool(name) and resolve(name).is_dir()  # An unset shell variable is not ".".


def experiments(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The configs that files and folders stand for, each once; and the files that are left out."""
    files = {file.resolve(): file for name in names for file in _files(name)}
    named = {resolve(name).resolve() for name in names}
    outline = cache(_outline)
    inherited = {
        ancestor
        for file in files
        if not is_recipe_file(file)
        for ancestor in outline(file).ancestors
    }

    def is_wanted(file: Path) -> bool:
        if is_recipe_file(file):
            return True
        found = outline(file)
        if file in inherited or "_base_" in file.parts:
            return any(found.names >= names for names in _ESSENTIALS)
        return file in named or not found.is_read or not found.names.isdisjoint(_CONFIG_NAMES)

    kept = [short_name(given) for file, given in files.items() if is_wanted(file)]
    return kept, [short_name(given) for file, given in files.items() if not is_wanted(file)]


def _files(name: str) -> Iterable[Path]:
    if not is_folder(name):
        return [find_config_file(name)]
    if not (files := sorted(_below(resolve(name)))):
        raise UsageError(
            "It holds no .py or .yaml file.", where=name, remedy="Give a folder of configs."
        )
    return files


def _below(folder: Path) -> Iterator[Path]:
    """The configs and recipes in a folder, without hidden files and the likes of `__init__.py`."""
    for parent, names in walk(folder, follows_links=False):
        files = (parent / name for name in names if not name.startswith("__"))
        yield from (file for file in files if file.suffix == ".py" or names_a_model(file))


def _outline(file: Path, children: frozenset[Path] = frozenset()) -> _Outline:
    """A broken file gives a partial outline. Its rehearsal will say what is wrong with it."""
    names: set[str] = set()
    ancestors: set[Path] = set()
    try:
        statements = ast.parse(source := file.read_bytes()).body
        names |= {"_base_"} if b"with read_base" in source else set()
        for statement in (one for one in statements if isinstance(one, ast.Assign)):
            names |= (targets := {getattr(target, "id", "") for target in statement.targets})
            bases = ast.literal_eval(statement.value) if "_base_" in targets else []
            for name in [bases] if isinstance(bases, str) else bases:
                if (base := locate(file.parent / name).resolve()) not in {file, *children}:
                    inherited = _outline(base, children | {file})
                    names |= inherited.names
                    ancestors |= {base, *inherited.ancestors}
    except (OdetError, OSError, SyntaxError, TypeError, ValueError):
        return _Outline(frozenset(names), frozenset(ancestors), is_read=False)
    return _Outline(frozenset(names), frozenset(ancestors))


@dataclass(frozen=True)
class Entry:
    """A config of the zoo, with what its family's metafile publishes."""

    name: str
    metrics: dict[str, str] = field(default_factory=dict)
    """By name, such as `box AP`. Some have a second figure in brackets."""
    memory: float | None = None
    """GB on each GPU, in training."""
    weights: str | None = None

    @property
    def family(self) -> str:
        return self.name.partition("::")[2].partition("/")[0]


def zoo_entries(pattern: str = "") -> list[Entry]:
    """The zoo's configs whose name has the pattern, which may have * and ?, in any letter case."""
    pattern = pattern.replace("\\", "/").lower()
    listed = (str(zoo_folder(one)) for one in GENERATIONS)
    names = (n for n in experiments(list(listed))[0] if fnmatchcase(n.lower(), f"*{pattern}*"))
    published = published_entries()
    return [published.get(name, Entry(name)) for name in names]


def published_entries() -> dict[str, Entry]:
    """The configs that the metafiles list, by name."""
    entries: dict[str, Entry] = {}
    for file in (f for one in GENERATIONS for f in sorted(zoo_folder(one).glob("*/metafile.yml"))):
        content = yaml.load(file.read_bytes(), _YAML_LOADER)
        for model in content if isinstance(content, list) else content.get("Models", ()):
            entry = _entry(model, file.parent)
            entries.setdefault(entry.name, entry)
    return entries


def _entry(model: dict[str, Any], family: Path) -> Entry:
    path = family.parent / model["Config"].removeprefix("configs/")
    if not path.exists():  # Some misspell their own folder.
        path = family / path.name
    published = (result.get("Metrics") or {} for result in model.get("Results") or ())
    return Entry(
        short_name(path),
        {name: str(value) for metrics in published for name, value in metrics.items()},
        (model.get("Metadata") or {}).get("Training Memory (GB)"),
        model.get("Weights"),
    )
