import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    ITERATION_BASED,
    NO_SEARCH,
    REPOSITORY,
    VOC_DATA,
    read_json,
    take_events,
    variant,
)

import odet

ZOO = [
    "mmdet::faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py",
    "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py",
]
WRAPPED = """
source = dict(type="CocoDataset", classes=("cat", "dog", "owl"), ann_file="data/train.json",
              img_prefix="data/train", pipeline={{_base_.train_pipeline}})
balanced = dict(type="ClassBalancedDataset", oversample_thr=0.1, dataset=source)
data = dict(train=dict(_delete_=True, type="RepeatDataset", times=2, dataset=[balanced, source]))
"""
SOUND = {
    "plain": "",
    "voc": VOC_DATA,
    "wrappers": WRAPPED,
    "iterations": ITERATION_BASED,
    "one epoch": "runner = dict(max_epochs=1)\nlr_config = dict(step=[], warmup=None)",
    "one step": "runner = dict(_delete_=True, type='IterBasedRunner', max_iters=1)\n"
    "lr_config = dict(step=[], warmup=None)\nignore_findings = ['odd-interval']",
    "sync bn and fp16": "model = dict(backbone=dict(norm_cfg=dict(type='SyncBN')))\n"
    "fp16 = dict(loss_scale=512.)",
    "accumulation": "optimizer_config = dict(type='GradientCumulativeOptimizerHook', "
    "cumulative_iters=4)",
    "one cycle": "lr_config = dict(_delete_=True, policy='OneCycle', max_lr=0.01)",
    "rare events": "checkpoint_config = dict(interval=3)\nevaluation = dict(interval=3)",
    "val phase": "workflow = [('train', 1), ('val', 1)]",
    "own runner": "runner = dict(type='OwnRunner')",
    "hook with state": "custom_hooks = [dict(type='Remembering')]",
    "batched validation": "data = dict(val=dict(samples_per_gpu=2))",
    "profiler": "custom_hooks = [dict(type='ProfilerHook', json_trace_path='trace.json')]",
}


def stages(report, status):
    return [stage["name"] for stage in report["stages"] if stage["status"] == status]


def only_finding(report):
    (finding,) = report["findings"]
    return finding


@pytest.mark.parametrize(
    "config", [*ZOO, *sorted(REPOSITORY.glob("configs/*.py"))], ids=lambda c: Path(c).stem
)
def test_real_detectors_rehearse_with_no_data(rehearse, config):
    report = rehearse(config)
    assert len(stages(report, "passed")) == len(report["stages"])
    found = {(finding["severity"], finding["code"]) for finding in report["findings"]}
    assert found - {("note", "rate-for-batch")} == {("warning", "missing-data")}
    assert "Epoch(val)" in Path("run/debug/rehearsal.log").read_text()


@pytest.mark.parametrize("settings", SOUND.values(), ids=SOUND)
def test_a_sound_config_raises_no_alarm(rehearse, settings):
    report = rehearse(variant(settings))
    assert report["findings"] == []
    assert len(stages(report, "passed")) == len(report["stages"])


def test_frozen_norms_tame_a_backbone_whose_weights_are_not_here(rehearse):
    settings = """
custom_imports = dict(imports=["user_code", "scripted"])
weights = dict(_delete_=True, type="Pretrained", checkpoint="torchvision://resnet101")
model = dict(
    type="Scripted",
    backbone=dict(depth=101, norm_eval=True, zero_init_residual=False, init_cfg=weights),
    neck=dict(in_channels=[16, 32, 64, 128]),
    trained="assert self.backbone(img)[-1].std() < 100",
)
"""
    assert rehearse(variant(settings))["findings"] == []


def test_the_changes_are_listed(rehearse):
    change = {"key": "data.train.ann_file", "from": "data/train.json", "to": "data/val.json"}
    assert change in rehearse("tiny.py")["changes"]


