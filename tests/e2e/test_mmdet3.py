"""Training with MMDetection 3, as its users meet it. Each command has a process of its own."""

from pathlib import Path

import forked
import pytest
import torch
from helpers import REPOSITORY, hook, read_json, same_weights, take_events, variant

TRAIN = ("train", "--device", "cpu", "--work-dir", "run")
SCRIPTED = "custom_imports = dict(imports=['scripted3'])\n"
DETECTS = "model = dict(test_cfg=dict(score_thr=0.001))\n"
ITERATION_BASED = """
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=12, val_interval=6)
train_dataloader = dict(sampler=dict(type="InfiniteSampler"))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False, T_max=12)]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=4))
log_processor = dict(by_epoch=False)
"""
AS_RTMDET = """
mosaic = dict(type="CachedMosaic", img_scale=(96, 64), max_cached_images=5)
plain = _base_.train_pipeline
train_dataloader = dict(dataset=dict(pipeline=[*plain[:2], mosaic, *plain[2:]]))
default_hooks = dict(checkpoint=dict(save_best="auto", max_keep_ckpts=2))
custom_hooks += [
    dict(type="EMAHook", ema_type="ExpMomentumEMA", update_buffers=True, priority=49),
    dict(type="PipelineSwitchHook", switch_epoch=2, switch_pipeline=plain),
]
"""
# What stock MMEngine makes of a config, once odet has made it importable.
STOCK = """
import sys
from mmengine import Config
from mmengine.runner import Runner
cfg = Config.fromfile(sys.argv[1])
cfg.work_dir, cfg.resume, cfg.load_from = "stock", len(sys.argv) > 2, [*sys.argv, None][2]
Runner.from_cfg(cfg).train()
"""
CLOCK = """record(
    stage={!r}, epoch=runner.epoch, iter=runner.iter, lr=runner.optim_wrapper.get_lr()["lr"][0]
)"""
STAGES = (
    *("before_run", "before_train", "before_train_epoch", "before_train_iter", "after_train_iter"),
    *("before_val", "before_val_epoch", "after_val_epoch", "after_val", "after_train", "after_run"),
)


def variant3(text, name="variant.py"):
    return variant(SCRIPTED + text, name, base="tiny3.py")


def stops_at(step, how="SIGTERM"):
    """Only if the variable STOP is set, so that the config is the same in a resumed run."""
    stop = f"os.kill(os.getpid(), signal.{how})"
    return hook(before_train_iter=f"if runner.iter == {step} and 'STOP' in os.environ: {stop}")


@pytest.mark.parametrize("settings", ["", ITERATION_BASED], ids=["epochs", "steps"])
def test_hooks_see_the_stages_counters_and_rates_of_mmengines_own_runner(cli3, settings):
    stages = {stage: CLOCK.format(stage) for stage in STAGES[1:]}
    config = variant3(settings + hook(**stages))
    Path("stock.py").write_text(STOCK)
    cli3("python", "stock.py", config)
    expected = take_events()

    cli3(*TRAIN, config)

    ours = take_events()
    assert [{**event, "lr": pytest.approx(event["lr"])} for event in expected] == ours


@pytest.mark.parametrize(
    ("settings", "last"), [(AS_RTMDET, "epoch_3.pth"), (ITERATION_BASED, "iter_12.pth")]
)
def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(cli3, settings, last):
    config = variant3(DETECTS + stops_at(6) + settings)
    cli3(*TRAIN, config, "--work-dir", "unbroken")

    assert "resume_iter_7.pth" in cli3(*TRAIN, config, status=143, STOP="1")
    assert "Resuming from" in cli3(*TRAIN, config, "--resume")

    assert same_weights(f"unbroken/{last}", f"run/{last}")
    results = [read_json(f"{folder}/train_result.json") for folder in ("unbroken", "run")]
    assert results[0]["models"] == results[1]["models"]
    assert results[1]["metric"] == "coco/bbox_mAP"


def test_two_ranks_on_a_bucket_go_on_after_a_kill(bucket):
    config = variant3(DETECTS + stops_at(4, "SIGKILL") + AS_RTMDET)
    command = ("train", config, "--odps", "--device", "cpu", "--deterministic")

    def job(*more, **variables):
        outcomes = forked.run_ranks(2, *command, *more, generation=3, **variables)
        return [outcome.status for outcome in outcomes], outcomes[0].output

    statuses, output = job("--work-dir", "work_dirs/unbroken")
    assert statuses == [0, 0], output
    assert 0 not in job(STOP="1")[0]
    statuses, output = job()

    assert statuses == [0, 0], output
    assert same_weights(*(bucket / f"work_dirs/{n}/epoch_3.pth" for n in ("unbroken", "variant")))


