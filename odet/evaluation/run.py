"""`odet test`: run a trained model on a split, and evaluate, save or draw its results."""

import logging
import math
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from odet.checks.pipeline.fast_loader import slow_pipelines
from odet.checks.requirements import (
    check_same_labels,
    require_data,
    require_images,
    require_sections,
)
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.config.splits import locations, metrics, path_in, sources
from odet.data.built_datasets import ListedImage, label_names
from odet.data.detections import Detections
from odet.diagnostics.findings import UsageError
from odet.distributed.launchers import rank
from odet.engine.debug_flags import apply_flags
from odet.engine.hooks import keeping_class_metrics, numeric_metrics
from odet.engine.inference import build_trained_model, inference_source, predict
from odet.engine.log import logging_to
from odet.engine.model import ModelWrapper
from odet.engine.tiled_inference import places_of_rank, predict_files
from odet.evaluation.classes import by_class, show_classes
from odet.evaluation.request import Evaluation, EvaluationRequest
from odet.framework import Config, framework
from odet.inference.model import LoadedModel
from odet.inference.trained import TrainedModel
from odet.project.generation import generation
from odet.reporting.errors_page import write_errors_page
from odet.reporting.run_files import class_ap_of
from odet.reporting.terminal import metrics_text, progress_counter, say, show_finding
from odet.runtime.options import Options
from odet.runtime.session import real_session, timestamp
from odet.storage.checkpoints import Checkpoint
from odet.storage.files import write_json
from odet.storage.mount import folder_for_writing, make_writable_folder
from odet.training.analysis import Analysis

FORMAT_VERSION = 1
"""The version of `eval_<time>.json`."""

Show = Callable[[str, str, Any], None]
"""Shows or draws a result, given the image's file and its name in the annotations."""

_log = logging.getLogger("mmdet")  # The name that stock MMDetection's logs have.


def run_test(
    cfg: Config, trained: TrainedModel, request: EvaluationRequest, options: Options
) -> Evaluation:
    root = Section.of(cfg)
    with real_session(cfg, options) as device:
        require_sections(root, "model", keys().dataset(request.split))
        _use_as_test_split(root, request.split)
        if request.tta:
            framework().switch_on_test_time_augmentation(root)
        apply_flags(root)
        _require_names(root, trained, request)
        require_data(root, ["test"])
        if request.show_dir:
            make_writable_folder(request.show_dir)
        if request.pickle_file:
            make_writable_folder(request.pickle_file.parent)

        stem = f"eval_{timestamp()}"
        with (
            # Only --work-dir asks for files. The config's `work_dir` belongs to the training run.
            folder_for_writing(options.run_folder(""))
            if options.work_dir
            else nullcontext() as folder,
            logging_to(folder and folder / f"{stem}.log", cfg.get("log_level", "INFO")),
        ):
            saved = trained.read(cfg)
            dataset = framework().build_evaluation_split(cfg, "test")
            require_images(dataset, "test")
            say(f"Testing {saved.name} on {len(dataset):,} images of {_dataset_name(root)}.")
            results = _results(cfg, saved, device, dataset, request)
            if rank() != 0:
                return Evaluation()
            _write_results(cfg, results, dataset, request)
            if not _is_evaluated(root, request):
                return Evaluation()
            done = _evaluate(results, dataset, cfg, request, saved.name, folder and folder / stem)
        page = done.page and options.run_folder("") / done.page.name  # A bucket has it only now.
        return replace(done, page=page)


def _require_names(root: Section, trained: TrainedModel, request: EvaluationRequest) -> None:
    """Those of the data, which an export leaves out, and of the files that a metric is to write."""
    if isinstance(trained.config, dict) and not any(map(locations, sources(root, "test"))):
        message, remedy = "The config in it names no data.", "Name a config first, then this file."
        raise UsageError(message, where=trained.weights, remedy=remedy)
    if generation() == 3 and request.format_only:
        key = keys().result_files
        if not (request.eval_options.get(key) or any(m.get(key) for m in metrics(root, "test"))):
            message, remedy = "It needs a name for its files.", f"Add --eval-options {key}=NAME."
            raise UsageError(message, where="--format-only", remedy=remedy)


def _is_evaluated(root: Section, request: EvaluationRequest) -> bool:
    """The script of MMDetection 3 evaluates the results that it saves or draws, too."""
    has_evaluator = generation() == 3 and bool(metrics(root, "test"))
    return request.wants_metrics or (has_evaluator and not request.format_only)


def _use_as_test_split(root: Section, split: str) -> None:
    """Training images get the test pipeline, and lose the wrappers that repeat or mix them."""
    named = keys()
    if split == "val":
        for key in (named.dataset, named.metrics):
            root.set(key("test"), plain(root.get(key("val"))))
    elif split == "train":
        as_tested = {"pipeline": inference_source(root).get("pipeline"), "test_mode": True}
        parts = [plain({**one.values, **as_tested}) for one in sources(root, split)]
        joined = {"type": "ConcatDataset", "datasets": parts} if generation() == 3 else parts
        root.set(named.dataset("test"), joined if len(parts) > 1 else parts[0])
        for metric in (one for one in metrics(root, "test") if one.get("ann_file")):
            metric.set(
                "ann_file", None if parts[1:] else str(path_in(Section(parts[0]), "ann_file"))
            )


def _dataset_name(root: Section) -> str:
    """The annotation file, or for a recipe's data folder, the splits of it that are tested."""
    source = sources(root, "test")[0]
    selection = source.get("folder_split", {})
    if not (splits := " and ".join(selection.get("names", ()))):
        return str(source.get("ann_file"))
    part = "the held-out part of " if selection.get("only") else ""
    return f"{part}{splits}, in {source.get('ann_file')}"


