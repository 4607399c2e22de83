"""`odet.framework.Framework` for MMDetection 2.x. That protocol documents each function."""

from argparse import Namespace
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmcv import Config, DictAction
from mmcv.parallel import DataContainer
from mmcv.runner import (
    HOOKS,
    OPTIMIZERS,
    RUNNERS,
    CheckpointHook,
    EMAHook,
    Hook,
    TensorboardLoggerHook,
)
from mmcv.utils import Registry
from mmdet import datasets, models
from mmdet.core import EvalHook
from mmdet.core.bbox.builder import BBOX_ASSIGNERS, BBOX_CODERS, BBOX_SAMPLERS
from mmdet.datasets.custom import CustomDataset
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.utils import get_root_logger

from odet.backends.mmdet2 import inference
from odet.backends.mmdet2.available import class_or_empty, find
from odet.backends.mmdet2.datasets import build_source, configured_names, known_labels, label_names
from odet.backends.mmdet2.folder_dataset import FolderDataset
from odet.backends.mmdet2.hooks import numeric_metrics
from odet.backends.mmdet2.initial_weights import read_initial_weights
from odet.backends.mmdet2.loader import collate_samples as collate
from odet.backends.mmdet2.log import prints_logged
from odet.backends.mmdet2.model import INITIALISES_WHEN_BUILT, OnDevice, bare_detector, detect
from odet.backends.mmdet2.patches.checkpoints import load_existing, load_from_local
from odet.backends.mmdet2.patches.configs import recording
from odet.backends.mmdet2.patches.datasets import keep_images
from odet.backends.mmdet2.patches.registries import all_registries
from odet.backends.mmdet2.speed.fast_pipeline import fast_loader_obstacle
from odet.framework import ComponentRole, ParsedFile, RegistryName

__all__ = [
    "INITIALISES_WHEN_BUILT",
    "bare_detector",
    "build_source",
    "collate",
    "configured_names",
    "detect",
    "fast_loader_obstacle",
    "keep_images",
    "known_labels",
    "label_names",
    "read_initial_weights",
]

PACKAGES: tuple[str, ...] = ("mmdet", "mmcv")


class _ModelRegistries:
    """Until 2.12, each kind of part has a registry of its own."""

    @property
    def module_dict(self) -> Mapping[str, Any]:
        registries = (one for one in vars(models.builder).values() if isinstance(one, Registry))
        return ChainMap(*(one.module_dict for one in registries))

    def get(self, name: str) -> Any:
        return self.module_dict.get(name)


def _transform(name: str) -> type:
    """Some releases register a transform without exporting it."""
    return datasets.PIPELINES.get(name) or class_or_empty(f"datasets.pipelines.{name}")


def _transforms(*names: str) -> tuple[type, ...]:
    return tuple(map(_transform, names))


