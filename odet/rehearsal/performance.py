"""Take a config through the stages of a rehearsal."""

import gc
import os
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from mmcv import Config
from torch.utils.data import DataLoader, TensorDataset

from odet.checks.config import check_savable, require_trainable
from odet.checks.crashes import diagnose
from odet.checks.datasets import require_class_lists, require_usable
from odet.checks.space import check_run_space, check_writable
from odet.cluster.devices import choose_device
from odet.cluster.odps import check_on_bucket
from odet.cluster.ranks import from_main, is_main
from odet.config.load import copy_config
from odet.config.sections import Section, net_changes
from odet.config.settings import load_in_main_process, scale_learning_rate
from odet.debug.confine import confine_outputs
from odet.debug.effects import apply_flags, set_debug_defaults
from odet.engine.build import build_evaluation, build_optimizer_hook, build_runner
from odet.engine.checkpoints import Checkpoint, load_all_weights
from odet.engine.datasets import Datasets, build_datasets, used_splits
from odet.engine.runner import Runner
from odet.engine.seeding import draw_seed
from odet.findings import Finding, OdetError, UsageError
from odet.flags import on_odps
from odet.rehearsal import shrink
from odet.rehearsal.data import ASSUMED_STEPS_PER_EPOCH, choose_data
from odet.rehearsal.data_checks import check_real_data
from odet.rehearsal.folder import LOG_FILE, debug_workspace, without_leftovers
from odet.rehearsal.hooks import Paused, Tour, Witness
from odet.rehearsal.limits import limits_of
from odet.rehearsal.omissions import skip_absent_weights, skip_unfit_hooks, take_resumed_checkpoint
from odet.rehearsal.plan import Plan, make_plan
from odet.rehearsal.report import Report
from odet.rehearsal.stages import StageClock
from odet.reporting.log import log_traceback, logging_to
from odet.runs.folder import RunFolder
from odet.runs.options import Options
from odet.runs.session import as_one_job, ending_together, process_settings
from odet.runs.start import require_room
from odet.runs.workspace import Workspace


