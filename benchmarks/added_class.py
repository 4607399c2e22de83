"""Start from a BCCD run with its classes reordered and one added, and evaluate before any step."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch

import odet

ADDED = "Debris"


def class_aps(run: Path, data: Path, classes: list[str]) -> dict[str, float]:
    """Each class's AP50 on `val`, in a run that has loaded its weights and not taken a step."""
    from mmdet.core import eval_map

    from odet.backends.mmdet2.build import build_runner
    from odet.backends.mmdet2.datasets import build_datasets
    from odet.engine.initial_weights import load_initial_weights

    recipe = odet.TrainingConfig.from_yaml(Path(__file__).parents[1] / "configs/bccd_gfl.yaml")
    recipe.dataset_dir, recipe.output_dir = str(data), str(data / "run")
    recipe.pretrained, recipe.classes = str(run), classes
    datasets = build_datasets(cfg := odet.load_config(recipe))
    runner = build_runner(cfg, datasets, torch.device("cpu"))
    load_initial_weights(runner, cfg)
    runner.evaluation_hook.measure(runner)
    val = runner.evaluation_hook.dataloader.dataset
    truth = [val.get_ann_info(index) for index in range(len(val))]
    _, by_class = eval_map(runner.evaluation_hook.latest_results, truth, logger="silent", nproc=1)
    return {name: float(one["ap"]) for name, one in zip(classes, by_class, strict=True)}


def add_a_class(data: Path) -> None:
    """Rename a box in each of ten training images, which leaves `val` as it is."""
    for name in (data / "ImageSets/Main/train.txt").read_text().split()[:10]:
        file = data / "Annotations" / f"{name}.xml"
        file.write_text(file.read_text().replace(">RBC<", f">{ADDED}<", 1))


def main(run: str, bccd: str) -> None:
    """`run` is a run of configs/bccd_gfl.yaml."""
    odet.setup()
    labels = Path(run, "label_dict.txt").read_text().splitlines()
    first, second, third = old = [line.partition(" ")[2] for line in labels]
    with tempfile.TemporaryDirectory() as scratch:
        data = shutil.copytree(bccd, Path(scratch, "bccd"), copy_function=shutil.copyfile)
        before = class_aps(Path(run), data, old)
        add_a_class(data)
        after = class_aps(Path(run), data, [third, ADDED, first, second])
    for name in old:
        print(f"{name}: {before[name]:.4f} as trained, {after[name]:.4f} carried over")


if __name__ == "__main__":
    main(*sys.argv[1:])
