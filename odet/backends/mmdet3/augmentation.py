"""Test-time augmentation: a pipeline that makes variants, and a model that merges their boxes."""

from typing import Any

from mmdet.models import DetTTAModel
from mmdet.registry import MODELS
from mmengine import ConfigDict
from torch import nn

from odet.config.components import has_role
from odet.config.sections import Section, plain
from odet.config.splits import sources, transforms
from odet.diagnostics.findings import OdetError
from odet.framework import ComponentRole
from odet.reporting.terminal import say

_USUAL_MERGING = {
    "type": "DetTTAModel",
    "tta_cfg": {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100},
}
# Boxes are flipped back within the original image, so neither padding nor annotations may flip.
_AFTER_FLIP: tuple[ComponentRole, ...] = ("pad", "annotation loader", "formatting")


def switch_on_test_time_augmentation(root: Section) -> None:
    if _is_augmented(root):
        return
    if not (pipeline := root.get("tta_pipeline")):
        say("The config has no tta_pipeline, so each image is tested as it is and mirrored.")
    for source in sources(root, "test"):
        source.set("pipeline", plain(pipeline) or _with_flip(plain(source.get("pipeline"))))


def _is_augmented(root: Section) -> bool:
    steps = transforms(root, "test") or transforms(root, "val")
    return any(has_role(step.values, "test-time augmentation") for step in steps)


def _with_flip(steps: list[Any]) -> list[Any]:
    later = (n for n, step in enumerate(steps) if any(has_role(step, one) for one in _AFTER_FLIP))
    place = next(later, len(steps) - 1)
    if "meta_keys" in (packing := steps[-1]):
        packing["meta_keys"] = (*packing["meta_keys"], "flip", "flip_direction")
    flips = [{"type": "mmdet.RandomFlip", "prob": probability} for probability in (1.0, 0.0)]
    variants = [flips, *([step] for step in steps[place:])]
    return [*steps[:place], {"type": "TestTimeAug", "transforms": variants}]


def merging_augmentations(model: nn.Module, root: Section) -> nn.Module:
    """The model itself, unless the test pipeline makes several inputs of an image."""
    if not _is_augmented(root):
        return model
    settings = ConfigDict(plain(root.get("tta_model", _USUAL_MERGING)))
    merging = MODELS.build(settings, default_args={"module": model})
    if type(merging) is DetTTAModel and any(hasattr(one, "loss_mask") for one in model.modules()):
        raise OdetError(
            "DetTTAModel merges only boxes, and this model has masks.",
            code="bad-config",
            where="tta_model",
            remedy="Test without --tta, and without TestTimeAug in the test pipeline.",
        )
    return merging
