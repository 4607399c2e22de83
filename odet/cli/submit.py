"""`odet submit`: pack the project, rehearse its config, and start the job on PAI."""

import argparse
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from odet.cli import shared, train
from odet.config.files import find_config_file
from odet.config.load import parse_assignments
from odet.config.sections import Section
from odet.config.settings import default_work_dir
from odet.diagnostics.findings import Finding, OdetError, UsageError, some_of
from odet.flags import environment_restored, flags_on
from odet.reporting.terminal import say, show_finding
from odet.runtime.loading import config_name, diagnosed, find_and_set_up
from odet.runtime.options import Options, with_recipe_options
from odet.submit import needs, pai
from odet.submit.archive import Archive, pack
from odet.submit.credentials import holds_key, redacted, secrets_in_use
from odet.submit.job_entry import LIBRARY

SUMMARY = "Rehearse a config, pack the project, and train it on PAI."

_PATH_FLAGS = ("--work-dir", "--resume-from")
_REFUSED = {
    "--overwrite": "Every restart would delete the run. Choose a new --work-dir.",
    "--pdb": "A job has no terminal. Use it with `odet train --debug`.",
    **dict.fromkeys(
        ("--overfit", "--gpu-memory", "--no-virtual-gpu", "--watch", "--junit"),
        "Use it with `odet train --debug`.",
    ),
    "--odps": "Leave it out: every job gets it.",
    **dict.fromkeys(
        ("--gpus", "--gpu-id", "--gpu-ids", "--nproc", "--world-size"),
        "Give the job's size with --workers and --gpus-per-worker.",
    ),
    **dict.fromkeys(("--launcher", "--local-rank"), "Leave it out: the platform sets the ranks."),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Flags of `odet train`, such as -o, --seed and --work-dir, go to the job."
    parser.add_argument("config", help="a config below the working directory, or mmdet::...")
    parser.add_argument(
        "--image",
        required=True,
        metavar="[PROJECT/]NAME",
        help="the PAI algorithm whose image has Python 3.11 or later and odet's dependencies",
    )
    parser.add_argument("--bucket", required=True, metavar="URL", help=pai.BUCKET_FORM)
    parser.add_argument(
        "--workers", type=shared.positive, default=1, metavar="N", help="default: 1"
    )
    parser.add_argument("--gpus-per-worker", type=shared.positive, metavar="N", help="default: 1")
    for flag, unit in (("--cores-per-worker", "N"), ("--memory-per-worker", "GB")):
        parser.add_argument(flag, type=shared.positive, metavar=unit, help="default: PAI's")
    parser.add_argument("--no-rehearsal", action="store_true", help="submit without rehearsing")
    parser.add_argument("--dry-run", action="store_true", help="print the request; send nothing")
    add_train_flags(parser)


def run(args: argparse.Namespace) -> int:
    # This process is not part of a job, even if its shell has a job's variables.
    for name in ("ODPS", "RANK", "WORLD_SIZE", "SLURM_PROCID"):
        os.environ.pop(name, None)
    try:
        return _submit(args)
    except OdetError as error:  # A faulty config's text is quoted, and may hold a key.
        finding = error.finding
        raise type(error)(
            redacted(finding.message),
            code=finding.cause,
            where=redacted(finding.where),
            remedy=redacted(finding.remedy),
        ) from None


def _submit(args: argparse.Namespace) -> int:
    flags_on()  # It refuses a bad value before any slow work.
    find_config_file(args.config)
    words = [needs.config_on_worker(args.config), *args.train_flags]
    job = parse_for_job(words)
    ranks_per_worker = args.gpus_per_worker or 1
    gpus = _gpus_per_worker(args, job)
    pai.check_target(args.image, args.bucket)
    if not args.dry_run:
        pai.require_access()

    # Pack before rehearsing: packing fails sooner, and the rehearsal's files stay out.
    several_ranks = ["--nproc", str(ranks_per_worker)] if ranks_per_worker > 1 else []
    archive, run_folder, findings = _pack(job, ["train", *words, "--odps", *several_ranks])
    for finding in findings:
        show_finding(finding)
    if job.strict and any(finding.severity == "warning" for finding in findings):
        say("Nothing was submitted: --strict counts warnings as errors.", "bold red")
        return 1
    if not (args.no_rehearsal or _rehearse(job, args.workers * ranks_per_worker, run_folder)):
        say("Nothing was submitted: the rehearsal failed.", "bold red")
        return 1

    size = pai.WorkerSize(gpus, args.cores_per_worker, args.memory_per_worker)
    request = pai.build_request(archive, args.image, args.bucket, args.workers, size)
    _show_archive(archive, in_full=args.dry_run)
    _show_request(request)
    if args.dry_run:
        say("That was a dry run: nothing was sent.", "bold yellow")
        return 0
    instance = pai.send(request, archive)
    say(f"Submitted as instance {instance}.", "bold green")
    say(f'  Follow it: odpscmd --project={request.project} -e "wait {instance}"')
    say(f'  Stop it:   odpscmd --project={request.project} -e "kill {instance}"')
    return 0


def _gpus_per_worker(args: argparse.Namespace, job: argparse.Namespace) -> int:
    options = Options(overrides=parse_assignments(job.assignments), device=job.device)
    if with_recipe_options(options, job.config).device != "cpu":
        return args.gpus_per_worker or 1
    if args.gpus_per_worker:
        raise UsageError(
            "A job with --device cpu uses no GPU.",
            where="--gpus-per-worker",
            remedy="Leave out one of the two.",
        )
    return 0


def _pack(job: argparse.Namespace, arguments: list[str]) -> tuple[Archive, Path, list[Finding]]:
    """The archive, the job's run folder, and what the job may miss on a worker."""
    find_and_set_up(job.config, overrides := parse_assignments(job.assignments))
    if job.resume_from:
        overrides["resume_from"] = job.resume_from
    options = Options(overrides=overrides, work_dir=job.work_dir)
    modules_before = set(sys.modules)
    with environment_restored():
        os.environ.pop("MMDET_DATASETS", None)  # The config as the worker will read it.
        with diagnosed(job.config, options) as loaded:
            cfg, root = loaded.cfg, Section.of(loaded.cfg)
    imported = set(sys.modules) - modules_before

    archive = pack(Path.cwd(), needs.local_data(root), arguments)
    needs.require_configs(cfg, archive.project)
    needs.require_forks(archive.project)
    needs.require_modules(imported, archive.project)
    run_folder = options.run_folder(config_name(job.config), cfg.get("work_dir"))
    findings = [*needs.check_paths(root, run_folder, archive.project), *needs.check_variables()]
    return archive, run_folder, findings


def _rehearse(job: argparse.Namespace, world_size: int, run_folder: Path) -> bool:
    rehearsal = vars(job) | {"debug": True, "world_size": world_size}
    if run_folder.anchor:  # That is a place on the worker.
        rehearsal["work_dir"] = str(default_work_dir(config_name(job.config)))
    with environment_restored():
        return train.run(argparse.Namespace(**rehearsal)) == 0


def _show_archive(archive: Archive, *, in_full: bool) -> None:
    manifest, project = archive.manifest, archive.project
    say(f"Archive {archive.name}: {len(archive.sizes)} files, {len(archive.content)} bytes", "bold")
    changes = " with uncommitted changes" if manifest["dirty"] else ""
    say(f"  commit: {manifest['commit'] or 'unknown'}{changes}")
    say(f"  runs: {shlex.join(['odet', *manifest['arguments']])}")
    if in_full:
        own = [name for name in archive.sizes if not name.startswith(f"{LIBRARY}/")]
        for name in own:
            say(f"  {archive.sizes[name]:>9} {name}")
        say(f"  and {len(archive.sizes) - len(own)} files of odet and its MMCV, in {LIBRARY}/")

    by_reason = defaultdict(list)
    for path, reason in project.left_out.items():
        by_reason[reason].append(path.relative_to(project.root).as_posix())
    if by_reason:
        say("Left out", "bold")
    for reason, names in sorted(by_reason.items()):
        say(f"  {reason}: {some_of(names, len(names) if in_full else 8)}")


def _show_request(request: pai.Request) -> None:
    say(f"Request to project {request.project} at {pai.endpoint()}", "bold")
    say(f"  algorithm: {request.image_project}/{request.image}")
    for name, value in request.parameters.items():
        say(f"  {name}: {value}")


class _Forward(argparse.Action):
    """Collects a flag of `odet train` and its values, to pass them on to the job."""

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
    """Accept the flags of `odet train`, and collect them in `train_flags` in the order given."""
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
            "An argument holds a key, which would reach the archive and the job's log.",
            where="arguments",
            remedy="Leave it out. The job reaches its bucket through the role in --bucket.",
        )
    for flag in (word.partition("=")[0] for word in words):
        if flag in _REFUSED:
            raise UsageError(
                "A submitted job cannot take this flag.", where=flag, remedy=_REFUSED[flag]
            )
    args = _train_parser().parse_args(words)
    if args.device not in (None, "cpu"):
        raise UsageError(
            "In a job, each rank takes its own GPU.",
            where=f"--device {args.device}",
            remedy="Leave it out, or pass --device cpu for a job without GPUs.",
        )
    return args
