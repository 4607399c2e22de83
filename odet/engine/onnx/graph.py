"""A detector's inference as one module that torch can trace to ONNX.

The module calls the detector's own layers and box coders, and replaces the code that selects
boxes. A trace cannot branch on data, and many operators fail on an empty tensor. So a box is never
filtered out: it gets the score `REJECTED`, and the final NMS drops it.
"""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from odet.engine.onnx import INPUTS, failures_as_not_exportable

OPSET = 18
OUTPUTS = ("boxes", "scores", "labels", "masks")
IMAGE_INDICES = "image_indices"

# A trace takes a side of 1 for a constant, so the coarsest feature map must be larger than that.
_TRACED_SIZE = (416, 608)

REJECTED = -1.0
_NMS_SCORE_THRESHOLD = -1e-6  # It keeps a score of 0, and drops `REJECTED`.

Candidates = tuple[Tensor, Tensor, Tensor]
"""The boxes before NMS, in pixels of the resized image, with their scores and labels."""


@dataclass(frozen=True)
class Decoder:
    """How one kind of detector gets from the outputs of its dense head to its detections."""

    candidates: Callable[[Any, Any, Any, Tensor], Candidates]
    """Takes the detector, its features, those outputs, and the height and width to clip to."""
    test_cfg: Mapping[str, Any]
    """It has `nms`, and perhaps `max_per_img`."""
    masks: Callable[[Any, Any, Tensor, Tensor], Tensor] | None = None
    """Takes the detector, its features, and the boxes and labels that NMS has kept."""
    least_side: float = -1
    """Unless it is negative, a box must be wider and higher than this in the original image."""
    clips_to_padding: bool = False
    """Whether boxes end at the edge of the padded image, and not at that of the resized one."""


class Graph(nn.Module):
    """Takes `INPUTS` and returns `outputs`.

    With a `batch_size`, each input has a row for each image, and `IMAGE_INDICES` is returned too.
    """

    def __init__(self, detector: Any, decoder: Decoder, batch_size: int | None = None) -> None:
        super().__init__()
        self.detector, self._decoder, self.batch_size = detector, decoder, batch_size
        self.outputs = [*(OUTPUTS if decoder.masks else OUTPUTS[:-1])]
        self.outputs += [IMAGE_INDICES] if batch_size else []

    def forward(self, image: Tensor, size: Tensor, original_size: Tensor) -> tuple[Tensor, ...]:
        features = self.detector.extract_feat(image)
        dense_head = getattr(self.detector, "rpn_head", None) or self.detector.bbox_head
        maps = dense_head(features)
        if not self.batch_size:
            return self._detect(image, features, maps, size, original_size)
        found = []
        for index in range(self.batch_size):
            own_row = itemgetter(slice(index, index + 1))
            own_features, own_maps = tree_map_only(Tensor, own_row, (features, maps))
            columns = self._detect(image, own_features, own_maps, size[index], original_size[index])
            found.append((*columns, torch.full_like(columns[2], index)))
        return tuple(torch.cat(column) for column in zip(*found, strict=True))

    def _detect(
        self, image: Tensor, features: Any, maps: Any, size: Tensor, original_size: Tensor
    ) -> tuple[Tensor, ...]:
        """One image's detections. `maps` are the outputs of its dense head."""
        decoder, bounds = self._decoder, size
        if decoder.clips_to_padding:
            bounds = torch.stack([torch.scalar_tensor(side) for side in image.shape[2:]])
        with _ClampingToTensors():
            boxes, scores, labels = decoder.candidates(self.detector, features, maps, bounds)
        scale = (size / original_size).flip(0).repeat(2)
        boxes = boxes / scale
        scores = wide_enough(boxes, scores, decoder.least_side)
        kept = batched_nms(boxes, scores, labels, decoder.test_cfg)
        found = boxes[kept], scores[kept], labels[kept]
        if decoder.masks is None:
            return found
        return (*found, decoder.masks(self.detector, features, found[0] * scale, found[2]))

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


def wide_enough(boxes: Tensor, scores: Tensor, least_side: float) -> Tensor:
    """The scores, rejecting boxes with no more than `least_side`, unless that is negative."""
    if least_side < 0:
        return scores
    return scores.where((boxes[:, 2:] - boxes[:, :2]).amin(1) > least_side, REJECTED)


def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, test_cfg: Any) -> Tensor:
    """The rows that MMCV's `batched_nms` keeps, with the highest score first."""
    nms, limit = test_cfg["nms"], test_cfg.get("max_per_img", -1)
    if not nms.get("class_agnostic"):  # Move the groups apart, so that they cannot overlap.
        offset = (boxes.amax(1) * (scores >= 0)).max() + 1
        boxes = boxes + (groups.to(boxes.dtype) * offset)[:, None]
    iou = float(nms.get("iou_threshold", nms.get("iou_thr")))
    return _nms(boxes, scores, iou, limit if limit > 0 else 2**31)
