"""Kill a job again and again, wiping its disk each time, and compare it with an unbroken run."""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from small_runs import CONFIGS, EPOCHS, write_project
from strict_mount import strict_mount

# Where a kill falls: some time after a step, in a save to local disk, or in its copy to the bucket.
MOMENTS = ("step", "step", "save", "upload")
STEPS_PER_EPOCH = 24
RTMDET_EXAMPLE = Path(__file__).resolve().parents[1] / "configs/mmdet3/rtmdet_tiny_bccd.py"
RTMDET = "_base_ = {!r}\ndata_root = {!r}\ndefault_hooks = dict(logger=dict(interval=1))\n"
RTMDET_STEPS = 8 * 26


@dataclass(frozen=True)
class Kill:
    signal: signal.Signals
    moment: str
    after_step: int
    delay: float


def draw_kills(seed: int, count: int, steps: int) -> list[Kill]:
    """Spread over the run, up to the step at which its last fifth begins."""
    draw = random.Random(seed)
    kinds = [(s, m) for m in MOMENTS for s in (signal.SIGKILL, signal.SIGTERM)] * count
    chosen = draw.sample(kinds[:count], count)
    places = sorted(draw.randint(1, steps * 4 // 5) for _ in range(count))
    return [Kill(*kind, step, draw.random() / 2) for kind, step in zip(chosen, places, strict=True)]


class Job:
    """One command, started again and again with the same bucket."""

    def __init__(self, config: Path, arguments: Sequence[str], bucket: Path) -> None:
        self._command = [sys.executable, "-m", "odet", "train", config.name, *arguments]
        self._command += ["--odps", "--device", "cpu", "--deterministic"]
        self._project, self._bucket = config.parent, bucket
        self.folder = bucket / "work_dirs" / config.stem

    def run(self, kill: Kill | None = None) -> tuple[int, str]:
        """On a worker with an empty disk. Returns the exit status and the output."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            disk = Path(name)
            shutil.copytree(self._project, disk / "code", symlinks=True)
            with (output := disk / "output").open("w") as file:
                process = subprocess.Popen(
                    self._command,
                    cwd=disk / "code",
                    env=os.environ | {"ODPS_BUCKET": str(self._bucket), "TMPDIR": name},
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            if kill is not None:
                self._await_moment(kill, process, disk)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, kill.signal)  # Loader workers too, as schedulers do.
            return process.wait(), output.read_text()

    def _await_moment(self, kill: Kill, process: subprocess.Popen[bytes], disk: Path) -> None:
        def until(condition: Callable[[], object]) -> None:
            while process.poll() is None and not condition():
                time.sleep(0.002)

        def step() -> int:
            done = re.findall(r" step (\d+)/", (disk / "output").read_text())
            return int(done[-1]) if done else 0

        def names(folder: Path) -> set[str]:
            return {name for _, _, found in os.walk(folder) for name in found}

        until(lambda: step() >= kill.after_step)
        if kill.moment == "step":
            time.sleep(kill.delay)
        elif kill.moment == "save":
            until(lambda: any(name.endswith(".pth.partial") for name in names(disk)))
        else:
            before = names(self.folder)
            until(lambda: any(name.endswith(".pth") for name in names(self.folder) - before))

    def result(self) -> dict[str, Any]:
        return json.loads((self.folder / "train_result.json").read_bytes())

    def sound_checkpoints(self) -> list[Path]:
        return [file for file in self.folder.glob("*.pth") if zipfile.is_zipfile(file)]


def survive(job: Job, kills: Sequence[Kill]) -> None:
    """Run the job to its end through the kills. Raises if one passes, or a restart starts anew."""
    for kill in [*kills, None]:
        had_checkpoint = bool(job.sound_checkpoints())
        status, output = job.run(kill)
        resumed = re.search(r"Resuming from \S*/(\S+)\.$", output, re.MULTILINE)
        steps = re.findall(r" step (\d+)/", output) or ["-"]
        short = len([*job.folder.glob("*.pth")]) - len(job.sound_checkpoints())
        print(
            f"from {resumed[1] if resumed else 'the start':<28} to step {steps[-1]:>3}  "
            f"{f'{kill.signal.name} ({kill.moment})' if kill else 'unbroken':<17} "
            f"status {status:>3}  short files {short}",
            flush=True,
        )
        expected = (-kill.signal, 128 + kill.signal) if kill else (0,)
        if status not in expected or had_checkpoint != bool(resumed):
            raise RuntimeError(f"The job did not do as it should:\n{output}")


def differences(first: Job, second: Job) -> list[str]:
    """What differs between two finished runs: files, listed models, or any tensor's bits."""
    files = [{file.name for file in job.folder.glob("*.pth")} for job in (first, second)]
    found = sorted(files[0] ^ files[1])
    if first.result()["models"] != second.result()["models"]:
        found.append("train_result.json")
    for name in sorted(files[0] & files[1]):
        one, other = (torch.load(job.folder / name)["state_dict"] for job in (first, second))
        found += [f"{name}: {key}" for key in one if not torch.equal(one[key], other[key])]
        found += [f"{name}: {key} is not finite" for key in one if not one[key].isfinite().all()]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*CONFIGS, "rtmdet"])
    parser.add_argument("--bccd", type=Path, help="the folder of the data that rtmdet takes")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mount", action="store_true", help="use a strict rclone mount")
    args = parser.parse_args()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in ("project", "unbroken", "broken"):
            (root / name).mkdir()
        write_project(root / "project", training_images=2 * STEPS_PER_EPOCH * args.nproc)
        bucket = root / "broken"
        if args.mount:
            bucket = stack.enter_context(strict_mount(root / "backing", bucket))
        config, arguments = root / "project" / f"{args.model}.py", ["--nproc", str(args.nproc)]
        steps = EPOCHS * STEPS_PER_EPOCH
        if args.model == "rtmdet":
            config.write_text(RTMDET.format(str(RTMDET_EXAMPLE), str(args.bccd.absolute())))
            steps = RTMDET_STEPS // args.nproc
        survive(unbroken := Job(config, arguments, root / "unbroken"), [])
        # Timed saves give the kills that aim at a save enough to aim at.
        broken = Job(config, [*arguments, "-o", "checkpoint_minutes=0.05"], bucket)
        survive(broken, draw_kills(args.seed, args.kills, steps))
        found = differences(unbroken, broken)
        print("The best model:", broken.result()["models"].get("best"))
    print(f"Differences from the unbroken run: {len(found)}", *found[:10], sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
