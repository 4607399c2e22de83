"""`odet train`"""

import argparse
import atexit
import gc
import os
import time
from functools import partial
from typing import Any

from odet.cli import shared, speed
from odet.config.files import find_config_file
from odet.config.load import parse_assignments
from odet.config.preview import early_findings
from odet.config.profiling import FLAG
from odet.config.zoo import experiments, is_folder
from odet.diagnostics.findings import UsageError, some_of
from odet.distributed.launchers import cluster_indicator, rank, world_size
from odet.rehearsal import run_rehearsal
from odet.rehearsal.processes import rehearse_each, rehearse_on_each_save
from odet.rehearsal.report import Outcome, show_outcomes
from odet.reporting.live import LiveFindings
from odet.reporting.terminal import say, show_finding
from odet.runtime.options import Options
from odet.training import start_training

SUMMARY = "Rehearse a config, or train it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config_arguments(parser, "--options")
    parser.add_argument(
        "more_configs",
        nargs="*",
        default=[],
        metavar="config",
        help="with --debug, several configs or folders of them",
    )
    parser.add_argument(
        "--seed", type=shared.seed, help="default: the config's, else drawn and recorded"
    )
    parser.add_argument("--diff-seed", action="store_true", help="seed each rank's model apart")
    parser.add_argument("--deterministic", action="store_true", help="use repeatable kernels")
    parser.add_argument(
        "--max-iters",
        type=shared.positive,
        metavar="N",
        help="stop, evaluate and save after step N",
    )
    parser.add_argument("--no-validate", action="store_true", help="do not evaluate")
    parser.add_argument(
        "--no-data-checks", action="store_true", help="do not check annotations or images"
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate with the total batch size",
    )

    speed.add_arguments(parser)

    rehearsal = parser.add_argument_group("rehearsal")
    rehearsal.add_argument("--debug", action="store_true", help="rehearse instead of training")
    rehearsal.add_argument(
        "--world-size",
        type=shared.positive,
        metavar="N",
        help="how many devices the real run will have",
    )
    rehearsal.add_argument(
        "--overfit", action="store_true", help="also try whether the model can learn a few images"
    )
    shared.add_gpu_memory_argument(rehearsal)
    rehearsal.add_argument(
        "--no-virtual-gpu", action="store_true", help="without a GPU, rehearse on the bare CPU"
    )
    rehearsal.add_argument("--strict", action="store_true", help="count warnings as errors")
    rehearsal.add_argument(
        "--watch", action="store_true", help="rehearse again whenever the config or code is saved"
    )
    shared.add_junit_argument(rehearsal)

    folder = parser.add_argument_group("run folder")
    folder.add_argument("--work-dir", help="default: the config's, else work_dirs/<config name>")
    folder.add_argument("--resume-from", metavar="FILE", help="go on from this checkpoint")
    folder.add_argument("--auto-resume", action="store_true", help="go on with the folder's run")
    folder.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="FILE",
        help="MMDetection 3's spelling of --auto-resume, or with FILE of --resume-from",
    )
    folder.add_argument("--overwrite", action="store_true", help="start the folder's run again")

    devices = shared.add_device_arguments(parser)
    devices.add_argument(
        "--gpus", type=shared.positive, metavar="N", help="MMDetection's; must be 1"
    )


def run(args: argparse.Namespace) -> int:
    _take_resume(args)
    _refuse_profile(args, rehearses=args.debug)
    if not args.debug:
        shared.refuse_rehearsal_flags(args, "watch", "junit")
    shared.withdraw_junit(args.junit)
    if args.watch:
        return _watch(args)
    if args.more_configs or is_folder(args.config):
        return _rehearse_several(args)
    count = shared.enter_job(args)
    if not count:
        shared.require_one_gpu(args.gpus or 1, "--gpus")
    falls_back = not args.debug and _falls_back_to_rehearsal(args)
    rehearses = args.debug or falls_back
    _refuse_profile(args, rehearses=rehearses)
    if args.overfit and (not rehearses or count or world_size() > 1):
        remedy = "Add --debug, and start one rank."
        raise UsageError("It is a stage of a rehearsal.", where="--overfit", remedy=remedy)
    if not rehearses:
        shared.refuse_rehearsal_flags(args, "gpu_memory", "no_virtual_gpu")
    status = (
        _launch(count, args, rehearses=rehearses) if count else _run_here(args, rehearses=rehearses)
    )
    if falls_back:
        say("That was a rehearsal: nothing was trained. --device cpu trains here.", "bold yellow")
    return status


def _take_resume(args: argparse.Namespace) -> None:
    if args.resume == "auto":
        args.auto_resume = True
    elif args.resume and args.resume_from:
        message = f"--resume-from {args.resume_from} is given too."
        raise UsageError(message, where=f"--resume {args.resume}", remedy="Name one checkpoint.")
    elif args.resume:
        args.resume_from = args.resume


def _refuse_profile(args: argparse.Namespace, *, rehearses: bool) -> None:
    if speed.profile(args) and rehearses:
        remedy = "Use `odet bench`, or train for real."
        raise UsageError("A rehearsal's times mean nothing.", where=FLAG, remedy=remedy)


