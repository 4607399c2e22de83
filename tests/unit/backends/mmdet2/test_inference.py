from pathlib import Path

import cv2
import numpy as np
import pytest
from torch import nn

from odet.backends.mmdet2.inference import write_in_dataset_format
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError, UsageError
from odet.engine.inference import Predictor, inference_source

TRANSFORMS = [
    dict(type="ImageToTensor", keys=["img"]),
    dict(type="Collect", keys=["img"], meta_keys=[]),
]
PIPELINE = [
    dict(type="LoadImageFromFile"),
    dict(type="MultiScaleFlipAug", scale_factor=1.0, transforms=TRANSFORMS),
]


class DetectsNothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch_sizes = []

    def detect_in(self, batch):
        self.batch_sizes.append(len(batch["img"][0].data[0]))
        return [[np.zeros((0, 5))]] * self.batch_sizes[-1]


def test_batches_hold_one_shape_and_an_unreadable_file_is_skipped():
    files, model, errors = [Path(f"{number}.png") for number in range(5)], DetectsNothing(), []
    for file, width in zip(files, (8, 8, 8, 16, 16), strict=True):
        cv2.imwrite(str(file), np.zeros((8, width, 3), np.uint8))
    Path("broken.png").write_text("no image")
    predictor = Predictor(
        Section({"data": {"test": {"type": "CocoDataset", "pipeline": PIPELINE}}}), model
    )
    done = predictor.run(
        [files[0], Path("broken.png"), *files[1:]], 2, lambda _, error: errors.append(error)
    )
    assert [image.source for image, _ in done] == files
    assert model.batch_sizes == [2, 1, 2]
    found = [(error.finding.cause, error.finding.where) for error in errors]
    assert found == [("damaged-picture", "broken.png")]


@pytest.mark.parametrize(
    "loader", [{}, {"channel_order": "rgb"}, {"color_type": "grayscale"}, {"to_float32": True}]
)
def test_an_array_is_loaded_as_its_file_would_be(loader):
    cv2.imwrite("a.bmp", bgr := np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8))
    test = {"type": "CocoDataset", "pipeline": [PIPELINE[0] | loader, PIPELINE[1]]}
    predictor = Predictor(Section({"data": {"test": test}}), DetectsNothing())
    of_file, of_array = (predictor.decode(source).pixels for source in (Path("a.bmp"), bgr))
    assert of_array.dtype == of_file.dtype
    np.testing.assert_allclose(of_array.astype(float), of_file, atol=1)


def test_the_pipeline_is_that_of_test_or_else_of_val():
    assert inference_source(Section({"data": {"val": {"type": "CocoDataset"}}})).key == "data.val"
    with pytest.raises(OdetError, match=r"Add data\.test") as raised:
        inference_source(Section({"data": {"train": {"type": "CocoDataset"}}}))
    assert raised.value.finding.cause == "bad-config"


def test_a_dataset_may_have_no_result_format():
    with pytest.raises(UsageError, match="no result format"):
        write_in_dataset_format({}, object(), [], {})