@pytest.mark.parametrize(
    ("overrides", "stage", "expected"),
    [
        ("evaluation.metric=mAP", "evaluate", "metric mAP is not supported"),
        ("evaluation.metric=[bbox,segm]", "evaluate", "segm is not in results"),
        ("evaluation.save_best=mAP", "evaluate", "evaluation.save_best"),
        ("evaluation.interval=0", "config", "interval must be a positive"),
        ("model.neck.type=NanGradientNeck", "train", "non-finite-loss"),
        ("model.neck.type=NanNeck", "train", "non-finite-loss"),
        ("data.samples_per_gpu=0", "config", "data.samples_per_gpu"),
        ("checkpoint_config.intervall=3", "train", "checkpoint_config.intervall"),
        ("data.train.pipeline.3.type=RandomFilp", "data", "data.train.pipeline.3.type"),
        ("data.train.classes=[Cat]", "data", "empty-split"),
        ("model.neck.out_chanels=8", "build", "Did you mean 'out_channels'"),
        ("lr_config.policy=stp", "build", "Did you mean 'Step'"),
        ("model.backbone.norm_cfg.type=BNN", "build", "model.backbone.norm_cfg.type"),
        ("model.pretrained=torchvision://resnet5", "build", "model.pretrained"),
        ("fp16.loss_scale=512", "config", "loss_scale must be of type float"),
    ],
)
def test_a_fault_fails_its_stage_and_is_named(rehearse, overrides, stage, expected):
    report = rehearse("tiny.py", "-o", overrides)
    assert stages(report, "failed")[0] == stage
    assert expected in json.dumps([f for f in report["findings"] if f["severity"] == "error"])


def test_scoring_sees_classes_that_the_untrained_model_never_predicts(rehearse):
    content = read_json("data/val.json")
    content["categories"].pop()
    content["annotations"] = [a for a in content["annotations"] if a["category_id"] != 3]
    Path("data/val.json").write_text(json.dumps(content))
    one_box = ("-o", "model.test_cfg.rcnn.max_per_img=1")
    report = rehearse("tiny.py", "--no-data-checks", *one_box, *NO_SEARCH)
    assert stages(report, "failed") == ["evaluate"]


def test_a_config_without_a_seed_is_rehearsed_with_the_same_one_each_time(rehearse):
    changes = rehearse(variant("seed = None"))["changes"]
    assert [change["to"] for change in changes if change["key"] == "seed"] == [0]


def test_the_flags_do_not_hide_the_training_split(rehearse):
    for image in Path("data/train").iterdir():
        image.unlink()
    report = rehearse("tiny.py", "--no-data-checks")
    assert "data/train/synthetic" in only_finding(report)["message"]


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ("custom_hooks = [dict(type='FailsInLastEpoch')]", "no_such_head.eval()"),
        (
            "steps = [dict(type='FailsInWorker'), *__import__('runpy').run_path('tiny.py')"
            "['train_pipeline']]\ndata = dict(workers_per_gpu=2, train=dict(pipeline=steps))",
            'return results["no_such_key"]',
        ),
    ],
    ids=["hook", "worker"],
)
def test_a_crash_shows_the_users_frame(rehearse, settings, line):
    report = rehearse(variant(settings), *NO_SEARCH)
    finding = only_finding(report)
    assert stages(report, "failed") == ["train"]
    assert "user_code.py:" in finding["where"]
    assert line in finding["message"]
    assert "Traceback" in Path("run/debug/rehearsal.log").read_text()


def test_pdb_stops_in_the_users_frame(python):
    config = variant("custom_hooks = [dict(type='FailsInLastEpoch')]")
    outcome = python(
        "-m", "odet", "train", config, "--debug", "--pdb", stdin="p runner.epoch * 1111\nq\n"
    )
    assert outcome.status == 1
    assert "before_train_epoch()" in outcome.output
    assert "2222" in outcome.output


@pytest.mark.parametrize(("flags", "severity"), [((), "warning"), (("--auto-resume",), "error")])
def test_a_crash_that_only_a_resume_causes_says_so(rehearse, flags, severity):
    report = rehearse(variant("custom_hooks = [dict(type='Forgetful')]"), *flags)
    assert (only_finding(report)["code"], only_finding(report)["severity"]) == (
        "resume-crash",
        severity,
    )
    assert stages(report, "failed") == ["resume"]


@pytest.mark.parametrize("settings", ["", VOC_DATA], ids=["coco", "voc"])
def test_with_no_data_synthetic_data_serves_and_strict_objects(rehearse, train, settings):
    shutil.rmtree("data")
    config = variant(settings)
    assert (finding := only_finding(rehearse(config)))["cause"] == "missing-data/substituted"
    assert "synthetic data. Not on this machine: data/" in finding["message"]
    assert rehearse(config, "--strict")["verdict"] == "fail"
    assert "missing-data" in train(config=config, status=1)


