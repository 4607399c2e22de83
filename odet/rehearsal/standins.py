"""Point a split at generated data in its data set's own format."""

from pathlib import Path
from typing import Any

from mmdet.datasets import DATASETS, CocoDataset, VOCDataset, XMLDataset

from odet.checks.datasets import list_paths
from odet.checks.tracebacks import describe
from odet.config.components import component_class
from odet.config.sections import Section
from odet.config.splits import missing_paths, sources
from odet.data.formats.coco import write_coco
from odet.data.formats.voc import write_voc
from odet.data.standins import draw_standins
from odet.debug.effects import limit
from odet.engine.quiet import prints_logged
from odet.findings import OdetError

_KNOWN_READERS = (CocoDataset, XMLDataset, VOCDataset)


def use_standins(root: Section, split: str, scratch: Path) -> None:
    absent = list_paths(missing_paths(root, split))
    for number, source in enumerate(sources(root, split)):
        cls: Any = component_class(source.values, DATASETS)
        if cls is None:
            continue  # Building it will name the unknown type.
        folder = scratch / f"{split}{number}"
        if reason := _write_for(cls, source, folder, limit(root, "pictures")):
            raise OdetError(
                f"Not on this machine: {absent}. No stand-ins can take its place: {reason}.",
                code="missing-data",
                where=source.key,
                remedy="Rehearse where the data is, or copy a few pictures and their labels here.",
            )


def _write_for(cls: Any, source: Section, folder: Path, count: int) -> str | None:
    """Write the files and name them in `source`. Returns the obstacle, if there is one."""
    if not issubclass(cls, _KNOWN_READERS):
        return f"odet generates COCO and VOC data, and {cls.__name__} reads neither"
    if extra := [name for name in ("seg_prefix", "proposal_file") if source.get(name)]:
        return f"odet generates nothing for {extra[0]}"
    classes = cls.get_classes(source.get("classes")) or ()
    if not classes:
        return f"{cls.__name__} has no classes"
    if issubclass(cls, CocoDataset):
        file = folder / "annotations.json"
        write_coco(draw_standins(folder, classes, count), file)
    else:
        file = folder / "split.txt"
        annotations = draw_standins(folder / source.get("img_subdir", "JPEGImages"), classes, count)
        write_voc(annotations, folder / source.get("ann_subdir", "Annotations"), file)
    source.drop("data_root")
    source.set("ann_file", str(file))
    source.set("img_prefix", str(folder))
    return None if cls in _KNOWN_READERS else _trouble_reading(source)


def _trouble_reading(source: Section) -> str | None:
    """A subclass may read more than its base's format has, which is no fault of the user's."""
    try:
        with prints_logged():
            settings = {k: v for k, v in source.values.items() if k != "samples_per_gpu"}
            dataset = DATASETS.build({**settings, "pipeline": []})
        dataset.get_ann_info(0)
        Path(dataset.img_prefix, dataset.data_infos[0]["filename"]).stat()
    except Exception as error:
        return f"{source.get('type')} cannot read them ({describe(error)})"
    return None
