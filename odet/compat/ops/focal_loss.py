"""Sigmoid focal loss. MMDetection calls this kernel on CUDA only, so no CPU run misses it."""

import torch
import torchvision


def forward(
    logits: torch.Tensor,
    labels: torch.Tensor,
    class_weights: torch.Tensor,
    output: torch.Tensor,
    *,
    gamma: float,
    alpha: float,
) -> None:
    output.copy_(_losses(logits, labels, class_weights, gamma, alpha))


def backward(
    logits: torch.Tensor,
    labels: torch.Tensor,
    class_weights: torch.Tensor,
    grad_input: torch.Tensor,
    *,
    gamma: float,
    alpha: float,
) -> None:
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        # Each loss depends on one logit, so the sum's gradient holds every derivative.
        total = _losses(logits, labels, class_weights, gamma, alpha).sum()
        grad_input.copy_(torch.autograd.grad(total, logits)[0])


def _losses(
    logits: torch.Tensor,
    labels: torch.Tensor,
    class_weights: torch.Tensor,
    gamma: float,
    alpha: float,
) -> torch.Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # The label one past the last class is background: it matches no column.
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    losses = torchvision.ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    if class_weights.numel():
        with_background = torch.cat([class_weights, class_weights.new_ones(1)])
        losses = losses * with_background[labels, None]
    return losses
