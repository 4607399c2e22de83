"""The fast loader: run a simple pipeline on boxes, masks and sizes, and on the pixels only once.

The transforms stay MMDetection's. They skip the image, because `img_fields` is empty. The pixels
leave the worker as a `RawImage`, and are flipped, normalised and padded on the device.
"""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
import torchvision
from mmcv.parallel import DataContainer
from mmdet.datasets import PIPELINES
from mmdet.datasets import pipelines as stock
from torch import Tensor
from torch.nn.functional import interpolate

from odet.backends.common.available import class_or_empty
from odet.data.built_datasets import built_layers, built_sources
from odet.data.images import require_within_limits
from odet.diagnostics.user_code import is_user_code
from odet.distributed.devices import computing_device


@dataclass(frozen=True)
class RawImage:
    content: Tensor
    """The blue, green and red planes at their final size, or else a whole JPEG file."""
    size: tuple[int, int]
    """Height and width, as is `padded_size`."""
    padded_size: tuple[int, int]
    flipped: tuple[int, ...]
    """The axes to flip, of a (channel, row, column) tensor."""
    norm: dict[str, Any]
    """As in `img_norm_cfg`."""


def is_raw(chunk: Any) -> bool:
    return isinstance(chunk, list) and any(isinstance(item, RawImage) for item in chunk)


def decodes_jpegs(device: torch.device) -> bool:
    # torchvision has announced that it will drop its decoder.
    return computing_device(device).type == "cuda" and hasattr(torchvision.io, "decode_jpeg")


def assemble(images: Sequence[RawImage], device: torch.device) -> Tensor:
    """Decode, flip, normalise and pad the images into one batch."""
    height, width = np.max([image.padded_size for image in images], axis=0)
    batch = torch.empty(len(images), 3, height, width, device=device)
    for slot, image in zip(batch, images, strict=True):
        planes, is_rgb = _planes(image, device)
        axes = image.flipped + (0,) * (is_rgb != image.norm["to_rgb"])
        rows, columns = image.size
        slot[:, rows:] = slot[:, :rows, columns:] = 0
        inside = slot[:, :rows, :columns]
        inside.copy_(planes.flip(axes) if axes else planes)
        mean, std = (
            torch.from_numpy(image.norm[name]).to(device, non_blocking=True)[:, None, None]
            for name in ("mean", "std")
        )
        inside.sub_(mean).div_(std)
    return batch


def _planes(image: RawImage, device: torch.device) -> tuple[Tensor, bool]:
    """The image's colour planes on the device, and whether their order is RGB."""
    if image.content.ndim == 3:
        return image.content.to(device, non_blocking=image.content.is_cpu), False
    try:
        rgb = torchvision.io.ImageReadMode.RGB
        planes = torchvision.io.decode_jpeg(image.content, rgb, device)
    except RuntimeError:  # nvJPEG refuses CMYK, and some flaws that OpenCV forgives.
        pixels = mmcv.imfrombytes(image.content.numpy().tobytes(), channel_order="rgb")
        planes = torch.from_numpy(pixels).to(device).permute(2, 0, 1)
    return interpolate(planes[None].float(), image.size, mode="bilinear")[0], True


def decoded_ahead(batches: Iterator[Any], dataset: Any) -> Iterator[Any]:
    """If the device decodes the dataset's JPEGs, have a thread do so one batch ahead.

    Part of nvJPEG's work is on the host, where it would hold up the step. The thread queues the
    rest on the stream that training uses, so no more synchronising is needed.
    """
    steps = (
        step for one in built_sources(dataset) for step in _steps(getattr(one, "pipeline", None))
    )
    device = next((step.decoding_device for step in steps if isinstance(step, Resize)), None)
    return batches if device is None else _one_ahead(batches, device)


