"""Compare a `Detector` of a DETR on the Hub with the same model in `transformers`.

It needs `pip install transformers timm`.
"""

import argparse
import importlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import odet
from odet.data.detections import overlaps
from odet.inference.requests import image_files

THRESHOLD = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder")
    parser.add_argument("--repository", default="facebook/detr-resnet-50")
    parser.add_argument("--count", type=int, default=8)
    args = parser.parse_args()
    transformers = importlib.import_module("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(args.repository)
    model = transformers.AutoModelForObjectDetection.from_pretrained(args.repository).eval()
    detector = odet.Detector(f"hf://{args.repository}", threshold=0, device="cpu")
    rows, our_count = [], 0
    for file in [*image_files([args.images])][: args.count]:
        image = Image.open(file).convert("RGB")
        with torch.no_grad():
            outputs = model(**processor(image, return_tensors="pt"))
        (theirs,) = processor.post_process_object_detection(outputs, THRESHOLD, [image.size[::-1]])
        ours = detector(file)
        our_count += int((ours.scores > THRESHOLD).sum())
        names = np.array(ours.class_names)[ours.labels]
        boxes = theirs["boxes"].numpy().clip(0, image.size * 2)  # odet's stay inside the image.
        for box, score, label in zip(boxes, theirs["scores"], theirs["labels"], strict=True):
            is_same_class = names == model.config.id2label[int(label)]
            row = (ious := overlaps(box[None], ours.boxes)[0] * is_same_class).argmax()
            errors = np.abs(box - ours.boxes[row]).max(), abs(float(score) - ours.scores[row])
            rows.append((ious[row], *errors))
    print(f"Above {THRESHOLD}: {len(rows)} detections of transformers, and {our_count} of odet")
    for name, column in zip(("IoU", "corner error", "score error"), np.array(rows).T, strict=True):
        print(f"{name}: {column.min():.4f} to {column.max():.4f}, median {np.median(column):.4f}")


if __name__ == "__main__":
    main()
