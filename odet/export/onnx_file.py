"""Trace a detector to a file, and run that file."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import torch

from odet.checks.tracebacks import describe
from odet.compat.packages import install_remedy
from odet.data.detections import Detections
from odet.engine.predictor import Predictor
from odet.export.graph import INPUTS, OUTPUTS, Graph
from odet.export.parity import TOLERANCE, Parity
from odet.export.preprocessing import Preprocessing
from odet.export.refusal import not_exportable
from odet.findings import OdetError

OPSET = 17


def require_packages() -> None:
    for name in ("onnx", "onnxruntime"):
        if known := install_remedy(name):
            message = f"Exporting to ONNX needs the package {name}."
            raise OdetError(message, code="missing-module", where="export", remedy=known[1])


def trace(graph: Graph, preprocessing: Preprocessing, file: Path) -> None:
    # Of a shape that no check has, so that a size which the trace has frozen would show.
    pixels = np.random.default_rng(0).integers(0, 256, (150, 410, 3), np.uint8)
    outputs = OUTPUTS if graph.has_masks else OUTPUTS[:-1]
    free = {"image": {2: "height", 3: "width"}} | {name: {0: "detections"} for name in outputs}
    try:
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            patch.object(torch._C, "_jit_onnx_log"),  # A failure would print the whole graph.
        ):
            torch.onnx.export(
                graph.eval(),
                tuple(map(torch.from_numpy, preprocessing.inputs(pixels))),
                file,
                input_names=INPUTS,
                output_names=outputs,
                dynamic_axes=free,
                opset_version=OPSET,
                dynamo=False,  # MMDetection's coders have their traceable forms for this exporter.
            )
    except Exception as error:
        raise not_exportable(f"tracing it failed ({_first_line(error)})") from error


def _first_line(error: Exception) -> str:
    return describe(error).partition("\n")[0][:300]


class Session:
    def __init__(self, file: Path, preprocessing: Preprocessing) -> None:
        import onnxruntime  # An optional package.

        settings = onnxruntime.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 4, torch.get_num_threads()
        self._session: Any = onnxruntime.InferenceSession(file, settings, ["CPUExecutionProvider"])
        self._preprocessing = preprocessing

    def detect(self, pixels: np.ndarray) -> Detections:
        inputs = dict(zip(INPUTS, self._preprocessing.inputs(pixels), strict=True))
        boxes, scores, labels, *masks = self._session.run(None, inputs)
        return Detections(boxes, scores, labels, list(masks[0]) if masks else None)


def check(
    file: Path, preprocessing: Preprocessing, predictor: Predictor, pictures: Iterable[Path]
) -> Parity:
    """From the pictures' files on, so that preprocessing is checked too. Raises on a mismatch."""
    parity, session = Parity(), None
    for picture in map(predictor.prepare, pictures):
        (expected,) = predictor.detect([picture])
        pixels: Any = cv2.imdecode(np.fromfile(picture.file, np.uint8), cv2.IMREAD_COLOR)
        try:
            session = session or Session(file, preprocessing)
            actual = session.detect(pixels)
        except Exception as error:
            raise not_exportable(f"onnxruntime cannot run it ({_first_line(error)})") from error
        parity.add(expected, actual, pixels.shape)
    if not parity.holds:
        raise not_exportable(
            f"the graph does not detect what the model does. Beside its {parity.detections:,} "
            f"detections, {parity.unmatched:,} of the two have no twin within {TOLERANCE:g}. "
            "Scores that tie, as a barely trained model's do, have this effect too"
        )
    return parity
