"""YAML as people type it, with the line of each value, and both readings of each word."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from odet.findings import OdetError

_INTEGER = re.compile(r"[-+]?\d+(_\d{3})*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL", "None")
_BLANKS = re.compile(r"(?m)^[^\S\r\n]+|(?<=[:,-])[^\S\r\n]+|[^\S\r\n]+(?=#|\r?$)")
_CHARACTER_CODE = re.compile(r"x[0-9A-F]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[\r\n]")
_KNOWN_TAG = re.compile(r"tag:yaml\.org,2002:(\w+|python/tuple)")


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
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Tabs, and the no-break spaces of web pages, where they only separate.
        self.buffer = _BLANKS.sub(lambda run: " " * len(run[0].expandtabs(4)), self.buffer)
        self.buffer = re.sub(r"(?m)^```", "#``", self.buffer)  # Copied along from a page.

    @property  # type: ignore[misc]
    def ESCAPE_REPLACEMENTS(self) -> dict[str, str]:  # noqa: N802
        """In "C:\\data\\new", nobody means a line break."""
        if _CHARACTER_CODE.match(ahead := self.prefix(9)):
            return {}
        return {ahead[0]: ahead[0] if ahead[0] in '\\" ' else f"\\{ahead[0]}"}


def read_yaml(file: Path, name: str) -> Item:
    try:
        documents = [_item(node, name) for node in yaml.compose_all(file.read_bytes(), _Loader)]
    except yaml.MarkedYAMLError as error:
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        begun = f" It is {error.context}, from line {marks[-1].line + 1}." * bool(error.context)
        raise bad_recipe(
            f"This is not valid YAML: {error.problem}.{begun}",
            f"{name}:{marks[0].line + 1}",
            "Write `name: value`, with the space. Indent a category's settings alike: "
            "all by spaces, or all by tabs.",
        ) from None
    except (yaml.YAMLError, RecursionError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise bad_recipe(f"It cannot be read: {reason}.", name, "Save it as UTF-8 text.") from None
    first, *others = [one for one in documents if one.value is not None] or [Item.of({}, name)]
    if others:
        raise bad_recipe("A second document begins here.", others[0].where, "Remove the `---`.")
    return first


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
