"""Compile a three-class recipe for one config of each family, and compute its loss on such data."""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from zoo import representatives

from odet import OdetError, TrainingConfig, load_config, setup
from odet.config.zoo import zoo_entries
from odet.data.formats.coco import write_coco
from odet.data.synthetic import draw_synthetic_images

CLASSES = ("cat", "dog", "owl")


def class_counts(model: Any) -> set[int]:
    """Of every built part, but those that only tell objects from background."""
    parts = (part for name, part in model.named_modules() if name and "rpn_head" not in name)
    heads = (part for part in parts if not getattr(part, "class_agnostic", False))
    return {head.num_classes for head in heads if (getattr(head, "num_classes", 0) or 0) > 0}


def model_and_batch(config: str, folder: Path, side: int) -> tuple[Any, Any, dict[str, Any]]:
    """The compiled config, its model on the CPU, and two images of at most that side."""
    from mmcv.parallel import collate
    from mmdet.datasets import build_dataset

    from odet.backends.mmdet2.model import OnDevice, build_model
    from odet.config.sections import Section
    from odet.engine.norms import unsynchronise
    from odet.rehearsal.shrink import shrink_images

    recipe = TrainingConfig(model=config, dataset_dir=str(folder), pretrained_backbone=False)
    root = Section.of(cfg := load_config(recipe))
    shrink_images(root, side)
    unsynchronise()
    for part in root.sections("model"):
        part.set("teacher_ckpt", None)
    model = OnDevice(build_model(cfg, for_training=True), torch.device("cpu"))
    data = build_dataset(cfg.data.train)
    return cfg, model, collate([data[0], data[1]], 2)


def outcome(config: str, folder: Path) -> str:
    _, model, batch = model_and_batch(config, folder, side=256)
    with torch.no_grad():
        model.train().train_step(batch, None)
    counts = class_counts(model.module)
    return "right" if counts <= {len(CLASSES)} else f"wrong: {counts}"


def each_family(judge: Callable[[str, Path], str], start: str = "") -> None:
    """`start` is the family to go on from."""
    setup()
    first, outcomes = representatives(), Counter[str]()
    entries = sorted(zoo_entries(), key=lambda entry: entry.name not in first)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_coco(draw_synthetic_images(folder / "images", CLASSES, 5, 0), folder / "train.json")
        for family in sorted({entry.family for entry in entries if entry.family >= start}):
            for config in (entry.name for entry in entries if entry.family == family):
                try:
                    found = judge(config, folder)
                    break
                except OdetError as error:
                    found = f"refused: {error.finding.message}"
            outcomes[found] += 1
            print(config, found, flush=True)
    print(*(f"{count}: {found}" for found, count in outcomes.items()), sep="\n")


if __name__ == "__main__":
    each_family(outcome, *sys.argv[1:])
