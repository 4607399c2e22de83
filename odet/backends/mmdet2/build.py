"""Turn a config of MMDetection 2 into a runner. Training and rehearsal both use it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mmcv
import mmdet
import torch
from mmcv import Config
from mmcv.runner import HOOKS, RUNNERS, get_dist_info
from mmdet.utils import get_root_logger
from torch.utils.data import DataLoader, TensorDataset

from odet.backends.common.available import find
from odet.backends.mmdet2.evaluation import EvaluationHook
from odet.backends.mmdet2.loader import build_loader
from odet.backends.mmdet2.model import OnDevice, build_model
from odet.backends.mmdet2.runner import MmcvRunner, runner_class
from odet.backends.mmdet2.speed.fast_pipeline import speed_up
from odet.backends.mmdet2.speed.multigrid import MultigridHook
from odet.backends.mmdet2.speed.precision import amp_optimizer_hook
from odet.config.components import component_class
from odet.config.dump import config_text
from odet.config.extras import extras_of, wants_val_loss
from odet.config.sections import Section
from odet.config.settings import (
    resume_source,
    runner_settings,
)
from odet.config.splits import workflow
from odet.data.built_datasets import Datasets, label_names
from odet.distributed.ranks import wait_for_ranks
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
from odet.engine.loader import Loader
from odet.engine.speed.kernels import fuse, tune
from odet.engine.tiled_inference import ValidationTiling
from odet.seeding import seed_everything

# The one that MMDetection's own training uses, which is MMCV's until 2.24.
build_optimizer = find("apis.train.build_optimizer") or mmcv.runner.build_optimizer


def build_runner(
    cfg: Config, data: Datasets, device: torch.device, build: Build = PLAIN_BUILD
) -> MmcvRunner:
    meta, settings = _meta(cfg, data), settings_to_compare_on_resume(cfg, data)
    run_folder, cfg = Path(cfg.work_dir), working_copy(cfg, build)
    seed_everything(seed := seed_of_rank(cfg))
    model = OnDevice(build_model(cfg, for_training=True), device)
    model.module.CLASSES = meta["CLASSES"]
    tune(model.module, extras_of(Section.of(cfg)), device)
    _synchronise(model, cfg)

    arguments = runner_settings(Section.of(cfg))
    runner = runner_class(
        _configured_runner(arguments.pop("type", "EpochBasedRunner")), build.base
    )(
        model=model,
        optimizer=build_optimizer(model, cfg.optimizer),
        work_dir=str(cfg.work_dir),
        logger=get_root_logger(),
        meta={"env_info": environment_text(model), **meta},
        **arguments,
    )
    runner.is_mirrored, runner.workflow = build.mirror_of is not None, workflow(cfg)
    runner.timestamp = build.timestamp or runner.timestamp
    for optimizer in runner.optimizers.values():
        fuse(optimizer)
    loaders = _workflow_loaders(cfg, data, device)
    loaders["train"].steps_per_epoch = build.steps_per_epoch or len(loaders["train"])
    runner.prepare(loaders, seed, settings, resume_source(Section.of(cfg)))
    _register_hooks(runner, cfg, data, run_folder)
    return runner


def _synchronise(model: OnDevice, cfg: Config) -> None:
    if get_dist_info()[1] > 1:
        wait_for_ranks()  # Ranks open their data at different speeds.
        model.synchronise_gradients(
            find_unused_parameters=cfg.get("find_unused_parameters", False),
            deterministic=cfg.get("deterministic", False),
        )


def _configured_runner(kind: str | type) -> type:
    if (found := component_class({"type": kind}, "runner")) is None:
        raise KeyError(f"{kind} is not in the {RUNNERS.name} registry")
    return found


def _workflow_loaders(cfg: Config, data: Datasets, device: torch.device) -> dict[str, Loader]:
    if extras_of(Section.of(cfg)).fast_loader:
        for _, dataset in data.by_split():
            speed_up(dataset, device)
    loaders = {"train": build_loader(cfg, "train", data.train)}
    if "val" in dict(workflow(cfg)):
        loaders["val"] = build_loader(cfg, "val_for_loss", data.val_for_loss)
    return loaders


def _register_hooks(runner: MmcvRunner, cfg: Config, data: Datasets, run_folder: Path) -> None:
    extras = extras_of(Section.of(cfg))
    register_first_hooks(runner, cfg, run_folder)
    if extras.multigrid:
        cfg.lr_config = cfg.get("lr_config") or {"policy": "fixed"}
        MultigridHook().register(runner)
    runner.optimizer_hook = build_optimizer_hook(cfg, runner.model.output_device)
    runner.register_training_hooks(
        lr_config=cfg.get("lr_config"),
        optimizer_config=runner.optimizer_hook,
        checkpoint_config=cfg.get("checkpoint_config"),
        log_config=cfg.get("log_config"),
        momentum_config=cfg.get("momentum_config"),
        custom_hooks_config=cfg.get("custom_hooks"),
    )
    if data.val is not None:
        evaluation = build_evaluation(cfg, build_loader(cfg, "val", data.val))
        runner.register_hook(evaluation, "LOW")
        runner.evaluation_hook = evaluation
        if extras.tile_size:
            evaluation.tiling = ValidationTiling(Section.of(cfg), extras.tile_size)
        if wants_val_loss(Section.of(cfg)):
            evaluation.loss_loader = build_loader(cfg, "val_for_loss", data.val_for_loss)
    register_stopping(runner, cfg)


def build_config_hooks(cfg: Config, device: torch.device) -> Iterator[Callable[[], object]]:
    """Yield functions that each build one hook from the config alone, to test its settings."""
    yield lambda: build_optimizer_hook(cfg, device)
    if not cfg.get("no_validate"):
        yield lambda: build_evaluation(cfg, DataLoader(TensorDataset(torch.empty(0))))


def build_evaluation(cfg: Config, loader: DataLoader[Any]) -> EvaluationHook:
    settings = dict(cfg.get("evaluation") or {})
    if runner_settings(Section.of(cfg)).get("max_epochs") is None:
        settings["by_epoch"] = False
    if extras_of(Section.of(cfg)).load_best_model_at_end:
        settings["save_best"] = settings.get("save_best") or "auto"
    return EvaluationHook(loader, **settings)


def build_optimizer_hook(cfg: Config, device: torch.device) -> Any:
    """The hook that steps the optimizer: `optimizer_config`, with a loss scale for fp16."""
    if cfg.get("optimizer_config", {}) is None:
        return None  # The model steps its own optimizers.
    settings = {"type": "OptimizerHook", **cfg.get("optimizer_config", {})}
    if (extras := extras_of(Section.of(cfg))).uses_amp:
        return amp_optimizer_hook(settings, extras, device)
    if cfg.get("fp16") is not None:
        if settings["type"] in ("OptimizerHook", "GradientCumulativeOptimizerHook"):
            settings["type"] = settings["type"].replace("OptimizerHook", "Fp16OptimizerHook")
        settings.update(cfg.fp16)
    return HOOKS.build(settings)


def _meta(cfg: Config, data: Datasets) -> dict[str, Any]:
    """What stock MMDetection keeps in a checkpoint's `meta` and on the JSON log's first line."""
    return {
        "mmcv_version": mmcv.__version__,
        "mmdet_version": mmdet.__version__,
        "config": config_text(without_resuming(cfg)),
        "seed": cfg.seed,
        "exp_name": Path(cfg.filename or "config.py").name,
        "CLASSES": label_names(data.train),
    }
