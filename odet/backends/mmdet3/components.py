"""Find the classes behind a config's types, and say which of MMDetection 3's have which role."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmcv import transforms as of_mmcv
from mmcv.ops import MultiScaleDeformableAttention
from mmdet import datasets, models
from mmdet import registry as registries
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine import hooks
from mmengine.dataset import BaseDataset
from mmengine.registry import MODELS, DefaultScope, Registry

from odet.backends.common.available import class_or_empty
from odet.backends.common.registries import all_registries
from odet.backends.mmdet3.folder_dataset import FolderDataset
from odet.framework import ComponentRole, RegistryName

PACKAGES: tuple[str, ...] = ("mmdet", "mmcv", "mmengine")


@dataclass(frozen=True)
class Lookup:
    """What a registry gives in the current scope. Its own `get` tries to import unknown names."""

    registry: Registry

    @property
    def module_dict(self) -> Mapping[str, Any]:
        scope = getattr(DefaultScope.get_current_instance(), "scope_name", "mmdet")
        chain = [self.registry.root.children.get(scope, self.registry)]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        # Other scopes' configs name MMDetection's classes through `_scope_`.
        return ChainMap(*(one.module_dict for one in (*chain, self.registry)))

    def get(self, name: str) -> Any:
        return self.registry.get(name) if "." in name else self.module_dict.get(name)


_REGISTRIES: dict[RegistryName, Registry] = {
    "model": registries.MODELS,
    "dataset": registries.DATASETS,
    "transform": registries.TRANSFORMS,
    "hook": registries.HOOKS,
    "optimizer": registries.OPTIMIZERS,
    "runner": registries.RUNNERS,
    **dict.fromkeys(("assigner", "sampler", "coder"), registries.TASK_UTILS),
}


def _of(package: str, *names: str) -> tuple[type, ...]:
    return tuple(class_or_empty(f"{package}.{name}") for name in names)


def _transforms(*names: str) -> tuple[RegistryName, tuple[type, ...]]:
    return "transform", _of("datasets.transforms", *names)


_RESIZES = (of_mmcv.Resize, of_mmcv.RandomResize, of_mmcv.RandomChoiceResize)
_MIXING = ("Mosaic", "RandomAffine", "MixUp", "CachedMixUp", "CopyPaste")
_IOU_LOSSES = tuple(loss for name, loss in vars(models.losses).items() if name.endswith("IoULoss"))
_OTHER_HEADS = _of("models", "BBoxHead", "FCNMaskHead", "DETRHead")

_ROLES: dict[ComponentRole, tuple[RegistryName, tuple[type, ...]]] = {
    "image loader": ("transform", (of_mmcv.LoadImageFromFile,)),
    "annotation loader": _transforms("LoadAnnotations"),
    "normalize": ("transform", (of_mmcv.Normalize,)),
    "resize": ("transform", _RESIZES),
    "pad": ("transform", (of_mmcv.Pad,)),
    "flip": ("transform", (of_mmcv.RandomFlip,)),
    "crop": _transforms("RandomCrop"),
    "box filter": _transforms("FilterAnnotations"),
    "colour jitter": _transforms("PhotoMetricDistortion", "YOLOXHSVRandomAug"),
    "image mixing": _transforms(*_MIXING),
    "formatting": _transforms("PackDetInputs"),
    "test-time augmentation": ("transform", (of_mmcv.TestTimeAug,)),
    "albumentations": _transforms("Albu"),
    "collecting": _transforms("ToTensor"),
    "annotated dataset": ("dataset", (BaseDataset,)),
    "coco dataset": ("dataset", (datasets.CocoDataset,)),
    "voc dataset": ("dataset", (datasets.XMLDataset,)),
    "panoptic dataset": ("dataset", _of("datasets", "CocoPanopticDataset")),
    "open images dataset": ("dataset", _of("datasets", "OpenImagesDataset")),
    "folder dataset": ("dataset", (FolderDataset,)),
    "hook": ("hook", (hooks.Hook,)),
    "optimizer hook": ("hook", ()),
    "checkpoint hook": ("hook", (hooks.CheckpointHook,)),
    "evaluation hook": ("hook", ()),
    "ema hook": ("hook", (hooks.EMAHook,)),
    "constant ema hook": ("hook", (hooks.EMAHook,)),
    "class count hook": ("hook", _of("engine.hooks", "NumClassCheckHook")),
    "tensorboard hook": ("hook", ()),
    "detector": ("model", (models.BaseDetector,)),
    "class head": (
        "model",
        (BaseDenseHead, *_OTHER_HEADS, *_of("models.dense_heads.base_mask_head", "BaseMaskHead")),
    ),
    "dense head": ("model", (BaseDenseHead,)),
    "roi head": ("model", _of("models", "BaseRoIHead")),
    "head with classes last": ("model", _of("models", "YOLOV3Head")),
    "deformable attention": ("model", (MultiScaleDeformableAttention,)),
    "iou loss": ("model", _IOU_LOSSES),
    "logit loss": ("model", _of("models", "CrossEntropyLoss", "FocalLoss")),
}


def registry(name: RegistryName) -> Lookup:
    return Lookup(_REGISTRIES[name])


def registered_classes() -> list[tuple[str, Mapping[str, Any]]]:
    return [(one.name, one.module_dict) for one in all_registries()]


def role(role: ComponentRole) -> tuple[RegistryName, tuple[type, ...]]:
    if role == "model wrapper":
        return "model", tuple(registries.MODEL_WRAPPERS.root.module_dict.values())
    return _ROLES[role]


def norm_layers() -> dict[str, type]:
    return MODELS.module_dict


def replaced_functions() -> list[Any]:
    return []
