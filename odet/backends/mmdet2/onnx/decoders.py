"""Choose the ONNX `Decoder` for a detector of MMDetection 2."""

from typing import Any

from mmdet import models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor

from odet.backends.common import onnx
from odet.backends.common.available import class_or_empty
from odet.engine.onnx import not_exportable
from odet.engine.onnx.graph import Candidates, Decoder

_TWO_STAGE_METHODS = {
    "rpn_head": ("get_bboxes", "_get_bboxes_single", "_bbox_post_process"),
    "roi_head": ("simple_test", "_bbox_forward", "_mask_forward"),
    "roi_head.bbox_head": ("get_bboxes",),
    "roi_head.mask_head": ("get_seg_masks",),
}


def decoder_for(detector: Any) -> Decoder:
    decoder = _of_kind(detector)
    onnx.require_standard_operators(detector)
    return decoder


def _of_kind(detector: Any) -> Decoder:
    if not hasattr(BaseDenseHead, "_bbox_post_process"):
        raise not_exportable("its MMDetection is older than 2.18, whose heads share their decoding")
    if onnx.inherits(detector, models.TwoStageDetector, "simple_test"):
        return onnx.two_stage_decoder(detector, _TWO_STAGE_METHODS, _region_boxes)
    onnx.require_inherited(detector, models.SingleStageDetector, "model", "simple_test")
    head = detector.bbox_head
    if onnx.inherits(head, class_or_empty("models.YOLOXHead"), "get_bboxes", "_bboxes_nms"):
        return onnx.yolox_decoder(detector)
    methods = ("simple_test", "get_bboxes", "_bbox_post_process")
    onnx.require_inherited(head, BaseDenseHead, "model.bbox_head", *methods)
    return Decoder(_dense_candidates, head.test_cfg)


def _dense_candidates(detector: Any, features: Any, maps: Any, size: Tensor) -> Candidates:
    head, meta = detector.bbox_head, {"img_shape": size, "scale_factor": None}
    with onnx.traceable(head):
        return head.get_bboxes(*maps, img_metas=[meta], with_nms=False)[0]


def _region_boxes(
    head: Any, regions: Tensor, logits: Tensor, offsets: Tensor, size: Tensor
) -> tuple[Tensor, Tensor]:
    return head.get_bboxes(regions, logits, offsets, size, None)
