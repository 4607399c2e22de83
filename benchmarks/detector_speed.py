"""Compare a warm `Detector` with `mmdet.apis.inference_detector`: boxes, and processor time."""

import argparse
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np

import odet
from odet.data.detections import Detections
from odet.inference.requests import image_files
from odet.inference.trained import TrainedModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path, help="a folder")
    parser.add_argument("--count", type=int, default=40)
    args = parser.parse_args()
    detector = odet.Detector(args.run, threshold=0, device="cpu")
    from mmdet.apis import inference_detector, init_detector

    trained = TrainedModel.find(args.run, None)
    stock = init_detector(odet.load_config(trained.config), trained.weights, "cpu")
    sides: dict[str, Any] = {
        "ours": partial(detector, bgr=True),
        "stock": partial(inference_detector, stock),
    }
    files = [str(file) for file in image_files([args.images])][: args.count]
    for side in sides.values():
        side(files[0])
    inputs: dict[str, list[Any]] = {"files": files, "arrays": [*map(cv2.imread, files)]}
    for kind, images in inputs.items():
        ratios, boxes, error = [], 0, 0.0
        for number, image in enumerate(images):
            seconds, found = {}, {}
            for name in sorted(sides, reverse=bool(number % 2)):  # Each goes first in turn.
                start = time.process_time()
                found[name] = sides[name](image)
                seconds[name] = time.process_time() - start
            ours, theirs = found["ours"], Detections.of(found["stock"])
            np.testing.assert_array_equal(ours.labels, theirs.labels)
            error = max(error, np.abs(ours.boxes - theirs.boxes).max(initial=0))
            boxes += len(ours)
            ratios.append(seconds["ours"] / seconds["stock"])
        print(f"{kind}: {boxes} boxes within {error:g} px; median time ratio {median(ratios):.3f}")


if __name__ == "__main__":
    main()
