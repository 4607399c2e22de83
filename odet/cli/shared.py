"""The arguments that several commands have in common."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from odet.config.files import find_config_file, is_recipe_file
from odet.config.load import parse_assignments
from odet.config.settings import SEEDS
from odet.diagnostics.findings import UsageError
from odet.distributed.launchers import LAUNCHERS, adopt_launcher, rank, ranks_per_node, world_size
from odet.distributed.spawn import follow_launcher, start_ranks
from odet.flags import flags_on
from odet.rehearsal.junit import write_junit
from odet.rehearsal.report import Outcome
from odet.runtime.options import Options, with_recipe_options
from odet.storage.mount import remove_if_there, retry_seconds

DEVICES = "cpu, cuda, cuda:N, mps, npu or npu:N"
_MOST_GIGABYTES = 1000  # More than that was meant as megabytes.


def assignment(text: str) -> str:
    key, equals, _ = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return text


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) not in SEEDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {SEEDS[-1]}")
    return int(text)


def path(text: str) -> Path:
    """As it may be typed on Windows."""
    return Path(text if os.path.lexists(text) else text.replace("\\", "/")).expanduser()


def add_assignments(
    parser: Any, *flags: str, dest: str, help: str, metavar: str = "KEY=VALUE"
) -> None:
    parser.add_argument(
        *flags,
        dest=dest,
        nargs="+",
        action="extend",
        type=assignment,
        default=[],
        metavar=metavar,
        help=help,
    )


def add_images_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--images",
        type=path,
        metavar="FOLDER",
        help="where the images are, if they are not found",
    )


def add_override_arguments(parser: argparse.ArgumentParser, *old_spellings: str) -> None:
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


def add_trained_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(
        parser,
        help="a run folder, a checkpoint, an mmdet:: or hf:// name; or a config, with a checkpoint",
    )
    parser.add_argument(
        "-w",
        "--weights",
        metavar="FILE",
        help="a file, a URL or hf://OWNER/REPOSITORY; default: the run's best checkpoint",
    )


def add_tile_argument(parser: argparse.ArgumentParser) -> None:
    def size(text: str) -> int | tuple[int, int]:
        if not re.fullmatch(r"\d+(x\d+)?", text.lower()):
            raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 640 or 640x480")
        width, times, height = text.lower().partition("x")
        return (positive(width), positive(height)) if times else positive(width)

    parser.add_argument(
        "--tile",
        type=size,
        metavar="SIZE",
        help="detect in overlapping tiles this wide, such as 640; or WIDTHxHEIGHT",
    )


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="the same as --weights")


def weights(args: argparse.Namespace) -> str | None:
    if args.weights and args.checkpoint:
        message = f"{args.checkpoint} is given too."
        raise UsageError(message, where=f"--weights {args.weights}", remedy="Name one checkpoint.")
    return args.weights or args.checkpoint


def add_config_arguments(
    parser: argparse.ArgumentParser,
    *old_spellings: str,
    help: str = "an MMCV .py config, a .yaml recipe, or mmdet::FAMILY/FILE.py",
) -> None:
    parser.add_argument("config", help=help)
    add_override_arguments(parser, *old_spellings)
    parser.add_argument("--pdb", action="store_true", help="open the debugger at a crash")
    parser.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load checkpoints that hold arbitrary objects, which can run code",
    )


def add_junit_argument(group: Any) -> None:
    def xml_file(text: str) -> Path:
        # If its name is forgotten, the config after the flag must not be taken for it.
        if (file := path(text)).suffix.lower() != ".xml" or file.is_dir():
            raise argparse.ArgumentTypeError(f"{text!r} is not the name of an .xml file")
        return file

    group.add_argument(
        "--junit", type=xml_file, metavar="FILE", help="write the verdict as JUnit XML"
    )


def refuse_rehearsal_flags(args: argparse.Namespace, *names: str) -> None:
    """For a real run. `names` are the flags' names in `args`."""
    for name in filter(vars(args).get, names):
        flag = f"--{name.replace('_', '-')}"
        raise UsageError("It is for a rehearsal.", where=flag, remedy="Add --debug.")


def withdraw_junit(file: Path | None) -> None:
    """If the coming rehearsal is interrupted, the last one's verdict must not pass for its own."""
    if file and rank() == 0:
        remove_if_there(file.parent, file.name)


def conclude(outcomes: Sequence[Outcome], junit: Path | None) -> int:
    """The exit status for some rehearsals. Their JUnit file is written, if one is wanted."""
    if junit:
        write_junit(junit, outcomes)
    return int(any(outcome.verdict == "fail" for outcome in outcomes))


