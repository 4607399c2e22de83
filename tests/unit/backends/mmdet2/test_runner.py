"""What a runner stores, and what it refuses to resume from."""

from pathlib import Path

import pytest
import torch
from tiny_config import tiny_config

from odet import OdetError
from odet.backends.mmdet2.build import build_runner
from odet.backends.mmdet2.datasets import build_datasets
from odet.engine.state import stateful_hooks


def runner_with(overrides):
    cfg = tiny_config({"work_dir": "run", **overrides})
    return build_runner(cfg, build_datasets(cfg), torch.device("cpu"))


def test_hooks_keep_the_names_that_released_checkpoints_know():
    runner = runner_with({"odet_config": {"ema_decay": 0.9, "early_stopping": {"patience": 1}}})
    released = {"WeightAverage.0", "Evaluation.0", "Patience.0"}  # Permanent: never rename these.
    assert dict(stateful_hooks(runner.hooks)).keys() == released


def test_an_optimizer_with_other_groups_cannot_resume():
    runner = runner_with({})
    runner.write_checkpoint(Path("saved.pth"), {}, with_optimizer=True)
    with pytest.raises(OdetError, match="optimizer's groups") as caught:
        runner_with({"optimizer.paramwise_cfg": {"bias_lr_mult": 2}}).resume("saved.pth")
    assert caught.value.finding.cause == "checkpoint-mismatch"
    runner.resume("saved.pth")
    assert runner.resumed_from == "saved.pth"
