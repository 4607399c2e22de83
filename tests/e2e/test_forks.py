"""Forks of old MMDetection releases, which come from the package index.

A process can import only one MMDetection, so each command here has a process of its own.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import torch
from helpers import errors, read_json, variant
from mock_pai import PROJECT, MockPai

RETINANET = """
model = dict(
    _delete_=True,
    type="RetinaNet",
    backbone=dict(type="ResNet", depth=18, stem_channels=4, base_channels=4, norm_eval=False),
    neck=dict(type="FPN", in_channels=[4, 8, 16, 32], out_channels=8, start_level=1, num_outs=3),
    bbox_head=dict(
        type="RetinaHead",
        num_classes=3,
        in_channels=8,
        feat_channels=8,
        stacked_convs=1,
        anchor_generator=dict(
            type="AnchorGenerator", scales=[2, 4], ratios=[1.0], strides=[8, 16, 32]
        ),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
    ),
    train_cfg=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4),
        allowed_border=-1,
        pos_weight=-1,
        debug=False,
    ),
    test_cfg=dict(score_thr=0.001, nms=dict(type="nms", iou_threshold=0.5), max_per_img=9),
)
runner = dict(max_epochs=2)
lr_config = dict(step=[1])
"""
HEAD, TRANSFORMS = "models/dense_heads/retina_head.py", "datasets/pipelines/transforms.py"
OWN_LOSS = """
    def loss(self, scores, *args, **kwargs):
        return dict(super().loss(scores, *args, **kwargs), loss_of_fork=scores[0].square().mean())

    def get_bboxes(self, *args, **kwargs):
        print("The fork detects.")
        return super().get_bboxes(*args, **kwargs)
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Gives the folder that holds a release's `mmdet`."""

    def install(version):
        folder = tmp_path_factory.getbasetemp() / f"mmdet-{version}"
        if not folder.exists():
            options = "--quiet", "--no-deps", "--no-compile", "--target", folder
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, f"mmdet=={version}"], check=True
            )
        return folder

    return install


@pytest.fixture
def fork(release):
    shutil.copytree(release("2.11.0") / "mmdet", "mmdet")
    variant(RETINANET)
    return Path("mmdet").resolve()


def append(file, code):
    """Returns the number of the last line."""
    file.write_text(file.read_text() + code)
    return len(file.read_text().splitlines())


def rehearsed(python, **variables):
    outcome = python("-m", "odet", "train", "variant.py", "--debug", "--work-dir=run", **variables)
    assert "Traceback" not in outcome.output, outcome.output
    return read_json("run/debug/report.json"), outcome.output


def test_a_fork_is_rehearsed_and_only_what_it_changed_counts_as_the_users(fork, python):
    append(fork / HEAD, OWN_LOSS)
    append(fork / "apis/train.py", "\n\ndef train_detector(*args):\n    print(args)\n")
    append(fork / "datasets/__init__.py", "\ndel CustomDataset\n")  # Forks prune their exports.
    report, output = rehearsed(python)
    assert {stage["status"] for stage in report["stages"]} == {"passed"}, output
    stack = report["stack"]["mmdet"]
    assert (stack["version"], stack["path"]) == ("2.11.0", str(fork))
    assert stack["changed_files"] == ["apis/train.py", "datasets/__init__.py", HEAD]
    assert f"Using MMDetection 2.11.0 from {fork}, where 3 files differ" in output
    codes = {finding["code"] for finding in report["findings"]}
    assert ("unused-code" in codes, "check-failed" in codes) == (True, False)


@pytest.mark.parametrize(
    ("file", "sound", "faulty"),
    [
        (HEAD, "= self.retina_cls(cls_feat)", "= self.retina_cls(cls_feats)"),
        (TRANSFORMS, "= w - bboxes[..., 2::4]", "= width - bboxes[..., 2::4]"),
    ],
)
def test_a_fault_in_a_fork_is_named_with_its_line(fork, python, file, sound, faulty):
    source = (fork / file).read_text()
    (fork / file).write_text(source.replace(sound, faulty, 1))
    line = source[: source.index(sound)].count("\n") + 1
    assert {one["where"] for one in errors(rehearsed(python)[0])} == {f"mmdet/{file}:{line}"}


def test_a_broken_fork_is_an_error_and_no_other_runs_instead(fork, python):
    line = append(fork / HEAD, "\nundefined_name\n")
    report, _ = rehearsed(python)
    (error,) = errors(report)
    assert (error["code"], error["where"]) == ("unusable-fork", f"mmdet/{HEAD}:{line}")


