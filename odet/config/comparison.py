"""How two configs differ, setting by setting."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

from odet.config.sections import ABSENT, Change, same


def compare(before: Any, after: Any, key: str = "") -> Iterator[Change]:
    """`ABSENT` stands for what one of them lacks."""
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
    """Pairs of indices, by type: one more transform must not make all later ones differ."""
    types = ([str(item.get("type")) for item in side] for side in (before, after))
    matcher = SequenceMatcher(None, next(types), next(types), autojunk=False)
    for kind, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        old, new = range(old_start, old_stop), range(new_start, new_stop)
        if kind == "equal":
            yield from zip(old, new, strict=True)
        else:
            yield from zip_longest(old, ())
            yield from zip_longest((), new)