def add_device_arguments(parser: argparse.ArgumentParser) -> Any:
    """Returns the group of flags that choose the device."""
    group = parser.add_argument_group("devices")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument("--device", help=f"{DEVICES}; or cuda:N,M for a rank on each")
    choice.add_argument("--gpu-id", type=int, metavar="N", help="which GPU, if there are any")
    choice.add_argument("--gpu-ids", type=int, nargs="+", metavar="N", help="older --gpu-id")
    group.add_argument(
        "--launcher",
        choices=("none", *LAUNCHERS),
        default="none",
        help="what started this rank; only MPI is not recognised without it",
    )
    group.add_argument(
        "--nproc", type=positive, metavar="N", help="start N ranks on this machine, one a device"
    )
    group.add_argument(
        "--local-rank", "--local_rank", type=int, metavar="N", help="passed by older launchers"
    )
    group.add_argument("--odps", action="store_true", help="the same as ODPS=1")
    return choice


def take_environment(args: argparse.Namespace) -> None:
    flags_on()
    retry_seconds()
    if args.odps:
        os.environ["ODPS"] = "1"


def enter_job(args: argparse.Namespace) -> int | None:
    """Refuse what is plainly wrong, before any slow import; then export the job's variables.

    Returns how many ranks to start, if this process is to launch them rather than be one.
    """
    take_environment(args)
    if "weights" not in args:  # A run folder may be behind a link that ODPS has yet to make.
        find_config_file(args.config)
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    if follow_launcher():
        count = None
    else:
        adopt_launcher(None if args.launcher == "none" else args.launcher)
        _adopt_recipes_device(args)
        count = args.nproc or ranks_per_node() or (_gpus_named(args) if world_size() == 1 else None)
    if count is not None and count > 1:
        _require_launchable(count, args)
        return count
    if count == 1:  # Then the node's index is the rank already.
        os.environ.setdefault("LOCAL_RANK", "0")
    args.is_rank = world_size() > 1
    return None


def _adopt_recipes_device(args: argparse.Namespace) -> None:
    has_chosen = args.device or args.gpu_ids or args.gpu_id is not None or args.nproc
    if is_recipe_file(args.config) and not (has_chosen or getattr(args, "debug", False)):
        options = Options(overrides=parse_assignments(args.assignments))
        args.device = with_recipe_options(options, args.config).device


def _gpus_named(args: argparse.Namespace) -> int | None:
    """If there are several."""
    return args.device.count(",") + 1 if "," in (args.device or "") else None


def _require_launchable(count: int, args: argparse.Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        reason, remedy = "torchrun has started the ranks already.", "Use one of the two."
    elif args.pdb:
        reason, remedy = "Several ranks cannot share a debugger.", "Leave out --pdb, or --nproc."
    elif ":" in (args.device or "") and _gpus_named(args) != count:
        reason, remedy = f"They cannot all use {args.device}.", "Name a GPU for each: cuda:0,1."
    else:
        return
    raise UsageError(reason, where=f"--nproc {count}", remedy=remedy)


def launch(count: int, args: argparse.Namespace, *more: str) -> int:
    """Run this same command as `count` ranks, and return its exit status."""
    if args.device != "cpu" and "--device=cpu" not in more and 0 < gpu_count() < count:
        raise UsageError(
            f"Each rank needs a GPU of its own, and this machine has {gpu_count()}.",
            where=f"--nproc {count}",
            remedy="Start fewer, or pass --device cpu.",
        )
    command, *arguments = args.command_line
    return start_ranks(count, [command, *more, *arguments])


def add_gpu_memory_argument(parser: Any) -> None:
    def gigabytes(text: str) -> float:
        if not 0 < (number := float(text.upper().removesuffix("GB"))) < _MOST_GIGABYTES:
            raise argparse.ArgumentTypeError(f"{text} is not a GPU's gigabytes, such as 24")
        return number

    parser.add_argument(
        "--gpu-memory",
        type=gigabytes,
        metavar="GB",
        help="predict whether the real run fits a GPU with this much memory",
    )


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_name(args: argparse.Namespace) -> str | None:
    """`--device`, or the GPU that MMDetection's flags choose. Under a launcher, the rank does."""
    chosen = args.gpu_ids or ([] if args.gpu_id is None else [args.gpu_id])
    require_one_gpu(len(chosen), "--gpu-ids")
    return f"cuda:{chosen[0]}" if chosen and world_size() == 1 and gpu_count() else args.device


def require_one_gpu(count: int, flag: str) -> None:
    if count > 1 and world_size() == 1:
        raise UsageError(
            f"One process drives one GPU, not {count}.",
            where=flag,
            remedy=f"Pass --nproc {count}.",
        )