def test_validation_alone_warns_and_training_alone_is_an_error(rehearse):
    assert rehearse("tiny.py", "-o", "data.train.ann_file=absent.json")["verdict"] == "warn"
    assert rehearse("tiny.py", "-o", "data.val.ann_file=absent.json")["verdict"] == "fail"
    without = rehearse("tiny.py", "-o", "data.val.ann_file=absent.json", "--no-validate")
    assert (without["verdict"], stages(without, "skipped")) == ("pass", ["evaluate"])


def test_nothing_goes_to_the_network(rehearse):
    settings = """
load_from = "http://127.0.0.1:9/detector.pth"
model = dict(backbone=dict(init_cfg=dict(_delete_=True, type="Pretrained", checkpoint="torchvision://resnet18")))
log_config = dict(hooks=[dict(type="TextLoggerHook"), dict(type="MMDetWandbHook")])
"""
    report = rehearse(variant(settings))
    untested = "\n".join(report["untested"])
    assert report["verdict"] == "pass"
    assert all(name in untested for name in ("detector.pth", "resnet18", "MMDetWandbHook"))


def test_local_weights_are_checked(rehearse):
    assert (
        only_finding(rehearse("tiny.py", "-o", "load_from=a.pth"))["code"] == "missing-checkpoint"
    )
    Path("a.pth").write_text("<html>")
    assert (
        only_finding(rehearse("tiny.py", "-o", "load_from=a.pth"))["code"] == "damaged-checkpoint"
    )


@pytest.mark.parametrize(
    ("override", "meant"),
    [("optimiser.lr=1", "'optimizer'"), ("data.sample_per_gpu=8", "'samples_per_gpu'")],
)
def test_a_misspelt_override_is_a_warning(rehearse, override, meant):
    assert meant in only_finding(rehearse("tiny.py", "-o", override))["remedy"]


def test_todd_sees_a_dry_run_in_a_rehearsal_only():
    cfg = odet.load_config("tiny.py", {"model.neck.type": "DryRunNeck", "data.workers_per_gpu": 1})
    cfg.data.train.pipeline.insert(0, dict(type="NotesDryRun"))
    for run, expected in ((odet.rehearse, True), (odet.train, False)):
        run(cfg)
        seen = {(event["place"], event["dry_run"]) for event in take_events()}
        assert seen == {("model", expected), ("worker", expected)}


@pytest.mark.parametrize(
    ("smallest_side", "codes"), [(90, []), (900, ["empty-split", "bad-sample"])]
)
def test_a_filter_on_box_size_is_shrunk_with_the_images_and_never_hangs(smallest_side, codes):
    cfg = odet.load_config("tiny.py", {"data.train.pipeline.2.img_scale": (640, 480)})
    cfg.data.val.pipeline[1].img_scale = cfg.data.test.pipeline[1].img_scale = (640, 480)
    limit = dict(type="FilterAnnotations", min_gt_bbox_wh=(smallest_side,) * 2)
    cfg.data.train.pipeline.insert(3, limit)
    assert [finding.code for finding in odet.rehearse(cfg).findings] == codes


def test_a_resume_that_the_real_run_would_refuse_fails(rehearse):
    torch.save({"weight": torch.ones(1)}, "weights.pth")
    report = rehearse("tiny.py", "--resume-from", "weights.pth")
    assert only_finding(report)["code"] == "cannot-resume"


def test_a_wrong_class_count_is_named(rehearse):
    report = rehearse(variant("custom_hooks = []"), "-o", "model.roi_head.bbox_head.num_classes=80")
    assert report["verdict"] == "fail"
    assert only_finding(report)["where"] == "override model.roi_head.bbox_head.num_classes"


def test_splits_that_order_their_classes_differently_are_named(rehearse):
    content = read_json("data/val.json")
    content["categories"].reverse()
    Path("data/val.json").write_text(json.dumps(content))
    finding = only_finding(rehearse("tiny.py"))
    assert (finding["code"], finding["where"]) == ("class-order", "tiny.py:57: data.val")
