"""Each way in which loading weights can fail has its own code."""

from fractions import Fraction
from pathlib import Path

import pytest
import torch
from mmcv.runner import CheckpointLoader
from weights_server import serving

from odet import OdetError
from odet.storage.loading import load_from_local, loading_policy


@pytest.fixture(autouse=True)
def files(project):
    torch.save({"weight": torch.ones(1)}, "sound.pth")
    torch.save({"weight": Fraction(1, 2)}, "foreign.pth")
    Path("cut.pth").write_bytes(Path("sound.pth").read_bytes()[:100])


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("absent.pth", "missing-checkpoint"),
        ("hf://no-repository", "missing-checkpoint"),
        ("cut.pth", "damaged-checkpoint"),
        ("foreign.pth", "untrusted-checkpoint"),
    ],
)
def test_a_file_that_cannot_be_loaded_says_why(name, code):
    with pytest.raises(OdetError) as caught:
        CheckpointLoader.load_checkpoint(name)
    assert (caught.value.finding.cause, caught.value.finding.where) == (code, name)


def test_sound_and_trusted_files_load():
    assert load_from_local("sound.pth")["weight"] == 1
    with loading_policy(trust=True):
        assert load_from_local("foreign.pth")["weight"] == Fraction(1, 2)


def test_a_download_that_broke_off_is_reported_and_can_be_repeated():
    with serving(Path("sound.pth").read_bytes()) as server:
        server.bytes_sent = 100
        with pytest.raises(OdetError, match="closed after 100 of") as caught:
            CheckpointLoader.load_checkpoint(server.url("repeated.pth"))
        assert caught.value.finding.cause == "download-failed"
        server.bytes_sent = None
        assert CheckpointLoader.load_checkpoint(server.url("repeated.pth"))["weight"] == 1
