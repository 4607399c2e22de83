"""What the stages of a rehearsal share, and what each attempt has to itself."""

import gc
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from odet.checks.context import Context
from odet.checks.model.measures import Measures
from odet.checks.requirements import require_usable
from odet.config.load import Loaded, copy_config
from odet.config.sections import Section, flatten
from odet.config.settings import CheckpointFiles, load_in_main_process
from odet.config.splits import longest_side, sources
from odet.data.built_datasets import Datasets
from odet.distributed.devices import choose_device
from odet.distributed.ranks import from_main, is_main
from odet.engine.build import Build
from odet.engine.debug_flags import confine_outputs
from odet.engine.initial_weights import load_by_class_name, load_initial_weights
from odet.engine.log import logging_to
from odet.engine.norms import unsynchronise
from odet.engine.runner import Runner
from odet.flags import flags_on
from odet.framework import Config, framework
from odet.rehearsal import omissions
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.fast_forward.hook_crashes import HookCrashes
from odet.rehearsal.fast_forward.plan import Schedule
from odet.rehearsal.fast_forward.recording import ScheduleRecorder, StateRecorder
from odet.rehearsal.fast_forward.runner import FastForwardRunner, FinishedPass
from odet.rehearsal.report import Report
from odet.rehearsal.retry import CrashListener, blaming_unset_weights
from odet.rehearsal.script import ScriptedRun
from odet.rehearsal.shrink import Scale, shrink, shrink_for_script
from odet.runtime.options import Options
from odet.runtime.session import as_one_job, ending_together, process_settings
from odet.storage.checkpoints import Checkpoint, load_all_weights
from odet.storage.loading import NotDownloadedError, absent_weights_skipped
from odet.storage.workspace import Workspace, workspace_for
from odet.virtual_gpu.device import active_gpu, is_virtual

LOG_FILE = "rehearsal.log"
_BATCH_AT_REAL_SIZE = 8
_SPARE_FOLDER = "rehearsal"
"""Inside the debug folder, for when that holds the checkpoints of a run with debug flags."""


@dataclass(kw_only=True)
class Rehearsal:
    """The state of the stages that run once, at full size."""

    cfg: Config
    """With a seed, a scaled learning rate and data that is here, but never shrunk."""
    context: Context
    collector: FindingCollector
    report: Report
    options: Options
    device: torch.device
    workspace: Workspace
    debug_folder: Path
    work_dir: Path
    """Where the runners write."""
    scratch: Path
    """Where synthetic data goes."""
    saved_files: set[Path]
    scripted: ScriptedRun | None = None
    """The project's script, if that builds the datasets and the runners."""
    flags_set_by_user: list[str] = field(default_factory=flags_on)
    has_datasets: bool = False
    """Whether the full-size datasets could be built, and their pipelines tried."""
    runners_built: int = 0
    schedule: Schedule = field(init=False)
    counted: "Attempt" = field(init=False)
    """The attempt whose findings count."""

    @property
    def root(self) -> Section:
        return replace(Section.of(self.cfg), changes=self.collector.changes)

    @property
    def real_size(self) -> Scale:
        """Only the virtual GPU can take a step without computing it."""
        return Scale(
            None, False, _BATCH_AT_REAL_SIZE, computes_features=not is_virtual(self.device)
        )

    def is_shrunk_at(self, scale: Scale) -> bool:
        return (scale.long_side or math.inf) < (longest_side(self.root) or 0)

    def is_synthetic(self, split: str) -> bool:
        files = (source.get("ann_file") for source in sources(self.root, split))
        return any(
            isinstance(file, str) and Path(file).is_relative_to(self.scratch) for file in files
        )

    @contextmanager
    def new_attempt(self, scale: Scale, on_crash: CrashListener) -> Iterator["Attempt"]:
        """It works on copies, so an attempt that is given up leaves no trace in the report."""
        collector, context = self.collector.for_attempt(), copy(self.context)
        collector.on_crash, context.findings = on_crash, list(context.findings)
        context.not_tested, context.on_crash = collector.not_tested, collector.add_crash
        attempt = Attempt(self, scale, copy_config(self.cfg), context, collector)
        try:
            yield attempt
        except (Exception, SystemExit):
            # It ends the rehearsal, whose report should have what came before it.
            self.collector.merge(collector)
            raise
        finally:
            attempt.release_runner()