class Performance:
    """One rehearsal of `cfg`, which it changes. A fault that ends it is raised."""

    def __init__(self, cfg: Config, options: Options, report: Report, clock: StageClock) -> None:
        self._cfg, self._root = cfg, Section.of(cfg)
        self._options, self._report, self._clock = options, report, clock
        self._device = choose_device(options.device)
        self._saved: set[Path] = set()
        self._resumed: Checkpoint | None = None
        self._workspace = Workspace()
        self._as_written = Section.of(copy_config(cfg))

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
                self._check_config(run_folder)
                self._clock.enter("data")
                check_real_data(cfg, folder, self._report)
                plan, data = self._prepare(Path(scratch), work_dir)
                self._report.untested += limits_of(self._root, plan, self._device, self._options)
                self._train(plan, data)
            finally:
                self._report.changes = net_changes(self._root.changes)

    def _check_config(self, run_folder: Path) -> None:
        """All that the debug flags would hide, on the config as written."""
        cfg, root = self._cfg, self._root
        require_trainable(root, used_splits(cfg))
        require_class_lists(root, used_splits(cfg))
        scale_learning_rate(root, self._options.world_size or 1)
        build_optimizer_hook(cfg)
        if not cfg.get("no_validate"):
            build_evaluation(cfg, DataLoader(TensorDataset(torch.empty(0))))
        self._report.findings += check_on_bucket(run_folder) + check_savable(cfg)
        if not is_main():
            return
        self._report.findings += check_writable(run_folder, root)
        try:
            require_room(RunFolder(run_folder, root), root, overwrite=self._options.overwrite)
        except UsageError:
            raise
        except OdetError as refusal:
            self._report.findings.append(replace(refusal.finding, severity="note"))
        if not (root.sections("checkpoint_config") or root.get("evaluation", {}).get("save_best")):
            message = "The real run would save no weights."
            remedy = "Set checkpoint_config = dict(interval=1)."
            self._report.findings.append(
                Finding("no-checkpoints", "warning", "checkpoint_config", message, remedy)
            )

    def _prepare(self, scratch: Path, work_dir: Path) -> tuple[Plan, Datasets]:
        cfg, root = self._cfg, self._root
        if cfg.get("seed") is None:
            root.set("seed", from_main(draw_seed))
        steps = choose_data(cfg, root, scratch, self._options.world_size or 1, self._report)
        plan = make_plan(root, steps or ASSUMED_STEPS_PER_EPOCH)

        set_debug_defaults(debug=True, on_gpu=self._device.type == "cuda")
        apply_flags(root)
        shrink.shrink_pictures(root)
        shrink.use_one_worker(root)
        shrink.keep_weak_detections(root)
        skip_unfit_hooks(root, self._report)
        confine_outputs(root, work_dir)
        if self._options.pdb:  # A debugger cannot stop in a worker.
            load_in_main_process(root)
        data = build_datasets(cfg)
        require_usable(data)

        self._clock.enter("build")
        self._resumed = take_resumed_checkpoint(root, self._report)
        skip_absent_weights(root, self._report)
        return plan, data

    def _train(self, plan: Plan, data: Datasets) -> None:
        try:
            self._run_from_start(plan, data, pauses=True)
        except Paused as pause:
            checkpoint = pause.checkpoint
        else:
            self._report.untested.append("resuming: the runner saves checkpoints in its own way")
            return
        gc.collect()  # The first runner, or two models would be in memory at once.
        saved = from_main(lambda: self._through_the_folder(checkpoint, plan))
        self._clock.enter("resume")
        # Workers have had their test, and forking a trained model slows its next step by half.
        cfg = copy_config(self._cfg)
        load_in_main_process(Section.of(cfg))
        runner = self._runner(cfg, plan, data, pauses=False)
        runner.resume_opened(saved)
        try:
            runner.run_workflow()
        except Exception as error:
            # Ranks that fail apart cannot start again together.
            if self._clock.current != "train" or self._options.on_all_ranks:
                raise
            self._blame_resume_if_sound_without(error, plan)

    def _through_the_folder(self, checkpoint: Path, plan: Plan) -> Checkpoint:
        """Open the checkpoint as a restarted job would: from the bucket, if there is one."""
        self._clock.enter("checkpoint")
        size, steps = checkpoint.stat().st_size, plan.steps_per_epoch
        self._report.findings += check_run_space(self._run_folder, self._as_written, size, steps)
        self._workspace.publish(wait=True)
        self._workspace.note_checkpoints()  # So that they leave the bucket in the end.
        self._clock.enter("resume")
        if not self._workspace.twin:
            return Checkpoint.read(checkpoint)
        return self._workspace.open_checkpoint(checkpoint)

    def _blame_resume_if_sound_without(self, error: Exception, plan: Plan) -> None:
        """A hook may rely on what it saw in the first epoch, which only a resumed run lacks."""
        log_traceback()
        self._run_from_start(plan, build_datasets(self._cfg), pauses=False)
        self._clock.fail("resume")
        crash = diagnose(error, self._cfg)
        self._report.findings.append(
            replace(
                crash,
                code="resume-crash",
                severity="error" if on_odps() or self._cfg.get("auto_resume") else "warning",
                message=f"An unbroken run works, but a resumed one crashes.\n{crash.message}",
                remedy="Give the hook state_dict() and load_state_dict(state) methods.",
            )
        )

    def _run_from_start(self, plan: Plan, data: Datasets, *, pauses: bool) -> None:
        runner = self._runner(self._cfg, plan, data, pauses=pauses)
        runner.logger.info("%s\n%s", runner.meta["env_info"], runner.meta["config"])
        if self._resumed is not None:
            load_all_weights(runner.model.module, self._resumed)
        elif self._cfg.get("load_from"):
            runner.load_checkpoint(self._cfg.load_from)
        self._clock.enter("train")
        runner.run_workflow()

    def _runner(self, cfg: Config, plan: Plan, data: Datasets, *, pauses: bool) -> Runner:
        runner = build_runner(cfg, data, self._device, self._workspace.twin)
        runner.timestamp = Path(LOG_FILE).stem
        runner.train_loader.steps_per_epoch = plan.steps_per_epoch
        runner.register_hook(Witness(plan, self._clock, self._saved, pauses=pauses), "LOWEST")
        runner.register_hook(tour := Tour(plan), "HIGHEST")
        runner.hooks.sort(key=lambda hook: hook is not tour)  # Even before the user's HIGHEST.
        return runner
