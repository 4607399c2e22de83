import cv2
import numpy as np
import pytest
from mmdet.datasets.pipelines import Compose

from odet.backends.mmdet2.onnx.preprocessing import preprocessing_of
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError

RESIZE, STRETCH = dict(type="Resize", keep_ratio=True), dict(type="Resize", keep_ratio=False)
NORMALIZE = dict(type="Normalize", mean=[10, 20, 30], std=[2, 3, 4], to_rgb=True)


def pipeline(*transforms, **settings):
    inner = dict(type="MultiScaleFlipAug", img_scale=(64, 48), transforms=list(transforms))
    return [dict(type="LoadImageFromFile"), inner | settings]


@pytest.mark.parametrize(
    "transforms",
    [
        [RESIZE, NORMALIZE, dict(type="Pad", size_divisor=32)],
        [RESIZE, dict(type="Pad", pad_to_square=True, pad_val=dict(img=(1, 2, 3))), NORMALIZE],
        [STRETCH, dict(type="Pad", size=(64, 80))],
    ],
)
def test_it_gives_the_pixels_that_the_pipeline_does(transforms):
    pixels = np.random.default_rng(0).integers(0, 256, (70, 50, 3), np.uint8)
    cv2.imwrite("image.png", pixels)
    steps = pipeline(*transforms)
    [expected] = Compose(steps)({"img_info": {"filename": "image.png"}, "img_prefix": None})["img"]
    image, _, original_size = preprocessing_of(Section({"pipeline": steps})).inputs(pixels)
    assert image[0].transpose(1, 2, 0) == pytest.approx(expected, abs=1e-4)
    assert original_size.tolist() == [70, 50]


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (pipeline(RESIZE, dict(type="RandomFlip"), flip=True), "test-time augmentation"),
        (pipeline(RESIZE, dict(type="PhotoMetricDistortion")), "PhotoMetricDistortion step"),
        ([dict(type="LoadImageFromFile")], "sets no image size"),
    ],
)
def test_a_pipeline_that_it_cannot_describe_is_refused(steps, said):
    with pytest.raises(OdetError, match=said) as raised:
        preprocessing_of(Section({"pipeline": steps}))
    assert raised.value.finding.cause == "not-exportable"