class Attempt:
    """The state of the stages that run on a shrunk config, and may be retried less shrunk."""

    # Each is set by the stage that makes it.
    datasets: Datasets
    runner: FastForwardRunner
    recorder: ScheduleRecorder
    first_pass: FinishedPass

    def __init__(
        self,
        rehearsal: Rehearsal,
        scale: Scale,
        cfg: Config,
        context: Context,
        collector: FindingCollector,
    ) -> None:
        self.rehearsal, self.scale, self.cfg = rehearsal, scale, cfg
        self.context, self.collector = context, collector
        self.root = replace(Section.of(cfg), changes=collector.changes)
        self.hook_crashes = HookCrashes(collector, is_alone=not rehearsal.options.on_all_ranks)
        self.has_all_weights = True
        self.saved_state = StateRecorder()
        self.learning_rates: dict[int, float] = {}
        self.checkpoint: Checkpoint | None = None
        self.measures = Measures()
        self._has_changed_datasets = False

    def prepare_data(self) -> None:
        """Shrink the config, and build the small datasets from it."""
        shared, root = self.rehearsal, self.root
        how = shrink_for_script if shared.scripted else shrink
        how(root, self.scale, shared.device, shared.flags_set_by_user)
        omissions.skip_unfit_hooks(root, self.collector)
        confine_outputs(root, shared.work_dir)
        if shared.options.pdb:  # A debugger cannot stop in a loader worker.
            load_in_main_process(root)
        self.build_datasets()

    def prepare_runner(self) -> FastForwardRunner:
        """Build the first runner, without the weights that are not on this machine."""
        self.context.resumed_from = omissions.take_resumed_checkpoint(self.root, self.collector)
        self.has_all_weights = omissions.skip_absent_weights(
            self.root, self.collector, keeps_names=self.scale.keeps_weights_names
        )
        with blaming_unset_weights(self.root):
            self.runner = self.build_runner_at_start()
        return self.runner

    def build_datasets(self) -> None:
        if not self.rehearsal.scripted:  # A script builds them with each runner.
            self.datasets = framework().build_datasets(self.cfg)
            require_usable(self.datasets)

    def build_runner(self, *, fast_forwards: bool = True) -> Any:
        shared = self.rehearsal
        if shared.runners_built:
            gc.collect()  # Frees the last runner, or two models would be in memory at once.
        shared.runners_built += 1
        if self._has_changed_datasets:
            self.build_datasets()
            self._has_changed_datasets = False
        if not distributed.is_initialized():  # MMCV's SyncBN cannot even be built without ranks.
            unsynchronise()
        build = Build(
            base=FastForwardRunner if fast_forwards else Runner,
            mirror_of=shared.workspace.mirror_of,
            timestamp=Path(LOG_FILE).stem,
            steps_per_epoch=shared.schedule.steps_per_epoch,
            stands_for_ranks=(shared.options.world_size or 1) > 1,
        )
        with absent_weights_skipped(self.go_without):
            if scripted := shared.scripted:
                run, script, adoption = (
                    scripted.start(self.cfg),
                    scripted.script,
                    framework().adoption,
                )
                self.datasets = adoption.datasets_of(run, script)
                runner = adoption.adopt(
                    run, script, self.cfg, shared.device, build, self.collector.not_tested
                )
            else:
                runner = framework().build_runner(self.cfg, self.datasets, shared.device, build)
        if not self.has_all_weights:
            omissions.fit_frozen_norms(runner.model)
        runner.guard.saves_replay = runner.heeds_metrics = False
        return runner

    def go_without(self, weights: str, why: Exception) -> None:
        """For weights that a constructor loads, such as those in a teacher's own config."""
        self.has_all_weights = False
        keys = (key for key, value in flatten(self.root.values) if str(value) == weights)
        omissions.report_absent_weights(weights, why, next(keys, "model"), self.collector)

    def build_runner_at_start(self, *, fast_forwards: bool = True) -> Any:
        """With the weights that the real run starts from, as far as they are on this machine."""
        runner = self.build_runner(fast_forwards=fast_forwards)
        if self.context.resumed_from is not None:
            load_all_weights(runner.detector, self.context.resumed_from)
        elif self.cfg.get("load_from") and not self.rehearsal.scripted:
            try:
                load_initial_weights(runner, self.cfg)
            except NotDownloadedError as weights:
                self.collector.not_tested(
                    f"the weights {weights}, which load_from does not replace"
                )
                omissions.fit_frozen_norms(runner.model)
                load_by_class_name(
                    runner, self.cfg, framework().read_initial_weights(self.cfg.load_from)
                )
        return runner

    def new_recorder(
        self, on_first_checkpoint: Callable[[Path], None] | None = None
    ) -> ScheduleRecorder:
        schedule, saved_files = self.rehearsal.schedule, self.rehearsal.saved_files
        return ScheduleRecorder(schedule, self.collector, saved_files, on_first_checkpoint)

    def release_runner(self) -> None:
        """Let go of everything that holds the model, so that its memory can be freed."""
        if runner := vars(self).pop("runner", None):
            self._has_changed_datasets = runner.has_changed_datasets
        for name in ("runner", "training", "evaluation"):
            vars(self.context).pop(name, None)

    def open_checkpoint(self, file: Path) -> None:
        """Open it as a restarted job would, which is from the bucket if there is one."""

        def on_rank_zero() -> tuple[Checkpoint, int]:
            workspace, size = self.rehearsal.workspace, file.stat().st_size
            self.collector.enter("checkpoint")
            workspace.upload(wait=True)
            workspace.note_checkpoints()  # So that they are removed from the bucket in the end.
            opened = (
                workspace.open_checkpoint(file) if workspace.mirror_of else Checkpoint.read(file)
            )
            return opened, size

        self.checkpoint, self.context.checkpoint_bytes = from_main(on_rank_zero)


