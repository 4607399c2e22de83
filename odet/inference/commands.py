"""The entry points of `odet predict` and `odet export`.

Each finds the trained model, loads its config, and only then imports the module that does the
work. That module imports torch, and a wrong argument should be refused without waiting for it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from odet.config.sections import Section
from odet.config.splits import image_setting, metrics, path_in, sources
from odet.diagnostics.findings import UsageError
from odet.framework import Config
from odet.inference.requests import (
    DRAWN_FOLDER,
    ExportRequest,
    PredictionRequest,
    Predictions,
    image_files,
)
from odet.inference.trained import TrainedModel
from odet.recipes.settings import setting_categories
from odet.reporting.terminal import show_finding
from odet.runtime.loading import ConfigSource, diagnosed, run_environment
from odet.runtime.options import Options, with_recipe_options
from odet.storage.odps import on_bucket

EXPORT_FOLDER, PREDICT_FOLDER = "export", "predict"

_DATA_PATH_SETTINGS = ("dataset_dir", "image_dir")
# Recipe settings that are also keys of a compiled config.
_ALSO_CONFIG_KEYS = ("model", "optimizer", "seed", "ignore_findings")


@run_environment()
def start_prediction(
    source: ConfigSource,
    weights: str | os.PathLike[str] | None,
    request: PredictionRequest,
    options: Options,
) -> Predictions:
    trained = TrainedModel.find(source, weights, trust=options.trust_checkpoint)
    out = _out_folder(request.out, trained, PREDICT_FOLDER)
    files = image_files(request.images, skipped_folder=out / DRAWN_FOLDER)
    with config_of(trained, options) as cfg:
        from odet.inference.predict import run_prediction

        options = with_recipe_options(options, source, rehearses=True)
        return run_prediction(cfg, trained, files, out, request, options)


@run_environment()
def start_export(
    source: ConfigSource,
    weights: str | os.PathLike[str] | None,
    request: ExportRequest,
    options: Options,
) -> Path:
    trained = TrainedModel.find(source, weights, trust=options.trust_checkpoint)
    out = _out_folder(request.out, trained, EXPORT_FOLDER)
    files = list(image_files(request.images)) if request.images else []
    with config_of(trained, options) as cfg:
        from odet.inference.export import run_export

        return run_export(cfg, trained, request, out, files, options)


@contextmanager
def config_of(trained: TrainedModel, options: Options) -> Iterator[Config]:
    """Load the model's config. Any error inside leaves as an `OdetError`."""
    overrides, data_paths = dict(options.overrides), dict[str, Any]()
    if trained.folder:
        overrides, data_paths = _overrides_for_saved_config(overrides)
    options = replace(options, overrides=trained.overrides | overrides)
    with diagnosed(trained.config, options) as loaded:
        for finding in loaded.findings:
            if finding.severity != "note":
                show_finding(finding)
        root = Section.of(loaded.cfg)
        for split in ("train", "val", "test"):
            _move_data(root, split, data_paths)
            trained.locate_data(root, split)
        yield loaded.cfg


def _move_data(root: Section, split: str, paths: Mapping[str, Any]) -> None:
    for source in sources(root, split):
        for setting, path in paths.items():
            source.set("ann_file" if setting == "dataset_dir" else image_setting(source), path)
    for metric in metrics(root, split) if "dataset_dir" in paths else ():
        if metric.get("ann_file"):  # In MMDetection 3, a metric may name the file a second time.
            metric.set("ann_file", str(path_in(sources(root, split)[0], "ann_file")))


def _overrides_for_saved_config(
    overrides: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run folder has a compiled config, so of a recipe's settings only the data paths apply.

    Returns the overrides of config keys, and those paths by their settings.
    """
    kept, data_paths = {}, {}
    for key, value in overrides.items():
        if (setting := key.removeprefix("data.")) in _DATA_PATH_SETTINGS:
            data_paths[setting] = value
        elif key in setting_categories() and key not in _ALSO_CONFIG_KEYS:
            raise UsageError(
                "This is a recipe's setting, but a run folder holds a compiled config.",
                where=f"override {key}",
                remedy="Give the recipe and -w CHECKPOINT instead, or name a key of that config.",
            )
        else:
            kept[key] = value
    return kept, data_paths


def _out_folder(out: Path | None, trained: TrainedModel, default_name: str) -> Path:
    if out is not None:
        return on_bucket(out)
    return (trained.folder or Options().run_folder(trained.name)) / default_name
