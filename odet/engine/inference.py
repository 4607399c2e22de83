"""Run a detector over a data set, on one rank or several."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmdet.apis.test import collect_results_cpu
from mmdet.core import encode_mask_results
from torch import distributed, nn

from odet.cluster.ranks import from_main, to_main
from odet.engine.loader import Loader


def predict(
    model: nn.Module,
    loader: Loader,
    after_batch: Callable[[dict[str, Any], list[Any]], None],
    exchange_folder: str | None = None,
) -> list[Any]:
    """One result a picture, in the data set's order. Only rank 0's are complete.

    Ranks exchange their results through collectives, or through `exchange_folder` if it is given.
    """
    # Hooks may have frozen some layers' statistics, which `model.train()` would forget.
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    results: list[Any] = []
    try:
        for batch in loader:
            with torch.no_grad():
                batch_results = model(return_loss=False, rescale=True, **batch)
            after_batch(batch, batch_results)
            results.extend(map(_with_masks_encoded, batch_results))
    finally:
        for module, training in modes:
            module.training = training
    if not distributed.is_initialized():
        return results
    return _gathered(results, len(loader.dataset), exchange_folder)  # type: ignore[arg-type]


def _with_masks_encoded(result: Any) -> Any:
    if isinstance(result, tuple):
        boxes, masks = result
        return boxes, encode_mask_results(masks)
    if isinstance(result, dict) and "ins_results" in result:
        return {**result, "ins_results": _with_masks_encoded(tuple(result["ins_results"]))}
    return result


def _gathered(results: list[Any], total: int, exchange_folder: str | None) -> list[Any]:
    if exchange_folder is not None:
        Path(exchange_folder).mkdir(parents=True, exist_ok=True)
        # A folder of our own, because MMDetection deletes the one that it is given.
        own = from_main(lambda: tempfile.mkdtemp(dir=exchange_folder))
        return collect_results_cpu(results, total, own) or []
    # Pictures were dealt out in turn, and the last round was filled up with repeats.
    return [result for turn in zip(*to_main(results), strict=True) for result in turn][:total]
