"""Prepare a detector for a run, wrap it, and read the batches that it takes."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from odet.config.extras import SECTION, Extras
from odet.diagnostics.findings import OdetError
from odet.engine.speed.parts import named_modules
from odet.framework import framework
from odet.storage.checkpoints import portable

if TYPE_CHECKING:
    from odet.engine.runner import Runner

PROPOSALS_PER_BOX = 8
"""How many of them a RoI head is given to make it need the memory of a trained one."""


def freeze(model: nn.Module, extras: Extras) -> None:
    """A frozen BN layer keeps its statistics too."""
    frozen = named_modules(model, extras.freeze, "freeze")
    if extras.freeze_bn:
        frozen |= {part for part in model.modules() if isinstance(part, _BatchNorm)}
    for part in {inner for module in frozen for inner in module.requires_grad_(False).modules()}:
        if isinstance(part, _BatchNorm):
            vars(part.eval())["train"] = partial(_stay_frozen, part)
    if extras.freeze and not any(one.requires_grad for one in model.parameters()):
        raise OdetError(
            "It freezes every weight of the model, so nothing would learn.",
            code="bad-config",
            where=f"{SECTION}.freeze",
            remedy="Leave at least a head out of it.",
        )


def _stay_frozen(norm: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(norm, False)


class ModelWrapper(nn.Module):
    """A detector on its device. Each backend adds the steps that its loops call."""

    runner: "weakref.ref[Runner] | None" = None
    """If it is set, that runner decides whether a step is computed. A copy copies no runner."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        # A distiller hides its teacher from `to`, and moves it in `cuda` alone.
        self.module: Any = module.cuda(device) if device.type == "cuda" else module.to(device)
        self.output_device = device
        self.device_ids = [device.index] if device.type != "cpu" else []

    def unpack(self, batch: Any, *, training: bool = True) -> Any:
        """A loader's batch as the detector takes it, on its device."""
        raise NotImplementedError

    def detect(self, unpacked: Any, *, rescale: bool = True) -> list[Any]:
        """One result for each image of a test batch. `Detections.of` reads such a result."""
        raise NotImplementedError

    def detect_in(self, batch: Any) -> list[Any]:
        """The same for a batch as a loader gives it."""
        return self.detect(self.unpack(batch, training=False))

    def detect_in_training_batch(self, unpacked: Any) -> list[Any]:
        """The same for a training batch, in the pixels that the model gets."""
        return self.detect(unpacked, rescale=False)

    def mean_loss(self, detector: nn.Module, batch: Any) -> tuple[float, int]:
        """The loss that a copy of the detector has over all ranks, and this rank's images."""
        raise NotImplementedError

    def _step(self, compute: Callable[[], Any], *, training: bool) -> Any:
        if (runner := self.runner() if self.runner else None) is None:
            return compute()
        return (runner.compute_train_step if training else runner.compute_val_step)(compute)


def average_in_rank_order(ddp: DistributedDataParallel) -> None:
    """Add in a fixed order. gloo's depends on the buckets, which DDP rearranges after a step."""
    ddp.register_comm_hook(None, _averaged)


def _averaged(state: None, bucket: distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    parts = [torch.empty_like(bucket.buffer()) for _ in range(distributed.get_world_size())]

    def average(gathered: torch.futures.Future[Any]) -> torch.Tensor:
        gathered.wait()
        return reduce(torch.add, (part / len(parts) for part in parts))

    return distributed.all_gather(parts, bucket.buffer(), async_op=True).get_future().then(average)


def put_proposals_on_boxes(regions: torch.Tensor, boxes: torch.Tensor) -> None:
    hits = boxes.repeat(PROPOSALS_PER_BOX, 1)[: len(regions) // 2]
    regions[: len(hits), :4] = hits


def plain_batch(value: Any) -> Any:
    """Convert a batch to types that torch loads safely. Any other object becomes its `repr`."""
    value = framework().content_of(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if isinstance(value, Mapping):
        return {plain_batch(key): plain_batch(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain_batch, value))
    try:
        return portable(value, "batch")
    except OdetError:
        return repr(value)


def image_names(batch: Any) -> list[str]:
    """The files in a loader's batch, as far as its metadata says."""
    metas = plain_batch(framework().batch_parts(batch).get("img_metas"))
    described = [meta for meta in metas if isinstance(meta, dict)] if type(metas) is list else []
    return list(filter(None, (m.get("filename") or m.get("ori_filename") for m in described)))
