"""Notice when a hook changes the model, the optimizer or the data. It runs at every dry step."""

from collections.abc import Callable, Iterator
from itertools import chain
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from odet.engine.state import is_plain

_LONGEST = 200
_MOST_HOLDERS = 20_000
_BULK = ("coco", "data_infos")
_TORCH_TABLES = {name for name in vars(nn.Module()) if "hook" in name} - {"_forward_pre_hooks"}
_SKIPPED = frozenset((*_BULK, *_TORCH_TABLES))
_OPAQUE = (type, ModuleType, FunctionType, MethodType, torch.Tensor)

Holder = dict[Any, Any] | list[Any]


class Changes:
    """Compares all that can be reached from `roots` by identity, which is quick."""

    def __init__(self, roots: Callable[[], dict[str, Any]]) -> None:
        self._roots = roots
        self._take()

    def _take(self) -> None:
        roots = self._roots()
        self._holders = dict(_holders(roots))
        self._contents = [h.values() if isinstance(h, dict) else h for h in self._holders.values()]
        self._values = list(chain.from_iterable(self._contents))
        self._copies = {key: dict(_items(holder)) for key, holder in self._holders.items()}
        modules = (root for root in roots.values() if isinstance(root, nn.Module))
        self._parameters = dict(chain.from_iterable(one.named_parameters() for one in modules))
        self._facts = self._current_facts(roots)

    def poll(self) -> set[str]:
        """The dotted names of what has changed since the last call."""
        facts, values = self._current_facts(self._roots()), [*chain.from_iterable(self._contents)]
        is_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        if is_same and facts == self._facts:
            return set()
        changed = {key for key in facts | self._facts if facts.get(key) != self._facts.get(key)}
        for key, holder in self._holders.items():
            before, now = self._copies[key], dict(_items(holder))
            changed.update(
                f"{key}.{name}"
                for name in before.keys() | now.keys()
                if not _is_same(before.get(name), now.get(name))
            )
        self._take()
        return changed

    def _current_facts(self, roots: dict[str, Any]) -> dict[str, Any]:
        of_roots = {key: root if is_plain(root) else id(root) for key, root in roots.items()}
        return of_roots | {
            name: (parameter.requires_grad, parameter.dtype, parameter.shape)
            for name, parameter in self._parameters.items()
        }


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (is_plain(before) and is_plain(now) and before == now)


def _items(holder: Any) -> Iterator[tuple[Any, Any]]:
    return iter(holder.items()) if isinstance(holder, dict) else enumerate(holder)


def _holders(roots: dict[str, Any]) -> Iterator[tuple[str, Holder]]:
    waiting, seen = list(roots.items()), set()
    for key, value in waiting:
        holder = value if isinstance(value, dict | list | tuple) else _attributes(value)
        if holder is None or len(holder) > _LONGEST or id(holder) in seen:
            continue
        seen.add(id(holder))
        if len(seen) > _MOST_HOLDERS:
            return
        if not isinstance(holder, tuple):
            yield key, holder
        waiting += [
            (f"{key}.{name}", item) for name, item in _items(holder) if name not in _SKIPPED
        ]


def _attributes(value: Any) -> dict[str, Any] | None:
    # Loggers and runners lead everywhere, and change all the time.
    is_closed = isinstance(value, _OPAQUE) or hasattr(type(value), "call_hook")
    if is_closed or type(value).__module__.partition(".")[0] in ("builtins", "logging"):
        return None
    return getattr(value, "__dict__", None)
