"""Take a config through the stages of a rehearsal."""

import gc
import os
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from odet.checks.datasets import require_usable
from odet.checks.model.initialisation import check_initialisation
from odet.checks.model.parameters import check_parameter_settings
from odet.checks.model.weights import check_initial_weights
from odet.checks.own_code import has_users_code
from odet.checks.resumed import check_resumed
from odet.checks.settings import check_schedule
from odet.checks.space import check_run_space
from odet.cluster.devices import choose_device
from odet.cluster.ranks import from_main, is_main
from odet.config.load import Loaded, copy_config
from odet.config.sections import Section, flatten, net_changes
from odet.config.settings import load_in_main_process
from odet.debug.confine import confine_outputs
from odet.debug.effects import limit
from odet.engine.build import build_runner
from odet.engine.checkpoints import Checkpoint, load_all_weights
from odet.engine.datasets import Datasets, build_datasets, used_splits
from odet.engine.evaluation import Evaluation
from odet.engine.loader import build_loader
from odet.engine.runner import Runner
from odet.engine.seeding import draw_seed
from odet.engine.speed.fast_pipeline import check_fast_loader
from odet.engine.stopping import Patience
from odet.flags import flags_on
from odet.rehearsal import shrink
from odet.rehearsal.config_checks import check_config
from odet.rehearsal.data import ASSUMED_STEPS_PER_EPOCH, choose_data
from odet.rehearsal.data_checks import check_real_data
from odet.rehearsal.faults import Faults
from odet.rehearsal.folder import LOG_FILE, debug_workspace, without_leftovers
from odet.rehearsal.health import Health
from odet.rehearsal.limits import limits_of
from odet.rehearsal.omissions import skip_absent_weights, skip_unfit_hooks, take_resumed_checkpoint
from odet.rehearsal.overfit import overfit
from odet.rehearsal.random_weights import fit_frozen_norms
from odet.rehearsal.real_data import RealData
from odet.rehearsal.report import Report
from odet.rehearsal.runs import Runs
from odet.rehearsal.scoring import score_the_truth, try_own_predictions
from odet.rehearsal.second_looks import SecondLooks
from odet.rehearsal.stages import StageClock
from odet.rehearsal.tour.plan import Schedule
from odet.reporting.bars import counting
from odet.reporting.log import logging_to
from odet.runs.exporting import require_exportable
from odet.runs.options import Options
from odet.runs.session import as_one_job, ending_together, process_settings
from odet.runs.workspace import Workspace


