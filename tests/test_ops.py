"""Operators through `mmcv.ops`, against plain references, on each device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from torch.nn.functional import one_hot

from odet import OdetError

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def overlap(a, b, offset):
    def area(left, top, right, bottom):
        return max(right - left + offset, 0) * max(bottom - top + offset, 0)

    shared = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
    return shared / (area(*a) + area(*b) - shared)


@given(seed=st.integers(0, 2**31), count=st.integers(0, 30), offset=st.sampled_from([0, 1]))
def test_nms_keeps_what_a_greedy_search_keeps(device, seed, count, offset):
    torch.manual_seed(seed)
    corners = torch.rand(count, 2) * 8
    boxes, scores = (
        torch.cat([corners, corners + 1 + torch.rand(count, 2) * 5], 1),
        torch.rand(count),
    )
    listed, expected = boxes.tolist(), []
    for index in scores.argsort(descending=True).tolist():
        if all(overlap(listed[index], listed[kept], offset) <= 0.3 for kept in expected):
            expected.append(index)
    assert ops.nms(boxes.to(device), scores.to(device), 0.3, offset)[1].tolist() == expected


@pytest.mark.parametrize(("aligned", "shift"), [(True, 0.5), (False, 0.0)])
def test_roi_align_of_a_ramp_gives_the_bins_centres(device, aligned, shift):
    ramp = torch.arange(16.0, device=device).expand(1, 1, 16, 16).contiguous()
    rois = torch.tensor([[0.0, 4, 4, 20, 12]], device=device)
    pooled = ops.roi_align(ramp, rois, (1, 4), 0.5, 0, "avg", aligned)
    assert pooled.flatten().tolist() == pytest.approx([x - shift for x in (3, 5, 7, 9)])


def test_roi_align_gradient(device):
    features = torch.rand(2, 2, 6, 6, dtype=torch.float64, device=device, requires_grad=True)
    rois = features.new_tensor([[0, 1.0, 1.5, 9, 8], [1, 0, 0, 4.5, 11]])
    layer = ops.RoIAlign(2, spatial_scale=0.5)
    assert torch.autograd.gradcheck(lambda x: layer(x, rois), features, nondet_tol=1e-9)


def test_roi_align_takes_half_precision_and_no_regions(device):
    features = torch.rand(1, 2, 6, 6, device=device).half().requires_grad_()
    pooled = ops.RoIAlign(2)(features, torch.zeros(0, 5, device=device))
    pooled.sum().backward()
    assert (pooled.shape, pooled.dtype, features.grad.any()) == ((0, 2, 2, 2), torch.half, False)


def test_focal_loss_matches_mmdetections_python_form(device):
    logits = (torch.randn(20, 3, device=device) * 4).requires_grad_()
    labels = torch.arange(20, device=device) % 4  # 3 is background.
    ours = ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, "sum")
    reference = py_sigmoid_focal_loss(logits, one_hot(labels, 4)[:, :3], reduction="sum")
    torch.testing.assert_close(ours, reference)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, reference)))


def test_a_missing_operator_says_its_name(device):
    boxes = torch.tensor([[5.0, 5, 4, 4, 0]], device=device)
    with pytest.raises(OdetError, match=r"operator box_iou_rotated: .* Install mmcv-full"):
        ops.box_iou_rotated(boxes, boxes)
