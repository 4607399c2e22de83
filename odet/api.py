"""The public functions. Each imports torch only when it is called."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from odet.config.extras import ExportFormat
from odet.config.generations import generation_of_values
from odet.config.sections import Section
from odet.dataset_tools.requests import Conversion, ConvertOptions
from odet.diagnostics.findings import UsageError
from odet.evaluation import start_test
from odet.evaluation.request import Evaluation, EvaluationRequest
from odet.flags import flags_on
from odet.framework import Config, setup
from odet.inference.commands import start_export, start_prediction
from odet.inference.requests import (
    DEFAULT_BATCH_SIZE,
    DetectionSettings,
    ExportRequest,
    PredictionRequest,
    Predictions,
    TileSize,
)
from odet.inference.trained import run_folder_named
from odet.project.generation import choose_generation
from odet.rehearsal import run_rehearsal
from odet.rehearsal.report import Report
from odet.runtime.loading import ConfigSource, load, run_environment
from odet.runtime.options import Options
from odet.training import start_training

if TYPE_CHECKING:
    from odet.reporting.check_page import CheckResult

AnyPath = str | os.PathLike[str]


def load_config(config: ConfigSource, overrides: Mapping[str, Any] | None = None) -> "Config":
    """Load a `.py` file, a recipe or `mmdet::FAMILY/FILE.py`, with overrides by dotted key."""
    loaded = load(config, overrides)
    for finding in (finding for finding in loaded.findings if finding.severity != "note"):
        warnings.warn(str(finding), stacklevel=2)
    return loaded.cfg


def debug_init(debug: bool, cfg: Any) -> None:
    """Give the debug flags their defaults, and change `cfg` in place as they ask.

    With CUDA, `debug` turns on `LESS_DATA` alone. Without, all flags but `CUSTOM` go on, whatever
    `debug` is. A flag that the user has set stays as it is. Call it before building anything.
    """
    flags_on()
    choose_generation(generation_of_values(Section.of(cfg).values), "debug_init")
    setup()
    import torch

    from odet.distributed.devices import refuse_cpu_flag
    from odet.engine.debug_flags import apply_flags, set_debug_defaults
    from odet.virtual_gpu.device import active_gpu

    if has_gpu := torch.cuda.is_available() and not active_gpu():
        refuse_cpu_flag()
    set_debug_defaults(debug=debug, on_gpu=has_gpu)
    apply_flags(Section.of(cfg))


def rehearse(
    config: ConfigSource,
    *,
    work_dir: AnyPath | None = None,
    device: str | None = None,
    world_size: int | None = None,
    strict: bool = False,
    trust_checkpoint: bool = False,
    overfit: bool = False,
    virtual_gpu: bool = True,
    gpu_memory: float | None = None,
) -> Report:
    """Rehearse a config, print the outcome and write `<work dir>/debug/report.json`.

    A fault of the experiment is a finding in the report, not an exception. `config` is unchanged.
    """
    options = Options(
        work_dir=work_dir,
        device=device,
        world_size=world_size,
        strict=strict,
        trust_checkpoint=trust_checkpoint,
        overfit=overfit,
        virtual_gpu=virtual_gpu,
        gpu_memory=gpu_memory,
    )
    return run_rehearsal(config, options)


def train(
    config: ConfigSource,
    *,
    work_dir: AnyPath | None = None,
    device: str | None = None,
    auto_resume: bool = False,
    resume_from: AnyPath | None = None,
    overwrite: bool = False,
    trust_checkpoint: bool = False,
) -> Path:
    """Train for real, on the GPU if there is one, and return the run folder.

    Raises `OdetError` if the run is refused or fails. `config` is unchanged.
    """
    resume = {"auto_resume": auto_resume, "resume_from": resume_from and os.fspath(resume_from)}
    options = Options(
        overrides={key: value for key, value in resume.items() if value},
        work_dir=work_dir,
        device=device,
        overwrite=overwrite,
        trust_checkpoint=trust_checkpoint,
    )
    return start_training(config, options)


def predict(
    run: ConfigSource,
    images: AnyPath | Sequence[AnyPath] = (),
    *,
    weights: AnyPath | None = None,
    out: AnyPath | None = None,
    threshold: float | None = None,
    tile: TileSize | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    draw: bool = True,
    ids_from: AnyPath | None = None,
    device: str | None = None,
    trust_checkpoint: bool = False,
    pictures: AnyPath | Sequence[AnyPath] = (),
) -> Predictions:
    """Detect objects in images, videos or folders, write them as COCO JSON, and draw them.

    `run` names a trained model, as for a `Detector`. An unreadable file is listed in what is
    returned, not raised. `pictures` is the earlier name of `images`.
    """
    images, pictures = _paths(images), _paths(pictures)
    if images and pictures:
        raise TypeError("`pictures` is the earlier name of `images`. Give only one of the two.")
    request = PredictionRequest(
        images=images or pictures,
        out=_path(out),
        settings=DetectionSettings(threshold=threshold, tile=tile, batch_size=batch_size),
        draw=draw,
        ids_from=_path(ids_from),
    )
    options = Options(device=device, trust_checkpoint=trust_checkpoint)
    return start_prediction(run, weights, request, options)


def test(
    run: ConfigSource,
    *,
    weights: AnyPath | None = None,
    split: str = "test",
    metrics: str | Sequence[str] = (),
    tile: TileSize | None = None,
    work_dir: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str | None = None,
    trust_checkpoint: bool = False,
) -> Evaluation:
    """Evaluate a trained model on a split. `work_dir` gets the metrics and the page of errors."""
    request = EvaluationRequest(
        split=split,
        settings=DetectionSettings(tile=tile),
        metrics=[metrics] if isinstance(metrics, str) else list(metrics),
    )
    options = Options(
        overrides=overrides or {},
        work_dir=work_dir,
        device=device,
        trust_checkpoint=trust_checkpoint,
    )
    return start_test(run, weights, request, options)


def export(
    run: ConfigSource,
    *,
    weights: AnyPath | None = None,
    format: ExportFormat = "onnx",
    out: AnyPath | None = None,
    batch_size: int | None = None,
    images: AnyPath | Sequence[AnyPath] = (),
    overrides: Mapping[str, Any] | None = None,
    trust_checkpoint: bool = False,
) -> Path:
    """Write a trained model as ONNX or as weights, and return that file."""
    request = ExportRequest(
        file_format=format, out=_path(out), images=_paths(images), batch_size=batch_size
    )
    options = Options(overrides=overrides or {}, trust_checkpoint=trust_checkpoint)
    return start_export(run, weights, request, options)


def check(
    source: AnyPath,
    *,
    images: AnyPath | None = None,
    out: AnyPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> "CheckResult":
    """Check the annotations and images of a folder or a config. A fault is a finding."""
    from odet.dataset_tools.check import check_data

    return check_data(os.fspath(source), _path(images), overrides or {}, _path(out), strict=strict)


def convert(
    source: AnyPath,
    out: AnyPath,
    *,
    format: str = "coco",
    split: Mapping[str, float] | None = None,
    seed: int | None = None,
    images: AnyPath | None = None,
    link: bool = False,
    skip_errors: bool = False,
) -> Conversion:
    """Write a folder of annotations to a new one as COCO, YOLO or VOC, and split it if asked."""
    from odet.dataset_tools.convert import convert as convert_folder

    options = ConvertOptions(
        file_format=format, split=split or {}, seed=seed, links=link, skips_errors=skip_errors
    )
    return convert_folder(Path(source).expanduser(), _path(images), Path(out).expanduser(), options)


def report(runs: AnyPath | Sequence[AnyPath], *, out: AnyPath | None = None) -> Path:
    """Write the page on one run, or one that compares several, and return its file."""
    from odet.reporting.run_page import write_report

    if not (paths := _paths(runs)):
        raise UsageError("No run is given.", where="runs", remedy="Name run folders or logs.")
    if out and Path(out).suffix.lower() not in (".html", ".htm"):
        remedy = "Give a file name that ends in .html."
        raise UsageError("The report is an HTML page.", where=str(out), remedy=remedy)
    with run_environment():
        return write_report([run_folder_named(path) or path for path in paths], _path(out))


def _path(name: AnyPath | None) -> Path | None:
    return Path(name).expanduser() if name else None


def _paths(names: AnyPath | Sequence[AnyPath]) -> list[Path]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if others := [one for one in listed if not isinstance(one, str | os.PathLike)]:
        message = f"An object of the type {type(others[0]).__name__} is no file's name."
        raise UsageError(message, remedy="Give paths. odet.Detector takes arrays and PIL images.")
    return [Path(name).expanduser() for name in listed if name]
