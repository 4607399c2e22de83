"""Point a split at generated data in its data set's own format."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmdet import datasets
from mmdet.datasets import DATASETS

from odet.checks.data.heads import class_heads
from odet.checks.datasets import lacks_class_file, list_paths
from odet.checks.tracebacks import describe, first_cause
from odet.components.folder_dataset import FolderDataset
from odet.config.components import component_class
from odet.config.sections import Section
from odet.config.splits import missing_paths, sources
from odet.data.standins import coco_like, lists, open_images
from odet.data.standins.drawing import Order, Settings
from odet.debug.effects import limit
from odet.engine.datasets import build_source
from odet.findings import OdetError
from odet.rehearsal.faults import Faults

# A data set gets the format of its nearest base here.
_WRITERS: dict[type, Callable[[Order], Settings]] = {
    datasets.CustomDataset: lists.write_arrays,
    datasets.XMLDataset: lists.write_xml,
    datasets.CocoDataset: coco_like.write_plain,
    FolderDataset: coco_like.write_plain,
    datasets.CocoPanopticDataset: coco_like.write_panoptic,
    datasets.CityscapesDataset: coco_like.write_cityscapes,
    datasets.LVISDataset: coco_like.write_lvis,
    datasets.OpenImagesDataset: open_images.write_v6,
    datasets.OpenImagesChallengeDataset: open_images.write_challenge,
}
# Setting one of these would give the pipeline more than the real run has.
_ONLY_IF_SET = ("seg_prefix", "proposal_file", "ins_ann_file", "meta_file", "image_level_ann_file")
_LAYOUT = ("img_subdir", "ann_subdir", "seg_suffix")


def use_standins(root: Section, split: str, scratch: Path, faults: Faults) -> None:
    absent = list_paths(missing_paths(root, split))
    for number, source in enumerate(sources(root, split)):
        cls: Any = component_class(source.values, DATASETS)
        if cls is None:
            continue  # Building it will name the unknown type.
        if obstacle := _stand_in(root, source, cls, scratch / f"{split}{number}"):
            raise OdetError(
                f"Not on this machine: {absent}. No stand-ins can take its place: {obstacle}.",
                code="missing-data",
                where=source.key,
                remedy="Rehearse where the data is, or copy a few pictures and their labels here.",
            )
        if source.get("read_as"):
            faults.untested(f"{cls.__name__}.load_annotations: odet cannot generate its format")


def _stand_in(root: Section, source: Section, cls: Any, folder: Path) -> str | None:
    """Write the files and name them in `source`. Returns the obstacle, if there is one."""
    base = next((base for base in cls.__mro__ if base in _WRITERS), None)
    if base is None:
        return f"{cls.__name__} derives from none of MMDetection's data sets"
    if lacks_class_file(source):
        source.set("classes", _numbered_classes(root))
    classes = cls.get_classes(source.get("classes")) or _numbered_classes(root)
    if not classes:
        return f"{cls.__name__} has no classes"
    things = _model_setting(root, "num_things_classes") or len(
        getattr(cls, "THING_CLASSES", classes)
    )
    layout = {name: source.get(name) for name in _LAYOUT if source.get(name)}
    order = Order(folder, list(classes), limit(root, "pictures"), things, **layout)
    source.drop("data_root")
    source.drop("folder_split")
    for name, value in _WRITERS[base](order).items():
        if name not in _ONLY_IF_SET or source.get(name):
            source.set(name, value)
    # A subclass may read more than its base's format has, which is no fault of the user's.
    if cls.__module__.startswith(("mmdet.", "odet.")) or not _trouble(source, pipeline=[]):
        return None
    source.set("read_as", base.__name__)
    if trouble := _trouble(source, source.get("pipeline", [])):
        return f"{cls.__name__} cannot read them ({trouble})"
    return None


def _numbered_classes(root: Section) -> Sequence[str]:
    """For a data set that takes its classes from its files: as many as the model has."""
    heads = (head.get("num_classes") for head in class_heads(root))
    return [f"class {label}" for label in range(next(heads, _model_setting(root, "num_classes")))]


def _model_setting(root: Section, name: str) -> int:
    return next(filter(None, (part.get(name) for part in root.walk("model"))), 0)


def _trouble(source: Section, pipeline: list[Any]) -> str | None:
    try:
        dataset = build_source(Section({**source.values, "pipeline": pipeline}), test_mode=False)
        dataset.get_ann_info(0)
        info = dataset.data_infos[0]
        Path(dataset.img_prefix, info.get("img_info", info)["filename"]).stat()
        is_training = source.key.startswith("data.train")
        (dataset.prepare_train_img if is_training else dataset.prepare_test_img)(0)
    except ImportError:
        raise  # Real data would need the package too.
    except Exception as error:
        return describe(first_cause(error))
    return None
