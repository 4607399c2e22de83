"""Real runs that meet a NaN, or an image that cannot be loaded."""

import os
import re
from pathlib import Path

import pytest
import torch
from helpers import ITERATION_BASED, read_json, same_weights, take_events, variant

from odet import load_config
from odet.backends.mmdet2.build import build_runner
from odet.backends.mmdet2.datasets import build_datasets
from odet.engine import nan_guard

IMPORTS = "custom_imports = dict(imports=['guard_code'])\n"
SPOILT = f"{IMPORTS}no_validate = True\nmodel = dict(type='SpoiltRCNN')\n"
SCALED = f"{SPOILT}optimizer_config = dict(type='ScalesOnCpu')\nrunner = dict(max_epochs=2)"


def spoil(way, *calls):
    os.environ.update(SPOIL=way, SPOIL_CALLS=" ".join(map(str, calls)))


def checkpoints(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.pth")}


def failure(folder="run"):
    return read_json(Path(folder, "train_result.json"))["err_msg"]


def is_sound(file):
    return all(value.isfinite().all() for value in torch.load(file)["state_dict"].values())


@pytest.mark.parametrize(
    ("settings", "base", "step", "step_before"),
    [
        (SPOILT, "tiny.py", 6, "epoch_1.pth"),
        (SPOILT + ITERATION_BASED, "tiny.py", 5, "iter_4.pth"),
        (f"{IMPORTS}model = dict(type='SpoiltYOLOX')", "tiny_yolox.py", 8, None),
    ],
    ids=["epochs", "iterations", "yolox"],
)
def test_a_nan_is_named_saved_and_replayed(train, settings, base, step, step_before):
    config, replay = variant(settings, base=base), f"run/replay/step_{step}.pth"
    spoil("loss", step)
    assert "non-finite-loss" in train(config=config, status=1)
    (seen,) = take_events()
    assert f"at step {step}: loss_bbox is nan.\nImages: {', '.join(seen['images'])}" in failure()
    assert f"--resume-from {replay} --pdb" in failure()
    assert is_sound(replay)
    assert step_before is None or same_weights(replay, f"run/{step_before}")
    saved = torch.load(f"run/replay/step_{step}_batch.pth", weights_only=True)
    assert (saved["version"], saved["step"], saved["pictures"]) == (1, step, seen["images"])
    assert saved["batch"]["img"].sum().item() == seen["pixels"]

    before, models = checkpoints("run"), read_json("run/train_result.json")["models"]
    assert before
    assert "replay" not in str(models)
    train("--resume-from", replay, config=config, status=1)
    assert take_events() == [seen]
    assert checkpoints("run") == before
    assert read_json("run/train_result.json")["models"] == models


def test_a_replay_opens_the_debugger_and_never_replaces_a_checkpoint(train, monkeypatch):
    config, replay = variant(f"{SPOILT}runner = dict(max_epochs=2)"), "run/replay/step_7.pth"
    spoil("loss", 7)
    train(config=config, status=1)
    opened = []
    monkeypatch.setattr("pdb.post_mortem", opened.append)
    train("--resume-from", replay, "--pdb", config=config, status=1)
    assert len(opened) == 1

    spoil("loss")
    assert "Resuming from run/epoch_1.pth" in train("--auto-resume", config=config)
    finished = checkpoints("run")
    assert "another --work-dir" in train("--resume-from", replay, config=config, status=1)
    assert checkpoints("run") == finished


@pytest.mark.parametrize(
    "hook",
    [
        "",
        "grad_clip=dict(max_norm=1)",
        "type='GradientCumulativeOptimizerHook', cumulative_iters=4",
    ],
)
def test_a_nan_gradient_names_its_parameter_and_its_batch(train, hook):
    config = variant(f"{SPOILT}optimizer_config = dict(_delete_=True, {hook})")
    spoil("gradient", 6)
    train(config=config, status=1)
    (seen,) = take_events()
    assert f"step 6, for rpn_head.rpn_reg.bias.\nImages: {seen['images'][0]}" in failure()
    assert same_weights("run/replay/step_6.pth", "run/epoch_1.pth")
    train("--resume-from", "run/replay/step_6.pth", config=config, status=1)
    assert take_events() == [seen]


@pytest.mark.parametrize("way", ["loss", "gradient"])
def test_overflow_that_the_scaler_skips_is_no_fault(train, monkeypatch, way):
    monkeypatch.setattr(nan_guard, "OVERFLOWS_IN_A_ROW", 3)
    os.environ["ODET_CPU"] = "0"  # Keeps the half-precision hook.
    spoil(way, 2, 3, 5, 6)
    assert "non-finite-loss" not in train(config=variant(SCALED))
    assert len(take_events()) == 4
    assert is_sound("run/epoch_2.pth")


def test_overflow_that_lasts_is_a_fault(train, monkeypatch):
    monkeypatch.setattr(nan_guard, "OVERFLOWS_IN_A_ROW", 3)
    os.environ["ODET_CPU"] = "0"
    spoil("loss", 2, 3, 4)
    train(config=variant(SCALED), status=1)
    assert "step 4: loss_bbox is nan. That is 3 steps in a row." in failure()
    replayed = train("--resume-from", "run/replay/step_4.pth", config="variant.py", status=1)
    assert "non-finite-loss" in replayed


def test_the_replay_reaches_the_bucket_and_runs_from_there(job, bucket):
    spoil("loss", 7)
    job(config := variant(SPOILT), status=1)
    folder = bucket / "work_dirs/variant"
    assert {file.name for file in folder.glob("replay/*")} == {"step_7.pth", "step_7_batch.pth"}
    before = checkpoints(folder)
    job(config, "--resume-from", re.search(r"--resume-from (\S+)", failure(folder))[1], status=1)
    first, again = take_events()
    assert (again, checkpoints(folder)) == (first, before)


def test_the_rank_at_fault_is_named_and_one_process_replays_it(python, train):
    spoil("loss", 2)
    os.environ["SPOIL_RANK"] = "1"
    config = variant(f"{SPOILT}diff_seed = True")
    command = ("train", config, "--device", "cpu", "--work-dir", "run", "--nproc", "2")
    outcome = python("-m", "odet", *command)
    assert outcome.status == 1
    assert "Traceback" not in outcome.output
    (seen,) = take_events()
    assert failure().startswith("rank 1: ")
    assert f"Images: {', '.join(seen['images'])} " in failure()
    assert torch.load("run/replay/step_2_batch.pth")["pictures"] == seen["images"]
    train("--resume-from", "run/replay/step_2.pth", config=config, status=1)
    assert take_events() == [seen]


def test_saving_can_be_switched_off_and_a_dry_step_is_let_through():
    cfg = load_config(variant(f"{SPOILT}runner = dict(max_epochs=1)"), {"work_dir": "run"})
    cfg.log_config = cfg.checkpoint_config = None
    spoil("loss", 5)
    stopped, dry = (build_runner(cfg, build_datasets(cfg), torch.device("cpu")) for _ in range(2))
    stopped.guard.saves_replay, dry.is_dry_step = False, True
    with pytest.raises(nan_guard.OdetError, match="loss_bbox is nan"):
        stopped.run_workflow()
    dry.run_workflow()
    assert dry.iter == 5
    assert not Path("run/replay").exists()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("split", ["train", "val"])
def test_an_image_that_cannot_be_decoded_is_named(train, split, workers):
    image = sorted(Path("data", split).iterdir())[2]
    image.write_bytes(b"not an image")
    output = train("-o", f"data.workers_per_gpu={workers}", status=1)
    assert output.count(f"error [damaged-picture] {image}") == 1


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ("tiny.py", "data.train.pipeline.1.type=FailsOnRedraw"),
        ("tiny_yolox.py", "data.train.dataset.pipeline.1.type=FailsOnSecond"),
    ],
    ids=["redraw", "mosaic"],
)
def test_the_image_named_is_the_one_that_failed(train, config, override):
    train("-o", override, config=variant(IMPORTS, base=config), status=1)
    seen = take_events()[0]
    assert f"While loading the image {seen['failed']}" in failure()
    assert seen["first"] not in failure()
