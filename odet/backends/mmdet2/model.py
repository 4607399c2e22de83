"""Build a detector, put it on its device, and convert the batches that it takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from mmcv import Config
from mmcv.parallel import MODULE_WRAPPERS, DataContainer
from mmcv.runner import BaseModule
from mmdet.core import BitmapMasks, PolygonMasks
from mmdet.models import BaseDetector, build_detector
from mmdet.models.roi_heads.base_roi_head import BaseRoIHead
from torch import distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from odet.backends.mmdet2.available import find
from odet.backends.mmdet2.speed.fast_pipeline import assemble, is_raw
from odet.backends.mmdet2.speed.parts import named_modules
from odet.config.extras import SECTION, Extras, extras_of
from odet.config.load import copy_config
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError
from odet.storage.checkpoints import portable

_PROPOSALS_PER_BOX = 8
INITIALISES_WHEN_BUILT = not issubclass(BaseDetector, BaseModule)
"""Until 2.12, constructors initialise. `init_weights()` would then wipe pretrained weights."""
_TESTS_IN_BATCHES = find("datasets.replace_ImageToTensor") is not None
"""Until that function came, a model took one test image, and returned its result without a list."""


def build_model(cfg: Config, *, for_training: bool) -> nn.Module:
    """Build the detector. Its weights are initialised only if it is for training.

    This may change `cfg`: RF-Next removes the structure that it applies from its hook's settings.
    """
    if not for_training and INITIALISES_WHEN_BUILT and cfg.model.get("pretrained"):
        cfg.model.pretrained = None  # The constructor would fetch weights that are not needed.
    model = bare_detector(cfg)
    if for_training and not INITIALISES_WHEN_BUILT:
        model.init_weights()
    if apply_searched_structure := find("utils.rfnext_init_model"):
        apply_searched_structure(model, cfg)
    if for_training:
        _freeze(model, extras_of(Section.of(cfg)))
    return model


def _freeze(model: nn.Module, extras: Extras) -> None:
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


def bare_detector(cfg: Config) -> Any:
    cfg = copy_config(cfg)  # Detectors write into their settings.
    return build_detector(cfg.model, train_cfg=cfg.get("train_cfg"), test_cfg=cfg.get("test_cfg"))


def detect(model: Any, batch: Mapping[str, Any], *, rescale: bool) -> list[Any]:
    """The result for each image of a test batch."""
    results = model(return_loss=False, rescale=rescale, **batch)
    return results if _TESTS_IN_BATCHES else [results]


def for_batches(pipeline: list[Any]) -> list[Any]:
    """A test pipeline whose images can be batched, which takes a DataContainer if sizes differ."""
    return find("datasets.replace_ImageToTensor")(pipeline) if _TESTS_IN_BATCHES else pipeline


def largest_test_batch(wanted: int) -> int:
    return wanted if _TESTS_IN_BATCHES else 1


@MODULE_WRAPPERS.register_module()
class OnDevice(nn.Module):
    """The class of `runner.model`. It moves batches to the device and averages ranks' gradients.

    MMCV's wrappers choose the GPU whenever there is one, and cannot train on several CPU ranks.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        # A distiller hides its teacher from `to`, and moves it in `cuda` alone.
        self.module: Any = module.cuda(device) if device.type == "cuda" else module.to(device)
        self.output_device = device
        self.device_ids = [device.index] if device.type != "cpu" else []
        self._synchronised_step: Callable[..., Any] | None = None

    def synchronise_gradients(self, *, find_unused_parameters: bool, deterministic: bool) -> None:
        ddp = DistributedDataParallel(
            _TrainStep(self.module),
            broadcast_buffers=False,
            find_unused_parameters=find_unused_parameters,
        )
        if deterministic and self.output_device.type == "cpu":
            ddp.register_comm_hook(None, _average_in_rank_order)
        # Keeping `ddp` itself would make it a child module, and list every weight twice.
        self._synchronised_step = ddp.__call__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*self.unpack(args), **self.unpack(kwargs))

    def train_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._synchronised_step or self.module.train_step
        return step(self.unpack(batch), *args, **kwargs)

    def val_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self.module.val_step(self.unpack(batch), *args, **kwargs)

    def unpack(self, value: Any) -> Any:
        if isinstance(value, DataContainer):
            (chunk,) = value.data  # MMCV makes one chunk for each device.
            if is_raw(chunk):
                return assemble(chunk, self.output_device)
            return chunk if value.cpu_only else self.unpack(chunk)
        if isinstance(value, torch.Tensor):
            return value.to(self.output_device, non_blocking=True).contiguous()
        if isinstance(value, dict):
            return {key: self.unpack(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.unpack, value))
        return value


