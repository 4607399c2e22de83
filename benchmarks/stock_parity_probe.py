"""One side of stock_parity.py: the losses, detections and speed of a checkpoint on one batch.

This file also runs in the stock environment, on Python 3.10 and without odet.
"""

import json
import os
import sys
import time
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch


def pack(value: Any) -> Any:
    """Arrays travel as tensors, which both sides can load."""
    from mmdet.core import BitmapMasks, PolygonMasks

    if isinstance(value, BitmapMasks):
        return {"bitmaps": torch.from_numpy(value.masks.copy())}
    if isinstance(value, PolygonMasks):
        return {"polygons": pack(value.masks), "size": pack((value.height, value.width))}
    if isinstance(value, np.ndarray):
        return {"array": torch.from_numpy(value.copy())}
    return walk(value.clone() if isinstance(value, torch.Tensor) else value, pack)


def unpack(value: Any) -> Any:
    from mmdet.core import BitmapMasks, PolygonMasks

    if isinstance(value, dict) and "bitmaps" in value:
        return BitmapMasks(value["bitmaps"].numpy(), *value["bitmaps"].shape[1:])
    if isinstance(value, dict) and "polygons" in value:
        return PolygonMasks(unpack(value["polygons"]), *value["size"])
    if isinstance(value, dict) and "array" in value:
        return value["array"].numpy()
    return walk(value, unpack)


def shared_batches(cfg: Any, file: Path) -> Any:
    """The first caller makes the batches."""
    from mmcv.parallel import collate, scatter
    from mmdet.datasets import build_dataset

    if not file.exists():
        train, val = build_dataset(cfg.data.train), build_dataset(cfg.data.val, {"test_mode": True})
        batches = [collate([train[0], train[1]], 2), collate([val[0]], 1)]
        torch.save(pack([scatter(batch, [-1])[0] for batch in batches]), file)
    return unpack(torch.load(file))


def walk(value: Any, visit: Any) -> Any:
    if isinstance(value, dict):
        return {key: visit(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(visit, value))
    return value.item() if isinstance(value, np.generic) else value


def timed(work: Any) -> tuple[Any, float]:
    """The first result, and the least processor time of three rounds."""
    results, times = [], []
    for _ in range(3):
        torch.manual_seed(0)  # Regions are sampled at random.
        start = time.process_time()
        results.append(work())
        times.append(time.process_time() - start)
    return results[0], min(times)


def of_mmdetection_2(config: str, checkpoint: str, batches: Path) -> tuple[Any, Any]:
    """Functions that detect in the shared image, and that take a step on the shared batch."""
    from mmcv import Config
    from mmcv.runner import load_checkpoint
    from mmdet.models import build_detector

    cfg = Config.fromfile(config)
    model = build_detector(cfg.model)
    require_weights(model, load_checkpoint(model, checkpoint))
    training_batch, test_batch = shared_batches(cfg, batches)

    def infer() -> Any:
        result = model.eval()(return_loss=False, rescale=True, **deepcopy(test_batch))[0]
        boxes, masks = result if isinstance(result, tuple) else (result, None)
        return [
            [label, *box.tolist(), int(masks[label][index].sum()) if masks else 0]
            for label, found in enumerate(boxes)
            for index, box in enumerate(found)
        ]

    def step() -> Any:
        model.zero_grad()
        outputs = model.train().train_step(deepcopy(training_batch), None)
        outputs["loss"].backward()
        return outputs["log_vars"]

    return infer, step


def of_mmdetection_3(config: str, checkpoint: str, batches: Path) -> tuple[Any, Any]:
    import mmcv

    mmcv.__version__ = "2.1.0"  # conda-forge has 2.2, which MMDetection 3.3 refuses by its number.
    from mmdet.registry import MODELS
    from mmengine import Config, init_default_scope
    from mmengine.model import revert_sync_batchnorm
    from mmengine.runner import load_checkpoint

    init_default_scope("mmdet")
    cfg = Config.fromfile(config)
    model = revert_sync_batchnorm(MODELS.build(cfg.model))
    require_weights(model, load_checkpoint(model, checkpoint))
    training_batch, test_batch = shared_samples(cfg, batches)

    def infer() -> Any:
        found = model.eval().test_step(deepcopy(test_batch))[0].pred_instances
        areas = found.masks.sum((1, 2)) if "masks" in found else torch.zeros(len(found))
        return torch.column_stack([found.labels, found.bboxes, found.scores, areas]).tolist()

    def step() -> Any:
        model.zero_grad()
        batch = model.train().data_preprocessor(deepcopy(training_batch), True)
        loss, terms = model.parse_losses(model(**batch, mode="loss"))
        loss.backward()
        return {name: float(term) for name, term in terms.items()}

    return infer, step


def shared_samples(cfg: Any, file: Path) -> Any:
    """As `shared_batches`, for MMDetection 3. Only the pixels can depend on the libraries."""
    from mmdet.registry import DATASETS
    from mmengine.dataset import pseudo_collate
    from mmengine.runner import set_random_seed

    train, val = (DATASETS.build(cfg[f"{name}_dataloader"].dataset) for name in ("train", "val"))
    set_random_seed(0)
    batches = pseudo_collate([train[0], train[1]]), pseudo_collate([val[0]])
    if not file.exists():
        torch.save([batch["inputs"] for batch in batches], file)
    return [batch | {"inputs": images} for batch, images in zip(batches, torch.load(file))]  # noqa: B905


def require_weights(model: Any, loaded: Any) -> None:
    if missing := model.state_dict().keys() - loaded["state_dict"].keys():
        sys.exit(f"The checkpoint has no weights for {missing}")


def main(side: str, generation: str, config: str, checkpoint: str, folder: str) -> None:
    if side == "odet":
        import odet

        odet.setup(int(generation))
    else:  # With today's torch, stock MMEngine cannot read its own checkpoints otherwise.
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    prepare = of_mmdetection_3 if generation == "3" else of_mmdetection_2
    infer, step = prepare(config, checkpoint, Path(folder, "batches.pth"))
    (detections, inference_time), (losses, step_time) = timed(torch.no_grad()(infer)), timed(step)
    seconds = {"a step": step_time, "inference": inference_time}
    outcome = {"losses": losses, "detections": detections, "seconds": seconds}
    Path(folder, f"{side}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