def _one_ahead(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    with ThreadPoolExecutor(1, "odet-decoder") as thread:
        pending = None
        for batch in batches:
            earlier, pending = pending, thread.submit(_decode_batch, batch, device)
            if earlier:
                yield earlier.result()
        if pending:
            yield pending.result()


def _decode_batch(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    views = batch["img"] if isinstance(batch["img"], list) else [batch["img"]]
    for images in (chunk for view in views for chunk in view.data):
        for slot, image in enumerate(images):
            planes, is_rgb = _planes(image, device)
            images[slot] = replace(image, content=planes.flip(0) if is_rgb else planes)
    return batch


_WITHOUT_PIXELS = (
    *(stock.LoadAnnotations, class_or_empty("datasets.pipelines.LoadPanopticAnnotations")),
    *(stock.LoadProposals, class_or_empty("datasets.pipelines.loading.FilterAnnotations")),
)
"""These never look at pixels, so they may stand anywhere."""
_ORDER = (
    *(stock.LoadImageFromFile, stock.Resize, stock.RandomFlip, stock.Normalize, stock.Pad),
    *(stock.SegRescale, stock.ImageToTensor, PIPELINES.get("DefaultFormatBundle"), stock.Collect),
)
_NEEDED = (stock.LoadImageFromFile, stock.Resize, stock.Collect)

_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}
_LEAST_SHARE = 7 / 8
"""A JPEG may be decoded at a reduced size down to this share of the wanted one."""
_AXES = {"horizontal": (2,), "vertical": (1,), "diagonal": (1, 2)}
_SOURCE = "odet_source"
_PIXEL = np.zeros((1, 1, 3), np.uint8)


def speed_up(dataset: Any, device: torch.device) -> None:
    """Convert all of a dataset's pipelines or none, since their samples share batches."""
    if fast_loader_obstacle(dataset) is None:
        for source in built_sources(dataset):
            _replace_steps(source.pipeline, device)


def fast_loader_obstacle(dataset: Any) -> str | None:
    """Why the fast loader cannot run this dataset's pipelines, or None if it can."""
    for layer in built_layers(dataset):
        if hasattr(layer, "dataset") and hasattr(layer, "pipeline"):
            return f"{type(layer).__name__} works on pixels"
    pipelines = (getattr(source, "pipeline", None) for source in built_sources(dataset))
    return next(filter(None, map(_obstacle, pipelines)), None)


def _steps(pipeline: Any) -> Iterator[Any]:
    for step in getattr(pipeline, "transforms", ()):
        yield from _steps(step.transforms) if type(step) is stock.MultiScaleFlipAug else [step]


def _obstacle(pipeline: Any) -> str | None:
    allowed: Sequence[type] = _ORDER
    steps = [step for step in _steps(pipeline) if type(step) not in _WITHOUT_PIXELS]
    for step in steps:
        if type(step) not in allowed:
            return f"it has {type(step).__name__}{' out of order' * (type(step) in _ORDER)}"
        if is_user_code(step):
            return f"the project has changed {type(step).__name__}"
        if setting := _unsupported_setting(step):
            return f"its {type(step).__name__} has a custom {setting}"
        allowed = allowed[allowed.index(type(step)) + 1 :]
    lacking = (kind.__name__ for kind in _NEEDED if kind not in map(type, steps))
    return next((f"it lacks {name}" for name in lacking), None)


def _unsupported_setting(step: Any) -> str | None:
    settings = vars(step)
    padding = settings.get("pad_val", 0)  # Early releases have one number for all.
    is_unsupported = {
        "color_type": settings.get("color_type", "color") != "color",
        "channel_order": settings.get("channel_order", "bgr") != "bgr",
        "pad_val": np.any(padding.get("img", 0) if isinstance(padding, dict) else padding),
    }
    return next((name for name, applies in is_unsupported.items() if applies), None)


def _replace_steps(pipeline: Any, device: torch.device) -> None:
    ours = {kind.__base__: kind for kind in (LoadImageFromFile, Resize, Pad, Collect)}
    for step in _steps(pipeline):
        step.__class__ = ours.get(type(step), type(step))
        if isinstance(step, Resize):
            step.decoding_device = device if decodes_jpegs(device) else None


class LoadImageFromFile(stock.LoadImageFromFile):
    file_client: Any

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        self.file_client = self.file_client or mmcv.FileClient(**self.file_client_args)
        name = results["img_info"]["filename"]
        file = os.path.join(results["img_prefix"] or "", name)  # noqa: PTH118 - it may be a URL
        source = self.file_client.get(file)
        header = require_within_limits(io.BytesIO(source), file)
        if source[:2] == b"\xff\xd8" and header.width:
            shape, is_upright = (*header.shown_size[::-1], 3), header.orientation == 1
        else:
            source, is_upright = mmcv.imfrombytes(source), True
            shape = source.shape
        results.update(filename=file, ori_filename=name, img_shape=shape, ori_shape=shape)
        results.update(img=np.broadcast_to(_PIXEL, shape), img_fields=[])
        return results | {_SOURCE: (source, is_upright)}


class Resize(stock.Resize):
    decoding_device: torch.device | None
    """If there is one, JPEGs stay encoded for it to decode."""
    backend, interpolation = "cv2", "bilinear"  # Early releases have no such settings.

    def _resize_img(self, results: dict[str, Any]) -> None:
        old, scale = results["img_shape"][1::-1], results["scale"]
        width, height = mmcv.rescale_size(old, scale) if self.keep_ratio else scale
        factors = np.array([width / old[0], height / old[1]] * 2, np.float32)
        shape = (height, width, 3)
        results.update(img=_PIXEL, img_shape=shape, pad_shape=shape, scale_factor=factors)
        results.update(keep_ratio=self.keep_ratio)
        source, is_upright = results[_SOURCE]
        can_wait = is_upright and isinstance(source, bytes) and self.interpolation == "bilinear"
        if self.decoding_device is not None and can_wait:
            results[_SOURCE] = np.frombuffer(bytearray(source), np.uint8)
            return
        pixels = _decoded(source, max(factors)) if isinstance(source, bytes) else source
        pixels = mmcv.imresize(
            pixels, (width, height), interpolation=self.interpolation, backend=self.backend
        )
        results[_SOURCE] = planes = np.empty((3, height, width), np.uint8)
        cv2.split(pixels, list(planes))  # torch transposes bytes far more slowly.


def _decoded(jpeg: bytes, factor: float) -> np.ndarray | None:
    fitting = (flag for by, flag in _REDUCTIONS.items() if 1 / by >= factor * _LEAST_SHARE)
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), next(fitting, cv2.IMREAD_COLOR))


class Pad(stock.Pad):
    size: Any

    def _pad_img(self, results: dict[str, Any]) -> None:
        size = np.array(results["img_shape"][:2])
        if getattr(self, "pad_to_square", False):
            self.size = (int(size.max()),) * 2
        if self.size is None:
            size += -size % self.size_divisor
        results["pad_shape"] = (*np.maximum(size, self.size or 0).tolist(), 3)
        results.update(pad_fixed_size=self.size, pad_size_divisor=self.size_divisor)


class Collect(stock.Collect):
    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        plain = {"mean": np.zeros(3, np.float32), "std": np.ones(3, np.float32), "to_rgb": False}
        image = RawImage(
            torch.from_numpy(results[_SOURCE]),
            size=results["img_shape"][:2],
            padded_size=results["pad_shape"][:2],
            flipped=_AXES[results["flip_direction"]] if results.get("flip") else (),
            norm=results.get("img_norm_cfg", plain),
        )
        return super().__call__(results | {"img": DataContainer(image, cpu_only=True)})
