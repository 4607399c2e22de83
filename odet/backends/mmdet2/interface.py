"""`odet.framework.Framework` for MMDetection 2.x. That protocol documents each function."""

# ruff: noqa: F401 - the protocol says which of the imported names are passed on.

from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from logging import Logger
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmcv import Config
from mmcv.cnn import NORM_LAYERS
from mmcv.ops import MultiScaleDeformableAttention
from mmcv.runner import (
    HOOKS,
    OPTIMIZERS,
    RUNNERS,
    CheckpointHook,
    EMAHook,
    Hook,
    OptimizerHook,
    TensorboardLoggerHook,
)
from mmcv.utils import Registry
from mmcv.utils import logging as mmcv_logging
from mmdet import datasets, models
from mmdet.apis.test import collect_results_cpu as collect_through_folder
from mmdet.core import EvalHook
from mmdet.core.bbox.builder import BBOX_ASSIGNERS, BBOX_CODERS, BBOX_SAMPLERS
from mmdet.datasets.custom import CustomDataset
from mmdet.datasets.pipelines import Compose as compose  # noqa: N813
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.roi_heads.base_roi_head import BaseRoIHead
from mmdet.utils import get_root_logger

from odet.backends.common.available import class_or_empty, find
from odet.backends.common.configs import recording
from odet.backends.common.masks import paste_mask
from odet.backends.common.registries import all_registries
from odet.backends.mmdet2 import adoption
from odet.backends.mmdet2.build import build_config_hooks, build_runner
from odet.backends.mmdet2.datasets import (
    READING_METHODS,
    SAMPLE_METHODS,
    SYNTHETIC_WRITERS,
    annotation_of,
    at_largest_scale,
    build_datasets,
    build_evaluation_split,
    build_source,
    build_training_split,
    classes_in_config,
    configured_names,
    ground_truth,
    known_labels,
    listed_image,
    prepare_sample,
    thing_classes,
)
from odet.backends.mmdet2.folder_dataset import FolderDataset
from odet.backends.mmdet2.hooks import why_hook_cannot_be_rehearsed
from odet.backends.mmdet2.inference import (
    evaluate_test_split,
    file_fields,
    image_fields,
    inference_steps,
    meta_of_weights,
    prepare_for_inference,
    show_result,
    switch_on_test_time_augmentation,
    write_in_dataset_format,
)
from odet.backends.mmdet2.loader import build_loader
from odet.backends.mmdet2.loader import collate_samples as collate
from odet.backends.mmdet2.model import (
    INITIALISES_WHEN_BUILT,
    OnDevice,
    at_its_most_demanding,
    bare_detector,
    build_model,
    largest_test_batch,
)
from odet.backends.mmdet2.onnx import describe_preprocessing, onnx_decoder
from odet.backends.mmdet2.patches.checkpoints import load_existing
from odet.backends.mmdet2.patches.datasets import keep_images, limit_redraws
from odet.backends.mmdet2.patches.training import as_imported_with_gpu
from odet.backends.mmdet2.samples import (
    as_result,
    batch_images,
    batch_parts,
    content_of,
    input_shapes,
    keep_objects,
    last_image_metadata,
    result_like,
    sample_parts,
    set_last_image_metadata,
    unwrap,
    with_image,
    with_masks_encoded,
    with_own_annotations,
    without_boxes,
)
from odet.backends.mmdet2.script import config_of_script
from odet.backends.mmdet2.speed.fast_pipeline import fast_loader_obstacle, speed_up
from odet.backends.mmdet2.speed.precision import asks_for_fp16, without_fp16
from odet.config.sections import Section
from odet.engine.hub_detr import in_zoo_form
from odet.framework import ComponentRole, ParsedFile, RegistryName
from odet.storage.checkpoints import Checkpoint
from odet.storage.loading import load_from_local

wrap_model = OnDevice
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
    "optimizer hook": ("hook", (OptimizerHook,)),
    "checkpoint hook": ("hook", (CheckpointHook,)),
    "evaluation hook": ("hook", (EvalHook,)),
    "ema hook": ("hook", (EMAHook, class_or_empty("core.hook.ema.BaseEMAHook"))),
    # These two do not ramp their momentum, so the initial weights stay long in the average.
    "constant ema hook": ("hook", (EMAHook, class_or_empty("core.LinearMomentumEMAHook"))),
    "class count hook": ("hook", (class_or_empty("datasets.NumClassCheckHook"),)),
    "tensorboard hook": ("hook", (TensorboardLoggerHook,)),
    "detector": ("model", (models.BaseDetector,)),
    "dense head": ("model", (BaseDenseHead,)),
    "roi head": ("model", (BaseRoIHead,)),
    "head with classes last": ("model", (class_or_empty("models.YOLOV3Head"),)),
    "deformable attention": ("model", (MultiScaleDeformableAttention,)),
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


def registry(name: RegistryName) -> Any:
    return _REGISTRIES[name]


def registered_classes() -> list[tuple[str, Mapping[str, Any]]]:
    return [(one.name, one.module_dict) for one in all_registries()]


def role(role: ComponentRole) -> tuple[RegistryName, tuple[type, ...]]:
    return _ROLES[role]


def replaced_functions() -> list[Any]:
    paths = ("apis.train_detector", "apis.single_gpu_test", "datasets.build_dataloader")
    return list(filter(None, map(find, paths)))


def complete_config(root: Section) -> None:
    """This generation implies nothing, and odet's settings have its names."""


def norm_layers() -> dict[str, type]:
    return NORM_LAYERS.module_dict


def logger() -> Logger:
    return get_root_logger()


def without_own_log_handlers(names: Iterable[str]) -> AbstractContextManager[Any]:
    return patch.dict(mmcv_logging.logger_initialized, dict.fromkeys(names, True))


def load_checkpoint(name: str) -> Any:
    if "://" in name:
        return load_existing(name, "cpu", "silent")
    return load_from_local(name, lazy=True)


def read_initial_weights(name: str) -> Checkpoint:
    return in_zoo_form(Checkpoint.read(name))