@contextmanager
def started(
    loaded: Loaded, options: Options, run_folder: Path, collector: FindingCollector, report: Report
) -> Iterator[Rehearsal]:
    """Prepare the process and the debug folder, and put both back afterwards."""
    os.environ["DRY_RUN"] = "True"  # todd passes this to `eval`.
    cfg, gpu, saved = loaded.cfg, active_gpu(), set[Path]()
    device = gpu.device if gpu else choose_device(options.device)
    collector.cfg = copy_config(cfg)
    context = Context(
        copy_config(cfg),
        loaded.origins,
        run_folder,
        options.world_size,
        is_rehearsal=True,
        findings=list(loaded.findings),
        not_tested=collector.not_tested,
        on_crash=collector.add_crash,
    )
    with (
        as_one_job(cfg, device) if options.on_all_ranks else nullcontext(),
        _debug_workspace(options.debug_folder(run_folder), Section.of(cfg)) as (
            workspace,
            debug_folder,
        ),
        logging_to(debug_folder / LOG_FILE, cfg.get("log_level", "INFO"), mode="w"),
        process_settings(cfg, device, options, download=False),
        tempfile.TemporaryDirectory(prefix="odet-synthetic-") as scratch,
        _work_dir_without_leftovers(debug_folder, saved) as work_dir,
        ending_together(cfg),
    ):
        yield Rehearsal(
            cfg=cfg,
            context=context,
            collector=collector,
            report=report,
            options=options,
            device=device,
            workspace=workspace,
            debug_folder=debug_folder,
            work_dir=work_dir,
            scratch=Path(scratch),
            saved_files=saved,
        )


@contextmanager
def _debug_workspace(folder: Path, root: Section) -> Iterator[tuple[Workspace, Path]]:
    """With the folder that this rank writes in. On a bucket, it works as the real run will."""
    if not is_main():
        with tempfile.TemporaryDirectory(prefix="odet-") as scratch:
            yield Workspace(), Path(scratch)
        return
    places = frozenset((folder, folder / _SPARE_FOLDER))
    checkpoints = replace(CheckpointFiles.of(folder, root), folders=places)
    with workspace_for(folder, checkpoints) as workspace:
        yield workspace, workspace.local(folder)


@contextmanager
def _work_dir_without_leftovers(folder: Path, saved: set[Path]) -> Iterator[Path]:
    """The runners' work folder. In the end, `saved` and its other new checkpoints are deleted."""
    if any(folder.glob("*.pth")):
        folder /= _SPARE_FOLDER
    earlier = set(folder.rglob("*.pth"))
    (folder / f"{LOG_FILE}.json").unlink(missing_ok=True)
    for log in (folder / Path(LOG_FILE).stem).glob("vis_data/*.json"):  # MMEngine's.
        log.unlink()
    try:
        yield folder
    finally:
        inside = {file for file in saved if file.is_relative_to(folder.absolute())}
        for file in (set(folder.rglob("*.pth")) - earlier) | inside:
            file.unlink(missing_ok=True)
        (folder / "last_checkpoint").unlink(missing_ok=True)  # MMEngine's names a deleted one.
