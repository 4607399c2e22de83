"""Measure what each CPU kernel gains on a training step, by turning it off in one process.

Run it with OMP_NUM_THREADS=1. It needs no data and no weights.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import odet
from odet.data.formats.coco import write_coco
from odet.data.synthetic import draw_synthetic_images

MODELS: dict[str, dict[str, Any]] = {
    "mmdet::faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py": {
        "data.train.pipeline.2.img_scale": (512, 512)
    },
    "odet::atss_r18.py": {},
}


def timed_step(config: str, overrides: dict[str, Any]) -> Callable[[], float]:
    """A function that takes the same training step each time, and returns its processor time."""
    from odet.backends.mmdet2.build import build_runner
    from odet.backends.mmdet2.datasets import build_datasets

    cfg = odet.load_config(config, overrides)
    runner = build_runner(cfg, build_datasets(cfg), torch.device("cpu"))
    model, batch = runner.model.train(), runner.train_loader.batch_at(0)

    def step() -> float:
        torch.manual_seed(0)  # Regions are sampled at random.
        start = time.process_time()
        runner.optimizer.zero_grad()
        model.train_step(batch, None)["loss"].backward()
        runner.optimizer.step()
        return time.process_time() - start

    return step


def compare(config: str, overrides: dict[str, Any], rounds: int) -> None:
    from odet.engine.speed.cpu_kernels import freed_memory_kept

    with_winograd = timed_step(config, overrides)
    without = timed_step(config, overrides | {"odet_config.cpu_kernels": False})
    without()
    rows = []
    for _ in range(rounds):
        # The first step after each change of the allocator is not timed.
        with freed_memory_kept():
            with_winograd()
            kept = with_winograd(), without()
        with_winograd()
        rows.append((*kept, with_winograd()))
    both, *others = np.transpose(rows)
    print(f"{Path(config).stem}: {np.median(both):.2f} s a step with both", flush=True)
    for name, seconds in zip(("winograd", "keep_freed_memory"), others, strict=True):
        low, median, high = np.percentile(seconds / both, [0, 50, 100])
        print(f"  without {name}: {median:.2f} times as long ({low:.2f} to {high:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    logging.disable(logging.INFO)  # MMCV logs how it initialises each parameter.
    with tempfile.TemporaryDirectory() as scratch:
        images, annotations = Path(scratch, "images"), Path(scratch, "train.json")
        write_coco(draw_synthetic_images(images, ("person", "bicycle", "car"), 8, 0), annotations)
        shared = {
            "data.train.ann_file": str(annotations),
            "data.train.img_prefix": str(images),
            "model.backbone.init_cfg": None,
            "optimizer.lr": 0.0,  # The work is the same, and the model cannot diverge.
            "no_validate": True,
            "seed": 0,
            "work_dir": scratch,
        }
        for config, overrides in MODELS.items():
            compare(config, shared | overrides, rounds)


if __name__ == "__main__":
    main()
