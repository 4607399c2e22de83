"""The model's class count against the data's."""

from collections.abc import Sequence
from typing import Any

from mmcv.runner import HOOKS
from mmdet.datasets import DATASETS, PIPELINES, CustomDataset
from mmdet.datasets.utils import NumClassCheckHook
from mmdet.models import BBoxHead, FCNMaskHead
from mmdet.models.builder import MODELS
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.dense_heads.base_mask_head import BaseMaskHead

from odet.checks.data.classes import labels_of
from odet.checks.data.subject import Subject
from odet.checks.datasets import lacks_class_file
from odet.config import splits
from odet.config.components import component_class, is_kind
from odet.config.sections import Section
from odet.data.problems import Problem
from odet.findings import Finding, Severity, some_of

_PER_CLASS = (BBoxHead, FCNMaskHead, BaseDenseHead, BaseMaskHead)


def class_heads(root: Section) -> list[Section]:
    """The heads with an output for each class. Those for proposals or stuff count otherwise."""
    return [
        part
        for part in root.walk("model")
        if part.get("num_classes") and not part.get("class_agnostic")
        if is_kind(part.values, MODELS, _PER_CLASS) and "rpn_head" not in part.key.split(".")
    ]


def check_class_count(root: Section, subjects: Sequence[Subject]) -> list[Problem]:
    names = _class_names(root, subjects)
    heads = class_heads(root)
    wrong = [head for head in heads if head.get("num_classes") != len(names)]
    if not heads:  # The user's own, of which one match is enough.
        others = [part for part in root.walk("model") if part.get("num_classes")]
        wrong = others[:1] if all(part.get("num_classes") != len(names) for part in others) else []
    if not (names and wrong):
        return []
    count, keys = wrong[0].get("num_classes"), [head.key_of("num_classes") for head in wrong]
    message = f"The model has {count} classes, and the data {len(names)}: {some_of(names, 6)}."
    also = f", and {some_of(keys[1:])} too" if keys[1:] else ""
    severity: Severity = "error" if heads and _crashes(root, wrong, len(names)) else "warning"
    remedy = f"Set it to {len(names)}{also}; or correct `classes`."
    return [Problem(Finding("class-count", severity, keys[0], message, remedy), len(wrong))]


def _class_names(root: Section, subjects: Sequence[Subject]) -> Sequence[Any]:
    source = next(iter(splits.sources(root, "train")), Section({}))
    cls: Any = component_class(source.values, DATASETS)
    if cls is None or not issubclass(cls, CustomDataset):
        return ()
    if things := getattr(cls, "THING_CLASSES", None):  # Panoptic data, whose stuff has no boxes.
        return () if source.get("classes") else things
    if first := next((subject for subject in subjects if subject.is_trained_on), None):
        return first.use.classes or labels_of(first)
    return () if lacks_class_file(source) else cls.get_classes(source.get("classes")) or ()


def _crashes(root: Section, heads: list[Section], classes: int) -> bool:
    if any(
        is_kind(hook.values, HOOKS, NumClassCheckHook) for hook in root.sections("custom_hooks")
    ):
        return True
    # The user's own code may map labels to other numbers.
    parts = [(part, MODELS) for part in [*root.sections("model"), *heads]]
    parts += [(step, PIPELINES) for step in splits.transforms(root, "train")]
    parts += [(source, DATASETS) for source in splits.sources(root, "val")]
    found = (component_class(part.values, registry) for part, registry in parts)
    if any(cls and not cls.__module__.startswith("mmdet.") for cls in found):
        return False
    return not root.get("no_validate") or any(head.get("num_classes") < classes for head in heads)
