"""Check that an ONNX file detects what the torch model does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from odet.data.detections import Detections
from odet.diagnostics.findings import OdetError
from odet.engine.inference import Predictor
from odet.engine.onnx import INPUTS, failures_as_not_exportable, not_exportable
from odet.engine.onnx.preprocessing import Preprocessing
from odet.framework import framework

TOLERANCE = 1e-3
"""How far a score may differ; a corner, as a share of the image's longer side; and a mask, as a
share of the pixels in its box."""

# Rounding may move a score across a threshold, or swap two boxes whose scores almost tie.
_MAX_UNMATCHED_SHARE = 0.02


def check_parity(
    file: Path,
    preprocessing: Preprocessing,
    predictor: Predictor,
    images: Iterable[Path],
    batch_size: int | None = None,
) -> "Parity":
    """Raises on a mismatch. Both sides start from the files, which checks the preprocessing too."""
    with failures_as_not_exportable("onnxruntime cannot load the graph"):
        exported = OnnxModel(file, preprocessing, batch_size)
    parity = Parity()
    for batch in _batches(images, preprocessing, batch_size or 1):
        with failures_as_not_exportable("onnxruntime cannot run the graph"):
            found = exported.detect([pixels for _, pixels in batch])
        for (image, pixels), actual in zip(batch, found, strict=True):
            (expected,) = predictor.detect([predictor.prepare(image)])
            parity.add(expected, actual, pixels.shape)
    if not parity.holds:
        raise not_exportable(
            f"the graph does not detect what the model does. The model has {parity.detections:,} "
            f"detections, and {parity.unmatched:,} detections of the model or the graph have no "
            f"match within {TOLERANCE:g}. This also happens to a barely trained model, because "
            "its scores tie"
        )
    return parity


def _batches(
    files: Iterable[Path], preprocessing: Preprocessing, size: int
) -> Iterator[list[tuple[Path, np.ndarray]]]:
    """Only inputs of one shape share a batch, because more padding would change the detections."""
    pending = defaultdict[tuple[int, ...], list[tuple[Path, np.ndarray]]](list)
    for file in files:
        pixels = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR)
        if pixels is None:
            message, remedy = "It cannot be read as an image.", "Check the export on other files."
            raise OdetError(message, code="damaged-picture", where=str(file), remedy=remedy)
        pending[shape := preprocessing.inputs(pixels)[0].shape].append((file, pixels))
        if len(pending[shape]) == size:
            yield pending.pop(shape)
    yield from pending.values()


class OnnxModel:
    """An exported file, run by onnxruntime on the CPU."""

    def __init__(
        self, file: Path, preprocessing: Preprocessing, batch_size: int | None = None
    ) -> None:
        import onnxruntime  # An optional package.

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Fatal only: errors are raised anyway.
        options.intra_op_num_threads = torch.get_num_threads()
        self._session: Any = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self._preprocessing, self._batch_size = preprocessing, batch_size

    def detect(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Each mask is a small map of probabilities for its box, as the graph returns it."""
        inputs = list(map(self._preprocessing.inputs, images))
        if self._batch_size is None:
            return [_detections(*self._run(one)) for one in inputs]
        inputs += inputs[-1:] * (self._batch_size - len(inputs))
        pixels, *sizes = zip(*inputs, strict=True)
        *columns, indices = self._run([np.concatenate(pixels), *map(np.stack, sizes)])
        return [_detections(*(one[indices == n] for one in columns)) for n in range(len(images))]

    def _run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, dict(zip(INPUTS, inputs, strict=True)))


def _detections(*columns: np.ndarray) -> Detections:
    boxes, scores, labels, *masks = columns
    return Detections(boxes, scores, labels, list(masks[0]) if masks else None)


@dataclass
class Parity:
    """How closely the graph and the model agree, over all the images so far."""

    images: int = 0
    detections: int = 0
    """The number of the model's detections."""
    unmatched: int = 0
    """The detections of either side that have no match on the other."""
    score_error: float = 0
    box_error: float = 0
    """The largest difference of a matched corner, in pixels."""

    @property
    def holds(self) -> bool:
        return self.unmatched <= _MAX_UNMATCHED_SHARE * 2 * self.detections

    def add(self, expected: Detections, actual: Detections, image_shape: tuple[int, ...]) -> None:
        """Match the model's detections in one image with those of the graph, one to one."""
        self.images += 1
        self.detections += len(expected)
        box_errors = np.abs(expected.boxes[:, None] - actual.boxes).max(-1)
        score_errors = np.abs(expected.scores[:, None] - actual.scores)
        errors = np.maximum(box_errors / max(image_shape[:2]), score_errors)
        errors[expected.labels[:, None] != actual.labels] = np.inf
        matched = 0
        for row in range(len(expected)) if len(actual) else ():
            nearest = int(errors[row].argmin())
            if errors[row, nearest] <= TOLERANCE and _masks_match(expected, row, actual, nearest):
                matched += 1
                errors[:, nearest] = np.inf
                self.score_error = max(self.score_error, float(score_errors[row, nearest]))
                self.box_error = max(self.box_error, float(box_errors[row, nearest]))
        self.unmatched += len(expected) + len(actual) - 2 * matched

    def to_dict(self) -> dict[str, float]:
        """The value of `check` in `model.json`, where `images` has its released name."""
        values = asdict(self)
        return {"pictures": values.pop("images"), **values}


def _masks_match(expected: Detections, row: int, actual: Detections, actual_row: int) -> bool:
    if expected.masks is None or actual.masks is None:
        return expected.masks is actual.masks
    wanted = expected.masks[row]
    mask, box = actual.masks[actual_row], actual.boxes[actual_row]
    pasted, region = framework().paste_mask(mask, box, wanted.shape)
    return (pasted != wanted[region]).sum() <= max(TOLERANCE * pasted.size, 2)
