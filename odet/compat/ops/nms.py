"""Non-maximum suppression."""

import torch
import torchvision


def nms(
    boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, offset: int
) -> torch.Tensor:
    """The indices of the boxes to keep, best first."""
    precision = torch.promote_types(boxes.dtype, torch.float32)
    # An offset of 1 counts the far edge as part of the box.
    boxes = boxes.to(precision) + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.to(precision), iou_threshold)
