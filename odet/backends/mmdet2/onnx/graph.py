"""A detector's inference as one module that torch can trace to ONNX.

The module calls the detector's own layers and box coders, and replaces the code that selects
boxes. A trace cannot branch on data, and many operators fail on an empty tensor. So a box is never
filtered out: it gets the score `REJECTED`, and the final NMS drops it.
"""

import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torchvision
from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from torch import Tensor, nn
from torch.onnx.ops import symbolic
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from odet.backends.mmdet2.available import class_or_empty
from odet.backends.mmdet2.onnx import failures_as_not_exportable, not_exportable

OPSET = 18
INPUTS = ("image", "resized_size", "original_size")
OUTPUTS = ("boxes", "scores", "labels", "masks")
IMAGE_INDICES = "image_indices"

# A trace takes a side of 1 for a constant, so the coarsest feature map must be larger than that.
_TRACED_SIZE = (416, 608)

REJECTED = -1.0
_NMS_SCORE_THRESHOLD = -1e-6  # It keeps a score of 0, and drops `REJECTED`.

Candidates = tuple[Tensor, Tensor, Tensor]
"""The boxes before NMS, in pixels of the resized image, with their scores and labels."""


class Graph(nn.Module):
    """Takes `INPUTS` and returns `outputs`. Raises `OdetError` for an unsupported detector.

    With a `batch_size`, each input has a row for each image, and `IMAGE_INDICES` is returned too.
    """

    def __init__(self, detector: Any, batch_size: int | None = None) -> None:
        super().__init__()
        self.detector, self.batch_size = detector, batch_size
        self._candidates, self._test_cfg = _decoder_for(detector)
        self.has_masks = bool(getattr(detector, "with_mask", False))
        self.outputs = [*(OUTPUTS if self.has_masks else OUTPUTS[:-1])]
        self.outputs += [IMAGE_INDICES] if batch_size else []
        _require_standard_operators(detector)

    def forward(self, image: Tensor, size: Tensor, original_size: Tensor) -> tuple[Tensor, ...]:
        features = self.detector.extract_feat(image)
        dense_head = getattr(self.detector, "rpn_head", None) or self.detector.bbox_head
        maps = dense_head(features)
        if not self.batch_size:
            return self._detect(features, maps, size, original_size)
        found = []
        for index in range(self.batch_size):
            own_row = itemgetter(slice(index, index + 1))
            own_features, own_maps = tree_map_only(Tensor, own_row, (features, maps))
            columns = self._detect(own_features, own_maps, size[index], original_size[index])
            found.append((*columns, torch.full_like(columns[2], index)))
        return tuple(torch.cat(column) for column in zip(*found, strict=True))

    def _detect(
        self, features: Any, maps: Any, size: Tensor, original_size: Tensor
    ) -> tuple[Tensor, ...]:
        """One image's detections. `maps` are the outputs of its dense head."""
        with _ClampingToTensors():
            boxes, scores, labels = self._candidates(self.detector, features, maps, size)
        scale = (size / original_size).flip(0).repeat(2)
        boxes = boxes / scale
        kept = _batched_nms(boxes, scores, labels, self._test_cfg)
        found = boxes[kept], scores[kept], labels[kept]
        if not self.has_masks:
            return found
        return (*found, _masks(self.detector.roi_head, features, found[0] * scale, found[2]))

    def write(self, file: Path, side_multiple: int) -> None:
        """Write a graph that takes images whose sides are any multiples of `side_multiple`."""
        step = math.lcm(side_multiple, 32)
        shape = [math.ceil(side / step) * step for side in _TRACED_SIZE]
        sizes = torch.tensor([shape] * self.batch_size if self.batch_size else shape).float()
        example = torch.zeros(self.batch_size or 1, 3, *shape), sizes, sizes.clone()
        sides = dict.fromkeys((2, 3), torch.export.Dim.AUTO)
        with failures_as_not_exportable("tracing it failed"), torch.no_grad(), _quietly():
            program = torch.export.export(
                self.eval(), example, dynamic_shapes=(sides, None, None), strict=False
            )
            exported: Any = torch.onnx.export(
                program,
                input_names=INPUTS,
                output_names=self.outputs,
                opset_version=OPSET,
                dynamo=True,
                custom_translation_table={torch.ops.odet.nms.default: _nms_in_onnx},
                verbose=False,
            )
            file.write_bytes(_tidied(exported.model_proto).SerializeToString())