_REGISTRIES: dict[RegistryName, Any] = {
    "model": find("models.builder.MODELS") or _ModelRegistries(),
    "dataset": datasets.DATASETS,
    "transform": datasets.PIPELINES,
    "hook": HOOKS,
    "optimizer": OPTIMIZERS,
    "runner": RUNNERS,
    "assigner": BBOX_ASSIGNERS,
    "sampler": BBOX_SAMPLERS,
    "coder": BBOX_CODERS,
}
_IOU_LOSSES = tuple(loss for name, loss in vars(models.losses).items() if name.endswith("IoULoss"))
_OTHER_HEADS = tuple(
    class_or_empty(f"models.{name}")
    for name in ("BBoxHead", "FCNMaskHead", "dense_heads.base_mask_head.BaseMaskHead")
)
_ROLES: dict[ComponentRole, tuple[RegistryName, tuple[type, ...]]] = {
    "image loader": ("transform", (_transform("LoadImageFromFile"),)),
    "annotation loader": ("transform", (_transform("LoadAnnotations"),)),
    "normalize": ("transform", (_transform("Normalize"),)),
    "resize": ("transform", (_transform("Resize"),)),
    "pad": ("transform", (_transform("Pad"),)),
    "flip": ("transform", (_transform("RandomFlip"),)),
    "crop": ("transform", (_transform("RandomCrop"),)),
    "box filter": ("transform", (_transform("FilterAnnotations"),)),
    "colour jitter": ("transform", _transforms("PhotoMetricDistortion", "YOLOXHSVRandomAug")),
    # The affine transform is what cuts a mosaic back to the size of one image.
    "image mixing": ("transform", _transforms("Mosaic", "RandomAffine", "MixUp", "CopyPaste")),
    "formatting": ("transform", _transforms("DefaultFormatBundle", "ImageToTensor")),
    "test-time augmentation": ("transform", (_transform("MultiScaleFlipAug"),)),
    "albumentations": ("transform", (_transform("Albu"),)),
    "collecting": ("transform", _transforms("ToTensor", "ToDataContainer", "Collect")),
    "annotated dataset": ("dataset", (CustomDataset,)),
    "coco dataset": ("dataset", (datasets.CocoDataset,)),
    "voc dataset": ("dataset", (class_or_empty("datasets.XMLDataset"),)),
    "panoptic dataset": ("dataset", (class_or_empty("datasets.CocoPanopticDataset"),)),
    "open images dataset": ("dataset", (class_or_empty("datasets.OpenImagesDataset"),)),
    "folder dataset": ("dataset", (FolderDataset,)),
    "hook": ("hook", (Hook,)),
    "checkpoint hook": ("hook", (CheckpointHook,)),
    "evaluation hook": ("hook", (EvalHook,)),
    "ema hook": ("hook", (EMAHook, class_or_empty("core.hook.ema.BaseEMAHook"))),
    # These two do not ramp their momentum, so the initial weights stay long in the average.
    "constant ema hook": ("hook", (EMAHook, class_or_empty("core.LinearMomentumEMAHook"))),
    "class count hook": ("hook", (class_or_empty("datasets.NumClassCheckHook"),)),
    "tensorboard hook": ("hook", (TensorboardLoggerHook,)),
    "class head": ("model", (BaseDenseHead, *_OTHER_HEADS)),
    "iou loss": ("model", _IOU_LOSSES),
    "logit loss": (
        "model",
        (class_or_empty("models.CrossEntropyLoss"), class_or_empty("models.FocalLoss")),
    ),
    "model wrapper": ("model", (OnDevice,)),
}


def read_config(path: Path) -> tuple[Config, ParsedFile]:
    with recording() as files:
        cfg = Config.fromfile(str(path), import_custom_modules=False)
    return cfg, files[-1]


def make_config(values: dict[str, Any], file: str | None, text: str) -> Config:
    # Given no text, MMCV would open `file`, which may be a name like mmdet::x.py.
    return Config(values, cfg_text=text or "\n", filename=file)


def parse_assignment(assignment: str) -> dict[str, Any]:
    parsed = Namespace()
    try:
        DictAction([], "values")(None, parsed, [assignment])
    except AssertionError as error:
        raise ValueError(assignment) from error
    return parsed.values


def registry(name: RegistryName) -> Any:
    return _REGISTRIES[name]


def registered_classes() -> list[tuple[str, Mapping[str, Any]]]:
    return [(one.name, one.module_dict) for one in all_registries()]


def role(role: ComponentRole) -> tuple[RegistryName, tuple[type, ...]]:
    return _ROLES[role]


def replaced_functions() -> list[Any]:
    paths = ("apis.train_detector", "apis.single_gpu_test", "datasets.build_dataloader")
    return list(filter(None, map(find, paths)))


def unwrap(value: Any) -> Any:
    return value.data if isinstance(value, DataContainer) else value


def load_checkpoint(name: str) -> Any:
    if "://" in name:
        return load_existing(name, "cpu", "silent")
    return load_from_local(name, lazy=True)


def predict(model: Any, loader: Any) -> list[Any]:
    return inference.predict(model, loader, lambda batch, results: None)


def evaluate(dataset: Any, results: list[Any], hook: Any) -> dict[str, float]:
    with prints_logged():
        metrics = dataset.evaluate(results, logger=get_root_logger(), **hook.eval_kwargs)
    return numeric_metrics(metrics)
