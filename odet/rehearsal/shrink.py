"""Make a rehearsal's images small, its batches few and its loaders light."""

import math
from dataclasses import dataclass

import torch

from odet.config.components import user_classes_in
from odet.config.extras import extras_of, set_extra
from odet.config.keys import keys
from odet.config.sections import Section, flatten
from odet.config.settings import SCORE_THRESHOLDS, limit_workers
from odet.config.splits import LARGEST_STRIDE, longest_side, scale_sizes, sources
from odet.distributed.devices import computing_device
from odet.engine.debug_flags import (
    SMALL_BATCH,
    apply_flags,
    local_norms,
    model_settings,
    set_debug_defaults,
    smaller_batch_size,
)
from odet.engine.speed.precision import cpu_has_bf16
from odet.flags import Debug, environment_restored, flags_on, set_default
from odet.virtual_gpu.device import is_virtual

_QUERY_COUNTS = ("num_query", "num_queries", "num_proposals")
_FEW_QUERIES = 20
_WEIGHTS = ("load_from", "resume_from", "checkpoint", "ckpt", "pretrained")


@dataclass(frozen=True)
class Scale:
    """How far one attempt shrinks."""

    long_side: int | None
    """Of the largest training image. None leaves sizes as they are written."""
    has_few_boxes: bool = True
    batch_size: int = SMALL_BATCH
    keeps_weights_names: bool = False
    """Whether settings like `pretrained` stay although their files are not here."""
    computes_features: bool = True
    """If not, feature maps only get their shapes, which makes a step at the real size quick."""

    def __str__(self) -> str:
        size = f"up to {self.long_side} pixels" if self.long_side else "full size"
        counts = f", all boxes and regions, and up to {self.batch_size} images a step"
        return f"images of {size}{'' if self.has_few_boxes else counts}"


def shrink(root: Section, scale: Scale, device: torch.device, users_flags: list[str]) -> None:
    set_debug_defaults(debug=True, on_gpu=computing_device(device).type != "cpu")
    # Hooks must meet evaluations when the real run has them.
    held_back = {"FREQUENT_EVAL", "SMALLER_BATCH_SIZE"}
    if not scale.has_few_boxes:
        held_back.add("LESS_BBOXES")
    if is_virtual(device):
        held_back.add("CPU")
    apply_flags(root, but=held_back.difference(users_flags))
    if is_virtual(device) and Debug.CPU:  # It has half precision, but no ranks to share norms with.
        local_norms(root)
    if "SMALLER_BATCH_SIZE" in flags_on():
        smaller_batch_size(root, scale.batch_size)
    if scale.has_few_boxes and Debug.LESS_BBOXES:
        _shrink_queries(root)
    shrink_images(root, scale.long_side)
    limit_workers(root, 1)  # One shows what goes wrong in workers; more only cost time.
    keep_weak_detections(root)
    _skip_slow_starts(root, device)


def shrink_for_script(
    root: Section, scale: Scale, device: torch.device, users_flags: list[str]
) -> None:
    """Leave the debug flags to the script, and the training images to its sampler."""
    with environment_restored():
        set_default("TRAIN_WITH_VAL_DATASET", False)
        shrink(root, scale, device, users_flags)
    if "LESS_DATA" not in users_flags:
        for source in sources(root, "train"):
            source.drop("max_pictures")


def shrink_images(root: Section, long_side: int | None) -> None:
    """Scale every size in the pipelines by one factor."""
    side = longest_side(root)
    if side is None or long_side is None or side <= long_side:
        return
    # Some necks and backbones need sides that can be halved as often as the real ones.
    unit = math.gcd(int(side), LARGEST_STRIDE)
    scale_sizes(root, (long_side // unit * unit or long_side) / side, ("train", "val"))


def _shrink_queries(root: Section) -> None:
    """A head's time and memory grow with its queries, however small the images are.

    Only a model with code of the user's takes enough batches for that to matter. All counts are
    divided by one factor, so that two which disagree still do.
    """
    counts = [
        (part, name)
        for part in root.walk("model")
        for name in _QUERY_COUNTS
        if type(part.get(name)) is int and part.get(name) >= 2 * _FEW_QUERIES
    ]
    if counts and user_classes_in(Section(root.get("model"))) and not _loads_a_head(root):
        factor = min(part.get(name) for part, name in counts) // _FEW_QUERIES
        for part, name in counts:
            part.set(name, part.get(name) // factor)


def _loads_a_head(root: Section) -> bool:
    """The number of queries shapes a weight, so such a checkpoint would no longer fit."""
    named = (key for key, value in flatten(root.values) if value and key.endswith(_WEIGHTS))
    in_use = (key for key in named if key.startswith("model.") or key.endswith("_from"))
    return any("backbone" not in key and key != "model.pretrained" for key in in_use)


def _skip_slow_starts(root: Section, device: torch.device) -> None:
    extras = extras_of(root)
    if extras.compile:
        set_extra(root, "compile", False)
    if "compile" in keys().top_level and root.get("compile"):
        root.set("compile", False)
    if extras.uses_amp and device.type == "cpu" and not cpu_has_bf16():
        set_extra(root, "amp", False)


def keep_weak_detections(root: Section) -> None:
    """An untrained model's scores are low, and what follows the threshold must run too."""
    for section in model_settings(root, "test_cfg"):
        for name in SCORE_THRESHOLDS:
            if section.get(name):
                section.set(name, 0.0)
