"""Rehearse a real run: the same code, on a few small images, ending in a verdict.

This module loads the config and writes the report. `run` has the stages in between.
"""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from odet.diagnostics.findings import Finding, UsageError, some_of
from odet.diagnostics.tracebacks import as_fault
from odet.diagnostics.user_code import place
from odet.distributed.launchers import rank, world_size
from odet.distributed.signals import Preempted
from odet.flags import environment_restored, flags_read_by_user
from odet.framework import framework
from odet.project.layout import project_scripts
from odet.project.script import Script
from odet.project.stack import running_stack, stack_text
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.report import STAGES, Report, show_report
from odet.reporting.live import LiveFindings
from odet.reporting.terminal import post_mortem, say, signs_of_progress
from odet.runtime.loading import ConfigSource, config_name, find_and_set_up, load, run_environment
from odet.runtime.options import Options, with_recipe_options
from odet.runtime.scripts import set_up_for
from odet.storage.files import write_json, write_text
from odet.storage.mount import folder_for_writing, remove_if_there

REPORT_FILE, PAGE_FILE = "report.json", "report.html"


@run_environment()
def run_rehearsal(source: "ConfigSource | Script", options: Options) -> Report:
    """Whatever goes wrong with the experiment becomes a finding. Only wrong usage is raised."""
    options = with_recipe_options(options, source, rehearses=True)
    if options.gpu_memory and options.on_all_ranks:
        remedy = "Start one rank, and state the real number with --world-size."
        raise UsageError("One rank predicts it.", where="--gpu-memory", remedy=remedy)
    say(f"Rehearsing {_name_of(source)}{_devices(options)}.", "bold")
    flags_read_by_user.clear()
    report, run_folder = _rehearse_once(source, options)
    faults = [finding for finding in report.findings if finding.code == "wrong-device"]
    if faults and "CPU" in flags_read_by_user and not options.on_all_ranks:
        # Told that it is on a CPU, the code may have left out what it does on a GPU.
        say("Your code follows Debug.CPU. Trying again without the virtual GPU.", "yellow")
        report, run_folder = _rehearse_once(source, replace(options, virtual_gpu=False))
        why = (
            "Your code reads Debug.CPU, which is on here, so the real run may not have this fault."
        )
        report.findings += [
            replace(fault, severity="note", message=f"{fault.message}\n{why}") for fault in faults
        ]
    if rank() == 0 or not options.on_all_ranks:
        _publish(report, _name_of(source), options.debug_folder(run_folder))
    return report


@environment_restored()
def _rehearse_once(source: "ConfigSource | Script", options: Options) -> tuple[Report, Path]:
    """Returns the report and the run folder."""
    name, loaded = _name_of(source), None
    report, run_folder = Report(strict=options.strict), options.run_folder(name)
    # Ranks cannot agree on how to go on after a crash, and a debugger wants the first one.
    collector = FindingCollector(stops_at_first_crash=options.on_all_ranks or options.pdb)
    collector.on_finding = live = LiveFindings()
    try:
        with _showing_progress(collector, options):
            _withdraw_report(run_folder, options)
            if isinstance(source, Script):
                set_up_for(source)
            else:
                find_and_set_up(source, options.overrides)
            # These are slow to import, so the syntax is checked first.
            from odet.rehearsal.gpu import virtual_gpu_if_needed
            from odet.rehearsal.run import rehearse
            from odet.rehearsal.script import ScriptedRun

            report.stack = running_stack()
            say(stack_text(report.stack), "dim")
            collector.enter("config")
            with virtual_gpu_if_needed(options, collector), _heap_frozen():
                if isinstance(source, Script):
                    read = ScriptedRun.read(source)
                    loaded = read.loaded()
                    # Otherwise the script only hands its config to the runner.
                    scripted = read if framework().adoption else None
                else:
                    scripted, loaded = None, load(source, options.overrides)
                live.origins = loaded.origins
                run_folder = options.run_folder(name, loaded.cfg.get("work_dir"))
                _withdraw_report(run_folder, options)
                rehearse(loaded, options, run_folder, collector, report, scripted)
    except (UsageError, Preempted):
        raise
    except (Exception, SystemExit) as error:
        finding = collector.add_final_crash(as_fault(error))
        if options.on_all_ranks:
            from odet.distributed.ranks import fail_before_joining

            fail_before_joining(finding)
        if options.pdb:
            post_mortem(error)

    optional = {"overfit": options.overfit, "memory": options.gpu_memory}
    stages = (*STAGES, *(name for name, is_wanted in optional.items() if is_wanted))
    collector.write_into(report, stages, loaded.origins if loaded else None)
    if not isinstance(source, Script):
        report.findings += _advice_to_run_script(report)
    return report, run_folder


def _advice_to_run_script(report: Report) -> list[Finding]:
    """A config that odet cannot build may be right for the script that it was written for."""
    codes = {finding.code for finding in report.findings if finding.severity == "error"}
    if codes.isdisjoint(("bad-config", "unknown-argument", "unknown-type")):
        return []
    if not (scripts := [place(str(script)) for script in project_scripts()]):
        return []
    message = "The project has a training script, which may read this config in its own way."
    remedy = "Before you change the config, try `odet run --debug SCRIPT ARGUMENTS`."
    return [Finding("own-script", "note", some_of(scripts, 3), message, remedy)]


def _showing_progress(
    collector: FindingCollector, options: Options
) -> AbstractContextManager[None]:
    if options.pdb or rank() != 0:  # A debugger waits for the user.
        return nullcontext()
    return signs_of_progress(lambda: f"Still working, in the {collector.stage} stage")


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """Spare the garbage collector the million objects that the imports have made."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _name_of(source: "ConfigSource | Script") -> str:
    return source.name if isinstance(source, Script) else config_name(source)


def _devices(options: Options) -> str:
    if options.on_all_ranks:
        return f" on {world_size()} ranks"
    return f", for a run on {options.world_size} devices" if (options.world_size or 1) > 1 else ""


def _withdraw_report(run_folder: Path, options: Options) -> None:
    """If this rehearsal is interrupted, the last one's verdict must not pass for its own."""
    if rank() == 0 or not options.on_all_ranks:
        remove_if_there(options.debug_folder(run_folder), REPORT_FILE, PAGE_FILE)


def _publish(report: Report, name: str, debug_folder: Path) -> None:
    from odet.rehearsal.page import report_page  # OpenCV would slow `--help` down.

    with folder_for_writing(debug_folder) as folder:
        write_json(folder / REPORT_FILE, report.to_dict())
        write_text(folder / PAGE_FILE, report_page(report, name))
    report.page = debug_folder / PAGE_FILE
    show_report(report)
