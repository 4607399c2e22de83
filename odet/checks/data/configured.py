"""Read the data that a config names, with the settings by which its datasets will use it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from odet.checks.data.classes import class_heads
from odet.checks.data.report import DataReport, DecodingBudget
from odet.checks.data.split import BUILT, LEAST_SIDE, CheckedSplit, SplitSettings
from odet.config.components import component_class, configured_classes, has_role, role_class
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.config.splits import image_setting, is_on_disk, metrics, path_in, sources, transforms
from odet.data.annotations import Annotations, ImageRecord, Instance
from odet.data.formats.coco import read_coco
from odet.data.formats.voc import VocFolders
from odet.data.images import measure
from odet.data.layouts.dataset_files import find_images
from odet.data.names import FileFinder, Role, normalise_name
from odet.data.parsing import garbage_collection_paused, side
from odet.data.problems import FaultTally, broken_file
from odet.data.selection import read_split
from odet.data.splits import Split
from odet.diagnostics.findings import OdetError
from odet.diagnostics.user_code import is_user_function
from odet.framework import ComponentRole, framework
from odet.project.generation import generation

_IGNORING_ORIENTATION = ("unchanged", "color_ignore_orientation", "grayscale_ignore_orientation")
# If `ann_file` is a list, MMDetection builds a dataset from each entry of these.
_LIST_SETTINGS = ("ann_file", "img_prefix", "seg_prefix", "proposal_file")


def read_configured(
    root: Section,
    name: str,
    splits: Sequence[Role],
    budget: DecodingBudget | None,
    *,
    runs_script: bool = False,
) -> DataReport:
    """Read these splits of a config. Without `budget`, no image is decoded."""
    data = DataReport(name)
    with garbage_collection_paused():
        for role in splits:
            parts = [part for source in sources(root, role) for part in _one_per_file(source)]
            for number, part in enumerate(parts, 1):
                label = role if len(parts) == 1 else f"{role}_{number}"
                if runs_script and not _has_stock_constructor(part):
                    data.untested.append(f"the files of {part.key}: only the script can build it")
                elif split := _read_source(root, part, role, label, data.untested):
                    data.splits.append(split)
        if budget is not None:
            data.open_images(budget)
    return data


def _has_stock_constructor(source: Section) -> bool:
    cls: Any = component_class(source.values, "dataset") or object
    return not is_user_function(cls.__init__)


def _one_per_file(source: Section) -> Iterator[Section]:
    files = source.get("ann_file")
    if not isinstance(files, list | tuple):
        yield source
        return
    listed = [name for name in _LIST_SETTINGS if isinstance(source.get(name), list | tuple)]
    for index in range(len(files)):
        values = plain(source.values) | {name: source.get(name)[index] for name in listed}
        values.pop("separate_eval", None)
        yield Section(values, source.key)


def _read_source(
    root: Section, source: Section, role: Role, name: str, untested: list[str]
) -> CheckedSplit | None:
    """Read one dataset, and add to `untested` whatever cannot be checked of it."""
    if not has_role(source.values, "annotated dataset"):
        base = role_class("annotated dataset").__name__
        untested.append(f"the files of {source.key}: its class is not a {base}")
        return None
    cls: Any = component_class(source.values, "dataset")
    classes = configured_classes(cls, source)
    file = path_in(source, "ann_file")
    split = Split(name, role, _format(cls, source, classes), str(file), Annotations([], []))
    if cls is role_class("folder dataset"):
        images = source.get(image_setting(source)) and path_in(source, image_setting(source))
        found = read_split(str(file), images, source.get("folder_split"), classes)
        split = replace(found, name=name, role=role)
    elif split.format == BUILT:
        dataset = framework().build_source(source.values, test_mode=role != "train")
        reason = f"{cls.__name__} reads the annotations in its own way"
        if (annotations := _read_built(dataset, transforms(root, role))) is None:
            untested.append(f"the files of {source.key}: {reason}")
            return None
        untested.append(f"ids, masks and filters of {source.key}: {reason}")
        split.annotations, classes = annotations, framework().configured_names(dataset)
    else:
        _read_files(split, source)
    settings = _settings(root, source, cls, split, tuple(map(normalise_name, classes)))
    if not settings.opens_images:
        untested.append(f"the images of {source.key}: no stock LoadImageFromFile reads them here")
    return CheckedSplit(split, settings)


def _format(cls: Any, source: Section, classes: Sequence[str]) -> str:
    """COCO or VOC if the class reads just as MMDetection's does, so that odet's readers match."""
    # The user's own `__init__` may choose other files or classes than the config shows.
    has_stock_init = cls.__init__.__module__.partition(".")[0] in (*framework().PACKAGES, "odet")
    methods = (getattr(cls, name, None) for name in ("__init__", *framework().READING_METHODS))
    is_unchanged = has_stock_init and not any(map(is_user_function, methods))
    if is_unchanged and is_on_disk(source) and len(set(classes)) == len(classes):
        if _inherits(cls, "coco dataset", framework().READING_METHODS):
            return "COCO"
        if _inherits(cls, "voc dataset", framework().READING_METHODS):
            return "VOC"
    return BUILT


def _inherits(cls: type, role: ComponentRole, methods: Sequence[str]) -> bool:
    stock = role_class(role)
    return all(getattr(cls, name, None) is getattr(stock, name, None) for name in methods)


def _read_files(split: Split, source: Section) -> None:
    file, prefix, tally = (
        path_in(source, "ann_file"),
        path_in(source, image_setting(source)),
        FaultTally(),
    )
    try:
        if split.format == "COCO":
            split.annotations = read_coco(file, tally)
            find_images(split.annotations, FileFinder(prefix))
        else:
            folders = VocFolders(
                prefix / source.get("ann_subdir", "Annotations"),
                prefix / source.get("img_subdir", "JPEGImages"),
            )
            images = folders.read_list(file, tally)
            names = {instance.class_name for image in images for instance in image.instances}
            split.annotations = Annotations(sorted(names), images)
    except OdetError as error:
        split.problems.append(broken_file(error, f"{file} ({source.key_of('ann_file')})"))
    split.problems += tally.problems(split.where)


def _settings(
    root: Section, source: Section, cls: type, split: Split, classes: tuple[str, ...]
) -> SplitSettings:
    own_steps, all_steps = list(source.walk("pipeline")), transforms(root, str(split.role))
    # The loader counts only as the first step, since a step before it may choose another file.
    loader = own_steps[0] if own_steps and _is_stock(own_steps[0], "image loader") else None
    if generation() == 2:
        has_coco_metrics = _inherits(cls, "coco dataset", ["evaluate"])
    else:
        kinds = {one.get("type") for one in metrics(root)}
        has_coco_metrics = not kinds.isdisjoint(("CocoMetric", "odet.FolderMetric"))
    has_coco_metrics = has_coco_metrics and not root.get("no_validate")
    return SplitSettings(
        key=source.key,
        is_folder=cls is role_class("folder dataset"),
        classes=classes or None,
        masks=None if split.format == BUILT else _masks(root, own_steps, split.role),
        drops_empty_images=source.get(keys().drops_empty_images, generation() == 2),
        least_box_side=source.get(keys().least_box_side, 0),
        least_image_side=LEAST_SIDE if generation() == 2 else source.get("filter_cfg.min_size", 0),
        filters_boxes=any(has_role(step.values, "box filter") for step in all_steps),
        evaluates_every_class=has_coco_metrics and split.role == "val" and bool(class_heads(root)),
        opens_images=loader is not None
        and is_on_disk(loader)
        and _inherits(cls, "annotated dataset", framework().SAMPLE_METHODS),
        loads_unchanged=loader is not None and loader.get("color_type") == "unchanged",
        applies_orientation=loader is None or loader.get("color_type") not in _IGNORING_ORIENTATION,
    )


def _masks(
    root: Section, steps: list[Section], role: Role | None
) -> Literal["bitmaps", "polygons"] | None:
    if role != "train":
        return "bitmaps" if any("segm" in one.get("metric", ()) for one in metrics(root)) else None
    for step in steps:
        if _is_stock(step, "annotation loader") and step.get("with_mask"):
            return "bitmaps" if step.get("poly2mask", True) else "polygons"
    return None


def _is_stock(step: Section, role: ComponentRole) -> bool:
    """Whether the step is the framework's own class for a role, and not a subclass of it."""
    return component_class(step.values, "transform") is role_class(role)


