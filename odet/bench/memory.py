"""How much memory training takes, and the largest batch that a device holds."""

import gc
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from odet.checks.samples.hard import choose_hard
from odet.engine.loader import Loader

_DRAWS = 8
"""Of each hard picture, for a pipeline that chooses sizes at random."""
_LARGEST_BATCH = 1024


def peak_bytes(device: torch.device) -> int | None:
    """Of tensors on an accelerator; on the CPU, of the whole process."""
    backend: Any = torch.get_device_module(device)
    if device.type != "cpu":
        is_kept = hasattr(backend, "max_memory_allocated")
        return backend.max_memory_allocated() if is_kept else backend.driver_allocated_memory()
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def largest_batch(runner: Any) -> int:
    """Call it after some steps, when the optimizer's state takes its room."""
    crowded, widest = _worst_samples(runner.train_loader)
    return _largest(partial(_fits, runner, crowded, widest))


def _worst_samples(loader: Loader) -> tuple[Any, Any]:
    """The one with the most boxes, and the one with the most pixels."""
    indices = [pick.index for pick in choose_hard(loader.dataset).picks if pick.is_extreme]
    draws = [(index, seed) for index in indices for seed in range(_DRAWS)]
    sizes = {draw: _sizes(loader.sample_of(draw)) for draw in draws}
    crowded, widest = (max(draws, key=lambda draw: sizes[draw][::way]) for way in (1, -1))
    return loader.sample_of(crowded), loader.sample_of(widest)


def _sizes(sample: dict[str, Any]) -> tuple[int, int]:
    boxes = len(sample["gt_bboxes"].data) if "gt_bboxes" in sample else 0
    return boxes, int(np.prod(sample["img_metas"].data["pad_shape"][:2]))


def _fits(runner: Any, crowded: Any, widest: Any, size: int) -> bool:
    """A batch is padded to its largest picture, so one of those makes all as large."""
    mixes = [[widest, *[crowded] * (size - 1)]] if size > 1 else [[widest], [crowded]]
    try:
        for samples in mixes:
            batch = runner.train_loader.collate_fn(samples)
            runner.model.train_step(batch, runner.optimizer)["loss"].backward()
    except torch.OutOfMemoryError:
        return False
    finally:
        runner.model.zero_grad()
    return True


def _largest(fits: Callable[[int], bool]) -> int:
    good, bad = 0, None
    while good < _LARGEST_BATCH and good + 1 != bad:
        size = max(good * 2, 1) if bad is None else (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
        gc.collect()  # A failed step's graph is held by its traceback.
        torch.cuda.empty_cache()
    return good
