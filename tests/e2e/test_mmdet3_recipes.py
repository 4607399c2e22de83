"""Recipes over models of MMDetection 3. Each is compiled or run in a process of its own."""

import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_json, recipe, same_weights, variant

from odet.config.sections import lookup

PROGRAM = Path(__file__).parents[1] / "mmdet3_recipes.py"
TINY = "tiny3.py"
RTMDET = "mmdet3::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
YOLOX = "mmdet3::yolox/yolox_s_8xb8-300e_coco.py"
FASTER_RCNN = "mmdet3::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
MASK_RCNN = "mmdet3::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
OF_STEPS = "mmdet3::retinanet/retinanet_r50_fpn_90k_coco.py"
DINO = "mmdet3::dino/dino-4scale_r50_8xb2-12e_coco.py"
TRAIN, LATER = "train_dataloader.dataset", "custom_hooks.1.switch_pipeline"
ON_CPU = ("--device", "cpu")


@pytest.fixture
def ask(cli3):
    def run(question, model, text):
        cli3("python", PROGRAM, question, recipe(text, model), "answer.pkl")
        return pickle.loads(Path("answer.pkl").read_bytes())

    return run


@pytest.mark.parametrize(
    ("model", "text", "expected"),
    [
        (
            RTMDET,
            "epoch_num: 30\nimage_size: 320\nlr: 1e-4\nflips: vertical\ncolor_jitter: 0.1",
            {"custom_hooks.1.switch_epoch": 28, "train_cfg.dynamic_intervals": [(28, 1)]}
            | {"param_scheduler.0.end": 100, "param_scheduler.1.begin": 15}
            | {"param_scheduler.1.T_max": 15, "param_scheduler.1.eta_min_ratio": 0.05}
            | {"custom_hooks.0.gamma": 200, "custom_hooks.0.momentum": 0.001998}
            | {f"{LATER}.3.crop_size": (320, 320), f"{LATER}.4.direction": "vertical"}
            | {f"{LATER}.5.type": "odet.ColorJitter", "optim_wrapper.optimizer.lr": 1e-4},
        ),
        (
            RTMDET,
            "mosaic: 0\nepoch_num: 2",
            {f"{TRAIN}.pipeline.2.scale": (640, 640), "custom_hooks.0.type": "EMAHook"},
        ),
        (
            YOLOX,
            "data: data/voc\nepoch_num: 60\nimage_size: 320\n"
            f"overrides: {{{TRAIN}.filter_cfg.min_size: 8}}",
            {"custom_hooks.0.num_last_epochs": 3, "param_scheduler.2.begin": 57}
            | {"model.data_preprocessor.batch_augments.0.random_size_range": (256, 384)}
            | {f"{TRAIN}.dataset.type": "odet.FolderDataset", "model.bbox_head.num_classes": 3}
            | {f"{TRAIN}.dataset.filter_cfg.min_size": 8},
        ),
        (
            FASTER_RCNN,
            "step_num: 12000\npad_size: 1344\nval_batch_size: -1\ndataloader_num_workers: 0\n"
            "model_checkpoint: {save_best: bbox_mAP_50}\nearly_stopping: {monitor: bbox_mAP}",
            {"train_cfg": dict(type="IterBasedTrainLoop", max_iters=12000, val_interval=1000)}
            | {"param_scheduler.1.milestones": [8000, 11000], "param_scheduler.1.by_epoch": False}
            | {"default_hooks.checkpoint.by_epoch": False, "log_processor.by_epoch": False}
            | {"default_hooks.checkpoint.save_best": "coco/bbox_mAP_50"}
            | {"odet_config.early_stopping.monitor": "coco/bbox_mAP"}
            | {"model.data_preprocessor.batch_augments.0.size": (1344, 1344)}
            | {"test_dataloader.batch_size": 2, "val_dataloader.num_workers": 0},
        ),
        (
            OF_STEPS,
            "epoch_num: 9",
            {"param_scheduler.1.milestones": [6, 8], "param_scheduler.1.by_epoch": True}
            | {"train_dataloader.sampler.type": "DefaultSampler", "train_cfg.val_interval": 1},
        ),
        (
            DINO,
            "classes: [a, b]\nmax_grad_norm: 1\ngradient_accumulation_steps: 4\noptimizer: SGD\n"
            "tensorboard: {log_dir: events, comment: first}\nprint_steps: 3\n"
            "pretrained_backbone: false",
            {"model.bbox_head.num_classes": 2, f"{TRAIN}.metainfo.classes": ("a", "b")}
            | {"optim_wrapper.clip_grad": {"max_norm": 1}, "optim_wrapper.accumulative_counts": 4}
            | {"optim_wrapper.optimizer.type": "SGD", "default_hooks.logger.interval": 3}
            | {"model.backbone.norm_cfg.requires_grad": True}
            | {"visualizer.vis_backends.1.save_dir": "events/first"},
        ),
    ],
)
def test_what_depends_on_a_setting_moves_with_it(ask, model, text, expected):
    values = ask("config", model, text)
    assert {key: lookup(values, key.split(".")) for key in expected} == expected


