"""Export a trained model as ONNX or as weights."""

import contextlib
import logging
import re
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import CLASSES, REPOSITORY, read_json, variant

import odet
from odet.backends.mmdet2.model import build_model
from odet.engine.onnx import graph
from odet.inference import export
from odet.inference.onnx_parity import Parity

PREPROCESSING_KEYS = {
    *("size", "keep_ratio", "channels", "mean", "std"),
    *("pad_to_multiple", "pad_to_square", "pad_to_size", "pad_value"),
}
CHECK_KEYS = {"pictures", "detections", "unmatched", "score_error", "box_error"}

SMALL = """
classes = ("cat", "dog", "owl")
data = dict(val=dict(classes=classes, ann_file="data/val.json", img_prefix="data/val"))
"""
# Tracing takes seconds for each layer and level, so these have few.
DENSE = """
model = dict(
    backbone=dict(
        depth=18, base_channels=4, num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(1,)
    ),
    neck=dict(in_channels=[8], out_channels=64, start_level=0, num_outs=2),
    bbox_head=dict(in_channels=64, feat_channels=64, stacked_convs=1, %s),
    test_cfg=dict(nms_pre=40),
)
"""
MODELS = {
    "fcos/fcos_center-normbbox-centeronreg-giou_r50_caffe_fpn_gn-head_1x_coco.py": DENSE
    % "strides=[8, 16]",
    "retinanet/retinanet_r50_fpn_1x_coco.py": DENSE % "anchor_generator=dict(strides=[8, 16])",
    "yolox/yolox_s_8x8_300e_coco.py": "model = dict(backbone=dict(widen_factor=0.0625), "
    "neck=dict(in_channels=[16, 32, 64], out_channels=8), "
    "bbox_head=dict(in_channels=8, feat_channels=8, stacked_convs=1))",
}