def _results(
    cfg: Config, saved: Checkpoint, device: torch.device, dataset: Any, request: EvaluationRequest
) -> list[Any]:
    """Without tiles, images come through the dataset itself, which may load them in its own way."""
    if request.settings.tile or extras_of(Section.of(cfg)).tile_size:
        tiled = LoadedModel(cfg, saved, device, request.settings, fuse_bn=request.fuse_bn)
        model, run = tiled.network, partial(_predict_in_tiles, tiled)
    else:
        model = build_trained_model(cfg, saved, device, fuse_bn=request.fuse_bn)
        run = partial(_predict, model, cfg)
    model.module.CLASSES = saved.classes or label_names(dataset)
    for finding in check_same_labels(model.module.CLASSES, saved.name, dataset, "test"):
        show_finding(finding)
    return run(dataset, _drawer(model, dataset, request), request)


def _predict(
    model: ModelWrapper, cfg: Config, dataset: Any, show: Show | None, request: EvaluationRequest
) -> list[Any]:
    for finding in slow_pipelines(Section.of(cfg), [("test", dataset)]):
        show_finding(finding)
    if extras_of(Section.of(cfg)).fast_loader:
        framework().speed_up(dataset, model.output_device)
    loader = framework().build_loader(cfg, "test", dataset)
    with progress_counter("test", len(loader)) as advance:

        def after_batch(batch: dict[str, Any], results: list[Any]) -> None:
            advance()
            if show:
                for (image, name), result in zip(
                    framework().batch_images(batch), results, strict=True
                ):
                    show(image, name, result)

        return predict(model, loader, after_batch, request.exchange_folder)


def _predict_in_tiles(
    model: LoadedModel, dataset: Any, show: Show | None, request: EvaluationRequest
) -> list[Any]:
    with progress_counter("test", len(places_of_rank(dataset))) as advance:

        def detect(file: Path) -> Detections:
            return next(model.run([file]))[1]

        def after_image(image: ListedImage, result: Any) -> None:
            advance()
            if show:
                show(image.file, image.name, result)

        classes = len(model.class_names)
        return predict_files(detect, dataset, classes, after_image, request.exchange_folder)


def _drawer(model: ModelWrapper, dataset: Any, request: EvaluationRequest) -> Show | None:
    def show(image: str, name: str, result: Any) -> None:
        framework().show_result(
            model,
            dataset,
            image,
            result,
            threshold=request.show_score_thr,
            in_window=request.show,
            seconds=request.wait_time,
            out=request.show_dir and _drawn_file(request.show_dir, image, Path(name)),
        )

    return show if request.show or request.show_dir else None


def _drawn_file(folder: Path, image: str, name: Path) -> Path:
    leaves_folder = name.is_absolute() or ".." in name.parts
    file = folder / (name.name if leaves_folder else name)
    if file.exists() and file.samefile(image):
        message = f"Drawing there would replace the dataset's own image, {file}."
        raise UsageError(message, where="--show-dir", remedy="Choose another folder.")
    return file


def _write_results(
    cfg: Config, results: list[Any], dataset: Any, request: EvaluationRequest
) -> None:
    if request.pickle_file is not None:
        request.pickle_file.write_bytes(pickle.dumps(results))
        say(f"Wrote {request.pickle_file}.")
    if request.show_dir is not None:
        say(f"Drew {len(results)} images in {request.show_dir}.")
    if request.format_only:
        framework().write_in_dataset_format(cfg, dataset, results, request.eval_options)
        if generation() == 2 and not request.eval_options:
            say(
                f"To keep the files, name them: --eval-options {keys().result_files}=NAME", "yellow"
            )


def _evaluate(
    results: list[Any],
    dataset: Any,
    cfg: Config,
    request: EvaluationRequest,
    weights: str,
    stem: Path | None,
) -> Evaluation:
    """`stem` is the path of the files to write, without their suffixes."""
    with keeping_class_metrics() as class_metrics:
        values = framework().evaluate_test_split(
            cfg, dataset, results, request.metrics or (), request.eval_options
        )
    done = Evaluation(numeric_metrics(values))
    if analysis := _analysis(dataset, results):
        class_ap = class_ap_of(analysis, class_metrics)
        done = replace(done, classes=by_class(analysis, class_ap))
        show_classes(done.classes, analysis["threshold"])
        if stem is None:
            say("For a page of the confusions and the worst images, pass --work-dir.", "dim")
        else:
            done = replace(done, page=(page := stem.with_suffix(".html")))
            write_errors_page(page, weights, request.split, analysis, class_ap)
            say(f"Wrote the page of errors, {page.name}, into the work folder.")
    _log.info(metrics_text(done.metrics))
    say(metrics_text(done.metrics), "bold")
    if stem is not None:
        finite = {name: one if math.isfinite(one) else None for name, one in done.metrics.items()}
        content = {
            "version": FORMAT_VERSION,
            "config": cfg.filename,
            "metric": {**values, **finite},
        }
        write_json(stem.with_suffix(".json"), content)
    return done


def _analysis(dataset: Any, results: list[Any]) -> dict[str, Any] | None:
    try:
        return Analysis(dataset, results).to_dict(label_names(dataset))
    except Exception as error:  # A dataset or a result of the user's may have any form.
        say(f"These results cannot be analysed by class: {error!r}", "yellow")
        return None
