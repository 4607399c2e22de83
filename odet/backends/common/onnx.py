"""The parts of an ONNX `Decoder` that both generations of MMDetection share."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.models.roi_heads import SingleRoIExtractor
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from odet.engine.onnx import not_exportable
from odet.engine.onnx.graph import REJECTED, Candidates, Decoder, batched_nms, wide_enough

# Which detectors are supported.


def inherits(part: Any, stock: type, *methods: str) -> bool:
    """Whether `part` has these methods from `stock`, and overrides none of them."""
    return all(getattr(type(part), name, None) is getattr(stock, name) for name in methods)


def require_inherited(part: Any, stock: type, key: str, *methods: str) -> None:
    """`part` is the detector or its dense head, and `key` is its place in the config."""
    if not inherits(part, stock, *methods):
        raise not_exportable(f"{type(part).__name__} has its own inference code", key)


def _require_standard_two_stage(detector: Any, methods: Mapping[str, tuple[str, ...]]) -> None:
    expected = {
        "rpn_head": models.RPNHead,
        "roi_head": models.StandardRoIHead,
        "roi_head.bbox_head": models.BBoxHead,
        "roi_head.bbox_roi_extractor": SingleRoIExtractor,
    }
    if detector.roi_head.with_mask:
        expected["roi_head.mask_head"] = models.FCNMaskHead
        expected["roi_head.mask_roi_extractor"] = SingleRoIExtractor
    parts = dict(detector.named_modules(remove_duplicate=False))
    for name, stock in expected.items():
        replaced = ("forward",) if stock is SingleRoIExtractor else methods[name]
        if not inherits(parts.get(name), stock, *replaced):
            found = type(parts[name]).__name__ if name in parts else "none"
            reason = f"odet supports only {stock.__name__} here, and the model has {found}"
            raise not_exportable(reason, f"model.{name}")


def require_standard_operators(detector: Any) -> None:
    for name, part in detector.named_modules():
        is_mmcv_op = any(base.__module__.startswith("mmcv.ops") for base in type(part).__mro__)
        if is_mmcv_op and not (isinstance(part, RoIAlign) and part.pool_mode == "avg"):
            raise not_exportable(f"ONNX has no operator for {type(part).__name__}, in {name}")
        kind = (getattr(part, "test_cfg", None) or {}).get("nms", {}).get("type", "nms")
        if kind != "nms":
            raise not_exportable(f"ONNX has no operator for {kind}", "model.test_cfg")


# The decoder of each kind of detector.


def yolox_decoder(detector: Any) -> Decoder:
    return Decoder(_yolox_candidates, {"nms": detector.bbox_head.test_cfg.nms})


def _yolox_candidates(detector: Any, features: Any, maps: Any, size: Tensor) -> Candidates:
    head = detector.bbox_head
    shapes = [level.shape[2:] for level in maps[0]]
    priors = torch.cat(head.prior_generator.grid_priors(shapes, device="cpu", with_stride=True))
    classes, offsets, objectness = (
        torch.cat([_flat(level, channels) for level in levels])
        for levels, channels in zip(maps, (head.cls_out_channels, 4, 1), strict=True)
    )
    scores, labels = classes.sigmoid().max(1)
    scores = scores * objectness[:, 0].sigmoid()
    boxes = head._bbox_decode(priors, offsets)
    return boxes, scores.where(scores >= head.test_cfg.score_thr, REJECTED), labels


def two_stage_decoder(
    detector: Any,
    methods: Mapping[str, tuple[str, ...]],
    decode: Callable[..., tuple[Tensor, Tensor]],
) -> Decoder:
    """`methods` are those that each head must not override, by the head's name in the detector.

    `decode` takes the box head, the regions, that head's two outputs and the size to clip to. It
    gives a row of boxes and a row of scores for each region.
    """
    _require_standard_two_stage(detector, methods)
    masks = _masks if detector.roi_head.with_mask else None
    return Decoder(partial(_two_stage_candidates, decode), detector.roi_head.test_cfg, masks)


def _two_stage_candidates(
    decode: Callable[..., tuple[Tensor, Tensor]],
    detector: Any,
    features: Any,
    maps: Any,
    size: Tensor,
) -> Candidates:
    roi_head, proposals = detector.roi_head, _proposals(detector.rpn_head, maps, size)
    head, classes = roi_head.bbox_head, roi_head.bbox_head.num_classes
    outputs = head(_roi_features(roi_head, roi_head.bbox_roi_extractor, features, proposals))
    boxes, scores = decode(head, nn.functional.pad(proposals, (1, 0)), *outputs, size)
    boxes = boxes.repeat(1, classes) if head.reg_class_agnostic else boxes
    scores = scores[:, :-1]  # The last column is the background.
    labels = torch.arange(classes).expand_as(scores)
    scores = scores.where(scores > roi_head.test_cfg.score_thr, REJECTED)
    return boxes.reshape(-1, 4), scores.flatten(), labels.flatten()


def _proposals(head: Any, maps: Any, size: Tensor) -> Tensor:
    test_cfg, (logits, offsets) = head.test_cfg, maps
    anchors = head.prior_generator.grid_priors([level.shape[2:] for level in logits], device="cpu")
    by_level = []
    for level in range(len(logits)):
        flat = _flat(logits[level], head.cls_out_channels if head.use_sigmoid_cls else 2)
        objectness = (flat.sigmoid() if head.use_sigmoid_cls else flat.softmax(1))[:, 0]
        scores, rows = _topk(objectness, test_cfg.get("nms_pre", -1))
        deltas = _flat(offsets[level], 4)[rows]
        boxes = head.bbox_coder.decode(anchors[level][rows], deltas, max_shape=size)
        by_level.append((boxes, scores, rows * 0 + level))
    boxes, scores, levels = (torch.cat(column) for column in zip(*by_level, strict=True))
    scores = wide_enough(boxes, scores, test_cfg.get("min_bbox_size", -1))
    return boxes[batched_nms(boxes, scores, levels, test_cfg)]


def _masks(detector: Any, features: Any, boxes: Tensor, labels: Tensor) -> Tensor:
    # There may be no box at all, so a dummy one is added here and dropped at the end.
    boxes, labels = nn.functional.pad(boxes, (0, 0, 0, 1)), nn.functional.pad(labels, (0, 1))
    roi_head, head = detector.roi_head, detector.roi_head.mask_head
    logits = head(_roi_features(roi_head, roi_head.mask_roi_extractor, features, boxes))
    channels = labels * 0 if head.class_agnostic else labels
    chosen = logits.gather(1, channels[:, None, None, None].expand_as(logits[:, :1]))
    return chosen[:-1, 0].sigmoid()


def _roi_features(roi_head: Any, extractor: Any, features: Any, boxes: Tensor) -> Tensor:
    pooled = _pool_rois(extractor, features, boxes)
    return roi_head.shared_head(pooled) if roi_head.with_shared_head else pooled


def _flat(maps: Tensor, channels: int) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, channels)


# Traceable forms of the functions of MMCV and MMDetection.


@contextmanager
def traceable(head: Any, **replacements: Any) -> Iterator[None]:
    """Replace `filter_scores_and_topk`, and these names, in the modules of a head's classes."""
    replacements["filter_scores_and_topk"] = _top_candidates
    with ExitStack() as undo:
        for module in {sys.modules[base.__module__] for base in type(head).__mro__}:
            for name in replacements.keys() & vars(module).keys():
                undo.enter_context(patch.object(module, name, replacements[name]))
        yield


