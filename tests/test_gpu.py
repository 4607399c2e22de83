"""What only a GPU can show. Run these alone with `pytest -m gpu`."""

import os
from pathlib import Path

import pytest
import torch
from conftest import read_json, variant
from mmcv.parallel import DataContainer, MMDistributedDataParallel, scatter

import odet

pytestmark = pytest.mark.gpu


def test_mmcv_scatters_a_batch_to_the_gpu():
    (moved,) = scatter(DataContainer([torch.ones(2)], stack=True), [0])
    assert moved.is_cuda


def test_mmcvs_ddp_wrapper_evaluates():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        model = MMDistributedDataParallel(torch.nn.Linear(2, 3).cuda(), device_ids=[0])
        assert model(torch.rand(1, 2)).is_cuda
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "config",
    [
        "mask_rcnn/mask_rcnn_r50_fpn_fp16_1x_coco.py",
        "retinanet/retinanet_r50_fpn_1x_coco.py",
        "dcnv2/faster_rcnn_r50_fpn_mdpool_1x_coco.py",
        "deformable_detr/deformable_detr_r50_16x2_50e_coco.py",
        "ld/ld_r18_gflv1_r101_fpn_coco_1x.py",
        "yolox/yolox_tiny_8x8_300e_coco.py",
    ],
)
def test_detectors_rehearse_on_the_gpu(config):
    report = odet.rehearse(f"mmdet::{config}")
    assert {stage.status for stage in report.stages} == {"passed"}
    assert "GPU operators: needs a GPU" not in report.untested


def test_no_flag_is_a_real_run_and_half_precision_resumes(cli):
    config = variant("fp16 = dict(loss_scale='dynamic')")
    assert "on cuda:0" in cli("train", config, "--work-dir", "run").output
    assert cli("train", config, "--work-dir", "new", "--resume-from", "run/epoch_2.pth").status == 0
    assert read_json("new/train_result.json")["done_flag"]
    assert "loss_scaler" in torch.load("new/epoch_3.pth")["meta"]["fp16"]


def test_the_cpu_is_chosen_by_device_not_by_flag(cli):
    os.environ["CPU"] = "1"
    assert "--device cpu" in cli("train", "tiny.py").output
    assert not Path("work_dirs").exists()
    assert "on cpu" in cli("train", "tiny.py", "--device", "cpu").output
