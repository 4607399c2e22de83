"""Build the datasets that a config names, and read their class names and ground truth."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from mmcv.transforms import RandomChoiceResize, RandomResize
from mmdet.datasets import CocoDataset, XMLDataset
from mmdet.registry import DATASETS
from mmengine import ConfigDict
from mmengine.dataset import BaseDataset

from odet.backends.common.available import class_or_empty
from odet.config import splits
from odet.config.extras import wants_val_loss
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.data import synthetic
from odet.data.built_datasets import Datasets, ListedImage, built_sources
from odet.data.detections import GroundTruth
from odet.data.synthetic import Settings, SyntheticSpec
from odet.engine.log import prints_logged
from odet.framework import Config

READING_METHODS: tuple[str, ...] = (
    *("load_data_list", "parse_data_info", "_parse_instance_info", "filter_data"),
    *("full_init", "get_data_info"),
)
SAMPLE_METHODS: tuple[str, ...] = ("__getitem__", "prepare_data")


def _written(
    write: Callable[[SyntheticSpec], Settings], spec: SyntheticSpec, images: str = "img"
) -> Settings:
    """The same files as for MMDetection 2, under this generation's keys."""
    settings = write(spec)
    proposals = Path(settings["proposal_file"])
    found = pickle.loads(proposals.read_bytes())  # It has just been written.
    files = sorted(spec.folder.rglob("*.jpg"))
    by_name = {
        f"{file.parent.name}/{file.name}": {"bboxes": rows[:, :4], "scores": np.ones(len(rows))}
        for file, rows in zip(files, found, strict=False)
    }
    proposals.write_bytes(pickle.dumps(by_name))
    renamed = {"img_prefix": f"data_prefix.{images}", "seg_prefix": "data_prefix.seg"}
    return {renamed.get(name, name): value for name, value in settings.items()}


def _write_with_label_file(spec: SyntheticSpec) -> Settings:
    settings = synthetic.write_plain(spec)
    (file := spec.folder / "classes.txt").write_text("\n".join(spec.classes), encoding="utf-8")
    return settings | {"label_file": str(file)}


SYNTHETIC_WRITERS: Mapping[type, Callable[[SyntheticSpec], Settings]] = {
    BaseDataset: partial(_written, synthetic.write_data_list, images="img_path"),
    XMLDataset: partial(_written, synthetic.write_xml, images="sub_data_root"),
    CocoDataset: partial(_written, synthetic.write_plain),
    **{
        class_or_empty(f"datasets.{name}"): partial(_written, write)
        for name, write in {
            "CocoPanopticDataset": synthetic.write_panoptic,
            "CityscapesDataset": synthetic.write_cityscapes,
            "CrowdHumanDataset": synthetic.write_crowdhuman,
            "LVISDataset": synthetic.write_lvis,
            "OpenImagesDataset": synthetic.write_v6,
            "OpenImagesChallengeDataset": synthetic.write_challenge,
            "V3DetDataset": _write_with_label_file,
            "WIDERFaceDataset": synthetic.write_xml,
        }.items()
    },
}


def build_datasets(cfg: Config) -> Datasets:
    validates = not cfg.get("no_validate")
    needs_loss = validates and wants_val_loss(Section.of(cfg))
    return Datasets(
        train=build_training_split(cfg),
        val=build_evaluation_split(cfg, "val") if validates else None,
        val_for_loss=_build_val_for_loss(Section.of(cfg)) if needs_loss else None,
    )


def build_training_split(cfg: Config) -> Any:
    return _build(Section.of(cfg).get(keys().dataset("train")))


def build_evaluation_split(cfg: Config, split: str) -> Any:
    return _build(Section.of(cfg).get(keys().dataset(split)))


def build_source(settings: Mapping[str, Any], *, test_mode: bool) -> Any:
    return _build(settings)  # This generation's runner leaves `test_mode` to the config.


