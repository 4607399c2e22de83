"""Choose the ONNX `Decoder` for a detector of MMDetection 3."""

from dataclasses import replace
from typing import Any

from mmdet import models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine import ConfigDict
from torch import Tensor

from odet.backends.common import onnx
from odet.backends.common.available import class_or_empty
from odet.config.components import has_role
from odet.config.sections import Section
from odet.engine.onnx.graph import Candidates, Decoder

_PREDICTING = ("predict", "predict_by_feat", "_bbox_post_process")
_TWO_STAGE_METHODS = {
    "rpn_head": (*_PREDICTING, "_predict_by_feat_single"),
    "roi_head": ("predict", "predict_bbox", "predict_mask", "_bbox_forward", "_mask_forward"),
    "roi_head.bbox_head": ("predict_by_feat", "_predict_by_feat_single"),
    "roi_head.mask_head": ("predict_by_feat", "_predict_by_feat_single"),
}
# `InstanceData` takes the `len` of each value, which would fix that length in a trace.
_WITHOUT_LENGTHS = {"InstanceData": ConfigDict}


def decoder_for(detector: Any, source: Section) -> Decoder:
    decoder = _of_kind(detector)
    onnx.require_standard_operators(detector)
    # This generation's `Pad` makes the padding a part of `img_shape`.
    steps = source.sections("pipeline")
    return replace(decoder, clips_to_padding=any(has_role(one.values, "pad") for one in steps))


def _of_kind(detector: Any) -> Decoder:
    if onnx.inherits(detector, models.TwoStageDetector, "predict"):
        return onnx.two_stage_decoder(detector, _TWO_STAGE_METHODS, _region_boxes)
    onnx.require_inherited(detector, models.SingleStageDetector, "model", "predict")
    head = detector.bbox_head
    if onnx.inherits(head, class_or_empty("models.YOLOXHead"), *_PREDICTING):
        return onnx.yolox_decoder(detector)
    onnx.require_inherited(head, BaseDenseHead, "model.bbox_head", *_PREDICTING)
    least_side = head.test_cfg.get("min_bbox_size", -1)
    return Decoder(_dense_candidates, head.test_cfg, least_side=least_side)


def _dense_candidates(detector: Any, features: Any, maps: Any, size: Tensor) -> Candidates:
    head = detector.bbox_head
    test_cfg = ConfigDict(head.test_cfg, min_bbox_size=-1)  # The graph rejects small boxes.
    with onnx.traceable(head, **_WITHOUT_LENGTHS):
        (found,) = head.predict_by_feat(
            *maps, batch_img_metas=[{"img_shape": size}], cfg=test_cfg, with_nms=False
        )
    return found.bboxes, found.scores, found.labels


def _region_boxes(
    head: Any, regions: Tensor, logits: Tensor, offsets: Tensor, size: Tensor
) -> tuple[Tensor, Tensor]:
    with onnx.traceable(head, **_WITHOUT_LENGTHS):
        found = head._predict_by_feat_single(regions, logits, offsets, {"img_shape": size})
    return found.bboxes, found.scores