def test_a_forks_run_keeps_its_pretrained_weights_and_its_code(fork, python):
    append(fork / HEAD, OWN_LOSS)
    torch.save({"conv1.weight": (stem := torch.rand(4, 3, 7, 7))}, "backbone.pth")
    settings = "model.pretrained=backbone.pth", "model.backbone.frozen_stages=0"
    spawned = "data.workers_per_gpu=1", "mp_start_method=spawn"
    options = "--max-iters=2", "--no-validate", "--cfg-options", *settings, *spawned
    trained = python(
        "-m", "odet", "train", "variant.py", "--device=cpu", "--work-dir=run", *options
    )
    assert trained.status == 0, trained.output
    assert "loss_of_fork" in next(Path("run").glob("*.log")).read_text()
    weights = torch.load("run/latest.pth")["state_dict"]
    assert torch.equal(weights["backbone.conv1.weight"], stem)
    assert read_json("run/train_result.json")["stack"]["mmdet"]["path"] == str(fork)

    append(fork / HEAD, "# An edit.\n")
    Path("backbone.pth").unlink()
    Path("elsewhere/.git").mkdir(parents=True)
    shutil.move("run", "elsewhere/run")
    os.chdir("elsewhere")
    predicted = python("-m", "odet", "predict", "run", "../data/val")
    assert predicted.status == 0, predicted.output
    assert "The fork detects." in predicted.output
    assert "[other-stack]" in predicted.output
    assert "older than 2.18" in python("-m", "odet", "export", "run").output


def test_a_submitted_job_trains_the_fork(fork, python, tmp_path_factory):
    append(fork / HEAD, OWN_LOSS)
    machine = tmp_path_factory.mktemp("machine")
    for name in list(os.environ):
        if re.match(r"ODPS_|ALIBABA_CLOUD_|\w+_proxy$", name, re.IGNORECASE):
            del os.environ[name]
    flags = "--device=cpu", "--max-iters=2", "--no-validate", "--no-rehearsal", "--image=torch26"
    with closing(MockPai()) as service:
        submitted = python(
            *("-m", "odet", "submit", "variant.py", *flags),
            "--bucket=oss://images/team/?role_arn=acs:ram::1:role/pai&host=oss.invalid",
            ALIBABA_CLOUD_ACCESS_KEY_ID="made-up/" + "id",
            ALIBABA_CLOUD_ACCESS_KEY_SECRET="made-up/" + "secret",
            ODPS_ENDPOINT=service.endpoint,
            ODPS_PROJECT_NAME=PROJECT,
            PYODPS_DIR=str(machine / "pyodps"),
        )
    assert submitted.status == 0, submitted.output
    (archive,) = service.resources.values()
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4.
        tar.extractall(code := machine / "code")
    shutil.copytree("data", bucket := machine / "bucket")
    done = python(code / service.jobs[0]["entryFile"], ODPS_BUCKET=str(bucket))
    assert done.status == 0, done.output
    run = bucket / "work_dirs/variant"
    assert "loss_of_fork" in next(run.glob("*.log")).read_text()
    stack = read_json(run / "train_result.json")["stack"]["mmdet"]
    assert (stack["path"], stack["changed_files"]) == (str(code / "mmdet"), [HEAD])


def test_an_installed_old_release_is_used(release, python):
    variant(RETINANET)
    path = os.pathsep.join(filter(None, (str(release("2.20.0")), os.environ.get("PYTHONPATH"))))
    report, output = rehearsed(python, PYTHONPATH=path)
    assert {stage["status"] for stage in report["stages"]} == {"passed"}, output
    assert report["stack"]["mmdet"] == {"version": "2.20.0", "path": f"{release('2.20.0')}/mmdet"}


def test_a_fork_from_before_its_operators_moved_to_mmcv_is_refused_by_its_age(python):
    Path("mmdet/ops/nms").mkdir(parents=True)
    Path("mmdet/ops/nms/nms_wrapper.py").touch()
    Path("mmdet/__init__.py").write_text("from .version import __version__")
    variant(RETINANET)
    assert "older than 2.3" in errors(rehearsed(python)[0])[0]["message"]


def test_files_to_copy_over_a_checkout_are_not_passed_over(rehearse):
    Path("mmdet/models").mkdir(parents=True)
    Path("mmdet/models/head.py").touch()
    (error,) = errors(rehearse("tiny.py"))
    assert (error["code"], "no __init__.py" in error["message"]) == ("unusable-fork", True)


def test_a_process_that_has_imported_another_mmdet_refuses_a_fork(rehearse):
    Path("mmdet").mkdir()
    Path("mmdet/__init__.py").touch()
    (error,) = errors(rehearse("tiny.py"))
    assert "this process has imported" in error["message"]
