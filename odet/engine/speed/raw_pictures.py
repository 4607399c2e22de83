"""Pictures that reach the device as bytes, and become a batch of floats there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mmcv
import numpy as np
import torch
import torchvision
from torch import Tensor
from torch.nn.functional import interpolate


@dataclass(frozen=True)
class RawPicture:
    content: Tensor
    """The blue, green and red planes at their final size, or else a whole JPEG file."""
    size: tuple[int, int]
    """Height and width, as is `padded_size`."""
    padded_size: tuple[int, int]
    flipped: tuple[int, ...]
    """Along these axes of a (channel, row, column) tensor."""
    norm: dict[str, Any]
    """As in `img_norm_cfg`."""


def is_raw(chunk: Any) -> bool:
    return isinstance(chunk, list) and any(isinstance(item, RawPicture) for item in chunk)


def decodes_jpegs(device: torch.device) -> bool:
    # torchvision has announced that it will drop its decoder.
    return device.type == "cuda" and hasattr(torchvision.io, "decode_jpeg")


def assemble(pictures: Sequence[RawPicture], device: torch.device) -> Tensor:
    height, width = np.max([picture.padded_size for picture in pictures], axis=0)
    batch = torch.empty(len(pictures), 3, height, width, device=device)
    for slot, picture in zip(batch, pictures, strict=True):
        planes, is_rgb = _planes(picture, device)
        axes = picture.flipped + (0,) * (is_rgb != picture.norm["to_rgb"])
        rows, columns = picture.size
        slot[:, rows:] = slot[:, :rows, columns:] = 0
        inside = slot[:, :rows, :columns]
        inside.copy_(planes.flip(axes) if axes else planes)
        mean, spread = (
            torch.from_numpy(picture.norm[name]).to(device, non_blocking=True)[:, None, None]
            for name in ("mean", "std")
        )
        inside.sub_(mean).div_(spread)
    return batch


def _planes(picture: RawPicture, device: torch.device) -> tuple[Tensor, bool]:
    """With whether their order is RGB."""
    if picture.content.ndim == 3:
        return picture.content.to(device, non_blocking=True), False
    try:
        rgb = torchvision.io.ImageReadMode.RGB
        planes = torchvision.io.decode_jpeg(picture.content, rgb, device)
    except RuntimeError:  # nvJPEG refuses CMYK, and some flaws that OpenCV forgives.
        pixels = mmcv.imfrombytes(picture.content.numpy().tobytes(), channel_order="rgb")
        planes = torch.from_numpy(pixels).to(device).permute(2, 0, 1)
    return interpolate(planes[None].float(), picture.size, mode="bilinear")[0], True
