"""Fetch a step's loss terms together. Stock waits for the device, and for all ranks, for each."""

from typing import Any

import torch
from mmdet.models import BaseDetector
from torch import Tensor, distributed

_stock_parse_losses = BaseDetector._parse_losses


def install() -> None:
    BaseDetector._parse_losses = _parse_losses


def _parse_losses(self: BaseDetector, losses: dict[str, Any]) -> tuple[Tensor, dict[str, float]]:
    are_tensors = all(isinstance(term, Tensor | list) and _parts(term) for term in losses.values())
    if not (are_tensors and any("loss" in name for name in losses)):
        return _stock_parse_losses(self, losses)  # It says what is wrong.
    terms: dict[str, Any] = {
        name: sum(part.mean() for part in _parts(term)) for name, term in losses.items()
    }
    total: Any = sum(value for name, value in terms.items() if "loss" in name)
    terms["loss"] = total
    values = torch.stack([term.detach().to(total.device) for term in terms.values()])
    if distributed.is_initialized():
        _require_as_many_on_all_ranks(terms, total.device)
        distributed.all_reduce(values := values / distributed.get_world_size())
    return total, dict(zip(terms, values.tolist(), strict=True))


def _parts(term: Tensor | list[Tensor]) -> list[Tensor]:
    return term if isinstance(term, list) else [term]


def _require_as_many_on_all_ranks(terms: dict[str, Any], device: torch.device) -> None:
    """Otherwise the exchange of their values would hang."""
    count = torch.tensor(len(terms), device=device)
    distributed.all_reduce(count)
    if count != len(terms) * distributed.get_world_size():
        own = f"Rank {distributed.get_rank()} has {', '.join(terms)}."
        raise AssertionError(f"The ranks have different loss terms. {own}")