def _build_val_for_loss(root: Section) -> Any:
    """The validation images in the training pipeline, which gives them the targets of a loss."""
    training, copy = list(splits.datasets(root, "train")), Section(plain(root.values))
    for source in splits.sources(copy, "val"):
        source.set("pipeline", training[0].get("pipeline"))
        source.set("test_mode", False)
    settings = copy.get(keys().dataset("val"))
    # A wrapper that mixes images holds the second half of the training pipeline.
    for wrapper in training:
        if wrapper.get("pipeline") and wrapper.get("dataset"):
            return _build({**wrapper.values, "dataset": settings})
    return _build(settings)


def _build(settings: Any) -> Any:
    with prints_logged():
        dataset = DATASETS.build(ConfigDict(plain(settings)))
        if hasattr(dataset, "full_init"):
            dataset.full_init()
    return dataset


def classes_in_config(cls: Any, given: Any) -> Sequence[str] | None:
    if not hasattr(cls, "_load_metainfo"):
        return None
    names = cls.METAINFO.get("classes") if given is None else given
    return cls._load_metainfo({"classes": names})["classes"] if isinstance(names, str) else names


def thing_classes(cls: Any) -> Sequence[str]:
    return getattr(cls, "METAINFO", {}).get("thing_classes") or ()


def configured_names(dataset: Any) -> tuple[str, ...]:
    return tuple(getattr(next(built_sources(dataset)), "metainfo", {}).get("classes") or ())


def known_labels(dataset: Any) -> tuple[str, ...]:
    """A COCO file decides their order."""
    return getattr(next(built_sources(dataset)), "category_names", ()) or configured_names(dataset)


def listed_image(source: Any, index: int) -> ListedImage:
    info = source.get_data_info(index)
    file, folder = info["img_path"], source.data_prefix.get("img") or ""
    start = os.path.join(folder, "")  # noqa: PTH118 - may be a URL
    folder, name = (folder, file.removeprefix(start)) if file.startswith(start) else ("", file)
    return ListedImage(folder, name, info.get("width"), info.get("height"))


def annotation_of(source: Any, index: int) -> dict[str, Any]:
    instances = source.get_data_info(index).get("instances", [])
    kept = [one for one in instances if not one.get("ignore_flag")]
    ignored = [one for one in instances if one.get("ignore_flag")]
    return {
        "bboxes": _boxes(kept),
        "labels": _labels(kept),
        "masks": [one.get("mask") for one in kept],
        "bboxes_ignore": _boxes(ignored),
        "labels_ignore": _labels(ignored),
    }


def _boxes(instances: list[dict[str, Any]]) -> np.ndarray:
    return np.array([one["bbox"] for one in instances], np.float32).reshape(
        len(instances), -1 if instances else 4
    )


def _labels(instances: list[dict[str, Any]]) -> np.ndarray:
    return np.array([one["bbox_label"] for one in instances], int)


def ground_truth(source: Any, index: int) -> GroundTruth:
    of_image = annotation_of(source, index)
    return GroundTruth(
        *map(of_image.__getitem__, ("bboxes", "labels", "bboxes_ignore", "labels_ignore"))
    )


def prepare_sample(source: Any, index: int, *, training: bool) -> Any:
    return source.prepare_data(index)


@contextmanager
def at_largest_scale(transforms: list[Any]) -> Iterator[bool]:
    changes: list[tuple[Any, str, Any]] = []
    for one in transforms:
        if isinstance(one, RandomChoiceResize):
            changes.append((one, "scales", [max(one.scales, key=np.prod)]))
        elif isinstance(one, RandomResize) and one.ratio_range:
            changes.append((one, "ratio_range", (max(one.ratio_range),) * 2))
        elif isinstance(one, RandomResize):
            changes.append((one, "scale", [max(one.scale, key=np.prod)] * 2))
    with ExitStack() as undo:
        for change in changes:
            undo.enter_context(patch.object(*change))
        yield bool(changes)


def fast_loader_obstacle(dataset: Any) -> str | None:
    return "it is for MMDetection 2, whose pipelines normalise and pad the images"


def speed_up(dataset: Any, device: Any) -> None:
    """Every pipeline has that obstacle."""
