"""Build a detector of MMDetection 3, and give it its batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from mmdet.registry import MODELS
from mmengine.device import utils as devices
from mmengine.model import MMDistributedDataParallel, convert_sync_batchnorm, revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from torch import nn

from odet.config.components import role_classes
from odet.config.extras import extras_of
from odet.config.load import copy_config
from odet.config.sections import Section
from odet.distributed.ranks import joined_ranks, summed_over_ranks, wait_for_ranks
from odet.engine.model import ModelWrapper, average_in_rank_order, freeze, put_proposals_on_boxes
from odet.flags import flags_on
from odet.framework import Config

INITIALISES_WHEN_BUILT = False


def bare_detector(cfg: Config) -> Any:
    settings = (cfg := copy_config(cfg)).model  # Detectors write into their settings.
    if cfg.get("data_preprocessor") is not None:
        settings.setdefault("data_preprocessor", cfg.data_preprocessor)
    return MODELS.build(settings)


def build_model(cfg: Config, *, for_training: bool) -> nn.Module:
    model = bare_detector(cfg)
    if for_training and hasattr(model, "init_weights"):
        model.init_weights()
    # Some detectors, such as RTMDet, make their norms SyncBN themselves.
    if not for_training or joined_ranks()[1] == 1 or "CPU" in flags_on():
        model = revert_sync_batchnorm(model)
    elif cfg.get("sync_bn"):
        model = convert_sync_batchnorm(model, cfg.sync_bn)
    if for_training:
        freeze(model, extras_of(Section.of(cfg)))
    return model


@MODEL_WRAPPERS.register_module()
class OnDevice(ModelWrapper):
    """The model as odet and the training loop call it. Hooks get what MMEngine would give them."""

    stepper: Any
    """The detector, or MMEngine's wrapper for several ranks."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        devices.DEVICE = device.type  # MMEngine would choose a GPU whenever there is one.
        super().__init__(module, device)
        self._set_stepper(module)

    def _set_stepper(self, stepper: Any) -> None:
        vars(self)["stepper"] = stepper  # As a child module, it would list every weight twice.

    def synchronise_gradients(self, cfg: Config) -> nn.Module:
        """Returns MMEngine's wrapper for several ranks."""
        wait_for_ranks()  # Ranks open their data at different speeds.
        usual = {
            "broadcast_buffers": False,
            "find_unused_parameters": cfg.get("find_unused_parameters", False),
        }
        settings = {"type": MMDistributedDataParallel, **(cfg.get("model_wrapper_cfg") or usual)}
        wrapper = MODEL_WRAPPERS.build(settings, default_args={"module": self.module})
        if cfg.get("deterministic") and self.output_device.type == "cpu":
            average_in_rank_order(wrapper)
        self._set_stepper(wrapper)
        return wrapper

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.checked_step(lambda loss, terms: None, *args, **kwargs)

    def checked_step(self, check: Callable[[Any, Any], None], *args: Any, **kwargs: Any) -> Any:
        """The model steps the optimizer itself, so `check` gets its loss on the way."""
        stock_parse = self.module.parse_losses

        def parse_and_check(*args: Any, **kwargs: Any) -> Any:
            check(*(parsed := stock_parse(*args, **kwargs)))
            return parsed

        def compute() -> Any:
            with patch.object(self.module, "parse_losses", parse_and_check):
                return self.stepper.train_step(*args, **kwargs)

        return self._step(compute, training=True)

    def val_step(self, batch: Any) -> Any:
        return self.module.val_step(batch)

    def detect_in(self, batch: Any) -> list[Any]:
        return self.module.test_step(batch)

    def unpack(self, batch: Any, *, training: bool = True) -> Any:
        return self.module.data_preprocessor(batch, training)

    def detect(self, unpacked: Any, *, rescale: bool = True) -> list[Any]:
        if rescale:
            return self.module._run_forward(unpacked, mode="predict")
        return self.module.predict(unpacked["inputs"], unpacked["data_samples"], rescale=False)

    def mean_loss(self, detector: Any, batch: Any) -> tuple[float, int]:
        loss = loss_of(detector, detector.data_preprocessor(batch, True))
        (total,) = summed_over_ranks([float(loss)])
        return total / joined_ranks()[1], len(batch["inputs"])


def loss_of(detector: Any, unpacked: Any) -> torch.Tensor:
    return detector.parse_losses(detector._run_forward(unpacked, mode="loss"))[0]


@contextmanager
def at_its_most_demanding(model: nn.Module) -> Iterator[None]:
    """A RoI head gets several proposals on each box, and a random resize takes its largest size."""

    def loss(stock: Callable[..., Any], x: Any, proposals: Any, samples: Any, **more: Any) -> Any:
        for regions, sample in zip(proposals, samples, strict=True):
            put_proposals_on_boxes(regions.bboxes, sample.gt_instances.bboxes)
        return stock(x, proposals, samples, **more)

    parts: list[Any] = list(model.modules())
    for part in (part for part in parts if hasattr(part, "_random_size_range")):
        largest = max(part._random_size_range)
        part._random_size_range = largest, largest
        part._input_size = (largest * part._size_divisor,) * 2
    with ExitStack() as undo:
        heads: list[Any] = [part for part in parts if isinstance(part, role_classes("roi head"))]
        for head in heads:
            undo.enter_context(patch.object(head, "loss", partial(loss, head.loss)))
        yield
