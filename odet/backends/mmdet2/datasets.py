"""Build the datasets that a config names, and read their class names and ground truth."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from mmcv import Config, ConfigDict
from mmdet.datasets import CocoDataset, build_dataset
from mmdet.datasets.custom import CustomDataset

from odet.backends.common.available import class_or_empty
from odet.backends.mmdet2.folder_dataset import FolderDataset
from odet.backends.mmdet2.model import for_batches
from odet.config import splits
from odet.config.components import role_classes
from odet.config.extras import wants_val_loss
from odet.config.sections import Section, plain
from odet.config.settings import loader_settings
from odet.config.splits import workflow
from odet.data import synthetic
from odet.data.built_datasets import Datasets, ListedImage, built_sources
from odet.data.detections import GroundTruth
from odet.data.synthetic import Settings, SyntheticSpec
from odet.engine.log import prints_logged

READING_METHODS: tuple[str, ...] = (
    *("load_annotations", "get_ann_info", "_parse_ann_info", "_filter_imgs"),
)
SAMPLE_METHODS: tuple[str, ...] = (
    *("__getitem__", "prepare_train_img", "prepare_test_img", "pre_pipeline"),
)
SYNTHETIC_WRITERS: Mapping[type, Callable[[SyntheticSpec], Settings]] = {
    CustomDataset: synthetic.write_arrays,
    class_or_empty("datasets.XMLDataset"): synthetic.write_xml,
    CocoDataset: synthetic.write_plain,
    FolderDataset: synthetic.write_plain,
    class_or_empty("datasets.CocoPanopticDataset"): synthetic.write_panoptic,
    class_or_empty("datasets.CityscapesDataset"): synthetic.write_cityscapes,
    class_or_empty("datasets.LVISDataset"): synthetic.write_lvis,
    class_or_empty("datasets.OpenImagesDataset"): synthetic.write_v6,
    class_or_empty("datasets.OpenImagesChallengeDataset"): synthetic.write_challenge,
}


def build_datasets(cfg: Config) -> Datasets:
    validates = not cfg.get("no_validate")
    needs_loss = (wants_val_loss(Section.of(cfg)) and validates) or "val" in dict(workflow(cfg))
    return Datasets(
        train=build_training_split(cfg),
        val=build_evaluation_split(cfg, "val") if validates else None,
        val_for_loss=_build_val_for_loss(cfg) if needs_loss else None,
    )


def build_training_split(cfg: Config) -> Any:
    return _build(cfg.data.train)


def build_evaluation_split(cfg: Config, split: str) -> Any:
    """Build `val` or `test` for evaluation, which keeps every image."""
    batched = loader_settings(Section.of(cfg), split)["samples_per_gpu"] > 1
    root = _split_copy(cfg, split)
    for source in splits.sources(root, split):
        source.set("test_mode", True)
        if batched:
            source.set("pipeline", for_batches(source.get("pipeline")))
    return _build(root.values["data"][split])


def build_source(source: Mapping[str, Any], *, test_mode: bool) -> Any:
    """One dataset by itself, for its annotations."""
    settings = {name: value for name, value in source.items() if name != "samples_per_gpu"}
    return _build(settings | ({"test_mode": True} if test_mode else {}))


def _build_val_for_loss(cfg: Config) -> Any:
    """The validation images in the training pipeline, which gives them the targets of a loss."""
    training = list(splits.datasets(Section.of(cfg), "train"))
    root = _split_copy(cfg, "val")
    for source in splits.sources(root, "val"):
        source.set("pipeline", training[0].get("pipeline"))
        source.set("test_mode", False)
    settings = root.values["data"]["val"]
    # A wrapper that mixes images holds the second half of the training pipeline.
    for wrapper in training:
        if wrapper.get("pipeline") and wrapper.get("dataset"):
            return _build({**wrapper.values, "dataset": settings})
    return _build(settings)


def _split_copy(cfg: Config, split: str) -> Section:
    root = Section({"data": {split: plain(cfg.data[split])}})
    for part in root.sections(f"data.{split}"):
        part.drop("samples_per_gpu")  # It is a setting of the loader, which datasets refuse.
    return root


def _build(settings: Any) -> Any:
    with prints_logged():
        return build_dataset(ConfigDict(split=plain(settings)).split)


def configured_names(dataset: Any) -> tuple[str, ...]:
    return tuple(getattr(next(built_sources(dataset)), "CLASSES", None) or ())


def known_labels(dataset: Any) -> tuple[str, ...]:
    """The class names in its annotation files, by label. A COCO file decides their order."""
    source = next(built_sources(dataset))
    configured = configured_names(source)
    categories = getattr(getattr(source, "coco", None), "cats", None)
    if not (categories and getattr(source, "cat2label", None)):
        return configured
    by_label = sorted(source.cat2label, key=source.cat2label.get)
    names = tuple(categories[category]["name"] for category in by_label)
    # A subclass may name its classes in some way of its own.
    return configured if configured and not set(names) <= set(configured) else names


def classes_in_config(cls: Any, given: Any) -> Sequence[str] | None:
    return cls.get_classes(given) if inspect.ismethod(getattr(cls, "get_classes", None)) else None


def thing_classes(cls: Any) -> Sequence[str]:
    return getattr(cls, "THING_CLASSES", None) or ()


def listed_image(source: Any, index: int) -> ListedImage:
    info = source.data_infos[index]
    name = info.get("img_info", info)["filename"]
    return ListedImage(source.img_prefix or "", name, info.get("width"), info.get("height"))


def annotation_of(source: Any, index: int) -> Mapping[str, Any]:
    return source.get_ann_info(index)


def prepare_sample(source: Any, index: int, *, training: bool) -> Any:
    return (source.prepare_train_img if training else source.prepare_test_img)(index)


def ground_truth(source: Any, index: int) -> GroundTruth:
    annotation = source.get_ann_info(index)
    crowds, labels = _crowds(source, source.data_infos[index], annotation)
    boxes = np.reshape(annotation["bboxes"], (-1, 4))
    return GroundTruth(boxes, np.asarray(annotation["labels"], int), crowds, labels)


@contextmanager
def at_largest_scale(transforms: list[Any]) -> Iterator[bool]:
    resizes: list[Any] = [one for one in transforms if isinstance(one, role_classes("resize"))]
    settings = [(one, one.img_scale, one.ratio_range) for one in resizes if one.img_scale]
    for resize, scales, ratios in settings:
        resize.img_scale = [max(scales, key=np.prod)]
        resize.ratio_range = ratios and (max(ratios),) * 2
    try:
        yield any(ratios or len(scales) > 1 for _, scales, ratios in settings)
    finally:
        for resize, scales, ratios in settings:
            resize.img_scale, resize.ratio_range = scales, ratios


def _crowds(source: Any, info: dict[str, Any], annotation: Any) -> tuple[np.ndarray, np.ndarray]:
    if annotation.get("labels_ignore") is not None:
        boxes = np.reshape(annotation["bboxes_ignore"], (-1, 4))
        return boxes, np.asarray(annotation["labels_ignore"], int)
    # COCO's dataset gives its crowds no labels.
    records = source.coco.img_ann_map.get(info["id"], ()) if hasattr(source, "coco") else ()
    crowds = [r for r in records if r.get("iscrowd") and r["category_id"] in source.cat2label]
    boxes = np.reshape([record["bbox"] for record in crowds], (-1, 4)).astype(float)
    boxes[:, 2:] += boxes[:, :2]
    return boxes, np.array([source.cat2label[record["category_id"]] for record in crowds], int)
