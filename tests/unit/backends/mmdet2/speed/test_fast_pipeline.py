"""The fast loader gives the same batches as the pipeline as written."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from mmdet.datasets import MultiImageMixDataset
from PIL import ExifTags, Image, ImageFilter
from tiny_config import tiny_config

from odet import load_config
from odet.backends.mmdet2.datasets import build_evaluation_split, build_training_split
from odet.backends.mmdet2.loader import build_loader
from odet.backends.mmdet2.speed import fast_pipeline
from odet.engine.model import plain_batch

FLIPS = {"direction": ["horizontal", "vertical", "diagonal"], "flip_ratio": 0.9}
TRAIN = "data.train.pipeline"


def batches(config, overrides, split="train"):
    """The first few as written, and through the fast loader."""
    cfg, both = (
        tiny_config(overrides) if config == "tiny.py" else load_config(config, overrides),
        [],
    )
    for is_fast in (False, True):
        data = build_training_split(cfg) if split == "train" else build_evaluation_split(cfg, split)
        if is_fast:
            assert fast_pipeline.fast_loader_obstacle(data) is None
            fast_pipeline.speed_up(data, torch.device("cpu"))
        both.append(plain_batch(list(build_loader(cfg, split, data))))
    return zip(*both, strict=True)


def assert_alike(plain, fast, mean_gap):
    pixels = [one.pop("img") for one in (plain, fast)]
    views = zip(*pixels, strict=True)
    assert all((one - other).abs().mean() <= mean_gap for one, other in views)
    assert str(plain["img_metas"]) == str(fast["img_metas"])
    del plain["img_metas"], fast["img_metas"]
    torch.testing.assert_close(plain, fast, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("config", "split", "overrides"),
    [
        ("tiny.py", "train", {f"{TRAIN}.3": {"type": "RandomFlip", **FLIPS}}),
        ("tiny.py", "train", {f"{TRAIN}.4.to_rgb": False, f"{TRAIN}.2.keep_ratio": False}),
        ("tiny.py", "train", {f"{TRAIN}.5.size_divisor": None, f"{TRAIN}.5.pad_to_square": True}),
        ("learner.py", "train", {"data.workers_per_gpu": 1}),
        ("tiny.py", "val", {"data.val.pipeline.1.flip": True}),
    ],
    ids=["flips", "bgr", "square", "masks", "views"],
)
def test_at_full_size_all_is_the_same(monkeypatch, config, split, overrides):
    monkeypatch.setattr(fast_pipeline, "_REDUCTIONS", {})
    for plain, fast in batches(config, overrides, split):
        assert_alike(plain, fast, mean_gap=1e-6)


@pytest.mark.parametrize("on_device", [False, True], ids=["reduced", "as a GPU decodes"])
def test_images_of_each_kind_come_out_alike(monkeypatch, on_device):
    monkeypatch.setattr(fast_pipeline, "decodes_jpegs", lambda device: on_device)
    rotation = Image.Exif()
    rotation[ExifTags.Base.Orientation] = 6
    for number, file in enumerate(sorted(Path("data/train").iterdir())):
        image = Image.open(file).filter(ImageFilter.GaussianBlur(3))
        [
            lambda p, f: p.save(f, "JPEG"),
            lambda p, f: p.save(f, "PNG"),
            lambda p, f: p.convert("L").save(f, "JPEG", progressive=True),
            lambda p, f: p.convert("CMYK").save(f, "JPEG"),
            lambda p, f: p.rotate(90, expand=True).save(f, "JPEG", exif=rotation),
        ][number % 5](image, file)
    for plain, fast in batches("tiny.py", {f"{TRAIN}.3": {"type": "RandomFlip", **FLIPS}}):
        assert_alike(plain, fast, mean_gap=0.03)


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_device_decodes_off_the_training_thread(monkeypatch, split):
    threads, decode = set(), torchvision.io.decode_jpeg

    def noting_the_thread(*arguments):
        threads.add(threading.current_thread())
        return decode(*arguments)

    monkeypatch.setattr(fast_pipeline, "decodes_jpegs", lambda device: True)
    monkeypatch.setattr(torchvision.io, "decode_jpeg", noting_the_thread)
    for file in Path("data", split).iterdir():
        Image.open(file).filter(ImageFilter.GaussianBlur(3)).save(file, "JPEG")
    for plain, fast in batches("tiny.py", {"data.workers_per_gpu": 1}, split):
        assert_alike(plain, fast, mean_gap=0.03)
    assert [thread is threading.main_thread() for thread in threads] == [False]


def test_a_large_jpeg_is_decoded_no_larger_than_needed():
    Image.new("RGB", (1600, 1200)).save("large.jpg")
    widths = [
        fast_pipeline._decoded(Path("large.jpg").read_bytes(), factor).shape[1]
        for factor in (0.1, 0.27, 0.3, 0.6, 2)
    ]
    assert widths == [200, 400, 800, 1600, 1600]


def test_fixed_padding_gives_steady_shapes():
    Path("padded.yaml").write_text("model: tiny.py\ndata: {pad_size: 128}")
    shapes = [one["img"].shape for pair in batches("padded.yaml", {}) for one in pair]
    assert np.unique(shapes, axis=0).tolist() == [[2, 3, 128, 128]]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({f"{TRAIN}.5.pad_val": 9}, "its Pad has a custom pad_val"),
        ({f"{TRAIN}.0.channel_order": "rgb"}, "its LoadImageFromFile has a custom channel_order"),
        ({f"{TRAIN}.5": {"_delete_": True, "type": "Expand"}}, "it has Expand"),
    ],
)
def test_a_pipeline_that_it_cannot_take_is_explained_and_left_as_it_is(overrides, expected):
    data = build_training_split(tiny_config(overrides))
    fast_pipeline.speed_up(data, torch.device("cpu"))
    assert fast_pipeline.fast_loader_obstacle(data) == expected
    assert data[0]["img"].data.is_floating_point()


def test_a_wrapper_that_mixes_images_is_an_obstacle():
    mixed = MultiImageMixDataset(build_training_split(tiny_config()), pipeline=[])
    assert fast_pipeline.fast_loader_obstacle(mixed) == "MultiImageMixDataset works on pixels"
