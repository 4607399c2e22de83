"""Write the folder of a finished run with 80 classes, from chosen detections and with no training.

Every run is evaluated on the same two images. Each class has boxes, but for the last.
"""

import math
import random
from collections import UserList
from pathlib import Path

import numpy as np
from PIL import Image
from stock_logs import evaluated, trained, write_log

from odet.storage.files import write_json
from odet.training.analysis import Analysis

CLASSES = [f"class {n}" for n in range(78)] + ["a class with a rather long name", "unseen"]
SIZE, STEPS_PER_EPOCH = (1600, 1200), 1000
CROWD = [800, 600, 1500, 1100]  # Of class 0, on the second image.
LABELS = np.repeat(np.arange(79), 4), np.array([0, 1])


def _boxes(count):
    corners = np.array([(80 * (n % 20), 70 * (n // 20)) for n in range(count)], float)
    return np.hstack([corners, corners + 60])


def _dataset():
    def annotation(index):
        crowds = np.array([CROWD] * index).reshape(-1, 4)
        boxes = {"bboxes": _boxes(len(LABELS[index])), "labels": LABELS[index]}
        return boxes | {"bboxes_ignore": crowds, "labels_ignore": np.zeros(index, int)}

    infos = [{"filename": name} for name in ("grid.jpg", "street.jpg")]
    for info in infos:
        Image.new("RGB", SIZE, "grey").save(info["filename"])
    dataset = UserList(infos)
    vars(dataset).update(data_infos=infos, img_prefix="", get_ann_info=annotation)
    return dataset


def _results(taken_for):
    """On the first image, `taken_for` gives the labels that a class's four boxes get, or None."""
    labels = [one for label in range(79) for one in taken_for.get(label, [label] * 4)]
    grid = [(box, 0.9, label) for box, label in zip(_boxes(len(labels)), labels, strict=True)]
    street = [(box, 0.9, label) for box, label in zip(_boxes(2), LABELS[1], strict=True)]
    street.append(([300, 700, 600, 1000], 0.93, 2))  # There is nothing.
    return [
        [
            np.array([[*box, score] for box, score, own in rows if own == label]).reshape(-1, 5)
            for label in range(len(CLASSES))
        ]
        for rows in (grid, street)
    ]


def write_run(name, metrics, taken_for, *, odd_losses=None, config=""):
    """`metrics` has a bbox_mAP for each epoch. `odd_losses` replaces the loss at some steps."""
    noise, records = random.Random(0), []
    for epoch, value in enumerate(metrics, 1):
        for step in range(20, STEPS_PER_EPOCH + 1, 20):
            total = (epoch - 1) * STEPS_PER_EPOCH + step
            loss = 1 + math.exp(-total / 2000) + noise.gauss(0, 0.2)
            records.append(trained(epoch, step, (odd_losses or {}).get(total, loss)))
        records.append(evaluated(epoch, value))
    write_log(f"{name}/1.log.json", config, *records)

    best, steps = 1 + metrics.index(max(metrics)), len(metrics) * STEPS_PER_EPOCH
    moment = {"epoch": best, "iter": best * STEPS_PER_EPOCH}
    progress = dict(epoch=len(metrics), max_epochs=len(metrics), iter=steps, max_iters=steps)
    models = {"best": {"weights": "best.pth", "score": max(metrics), **moment}}
    result = dict(version=1, state="finished", metric="bbox_mAP", progress=progress, models=models)
    write_json(Path(name, "train_result.json"), result)
    analysis = Analysis(_dataset(), _results(taken_for)).to_dict(CLASSES)
    write_json(Path(name, "analysis.json"), {"version": 1, **moment, **analysis})
    return Path(name).absolute()
