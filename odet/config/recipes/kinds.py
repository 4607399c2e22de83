"""The types of a recipe's settings: taking a value as one, and saying one in words."""

import re
from collections.abc import Iterator
from contextlib import suppress
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import msgspec

from odet.config.recipes.reading import Item, bad_recipe, repeated
from odet.findings import Finding, did_you_mean

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOUNDS = {"ge": "from", "gt": "above", "le": "up to", "lt": "below"}


def spelt(key: str) -> str:
    """`Batch-Size` is `batch_size`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def unknown_key(key: str, item: Item, remedy: str) -> Finding:
    message = "A recipe has no such setting, so it changes nothing."
    return Finding("unread-setting", "warning", f"{item.where}: {key}", message, remedy)


def taken_as(kind: Any, name: str, item: Item, findings: list[Finding]) -> Any:
    """The item's value in that type. What is left of it unread goes to `findings`."""
    if item.value is None:
        return None
    table = next(filter(is_typeddict, _options(kind)), None)
    if table and isinstance(item.value, dict):
        return _table(table, name, item, findings)
    lowered = item.text.lower() if isinstance(item.text, str) else item.text
    readings = [(item.value, True), (item.text, True), (lowered, True), (item.value, False)]
    for value, is_strict in readings:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value, kind, strict=is_strict)
    raise bad_recipe(f"It is {item.text!r}.", f"{item.where}: {name}", f"Give {in_words(kind)}.")


def _table(table: Any, name: str, item: Item, findings: list[Finding]) -> dict[str, Any]:
    kinds, seen = get_type_hints(table, include_extras=True), dict[str, Item]()
    for key, entry in item.entries.items():
        if spelt(key) not in kinds:
            remedy = did_you_mean(key, kinds, f"{name} takes {', '.join(kinds)}.")
            findings.append(unknown_key(f"{name}.{key}", entry, remedy))
        elif (earlier := seen.setdefault(spelt(key), entry)) is not entry:
            raise repeated(f"{name}.{key}", entry, earlier)
    values = {
        key: taken_as(kinds[key], f"{name}.{key}", one, findings) for key, one in seen.items()
    }
    return {key: value for key, value in values.items() if value is not None}


def _options(kind: Any) -> Iterator[Any]:
    if get_origin(kind) in (Union, UnionType):
        yield from (option for option in get_args(kind) if option is not NoneType)
    else:
        yield kind


def in_words(kind: Any) -> str:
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
    return {list: "a list", dict: "`name: value` pairs"}.get(origin) or _WORDS[kind]
