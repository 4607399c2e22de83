"""Compare odet's training with stock MMDetection's, on one config of each family of the zoo.

It compares the optimizer's groups, the statistics of the initial weights, the learning rate over
the whole schedule, and the weights after three steps. The steps start from the same weights, and
take the same batches of small synthetic images. It needs no data.
"""

import argparse
import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import training_parity_probe as probe
from zoo import representatives

import odet
from odet.config.dump import config_text
from odet.config.sections import Section
from odet.config.splits import used_splits
from odet.rehearsal.processes import import_all

_TARGET = 1e-4
_LEAST_VALUES = 1000  # The statistics of a smaller tensor are mostly chance.


def run_odet(name: str, side: int, folder: Path) -> None:
    """Write the shrunk config, the batches and the first weights, and then odet's outcome."""
    from odet.backends.mmdet2.build import build_runner
    from odet.backends.mmdet2.datasets import build_datasets
    from odet.rehearsal.collector import FindingCollector
    from odet.rehearsal.data import choose_data
    from odet.rehearsal.omissions import fit_frozen_norms, skip_absent_weights
    from odet.rehearsal.shrink import Scale, shrink
    from odet.runtime.options import Options
    from odet.runtime.session import process_settings

    cpu, collector = torch.device("cpu"), FindingCollector({}, stops_at_first_crash=True)
    settings = {"seed": 0, "work_dir": str(folder), "no_validate": True, "log_config": None}
    root = Section.of(cfg := odet.load_config(name, settings | {"checkpoint_config": None}))
    with process_settings(cfg, cpu, Options(), download=False):
        choose_data(root, used_splits(cfg), folder, collector)
        shrink(root, Scale(side), cpu, [])
        skip_absent_weights(root, collector)
        root.drop("custom_hooks")
        for section in root.walk("model"):
            if "SyncBN" in str(section.get("type")):
                section.set("type", "BN")
        (folder / "config.py").write_text(config_text(cfg))
        runner = build_runner(cfg, build_datasets(cfg), cpu)
        model, loader = runner.model.module, runner.train_loader
        outcome = probe.describe_start(runner, model)
        batches = [runner.model.unpack(loader.batch_at(step)) for step in range(probe.STEPS)]
        torch.save(probe.pack(batches), folder / "batches.pth")
        handles = fit_frozen_norms(model)  # Random weights would give losses that overflow.
        model.train()
        with torch.no_grad():
            model.train_step(probe.unpack(probe.pack(batches[0])), None)
        for handle in handles:
            handle.remove()
        torch.save(model.state_dict(), folder / "start.pth")
        runner = build_runner(cfg, build_datasets(cfg), cpu)  # The trial step has counted in it.
        runner.train_loader.batch_source = lambda: iter(batches)
        runner.train_loader.steps_per_epoch = probe.STEPS_PER_EPOCH
        probe.train(runner, runner.model.module, runner.run_workflow, folder, "odet", outcome)


def largest_gap(one: dict[str, Any], other: dict[str, Any]) -> float:
    gaps = [(one[name] - other[name]).abs().max() for name in one if one[name].numel()]
    return float(torch.stack(gaps).max())


def rounding_gap(folder: Path, run_stock: Callable[[Path], None]) -> float:
    """How far stock ends from itself, if the last bit of its first weights is changed."""
    start, first = (torch.load(folder / f"{name}.pth") for name in ("start", "stock"))
    for name in first:
        start[name] = start[name] * (1 + torch.finfo().eps * torch.randn_like(start[name]).sign())
    torch.save(start, folder / "start.pth")
    run_stock(folder)
    return largest_gap(first, torch.load(folder / "stock.pth"))


def compare(folder: Path) -> dict[str, Any]:
    ours, stock = (json.loads((folder / f"{side}.json").read_text()) for side in ("odet", "stock"))
    start, mine, theirs = (torch.load(folder / f"{n}.pth") for n in ("start", "odet", "stock"))

    def is_alike(count: int, mean: float, spread: float, other: list[float]) -> bool:
        room = 6 * max(spread, other[2]) * (2 / count) ** 0.5 + 1e-6  # Six standard errors.
        is_constant = count > 1 and not spread
        return (count < _LEAST_VALUES and not is_constant) or (
            abs(mean - other[1]) <= room and abs(spread - other[2]) <= room
        )

    statistics = ours["statistics"].items()
    return {
        "same_groups": ours["groups"] == stock["groups"],
        "same_schedule": ours["schedule"] == stock["schedule"],
        "odd_start": [n for n, own in statistics if not is_alike(*own, stock["statistics"][n])],  # type: ignore[call-arg]
        "gap": largest_gap(mine, theirs),
        "moved": largest_gap(theirs, start),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stock_python", help="the interpreter of the stock environment")
    parser.add_argument("configs", nargs="*", help="default: one of each family")
    parser.add_argument("--side", type=int, default=128, help="stock's DCN needs larger images")
    parser.add_argument("--out", type=Path, default=Path("training_parity.jsonl"))
    args = parser.parse_intermixed_args()
    args.out.touch()
    done = {json.loads(line)["config"] for line in args.out.read_text().splitlines()}
    import_all()
    logging.disable(logging.WARNING)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with subprocess.Popen(
        [args.stock_python, probe.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment | {"OMP_NUM_THREADS": "1"},  # With more, torch 1.13 can hang.
    ) as stock:

        def run_stock(folder: Path) -> None:
            assert stock.stdout is not None
            print(folder, file=stock.stdin, flush=True)
            stock.stdout.readline()

        for name in (one for one in args.configs or sorted(representatives()) if one not in done):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                probe.apart(run_odet, name, args.side, folder, error_file=folder / "odet.error")
                if not (folder / "odet.error").exists():
                    run_stock(folder)
                errors = {file.name: file.read_text() for file in folder.glob("*.error")}
                figures: dict[str, Any] = errors or compare(folder)
                if figures.get("gap", 0) > _TARGET:
                    figures["rounding_gap"] = rounding_gap(folder, run_stock)
                row = json.dumps({"config": name, "side": args.side, **figures})
            with args.out.open("a") as file:
                print(row, file=file)
            print(row, flush=True)


if __name__ == "__main__":
    main()
