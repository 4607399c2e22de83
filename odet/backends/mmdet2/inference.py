"""What inference and `odet test` need of MMDetection 2."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv import Config
from mmcv.cnn import fuse_conv_bn
from mmcv.runner import wrap_fp16_model
from mmdet.datasets.custom import CustomDataset
from torch import nn

from odet.backends.mmdet2.evaluation import evaluation_options
from odet.backends.mmdet2.model import for_batches
from odet.config.extras import extras_of
from odet.config.sections import Section
from odet.diagnostics.findings import UsageError
from odet.engine.model import ModelWrapper


def prepare_for_inference(model: nn.Module, cfg: Config, *, fuse_bn: bool) -> nn.Module:
    if cfg.get("fp16") is not None and not extras_of(Section.of(cfg)).uses_amp:
        wrap_fp16_model(model)
    return fuse_conv_bn(model) if fuse_bn else model


def switch_on_test_time_augmentation(root: Section) -> None:
    raise UsageError(
        "This flag is for MMDetection 3, and the config is for MMDetection 2.",
        where="--tta",
        remedy="Set flip=True or several sizes in the test pipeline's MultiScaleFlipAug.",
    )


def meta_of_weights(classes: Sequence[str], config_text: str) -> dict[str, Any]:
    return {"CLASSES": tuple(classes), "config": config_text}


def inference_steps(pipeline: list[Any]) -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # It advises the change that it makes.
        return for_batches(pipeline)


def file_fields(file: str | None) -> dict[str, Any]:
    if file is None:
        return {"filename": None, "ori_filename": None}
    lists: dict[str, Any] = {"bbox_fields": [], "mask_fields": [], "seg_fields": []}
    return {"img_info": {"filename": file}, "img_prefix": None, **lists}


def image_fields(pixels: np.ndarray) -> dict[str, Any]:
    lists = {"img_fields": ["img"], "bbox_fields": [], "mask_fields": [], "seg_fields": []}
    return {"img": pixels, "img_shape": pixels.shape, "ori_shape": pixels.shape, **lists}


def show_result(
    model: ModelWrapper,
    dataset: Any,
    image: str,
    result: Any,
    *,
    threshold: float,
    in_window: bool,
    seconds: float | None,
    out: Path | None,
) -> None:
    palette = getattr(dataset, "PALETTE", None)
    settings = dict.fromkeys(("bbox_color", "text_color", "mask_color"), palette)
    settings |= {} if seconds is None else {"wait_time": seconds}
    model.module.show_result(
        image, result, score_thr=threshold, show=in_window, out_file=out and str(out), **settings
    )


def write_in_dataset_format(
    cfg: Config, dataset: Any, results: list[Any], options: Mapping[str, Any]
) -> None:
    if getattr(type(dataset), "format_results", None) in (None, CustomDataset.format_results):
        message = f"{type(dataset).__name__} has no result format of its own."
        raise UsageError(message, where="--format-only", remedy="Save the results with --out.")
    dataset.format_results(results, **options)


def evaluate_test_split(
    cfg: Config, dataset: Any, results: list[Any], names: Sequence[str], options: Mapping[str, Any]
) -> dict[str, Any]:
    arguments = {**evaluation_options(cfg.get("evaluation") or {}), **options}
    # It gets no logger, so that MMDetection prints its tables, which the user wants to see.
    return dataset.evaluate(results, **arguments | ({"metric": names} if names else {}))
