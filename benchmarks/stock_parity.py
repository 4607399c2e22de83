"""Compare odet with stock MMDetection on compiled operators: losses, detections and speed.

Run it from a folder with COCO-format data in data/coco. Both sides load the same random weights,
and compute the losses and detections of one shared batch. With --exchange, each side instead trains
briefly with its own script; both are compared on each checkpoint, and each resumes the other's run.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import odet
from odet.config.dump import config_text
from odet.config.files import ZOO_PREFIXES, zoo_folder
from odet.config.keys import keys
from odet.config.sections import Section
from odet.framework import framework
from odet.project.generation import GENERATIONS, generation

MODELS = [
    "dcn/faster_rcnn_r50_fpn_dconv_c3-c5_1x_coco.py",
    "dcnv2/faster_rcnn_r50_fpn_mdconv_c3-c5_1x_coco.py",
    "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
    "faster_rcnn/faster_rcnn_r50_fpn_soft_nms_1x_coco.py",
    "mask_rcnn/mask_rcnn_r50_fpn_1x_coco.py",
    "pisa/pisa_faster_rcnn_r50_fpn_1x_coco.py",
    "point_rend/point_rend_r50_caffe_fpn_mstrain_1x_coco.py",
    "retinanet/retinanet_r50_fpn_1x_coco.py",
    "vfnet/vfnet_r50_fpn_1x_coco.py",
    "yolox/yolox_tiny_8x8_300e_coco.py",
]
MODELS_3 = [
    "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
    "dino/dino-4scale_r50_8xb2-12e_coco.py",
    "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
    "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
    "vfnet/vfnet_r50_fpn_1x_coco.py",
]
# conda-forge has MMCV 2.2, which MMDetection 3.3 refuses by its number.
AS_SCRIPT = """
import mmcv, runpy, sys
mmcv.__version__ = min(mmcv.__version__, "2.1.0")
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
PROBE = Path(__file__).with_name("stock_parity_probe.py")


def run(*command: object) -> str:
    # With more threads, the stock environment's torch 1.13 can hang in a backward pass.
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables)
    if done.returncode != 0:
        sys.exit(done.stdout[-3000:] + done.stderr[-3000:])
    return done.stdout


def write_short_experiment(model: str, folder: Path, long_side: int) -> Path:
    """The zoo's model and pipelines for one epoch on four small images, without downloads."""
    from odet.config.splits import metrics, path_in, sources
    from odet.rehearsal.shrink import keep_weak_detections, shrink_images

    cfg = odet.load_config(ZOO_PREFIXES[generation()] + model, {"model.backbone.init_cfg": None})
    root = Section.of(cfg)
    val, images = sources(root, "val")[0], keys().image_folders[0]
    coco = json.loads(path_in(val, "ann_file").read_bytes())
    kept = sorted({record["image_id"] for record in coco["annotations"]})[:4]
    coco["images"] = [image for image in coco["images"] if image["id"] in kept]
    coco["annotations"] = [record for record in coco["annotations"] if record["image_id"] in kept]
    (folder / "four.json").write_text(json.dumps(coco))
    for source in sources(root, "train") + sources(root, "val"):
        source.set("ann_file", str(folder / "four.json"))
        source.set(images, val.get(images))
    for metric in (one for one in metrics(root) if one.get("ann_file")):
        metric.set("ann_file", str(folder / "four.json"))
    shrink_images(root, long_side)
    keep_weak_detections(root)
    named = keys()
    settings = {
        named.batch_size: 2,
        named.workers: 0,
        named.persistent_workers: False,
        f"{named.length}.max_epochs": 1,
        f"{named.checkpoint}.interval": 1,
        f"{named.evaluation_schedule}.{named.evaluation_interval}": 1,
        f"{named.best}.save_best": "auto",
    }
    for key, value in settings.items():
        root.set(key, value)
    (folder / "experiment.py").write_text(config_text(cfg))
    return folder / "experiment.py"


def write_random_weights(config: Path, file: Path) -> None:
    """None stays 0: that would switch residual branches off, and offsets with them."""
    import torch

    logging.disable(logging.INFO)  # Three lines a parameter.
    torch.manual_seed(0)
    weights = framework().build_model(odet.load_config(config), for_training=True).state_dict()
    for name, tensor in weights.items():
        if name.endswith("weight") and not tensor.any():
            tensor.normal_(std=0.1 if tensor.ndim == 1 else 0.01)
    torch.save({"state_dict": weights}, file)


def compare(pythons: dict[str, str], config: Path, checkpoint: Path) -> str:
    for side, python in pythons.items():
        run(python, PROBE, side, generation(), config, checkpoint, config.parent)
    ours, stock = (json.loads(config.with_name(f"{side}.json").read_text()) for side in pythons)
    times = (
        f"{work} {ours['seconds'][work] / time:.2f}" for work, time in stock["seconds"].items()
    )
    loss_gap = max(
        abs(ours["losses"][name] - value) / max(abs(value), 1e-12)
        for name, value in stock["losses"].items()
    )
    mine, theirs = (np.array(side["detections"]) for side in (ours, stock))
    # Rows are label, box, score and mask area. Order is left aside, since scores can tie.
    gaps = np.abs(theirs[:, None] - mine[None]).max(axis=2).min(axis=1)
    return (
        f"losses within {loss_gap:.1e}; {len(mine)} and {len(theirs)} detections, "
        f"{(gaps < 1e-2).sum()} the same, farthest {gaps.max():.1e}; time of {', '.join(times)}"
    )


def exchange(pythons: dict[str, str], config: Path) -> Iterator[str]:
    trainers: dict[str, list[object]] = {
        "odet": [pythons["odet"], "-m", "odet", "train", "--device", "cpu"],
        "stock": [pythons["stock"], "-c", AS_SCRIPT, zoo_folder().parent / "tools" / "train.py"],
    }
    seed = ("--seed", 0) if generation() == 2 else ()
    for author, reader in (("odet", "stock"), ("stock", "odet")):
        checkpoint = config.with_name(author) / "epoch_1.pth"
        run(*trainers[author], config, *seed, "--work-dir", checkpoint.parent)
        longer = ("--cfg-options", f"{keys().length}.max_epochs=2")
        resumes = ("--resume-from" if generation() == 2 else "--resume", checkpoint)
        run(*trainers[reader], config, *resumes, *longer, "--work-dir", config.with_name("resumed"))
        yield f"{author}'s, which {reader} resumed: {compare(pythons, config, checkpoint)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stock_python", help="the interpreter of the stock environment")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--generation", type=int, choices=GENERATIONS, default=2)
    parser.add_argument("--exchange", action="store_true", help="train, and swap checkpoints")
    parser.add_argument("--side", type=int, default=320, help="DINO needs larger images")
    args = parser.parse_intermixed_args()
    odet.setup(args.generation)
    pythons = {"odet": sys.executable, "stock": args.stock_python}
    for model in args.models or (MODELS_3 if args.generation == 3 else MODELS):
        with tempfile.TemporaryDirectory() as folder:
            config = write_short_experiment(model, Path(folder), args.side)
            if args.exchange:
                print(model, *exchange(pythons, config), sep="\n  ", flush=True)
            else:
                write_random_weights(config, weights := Path(folder, "random.pth"))
                print(f"{model}: {compare(pythons, config, weights)}", flush=True)


if __name__ == "__main__":
    main()
