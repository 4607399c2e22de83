"""Apply `a.b.0.c=1` overrides to a config."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from odet.compat import setup
from odet.findings import Finding, UsageError, near_names

_DELETE = "_delete_"


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` texts as MMCV's `DictAction` does."""
    parsed: dict[str, Any] = {}
    for assignment in assignments:
        setup()
        from mmcv import DictAction

        result = Namespace()
        try:
            DictAction([], "values")(None, result, [assignment])
        except AssertionError:
            raise UsageError(
                "The brackets do not balance.",
                where=assignment,
                remedy='Write a list as "key=[1,2]", with the quotes.',
            ) from None
        parsed.update(result.values)
    return parsed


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
    """Overrides that make a new key next to one that is spelt almost the same."""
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
