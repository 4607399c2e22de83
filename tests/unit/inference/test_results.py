import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import odet
from odet import OdetError
from odet.data.detections import Detections
from odet.inference.results import ImageResult, as_source

RED = np.full((4, 6, 3), (255, 0, 0), np.uint8)


@pytest.mark.parametrize(
    ("image", "bgr"),
    [
        (RED, False),
        (RED[..., ::-1], True),
        (np.dstack([RED, RED[..., :1]]), False),
        (Image.fromarray(RED), True),  # A PIL image knows its own order.
        (Image.fromarray(RED).convert("P"), False),
    ],
)
def test_every_kind_of_image_becomes_bgr(image, bgr):
    assert np.array_equal(as_source(image, bgr=bgr), RED[..., ::-1])


@pytest.mark.parametrize(
    ("image", "said"),
    [
        (np.zeros((3, 8, 8), np.uint8), "channels come first"),
        (np.zeros((2, 8, 8, 3), np.uint8), r"list\(array\)"),
        (np.zeros((0, 8, 3), np.uint8), r"shape is \(0, 8, 3\)"),
        (np.zeros(8, np.uint8), r"shape is \(8,\)"),
        (RED / 255, "float64"),
        (Image.new("I;16", (8, 8)), "uint16"),
        (None, "NoneType is not an image"),
        ("absent.jpg", "no such file"),
        ("data", "This is a folder"),
    ],
)
def test_what_is_no_image_is_refused(image, said):
    with pytest.raises(OdetError, match=said):
        as_source(image, bgr=False)


def test_a_pil_image_whose_file_is_cut_short_is_named():
    Path("cut.jpg").write_bytes(next(Path("data/val").iterdir()).read_bytes()[:900])
    with Image.open("cut.jpg") as image, pytest.raises(OdetError, match=r"cut\.jpg: It cannot be"):
        as_source(image, bgr=False)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: odet.predict("run", [RED]), "odet.Detector takes arrays"),
        (lambda: odet.Detector("run", threshold="0.5"), "The threshold is '0.5'"),
    ],
)
def test_an_argument_of_another_type_is_named(call, said):
    with pytest.raises(OdetError, match=said):
        call()


@pytest.fixture
def result():
    found = Detections(np.float32([[1, 1, 5, 3]]), np.float32([0.9]), np.array([1]), [RED[..., 0]])
    return ImageResult.of(found, (6, 4), ["cat", "dog"])


def test_supervision_gets_every_column(result):
    converted = result.to_supervision()
    assert converted.xyxy.tolist() == [[1, 1, 5, 3]]
    assert (converted.class_id.tolist(), converted["class_name"].tolist()) == ([1], ["dog"])
    assert (converted.confidence, converted.area) == (pytest.approx([0.9]), [24])


def test_without_supervision_the_error_says_how_to_get_it(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(OdetError, match="pip install supervision"):
        result.to_supervision()
