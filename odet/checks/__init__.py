"""Find the registered checks, and run those of one stage.

The rehearsal, a real run and `odet check` all call `run_checks`, so they make the same checks.
Every module in the packages below this one is imported, so a new check needs no entry in any list.
"""

import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module, metadata

from odet.checks.context import Context
from odet.diagnostics.findings import SEVERITIES, Finding, OdetError, RankFailedError, UsageError
from odet.diagnostics.registry import Check, Stage, code_table, registered_checks
from odet.diagnostics.tracebacks import blamed_frame, describe, log_traceback, place_of_crash
from odet.diagnostics.user_code import place

ENTRY_POINT_GROUP = "odet.checks"
# Their checks are all in the package of that name, which imports no torch.
_LIGHT_STAGES = ("config", "data")


def run_checks(stage: Stage, context: Context) -> list[Finding]:
    """The new findings of a stage's checks. A check that crashes does not stop the others."""
    before = len(context.findings)
    for failure in import_checks(stage):
        context.add(failure)
    for check in registered_checks():
        if stage in check.stages and (context.is_rehearsal or not check.rehearsal_only):
            # A check that runs at several stages does not repeat itself.
            earlier = {(found.cause, found.where) for found in context.findings[:before]}
            for finding in _run(check, context):
                if len(check.stages) == 1 or (finding.cause, finding.where) not in earlier:
                    context.add(finding)
    return context.findings[before:]


def import_checks(stage: Stage | None = None) -> list[Finding]:
    """Import the checks of a stage, or of all. Returns a finding for each broken plugin."""
    import_builtin_checks(stage)
    return _import_plugins()


def import_builtin_checks(stage: Stage | None = None) -> None:
    packages = (module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)
    for package in [stage] if stage in _LIGHT_STAGES else packages:
        _import_package(f"{__name__}.{package}")


@cache
def _import_package(name: str) -> None:
    for module in pkgutil.iter_modules(import_module(name).__path__, f"{name}."):
        import_module(module.name)


@cache
def _import_plugins() -> list[Finding]:
    failures = []
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            failures.append(_failure(f"The plugin {entry_point.value} cannot be imported", error))
    return failures


def _run(check: Check, context: Context) -> Iterator[Finding]:
    try:
        for finding in check.function(context) or ():
            _require_finding(finding)
            yield finding
            if not check.is_builtin and finding.cause not in code_table():
                raise ValueError(f"It yields {finding.cause!r}, which is not among its `codes`.")
    except (UsageError, RankFailedError):
        raise
    except OdetError as error:  # The check met a fault of the experiment that odet can name.
        yield error.finding
    except Exception as error:
        if error is context.crash_of_experiment:
            raise
        yield _failure(f"The check {check.name} crashed", error, check)


def _require_finding(finding: object) -> None:
    if not isinstance(finding, Finding):
        raise TypeError(f"It yields {finding!r}, and a check must yield odet.Finding objects.")
    if finding.severity not in SEVERITIES:
        raise ValueError(f"Its severity {finding.severity!r} is none of {', '.join(SEVERITIES)}.")
    if not all(isinstance(text, str) for text in (finding.where, finding.message, finding.remedy)):
        raise TypeError("A finding's place, message and remedy must be strings.")


def _failure(what_happened: str, error: Exception, check: Check | None = None) -> Finding:
    log_traceback()
    where, code = place_of_crash(error), check and getattr(check.function, "__code__", None)
    if code and blamed_frame(error).filename == __file__:  # What the check yielded was refused.
        where = place(code.co_filename, code.co_firstlineno)
    return Finding(
        "check-failed",
        "warning",
        where,
        f"{what_happened}, so the faults that it looks for may have been missed.\n"
        + describe(error),
        "If the config has a value of an unusual type, correct it. Otherwise the check has a bug: "
        "tell its author.",
    )