@pytest.fixture(scope="module", autouse=True)
def no_trace_log():
    """pytest gives this logger a handler, and torch then records a stack for every operation."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
        patches.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        yield


def untrained(base, settings):
    """A recipe, with weights whose scores do not tie."""
    Path("r.yaml").write_text(
        f"model: {variant(SMALL + settings, base=base)}\nclasses: [cat, dog, owl]\nimage_size: 160"
    )
    torch.manual_seed(0)
    model = build_model(odet.load_config("r.yaml"), for_training=False)
    for layer in (part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)):
        layer.momentum = None
        layer.weight.data /= 3  # Or the many random layers would blow rounding up.
    for layer in model.bbox_head.multi_level_conv_reg if "yolox" in base else ():
        layer.weight.data /= 100  # Its sides are unbounded exponentials, as is their rounding.
    pixels = torch.rand(2, 3, 160, 160) * 255  # Not every family normalises them alike.
    model.forward_dummy(
        pixels if "yolox" in base else pixels - 128 if "caffe" in base else pixels / 60 - 2
    )
    torch.save(model.state_dict(), "weights.pth")
    return "r.yaml", "weights.pth", "--out", "out"


@pytest.mark.parametrize("name", MODELS)
def test_a_single_stage_graph_detects_what_its_model_does(cli, name):
    Path("noise").mkdir()
    for shape in ((90, 90), (200, 200)) if "yolox" in name else ((90, 200), (200, 130)):
        pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        cv2.imwrite(f"noise/{shape[0]}.png", pixels)  # Flat areas, padding among them, would tie.
    batch = ("--batch-size", 2) if "yolox" in name else ()  # Both of its images fit one batch.
    outcome = cli("export", *untrained(f"mmdet::{name}", MODELS[name]), *batch, "--images", "noise")
    assert outcome.status == 0, outcome.output
    check = read_json("out/model.json")["check"]
    assert "unchecked-export" not in outcome.output
    assert check["pictures"] == 2
    assert check["detections"] > 30
    # Two boxes whose scores almost tie may change places in NMS, which leaves both unmatched.
    assert check["unmatched"] <= max(2, check["detections"] / 100)
    assert read_json("out/model.json").get("batch_size") == (2 if batch else None)


@pytest.fixture(scope="module")
def exporting_run(learnt):
    """A run that has exported its model as it ended. Tracing is slow, so tests share this graph."""
    with contextlib.chdir(learnt.parents[1]), pytest.MonkeyPatch.context() as patches:
        patches.setattr(sys, "path", list(sys.path))
        overrides = {"runner.max_epochs": 1, "evaluation.interval": 1, "odet_config.export": "onnx"}
        overrides |= {"load_from": str(learnt / "latest.pth"), "optimizer.lr": 1e-5}
        cfg = odet.load_config("learner.py", overrides)
        return odet.train(cfg, work_dir="exporting", device="cpu").resolve()


@pytest.fixture
def traced_already(exporting_run, monkeypatch):
    file = next(exporting_run.rglob("model.onnx"))
    monkeypatch.setattr(graph.Graph, "write", lambda _, target, multiple: shutil.copy(file, target))
    return file


def test_a_run_exports_its_best_model_and_the_docs_example_needs_no_torch(python, exporting_run):
    best = read_json(exporting_run / "train_result.json")["models"]["best"]
    shutil.copytree((exporting_run / best["export"]).parent, "export")
    about = read_json("export/model.json")
    assert list(about) == ["version", "labels", "threshold", "preprocessing", "check"]
    assert about["preprocessing"].keys() == PREPROCESSING_KEYS
    assert about["check"].keys() == CHECK_KEYS
    assert b"graph.py" not in Path("export/model.onnx").read_bytes()
    assert (about["labels"], about["threshold"]) == (list(CLASSES), best["threshold"])
    assert about["check"]["detections"] > about["check"]["unmatched"] == 0

    example = re.search(r"```python\n(import json.*?)```", (REPOSITORY / "docs/export.md").read_text(), re.S)[1]  # fmt: skip # noqa: E501
    shutil.copy(next(Path("data/val").iterdir()), "image.jpg")
    without_torch = "import sys; sys.modules['torch'] = sys.modules['odet'] = None\n"
    outcome = python("-c", f"{without_torch}{example}np.savez('seen', boxes, scores)")
    assert outcome.status == 0, outcome.output
    boxes, scores = np.load("seen.npz").values()
    found = read_json(odet.predict(exporting_run, "image.jpg", threshold=0, out="out").file)
    assert scores == pytest.approx([one["score"] for one in found["annotations"]], abs=1e-4)
    assert boxes[:, :2] == pytest.approx(
        np.array([one["bbox"][:2] for one in found["annotations"]]), abs=1e-2
    )


def test_an_image_with_nothing_in_it_gives_empty_outputs(traced_already):
    pixels, size = np.full((1, 3, 64, 96), np.nan, np.float32), np.float32([64, 96])
    inputs = dict(zip(graph.INPUTS, (pixels, size, size), strict=True))  # No score is above 0.
    outputs = onnxruntime.InferenceSession(traced_already).run(None, inputs)
    assert [one.shape for one in outputs] == [(0, 4), (0,), (0,), (0, 14, 14)]


def test_a_check_without_detections_gets_a_warning(cli, exporting_run, traced_already, monkeypatch):
    monkeypatch.setattr(export, "check_parity", lambda *arguments: Parity(images=1))
    # --pictures is the earlier name of --images.
    outcome = cli("export", exporting_run, "--out", "out", "--pictures", "data/val")
    assert (outcome.status, "unchecked-export" in outcome.output) == (0, True), outcome.output
    assert read_json("out/model.json")["check"] == dict.fromkeys(CHECK_KEYS, 0) | {"pictures": 1}


def test_a_model_with_no_onnx_form_leaves_no_file_and_is_refused_before_training(cli, train):
    settings = "model = dict(test_cfg=dict(rcnn=dict(nms=dict(type='soft_nms'))))"
    outcome = cli("export", *untrained("tiny.py", settings))
    assert (outcome.status, "no operator for soft_nms" in outcome.output) == (1, True)
    assert not Path("out").exists()
    assert "no operator for soft_nms" in train("-o", "export=onnx", config="r.yaml", status=1)
    assert not list(Path("run").glob("*.pth"))


def test_a_graph_that_differs_from_its_model_is_refused(cli, exporting_run, traced_already):
    fewer = "model.test_cfg.rcnn.max_per_img=1"
    outcome = cli("export", exporting_run, "--out", "out", "-o", fewer, "--images", "data/val")
    assert (outcome.status, "does not detect what the model does" in outcome.output) == (1, True)
    assert not Path("out").exists()


def test_exported_weights_have_the_metric_of_their_checkpoint(cli, learnt):
    assert cli("export", learnt, "--format", "weights", "--out", "out").status == 0
    assert torch.load("out/weights.pth").keys() == {"meta", "state_dict"}
    about = read_json("out/weights.json")
    assert list(about) == ["version", "labels", "threshold", "preprocessing"]
    assert about["preprocessing"].keys() == PREPROCESSING_KEYS
    value = read_json(learnt / "train_result.json")["models"]["best"]["score"]
    assert f"{value:.4f}" in cli("test", learnt, "-w", "out/weights.pth").output
