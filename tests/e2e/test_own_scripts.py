"""A user's own script on stock MMCV and MMDetection, after `odet.setup()`."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import CLASSES
from mmdet.apis import inference_detector, init_detector, train_detector
from mmdet.datasets import build_dataset
from mmdet.models import build_detector

from odet import load_config
from odet.backends.mmdet2.loader import build_loader


def train_with_stock_code(cfg):
    cfg.merge_from_dict(dict(gpu_ids=[0], device="cpu", work_dir="stock"))
    model = build_detector(cfg.model)
    model.init_weights()
    train_detector(model, build_dataset(cfg.data.train), cfg, validate=True, meta={})


def test_stock_training_and_inference_run_without_sleeping(monkeypatch):
    naps = []
    monkeypatch.setattr(time, "sleep", naps.append)
    cfg = load_config("tiny.py", {"runner.max_epochs": 1})
    train_with_stock_code(cfg)
    detector = init_detector(cfg, "stock/epoch_1.pth")
    assert len(inference_detector(detector, str(min(Path("data/val").iterdir())))) == len(CLASSES)
    assert naps == []


SCRIPT = """
import logging, multiprocessing
import numpy as np, torch, odet

logging.basicConfig(filename="mine.log")
multiprocessing.set_start_method("spawn")
odet.setup()

import todd
logging.warning("still mine")
todd.logger.warning("plain")

from mmdet.core import eval_map
truth = dict(bboxes=np.array([[0, 0, 9, 9.0]]), labels=np.array([0]))
print("AP", eval_map([[np.array([[0, 0, 9, 9, 1.0]])]] * 2, [truth] * 2, logger="silent")[0])

from mmcv import cnn, ops
maps = torch.rand(1, 256, 64, 64, requires_grad=True)
for layer in (cnn.ConvModule(256, 256, 3, padding=1, act_cfg=None), torch.nn.Conv2d(256, 8, 1)):
    step = layer(maps).grad_fn
    print(step.name(), step._saved_dilation)
ops.roi_align(maps, torch.tensor([[0.0, 0, 0, 9, 9]]), 2).sum().backward()
from odet.engine.speed.cpu_kernels import active_cpu_kernels
print("active:", active_cpu_kernels(layer))
"""


@pytest.fixture(scope="module")
def script_run(tmp_path_factory):
    """What a fresh process that has only called `odet.setup()` prints, and its own log."""
    folder = tmp_path_factory.mktemp("script")
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done, (folder / "mine.log").read_text()


def test_setup_is_silent_and_keeps_the_users_log_handlers(script_run):
    done, log = script_run
    assert done.stderr == "todd WARNING: plain\n"
    assert done.stdout.startswith("AP ")
    assert "still mine" in log


def test_voc_evaluation_needs_no_forked_processes(script_run):
    assert "AP 1.0\n" in script_run[0].stdout


def test_setup_turns_on_no_cpu_kernel(script_run):
    printed = script_run[0].stdout.splitlines()
    assert printed[1:] == ["ConvolutionBackward0 (1, 1)"] * 2 + ["active: []"]


def test_spawned_loader_workers_set_themselves_up():
    cfg = load_config("tiny.py", {"mp_start_method": "spawn", "data.workers_per_gpu": 1})
    loader = build_loader(cfg, "train", build_dataset(cfg.data.train))
    loader.seek([1])
    (batch,) = loader
    assert torch.equal(batch["img"].data[0], loader.batch_at(1)["img"].data[0])
