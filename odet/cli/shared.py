"""The arguments that `train` and `test` have in common."""

import argparse
import os
from typing import Any

from odet.cluster.launchers import LAUNCHERS, adopt_launcher, world_size
from odet.config.load import find_config_file
from odet.findings import UsageError
from odet.flags import flags_on


def assignment(text: str) -> str:
    key, equals, _ = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return text


def add_assignments(parser: Any, *flags: str, dest: str, help: str) -> None:
    parser.add_argument(
        *flags,
        dest=dest,
        nargs="+",
        action="extend",
        type=assignment,
        default=[],
        metavar="KEY=VALUE",
        help=help,
    )


def add_config_arguments(parser: argparse.ArgumentParser, *old_spellings: str) -> None:
    parser.add_argument("config", help="an MMCV .py config, or mmdet::FAMILY/FILE.py")
    add_assignments(
        parser, "--cfg-options", *old_spellings, dest="assignments", help="override settings"
    )
    parser.add_argument(
        "-o",
        dest="assignments",
        action="append",
        type=assignment,
        metavar="KEY=VALUE",
        help="override one setting, such as a.b.0.c=1; repeatable",
    )
    parser.add_argument("--pdb", action="store_true", help="open the debugger at a crash")
    parser.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load checkpoints that hold arbitrary objects, which can run code",
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> Any:
    """Returns the group of flags that choose the device."""
    group = parser.add_argument_group("devices")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument("--device", help="cpu, cuda or cuda:N")
    choice.add_argument("--gpu-id", type=int, metavar="N", help="which GPU, if there are any")
    choice.add_argument("--gpu-ids", type=int, nargs="+", metavar="N", help="older --gpu-id")
    group.add_argument(
        "--launcher",
        choices=("none", *LAUNCHERS),
        default="none",
        help="what started this rank; torchrun is recognised without it",
    )
    group.add_argument(
        "--local-rank", "--local_rank", type=int, metavar="N", help="passed by older launchers"
    )
    group.add_argument("--odps", action="store_true", help="the same as ODPS=1")
    return choice


def enter_job(args: argparse.Namespace) -> None:
    """Refuse what is plainly wrong, before any slow import; then export the job's variables."""
    flags_on()
    find_config_file(args.config)
    if args.odps:
        os.environ["ODPS"] = "1"
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    if args.launcher != "none":
        adopt_launcher(args.launcher)


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def device_name(args: argparse.Namespace) -> str | None:
    """`--device`, or the GPU that MMDetection's flags choose. Under a launcher, the rank does."""
    chosen = args.gpu_ids or ([] if args.gpu_id is None else [args.gpu_id])
    require_one_gpu(len(chosen), "--gpu-ids")
    return f"cuda:{chosen[0]}" if chosen and world_size() == 1 and has_gpu() else args.device


def require_one_gpu(count: int, flag: str) -> None:
    if count > 1 and world_size() == 1:
        raise UsageError(
            f"One process drives one GPU, not {count}.",
            where=flag,
            remedy=f"Start it with: torchrun --nproc-per-node {count} -m odet ...",
        )
