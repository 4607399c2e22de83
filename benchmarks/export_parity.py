"""Export trained models, and compare each graph with torch on all of its validation images.

Given a run folder, it exports that run's model. Given a dataset with masks and --classes, it first
trains six model families briefly.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2

import odet
from odet.cli import main as odet_main

RESNET_18 = {"model.backbone.depth": 18, "model.neck.in_channels": [64, 128, 256, 512]}
FEWER_ROIS = {"model.train_cfg.rcnn.sampler.num": 32, "model.test_cfg.rpn.max_per_img": 200}
FAMILIES: dict[str, dict[str, Any]] = {
    "retinanet/retinanet_r50_fpn_1x_coco.py": RESNET_18,
    "fcos/fcos_r50_caffe_fpn_gn-head_1x_coco.py": RESNET_18,
    "atss/atss_r50_fpn_1x_coco.py": RESNET_18,
    "yolox/yolox_tiny_8x8_300e_coco.py": {"model.test_cfg.score_thr": 1e-4},
    "faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py": RESNET_18 | FEWER_ROIS,
    "mask_rcnn/mask_rcnn_r50_fpn_1x_coco.py": RESNET_18 | FEWER_ROIS,
}


def train_families(data: Path, classes: list[str], scratch: Path) -> Iterator[Path]:
    for name, overrides in FAMILIES.items():
        recipe = odet.TrainingConfig(
            model=f"mmdet::{name}",
            dataset_dir=str(data),
            classes=classes,
            image_size=256,
            pretrained_backbone=False,
            epoch_num=3,
            batch_size=2,
            optimizer={"name": "AdamW", "lr": 2e-4},
            ema_decay=0,
            eval_strategy="no",
            seed=0,
            overrides=overrides,
        )
        yield odet.train(recipe, work_dir=scratch / name.partition("/")[0], device="cpu")


def compare(run: Path, scratch: Path) -> str:
    import torch

    from odet.backends.mmdet2.datasets import build_evaluation_split
    from odet.backends.mmdet2.evaluation import evaluation_options
    from odet.backends.mmdet2.onnx import describe_preprocessing
    from odet.backends.mmdet2.samples import as_result
    from odet.config.sections import Section
    from odet.data.built_datasets import images_of
    from odet.engine.inference import Predictor, build_trained_model
    from odet.inference.onnx_parity import OnnxModel, Parity
    from odet.inference.trained import TrainedModel
    from odet.storage.checkpoints import Checkpoint

    if odet_main(["export", str(run), "--out", str(scratch)]):
        return f"{run.name}: refused"
    source = TrainedModel.find(run, None)
    root = Section.of(cfg := odet.load_config(source.config))
    model = build_trained_model(cfg, Checkpoint.read(source.weights), torch.device("cpu"))
    exported = OnnxModel(scratch / "model.onnx", describe_preprocessing(root, model.module))
    dataset, parity, pairs = build_evaluation_split(cfg, "val"), Parity(), []
    files = [file for file, _ in images_of(dataset)]
    for image, expected in Predictor(root, model).run(files, 1, print):
        pixels: Any = cv2.imread(str(image.source))
        parity.add(expected, actual := exported.detect([pixels])[0], pixels.shape)
        pairs.append(
            [as_result(one, len(dataset.CLASSES), dataset, 0) for one in (expected, actual)]
        )
    metric = "mAP" if evaluation_options(cfg.evaluation).get("metric") == "mAP" else "bbox"
    key = "mAP" if metric == "mAP" else "bbox_mAP"
    values = [
        dataset.evaluate([*side], metric, "silent").get(key) for side in zip(*pairs, strict=True)
    ]
    return f"{run.name}: {parity}, {key} {values[0]} in torch and {values[1]} in onnxruntime"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--classes", nargs="+", help="the class names, if the folder is a dataset")
    args = parser.parse_args()
    odet.setup()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        runs = train_families(args.folder, args.classes, scratch) if args.classes else [args.folder]
        print(*[compare(run, scratch) for run in runs], sep="\n")


if __name__ == "__main__":
    main()
