"""The precision and the layout that a detector's layers compute in."""

from functools import cache

import pytest
import torch
from tiny_config import tiny_config
from torch import nn

from odet import OdetError
from odet.backends.mmdet2.build import build_runner
from odet.backends.mmdet2.datasets import build_datasets
from odet.backends.mmdet2.speed.precision import amp_optimizer_hook
from odet.config.extras import Extras
from odet.engine.speed.kernels import tune

BF16, FP32, CPU = torch.bfloat16, torch.float32, torch.device("cpu")
LAYERS = ("backbone.layer1.0.conv1", "neck.fpn_convs.0.conv", "roi_head.bbox_head.fc_cls")


def one_step(**settings):
    """One forward and backward pass: the loss terms, the model, and some layers' outputs."""
    cfg = tiny_config({"work_dir": "run", "odet_config": settings})
    cfg.no_validate = True
    runner = build_runner(cfg, build_datasets(cfg), torch.device("cpu"))
    model, outputs = runner.model.module, {}
    for name in LAYERS:
        model.get_submodule(name).register_forward_hook(
            lambda _, __, output, name=name: outputs.update({name: output})
        )
    step = runner.model.train().train_step(runner.train_loader.batch_at(0), None)
    step["loss"].backward()
    return step["log_vars"], model, list(outputs.values())


@cache
def plain_losses():
    return one_step()[0]


@pytest.mark.parametrize(
    ("settings", "types"),
    [
        (dict(amp=True), [BF16] * 3),
        (dict(amp_level="O2"), [BF16] * 3),
        (dict(amp_dtype="fp16"), [torch.float16] * 3),
        (dict(amp_keep_fp32=["neck", "*.fc_cls"]), [BF16, FP32, FP32]),
        (dict(amp_level="O2", amp_keep_fp32="BasicBlock"), [FP32, BF16, BF16]),
        (dict(amp=False, amp_level="O2"), [FP32] * 3),
    ],
    ids=str,
)
def test_layers_compute_in_the_chosen_precision_and_weights_stay_fp32(settings, types):
    plain, (losses, model, outputs) = plain_losses(), one_step(**settings)
    assert [output.dtype for output in outputs] == types
    assert losses["loss_rpn_cls"] == pytest.approx(plain["loss_rpn_cls"], rel=0.02)
    assert all(weight.dtype == weight.grad.dtype == FP32 for weight in model.parameters())


def test_o2_halves_the_weights_that_o1_leaves():
    gradients = []
    for level in ("O1", "O2"):
        model = nn.Sequential(nn.Sequential(nn.Conv2d(2, 4, 1), norm := nn.GroupNorm(2, 4)))
        tune(model, Extras(amp_level=level), CPU)
        model(torch.rand(1, 2, 4, 4)).square().sum().backward()
        gradients.append(norm.weight.grad)
    assert [torch.equal(one, one.bfloat16().float()) for one in gradients] == [False, True]


def test_channels_last_changes_the_layout_within_parts_and_no_loss():
    losses, model, outputs = one_step(channels_last=True)
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)
    assert not outputs[0].is_contiguous()
    assert all(one.is_contiguous() for one in model.extract_feat(torch.rand(1, 3, 64, 64)))
    assert losses == pytest.approx(plain_losses(), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "hook", "expected"),
    [
        (dict(amp_keep_fp32="nekc"), "OptimizerHook", "Did you mean 'neck'"),
        (dict(amp_dtype="bf16", amp_loss_scale=8), "OptimizerHook", "takes no loss scale"),
        (dict(amp=True), "Fp16OptimizerHook", "mixes precision already"),
        (dict(amp_dtype="fp16"), "IterTimerHook", "needs a loss scale"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, hook, expected):
    def build(extras):
        tune(nn.ModuleDict({"neck": nn.Linear(1, 1)}), extras, CPU)
        amp_optimizer_hook({"type": hook}, extras, CPU)

    with pytest.raises(OdetError, match=expected) as caught:
        build(Extras(**settings))
    assert caught.value.finding.cause == "bad-config"
