"""Configs in which no check may find a fault, or crash."""

import pytest
from config_helpers import BY_STEPS, DETR, RETINANET, TRAIN, VOC, YOLOX, found, loaded_variant
from helpers import ITERATION_BASED, REPOSITORY

from odet.checks import run_checks
from odet.checks.context import Context
from odet.config.keys import keys

SOUND = {
    "a variable in use": "rate = 0.02\noptimizer = dict(lr=rate)",
    "a reference": "rate = 0.02\noptimizer = dict(lr='${rate}')",
    "a variable that agrees": "max_epochs = 12",
    "an import": "from pathlib import Path",
    "a variable set everywhere": "dataset_type = 'A'\n"
    "data = {name: dict(type=dataset_type) for name in ('train', 'val', 'test')}",
    "an added option": "model = dict(test_cfg=dict(rcnn=dict(mask_thr_binary=1)))",
    "a batch for evaluation": "data = dict(val=dict(samples_per_gpu=2))",
    "half precision": "fp16 = dict(loss_scale=512.0)",
    "steps": BY_STEPS + "lr_config = dict(step=[6000, 8000])\nevaluation = dict(interval=1000)\n"
    "checkpoint_config = dict(interval=1000)",
    "a late evaluation": "evaluation = dict(interval=99, dynamic_intervals=[(10, 1)])",
    "a slow decay": "lr_config = dict(step=1, gamma=0.9)",
    "a list of datasets": "data = dict(train=[{{_base_.data.train}}, {{_base_.data.train}}])",
    "a wrapper": "data = dict(train=dict(type='RepeatDataset', times=2, "
    "dataset={{_base_.data.train}}))",
}


@pytest.mark.parametrize("text", SOUND.values(), ids=SOUND)
def test_a_sound_config_has_no_finding(text):
    assert not found(text)


ZOO = ("mmdet::ssd/ssd300_coco.py", "mmdet::panoptic_fpn/panoptic_fpn_r50_fpn_1x_coco.py")


@pytest.mark.parametrize("base", [RETINANET, VOC, YOLOX, DETR, *ZOO])
def test_a_child_of_the_zoo_has_no_finding(base):
    assert not found("seed = 1", base=base)


def test_the_projects_own_configs_have_no_warning():
    configs = [*map(str, REPOSITORY.glob("configs/*.*")), "tiny.py"]
    findings = [finding for base in configs for finding in found(base=base, world_size=None)]
    findings += found(ITERATION_BASED, base="tiny.py", world_size=1, steps=5)
    assert {finding.severity for finding in findings} <= {"note"}


@pytest.mark.parametrize("value", [None, "text", [3], {"interval": "x", "train": 1, 2: 3}])
def test_sections_of_the_wrong_type_crash_no_check(value):
    loaded = loaded_variant("", "workflow=[(val,1)]")
    for name in {*keys().top_level} - {"workflow", "ignore_findings"}:
        loaded.cfg[name] = value
    codes = {finding.code for finding in run_checks("config", Context(loaded.cfg, loaded.origins))}
    assert codes - {"no-checkpoints"} == {"no-training"}


def test_numbers_that_are_given_as_text_are_left_to_the_builders():
    keys = [
        *("optimizer.lr", "optimizer_config.cumulative_iters", "evaluation.interval"),
        *("lr_config.step", "lr_config.warmup_iters", "lr_config.min_lr", "log_config.interval"),
        *(f"{TRAIN}.2.img_scale", f"{TRAIN}.4.mean", f"{TRAIN}.5.size_divisor"),
    ]
    assert not found("", *(f"{key}=many" for key in keys))


def test_importing_the_checks_imports_no_framework(python):
    script = (
        "import sys, odet.checks, odet.recipes.compiler; odet.checks.import_checks('config'); "
        "print({'torch', 'mmcv', 'mmdet'} & sys.modules.keys())"
    )
    assert python("-c", script).output == "set()\n"
