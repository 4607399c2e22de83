"""Read a recipe's YAML as people type it, and gather its settings with their lines."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    Self,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec
import yaml

from odet.config.extras import Count
from odet.data.limits import LARGEST_YAML
from odet.data.parsing import TooManyValuesError, require_bounded
from odet.diagnostics.findings import Finding, OdetError, did_you_mean, near_names
from odet.storage.files import require_known_version

_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d{3}){0,9}")  # Python refuses thousands of digits.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_BLANKS = re.compile(r"(?m)^[^\S\r\n]+|(?<=[:,-])[^\S\r\n]+|[^\S\r\n]+(?=#|\r?$)")
_CHARACTER_CODE = re.compile(r"x[0-9A-F]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[\r\n]")
_KNOWN_TAG = re.compile(r"tag:yaml\.org,2002:(\w+|python/tuple)")

_TYPE_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOUNDS = {"ge": "from", "gt": "above", "le": "up to", "lt": "below"}

# `data: FOLDER` is short for the category's main setting.
_SHORT_FOR = {"data": "dataset_dir", "metrics": "metric", "device": "device_str"}
# The settings that a dotted key reaches into. Others, such as `optimizer.lr`, are config keys.
_DOTTED_SETTINGS = (
    "loss",
    "lr_scheduler_type",
    "early_stopping",
    "model_checkpoint",
    "tensorboard",
)
# What PaddleX and other tools call a setting.
_ALIASES = {
    "dataset_dir": ("dataset", "data_dir", "data_root", "path"),
    "classes": ("names", "class_names"),
    "image_size": ("imgsz", "img_size", "img_scale"),
    "tile_size": ("tile", "slice_size"),
    "keep_empty_images": ("filter_empty_gt", "backgrounds"),
    "flips": ("fliplr", "flipud", "hflip", "vflip"),
    "scale_jitter": ("scale", "zoom"),
    "color_jitter": ("hsv_h", "hsv_s", "hsv_v"),
    "output_dir": ("output", "work_dir"),
    "pretrained": ("pretrain_weight_path", "weights", "load_from"),
    "resume_from": ("resume_path", "resume"),
    "epoch_num": ("epochs", "epochs_iters", "max_epochs", "num_epochs"),
    "batch_size": ("batch", "samples_per_gpu"),
    "dataloader_num_workers": ("workers", "num_workers", "workers_per_gpu"),
    "lr": ("learning_rate", "lr0"),
    **{f"optimizer: {{{name}: ...}}": (name,) for name in ("weight_decay", "momentum")},
    "lr_scheduler_type": ("scheduler", "schedule", "lr_scheduler"),
    "print_steps": ("log_interval",),
    "early_stopping: {patience: ...}": ("patience",),
    "model_checkpoint": ("save_interval", "max_keep_ckpts", "save_best", "keep_last"),
}


@dataclass(frozen=True)
class Item:
    """A value, before the setting that it is for has said which type it takes."""

    value: Any
    text: Any
    """The same with each word as it was typed: a class may be called `no` or `007`."""
    where: str
    entries: dict[str, "Item"] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any, where: str) -> Self:
        if isinstance(value, Mapping):
            return cls.mapping({str(key): cls.of(one, where) for key, one in value.items()}, where)
        if isinstance(value, list | tuple):
            return cls.sequence([cls.of(one, where) for one in value], where)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        return cls(value, str(value) if type(value) in (int, float) else value, where)

    @classmethod
    def mapping(cls, entries: dict[str, "Item"], where: str) -> Self:
        values = {key: item.value for key, item in entries.items()}
        return cls(values, values, where, entries)

    @classmethod
    def sequence(cls, items: list["Item"], where: str) -> Self:
        return cls([item.value for item in items], [item.text for item in items], where)


def bad_recipe(message: str, where: str, remedy: str) -> OdetError:
    return OdetError(message, code="bad-config", where=where, remedy=remedy)


def typed(word: str) -> Any:
    """Unlike in YAML 1.1, `1e-4` is a number, `010` is ten, and `12:30` is text."""
    if word in _NULLS:
        return None
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _NUMBER.fullmatch(word) else _BOOLEANS.get(word.lower(), word)


class _Loader(yaml.SafeLoader):
    """Accepts text that was pasted from a web page, and Windows paths in double quotes."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Tabs and no-break spaces become spaces, except inside a value.
        self.buffer = _BLANKS.sub(lambda run: " " * len(run[0].expandtabs(4)), self.buffer)
        self.buffer = re.sub(r"(?m)^```", "#``", self.buffer)  # Markdown's code fences.

    @property  # type: ignore[misc]
    def ESCAPE_REPLACEMENTS(self) -> dict[str, str]:  # noqa: N802
        """In "C:\\data\\new", nobody means a line break."""
        if _CHARACTER_CODE.match(ahead := self.prefix(9)):
            return {}
        return {ahead[0]: ahead[0] if ahead[0] in '\\" ' else f"\\{ahead[0]}"}


