"""Whether the user's backbone and neck take the real run's picture sizes."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import torch
from torch import nn

Shape = tuple[int, ...]
"""Channels, height and width."""

_MOST_SCREENED = 12
_MOST_CONFIRMED = 2


def doubtful_shapes(model: Any, known: Shape, shapes: Iterable[Shape]) -> list[Shape]:
    """Those that fail on the meta device, which computes nothing. `known` has trained already."""
    try:
        extract(model, known)
        shell = _without_data(model)
    except Exception:  # It needs more than a picture, or cannot be copied.
        return []
    failing = (shape for shape in _extremes_first(set(shapes)) if _fails(shell, shape))
    return list(islice(failing, _MOST_CONFIRMED))


@torch.no_grad()
def extract(model: Any, shape: Shape) -> None:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        model.extract_feat(torch.zeros(1, *shape, device=next(model.parameters()).device))
    finally:
        for module, is_training in modes:
            module.training = is_training


def _fails(shell: nn.Module, shape: Shape) -> bool:
    try:
        extract(shell, shape)
    except Exception:
        return True
    return False


def _extremes_first(shapes: set[Shape]) -> Iterator[Shape]:
    by_area = sorted(shapes, key=lambda shape: -shape[1] * shape[2])
    ends = (max(by_area, key=lambda shape: shape[axis]) for axis in (1, 2) if by_area)
    return islice(dict.fromkeys(chain(by_area[:1], ends, by_area[-1:], by_area)), _MOST_SCREENED)


def _without_data(model: nn.Module) -> nn.Module:
    empty: dict[int, Any] = {id(one): one.to("meta") for one in model.buffers()}
    empty |= {id(one): nn.Parameter(one.to("meta"), False) for one in model.parameters()}
    return deepcopy(model, empty)
