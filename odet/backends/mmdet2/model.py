"""Build a detector of MMDetection 2, and give it its batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from mmcv import Config
from mmcv.parallel import MODULE_WRAPPERS, DataContainer
from mmcv.runner import BaseModule
from mmdet.models import BaseDetector, build_detector
from mmdet.models.roi_heads.base_roi_head import BaseRoIHead
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from odet.backends.common.available import find
from odet.backends.mmdet2.speed.fast_pipeline import assemble, is_raw
from odet.config.extras import extras_of
from odet.config.load import copy_config
from odet.config.sections import Section
from odet.engine.model import ModelWrapper, average_in_rank_order, freeze, put_proposals_on_boxes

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
        freeze(model, extras_of(Section.of(cfg)))
    return model


def bare_detector(cfg: Config) -> Any:
    cfg = copy_config(cfg)  # Detectors write into their settings.
    return build_detector(cfg.model, train_cfg=cfg.get("train_cfg"), test_cfg=cfg.get("test_cfg"))


def for_batches(pipeline: list[Any]) -> list[Any]:
    """A test pipeline whose images can be batched, which takes a DataContainer if sizes differ."""
    return find("datasets.replace_ImageToTensor")(pipeline) if _TESTS_IN_BATCHES else pipeline


def largest_test_batch(wanted: int) -> int:
    return wanted if _TESTS_IN_BATCHES else 1


@MODULE_WRAPPERS.register_module()
class OnDevice(ModelWrapper):
    """The class of `runner.model`. It moves batches to the device and averages ranks' gradients.

    MMCV's wrappers choose the GPU whenever there is one, and cannot train on several CPU ranks.
    """

    _synchronised_step: Callable[..., Any] | None = None

    def synchronise_gradients(self, *, find_unused_parameters: bool, deterministic: bool) -> None:
        ddp = DistributedDataParallel(
            _TrainStep(self.module),
            broadcast_buffers=False,
            find_unused_parameters=find_unused_parameters,
        )
        if deterministic and self.output_device.type == "cpu":
            average_in_rank_order(ddp)
        # Keeping `ddp` itself would make it a child module, and list every weight twice.
        self._synchronised_step = ddp.__call__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*self.unpack(args), **self.unpack(kwargs))

    def train_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._synchronised_step or self.module.train_step
        return self._step(lambda: step(self.unpack(batch), *args, **kwargs), training=True)

    def val_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        step = self.module.val_step
        return self._step(lambda: step(self.unpack(batch), *args, **kwargs), training=False)

    def detect(self, unpacked: Any, *, rescale: bool = True) -> list[Any]:
        results = self.module(return_loss=False, rescale=rescale, **unpacked)
        return results if _TESTS_IN_BATCHES else [results]

    def detect_in_training_batch(self, unpacked: Any) -> list[Any]:
        views = {"img": [unpacked["img"]], "img_metas": [unpacked["img_metas"]]}
        return self.detect(views, rescale=False)

    def mean_loss(self, detector: Any, batch: Any) -> tuple[float, int]:
        outputs = detector.val_step(self.unpack(batch), None)  # It averages over the ranks.
        logged = outputs["log_vars"]
        return float(logged.get("loss_val", logged.get("loss"))), outputs["num_samples"]

    def unpack(self, value: Any, *, training: bool = True) -> Any:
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
                put_proposals_on_boxes(regions, boxes)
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
