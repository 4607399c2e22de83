"""RoIAlign with average pooling. Results go into the tensors that MMCV passes in."""

import torch
import torchvision  # noqa: F401 - registers its kernels

from odet.compat.ops.missing import missing_operator

_AVERAGE = 1


def forward(
    features: torch.Tensor,
    rois: torch.Tensor,
    output: torch.Tensor,
    argmax_y: torch.Tensor,
    argmax_x: torch.Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE:
        raise missing_operator("RoIAlign with pool_mode='max'")
    precision = torch.promote_types(features.dtype, torch.float32)
    # The kernel itself: in deterministic mode on CUDA, torchvision's function needs a compiler.
    pooled = torch.ops.torchvision.roi_align(
        features.to(precision),
        rois.to(precision),
        spatial_scale,
        aligned_height,
        aligned_width,
        sampling_ratio,
        aligned,
    )
    output.copy_(pooled)


def backward(
    grad_output: torch.Tensor,
    rois: torch.Tensor,
    argmax_y: torch.Tensor,
    argmax_x: torch.Tensor,
    grad_input: torch.Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    precision = torch.promote_types(grad_output.dtype, torch.float32)
    # The kernel itself: going through autograd would repeat the forward pass.
    gradient = torch.ops.torchvision._roi_align_backward(
        grad_output.to(precision),
        rois.to(precision),
        spatial_scale,
        aligned_height,
        aligned_width,
        *grad_input.shape,
        sampling_ratio,
        aligned,
    )
    grad_input.copy_(gradient)
