"""A rehearsal from the config's name to the report. Whatever goes wrong becomes a finding."""

from odet.checks.crashes import diagnose
from odet.cluster.launchers import rank, world_size
from odet.cluster.mount import delivered
from odet.config.load import ConfigSource, config_name, load, preflight
from odet.config.settings import DEBUG_FOLDER
from odet.findings import UsageError
from odet.rehearsal.report import Report, Stage
from odet.rehearsal.stages import StageClock
from odet.rehearsal.summary import show_report
from odet.reporting.debugger import post_mortem
from odet.reporting.terminal import say
from odet.runs.entry import run_environment
from odet.runs.files import write_json, write_text
from odet.runs.options import Options
from odet.runs.wishes import with_wishes

REPORT_FILE, PAGE_FILE = "report.json", "report.html"


@run_environment()
def run_rehearsal(source: ConfigSource, options: Options) -> Report:
    options = with_wishes(options, source, rehearses=True)
    report = Report(strict=options.strict)
    report.stages += [Stage("overfit")] * options.overfit
    clock = StageClock(report.stages)
    name, cfg, origins = config_name(source), None, None
    run_folder = options.run_folder(name)
    ranks = f" on {world_size()} ranks" if options.on_all_ranks else ""
    devices = f", for a run on {options.world_size} devices" * ((options.world_size or 1) > 1)
    say(f"Rehearsing {name}{ranks or devices}.", "bold")
    try:
        preflight(source, options.overrides)
        from odet.rehearsal.performance import Performance  # Needs what `preflight` imports.

        clock.enter("config")
        loaded = load(source, options.overrides)
        cfg, origins = loaded.cfg, loaded.origins
        run_folder = options.run_folder(name, cfg.get("work_dir"))
        Performance(loaded, options, report, clock).run(run_folder)
    except UsageError:
        raise
    except Exception as error:
        clock.fail()
        report.findings.append(diagnose(error, cfg))
        report.untested.append("all that comes after the fault")
        if options.on_all_ranks:
            from odet.cluster.ranks import fail_before_joining

            fail_before_joining(report.findings[-1])
        if options.pdb:
            post_mortem(error)
    clock.stop()
    if origins is not None:
        for findings in (report.findings, report.silenced):
            findings[:] = map(origins.place, findings)

    if rank() == 0 or not options.on_all_ranks:
        from odet.rehearsal.page import report_page  # OpenCV would slow `--help` down.

        with delivered(run_folder / DEBUG_FOLDER) as folder:
            write_json(folder / REPORT_FILE, report.to_dict())
            write_text(folder / PAGE_FILE, report_page(report, name))
        report.page = run_folder / DEBUG_FOLDER / PAGE_FILE
        show_report(report)
    return report
