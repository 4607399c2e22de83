"""A loader's batch as tensors and plain values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmcv.parallel import DataContainer
from mmdet.core import BitmapMasks, PolygonMasks

from odet.engine.checkpoints import portable
from odet.engine.speed.raw_pictures import assemble, is_raw
from odet.findings import OdetError


def plain_batch(value: Any) -> Any:
    """What torch's safe loader reads. An object with no such form becomes its `repr`."""
    if isinstance(value, DataContainer):
        chunk = value.data[0]  # One chunk a device.
        return assemble(chunk, torch.device("cpu")) if is_raw(chunk) else plain_batch(chunk)
    if isinstance(value, BitmapMasks | PolygonMasks):
        return plain_batch(value.masks)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if isinstance(value, Mapping):
        return {plain_batch(key): plain_batch(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain_batch, value))
    try:
        return portable(value, "batch")
    except OdetError:
        return repr(value)


def picture_names(batch: Any) -> list[str]:
    """The files in a batch, as far as its `img_metas` say."""
    metas = plain_batch(batch.get("img_metas")) if isinstance(batch, Mapping) else None
    described = [meta for meta in metas if isinstance(meta, dict)] if type(metas) is list else []
    return list(filter(None, (m.get("filename") or m.get("ori_filename") for m in described)))