def _tidied(model: Any) -> Any:
    """Name the axes that vary, and drop the exporter's notes, which hold the user's paths."""
    height, width = model.graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param, width.dim_param = "height", "width"
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"
    model.graph.ClearField("value_info")  # Its shapes are in terms of the axes' former names.
    for part in (model.graph, *model.graph.node):
        part.ClearField("metadata_props")
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, which the user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


def paste_mask(
    probabilities: np.ndarray, box: np.ndarray, image_shape: tuple[int, ...]
) -> tuple[np.ndarray, tuple[slice, slice]]:
    """Resize one of the graph's masks to its box. Returns it with the image region it covers."""
    masks, boxes = torch.from_numpy(probabilities)[None, None], torch.from_numpy(box)[None]
    pasted, region = _do_paste_mask(masks, boxes, *image_shape)
    return (pasted[0] >= 0.5).numpy(), region


# Which detectors are supported.


def _decoder_for(detector: Any) -> tuple[Callable[..., Candidates], Any]:
    """The function that gives the detector's candidates, and the `test_cfg` for their NMS."""
    if not hasattr(BaseDenseHead, "_bbox_post_process"):
        raise not_exportable("its MMDetection is older than 2.18, whose heads share their decoding")
    if _inherits(detector, models.TwoStageDetector, "simple_test"):
        _require_standard_two_stage(detector)
        return _two_stage_candidates, detector.roi_head.test_cfg
    if not _inherits(detector, models.SingleStageDetector, "simple_test"):
        raise not_exportable(f"{type(detector).__name__} has its own inference code")
    head = detector.bbox_head
    if _inherits(head, class_or_empty("models.YOLOXHead"), "get_bboxes", "_bboxes_nms"):
        return _yolox_candidates, {"nms": head.test_cfg.nms}
    if not _inherits(head, BaseDenseHead, "simple_test", "get_bboxes", "_bbox_post_process"):
        reason = f"{type(head).__name__} has its own code to select boxes"
        raise not_exportable(reason, "model.bbox_head")
    return _dense_candidates, head.test_cfg


def _inherits(part: Any, stock: type, *methods: str) -> bool:
    """Whether `part` has these methods from `stock`, and overrides none of them."""
    return all(getattr(type(part), name, None) is getattr(stock, name) for name in methods)


def _require_standard_two_stage(detector: Any) -> None:
    expected: list[tuple[str, type, tuple[str, ...]]] = [
        ("rpn_head", models.RPNHead, ("get_bboxes", "_get_bboxes_single", "_bbox_post_process")),
        ("roi_head", models.StandardRoIHead, ("simple_test", "_bbox_forward", "_mask_forward")),
        ("roi_head.bbox_head", models.BBoxHead, ("get_bboxes",)),
        ("roi_head.bbox_roi_extractor", SingleRoIExtractor, ("forward",)),
    ]
    if detector.roi_head.with_mask:
        expected.append(("roi_head.mask_head", models.FCNMaskHead, ("get_seg_masks",)))
        expected.append(("roi_head.mask_roi_extractor", SingleRoIExtractor, ("forward",)))
    parts = dict(detector.named_modules(remove_duplicate=False))
    for name, stock, methods in expected:
        if not _inherits(parts.get(name), stock, *methods):
            found = type(parts[name]).__name__ if name in parts else "none"
            reason = f"odet supports only {stock.__name__} here, and the model has {found}"
            raise not_exportable(reason, f"model.{name}")


def _require_standard_operators(detector: Any) -> None:
    for name, part in detector.named_modules():
        is_mmcv_op = any(base.__module__.startswith("mmcv.ops") for base in type(part).__mro__)
        if is_mmcv_op and not (isinstance(part, RoIAlign) and part.pool_mode == "avg"):
            raise not_exportable(f"ONNX has no operator for {type(part).__name__}, in {name}")
        kind = (getattr(part, "test_cfg", None) or {}).get("nms", {}).get("type", "nms")
        if kind != "nms":
            raise not_exportable(f"ONNX has no operator for {kind}", "model.test_cfg")


# The candidates of each kind of detector.


def _dense_candidates(detector: Any, features: Any, maps: Any, size: Tensor) -> Candidates:
    head, meta = detector.bbox_head, {"img_shape": size, "scale_factor": None}
    with ExitStack() as undo:
        for module in {sys.modules[base.__module__] for base in type(head).__mro__}:
            if hasattr(module, "filter_scores_and_topk"):
                undo.enter_context(patch.object(module, "filter_scores_and_topk", _top_candidates))
        return head.get_bboxes(*maps, img_metas=[meta], with_nms=False)[0]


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


