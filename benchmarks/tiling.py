"""Compare AP50 on validation images apart with that on the same images joined 16 to one."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import odet
from odet.data.annotations import Annotations, ImageRecord, Instance
from odet.data.formats.coco import write_coco

Labelled = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Pixels, boxes and labels."""


def validation_images(run: Path) -> tuple[list[Labelled], list[str]]:
    from odet.inference.commands import config_of
    from odet.inference.trained import TrainedModel
    from odet.runtime.options import Options

    with config_of(TrainedModel.find(run, None), Options()) as cfg:
        from odet.backends.mmdet2.datasets import build_evaluation_split
        from odet.data.built_datasets import images_of, label_names

        dataset = build_evaluation_split(cfg, "val")
    images: Any = [(cv2.imread(str(f)), one.boxes, one.labels) for f, one in images_of(dataset)]
    return images[: len(images) // 16 * 16], list(label_names(dataset))


def joined(images: list[Labelled]) -> Labelled:
    """Sixteen images of one size, four by four."""
    pixels, boxes, labels = zip(*images, strict=True)
    height, width = pixels[0].shape[:2]
    moved = [one + [n % 4 * width, n // 4 * height] * 2 for n, one in enumerate(boxes)]
    rows = [np.hstack(pixels[start : start + 4]) for start in range(0, 16, 4)]
    return np.vstack(rows), np.concatenate(moved), np.concatenate(labels)


def written(images: list[Labelled], classes: list[str], folder: Path) -> dict[str, Any]:
    """Write a COCO dataset, and return the overrides that make it the test split."""
    folder.mkdir()
    records = []
    for number, (pixels, boxes, labels) in enumerate(images):
        cv2.imwrite(str(folder / (name := f"{number}.bmp")), pixels)
        pairs = zip(labels, boxes.tolist(), strict=True)
        instances = [Instance.between(classes[label], box) for label, box in pairs]
        records.append(ImageRecord(name, pixels.shape[1], pixels.shape[0], instances))
    write_coco(Annotations(classes, records), folder / "truth.json")
    return dict(type="CocoDataset", ann_file=f"{folder}/truth.json", img_prefix=str(folder))


def ap50(run: Path, dataset: dict[str, Any], tile: Any) -> float:
    overrides = {f"data.test.{key}": value for key, value in dataset.items()}
    with contextlib.redirect_stdout(io.StringIO()):
        return odet.test(run, metrics="bbox", tile=tile, overrides=overrides).metrics["bbox_mAP_50"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run whose validation images have one size")
    run = parser.parse_args().run
    images, classes = validation_images(run)
    height, width = images[0][0].shape[:2]
    sheets = [joined(images[start : start + 16]) for start in range(0, len(images), 16)]
    with tempfile.TemporaryDirectory() as scratch:
        apart = written(images, classes, Path(scratch, "apart"))
        print(f"{len(images)} images apart: {ap50(run, apart, None):.3f}")
        together = written(sheets, classes, Path(scratch, "joined"))
        for tile in (None, width, height, (width, width)):
            print(f"{len(sheets)} joined images, tile {tile}: {ap50(run, together, tile):.3f}")


if __name__ == "__main__":
    main()
