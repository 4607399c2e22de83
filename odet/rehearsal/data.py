"""Choose the data to rehearse on: the real splits, validation alone, or stand-ins."""

from collections.abc import Sequence
from pathlib import Path

from mmdet.datasets import DATASETS

from odet.checks.datasets import list_paths
from odet.config.components import component_class
from odet.config.sections import Section
from odet.config.splits import locations, missing_paths, sources
from odet.debug.effects import train_with_val_dataset, validation_partner
from odet.findings import Finding, OdetError
from odet.flags import set_default
from odet.rehearsal.faults import Faults
from odet.rehearsal.standins import use_standins

# Stands in for the training split's size where that split is not on this machine.
ASSUMED_STEPS_PER_EPOCH = 1000


def choose_data(root: Section, splits: Sequence[str], scratch: Path, faults: Faults) -> bool:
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
            use_standins(root, split, scratch, faults)
        set_default("TRAIN_WITH_VAL_DATASET", _val_has_all_that_training_reads(root))
        substitute = "generated stand-ins"
    absent = list_paths(absent_train | absent_val)
    message = f"Rehearsed on {substitute}. Not on this machine: {absent}."
    remedy = "Make sure that the real run will find the data, or rehearse where it is."
    faults.note([Finding("missing-data", "warning", next(iter(absent_train)), message, remedy)])
    faults.untested(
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
    kinds = {name for name in locations(source) if name.endswith(("_file", "_prefix"))}
    classes = (component_class(part.values, DATASETS) for part in (source, partner))
    same_format = len({getattr(cls, "load_annotations", None) for cls in classes}) == 1
    return same_format and kinds <= locations(partner).keys()
