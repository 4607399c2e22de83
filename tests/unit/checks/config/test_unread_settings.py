import re

import pytest
from config_helpers import RETINANET, VOC, found, only, with_user_code
from helpers import REPOSITORY

from odet.config.keys import KEYS


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("data.classes", "'data.train.classes'"),
        ("log_config.period", "takes interval, hooks"),
        ("optimizer.paramwise_cfg.custom_keys.backbone.lr_mul", "'lr_mult'"),
    ],
)
def test_a_key_that_its_section_does_not_have(key, words):
    only(found("", f"{key}=0.3"), "unread-setting/unknown-key", key, words)


def test_misspelt_keys_in_a_file():
    findings = found(
        "data = dict(sample_per_gpu=4)\nlog_config = dict(intervall=5)\n"
        "auto_scale_lr = dict(enabled=True)\n"
        "optimizer = dict(paramwise_cfg=dict(custom_keys={'backbone.a': dict(lr_mul=0.1)}))"
    )
    assert {finding.cause for finding in findings} == {"unread-setting/unknown-key"}
    assert {finding.where: finding.remedy.split("'")[1] for finding in findings} == {
        "data.sample_per_gpu": "samples_per_gpu",
        "log_config.intervall": "interval",
        "auto_scale_lr.enabled": "enable",
        "optimizer.paramwise_cfg.custom_keys.backbone.a.lr_mul": "lr_mult",
    }


def test_a_key_on_a_dataset_wrapper():
    key = "data.train.ann_file"
    findings = found("", f"{key}=a.txt", base=VOC)
    only(findings, "unread-setting/dataset-wrapper", key, "data.train.dataset.ann_file")


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("data.train.samples_per_gpu", "'data.samples_per_gpu'"),
        ("evaluation.save_bests", "'save_best'"),
        ("checkpoint_config.max_keep_ckpt", "'max_keep_ckpts'"),
        ("model.train_cfg.rcnn.sampler.positive_fraction", "'pos_fraction'"),
    ],
)
def test_an_argument_that_a_component_ignores(key, words):
    only(found("", f"{key}=1"), "unread-setting/argument", key, words)


def test_a_component_whose_source_cannot_be_read_is_trusted():
    imports = with_user_code(
        "from mmcv.runner import HOOKS, Hook\n"
        "exec('class Generated(Hook):\\n  def __init__(self, **more): pass')\n"
        "HOOKS.register_module()(Generated)"
    )
    assert not found(imports + "custom_hooks = [dict(type='Generated', wing_span=2)]")


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("model.test_cfg.score_thr", "'model.test_cfg.rcnn.score_thr'"),
        ("model.test_cfg.rcnn.score_cutoff", "'score_thr'"),
        ("model.test_cfg.rcnn.iou_threshold", "rcnn.nms.iou_threshold"),
        ("model.test_cfg.rcnn.score_threshold", "'score_thr'"),
    ],
)
def test_an_option_that_the_model_does_not_read(key, words):
    only(found("", f"{key}=0.3"), "unread-setting/model-option", key, words)


def test_a_stage_that_the_model_lacks():
    findings = found("", "model.test_cfg.rcnn.score_thr=0.3", base=RETINANET)
    only(
        findings, "unread-setting/model-option", "model.test_cfg.rcnn", "'model.test_cfg.score_thr'"
    )


def test_the_users_code_may_read_any_option():
    imports = with_user_code("def read(cfg):\n    return cfg.wing_span\n")
    text = "model = dict(test_cfg=dict(wing_span=2))"
    assert not found(imports + text)
    only(found(text), "unread-setting/model-option", "model.test_cfg.wing_span")


@pytest.mark.parametrize("setting", ["val_loss=True", "early_stopping.patience=2"])
def test_a_setting_that_needs_validation(setting):
    key = "odet_config." + re.split("[.=]", setting)[0]
    findings = found("", f"odet_config.{setting}", "no_validate=True")
    only(findings, "unread-setting/no-validation", key)
    assert not found("", f"odet_config.{setting}")


def test_every_setting_that_odet_reads_is_known():
    code = "".join(file.read_text() for file in REPOSITORY.glob("odet/**/*.py"))
    assert set(re.findall(r'\b(?:cfg|root)\.(?:get|sections|child|number)\("(\w+)', code)) <= {
        *(name for of_generation in KEYS.values() for name in of_generation.top_level),
        "data_root",
    }