def _topk(scores: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Like `Tensor.topk`, but a `limit` below 1 or above the number of scores gives them all."""
    count = scores.shape[0]
    return scores.topk(torch.sym_min(count, limit) if limit > 0 else count)


def _top_candidates(
    scores: Tensor, threshold: float, limit: int, others: dict[str, Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """Replaces MMDetection's `filter_scores_and_topk`."""
    classes = int(scores.shape[1])
    best, indices = _topk(scores.flatten(), limit)
    rows = indices // classes
    kept = {name: values[rows] for name, values in (others or {}).items()}
    return best.where(best > threshold, REJECTED), indices - rows * classes, rows, kept


def _roi_align(layer: Any, features: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    height, width = layer.output_size
    settings = {
        "output_height": height,
        "output_width": width,
        "spatial_scale": layer.spatial_scale,
        "sampling_ratio": layer.sampling_ratio,
        "coordinate_transformation_mode": "half_pixel" if layer.aligned else "output_half_pixel",
    }
    shape = boxes.shape[0], features.shape[1], height, width
    return symbolic("RoiAlign", (features, boxes, images), settings, dtype=boxes.dtype, shape=shape)


def _pool_rois(extractor: Any, features: list[Tensor], boxes: Tensor) -> Tensor:
    """Replaces `SingleRoIExtractor.forward`. Every level pools every box, and keeps its own."""
    levels = extractor.map_roi_levels(nn.functional.pad(boxes, (1, 0)), len(extractor.roi_layers))
    total: Any = 0
    for level, layer in enumerate(extractor.roi_layers):
        is_at_level = (levels == level).to(boxes.dtype)
        # The boxes of other levels shrink to a point, which takes almost no time to pool.
        pooled = _roi_align(layer, features[level], boxes * is_at_level[:, None], levels * 0)
        total = total + pooled * is_at_level[:, None, None, None]
    return total