@pytest.mark.parametrize(
    ("model", "text", "said"),
    [
        (RTMDET, "step_num: 10", "step_num: custom_hooks.1.switch_epoch counts epochs"),
        (RTMDET, "mosaic: 0.5", "mosaic: The model mixes images in its own way"),
        (TINY, "eval_steps: 5", "eval_steps: In a run of epochs"),
        (TINY, "multigrid: true", "multigrid: It is for models of MMDetection 2"),
        (TINY, "metric: mAP", "metric: The model's CocoMetric computes only"),
        (TINY, "tensorboard: {comment: a}", "tensorboard.comment: MMEngine names"),
    ],
)
def test_settings_that_cannot_hold_are_refused_by_name(ask, model, text, said):
    assert f"recipe.yaml:2: {said}" in ask("config", model, text)


def test_a_rate_reaches_a_scheduler_that_names_its_own(ask):
    cycle = "dict(type='OneCycleLR', eta_max=0.1, total_steps=30, by_epoch=False)"
    model = variant(f"param_scheduler = [{cycle}]", base=TINY)

    assert ask("config", model, "lr: 0.5")["param_scheduler"][0]["eta_max"] == 0.5
    assert "auto_scale_lr: param_scheduler.0.eta_max" in ask("config", model, "auto_scale_lr: true")


def test_a_rate_for_several_optimizers_is_refused(ask):
    each = "dict(optimizer=dict(type='SGD', lr=0.1))"
    model = variant(f"optim_wrapper = dict(_delete_=True, neck={each}, head={each})", base=TINY)

    assert "lr: The model has an optimizer for each of neck, head" in ask("config", model, "lr: 1")


def test_the_curve_of_a_saved_recipe_follows_a_new_length(ask):
    text = "epoch_num: 4\nlr_scheduler_type: {name: step, step: [2]}\nwarmup_ratio: 0.25"
    model = variant(
        f"param_scheduler = {ask('config', TINY, text)['param_scheduler']}\n"
        "train_cfg = dict(max_epochs=4)",
        base=TINY,
    )

    assert ask("rates", model, "step_num: 8") == pytest.approx([0.001, 0.5005, 1, 1] + [0.1] * 4)


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        (
            "epoch_num: 4\nlr_scheduler_type: cosine\nwarmup_ratio: 0.25",
            lambda t: t / 5 if t < 5 else (1 + math.cos(math.pi * (t - 5) / 15)) / 2,
        ),
        (
            "step_num: 20\nlr_scheduler_type: linear\nwarmup_steps: 4",
            lambda t: t / 4 if t < 4 else (20 - t) / 16,
        ),
        (
            "epoch_num: 4\nlr_scheduler_type: {name: step, step: [1, 3]}\nwarmup_steps: 0",
            lambda t: 0.1 ** ((t >= 5) + (t >= 15)),
        ),
        # The model's own schedule, with a warm-up of half a step.
        ("epoch_num: 4\nwarmup_ratio: 0.025", lambda t: 0.1 if t == 0 or t >= 15 else 1),
    ],
)
def test_schedules_follow_their_formulas(ask, text, formula):
    assert ask("rates", TINY, text) == pytest.approx(list(map(formula, range(20))))


