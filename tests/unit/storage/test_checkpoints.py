import functools
import http.server
import threading
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from mmcv.runner import load_checkpoint

from odet import OdetError
from odet.storage.checkpoints import (
    Checkpoint,
    Progress,
    load_all_weights,
    portable,
    write_checkpoint,
)
from odet.storage.loading import NotDownloadedError, loading_policy
from odet.virtual_gpu import virtual_gpu


@pytest.fixture
def layer():
    return torch.nn.Linear(2, 2)


def loads_into_a_new_layer(name, layer):
    other = torch.nn.Linear(2, 2)
    load_checkpoint(other, str(name), strict=True)
    return torch.equal(other.weight, layer.weight)


def test_state_is_made_plain_or_refused_by_key():
    plain = portable({"a": np.float32(0.5), "b": (np.arange(2), Path("x"))}, "meta")
    assert (plain, type(plain["a"])) == ({"a": 0.5, "b": ([0, 1], "x")}, float)
    with pytest.raises(
        OdetError, match=r"meta\.mine: A checkpoint cannot hold a Namespace"
    ) as raised:
        portable({"mine": Namespace()}, "meta")
    assert raised.value.finding.cause == "unsavable-state"


@pytest.mark.parametrize("numpy_module", [b"numpy.core", b"numpy._core"])
def test_numpy_scores_of_stock_checkpoints_load(layer, numpy_module):
    meta = dict(best_score=np.float64(0.5), recalls=np.ones(2, np.float32))
    content = dict(meta=meta, state_dict=layer.state_dict())
    torch.save(content, "stock.pth", _use_new_zipfile_serialization=False)
    file = Path("stock.pth")
    file.write_bytes(file.read_bytes().replace(b"numpy._core", numpy_module))
    assert Checkpoint.read(file).meta["best_score"] == 0.5
    assert loads_into_a_new_layer(file, layer)


def test_a_newer_format_is_refused():
    torch.save(dict(meta=dict(odet=dict(version=99)), state_dict={}), "future.pth")
    with pytest.raises(OdetError, match="Upgrade odet") as raised:
        _ = Checkpoint.read("future.pth").progress
    assert raised.value.finding.cause == "newer-format"


def test_a_url_is_downloaded_once_and_only_if_allowed(layer, project):
    torch.save(layer.state_dict(), "weights.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/weights.pth"
        with loading_policy(trust=False, download=False), pytest.raises(NotDownloadedError):
            Checkpoint.read(url)
        assert loads_into_a_new_layer(url, layer)
        with pytest.raises(OdetError, match="could not be downloaded"):
            Checkpoint.read(url.replace("weights", "absent"))
        server.shutdown()
    with loading_policy(trust=False, download=False):
        assert loads_into_a_new_layer(url, layer)


@pytest.mark.parametrize(
    ("name", "revision", "file"),
    [
        ("hf://lab/net", "main", "model.safetensors"),
        ("hf://lab/net@v2/sub/last.safetensors", "v2", "sub/last.safetensors"),
    ],
)
def test_hub_names_are_found_in_the_hubs_cache(layer, monkeypatch, name, revision, file):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "hub")
    repository, commit = Path("hub/models--lab--net"), "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / revision).write_text(commit)
    (repository / "snapshots" / commit / file).parent.mkdir(parents=True)
    safetensors.torch.save_file(layer.state_dict(), repository / "snapshots" / commit / file)
    with loading_policy(trust=False, download=False):
        assert loads_into_a_new_layer(name, layer)
        with pytest.raises(NotDownloadedError):
            Checkpoint.read("hf://lab/other")


def test_only_a_checkpoint_with_an_epoch_and_a_step_can_be_resumed(layer):
    stock = Checkpoint("iter_8.pth", dict(meta=dict(epoch=1, iter=7)))
    assert stock.progress == Progress(iter=8, epoch=1, step_in_epoch=None)
    with pytest.raises(OdetError, match="load_from") as raised:
        _ = Checkpoint("weights.pth", layer.state_dict()).progress
    assert raised.value.finding.cause == "cannot-resume"


def test_weights_of_another_shape_are_refused(layer):
    saved = Checkpoint("layer.pth", layer.state_dict())
    load_all_weights(same := torch.nn.Linear(2, 2), saved)
    assert torch.equal(same.weight, layer.weight)
    with pytest.raises(OdetError, match="shape for weight") as raised:
        load_all_weights(torch.nn.Linear(3, 2), saved)
    assert raised.value.finding.cause == "checkpoint-mismatch"


def test_verifying_finds_a_changed_byte():
    file, weights = Path("a.pth"), torch.full((8,), 7.0)
    write_checkpoint({"weight": weights}, file)
    assert torch.equal(Checkpoint.read(file).weights["weight"], weights)
    file.write_bytes(file.read_bytes().replace(weights.numpy().tobytes(), bytes(32)))
    with pytest.raises(OdetError, match="checksums") as raised:
        Checkpoint.read(file)
    assert raised.value.finding.cause == "damaged-checkpoint"


def test_an_outline_has_the_plain_values_and_is_none_for_a_damaged_file(layer):
    write_checkpoint(dict(meta=dict(epoch=2), state_dict=layer.state_dict()), file := Path("a.pth"))
    assert Checkpoint.outline(file).meta == {"epoch": 2}
    file.write_bytes(b"PK")
    assert Checkpoint.outline(file) is None


def test_saving_from_the_virtual_gpu_takes_no_second_copy():
    with virtual_gpu():
        moment = torch.arange(6.0).view(2, 3).T.cuda()
        saved = portable(moment, "optimizer")
        assert (saved.is_cpu, moment.is_cuda, saved.data_ptr()) == (True, True, moment.data_ptr())
        assert saved.tolist() == moment.tolist()
