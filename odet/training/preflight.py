"""The checks that a real run makes before it trains, and whether their findings stop it.

An error stops the run, and with `--strict` so does a warning. A run that restarts by itself has
passed the checks before, and a newer check must not hold it up. It skips the slow stages, and only
the `checkpoint` stage can stop it, since the disk may have filled up meanwhile.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from odet.checks import run_checks
from odet.checks.context import Context
from odet.checks.data.configured import read_configured
from odet.checks.silencing import silenced_text, split_silenced
from odet.config.keys import keys
from odet.config.load import Loaded, copy_config
from odet.config.sections import Section
from odet.config.splits import used_splits
from odet.data.built_datasets import Datasets
from odet.diagnostics.findings import Finding, OdetError
from odet.distributed.launchers import world_size
from odet.distributed.ranks import from_main, is_main
from odet.engine.runner import Runner
from odet.engine.state import least_checkpoint_size
from odet.framework import Config, framework
from odet.inference.export import require_exportable
from odet.reporting.terminal import say, show_finding
from odet.training.start import Start, resumes_automatically


class Preflight:
    """Make it before anything changes the config, and call its methods in their order here."""

    def __init__(self, loaded: Loaded, run_folder: Path, *, strict: bool) -> None:
        cfg, findings = copy_config(loaded.cfg), list(loaded.findings)
        self._context = Context(cfg, loaded.origins, run_folder, world_size(), findings=findings)
        self._context.not_tested = lambda line: say(f"Not checked: {line}", "dim")
        self._stopping_severities = ("error", "warning") if strict else ("error",)
        self._worst_of_config: Finding | None = None
        self._is_restart = False

    def check_config(self) -> None:
        run_checks("config", self._context)
        self._worst_of_config = self._show_all_but_worst(self._context.findings)
        if not resumes_automatically(self._context.config):  # Otherwise `check_start` decides.
            self._stop_at(self._worst_of_config)

    def check_start(self, start: Start) -> None:
        self._is_restart, self._context.resumed_from = start.is_restart, start.checkpoint
        self._stop_at(self._worst_of_config, may_stop=not self._is_restart)
        self._report(start.findings)

    def check_data(self, cfg: Config) -> None:
        """Only rank 0 reads the annotations."""
        context = self._context

        def read_and_check() -> list[Finding]:
            splits = used_splits(cfg)
            context.data = read_configured(Section.of(cfg), cfg.filename, splits, budget=None)
            findings = run_checks("data", context)
            del context.data  # A large split's annotations take gigabytes.
            return findings

        if not (self._is_restart or cfg.get("no_data_checks")):
            self._report(from_main(read_and_check))

    def check_pipeline(self, cfg: Config, datasets: Datasets) -> None:
        self._context.datasets = datasets
        self._context.steps_per_epoch = len(framework().build_loader(cfg, "train", datasets.train))
        self._report(run_checks("pipeline", self._context), may_stop=not self._is_restart)

    def check_model(self, cfg: Config, runner: Runner) -> None:
        self._context.runner, self._context.running_config = runner, Section.of(cfg)
        if not self._is_restart:
            self._report(run_checks("build", self._context))
            self._report(run_checks("weights", self._context))
            require_exportable(Section.of(cfg), self._context.model)

    def check_checkpoint(self, run_folder: Path) -> None:
        """Debug flags may have moved the run folder since the config was checked."""
        context, runner = self._context, self._context.runner
        settings = context.running_config.child(keys().checkpoint)
        optimizers = runner.optimizers.values() if settings.get("save_optimizer", True) else ()
        context.checkpoint_bytes = least_checkpoint_size(runner.model, optimizers)
        context.run_folder = run_folder
        self._report(run_checks("checkpoint", context))
        context.resumed_from = None  # It may take gigabytes, and no check is left to read it.

    def _report(self, findings: Iterable[Finding], *, may_stop: bool = True) -> None:
        self._stop_at(self._show_all_but_worst(findings), may_stop=may_stop)

    def _show_all_but_worst(self, findings: Iterable[Finding]) -> Finding | None:
        """Returns the worst finding if it is serious enough to stop the run."""
        kept, silenced = split_silenced(self._context.config, findings)
        if silenced:
            say(silenced_text(silenced), "dim")
        serious = (f for level in self._stopping_severities for f in kept if f.severity == level)
        worst = next(serious, None)
        for finding in kept:
            if finding is not worst:
                self._show(finding)
        return worst

    def _stop_at(self, worst: Finding | None, *, may_stop: bool = True) -> None:
        if worst is None:
            return
        if not may_stop:
            self._show(worst)
            return
        if worst.severity != "error":
            worst = replace(worst, remedy=f"{worst.remedy} --strict stops for any warning.")
        raise OdetError.of(worst)  # `diagnosed` adds its file and line.

    def _show(self, finding: Finding) -> None:
        if is_main():
            show_finding(self._context.origins.place(finding))