def _read_built(dataset: Any, steps: list[Section]) -> Annotations | None:
    """None if the dataset does not hold its images and boxes as the framework's do."""
    try:
        listed = [framework().listed_image(dataset, index) for index in range(len(dataset))]
    except (AttributeError, LookupError, TypeError):  # The caller lists it as not checked.
        return None
    if not all(isinstance(one.name, str) for one in listed):
        return None
    classes = [normalise_name(name) for name in framework().known_labels(dataset)]
    finder_in = cache(FileFinder)
    in_fractions = isinstance(dataset, role_class("open images dataset")) or any(
        step.get("denorm_bbox") for step in steps
    )
    images = []
    for index, one in enumerate(listed):
        image, finder = (
            ImageRecord(one.name, side(one.width), side(one.height)),
            finder_in(one.folder),
        )
        file = finder.path(image.name)  # The class will not look for another spelling.
        if finder.find(image.name) == image.name or Path(file).is_file():
            image.file = file
        measure(image)
        if (instances := _built_instances(dataset, index, classes)) is None:
            return None
        image.instances = instances
        if in_fractions:
            _scale_to_pixels(image)
        images.append(image)
    return Annotations(list(dict.fromkeys(classes)), images)


def _built_instances(dataset: Any, index: int, classes: list[str]) -> list[Instance] | None:
    try:
        annotation = framework().annotation_of(dataset, index)
        boxes, labels = np.asarray(annotation["bboxes"], float), np.asarray(annotation["labels"])
    except (KeyError, TypeError):  # A split may have no annotations at all.
        return None
    if len(boxes) == 0:
        return []
    has_usual_shape = boxes.shape[1:] == (4,) and labels.shape == boxes.shape[:1]
    if not (has_usual_shape and set(labels.tolist()) <= set(range(len(classes)))):
        return None
    return [
        Instance.between(classes[int(label)], corners, place=f"[{place}]")
        for place, (corners, label) in enumerate(zip(boxes.tolist(), labels.tolist(), strict=True))
    ]


def _scale_to_pixels(image: ImageRecord) -> None:
    for instance in image.instances:
        x, y, width, height = instance.box
        instance.box = x * image.width, y * image.height, width * image.width, height * image.height
