"""Write a trained model as ONNX or as weights, with a JSON file that describes it.

The model is written and checked in a temporary folder, so a failed export leaves no file.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import torch

from odet.config.dump import config_text
from odet.config.extras import SECTION, ExportFormat, extras_of, set_extra
from odet.config.keys import keys
from odet.config.load import copy_config
from odet.config.sections import Section
from odet.config.splits import missing_paths, sources
from odet.data.built_datasets import listed_images
from odet.data.synthetic import draw_synthetic_images
from odet.diagnostics.findings import Finding, OdetError
from odet.diagnostics.packages import install_remedy
from odet.engine.debug_flags import cpu
from odet.engine.inference import Predictor, build_trained_model, class_names, inference_source
from odet.engine.log import logging_to
from odet.engine.model import ModelWrapper
from odet.engine.norms import norms_restored
from odet.framework import Config, framework
from odet.inference.onnx_parity import check_parity
from odet.inference.requests import DEFAULT_THRESHOLD, ExportRequest
from odet.inference.trained import TrainedModel
from odet.reporting.terminal import say, show_finding
from odet.runtime.options import Options
from odet.runtime.session import real_session
from odet.storage.checkpoints import Checkpoint, write_checkpoint
from odet.storage.files import write_json, written_whole
from odet.storage.mount import folder_for_writing

FORMAT_VERSION = 1
FILES: dict[ExportFormat, str] = {"onnx": "model.onnx", "weights": "weights.pth"}

_MODEL_SETTINGS = (
    *("custom_imports", "default_scope", "model"),
    *("data_preprocessor", "test_cfg", "tta_model"),
)
_IMAGES_CHECKED = 3
_UNCHECKED = Finding(
    "unchecked-export",
    "warning",
    "export",
    "Neither the model nor the graph detected anything in those images, so the check says little.",
    "Export again with --images, and name images in which the model finds objects.",
)


def run_export(
    cfg: Config,
    trained: TrainedModel,
    request: ExportRequest,
    out: Path,
    images: Sequence[Path],
    options: Options,
) -> Path:
    """`export` for a process that is not inside a run already."""
    with real_session(cfg, replace(options, device="cpu")), logging_to(None, "INFO"):
        saved = trained.read(cfg)
        return export(
            cfg, saved, request.file_format, out, trained.threshold, images, request.batch_size
        )


def export(
    cfg: Config,
    saved: Checkpoint,
    file_format: ExportFormat,
    out: Path,
    threshold: float | None,
    images: Sequence[Path] = (),
    batch_size: int | None = None,
) -> Path:
    """Export into the folder `out`, and return the model's file. ONNX is checked on `images`."""
    root = Section.of(cfg := copy_config(cfg))
    with norms_restored(), tempfile.TemporaryDirectory(prefix="odet-") as scratch:
        cpu(root)
        root.drop(SECTION)  # The graph is plain fp32, however the model was trained.
        set_extra(root, "cpu_kernels", False)
        model = build_trained_model(cfg, saved, torch.device("cpu"))
        labels, draft = class_names(root, saved), Path(scratch, FILES[file_format])
        about = {
            "version": FORMAT_VERSION,
            "labels": labels,
            "threshold": threshold or DEFAULT_THRESHOLD,
        }
        if file_format == "weights":
            about |= _write_weights(root, model, labels, threshold, draft)
        else:
            about |= _write_onnx(cfg, model, draft, images, batch_size)
        with folder_for_writing(out) as folder:
            with written_whole(folder / draft.name) as partial:
                shutil.copyfile(draft, partial)
            write_json(folder / f"{draft.stem}.json", about)
    say(f"Exported {saved.name} to {out / draft.name}, with {draft.stem}.json.", "bold green")
    return out / draft.name


def require_exportable(root: Section, detector: Any) -> None:
    """If the config asks for ONNX, raise any objection that shows without tracing the model."""
    if extras_of(root).export == "onnx":
        _onnx_form(root, detector)


