"""Walk a config, compare two, and record every change that odet makes to one."""

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import reduce
from itertools import zip_longest
from numbers import Real
from typing import Any

ABSENT: Any = object()
"""What `lookup` gives for a key that is not there. None is a value that a config may set."""


@dataclass(frozen=True)
class Change:
    """One setting that odet changed. None stands for an absent key."""

    key: str
    before: Any
    after: Any


@dataclass(frozen=True, eq=False)
class Section:
    """A dictionary inside a config, which knows its dotted key and records what is changed in it.

    It reads by item only, because a todd config keeps its own storage in the attribute `data`.
    """

    values: MutableMapping[str, Any]
    key: str = ""
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def of(cls, cfg: Any) -> "Section":
        """The top of an MMCV config, a todd config or a dictionary."""
        return cls(cfg if isinstance(cfg, MutableMapping) else cfg._cfg_dict)

    def key_of(self, name: object) -> str:
        return f"{self.key}.{name}" if self.key else str(name)

    def get(self, name: str, default: Any = None) -> Any:
        """The setting of that name, or at that dotted key."""
        owner, name = self._owner(name)
        value = owner.values.get(name)
        return default if value is None else value

    def number(self, name: str, default: float = math.nan) -> float:
        """A numeric setting. Any other value gives NaN, with which no comparison holds."""
        value: Any = self.get(name, default)
        is_number = isinstance(value, Real)
        return value if is_number else math.nan

    def child(self, name: str) -> "Section":
        """The dictionary of that name or dotted key. It is empty if there is none."""
        value = self.get(name)
        values = value if isinstance(value, MutableMapping) else {}
        return Section(values, self.key_of(name), self.changes)

    def _owner(self, key: str) -> tuple["Section", str]:
        """The dictionary that holds a dotted key, and its name there."""
        if not isinstance(key, str) or "." not in key or key in self.values:
            return self, key
        parent, _, name = key.rpartition(".")
        return self.child(parent), name

    def sections(self, path: str) -> list["Section"]:
        """The dictionaries at a dotted path: none, one, or those in a list there."""
        name, _, rest = path.partition(".")
        found = list(self._within(self.values.get(name), self.key_of(name)))
        return [inner for section in found for inner in section.sections(rest)] if rest else found

    def ensure(self, name: str) -> "Section":
        """The dictionary of that name, which is made if there is none."""
        if "." in name:
            return reduce(Section.ensure, name.split("."), self)
        if self.values.get(name) is None:
            self.values[name] = {}
        return Section(self.values[name], self.key_of(name), self.changes)

    def walk(self, path: str = "") -> Iterator["Section"]:
        """Every dictionary at and below a path, outermost first."""
        for section in self.sections(path) if path else [self]:
            yield section
            for name, value in list(section.values.items()):
                for child in section._within(value, section.key_of(name)):
                    yield from child.walk()

    def _within(self, value: Any, key: str) -> Iterator["Section"]:
        if isinstance(value, MutableMapping):
            yield Section(value, key, self.changes)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from self._within(item, f"{key}.{index}")

    def set(self, name: str, value: Any) -> None:
        if self.get(name) != value:
            parent, _, name = name.rpartition(".")
            owner = self.ensure(parent) if parent else self
            owner.record(name, value)
            owner.values[name] = value

    def drop(self, name: str) -> None:
        owner, name = self._owner(name)
        if owner.values.get(name) is not None:
            owner.record(name, None)
            del owner.values[name]

    def cap(self, name: str, limit: int) -> None:
        """Lower a number to `limit`, if it is set and above."""
        if isinstance(value := self.get(name), int) and value > limit:
            self.set(name, limit)

    def record(self, name: str, value: Any) -> None:
        self.changes.append(Change(self.key_of(name), plain(self.values.get(name)), plain(value)))


def net_changes(changes: list[Change]) -> list[Change]:
    """One change for each key, from its first value to its last."""
    first = {change.key: change.before for change in reversed(changes)}
    last = {change.key: change.after for change in changes}
    return [Change(key, first[key], after) for key, after in last.items() if first[key] != after]


def plain(value: Any) -> Any:
    """A deep copy of a config's structure in built-in containers, with nothing shared."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    return value


def lookup(value: Any, path: Sequence[str]) -> Any:
    """The value at the parts of a dotted key, or `ABSENT`."""
    for name in path:
        if isinstance(value, Mapping):
            value = value.get(name, ABSENT)
        elif isinstance(value, list | tuple) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return ABSENT
    return value


def same(one: Any, other: Any) -> bool:
    """Equality of any two settings. A list is the same as a tuple, and arrays may be compared."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same(one[name], other[name]) for name in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one == other or repr(one) == repr(other)  # NaN equals nothing.
    return repr(one) == repr(other)


def is_within(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting below `value`, with its dotted key. A list of plain values is one setting."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from flatten(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        yield from flatten(dict(enumerate(value)), key)
    else:
        yield key, value


def compare(before: Any, after: Any, key: str = "") -> Iterator[Change]:
    """Each setting in which two configs differ. `ABSENT` stands for a key that one lacks."""
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for name in {**before, **after}:
            inner = f"{key}.{name}" if key else str(name)
            yield from compare(before.get(name, ABSENT), after.get(name, ABSENT), inner)
    elif _holds_sections(before) and _holds_sections(after):
        for old, new in _aligned(before, after):
            one, other = (
                ABSENT if old is None else before[old],
                ABSENT if new is None else after[new],
            )
            yield from compare(one, other, f"{key}.{old if new is None else new}")
    elif not same(before, after):
        yield Change(key, before, after)


def _holds_sections(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _aligned(
    before: Sequence[Any], after: Sequence[Any]
) -> Iterator[tuple[int | None, int | None]]:
    """Pair the entries by type, so that one more transform does not make all later ones differ."""
    types = ([str(item.get("type")) for item in side] for side in (before, after))
    matcher = SequenceMatcher(None, next(types), next(types), autojunk=False)
    for kind, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        old, new = range(old_start, old_stop), range(new_start, new_stop)
        if kind == "equal":
            yield from zip(old, new, strict=True)
        else:
            yield from zip_longest(old, ())
            yield from zip_longest((), new)
