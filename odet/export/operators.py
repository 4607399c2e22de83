"""Steps of detection that trace to standard ONNX operators, for inputs of any size.

None may branch on its data, and none is given an empty tensor: a box that is out gets a score of
`OUT` instead, and suppression drops it.
"""

from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.autograd import Function

OUT = -1.0


class _Suppress(Function):
    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, iou: float, most: int) -> Tensor:
        (rows,) = torch.nonzero(scores[0, 0] > OUT / 1e6, as_tuple=True)
        kept = rows[torchvision.ops.nms(boxes[0, rows], scores[0, 0, rows], iou)][:most]
        return torch.nn.functional.pad(kept[:, None], (2, 0))

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, iou: float, most: int) -> Any:
        limits = (
            graph.op("Constant", value_t=torch.tensor([one])) for one in (most, iou, OUT / 1e6)
        )
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


def suppress(boxes: Tensor, scores: Tensor, groups: Tensor, settings: Any) -> Tensor:
    """The rows that MMCV's `batched_nms` keeps, best first. `settings` is a `test_cfg`."""
    nms, most = settings["nms"], settings.get("max_per_img", -1)
    if not nms.get("class_agnostic"):
        reach = (boxes.amax(1) * (scores >= 0)).max() + 1
        boxes = boxes + (groups.to(boxes.dtype) * reach)[:, None]
    iou = float(nms.get("iou_threshold", nms.get("iou_thr")))
    return _Suppress.apply(boxes[None], scores[None, None], iou, most if most > 0 else 2**31)[:, 2]


def highest(scores: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """`topk`, for a `most` that may be above their number, or below 1 for all."""
    count: Any = torch._shape_as_tensor(scores)[0]
    return scores.topk(count.clamp(max=most) if most > 0 else count)


def best_candidates(
    scores: Tensor, threshold: float, most: int, others: dict[str, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """In place of MMDetection's `filter_scores_and_topk`."""
    classes = int(scores.shape[1])
    best, places = highest(scores.flatten(), most)
    rows = places // classes
    kept = {name: values[rows] for name, values in (others or {}).items()}
    return best.where(best > threshold, OUT), places - rows * classes, rows, kept


class _Align(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, boxes: Tensor, pictures: Tensor, layer: Any) -> Tensor:
        settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        return torchvision.ops.roi_align(features, [boxes], *settings)

    @staticmethod
    def symbolic(graph: Any, features: Any, boxes: Any, pictures: Any, layer: Any) -> Any:
        return graph.op(
            "RoiAlign",
            *(features, boxes, pictures),
            output_height_i=layer.output_size[0],
            output_width_i=layer.output_size[1],
            spatial_scale_f=layer.spatial_scale,
            sampling_ratio_i=layer.sampling_ratio,
            coordinate_transformation_mode_s="half_pixel" if layer.aligned else "output_half_pixel",
        )


def pooled(extractor: Any, features: list[Tensor], boxes: Tensor) -> Tensor:
    """What a `SingleRoIExtractor` gives."""
    count = len(extractor.roi_layers)
    levels = extractor.map_roi_levels(torch.nn.functional.pad(boxes, (1, 0)), count)
    total: Any = 0
    for level, layer in enumerate(extractor.roi_layers):
        is_own = (levels == level).to(boxes.dtype)
        # The others' boxes shrink to a point, which takes next to no time.
        own = _Align.apply(features[level], boxes * is_own[:, None], levels * 0, layer)
        total = total + own * is_own[:, None, None, None]
    return total
