"""Compare a `Detector` of a DETR on the Hub with the same model in `transformers`.

It needs `pip install transformers timm`.
"""

import argparse
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import odet
from odet.data.detections import overlaps
from odet.inference.requests import image_files

THRESHOLD = 0.5


def mmcv_size(image: Image.Image) -> dict[str, Any]:
    """MMCV rounds the resized sides to the nearest pixel, and `transformers` may round down."""
    scale = min(1333 / max(image.size), 800 / min(image.size))
    return {"size": {side: int(getattr(image, side) * scale + 0.5) for side in ("height", "width")}}


def differences(ours: Any, theirs: Any, image: Image.Image, config: Any) -> Iterator[Any]:
    """For each of their detections: the IoU with our nearest, and the corner and score errors."""
    names = np.array(ours.class_names)[ours.labels]
    boxes = theirs["boxes"].numpy().clip(0, image.size * 2)  # odet's stay inside the image.
    for box, score, label in zip(boxes, theirs["scores"], theirs["labels"], strict=True):
        ious = overlaps(box[None], ours.boxes)[0] * (names == config.id2label[int(label)])
        row = ious.argmax()
        yield ious[row], np.abs(box - ours.boxes[row]).max(), abs(float(score) - ours.scores[row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder")
    parser.add_argument("--repository", default="facebook/detr-resnet-50")
    parser.add_argument("--count", type=int, default=6)
    args = parser.parse_args()
    transformers = importlib.import_module("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(args.repository)
    model = transformers.AutoModelForObjectDetection.from_pretrained(
        args.repository, use_kernels=False
    ).eval()
    detector = odet.Detector(f"hf://{args.repository}", threshold=0, device="cpu")
    images = [
        Image.open(file).convert("RGB") for file in [*image_files([args.images])][: args.count]
    ]
    ours = [detector(image) for image in images]
    print(f"odet: {sum((found.scores > THRESHOLD).sum() for found in ours)} above {THRESHOLD}")

    def theirs(image: Image.Image, **settings: Any) -> Any:
        with torch.no_grad():
            outputs = model(**processor(image, return_tensors="pt", **settings))
        return processor.post_process_object_detection(outputs, THRESHOLD, [image.size[::-1]])[0]

    for title, settings in {"as it is": lambda _: {}, "at MMCV's size": mmcv_size}.items():
        rows = [
            row
            for image, found in zip(images, ours, strict=True)
            for row in differences(found, theirs(image, **settings(image)), image, model.config)
        ]
        print(f"transformers, {title}: {len(rows)} above {THRESHOLD}")
        for name, column in zip(("IoU", "corner", "score"), np.array(rows).T, strict=True):
            least, middle, most = np.quantile(column, (0, 0.5, 1))
            print(f"  {name}: {least:.4f} to {most:.4f}, median {middle:.4f}")


if __name__ == "__main__":
    main()
