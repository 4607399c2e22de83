"""Choose the data to rehearse on: the real splits, validation alone, or synthetic data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

from odet.checks.data.classes import class_heads
from odet.config.budgets import budgets_of
from odet.config.components import (
    component_class,
    configured_classes,
    has_role,
    is_frameworks,
    role_class,
)
from odet.config.keys import keys
from odet.config.sections import Section, flatten
from odet.config.splits import (
    lacks_class_file,
    list_paths,
    locations,
    metrics,
    missing_paths,
    sources,
)
from odet.data.synthetic import COCO_FILE, EXTREME_SCENES, Settings, SyntheticSpec
from odet.diagnostics.findings import Finding, OdetError
from odet.diagnostics.tracebacks import describe, first_cause
from odet.engine.debug_flags import train_with_val_dataset, validation_partner
from odet.flags import set_default
from odet.framework import framework
from odet.rehearsal.collector import FindingCollector

# Used in place of the training split's size where that split is not on this machine.
ASSUMED_STEPS_PER_EPOCH = 1000
# Setting one of these would give the pipeline more than the real run has.
_ONLY_IF_SET = (
    "seg_prefix",
    "data_prefix.seg",
    "proposal_file",
    "ins_ann_file",
    "meta_file",
    "image_level_ann_file",
)
_LAYOUT = ("img_subdir", "ann_subdir", "seg_suffix")


def choose_data(
    root: Section, splits: Sequence[str], scratch: Path, collector: FindingCollector
) -> bool:
    """Point the config at data that is here. Returns whether that is the real training split."""
    absent_train, absent_val = missing_paths(root, "train"), missing_paths(root, "val")
    val_can_train = not absent_val and _val_has_all_that_training_reads(root)
    if not absent_train:
        if absent_val and "val" in splits:
            raise OdetError(
                f"Training data is here, but validation data is not: {list_paths(absent_val)}.",
                code="missing-data",
                where=next(iter(absent_val)),
                remedy="Put it there or correct the path; or train with --no-validate.",
            )
        if not val_can_train:
            set_default("TRAIN_WITH_VAL_DATASET", False)
        return True

    if val_can_train:
        train_with_val_dataset(root)
        substitute = "the validation data"
    else:
        for split in ("train", "val") if absent_val else ("train",):
            use_synthetic_data(root, split, scratch, collector)
        set_default("TRAIN_WITH_VAL_DATASET", _val_has_all_that_training_reads(root))
        substitute = "synthetic data"
    absent = list_paths(absent_train | absent_val)
    message = f"Rehearsed on {substitute}. Not on this machine: {absent}."
    remedy = "Make sure that the real run will find the data, or rehearse where it is."
    collector.add(
        [Finding("missing-data/substituted", "warning", next(iter(absent_train)), message, remedy)]
    )
    collector.not_tested(
        f"the training data: not here, so an epoch was taken to be {ASSUMED_STEPS_PER_EPOCH} steps"
    )
    return False


def _val_has_all_that_training_reads(root: Section) -> bool:
    validation = sources(root, "val")
    return bool(validation) and all(
        _can_read(source, validation_partner(source, validation))
        for source in sources(root, "train")
    )


def _can_read(source: Section, partner: Section) -> bool:
    """Whether the two share a format, and the partner has each kind of file, such as stuff maps."""
    own, others = ({key for key, _ in flatten(locations(part))} for part in (source, partner))
    kinds = {key for key in own if key.partition(".")[0].endswith(("_file", "_prefix"))}
    classes = (component_class(part.values, "dataset") for part in (source, partner))
    same_format = len({getattr(cls, framework().READING_METHODS[0], None) for cls in classes}) == 1
    return same_format and kinds <= others


def use_synthetic_data(
    root: Section,
    split: str,
    scratch: Path,
    collector: FindingCollector,
    *,
    has_extremes: bool = False,
) -> None:
    absent = list_paths(missing_paths(root, split))
    for number, source in enumerate(sources(root, split)):
        cls: Any = component_class(source.values, "dataset")
        if cls is None:
            continue  # Building it will name the unknown type.
        folder = scratch / f"{split}{number}"
        if obstacle := _write_synthetic_source(root, source, cls, folder, has_extremes):
            raise OdetError(
                f"Not on this machine: {absent}. Synthetic data cannot take its place: {obstacle}.",
                code="missing-data",
                where=source.key,
                remedy="Rehearse where the data is, or copy a few images and their labels here.",
            )
        if source.get("read_as"):
            reader = f"{cls.__name__}.{framework().READING_METHODS[0]}"
            collector.not_tested(f"{reader}: odet cannot generate its format")
    if split != "train":
        _evaluate_against_own_files(root, split)


def _evaluate_against_own_files(root: Section, split: str) -> None:
    """In MMDetection 3, a metric names the ground truth a second time."""
    for metric, source in zip(metrics(root, split), cycle(sources(root, split))):
        is_panoptic = has_role(source.values, "panoptic dataset")
        if metric.get("seg_prefix"):
            metric.set("seg_prefix", source.get("data_prefix.seg"))
        if metric.get("ann_file") and is_panoptic and not metric.get("seg_prefix"):
            metric.set("ann_file", str(Path(source.get("ann_file")).with_name(COCO_FILE)))
        elif metric.get("ann_file"):
            metric.set("ann_file", source.get("ann_file"))


def _write_synthetic_source(
    root: Section, source: Section, cls: Any, folder: Path, has_extremes: bool
) -> str | None:
    """Write the files and name them in `source`. Returns the obstacle, if there is one."""
    base = next((base for base in cls.__mro__ if base in framework().SYNTHETIC_WRITERS), None)
    if base is None:
        return f"{cls.__name__} derives from none of MMDetection's datasets"
    if lacks_class_file(source):
        source.set(keys().classes, _numbered_classes(root))
    classes = configured_classes(cls, source) or _numbered_classes(root)
    if not classes:
        return f"{cls.__name__} has no classes"
    things = _model_setting(root, "num_things_classes") or len(
        framework().thing_classes(cls) or classes
    )
    layout = {name: source.get(name) for name in _LAYOUT if source.get(name)}
    spec = SyntheticSpec(folder, list(classes), budgets_of(root).images, things, **layout)
    if has_extremes:
        spec = replace(spec, count=len(EXTREME_SCENES), scenes=EXTREME_SCENES)
    source.drop("folder_split")  # `data_root` stays: the dataset may read more below it.
    has_json_file = str(source.get("ann_file")).lower().endswith(".json")
    _write_with(framework().SYNTHETIC_WRITERS[base], spec, source)
    if is_frameworks(cls) or cls.__module__.startswith("odet."):
        return None
    return _find_readable_format(source, cls, base, spec, has_json_file=has_json_file)


def _write_with(
    write: Callable[[SyntheticSpec], Settings], spec: SyntheticSpec, source: Section
) -> None:
    for name, value in write(spec).items():
        if name not in _ONLY_IF_SET or source.get(name):
            source.set(name, value)


def _find_readable_format(
    source: Section, cls: type, base: type, spec: SyntheticSpec, *, has_json_file: bool
) -> str | None:
    """A subclass may read another format than its base, which is no fault of the user's."""
    if not (error := _reading_error(source, pipeline=[])):
        return None
    as_coco = framework().SYNTHETIC_WRITERS[role_class("coco dataset")]
    if (
        has_json_file and framework().SYNTHETIC_WRITERS[base] is not as_coco
    ):  # Many copy COCO's reader.
        _write_with(as_coco, spec, source)
        if not (error := _reading_error(source, pipeline=[])):
            return None
        _write_with(
            framework().SYNTHETIC_WRITERS[base], replace(spec, folder=spec.folder / "base"), source
        )
    source.set("read_as", base.__name__)
    if as_base := _reading_error(source, source.get("pipeline", [])):
        return (
            f"{cls.__name__} cannot read it with its own reader ({error}), "
            f"nor with that of {base.__name__} ({as_base})"
        )
    return None


def _numbered_classes(root: Section) -> Sequence[str]:
    """For a dataset that takes its classes from its files: as many as the model has."""
    heads = (head.get("num_classes") for head in class_heads(root))
    return [f"class {label}" for label in range(next(heads, _model_setting(root, "num_classes")))]


def _model_setting(root: Section, name: str) -> int:
    return next(filter(None, (part.get(name) for part in root.walk("model"))), 0)


def _reading_error(source: Section, pipeline: list[Any]) -> str | None:
    try:
        dataset = framework().build_source({**source.values, "pipeline": pipeline}, test_mode=False)
        framework().annotation_of(dataset, 0)
        Path(framework().listed_image(dataset, 0).file).stat()
        framework().prepare_sample(dataset, 0, training=keys().split_of(source.key) == "train")
    except ImportError:
        raise  # Real data would need the package too.
    except Exception as error:
        return describe(first_cause(error))
    return None
