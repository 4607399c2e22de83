"""Components for MMDetection 3 that run the Python which their settings hold."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import torch
from mmdet.models import RTMDet
from mmdet.registry import HOOKS, MODELS, TRANSFORMS
from mmengine import dist
from mmengine.hooks import Hook


def record(**event):
    with Path("events.jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


def run(code, **names):
    known = dict(np=np, torch=torch, os=os, signal=signal, record=record)
    exec(compile(code, __file__, "exec"), known | names)


@HOOKS.register_module()
class Does(Hook):
    """Takes code for each stage by the stage's name. Other settings become attributes."""

    def __init__(self, **settings):
        for name, value in settings.items():
            setattr(self, name, self._stage(value) if name in Hook.stages else value)

    def _stage(self, code):
        return lambda runner, **details: run(code, runner=runner, self=self, **details)


@HOOKS.register_module()
class Misspelt(Hook):
    def after_train_epochs(self, runner):
        pass


@HOOKS.register_module()
class StartsLate(Hook):
    def __init__(self, start_epoch):
        self.start_epoch = start_epoch

    def before_train_epoch(self, runner):
        runner.model.is_late = runner.epoch >= self.start_epoch


@HOOKS.register_module()
class AveragesTheLoss(Hook):
    def __init__(self):
        self.ema = 0.0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.ema += (outputs["loss"].item() - self.ema) / 10


@HOOKS.register_module()
class SumsOnRank0(Hook):
    @dist.master_only
    def after_train_epoch(self, runner):
        dist.all_reduce(torch.ones(1))


@TRANSFORMS.register_module()
class Alters:
    def __init__(self, code):
        self.code = code

    def __call__(self, sample):
        run(self.code, s=sample, self=self)
        return sample


@MODELS.register_module()
class Scripted(RTMDet):
    def __init__(self, built="", trained="", tested="", **settings):
        super().__init__(**settings)
        self.trained, self.tested = trained, tested
        run(built, self=self)

    def loss(self, images, samples):
        losses = super().loss(images, samples)
        run(self.trained, self=self, losses=losses, images=images, samples=samples)
        return losses

    def predict(self, images, samples, rescale=True):
        results = super().predict(images, samples, rescale)
        run(self.tested, self=self, results=results, rescale=rescale)
        return results