def test_odet_and_stock_resume_each_others_checkpoints(cli3):
    config = variant3(hook(before_train_iter=CLOCK.format("")) + AS_RTMDET)
    Path("stock.py").write_text(STOCK)
    cli3("python", "stock.py", config)
    last_epoch = [{**event, "lr": pytest.approx(event["lr"])} for event in take_events()[10:]]

    cli3(*TRAIN, config, "--resume", "stock/epoch_2.pth")
    assert take_events() == last_epoch

    cli3(*TRAIN, config, "--overwrite")
    take_events()
    assert "ema_state_dict" in torch.load("run/epoch_2.pth", weights_only=True)
    cli3("python", "stock.py", config, "run/epoch_2.pth")
    assert take_events() == last_epoch


def test_the_debug_flags_cut_a_real_run(cli3):
    shape = "s = data_batch['data_samples']; record(images=len(s), boxes=len(s[0].gt_instances))"
    settings = "train_dataloader = dict(batch_size=4)\ndebug_config = dict(images=3, boxes=1)\n"
    settings += "train_cfg = dict(val_interval=3)\n"
    flags = ("TRAIN_WITH_VAL_DATASET", "LESS_DATA", "LESS_BBOXES", "SMALLER_BATCH_SIZE")
    variables = dict.fromkeys((*flags, "FREQUENT_EVAL", "CPU"), "1")

    output = cli3(*TRAIN, variant3(settings + hook(before_train_iter=shape)), **variables)

    assert take_events() == [dict(images=2, boxes=1), dict(images=1, boxes=1)] * 3
    assert output.count(" val ") == 3


def test_debug_init_cuts_the_data_of_a_program(cli3):
    Path("own.py").write_text("""
import odet
cfg = odet.load_config("tiny3.py")
odet.debug_init(True, cfg)
from mmdet.registry import DATASETS
print(len(DATASETS.build(cfg.train_dataloader.dataset)))
""")
    assert cli3("python", "own.py").split()[-1] == "4"


def test_a_pure_python_config_trains(cli3):
    Path("base.py").write_text(Path("tiny3.py").read_text().replace("_base_ =", "_ ="))
    Path("pure.py").write_text("""
from mmengine.config import read_base
from torch.optim import SGD
from scripted3 import Does

with read_base():
    from .base import *

default_hooks = None
optim_wrapper.update(optimizer=dict(type=SGD, lr=0.01))
custom_hooks = [dict(type=Does, after_run="record(kind=str(runner.optim_wrapper.optimizer)[:3])")]
""")
    cli3(*TRAIN, "pure.py")
    assert take_events() == [dict(kind="SGD")]
    assert "Resuming" in cli3(*TRAIN, "run/pure.py", "--resume", "run/epoch_2.pth")


def test_the_example_rehearses_with_no_data_as_windows_would_save_it(cli3):
    text = (REPOSITORY / "configs/mmdet3/rtmdet_tiny_bccd.py").read_text()
    Path("example.py").write_text(text, encoding="utf-8-sig", newline="\r\n")

    cli3("train", "example.py", "--debug", "--work-dir", "run")

    report = read_json("run/debug/report.json")
    assert {stage["status"] for stage in report["stages"]} == {"passed"}
    grave = [one["code"] for one in report["findings"] if one["severity"] != "note"]
    assert grave == ["missing-data"]


def test_a_script_of_mmdetection_3_is_rehearsed_and_run(cli3):
    Path("own.py").write_text(STOCK)
    assert "Verdict: pass" in cli3("run", "--debug", "own.py", "tiny3.py")
    cli3("run", "own.py", "tiny3.py")
    assert Path("stock/epoch_3.pth").exists()


def test_a_folder_rehearses_each_config_on_its_own_generation(python):
    Path("configs").mkdir()
    for name in ("tiny.py", "tiny3.py"):
        variant("debug_config = dict(pipeline_draws=10)", f"configs/{name}", base=f"../{name}")

    outcome = python("-m", "odet", "train", "configs", "--debug", "--work-dir", "run")

    assert outcome.status == 0, outcome.output
    reports = map(read_json, sorted(Path("run").rglob("report.json")))
    assert [one["stack"]["mmdet"]["version"][0] for one in reports] == ["2", "3"]


def test_generations_are_not_mixed(cli):
    mixed = variant("", "mixed.py", base=["tiny3.py", "tiny.py"])
    for config, reason in ((mixed, "It inherits from"), ("tiny3.py", "this process has imported")):
        outcome = cli(*TRAIN, config)
        assert outcome.status == 1
        assert "[mixed-generations]" in outcome.output
        assert reason in outcome.output