def _two_stage_candidates(detector: Any, features: Any, maps: Any, size: Tensor) -> Candidates:
    roi_head, proposals = detector.roi_head, _proposals(detector.rpn_head, maps, size)
    head, classes = roi_head.bbox_head, roi_head.bbox_head.num_classes
    outputs = head(_roi_features(roi_head, roi_head.bbox_roi_extractor, features, proposals))
    boxes, scores = head.get_bboxes(nn.functional.pad(proposals, (1, 0)), *outputs, size, None)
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
    if test_cfg.min_bbox_size >= 0:
        shorter_sides = (boxes[:, 2:] - boxes[:, :2]).amin(1)
        scores = scores.where(shorter_sides > test_cfg.min_bbox_size, REJECTED)
    return boxes[_batched_nms(boxes, scores, levels, test_cfg)]


def _masks(roi_head: Any, features: Any, boxes: Tensor, labels: Tensor) -> Tensor:
    # There may be no box at all, so a dummy one is added here and dropped at the end.
    boxes, labels = nn.functional.pad(boxes, (0, 0, 0, 1)), nn.functional.pad(labels, (0, 1))
    head = roi_head.mask_head
    logits = head(_roi_features(roi_head, roi_head.mask_roi_extractor, features, boxes))
    channels = labels * 0 if head.class_agnostic else labels
    chosen = logits.gather(1, channels[:, None, None, None].expand_as(logits[:, :1]))
    return chosen[:-1, 0].sigmoid()


def _roi_features(roi_head: Any, extractor: Any, features: Any, boxes: Tensor) -> Tensor:
    pooled = _pool_rois(extractor, features, boxes)
    return roi_head.shared_head(pooled) if roi_head.with_shared_head else pooled


def _flat(maps: Tensor, channels: int) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, channels)


# Traceable forms of the operators of MMCV and MMDetection.


class _ClampingToTensors(TorchFunctionMode):
    """Box coders clamp between 0 and a side of the image. Here that side is a tensor, and an
    export cannot mix the two kinds of bound."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.clamp, Tensor.clamp_) and isinstance(kwargs.get("max"), Tensor):
            kwargs = kwargs | {"min": torch.full_like(kwargs["max"], kwargs.get("min", -torch.inf))}
        return func(*args, **kwargs)


@torch.library.custom_op("odet::nms", mutates_args=())
def _nms(boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Tensor:
    (rows,) = torch.nonzero(scores > _NMS_SCORE_THRESHOLD, as_tuple=True)
    return rows[torchvision.ops.nms(boxes[rows], scores[rows], iou)][:limit].clone()


@_nms.register_fake
def _nms_when_traced(boxes: Tensor, scores: Tensor, iou: float, limit: int) -> Tensor:
    # Layers ask whether their input is empty, which a trace can answer only with this minimum.
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(min=1), dtype=torch.int64)


def _nms_in_onnx(boxes: Any, scores: Any, iou: float, limit: int) -> Any:
    import onnxscript  # An optional package.

    op: Any = onnxscript.opset18
    kept = op.NonMaxSuppression(
        op.Unsqueeze(boxes, op.Constant(value_ints=[0])),
        op.Unsqueeze(scores, op.Constant(value_ints=[0, 1])),
        op.Constant(value_ints=[limit]),
        op.Constant(value_floats=[iou]),
        op.Constant(value_floats=[_NMS_SCORE_THRESHOLD]),
    )
    return op.Gather(kept, op.Constant(value_int=2), axis=1)  # ONNX gives image, class and row.


def _batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, test_cfg: Any) -> Tensor:
    """The rows that MMCV's `batched_nms` keeps, with the highest score first."""
    nms, limit = test_cfg["nms"], test_cfg.get("max_per_img", -1)
    if not nms.get("class_agnostic"):  # Move the groups apart, so that they cannot overlap.
        offset = (boxes.amax(1) * (scores >= 0)).max() + 1
        boxes = boxes + (groups.to(boxes.dtype) * offset)[:, None]
    iou = float(nms.get("iou_threshold", nms.get("iou_thr")))
    return _nms(boxes, scores, iou, limit if limit > 0 else 2**31)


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