def _onnx_form(root: Section, detector: Any, batch_size: int | None = None) -> tuple[Any, Any]:
    from odet.engine.onnx.graph import Graph  # It registers an operator with torch.

    for package in ("onnx", "onnxruntime", "onnxscript"):
        if missing := install_remedy(package):
            message = f"Exporting to ONNX needs the package {package}."
            raise OdetError(message, code="missing-module", where="export", remedy=missing[1])
    decoder = framework().onnx_decoder(root, detector)
    return framework().describe_preprocessing(root, detector), Graph(detector, decoder, batch_size)


def _write_weights(
    root: Section, model: ModelWrapper, labels: list[str], threshold: float | None, file: Path
) -> dict[str, Any]:
    meta = {
        **framework().meta_of_weights(labels, config_text(_inference_config(root))),
        "odet_export": {"version": FORMAT_VERSION, "threshold": threshold},
    }
    # The model's state, because the checkpoint may also hold EMA copies or a teacher's weights.
    write_checkpoint({"meta": meta, "state_dict": model.module.state_dict()}, file)
    try:
        return {"preprocessing": asdict(framework().describe_preprocessing(root, model.module))}
    except OdetError:  # Weights are of use even if the pipeline cannot be described.
        return {"preprocessing": None}


def _inference_config(root: Section) -> dict[str, Any]:
    """What it takes to predict with the weights alone, without the paths of the user's data."""
    source = inference_source(root)
    test = {name: value for name, value in source.values.items() if name in ("type", "pipeline")}
    kept = Section({name: root.get(name) for name in _MODEL_SETTINGS if root.get(name)})
    kept.set(keys().dataset("test"), test)
    return dict(kept.values)


def _write_onnx(
    cfg: Config, model: ModelWrapper, file: Path, images: Sequence[Path], batch_size: int | None
) -> dict[str, Any]:
    root, scratch = Section.of(cfg), file.parent
    preprocessing, graph = _onnx_form(root, model.module, batch_size)
    say("Tracing the model, which may take a minute or two.")
    graph.write(file, preprocessing.pad_to_multiple)
    images = images or list(_with_crops(_default_images(cfg, scratch), scratch))
    parity = check_parity(file, preprocessing, Predictor(root, model), images, batch_size)
    say(
        f"Checked against torch on {parity.images} images, with {parity.detections:,} "
        f"detections and {parity.unmatched} unmatched. Scores differ by at most "
        f"{parity.score_error:.1g}, and corners by at most {parity.box_error:.1g} pixels."
    )
    if not parity.detections:
        show_finding(_UNCHECKED)
    about = {"preprocessing": asdict(preprocessing), "check": parity.to_dict()}
    return about | {"batch_size": batch_size} if batch_size else about


def _default_images(cfg: Config, scratch: Path) -> list[Path]:
    """The first validation images, or synthetic ones if those are not on this machine."""
    root = Section.of(cfg)
    if sources(root, "val") and not missing_paths(root, "val"):
        images = listed_images(framework().build_evaluation_split(cfg, "val"))
        files = (Path(image.file) for image in images)
        if found := list(islice(filter(Path.is_file, files), _IMAGES_CHECKED)):
            return found
    folder = scratch / "synthetic"
    synthetic = draw_synthetic_images(folder, ["one", "other"], _IMAGES_CHECKED, 0)
    return [folder / image.name for image in synthetic.images]


def _with_crops(files: list[Path], scratch: Path) -> Iterator[Path]:
    """Each readable image and a narrow crop of it, so that the check sees two shapes."""
    for number, file in enumerate(files):
        if (pixels := cv2.imread(str(file))) is not None:
            crop = scratch / f"crop{number}.png"
            cv2.imwrite(str(crop), pixels[:, : len(pixels) * 2 // 3])
            yield from (file, crop)
