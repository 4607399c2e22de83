"""List how a config differs from another, in such a way that each difference can be undone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from odet.config.sections import ABSENT, plain, same

Path = tuple[str | int, ...]
_LONGEST_VALUE = 60


@dataclass(frozen=True)
class Edit:
    path: Path
    apply: Callable[[Any, Any], None]
    """Given the dictionary or list at the end of the path, and the path's last part."""


@dataclass(frozen=True, eq=False)
class Difference:
    key: str
    remedy: str
    """How the config reads once this is undone, such as "without `flip=True`"."""
    edits: tuple[Edit, ...]
    names: frozenset[str] = frozenset()
    """The settings and the types that it is about."""
    is_coarse: bool = False
    """Whether it replaces a whole component, or several steps of a pipeline at once."""


def undone(values: Mapping[str, Any], chosen: Iterable[Difference]) -> dict[str, Any]:
    """A copy of a config's values without some of its differences."""
    result = plain(values)
    edits = (edit for difference in chosen for edit in difference.edits)
    # The last entry of a list goes first, so that the indexes of the others stay right.
    for edit in sorted(edits, key=lambda edit: [f"{part:>9}" for part in edit.path], reverse=True):
        holder = result
        for part in edit.path[:-1]:
            if isinstance(holder[part], tuple):
                holder[part] = list(holder[part])
            holder = holder[part]
        edit.apply(holder, edit.path[-1])
    return result


def differences(ours: Any, theirs: Any, path: Path = ()) -> Iterator[Difference]:
    """Undoing all of them makes `ours` the same as `theirs`."""
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        yield from _of_sections(ours, theirs, path)
    elif _holds_sections(ours) and _holds_sections(theirs):
        yield from _of_lists(ours, theirs, path)
    elif not same(ours, theirs):
        name = str(path[-1])
        remedy = f"without {setting_text(name, ours)}"
        if ours is ABSENT:
            remedy = f"with {setting_text(name, theirs)}"
        elif theirs is not ABSENT:
            remedy += f", which was {_brief(theirs)}"
        yield Difference(key_of(path), remedy, (setting(path, theirs),), frozenset([name]))


def _of_sections(
    ours: Mapping[Any, Any], theirs: Mapping[Any, Any], path: Path
) -> Iterator[Difference]:
    names = list({**ours, **theirs})
    kind = "policy" if "policy" in names else "type"
    if not same(ours.get(kind), theirs.get(kind)):
        # The arguments that only one of two classes has cannot be undone without the class.
        together = [name for name in names if name == kind or (name in ours) != (name in theirs)]
        names = [name for name in names if name not in together]
        (change,) = differences(ours.get(kind, ABSENT), theirs.get(kind, ABSENT), (*path, kind))
        yield replace(
            change,
            edits=tuple(setting((*path, name), theirs.get(name, ABSENT)) for name in together),
            names=frozenset(map(str, (*together, ours.get(kind)))),
            is_coarse=True,
        )
    for name in names:
        one, other = ours.get(name, ABSENT), theirs.get(name, ABSENT)
        if one and other in (ABSENT, None) and _holds_sections(one) and name == "custom_hooks":
            other = []  # Each hook is then a difference of its own.
        yield from differences(one, other, (*path, name))


def _of_lists(ours: Sequence[Any], theirs: Sequence[Any], path: Path) -> Iterator[Difference]:
    """Entries are paired by type, so that one more transform does not shift all later ones."""
    own_types, other_types = _types(ours), _types(theirs)
    added: dict[str, Difference] = {}
    lacking: list[tuple[str, Difference]] = []
    matcher = SequenceMatcher(None, own_types, other_types, autojunk=False)
    for kind, start, stop, other_start, other_stop in matcher.get_opcodes():
        others = theirs[other_start:other_stop]
        if kind == "equal" or (kind == "replace" and stop - start == len(others) == 1):
            for index, other in zip(range(start, stop), others, strict=True):
                yield from differences(ours[index], other, (*path, index))
        elif kind == "replace":
            old, new = ", ".join(_types(others)), ", ".join(own_types[start:stop])
            edit = _splice((*path, start), stop - start, others)
            names = frozenset((*_types(others), *own_types[start:stop]))
            yield Difference(
                key_of(edit.path), f"with {old} in place of {new}", (edit,), names, True
            )
        elif kind == "delete":
            for index in range(start, stop):
                if namesake := added.get(own_types[index]):
                    yield namesake
                added[own_types[index]] = left_out(ours[index], (*path, index))
        else:
            before = f", before {own_types[start]}" if start < len(ours) else ", at the end"
            types, edit = _types(others), _splice((*path, start), 0, others)
            remedy = f"with {', '.join(types)} put back{before}"
            lacking.append((types[0], Difference(key_of(path), remedy, (edit,), frozenset(types))))
    for name, lack in lacking:
        if len(lack.names) == 1 and (moved := added.pop(name, None)):
            remedy = lack.remedy.replace("put back,", "moved")
            yield replace(moved, remedy=remedy, edits=moved.edits + lack.edits)
        else:
            yield lack
    yield from added.values()


def left_out(entry: Mapping[str, Any], path: Path) -> Difference:
    """Leaves one entry out of a list."""
    kind = _types([entry])[0]
    return Difference(key_of(path), f"without {kind}", (_splice(path, 1, []),), frozenset([kind]))


def setting(path: Path, value: Any) -> Edit:
    """Sets a key, or removes it if the value is `ABSENT`."""

    def apply(holder: Any, name: Any) -> None:
        if value is ABSENT:
            holder.pop(name, None)
        else:
            holder[name] = plain(value)

    return Edit(path, apply)


def _splice(path: Path, length: int, entries: Sequence[Any]) -> Edit:
    def apply(holder: list[Any], start: int) -> None:
        holder[start : start + length] = plain(list(entries))

    return Edit(path, apply)


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def path_of(key: str) -> Path:
    return tuple(int(part) if part.isdecimal() else part for part in key.split("."))


def setting_text(name: str, value: Any) -> str:
    return f"`{name}={_brief(value)}`"


def _brief(value: Any) -> str:
    text = repr(plain(value))
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _holds_sections(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _types(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    kinds = (entry.get("type", "an entry") for entry in entries)
    return [getattr(kind, "__name__", str(kind)) for kind in kinds]
