"""How long a whole rehearsal takes, as a ratio to importing torch and torchvision.

Run it from a folder that has the config's data, or that has none, to time stand-ins.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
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


def peak_gib(usage: struct_rusage) -> float:
    return usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=[FASTER_RCNN])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--long", action="store_true", help="also time a 300-epoch schedule")
    args = parser.parse_args()
    for config in args.configs:
        imports, rehearsals, long_ones = [], [], []
        with tempfile.TemporaryDirectory() as folder:
            command = ("-m", "odet", "train", config, "--debug", "--work-dir", folder)
            for _ in range(args.repeats):  # In turn, so that all meet the same machine.
                imports.append(measure("-c", "import torch, torchvision")[0])
                rehearsals.append(measure(*command))
                if args.long:
                    long_ones.append(measure(*command, *LONG_SCHEDULE)[0])
        seconds, memory = zip(*rehearsals, strict=True)
        ratios = [ours / peer for ours, peer in zip(seconds, imports, strict=True)]
        print(
            f"{config}: {median(seconds):.1f} s against {median(imports):.1f} s, "
            f"ratio {median(ratios):.2f} (worst {max(ratios):.2f}), {max(memory):.2f} GiB"
        )
        if long_ones:
            print(f"300 epochs take {median(long_ones) / median(seconds):.2f} times as long.")


if __name__ == "__main__":
    main()
