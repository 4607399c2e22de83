"""Faults of MMDetection 3 are named. benchmarks/planted_faults.py has the rest of them."""

from pathlib import Path

import forked
import planted_faults as planted
import pytest
from helpers import variant

FAULTS = planted.OF_MMDETECTION_3 | planted.CARRIED_OVER
# These have nothing to do with each other, and none ends a rehearsal early.
TOGETHER = {
    "more epochs, old scheduler": "rate-schedule/early-steps",
    "switch of a longer run": "short-run/switch",
    "2.x key at the top": "unread-setting/variable",
    "endless epoch": "wrong-sampler/endless",
    "validation drops a batch": "wrong-sampler/drops-images",
    "evaluator with another file": "wrong-evaluator/file",
    "detached loss": "untrained-loss/no-gradient",
    "image flipped alone": "bad-sample/misplaced-boxes",
}
ALONE = {
    "metainfo in one split": "misplaced-classes/split",
    "metainfo in capitals": "misplaced-classes/name",
    "metainfo on the wrapper": "misplaced-classes/wrapper",
    "evaluator that only formats": "wrong-evaluator/no-metric",
    "cosine of a longer run": "rate-schedule/wrong-length",
    "save_best without its prefix": "unknown-metric",
    "early stopping without its prefix": "unknown-metric",
    "scope that finds nothing": "unknown-scope",
    "tracker": "unsupported-model",
    "hook that breaks evaluation": "crash",
    "random validation": "random-scoring/augmentation",
}


@pytest.fixture
def causes():
    def rehearse(*settings):
        Path("planted.py").write_text(planted.START + "\n".join(settings))
        forked.run("train", "planted.py", "--debug", "--work-dir", "run", generation=3)
        return {finding["cause"] for finding in planted.grave_findings()}

    return rehearse


@pytest.mark.parametrize("name", ALONE)
def test_a_fault_is_named(causes, name):
    assert ALONE[name] in causes(FAULTS[name][0])


def test_one_rehearsal_names_many_faults(causes):
    assert set(TOGETHER.values()) <= causes(*(FAULTS[name][0] for name in TOGETHER))


def test_an_inherited_switch_must_follow_the_size(cli3):
    steps = "[dict(type='Resize', scale=(320, 320))]"
    settings = f"train_dataloader = dict(dataset=dict(pipeline={steps}))"
    config = variant(settings, base="mmdet3::rtmdet/rtmdet_tiny_8xb32-300e_coco.py")
    assert "pipeline-mismatch/switch" in cli3("train", config, "--device", "cpu", status=1)


def test_an_explanation_gives_the_new_names(cli):
    assert "`lr_config` is param_scheduler" in cli("explain", "long-warmup").output


def test_a_sound_config_raises_no_alarm(causes):
    assert not causes(planted.SOUND["average and best"], planted.SOUND["mixed precision"])
