"""One side of stock_parity.py: the losses and detections of a checkpoint on the shared batch.

This file also runs in the stock environment, on Python 3.10 and without odet.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch


def shared_batches(cfg: Any, file: Path) -> Any:
    """The first caller makes the batches. Arrays travel as tensors, which both sides can load."""
    from mmcv.parallel import collate, scatter
    from mmdet.core import BitmapMasks
    from mmdet.datasets import build_dataset

    def pack(value: Any) -> Any:
        if isinstance(value, BitmapMasks):
            return {"bitmaps": torch.from_numpy(value.masks.copy())}
        if isinstance(value, np.ndarray):
            return {"array": torch.from_numpy(value)}
        return walk(value, pack)

    def unpack(value: Any) -> Any:
        if isinstance(value, dict) and "bitmaps" in value:
            return BitmapMasks(value["bitmaps"].numpy(), *value["bitmaps"].shape[1:])
        if isinstance(value, dict) and "array" in value:
            return value["array"].numpy()
        return walk(value, unpack)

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


def main(side: str, config: str, checkpoint: str, folder: str) -> None:
    if side == "odet":
        import odet

        odet.setup()
    from mmcv import Config
    from mmcv.runner import load_checkpoint
    from mmdet.models import build_detector

    cfg = Config.fromfile(config)
    model = build_detector(cfg.model)
    missing = model.state_dict().keys() - load_checkpoint(model, checkpoint)["state_dict"].keys()
    if missing:
        sys.exit(f"{side} found no weights for {missing}")
    training_batch, test_batch = shared_batches(cfg, Path(folder, "batches.pth"))

    with torch.no_grad():
        (result,) = model.eval()(return_loss=False, rescale=True, **test_batch)
    boxes, masks = result if isinstance(result, tuple) else (result, None)
    detections = [
        [label, *box.tolist(), int(masks[label][index].sum()) if masks else 0]
        for label, found in enumerate(boxes)
        for index, box in enumerate(found)
    ]
    torch.manual_seed(0)  # Regions are sampled at random.
    losses = model.train().train_step(training_batch, None)["log_vars"]
    Path(folder, f"{side}.json").write_text(
        json.dumps({"losses": losses, "detections": detections})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
