"""Compare odet with stock MMDetection on compiled operators: losses, detections, checkpoints.

Run it from a folder with COCO-format data in data/coco. For each model, both sides train briefly
with their own script. Each of the two checkpoints is then loaded by both sides, which compute the
losses and detections of one shared batch; and each side resumes the other's run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import odet
from odet.compat.config_files import zoo_folder
from odet.config.dump import config_text
from odet.config.sections import Section

MODELS = [
    "faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py",
    "mask_rcnn/mask_rcnn_r50_fpn_1x_coco.py",
    "retinanet/retinanet_r50_fpn_1x_coco.py",
    "yolox/yolox_tiny_8x8_300e_coco.py",
]
PROBE = Path(__file__).with_name("stock_parity_probe.py")


def run(*command: object) -> None:
    # With more threads, the stock environment's torch 1.13 can hang in a backward pass.
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables)
    if done.returncode != 0:
        sys.exit(done.stdout[-3000:] + done.stderr[-3000:])


def write_short_experiment(model: str, folder: Path) -> Path:
    """The zoo's model and pipelines for one epoch on four small pictures, without downloads."""
    from odet.config.splits import sources
    from odet.rehearsal.shrink import keep_weak_detections, shrink_pictures

    cfg = odet.load_config(f"mmdet::{model}", {"model.backbone.init_cfg": None})
    root = Section.of(cfg)
    coco = json.loads(Path(cfg.data.val.ann_file).read_bytes())
    kept = sorted({record["image_id"] for record in coco["annotations"]})[:4]
    coco["images"] = [image for image in coco["images"] if image["id"] in kept]
    coco["annotations"] = [record for record in coco["annotations"] if record["image_id"] in kept]
    (folder / "four.json").write_text(json.dumps(coco))
    for source in sources(root, "train") + sources(root, "val"):
        source.set("ann_file", str(folder / "four.json"))
        source.set("img_prefix", cfg.data.val.img_prefix)
    shrink_pictures(root, long_side=320)
    keep_weak_detections(root)
    cfg.data.update(samples_per_gpu=2, workers_per_gpu=0, persistent_workers=False)
    cfg.runner.max_epochs, cfg.checkpoint_config.interval = 1, 1
    cfg.evaluation.update(interval=1, save_best="auto")
    (folder / "experiment.py").write_text(config_text(cfg))
    return folder / "experiment.py"


def compare(ours: dict[str, Any], stock: dict[str, Any]) -> str:
    loss_gap = max(
        abs(ours["losses"][name] - value) / max(abs(value), 1e-12)
        for name, value in stock["losses"].items()
    )
    mine, theirs = (np.array(side["detections"]) for side in (ours, stock))
    # Rows are label, box, score and mask area. Order is left aside, since scores can tie.
    gaps = np.abs(theirs[:, None] - mine[None]).max(axis=2).min(axis=1)
    return (
        f"losses within {loss_gap:.1e}; {len(mine)} and {len(theirs)} detections, "
        f"{(gaps < 1e-2).sum()} the same, farthest {gaps.max():.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stock_python", help="the interpreter of the stock environment")
    parser.add_argument("models", nargs="*", default=MODELS)
    args = parser.parse_args()
    odet.setup()
    pythons = {"odet": sys.executable, "stock": args.stock_python}
    trainers = {
        "odet": [sys.executable, "-m", "odet", "train", "--device", "cpu"],
        "stock": [args.stock_python, zoo_folder().parent / "tools" / "train.py"],
    }
    for model in args.models:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            config = write_short_experiment(model, folder)
            for author, reader in (("odet", "stock"), ("stock", "odet")):
                checkpoint = folder / author / "epoch_1.pth"
                run(*trainers[author], config, "--seed", 0, "--work-dir", folder / author)
                for side, python in pythons.items():
                    run(python, PROBE, side, config, checkpoint, folder)
                ours, stock = (
                    json.loads((folder / f"{side}.json").read_text()) for side in pythons
                )
                longer = ("--cfg-options", "runner.max_epochs=2", "--work-dir", folder / "resumed")
                run(*trainers[reader], config, "--resume-from", checkpoint, *longer)
                print(
                    f"{model}, {author}'s checkpoint: {compare(ours, stock)}; {reader} resumed it"
                )


if __name__ == "__main__":
    main()