def read_yaml(file: Path, name: str) -> Item:
    try:
        if file.stat().st_size > LARGEST_YAML:
            raise _too_large(name, f"it is above the limit of {LARGEST_YAML // 2**20} MB")
        nodes = list(yaml.compose_all(file.read_bytes(), _Loader))
        for node in nodes:
            require_bounded(node)
        documents = [_item(node, name) for node in nodes]
    except (TooManyValuesError, RecursionError) as error:
        is_deep = isinstance(error, RecursionError)
        raise _too_large(name, "it is nested too deeply" if is_deep else str(error)) from None
    except yaml.MarkedYAMLError as error:
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        begun = f" It is {error.context}, from line {marks[-1].line + 1}." * bool(error.context)
        raise bad_recipe(
            f"This is not valid YAML: {error.problem}.{begun}",
            f"{name}:{marks[0].line + 1}",
            "Write `name: value`, with the space. Indent a category's settings alike: "
            "all by spaces, or all by tabs.",
        ) from None
    except (yaml.YAMLError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise bad_recipe(f"It cannot be read: {reason}.", name, "Save it as UTF-8 text.") from None
    first, *others = [one for one in documents if one.value is not None] or [Item.of({}, name)]
    if others:
        raise bad_recipe("A second document begins here.", others[0].where, "Remove the `---`.")
    return first


def _too_large(name: str, reason: str) -> OdetError:
    return bad_recipe(f"It is no recipe: {reason}.", name, "Check that it is the right file.")


def _item(node: yaml.Node, name: str, line: int | None = None) -> Item:
    where = f"{name}:{(node.start_mark.line if line is None else line) + 1}"
    if not _KNOWN_TAG.fullmatch(node.tag):
        raise bad_recipe(f"A recipe cannot hold a {node.tag}.", where, "Give a plain value.")
    if isinstance(node, yaml.SequenceNode):
        return Item.sequence([_item(one, name) for one in node.value], where)
    if isinstance(node, yaml.ScalarNode):
        return Item(node.value if node.style else typed(node.value), node.value, where)
    merged: dict[str, Item] = {}
    entries: dict[str, Item] = {}
    for key, value in node.value:
        if key.value == "<<":
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _item(source, name).entries | merged
        else:
            item = _item(value, name, key.start_mark.line)
            if (earlier := entries.setdefault(str(key.value), item)) is not item:
                raise repeated(str(key.value), item, earlier)
    return Item.mapping(merged | entries, where)


def repeated(name: str, item: Item, earlier: Item) -> OdetError:
    message = f"It is set already, at {earlier.where}."
    return bad_recipe(message, f"{item.where}: {name}", "Keep one, or join the two.")


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if typed(data) == data else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def yaml_text(content: Mapping[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def normalise_key(key: str) -> str:
    """`Batch-Size` is `batch_size`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def unknown_key(key: str, item: Item, remedy: str) -> Finding:
    message = "A recipe has no such setting, so it changes nothing."
    return Finding("unread-setting/unknown-key", "warning", f"{item.where}: {key}", message, remedy)


def converted(kind: Any, name: str, item: Item, findings: list[Finding]) -> Any:
    """Convert the item's value to that type. Unknown keys inside it are added to `findings`."""
    if item.value is None:
        return None
    table = next(filter(is_typeddict, _options(kind)), None)
    if table and isinstance(item.value, dict):
        return _table(table, name, item, findings)
    lowered = item.text.lower() if isinstance(item.text, str) else item.text
    readings = [(item.value, True), (item.text, True), (lowered, True), (item.value, False)]
    for value, is_strict in readings:
        with suppress(msgspec.ValidationError, UnicodeEncodeError):  # As for the escape "\ud800".
            return msgspec.convert(value, kind, strict=is_strict)
    raise bad_recipe(f"It is {item.text!r}.", f"{item.where}: {name}", f"Give {in_words(kind)}.")


def _table(table: Any, name: str, item: Item, findings: list[Finding]) -> dict[str, Any]:
    kinds, seen = get_type_hints(table, include_extras=True), dict[str, Item]()
    for key, entry in item.entries.items():
        if normalise_key(key) not in kinds:
            remedy = did_you_mean(key, kinds, f"{name} takes {', '.join(kinds)}.")
            findings.append(unknown_key(f"{name}.{key}", entry, remedy))
        elif (earlier := seen.setdefault(normalise_key(key), entry)) is not entry:
            raise repeated(f"{name}.{key}", entry, earlier)
    values = {
        key: converted(kinds[key], f"{name}.{key}", one, findings) for key, one in seen.items()
    }
    return {key: value for key, value in values.items() if value is not None}


def _options(kind: Any) -> Iterator[Any]:
    if get_origin(kind) in (Union, UnionType):
        yield from (option for option in get_args(kind) if option is not NoneType)
    else:
        yield kind


def in_words(kind: Any) -> str:
    """Describe a type for a message, as in "a whole number from 1"."""
    return ", or ".join(map(_option_in_words, _options(kind)))


def _option_in_words(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        base, limits = arguments
        bounds = ((word, getattr(limits, name)) for name, word in _BOUNDS.items())
        said = "".join(f" {word} {bound}" for word, bound in bounds if bound is not None)
        return limits.description or in_words(base) + said
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if is_typeddict(kind):
        return "{" + ", ".join(kind.__annotations__) + "}"
    return {list: "a list", dict: "`name: value` pairs"}.get(origin) or _TYPE_WORDS[kind]


@dataclass
class GivenSettings:
    """The settings of a recipe and its overrides, by name."""

    values: dict[str, Any] = field(default_factory=dict)
    items: dict[str, Item] = field(default_factory=dict)
    """Each setting as it was written."""
    findings: list[Finding] = field(default_factory=list)
    config_overrides: dict[str, Any] = field(default_factory=dict)
    """The command's overrides that name no setting, and so are for the compiled config."""


def gather(
    document: Item,
    overrides: Mapping[str, Any],
    kinds: Mapping[str, Any],
    categories: Mapping[str, str | None],
    newest_version: int,
) -> GivenSettings:
    found = GivenSettings()
    for name, item in _entries(document, categories, found.findings):
        if name == "version":
            version = converted(Count, name, item, found.findings) or newest_version
            require_known_version({"version": version}, newest_version, item.where)
        elif (earlier := found.items.setdefault(name, item)) is not item:
            raise repeated(name, item, earlier)
    for key, value in overrides.items():
        if path := _setting_path(key, categories):
            found.items[path[0]] = _assigned(found.items.get(path[0]), path[1:], value)
        else:
            found.config_overrides[key] = value
    if listed := found.items.get("device_str"):  # It may be a list, such as [0, 1].
        text = ",".join(map(str, listed.text)) if isinstance(listed.text, list) else listed.text
        found.items["device_str"] = Item(listed.value, text, listed.where)
    for name, item in found.items.items():
        found.values[name] = converted(kinds[name], name, item, found.findings)
    return found


def _entries(
    section: Item, categories: Mapping[str, str | None], findings: list[Finding]
) -> Iterator[tuple[str, Item]]:
    """Names are unique, so a setting is found under any category, or under none."""
    if section.value is not None and not isinstance(section.value, dict):
        remedy = "Write `name: value`, with the space, on a line for each setting. "
        remedy += "A path to data goes in dataset_dir, and the name of a split in train_split."
        raise bad_recipe(f"Expected settings, but found {section.text!r}.", section.where, remedy)
    for key, item in section.entries.items():
        name = normalise_key(key)
        if name in _SHORT_FOR and not isinstance(item.value, dict | None):
            yield _SHORT_FOR[name], item
        elif name in categories.values():
            yield from _entries(item, categories, findings)
        elif path := _setting_path(name, categories):
            yield path[0], item if len(path) == 1 else _nested(path[1:], item)
        elif name == "version":
            yield name, item
        else:
            findings.append(unknown_key(key, item, suggest_setting(name, categories)))


def suggest_setting(name: str, categories: Mapping[str, str | None]) -> str:
    if name in ("num_classes", "nc"):
        return "Leave it out: the classes come from the data."
    aliases = {alias: setting for setting, names in _ALIASES.items() for alias in names}
    if meant := near_names(name, aliases, 1 if near_names(name, categories, 0.8) else 0.8):
        return f"Did you mean {aliases[meant[0]]!r}?"
    names = [*categories, *filter(None, categories.values())]
    return did_you_mean(name, names, "`odet configs --recipe` lists the settings.")


def _setting_path(key: str, categories: Mapping[str, str | None]) -> list[str] | None:
    """The setting that a dotted key names, and the place inside it."""
    path = key.split(".")
    if has_category := len(path) > 1 and categories.get(normalise_key(path[1])) == normalise_key(
        path[0]
    ):
        del path[0]
    name = normalise_key(path[0])
    is_setting = name in categories and (has_category or len(path) == 1 or name in _DOTTED_SETTINGS)
    return [name, *path[1:]] if is_setting else None


def _nested(path: list[str], item: Item) -> Item:
    return Item.mapping({path[0]: _nested(path[1:], item)}, item.where) if path else item


def _assigned(old: Item | None, path: list[str], value: Any) -> Item:
    if not path:
        return Item.of(value, "override")
    entries = dict(old.entries) if old else {}
    if old and isinstance(old.value, str):  # A name, to which this adds an option.
        entries["name"] = old
    entries[path[0]] = _assigned(entries.get(path[0]), path[1:], value)
    return Item.mapping(entries, old.where if old else "override")