class Performance:
    """One rehearsal of a config, which it changes. On ranks or with --pdb, a crash is raised."""

    def __init__(self, loaded: Loaded, options: Options, report: Report, clock: StageClock) -> None:
        self._loaded, self._cfg, self._root = loaded, loaded.cfg, Section.of(loaded.cfg)
        self._options, self._report, self._clock = options, report, clock
        goes_on = not (options.on_all_ranks or options.pdb)
        self._faults = Faults(self._cfg, report, clock, goes_on=goes_on)
        self._device = choose_device(options.device)
        self._as_written = Section.of(copy_config(self._cfg))
        self._looks = SecondLooks(self._root, self._faults)
        self._workspace, self._has_built = Workspace(), False
        self._saved: set[Path] = set()
        self._real: RealData | None = None
        self._start: Checkpoint | None = None
        self._checkpoint: Checkpoint | None = None

    def run(self, run_folder: Path) -> None:
        os.environ["DRY_RUN"] = "True"  # todd passes this to `eval`.
        cfg, self._run_folder = self._cfg, run_folder
        with (
            as_one_job(cfg, self._device) if self._options.on_all_ranks else nullcontext(),
            debug_workspace(run_folder, self._root) as (self._workspace, folder),
            logging_to(folder / LOG_FILE, cfg.get("log_level", "INFO"), mode="w"),
            process_settings(cfg, self._device, self._options, download=False),
            tempfile.TemporaryDirectory(prefix="odet-standins-") as scratch,
            without_leftovers(folder, self._saved) as work_dir,
            ending_together(cfg),
        ):
            try:
                check_config(self._loaded, self._root, run_folder, self._options, self._faults)
                self._clock.enter("data")
                with self._faults.tolerated():
                    check_real_data(cfg, folder, self._faults)
                self._study_data(Path(scratch))
                look = partial(self._look, work_dir, flags_on())
                self._looks.perform(look, limit(self._root, "picture_side"))
            except Exception as error:
                self._give_up(error)
            finally:
                self._report.changes = net_changes(self._root.changes)

    def _give_up(self, error: Exception) -> None:
        self._faults.crashed(error)
        self._faults.untested("all that comes after the fault")

    def _look(self, work_dir: Path, users_flags: list[str], scale: shrink.Scale) -> None:
        self._checkpoint = None
        try:
            self._scale = scale
            shrink.shrink(self._root, scale, self._device, users_flags)
            self._prepare(work_dir)
            self._perform()
        except Exception as error:
            self._give_up(error)

    def _study_data(self, scratch: Path) -> None:
        cfg, root, faults = self._cfg, self._root, self._faults
        if cfg.get("seed") is None:
            root.set("seed", from_main(draw_seed))
        is_real, steps = choose_data(root, used_splits(cfg), scratch, faults), None
        with faults.tolerated():
            self._real = RealData(cfg, faults)
            if is_real:
                ranks = 0, self._options.world_size or 1
                steps = len(build_loader(cfg, "train", self._real.sets.train, ranks))
            self._report.pictures = self._real.try_pipelines()
        faults.note(check_schedule(self._as_written, steps) if steps else ())
        self._schedule = Schedule.of(root, steps or ASSUMED_STEPS_PER_EPOCH)
        self._report.steps_per_epoch = self._schedule.epochs and self._schedule.steps_per_epoch

    def _prepare(self, work_dir: Path) -> None:
        root = self._root
        skip_unfit_hooks(root, self._faults)
        confine_outputs(root, work_dir)
        if self._options.pdb:  # A debugger cannot stop in a worker.
            load_in_main_process(root)
        self._data = self._small_data()
        self._clock.enter("build")
        self._start = take_resumed_checkpoint(root, self._faults)
        if self._start is not None:
            self._faults.note(check_resumed(self._start, self._as_written))
        self._has_all_weights = skip_absent_weights(root, self._faults)
        for line in limits_of(root, self._device, self._options):
            self._faults.untested(line)

    def _small_data(self) -> Datasets:
        require_usable(data := build_datasets(self._cfg))
        self._faults.note(check_fast_loader(self._root, data.by_split()))
        return data

    def _perform(self) -> None:
        is_alone = not self._options.on_all_ranks
        runs = Runs(self._root, self._faults, self._clock, self._saved, is_alone=is_alone)
        self._faults.note(check_initialisation(self._cfg))
        self._run_unbroken(runs)
        runs.prove(self._runner_at_start)
        if self._checkpoint is not None:
            self._clock.enter("resume")
            runs.resumed(self._runner(), self._checkpoint)
            runs.resumed_late(self._runner)
        else:
            self._faults.untested("resuming: odet saw no checkpoint being saved")
        if self._options.overfit and not self._faults.has_errors:
            self._clock.enter("overfit")
            steps = limit(self._root, "overfit_steps")
            with counting("steps on one batch", steps) as advance:
                self._faults.note([overfit(self._runner_at_start(), steps, advance)])

    def _run_unbroken(self, runs: Runs) -> None:
        faults, real, runner = self._faults, self._real, self._runner_at_start()
        runner.logger.info("%s\n%s", runner.meta["env_info"], runner.meta["config"])
        model = runner.model.module
        faults.note(
            check_parameter_settings(self._as_written, model, self._loaded.origins.is_users)
        )
        with faults.tolerated():
            require_exportable(self._as_written, model)
        # A model that steps its own optimizers makes its own backward passes.
        probing = real.probing(self._data, self._scale) if real and runner.optimizer_hook else None
        health = Health(runner, probing, faults, at_start=lambda: self._check_weights(model))
        runner.register_hook(health, "LOWEST")
        tour = runs.unbroken(runner, self._schedule, self._open_checkpoint)
        self._report.rates = sorted(tour.witness.rates.items())
        finds_unused = bool(self._cfg.get("find_unused_parameters"))
        faults.note(
            health.findings(
                self._options.world_size,
                finds_unused=finds_unused,
                has_zoos_losses=self._has_zoos_losses(),
            )
        )
        for evaluation in (hook for hook in tour.hooks if isinstance(hook, Evaluation)):
            if tour.script.metrics and is_main():
                self._clock.enter("evaluate")
                scored = (real.sets if real else self._data).val
                score_the_truth(scored, tour.witness.result, evaluation, faults)
                if has_users_code(model) and not self._options.on_all_ranks:
                    try_own_predictions(runner, evaluation, faults)
        if any(key.startswith(("data", "validation")) for key in tour.casting.changed):
            self._data = self._small_data()  # For the next runner, as they were.
        if not self._looks.has_doubts:
            self._real = None

    def _has_zoos_losses(self) -> bool:
        origins, settings = self._loaded.origins, flatten(self._as_written.get("model"), "model")
        weighty = (key for key, _ in settings if "loss" in key or "weight" in key)
        return bool(origins.files) and not any(map(origins.is_users, weighty))

    def _check_weights(self, model: Any) -> None:
        """As the first step finds them: a hook may have replaced what was loaded."""
        if self._start is None:
            self._faults.note(check_initial_weights(self._root, model))

    def _open_checkpoint(self, file: Path) -> None:
        self._checkpoint = from_main(lambda: self._through_the_folder(file))

    def _through_the_folder(self, file: Path) -> Checkpoint:
        """Open the checkpoint as a restarted job would: from the bucket, if there is one."""
        self._clock.enter("checkpoint")
        size, steps = file.stat().st_size, self._schedule.steps_per_epoch
        self._faults.note(check_run_space(self._run_folder, self._as_written, size, steps))
        self._workspace.publish(wait=True)
        self._workspace.note_checkpoints()  # So that they leave the bucket in the end.
        if not self._workspace.twin:
            return Checkpoint.read(file)
        return self._workspace.open_checkpoint(file)

    def _runner_at_start(self) -> Runner:
        runner = self._runner()
        if self._start is not None:
            load_all_weights(runner.model.module, self._start)
        elif self._cfg.get("load_from"):
            runner.load_checkpoint(self._cfg.load_from)
        return runner

    def _runner(self) -> Runner:
        if self._has_built:
            gc.collect()  # The last runner, or two models would be in memory at once.
        self._has_built = True
        runner = build_runner(self._cfg, self._data, self._device, self._workspace.twin)
        if not self._has_all_weights:
            fit_frozen_norms(runner.model)
        runner.timestamp = Path(LOG_FILE).stem
        runner.train_loader.steps_per_epoch = self._schedule.steps_per_epoch
        runner.guard.saves_replay = False
        for hook in runner.hooks:
            if isinstance(hook, Patience):
                hook.is_heeded = False
        return runner