def _launch(count: int, args: argparse.Namespace, *, rehearses: bool) -> int:
    if not rehearses:
        from odet.distributed.devices import refuse_job_without_gpu  # Imports torch.

        if args.device is None:
            refuse_job_without_gpu()
        return shared.launch(count, args)
    has_chosen = args.device or args.gpus or args.gpu_ids or args.gpu_id is not None
    on_cpu = not has_chosen and 0 < shared.gpu_count() < count
    return shared.launch(count, args, "--debug", *(["--device=cpu"] if on_cpu else []))


def _rehearse_several(args: argparse.Namespace) -> int:
    shared.take_environment(args)
    configs, left_out = experiments([args.config, *args.more_configs])
    if not args.debug:
        remedy = "Add --debug to rehearse them, or give one config."
        raise UsageError(
            "Only a rehearsal takes several configs.", where=args.config, remedy=remedy
        )
    for_one = _needing_this_process(args) | {"--resume-from": args.resume_from}
    if flag := next((flag for flag, is_given in for_one.items() if is_given), None):
        raise UsageError("It is for one config.", where=flag, remedy="Rehearse that one alone.")
    if not configs:
        remedy = "Give configs that have a model, data and an optimizer."
        raise UsageError("These are only bases or scripts.", where=args.config, remedy=remedy)
    shared.require_one_gpu(args.gpus or 1, "--gpus")
    if left_out:
        say(f"Left out, as bases or no configs: {some_of(left_out)}.")
    outcomes = show_outcomes(rehearse_each(configs, _options(args)), len(configs))
    return shared.conclude(outcomes, args.junit)


def _watch(args: argparse.Namespace) -> int:
    shared.take_environment(args)
    others = _needing_this_process(args) | {"a second config": args.more_configs}
    if other := next((flag for flag, is_given in others.items() if is_given), None):
        raise UsageError(f"It cannot go with {other}.", where="--watch", remedy="Leave one out.")
    shared.require_one_gpu(args.gpus or 1, "--gpus")
    find_config_file(args.config)
    _show_early_findings(args)
    flags = {name: value for name, value in vars(args).items() if name != "own_parser"}
    options = partial(_options, argparse.Namespace(**flags))
    on_save = partial(shared.withdraw_junit, args.junit)
    for outcome in rehearse_on_each_save(args.config, options, on_save):
        shared.conclude([outcome], args.junit)
    return 0


def _needing_this_process(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "--pdb": args.pdb,
        "--nproc": (args.nproc or 1) > 1,
        "a launcher": world_size() > 1 or args.launcher != "none",
    }


def _show_early_findings(args: argparse.Namespace) -> None:
    """Before the frameworks are imported, which takes seconds."""
    overridden = [assignment.partition("=")[0] for assignment in args.assignments]
    show = LiveFindings()
    for finding in early_findings(args.config, overridden):
        show(finding)


def _options(args: argparse.Namespace) -> Options:
    return Options(
        overrides=parse_assignments(args.assignments) | _settings_from_flags(args),
        work_dir=args.work_dir,
        device=shared.device_name(args),
        world_size=args.world_size or (world_size() if world_size() > 1 else None),
        on_all_ranks=world_size() > 1 and "MASTER_ADDR" in os.environ,
        overwrite=args.overwrite,
        trust_checkpoint=args.trust_checkpoint,
        strict=args.strict,
        pdb=args.pdb,
        overfit=args.overfit,
        virtual_gpu=not args.no_virtual_gpu,
        gpu_memory=args.gpu_memory,
        profile=speed.profile(args),
    )


def _run_here(args: argparse.Namespace, *, rehearses: bool) -> int:
    if not rehearses:
        start_training(args.config, _options(args))
        return 0
    # Collecting the frameworks' objects at exit would take a second, and a rehearsal keeps nothing.
    atexit.register(gc.freeze)
    _show_early_findings(args)
    options, start = _options(args), time.perf_counter()
    if rank() != 0 and not options.on_all_ranks:
        return 0  # The ranks cannot meet, so rank 0 rehearses alone.
    outcome = Outcome.of(args.config, run_rehearsal(args.config, options), start)
    # Rank 0 speaks for all. A launcher would kill it at another's failure, before its report.
    return shared.conclude([outcome], args.junit) if rank() == 0 else 0


def _falls_back_to_rehearsal(args: argparse.Namespace) -> bool:
    if args.device is not None or cluster_indicator() or shared.gpu_count():
        return False
    from odet.distributed.devices import unusable_gpu  # Imports torch.

    if finding := unusable_gpu():
        show_finding(finding)
    lack = "torch cannot use the GPU" if finding else "There is no GPU"
    say(f"{lack}, so this is a rehearsal. Pass --device cpu to train.", "bold yellow")
    return True


def _settings_from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Flags that shape the experiment go into the config, so that the saved one repeats it."""
    profile = speed.profile(args)
    stops = [args.max_iters, profile.batch_range[1] if profile and profile.exit_on_finished else 0]
    settings = {
        **speed.settings(args),
        "diff_seed": args.diff_seed,
        "deterministic": args.deterministic,
        "no_validate": args.no_validate,
        "no_data_checks": args.no_data_checks,
        "auto_scale_lr.enable": args.auto_scale_lr,
        "odet_config.max_iters": min(filter(None, stops), default=None),
        "auto_resume": args.auto_resume,
        "resume_from": args.resume_from,
    }
    # A flag that was left out must not overwrite the file.
    given = {key: value for key, value in settings.items() if value}
    return given if args.seed is None else given | {"seed": args.seed}
