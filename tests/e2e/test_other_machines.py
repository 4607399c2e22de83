"""What Windows, macOS and a machine with a GPU do differently, as far as Linux can show it."""

import os
import shutil
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
import torch
from helpers import REPOSITORY, errors, read_json, recipe, variant
from torch.overrides import TorchFunctionMode

import odet


@pytest.fixture
def odet_elsewhere(python):
    """Runs a command with no fork, no links, no locks, and no deleting of files that are in use."""
    if sys.platform != "linux":
        pytest.skip("the other tests meet this system's own limits")
    Path("site").mkdir()
    shutil.copy(REPOSITORY / "tests/other_system.py", "site/sitecustomize.py")
    path = os.pathsep.join(
        filter(None, (str(Path("site").absolute()), os.environ.get("PYTHONPATH")))
    )

    def run(*arguments):
        outcome = python("-m", "odet", *arguments, PYTHONPATH=path, OMP_NUM_THREADS="1")
        assert (outcome.status, "Traceback" in outcome.output) == (0, False), outcome.output
        return outcome.output

    return run


def test_a_rehearsal_passes_there(odet_elsewhere):
    config = variant("data = dict(workers_per_gpu=1)\ncheckpoint_config = dict(max_keep_ckpts=1)")
    odet_elsewhere("train", config, "tiny_yolox.py", "--debug")
    assert read_json("work_dirs/variant/debug/report.json")["verdict"] == "pass"
    assert not list(Path("work_dirs").rglob("*.pth"))


def test_two_ranks_train_and_resume_there(odet_elsewhere):
    config = variant("checkpoint_config = dict(max_keep_ckpts=1)")
    command = ("train", config, "--device", "cpu", "--nproc", "2", "--deterministic")
    odet_elsewhere(*command, "--max-iters", "4", "--work-dir", "run")
    assert "Resuming" in odet_elsewhere(*command, "--auto-resume", "--work-dir", "run")
    assert [file.name for file in Path("run").glob("epoch*")] == ["epoch_3.pth"]


def test_macos_does_not_fork(monkeypatch):
    from mmdet.datasets import build_dataset

    from odet.backends.mmdet2.loader import build_loader

    cfg = odet.load_config("tiny.py", {"data.workers_per_gpu": 1})
    dataset = build_dataset(cfg.data.train)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert build_loader(cfg, "train", dataset).multiprocessing_context.get_start_method() == "spawn"


def test_a_path_on_another_drive_stays_whole():
    from odet.storage.files import relative_path

    class OnWindows(PureWindowsPath):
        def absolute(self):
            return self

    assert relative_path(OnWindows("D:/runs/a.pth"), OnWindows("C:/lab")) == "D:/runs/a.pth"


def test_a_run_on_the_cpu_asks_cuda_nothing(train, monkeypatch):
    from mmcv.runner.hooks.logger import text

    def refuse(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")

    cuda = SimpleNamespace(is_available=lambda: True, max_memory_allocated=refuse)
    monkeypatch.setattr(text, "torch", SimpleNamespace(cuda=cuda))
    assert "Finished" in train("--max-iters", "2", "--no-validate")


def test_points_are_assigned_on_their_own_device():
    from mmdet.core.bbox.assigners import PointAssigner

    class StrictAboutDevices(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function is not torch.arange or "device" in kwargs
            return function(*args, **kwargs or {})

    points, boxes = torch.tensor([[4.0, 4, 8], [40, 40, 8]]), torch.tensor([[0.0, 0, 16, 16]])
    with StrictAboutDevices():
        assert PointAssigner(pos_num=1).assign(points, boxes).gt_inds.tolist() == [1, 0]


def test_mmcvs_own_sync_bn_is_rehearsed_without_a_process_group(rehearse):
    os.environ["ODET_CPU"] = "0"  # As on a GPU.
    report = rehearse(variant("model = dict(backbone=dict(norm_cfg=dict(type='MMSyncBN')))"))
    assert (errors(report), "SyncBN: needs several GPUs" in report["untested"]) == ([], True)


def test_the_validation_loss_shares_a_layers_process_group(tmp_path):
    from odet.engine.evaluation import _copy_for_loss

    model = torch.nn.Linear(1, 1)
    model.group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    assert _copy_for_loss(model).group is model.group


@pytest.mark.parametrize(("cuda", "words"), [("13.0", "driver 470.57"), (None, "without CUDA")])
def test_a_card_that_torch_cannot_use_is_named(cli, monkeypatch, cuda, words):
    (tool := Path("bin/nvidia-smi")).parent.mkdir()
    tool.write_text("#!/bin/sh\necho 'Tesla V100-SXM2-16GB, 470.57'")
    tool.chmod(0o755)
    os.environ["PATH"] = f"{tool.parent.absolute()}{os.pathsep}{os.environ['PATH']}"
    del os.environ["CUDA_VISIBLE_DEVICES"]
    monkeypatch.setattr(torch.version, "cuda", cuda)
    output = cli("train", "tiny.py").output
    assert ("Tesla V100" in output, words in output, "pytorch.org" in output) == (True,) * 3


def test_a_card_that_is_older_than_torchs_kernels_is_named(cli, monkeypatch):
    answers = dict(is_available=True, device_count=1, get_arch_list=["sm_75", "sm_90", "sm_120"])
    answers |= dict(get_device_capability=(7, 0), get_device_name="Tesla V100")
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    outcome = cli("train", "tiny.py")
    assert outcome.status == 1
    assert "Tesla V100 has compute capability 7.0" in outcome.output


def test_the_starter_model_is_found_from_any_folder():
    by_path = odet.load_config(REPOSITORY / "configs/atss_r18.py")
    assert odet.load_config(recipe(model="odet::atss_r18.py")).model == by_path.model
