"""What inference and `odet test` need of MMDetection 3."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import mmcv
import numpy as np
from mmcv.cnn import fuse_conv_bn
from mmdet.visualization import DetLocalVisualizer
from mmengine.runner import autocast
from torch import nn

from odet.backends.mmdet3.augmentation import merging_augmentations
from odet.backends.mmdet3.evaluation import evaluate_results
from odet.config.components import has_role
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.config.splits import metrics
from odet.data.built_datasets import built_sources, places_of
from odet.diagnostics.findings import OdetError
from odet.engine.model import ModelWrapper
from odet.framework import Config

_SECONDS_SHOWN = 2


def prepare_for_inference(model: Any, cfg: Config, *, fuse_bn: bool) -> nn.Module:
    root = Section.of(cfg)
    if fuse_bn:
        model = fuse_conv_bn(_with_own_convolutions(model))
    if root.get("test_cfg.fp16"):
        model.test_step = autocast()(model.test_step)
    return merging_augmentations(model, root)


def _with_own_convolutions(model: nn.Module) -> nn.Module:
    """RTMDet's levels share their convolutions, and each has another BN to fold into them."""
    seen = set[nn.Module]()
    for part in list(model.modules()):
        for name, layer in part.named_children():
            if isinstance(layer, nn.Conv2d) and layer in seen:
                setattr(part, name, deepcopy(layer))
            seen.add(layer)
    return model


def meta_of_weights(classes: Sequence[str], config_text: str) -> dict[str, Any]:
    return {"dataset_meta": {"classes": tuple(classes)}, "cfg": config_text}


def inference_steps(pipeline: list[Any]) -> list[Any]:
    return [step for step in pipeline if not has_role(step, "annotation loader")]


def largest_test_batch(wanted: int) -> int:
    return wanted


def file_fields(file: str | None) -> dict[str, Any]:
    return {"img_path": file, "img_id": 0}


def image_fields(pixels: np.ndarray) -> dict[str, Any]:
    return {"img": pixels, "img_shape": pixels.shape[:2], "ori_shape": pixels.shape[:2]}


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
    visualizer = DetLocalVisualizer.get_instance("odet")
    visualizer.dataset_meta = {"palette": None, **dataset.metainfo}
    visualizer.add_datasample(
        Path(image).name,
        mmcv.imread(image, channel_order="rgb"),
        result,
        draw_gt=False,
        show=in_window,
        wait_time=_SECONDS_SHOWN if seconds is None else seconds,
        out_file=out and str(out),
        pred_score_thr=threshold,
    )


def write_in_dataset_format(
    cfg: Config, dataset: Any, results: list[Any], options: Mapping[str, Any]
) -> None:
    evaluate_test_split(cfg, dataset, results, (), {"format_only": True, **options})


def evaluate_test_split(
    cfg: Config, dataset: Any, results: list[Any], names: Sequence[str], options: Mapping[str, Any]
) -> dict[str, Any]:
    root, key = Section(plain(Section.of(cfg).values)), keys().metrics("test")
    if not metrics(root, "test"):
        remedy = "Add it, or save the results with --out."
        raise OdetError("The config has no metric.", code="bad-config", where=key, remedy=remedy)
    for metric in metrics(root, "test"):
        metric.values.update(options)
        if names:
            metric.set("metric", names[0] if len(names) == 1 else list(names))
    if not all(metric.get("ann_file") for metric in metrics(root, "test")):
        results = _with_annotations(results, dataset)
    return evaluate_results(root.get(key), dataset, results)


def _with_annotations(results: list[Any], dataset: Any) -> list[Any]:
    """A COCO metric with no file reads them from the results. Joined datasets may repeat ids."""
    is_joined = len(list(built_sources(dataset))) > 1
    annotated = []
    for number, (result, (source, index)) in enumerate(
        zip(results, places_of(dataset), strict=True)
    ):
        instances = source.get_data_info(index).get("instances", [])
        annotated.append(
            {"instances": instances, **result} | ({"img_id": number} if is_joined else {})
        )
    return annotated
