"""The parts of a detector that only map tensors to tensors: backbone, neck and heads' layers.

Assigning targets, losses, decoding boxes and NMS happen between them, and are left as they are.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from odet.config.components import role_classes
from odet.config.extras import SECTION
from odet.diagnostics.findings import OdetError, did_you_mean

Forward = Callable[..., Any]
"""An unbound `forward`. It takes the module, so that a copy of the model uses its own weights."""


def parts(model: nn.Module, *, dense_only: bool = False) -> Iterator[nn.Module]:
    """`dense_only` leaves out RoI heads, whose shapes change with the number of regions."""
    for child in model.children():
        if dense_only and isinstance(child, role_classes("roi head")):
            continue
        is_detector = isinstance(child, role_classes("detector"))
        if is_detector or type(child).forward is nn.Module.forward:
            yield from parts(child, dense_only=dense_only)
        elif next(child.parameters(), None) is not None:
            yield child


def named_modules(
    model: nn.Module, patterns: str | tuple[str, ...], setting: str
) -> set[nn.Module]:
    """The modules that a setting of `odet_config` lists by name, by pattern or by class."""
    modules, found = dict(model.named_modules()), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matching = {
            module
            for name, module in modules.items()
            if fnmatchcase(name, pattern) or type(module).__name__ == pattern
        }
        if not matching:
            names = {*modules, *(type(module).__name__ for module in modules.values())}
            remedy = did_you_mean(pattern, names, "Give a name such as neck, or a class's name.")
            message = f"The model has no module {pattern!r}."
            raise OdetError(message, code="bad-config", where=f"{SECTION}.{setting}", remedy=remedy)
        found |= matching
    return found


def wrap_forward(module: nn.Module, wrapper: Callable[[Forward], Forward]) -> None:
    """Replace one module's `forward`. A hook would miss detectors' direct calls of it."""
    bound = module.forward
    forward = getattr(bound, "__func__", lambda _, *args, **kwargs: bound(*args, **kwargs))
    vars(module)["forward"] = MethodType(wraps(forward)(wrapper(forward)), module)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return tree_map_only(torch.Tensor, change, value)
