"""Signal a run at random moments, again and again, and compare it with an unbroken one.

Unlike kills.py, it aims at no moment, and takes a very small model. Each start is forked from one
process that has the imports, so that hundreds of kills take minutes.
"""

import argparse
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from small_runs import write_project
from strict_mount import strict_mount

from odet.cli import main as odet_main
from odet.rehearsal.processes import import_all

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SECONDS_TO_STOP = 60
_SMALL = """
_base_ = "yolox.py"
model = dict(
    backbone=dict(deepen_factor=0.1, widen_factor=0.0625),
    neck=dict(in_channels=[16, 32, 64], out_channels=8),
    bbox_head=dict(in_channels=8, feat_channels=8),
)
data = dict(workers_per_gpu=1)
checkpoint_minutes = 0.005
"""


def start(project: Path, place: Path, ranks: int, *, is_bucket: bool) -> list[int]:
    """Start the ranks as a launcher would, each with an empty disk and its own process group."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    shutil.rmtree(disk := project.with_name("disk"), ignore_errors=True)
    shutil.copytree(project, disk)
    flags = ["--odps"] if is_bucket else ["--auto-resume", "--work-dir", f"{place}/work_dirs/small"]
    children = []
    for rank in range(ranks):
        if child := os.fork():
            with suppress(OSError):
                os.setpgid(child, child)
            children.append(child)
            continue
        status = 1
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.chdir(disk)
            output = os.open(f"../output{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(output, 1)
            os.dup2(output, 2)
            tempfile.tempdir = None
            os.environ.update(ODPS_BUCKET=str(place), TMPDIR=str(disk))
            if ranks > 1:
                os.environ.update(meeting, RANK=str(rank), WORLD_SIZE=str(ranks))
            status = odet_main(["train", "small.py", "--device", "cpu", "--deterministic", *flags])
        except KeyboardInterrupt:
            status = 128 + signal.SIGINT
        finally:
            os._exit(status)
    return children


def statuses(children: list[int], seconds: float) -> list[int] | None:
    """None if any is still running after that long."""
    deadline, flags = time.monotonic() + seconds, os.WEXITED | os.WNOHANG | os.WNOWAIT
    while not all(os.waitid(os.P_PID, child, flags) for child in children):
        if time.monotonic() > deadline:
            return None
        time.sleep(0.01)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def send(children: list[int], number: int) -> None:
    for child in children:
        with suppress(ProcessLookupError):
            os.killpg(child, number)


def final_weights(place: Path) -> dict[str, torch.Tensor]:
    return torch.load(place / "work_dirs/small/epoch_6.pth")["state_dict"]


def survive(root: Path, place: Path, kills: int, ranks: int, seed: int, *, is_bucket: bool) -> int:
    """Returns the number of faults. A run that ends is compared, and another one begins."""
    project, draws, counts = root / "project", random.Random(seed), Counter[str]()
    started = time.monotonic()
    statuses(start(project, root / "unbroken", ranks, is_bucket=False), 600)
    latest, expected = (time.monotonic() - started) * 0.6, final_weights(root / "unbroken")
    while True:
        children = start(project, place, ranks, is_bucket=is_bucket)
        is_last = sum(counts[number.name] for number in SIGNALS) >= kills
        allowed = {0}
        if (ended := statuses(children, 600 if is_last else draws.uniform(0, latest))) is None:
            send(children, number := draws.choice(SIGNALS))
            counts[number.name] += 1
            # A rank that gets its signal a moment later may have lost its partner by then.
            allowed |= {-number, 128 + number, 128 + signal.SIGTERM}
            ended = statuses(children, _SECONDS_TO_STOP)
            if ended and -number in ended:
                allowed.add(1)  # It reports that loss, if the partner had no time to tell it.
        if ended is None or not set(ended) <= allowed:
            counts["faults"] += 1
            print(f"Status {ended}, and not {allowed}:", (root / "output0").read_text()[-600:])
            send(children, signal.SIGKILL)
            ended = ended or statuses(children, _SECONDS_TO_STOP)
        if ended == [0] * ranks:
            weights = final_weights(place)
            counts["runs"] += 1
            counts["faults"] += not all(torch.equal(weights[n], expected[n]) for n in expected)
            shutil.rmtree(place / "work_dirs")
        if is_last:
            print(dict(counts), flush=True)
            return counts["faults"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mount", action="store_true", help="use a strict rclone mount")
    args = parser.parse_args()
    import_all()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (root / "project").mkdir()
        write_project(root / "project", training_images=6 * args.ranks)
        (root / "project/small.py").write_text(_SMALL)
        place = root / "broken"
        if args.mount:
            stack.enter_context(strict_mount(root / "backing", place))
        faults = survive(root, place, args.kills, args.ranks, args.seed, is_bucket=args.mount)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
