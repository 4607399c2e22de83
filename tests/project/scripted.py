"""Components that run the Python which their settings hold, as a user's own would."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from mmcv.runner import HOOKS, Hook, OptimizerHook, master_only
from mmdet.core.bbox import DeltaXYWHBBoxCoder, MaxIoUAssigner
from mmdet.core.bbox.builder import BBOX_ASSIGNERS, BBOX_CODERS
from mmdet.datasets import DATASETS, PIPELINES, CocoDataset
from mmdet.models import DETECTORS, FPN, LOSSES, NECKS, FasterRCNN


def run(code, **names):
    exec(
        compile(code, __file__, "exec"),
        {"np": np, "torch": torch, "random": random, "os": os} | names,
    )


@HOOKS.register_module()
class Does(Hook):
    """Takes code for each stage by the stage's name. Other settings become attributes."""

    def __init__(self, **settings):
        for name, value in settings.items():
            setattr(self, name, self._stage(value) if name in Hook.stages else value)

    def _stage(self, code):
        return lambda runner: run(code, runner=runner, self=self, model=runner.model.module)


@HOOKS.register_module()
class FailsAtANumberInItsCode(Hook):
    def after_train_iter(self, runner):
        if runner.iter == 3217:
            runner.model.module.head.eval()


@HOOKS.register_module()
class Optimises(OptimizerHook):
    def __init__(self, code, **settings):
        super().__init__(**settings)
        self.code = code

    def after_train_iter(self, runner):
        run(self.code, loss=runner.outputs["loss"], optimizer=runner.optimizer)


@HOOKS.register_module()
class AveragesTheLoss(Hook):
    def __init__(self):
        self.ema = 0.0

    def after_train_iter(self, runner):
        self.ema += (runner.outputs["loss"].item() - self.ema) / 10


@HOOKS.register_module()
class StartsLate(Hook):
    def __init__(self, start_epoch):
        self.start_epoch = start_epoch

    def before_train_epoch(self, runner):
        runner.model.module.is_late = runner.epoch >= self.start_epoch


@HOOKS.register_module()
class SumsOnRank0(Hook):
    @master_only
    def after_train_epoch(self, runner):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))


@HOOKS.register_module()
class WaitsOnRank0(Hook):
    def after_train_epoch(self, runner):
        if runner.rank != 0:
            return
        self.wait()

    def wait(self):
        if dist.is_initialized():
            dist.barrier()


@HOOKS.register_module()
class TakesTurns(Hook):
    def after_train_epoch(self, runner):
        if dist.is_initialized():
            if runner.rank != 0:
                dist.barrier()
            runner.logger.info("Rank 0 goes first.")
            if runner.rank == 0:
                dist.barrier()


@HOOKS.register_module()
class Clamps(Hook):
    def after_train_iter(self, runner):
        for parameter in runner.model.parameters():
            parameter.data.clamp(-1, 1)


@HOOKS.register_module()
class Misspelt(Hook):
    def after_train_epochs(self, runner):
        pass


@HOOKS.register_module()
class WaitsForValidation(Hook):
    def after_val_epoch(self, runner):
        pass


@PIPELINES.register_module()
class Alters:
    def __init__(self, code, returns=True):
        self.code, self.returns = code, returns

    def __call__(self, sample):
        run(self.code, s=sample, self=self)
        return sample if self.returns else None


@DETECTORS.register_module()
class Scripted(FasterRCNN):
    def __init__(self, built="", trained="", tested="", **settings):
        super().__init__(**settings)
        self.trained, self.tested = trained, tested
        run(built, self=self)

    def forward_train(self, img, img_metas, gt_bboxes, gt_labels, **more):
        losses = super().forward_train(img, img_metas, gt_bboxes, gt_labels, **more)
        run(self.trained, self=self, losses=losses, img=img, boxes=gt_bboxes, labels=gt_labels)
        return losses

    def simple_test(self, *args, **kwargs):
        results = super().simple_test(*args, **kwargs)
        run(self.tested, self=self, results=results, rescale=kwargs.get("rescale"))
        return results


@DATASETS.register_module()
class ScoresCornersAsSizes(CocoDataset):
    def xyxy2xywh(self, bbox):
        return bbox.tolist()[:4]


@NECKS.register_module()
class TakesUpTo(FPN):
    def __init__(self, cells, **settings):
        super().__init__(**settings)
        self.position = torch.nn.Parameter(torch.zeros(cells))

    def forward(self, maps):
        return super().forward([*maps[:-1], maps[-1] + self.position[: maps[-1].shape[-1]]])


@BBOX_CODERS.register_module()
class Scales(DeltaXYWHBBoxCoder):
    def __init__(self, forth, back, **settings):
        super().__init__(**settings)
        self.forth, self.back = forth, back

    def encode(self, bboxes, gt_bboxes):
        return super().encode(bboxes, gt_bboxes) * self.forth

    def decode(self, bboxes, deltas, **settings):
        return super().decode(bboxes, deltas * self.back, **settings)


@BBOX_ASSIGNERS.register_module()
class CountsFrom(MaxIoUAssigner):
    def __init__(self, first, **settings):
        super().__init__(**settings)
        self.first = first

    def assign(self, bboxes, gt_bboxes, gt_bboxes_ignore=None, gt_labels=None):
        result = super().assign(bboxes, gt_bboxes, gt_bboxes_ignore, gt_labels)
        result.gt_inds[result.gt_inds > 0] += self.first - 1
        return result


@LOSSES.register_module()
class Reduces(torch.nn.Module):
    def __init__(self, code, loss_weight):
        super().__init__()
        self.code = code

    def forward(self, pred, target, weight=None, avg_factor=None):
        return eval(self.code, {"error": (pred - target).abs(), "w": weight, "n": avg_factor})


@NECKS.register_module()
class FailsAtTheFifthCall(FPN):
    calls = 0

    def forward(self, maps):
        self.calls += self.training
        return [level * (np.nan if self.calls == 5 else 1) for level in super().forward(maps)]
