"""The steps of a real training run, in order: check, start or resume, build, train."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from odet.checks.requirements import require_data, require_trainable, require_usable
from odet.config.extras import extras_of
from odet.config.load import Loaded
from odet.config.sections import Section
from odet.config.settings import (
    DEBUG_FOLDER,
    CheckpointFiles,
    output_folders,
    scale_learning_rate,
)
from odet.config.splits import used_splits
from odet.data.splits import forget_folders
from odet.diagnostics.findings import OdetError, UsageError
from odet.distributed.devices import refuse_job_without_gpu
from odet.distributed.launchers import world_size
from odet.distributed.ranks import from_main, is_main, wait_for_ranks
from odet.distributed.signals import stop_signal
from odet.engine.build import Build
from odet.engine.debug_flags import apply_flags, confine_outputs, has_cut_data
from odet.engine.initial_weights import load_initial_weights
from odet.engine.log import logging_to
from odet.engine.runner import Runner
from odet.framework import Config, framework
from odet.project.stack import compare_stacks
from odet.reporting.terminal import say, show_finding
from odet.runtime.options import Options
from odet.runtime.session import ending_together, real_session, timestamp
from odet.seeding import draw_seed
from odet.storage.odps import on_bucket
from odet.storage.result_file import find_checkpoint, record_early_failure
from odet.storage.workspace import workspace_for
from odet.training.folder import RunFolder
from odet.training.loop import describe_failure, run_loop
from odet.training.preflight import Preflight
from odet.training.profiler import profiling
from odet.training.start import Start, compare_experiments, decide_start, explain_finished


def run_training(loaded: Loaded, name: str, options: Options) -> Path:
    """Train to the end of the schedule, and return the run folder."""
    cfg, root = loaded.cfg, Section.of(loaded.cfg)
    if options.device is None:
        refuse_job_without_gpu()
    with real_session(cfg, options) as device:
        require_trainable(root, used_splits(cfg))
        _require_world_size(options.world_size)
        path = options.run_folder(name, cfg.get("work_dir"))
        preflight = Preflight(loaded, path, strict=options.strict)
        preflight.check_config()
        path = _adapt_config(cfg, path)
        require_data(root, used_splits(cfg))
        with (
            stop_signal.handled(),
            workspace_for(path, CheckpointFiles.of(path, root)) as workspace,
            ending_together(cfg),
        ):
            folder = RunFolder(path, root, workspace)
            summary = _Run(cfg, name, options, device, folder, preflight).train()
        wait_for_ranks()  # The run has finished only when every rank has uploaded its files.
        if summary is not None:
            say(f"{summary} Run folder: {path}", "bold green")
    return path


@dataclass(frozen=True)
class _Run:
    """The steps that take place while the run folder is locked."""

    cfg: Config
    name: str
    options: Options
    device: torch.device
    folder: RunFolder
    preflight: Preflight

    def train(self) -> str | None:
        """Returns a line that sums up the training, or None if the run was already finished."""
        cfg, root, folder = self.cfg, Section.of(self.cfg), self.folder
        with stop_signal.raising():
            # Only rank 0 needs to see the folder: the others get the checkpoint from it.
            start = from_main(lambda: decide_start(folder, root, overwrite=self.options.overwrite))
            self.preflight.check_start(start)
            _choose_seed(cfg, start)
            if start.is_finished:
                explain_finished(folder, start, root)
                return None
            stamp = timestamp()
        with logging_to(folder.local / f"{stamp}.log", cfg.get("log_level", "INFO")):
            with stop_signal.raising(), self._recording_failure(start):
                runner = self._build(start, stamp)
            with profiling(runner, self.options.profile, folder.local, extras_of(root).max_iters):
                self.preflight.check_checkpoint(folder.path)
                if is_main():  # This comes last, so that a faulty config costs no checkpoint.
                    self._move_replaced_checkpoints(start, stamp)
                wait_for_ranks()
                del start  # Its checkpoint may take gigabytes.
                return run_loop(runner, cfg, self.name, folder, overwrites=self.options.overwrite)

    def _build(self, start: Start, stamp: str) -> Runner:
        """Build the runner, and make each stage's checks as soon as what they need is there."""
        cfg = self.cfg
        self.preflight.check_data(cfg)
        datasets = framework().build_datasets(cfg)
        forget_folders()
        require_usable(datasets)
        self.preflight.check_pipeline(cfg, datasets)
        build = Build(mirror_of=self.folder.workspace.mirror_of, timestamp=stamp)
        runner = framework().build_runner(cfg, datasets, self.device, build)
        if start.checkpoint is not None:
            say(f"Resuming from {start.checkpoint.name}.")
            recorded = start.checkpoint.state.get("stack", {})
            for finding in compare_stacks(recorded, start.checkpoint.name):
                show_finding(finding)
            compare_experiments(start.checkpoint, runner.settings, must_match=start.is_automatic)
            runner.resume_opened(start.checkpoint)
        elif cfg.get("load_from"):
            cfg.load_from = find_checkpoint(cfg.load_from)
            load_initial_weights(runner, cfg)
        self.preflight.check_model(cfg, runner)
        return runner

    @contextmanager
    def _recording_failure(self, start: Start) -> Iterator[None]:
        """Put an error in the result file, unless that file belongs to another run."""
        try:
            yield
        except Exception as error:
            has_changed = isinstance(error, OdetError) and error.finding.code == "run-changed"
            folder = self.folder
            if is_main() and not has_changed and (start.is_automatic or not folder.checkpoints()):
                message = describe_failure(error, self.cfg)
                record_early_failure(folder.local, self.name, error, message)
            raise

    def _move_replaced_checkpoints(self, start: Start, stamp: str) -> None:
        named = None if start.is_automatic else start.checkpoint
        if named and (place := self.folder.move_away(self.folder.replaced_by(named), stamp)):
            say(f"The checkpoints that this run replaces are now in {place}.", "yellow")


def _require_world_size(stated: int | None) -> None:
    if stated not in (None, world_size()):
        raise UsageError(
            f"This run has {world_size()} device(s).",
            where=f"--world-size {stated}",
            remedy="The flag only describes the real run to a rehearsal. To start more ranks, "
            "use --nproc.",
        )


def _adapt_config(cfg: Config, run_folder: Path) -> Path:
    """Apply debug flags, scale the learning rate and place the outputs. Returns the run folder."""
    root = Section.of(cfg)
    apply_flags(root)
    scale_learning_rate(root, world_size())
    cfg.work_dir = str(run_folder)
    for hook, setting in output_folders(root):
        hook.set(setting, str(on_bucket(Path(hook.get(setting)))))
    if has_cut_data():
        confine_outputs(root, Path(cfg.work_dir, DEBUG_FOLDER))
    return Path(cfg.work_dir)


def _choose_seed(cfg: Config, start: Start) -> None:
    if cfg.get("seed") is None:
        recorded = start.checkpoint.meta.get("seed") if start.checkpoint else None
        cfg.seed = from_main(draw_seed) if recorded is None else int(recorded)