def _average_in_rank_order(
    state: None, bucket: distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Add in a fixed order. gloo's depends on the buckets, which DDP rearranges after a step."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(distributed.get_world_size())]

    def average(gathered: torch.futures.Future[Any]) -> torch.Tensor:
        gathered.wait()
        return reduce(torch.add, (part / len(parts) for part in parts))

    return distributed.all_gather(parts, bucket.buffer(), async_op=True).get_future().then(average)


class _TrainStep(nn.Module):
    """Offers `train_step` as `forward`, the only method that DistributedDataParallel wraps."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector: Any = detector

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.detector.train_step(*args, **kwargs)


@contextmanager
def at_its_most_demanding(model: nn.Module) -> Iterator[None]:
    """Have a new model need the memory that it will need at some time in its training.

    A RoI head's grows with its positives, so it gets several proposals on each box. A model that
    resizes its batches at random takes its largest size.
    """

    def train(
        forward: Any, maps: Any, metas: Any, proposals: Any, *args: Any, **kwargs: Any
    ) -> Any:
        of_images = args[0] if args else kwargs.get("gt_bboxes")
        if isinstance(proposals, list) and isinstance(of_images, list):
            for regions, boxes in zip(proposals, of_images, strict=True):
                hits = boxes.repeat(_PROPOSALS_PER_BOX, 1)[: len(regions) // 2]
                regions[: len(hits), :4] = hits
        return forward(maps, metas, proposals, *args, **kwargs)

    parts: list[Any] = list(model.modules())
    for part in (part for part in parts if hasattr(part, "_random_size_range")):
        largest = max(part._random_size_range)
        part._random_size_range = largest, largest
        part._input_size = part._random_resize(next(part.parameters()).device)
    with ExitStack() as undo:
        for head in (part for part in model.modules() if isinstance(part, BaseRoIHead)):
            undo.enter_context(
                patch.object(head, "forward_train", partial(train, head.forward_train))
            )
        yield


def plain_batch(value: Any) -> Any:
    """Convert a batch to types that torch loads safely. Any other object becomes its `repr`."""
    if isinstance(value, DataContainer):
        chunk = value.data[0]
        return assemble(chunk, torch.device("cpu")) if is_raw(chunk) else plain_batch(chunk)
    if isinstance(value, BitmapMasks | PolygonMasks):
        return plain_batch(value.masks)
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
    """The files in a batch, as far as its `img_metas` say."""
    metas = plain_batch(batch.get("img_metas")) if isinstance(batch, Mapping) else None
    described = [meta for meta in metas if isinstance(meta, dict)] if type(metas) is list else []
    return list(filter(None, (m.get("filename") or m.get("ori_filename") for m in described)))


def without_boxes(sample: dict[str, Any]) -> dict[str, Any]:
    """A copy of a sample that has left the pipeline, with no objects in it."""
    sample = deepcopy(sample)
    for key in ("gt_bboxes", "gt_labels", "gt_masks"):
        if isinstance(held := sample.get(key), DataContainer):
            held._data = _emptied(held.data)
    return sample


def _emptied(objects: Any) -> Any:
    if isinstance(objects, PolygonMasks):  # In early releases, an empty index fails.
        return PolygonMasks([], objects.height, objects.width)
    return objects[np.zeros(0, np.int64)]
