"""One side of operators.py: outputs, gradients and seconds of `mmcv.ops` on seeded inputs.

This file also runs in the stock environment, on Python 3.10 and without odet.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

Case = tuple[str, Callable[..., Any], list[Tensor]]
RANDOM = np.random.RandomState(0)


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.from_numpy(RANDOM.randn(*shape) * scale).float()


def boxes(count: int, clusters: int) -> Tensor:
    centres = (normal(clusters, 2, scale=150) + 300)[RANDOM.randint(clusters, size=count)]
    centres, sizes = centres + normal(count, 2, scale=12), normal(count, 2, scale=30).abs() + 20
    return torch.cat([centres - sizes, centres + sizes], 1)


def suppressions(ops: Any) -> Iterator[Case]:
    found, scores = boxes(3000, 40), torch.from_numpy(RANDOM.permutation(3000) / 3000).float()
    labels = torch.from_numpy(RANDOM.randint(20, size=3000))
    for offset in (0, 1):
        yield f"nms, offset {offset}", partial(ops.nms, found, scores, 0.5, offset, 0.2, 400), []
        for method in ("naive", "linear", "gaussian"):
            settings = dict(type="soft_nms", method=method, offset=offset, min_score=0.05)
            soft = partial(ops.batched_nms, found, scores, labels, settings)
            yield f"soft_nms, {method}, offset {offset}", soft, []
    scored = torch.cat([found, scores[:, None]], 1)
    yield "nms_match", lambda: torch.cat(ops.nms_match(scored, 0.5)), []


def poolings(ops: Any) -> Iterator[Case]:
    rois = torch.cat([torch.arange(256)[:, None] % 2, boxes(256, 100)], 1)
    for mode in ("avg", "max"):
        for ratio, aligned in ((0, True), (2, True), (0, False)):
            layer = ops.RoIAlign((7, 5), 1 / 8, ratio, mode, aligned)
            name = f"roi_align, {mode}, ratio {ratio}, aligned {aligned}"
            yield name, partial(layer, rois=rois), [normal(2, 64, 60, 70)]


def convolutions(ops: Any) -> Iterator[Case]:
    def plain(settings: Any, *inputs: Tensor) -> Any:
        return ops.deform_conv2d(*inputs, *settings)

    def modulated(settings: Any, *inputs: Tensor) -> Any:
        return ops.modulated_deform_conv2d(*inputs, *settings)

    # Stride, padding, dilation, groups and offset groups; and the size of offsets that fit.
    for settings, size in (((1, 1, 1, 1, 1), (30, 40)), ((2, 2, 2, 4, 2), (15, 20))):
        for scale in (0, 2):  # Offsets start at 0, where interpolation has kinks.
            features, weight = (
                normal(2, 64, 30, 40),
                normal(64, 64 // settings[3], 3, 3, scale=0.05),
            )
            offsets = normal(2, 18 * settings[4], *size, scale=scale)
            mask, name = normal(2, 9 * settings[4], *size), f"{settings}, offsets of {scale}"
            yield f"deform_conv {name}", partial(plain, settings), [features, offsets, weight]
            inputs = [features, offsets, mask, weight, normal(64)]
            yield f"modulated_deform_conv {name}", partial(modulated, settings), inputs
    inputs = [normal(2, 8, 5, 6), normal(2, 18, 9, 12), normal(2, 9, 9, 12), normal(8, 8, 3, 3)]
    as_in_dyhead = partial(modulated, (None, 1, 1, 1, 1, 1))
    yield "modulated_deform_conv, offsets too large", as_in_dyhead, inputs


def measure(function: Callable[..., Any], inputs: list[Tensor]) -> tuple[list[Tensor], float]:
    leaves, start = [one.clone().requires_grad_() for one in inputs], time.perf_counter()
    result = function(*leaves)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if leaves:
        slopes = torch.arange(result.numel()).remainder(7).sub(3).view_as(result)
        outputs += torch.autograd.grad((result * slopes).sum(), leaves)
    return [one.detach() for one in outputs], time.perf_counter() - start


def main(side: str, file: str) -> None:
    if side == "odet":
        import odet

        odet.setup()
    from mmcv import ops

    results = {}
    for name, function, inputs in (*suppressions(ops), *poolings(ops), *convolutions(ops)):
        tries = [measure(function, inputs) for _ in range(3)]
        results[name] = min(tries, key=lambda one: one[1])
    torch.save(results, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
