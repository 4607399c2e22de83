"""Turn a config of MMDetection 3 into a runner. Training and rehearsal both use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import mmdet
import torch
from mmdet.registry import HOOKS
from mmengine import hooks
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import Runner as StockRunner

from odet.backends.mmdet3 import evaluation, loops
from odet.backends.mmdet3.configs import SCOPE, enter_scope, mixes_precision, require_scope
from odet.backends.mmdet3.hooks import SafeCheckpointHook
from odet.backends.mmdet3.loader import build_loader
from odet.backends.mmdet3.runner import MmengineRunner
from odet.config.components import component_class
from odet.config.dump import config_text
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.config.settings import resume_source, runner_settings
from odet.data.built_datasets import Datasets, label_names
from odet.diagnostics.findings import OdetError
from odet.engine.build import (
    PLAIN_BUILD,
    Build,
    environment_text,
    register_first_hooks,
    register_stopping,
    seed_of_rank,
    settings_to_compare_on_resume,
    without_resuming,
    working_copy,
)
from odet.engine.log import prints_logged
from odet.engine.runner import runner_with
from odet.engine.speed.kernels import fuse
from odet.engine.speed.precision import bad_setting, half_type
from odet.engine.tiled_inference import ValidationTiling
from odet.framework import Config


def build_runner(
    cfg: Config, data: Datasets, device: torch.device, build: Build = PLAIN_BUILD
) -> MmengineRunner:
    meta, settings = _meta(cfg, data), settings_to_compare_on_resume(cfg, data)
    run_folder, root = Path(cfg.work_dir), Section.of(cfg := working_copy(cfg, build))
    _adapt(root, device, validates=data.val is not None)
    runner = _runner_class(root, device, build).from_cfg(cfg)
    enter_scope(root.get("default_scope"))
    runner.meta = {"env_info": environment_text(runner.wrapped_model), **meta}
    runner.detector.CLASSES, runner.is_mirrored = meta["CLASSES"], build.mirror_of is not None
    runner.by_epoch = runner_settings(root).get("max_epochs") is not None
    runner.message_hub.update_info_dict({"epoch": 0, "iter": 0})  # Some preprocessors read them.
    loader = runner._train_dataloader = build_loader(cfg, "train", data.train)
    loader.steps_per_epoch = build.steps_per_epoch or len(loader)
    runner._train_loop = runner.build_train_loop(runner._train_loop)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    for optimizer in runner.optimizers.values():
        fuse(optimizer)
    runner.prepare({"train": loader}, seed_of_rank(cfg), settings, resume_source(root))
    runner.build_schedulers()
    register_first_hooks(runner, cfg, run_folder)
    saving = (hook for hook in runner.hooks if isinstance(hook, hooks.CheckpointHook))
    runner.checkpoint_hook = next(iter([*map(SafeCheckpointHook.adopt, saving)]), None)
    if data.val is not None:
        _register_evaluation(runner, cfg, data)
    register_stopping(runner, cfg)
    loops.attach(runner)
    return runner


def _adapt(root: Section, device: torch.device, *, validates: bool) -> None:
    """Turn odet's settings into MMEngine's, and take out what odet does itself."""
    extras = extras_of(root)
    root.set("default_scope", root.get("default_scope", SCOPE))
    require_scope(root.get("default_scope"))
    root.set("launcher", "none")
    for name in () if validates else ("val_cfg", "val_dataloader", "val_evaluator"):
        root.set(name, None)
    if extras.multigrid:
        raise bad_setting("multigrid", "It is for MMDetection 2.", "Switch it off.")
    if extras.load_best_model_at_end and validates:
        hook = root.ensure(keys().checkpoint)
        hook.values.setdefault("type", "CheckpointHook")
        hook.set("save_best", hook.get("save_best", "auto"))
    if extras.uses_amp and mixes_precision(root):
        message = "optim_wrapper's type mixes precision already."
        raise bad_setting("amp", message, "Keep either that wrapper or amp.")
    if half_type(extras, device) == torch.float16:
        if (kind := root.get("optim_wrapper.type", "OptimWrapper")) != "OptimWrapper":
            message = f"fp16 needs a loss scale, which {kind} would not apply."
            raise bad_setting("amp_dtype", message, "Choose bf16, which needs none.")
        root.set("optim_wrapper.type", _ScalingWrapper)
        root.set("optim_wrapper.loss_scale", float(extras.amp_loss_scale or 0) or "dynamic")


class _ScalingWrapper(AmpOptimWrapper):
    """Only scales the loss. odet has chosen which parts of the model compute in half precision."""

    @contextmanager
    def optim_context(self, model: Any) -> Iterator[None]:
        with OptimWrapper.optim_context(self, model):
            yield


def _runner_class(root: Section, device: torch.device, build: Build) -> Any:
    """odet's runner in place of the config's. A user's subclass keeps its own methods."""
    kind = root.get("runner_type", "Runner")
    configured = component_class({"type": kind}, "runner")
    if configured is None or not issubclass(configured, StockRunner):
        raise OdetError(
            f"{kind!r} is not a subclass of MMEngine's Runner, which odet builds on.",
            code="bad-config",
            where="runner_type",
            remedy="Remove the setting, or start the project's script with `odet run`.",
        )
    ours = runner_with(build.base, MmengineRunner)
    bases = (ours,) if configured is StockRunner else (configured, ours)
    return type(configured.__name__, bases, {"device": device, "build": build})


def _register_evaluation(runner: MmengineRunner, cfg: Config, data: Datasets) -> None:
    runner._val_dataloader = build_loader(cfg, "val", data.val)
    with prints_logged():
        hook = runner.evaluation_hook = evaluation.EvaluationHook(runner)
    runner.register_hook(hook, evaluation.PRIORITY)
    if side := extras_of(Section.of(cfg)).tile_size:
        hook.tiling = ValidationTiling(Section.of(cfg), side)
    if data.val_for_loss is not None:
        hook.loss_loader = build_loader(cfg, "val_for_loss", data.val_for_loss)


def build_config_hooks(cfg: Config, device: torch.device) -> Iterator[Callable[[], object]]:
    root = Section(plain(Section.of(cfg).values))
    yield partial(_adapt, root, device, validates=not cfg.get("no_validate"))
    for hook in root.sections(keys().checkpoint):
        hook.drop("priority")
        yield partial(HOOKS.build, hook.values)


def _meta(cfg: Config, data: Datasets) -> dict[str, Any]:
    return {
        "mmdet_version": mmdet.__version__,
        "config": config_text(without_resuming(cfg)),
        "seed": cfg.seed,
        "CLASSES": label_names(data.train),
    }
