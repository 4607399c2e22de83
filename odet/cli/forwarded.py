"""Take `odet train`'s flags on another command, and keep them as words to pass on."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from odet.cli import train
from odet.cluster.submit.credentials import holds_key, secrets_in_use
from odet.findings import UsageError

_PATH_FLAGS = ("--work-dir", "--resume-from")
_REFUSED = {
    "--overwrite": "Every restart would wipe the run. Choose a new --work-dir.",
    "--pdb": "A job has no terminal. Use it with `odet train --debug`.",
    "--overfit": "Use it with `odet train --debug`.",
    "--odps": "Leave it out: every job gets it.",
    **dict.fromkeys(
        ("--gpus", "--gpu-id", "--gpu-ids", "--nproc", "--world-size"),
        "Give the job's size with --workers and --gpus-per-worker.",
    ),
    **dict.fromkeys(("--launcher", "--local-rank"), "Leave it out: the platform sets the ranks."),
}


class _Forward(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        flag = self.option_strings[0]
        if flag in _PATH_FLAGS:  # A worker runs Linux.
            values = values.replace("\\", "/")
        if not isinstance(values, str):
            words = [flag, *values]
        else:
            words = [f"{flag}={values}"] if values.startswith("-") else [flag, values]
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), *words])


def _train_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="odet submit", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False
    )
    train.add_arguments(parser)
    return parser


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    """Their words gather in `train_flags`, in the order given."""
    for action in _train_parser()._actions:
        if action.option_strings:
            parser.add_argument(
                *action.option_strings,
                action=_Forward,
                nargs=action.nargs,
                dest="train_flags",
                default=[],
                help=argparse.SUPPRESS,
            )


def parse_for_job(words: Sequence[str]) -> argparse.Namespace:
    """Parse `odet train`'s arguments, and refuse those that make no sense in a job."""
    if holds_key(os.fsencode(" ".join(words)), secrets_in_use()):
        raise UsageError(
            "One of them holds a key, which would reach the archive and the job's log.",
            where="arguments",
            remedy="Leave it out. The job reaches its bucket through the role in --bucket.",
        )
    for flag in (word.partition("=")[0] for word in words):
        if flag in _REFUSED:
            raise UsageError("A submitted job cannot take it.", where=flag, remedy=_REFUSED[flag])
    args = _train_parser().parse_args(words)
    if args.device not in (None, "cpu"):
        raise UsageError(
            "In a job, each rank takes its own GPU.",
            where=f"--device {args.device}",
            remedy="Leave it out, or pass --device cpu for a job without GPUs.",
        )
    return args
