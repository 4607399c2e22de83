"""How long a whole rehearsal takes, as a ratio to importing torch and torchvision.

Run it from a folder that has the config's data, or that has none, to time synthetic data. It
counts processor time, so set OMP_NUM_THREADS=1.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from resource import struct_rusage
from statistics import median

FASTER_RCNN = "mmdet::faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py"
LONG_SCHEDULE = ("-o", "runner.max_epochs=300", "-o", "lr_config.step=[200,275]")


def measure(*arguments: str, cwd: str | None = None, may_fail: bool = False) -> tuple[float, float]:
    """The seconds and peak GiB of one Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, cwd=cwd)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0 and not may_fail:
        sys.exit(f"Failed: python {' '.join(arguments)}")
    return time.perf_counter() - start, peak_gib(usage)


def processor_seconds(*arguments: str, must_fail: bool) -> float:
    """Of a Python process and its children."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if (status != 0) != must_fail:
        sys.exit(f"Exit status {os.waitstatus_to_exitcode(status)}: python {' '.join(arguments)}")
    return usage.ru_utime + usage.ru_stime


def watched_seconds(config: str, folder: str, saves: int) -> float:
    """The processor time of `--watch`, from its start to the verdict after the last save."""
    file = Path(folder, "watched.py")
    file.write_text(
        text := f"_base_ = {config if '::' in config else str(Path(config).resolve())!r}\n"
    )
    command = [
        sys.executable,
        "-m",
        "odet",
        "train",
        str(file),
        "--debug",
        "--watch",
        "--work-dir",
        folder,
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    waits = (line for line in process.stdout or () if line.startswith("Waiting for a file"))
    for save in range(saves):
        next(waits)
        file.write_text(f"{text}# Save {save}\n")
    next(waits)
    process.terminate()
    usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime


def peak_gib(usage: struct_rusage) -> float:
    return usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=[FASTER_RCNN])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--long", action="store_true", help="also time a 300-epoch schedule")
    parser.add_argument("--watch", action="store_true", help="also time a save under --watch")
    parser.add_argument("--fault", metavar="KEY=VALUE", help="also time it with this override")
    args = parser.parse_args()
    for config in args.configs:
        seconds: dict[str, list[float]] = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            command = ("-m", "odet", "train", config, "--debug", "--work-dir", folder)
            variants = {
                "the import": ("-c", "import torch, torchvision"),
                "a rehearsal": command,
                **({"300 epochs": (*command, *LONG_SCHEDULE)} if args.long else {}),
                **({"with the fault": (*command, "-o", args.fault)} if args.fault else {}),
            }
            for _ in range(args.repeats):  # In turn, so that all meet the same machine.
                for name, arguments in variants.items():
                    seconds[name].append(processor_seconds(*arguments, must_fail="fault" in name))
            if args.watch:
                many, none = (watched_seconds(config, folder, n) for n in (args.repeats, 0))
                seconds["a save under --watch"] = [(many - none) / args.repeats]
        print(config)
        for name, taken in seconds.items():
            ratio = median(taken) / median(seconds["the import"])
            print(f"  {name}: {median(taken):.1f} s, {ratio:.2f} imports")


if __name__ == "__main__":
    main()
