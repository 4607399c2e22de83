"""Make the runner that a script has built one of odet's, with its model, loaders and hooks."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmcv import Config
from mmcv import runner as stock
from mmcv.parallel import collate, is_module_wrapper
from mmdet.utils import get_root_logger
from torch.utils.data import DataLoader, IterableDataset

from odet.backends.mmdet2.evaluation import EvaluationHook
from odet.backends.mmdet2.hooks import CheckpointHook, why_hook_cannot_be_rehearsed
from odet.backends.mmdet2.loader import build_loader
from odet.backends.mmdet2.model import OnDevice
from odet.backends.mmdet2.runner import runner_class
from odet.backends.mmdet2.script import StartedRun, start_run
from odet.data.built_datasets import Datasets, label_names
from odet.diagnostics.user_code import is_user_code
from odet.engine.build import Build
from odet.engine.debug_flags import confine_runner
from odet.engine.loader import Loader
from odet.engine.nan_guard import NanGuardHook
from odet.engine.scripts import cannot_rehearse
from odet.project.script import Script
from odet.seeding import seed_host

__all__ = ["adopt", "datasets_of", "start_run"]

_BATCHES_DRAWN = 1000
_EVALUATION_SETTINGS = ("start", "interval", "by_epoch", "save_best", "rule")


class ScriptLoader(Loader):
    """Draws its batches from the script's sampler, and joins them with the script's function."""

    def __init__(self, theirs: DataLoader[Any], seed: int) -> None:
        self._theirs = theirs
        settings = {"collate_fn": theirs.collate_fn, "num_workers": min(theirs.num_workers, 1)}
        super().__init__(
            theirs.dataset, seed=seed, rank=0, batch_sampler=theirs.batch_sampler, **settings
        )
        vars(self).update(sampler=theirs.sampler, batch_size=theirs.batch_size)
        self._first_batches: list[list[int]] = []
        # A sampler or a collate function of the project's may need a batch of a certain mix.
        joins = getattr(self.collate_fn, "func", self.collate_fn)
        has_own_sampler = any(map(is_user_code, (theirs.sampler, theirs.batch_sampler)))
        self.takes_any_images = joins is collate and not has_own_sampler

    def _batches_of(self, epoch: int) -> list[list[int]]:
        """The first few, for any epoch. A sampler may be slow to start, or never end."""
        if not self._first_batches:
            seed_host(0)  # Some shuffle with the global generators.
            self._first_batches = list(islice(self._theirs.batch_sampler or (), _BATCHES_DRAWN))
        return self._first_batches


def datasets_of(started: StartedRun, script: Script) -> Datasets:
    loaders = _loaders_by_phase(started, script)
    evaluating = _evaluation_hooks(started.runner)
    return Datasets(
        train=loaders["train"].dataset,
        val=evaluating[0].dataloader.dataset if evaluating else None,
        val_for_loss=loaders["val"].dataset if "val" in loaders else None,
    )


def _loaders_by_phase(started: StartedRun, script: Script) -> dict[str, Any]:
    phases = (phase for phase, _ in started.workflow)
    loaders = dict(zip(phases, started.loaders, strict=False))
    if "train" not in loaders:
        raise cannot_rehearse(script, "its workflow does not train")
    for loader in loaders.values():
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            kind = type(loader).__name__
            raise cannot_rehearse(script, f"its {kind} is no DataLoader over an indexed dataset")
    return loaders


def _evaluation_hooks(runner: Any) -> list[Any]:
    """By what they hold, since those of early releases share no base class with MMCV's."""
    return [
        hook
        for hook in runner.hooks
        if isinstance(getattr(hook, "dataloader", None), DataLoader)
        and hasattr(hook, "eval_kwargs")
    ]


def adopt(
    started: StartedRun,
    script: Script,
    cfg: Config,
    device: torch.device,
    build: Build,
    not_tested: Callable[[str], None],
) -> Any:
    """The same object, at step 0, with odet's runner among its classes."""
    runner, theirs = started.runner, _loaders_by_phase(started, script)
    confine_runner(runner, Path(cfg.work_dir))
    runner.__class__ = runner_class(type(runner), build.base)
    if own_save := vars(runner).pop("save_checkpoint", None):
        runner.users_save = own_save
    model = runner.model.module if is_module_wrapper(runner.model) else runner.model
    runner.model = OnDevice(model, device)
    runner.logger, runner._epoch, runner._iter = get_root_logger(), 0, 0
    names = {"CLASSES": label_names(theirs["train"].dataset)}
    runner.meta = {"env_info": "", "config": "", **names, **(runner.meta or {})}
    loaders: dict[str, Loader] = {key: ScriptLoader(one, cfg.seed) for key, one in theirs.items()}
    runner.workflow, runner.timestamp = started.workflow, build.timestamp
    loaders["train"].steps_per_epoch = build.steps_per_epoch or len(loaders["train"])
    runner.prepare(loaders, cfg.seed, {}, None)
    for hook in list(runner.hooks):
        if why := why_hook_cannot_be_rehearsed({"type": type(hook)}):
            runner.hooks.remove(hook)
            not_tested(f"{type(hook).__name__}: {why}")
        elif isinstance(hook, stock.OptimizerHook):
            runner.optimizer_hook = hook
        elif isinstance(hook, stock.CheckpointHook):
            runner.checkpoint_hook = CheckpointHook.adopt(hook)
    runner.guard = NanGuardHook(runner, Path(cfg.work_dir))
    _adopt_evaluation(runner, cfg, not_tested)
    return runner


def _adopt_evaluation(runner: Any, cfg: Config, not_tested: Callable[[str], None]) -> None:
    """odet's hook takes the schedule, as it can skip work. One of the project's also runs, once."""
    hooks = _evaluation_hooks(runner)
    for hook in hooks:
        if is_user_code(hook):
            not_tested(f"{type(hook).__name__} after its first evaluation")
            _evaluate_once(runner, hook, cfg.seed)
        else:
            runner.hooks.remove(hook)
    for hook in hooks[:1]:
        settings = {name: vars(hook)[name] for name in _EVALUATION_SETTINGS if name in vars(hook)}
        loader = build_loader(cfg, "val", hook.dataloader.dataset)
        runner.evaluation_hook = EvaluationHook(loader, **settings, **hook.eval_kwargs)
        runner.register_hook(runner.evaluation_hook, "LOW")


def _evaluate_once(runner: Any, hook: Any, seed: int) -> None:
    loader = hook.dataloader = ScriptLoader(hook.dataloader, seed)

    def batches() -> Iterator[Any]:
        runner._hooks = [other for other in runner.hooks if other is not hook]
        return loader.fetch()

    loader.batch_source = batches