def test_masks_stay_on_their_boxes_through_every_added_transform(ask):
    coco = read_json("data/train.json")
    for record in coco["annotations"]:
        left, top, width, height = record["bbox"]
        right, bottom = left + width, top + height
        record["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
    Path("data/train.json").write_text(json.dumps(coco))
    text = "data: data/train.json\nimage_dir: data/train\nimage_size: 96\ntile_size: 48\n"
    found = ask("samples", MASK_RCNN, text + "mosaic: 1\nscale_jitter: 0.3\ncolor_jitter: 0.2")

    for shape, boxes, around_masks in found:
        assert shape == (64, 64)
        assert len(boxes)
        np.testing.assert_allclose(boxes, around_masks, atol=3)


def test_a_folder_has_the_metrics_of_the_same_coco_file(ask):
    stock = ask("metrics", TINY, "")
    shutil.rmtree("data/voc")
    of_folder = ask("metrics", TINY, "data: data\nmetric: [mAP, bbox]")

    assert 0.1 < stock["coco/bbox_mAP"] < 1
    assert of_folder.items() >= stock.items()
    assert next(iter(of_folder)) == "pascal_voc/mAP"
    assert of_folder["pascal_voc/mAP"] == pytest.approx(stock["coco/bbox_mAP_50"], abs=0.05)


def test_a_run_of_steps_outlasts_evaluations_that_detect_nothing(cli3):
    text = "data: data/voc\nstep_num: 2\neval_steps: 1\nmetric: [bbox, mAP]\n"
    text += "model_checkpoint: {save_best: bbox_mAP}\noverrides: {model.test_cfg.score_thr: 0.99}"
    cli3("train", recipe(text, TINY), *ON_CPU, "--work-dir", "run")

    assert Path("run/iter_2.pth").is_file()
    assert not list(Path("run").glob("best_*"))


def test_a_recipe_rehearses_without_its_folder(cli3):
    text = "data: elsewhere\nclasses: [a, b]\nscale_jitter: 0.2\nlr_scheduler_type: cosine"
    output = cli3("train", recipe(text, TINY), "--debug")

    assert "Rehearsed on synthetic data" in output
    assert "1 warning (missing-data)" in output


def test_a_recipe_trains_resumes_tests_predicts_and_is_fine_tuned(cli3):
    hook = "dict(type='PipelineSwitchHook', switch_epoch=2, switch_pipeline=_base_.train_pipeline)"
    model = variant(f"custom_hooks = [dict(type='EMAHook', momentum=0.1), {hook}]", base=TINY)
    file = recipe("data: data/voc\nepoch_num: 2\nlr_scheduler_type: cosine\nflips: both", model)
    cli3("train", file, *ON_CPU, "--work-dir", "run")
    cli3("train", file, *ON_CPU, "--work-dir", "again", "--resume-from", "run/epoch_1.pth")
    assert same_weights("run/epoch_2.pth", "again/epoch_2.pth")

    Path("data/voc").rename("moved")
    moved = ("-o", "dataset_dir=moved", "-o", "image_dir=moved/JPEGImages")
    assert "pascal_voc/mAP" in cli3("test", "run", *ON_CPU, *moved, "--eval", "mAP")
    cli3("predict", "run", "data/val", *ON_CPU, "--out", "found")
    assert list(Path("found").glob("*.json"))

    text = "data: moved\npretrained: run/epoch_2.pth\nclasses: [owl, cat]\nlr: 1e-12\nmax_iters: 1"
    cli3("train", recipe(text, TINY, "tuned.yaml"), *ON_CPU, "--work-dir", "tuned")
    old, new = (torch.load(name) for name in ("run/epoch_2.pth", "tuned/iter_1.pth"))
    rows = [old["meta"]["CLASSES"].index(name) for name in ("owl", "cat")]
    classifier = "bbox_head.rtm_cls.0.weight"
    torch.testing.assert_close(new["state_dict"][classifier], old["state_dict"][classifier][rows])
