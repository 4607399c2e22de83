"""odet's runner on top of MMEngine's."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mmengine
import torch
from mmengine import hooks
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner as StockRunner
from mmengine.runner.checkpoint import _load_checkpoint_to_model, weights_to_cpu
from mmengine.visualization import Visualizer
from torch import nn
from torch.optim import Optimizer

from odet.backends.mmdet3.log import logger
from odet.backends.mmdet3.model import OnDevice, build_model, loss_of
from odet.backends.mmdet3.schedulers import catch_up
from odet.config.extras import extras_of
from odet.config.sections import Section, plain
from odet.diagnostics.findings import OdetError
from odet.diagnostics.user_code import is_user_function
from odet.distributed.ranks import joined_ranks
from odet.engine.build import Build, seed_of_rank
from odet.engine.hooks import EngineHook
from odet.engine.runner import Runner
from odet.engine.speed.kernels import tune
from odet.seeding import seed_everything
from odet.storage.checkpoints import Checkpoint, portable

_OWN_STAGES = {
    "before_train": "before_run",
    **{name: name for name in ("before_train_iter", "after_train_iter", "after_run")},
}
_EPOCH_STAGES = ("before_train_epoch", "after_train_epoch")
_SHAPE_THE_SCHEDULE = ("param_scheduler", "optim_wrapper", "train_cfg")


def _of_loop(name: str) -> Any:
    """The loop has the counters that MMCV's runner had itself."""
    return property(
        lambda runner: getattr(runner.train_loop, name),
        lambda runner, value: setattr(runner.train_loop, name, value),
    )


class MmengineRunner(Runner, StockRunner):
    # The class that `build_runner` makes for one run has these two.
    device: torch.device
    build: Build

    wrapped_model: OnDevice
    data_batch: Any = None
    _epoch, _iter, _max_iters = _of_loop("_epoch"), _of_loop("_iter"), _of_loop("_max_iters")
    _inner_iter = 0
    _has_begun = _is_ahead = False
    _left_out: tuple[Any, ...] = ()
    """Hooks that take no part in the current evaluation."""

    # Building. odet has set the process up, and writes the log and the config itself.

    def setup_env(self, env_cfg: Mapping[str, Any]) -> None:
        self._rank, self._world_size = joined_ranks()
        self._distributed = self._world_size > 1
        self._timestamp = self.build.timestamp or time.strftime("%Y%m%d_%H%M%S")
        # These are kept by name, so a second runner would get the first one's.
        MessageHub._instance_dict.clear()
        visualizers = [Visualizer]
        for cls in visualizers:
            visualizers += cls.__subclasses__()
            cls._instance_dict.clear()

    def set_randomness(self, *args: Any, **kwargs: Any) -> None:
        self._seed, self._deterministic = self.cfg.seed, self.cfg.get("deterministic", False)

    def build_logger(self, *args: Any, **kwargs: Any) -> Any:
        return logger()

    def build_model(self, model: Any) -> nn.Module:
        seed_everything(seed_of_rank(self.cfg))
        return build_model(self.cfg, for_training=True)

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        """As in MMEngine, hooks get a wrapper only on several devices."""
        self.wrapped_model = OnDevice(model, self.device)
        tune(model, extras_of(Section.of(self.cfg)), self.device)
        if self.world_size > 1:
            return self.wrapped_model.synchronise_gradients(self.cfg)
        return self.wrapped_model if self.build.stands_for_ranks else model

    def _done_by_odet(self, *args: Any) -> None:
        pass

    _log_env = dump_config = _init_model_weights = load_or_resume = _done_by_odet

    def build_schedulers(self) -> None:
        """From the optimizer's settings as they are now, at step 0."""
        if (settings := plain(self.cfg.get("param_scheduler"))) is not None:
            self.param_schedulers = self.build_param_scheduler(settings)

    # What odet asks of a runner.

    @property
    def inner_iter(self) -> int:  # type: ignore[override]
        return self._inner_iter if self.by_epoch else self.iter

    @property
    def is_after_epoch(self) -> bool:
        return self._stage == "after_train_epoch"

    @property
    def optim_wrappers(self) -> dict[str, Any]:
        wrapper = self.optim_wrapper
        return dict(wrapper.items()) if isinstance(wrapper, OptimWrapperDict) else {"": wrapper}

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: wrapper.optimizer for name, wrapper in self.optim_wrappers.items()}

    def optimizer_drivers(self) -> list[Any]:
        return list(self.optim_wrappers.values())

    @property
    def _scheduler_lists(self) -> dict[str, list[Any]]:
        built = self.param_schedulers
        return built if isinstance(built, dict) else {"": built or []}

    @property
    def schedules(self) -> list[Any]:
        return [self.train_loop, *(one for each in self._scheduler_lists.values() for one in each)]

    def drop_schedule(self) -> None:
        self.param_schedulers = None

    @property
    def own_loops(self) -> list[Any]:
        return [self, self.train_loop]

    @property
    def can_be_probed(self) -> bool:
        return not is_user_function(type(self.detector).train_step) and "" in self.optimizers

    def loss_of(self, batch: Any) -> torch.Tensor:
        with self.optim_wrapper.optim_context(self.detector):
            return loss_of(self.detector, batch)

    def is_accumulating(self, steps: int) -> bool:
        counts = (getattr(one, "_accumulative_counts", 1) for one in self.optimizer_drivers())
        return steps < self.max_iters and any(steps % count for count in counts)

    @property
    def best(self) -> dict[str, Any]:
        return self.message_hub.runtime_info

    # Running.

    def run_loops(self) -> None:
        self.train()

    def end_early(self) -> None:
        self.call_hook("after_train")
        super().end_early()

    def start_first_step(self, batch: Any) -> None:
        self.model.train()
        for stage in ("before_run", "before_train", "before_train_epoch"):
            self.call_hook(stage)
        self.call_hook("before_train_iter", batch_idx=0, data_batch=batch)

    def set_clock(self, epoch: int, step: int) -> None:
        super().set_clock(epoch, step)
        for wrapper in self.optimizer_drivers():
            wrapper._inner_count = step
        if any(isinstance(hook, hooks.ParamSchedulerHook) for hook in self.hooks):
            for schedulers in self._scheduler_lists.values():
                catch_up(schedulers, epoch, step, len(self.train_loader))

    def guarded_step(self, *args: Any, **kwargs: Any) -> Any:
        def check(loss: torch.Tensor, terms: Mapping[str, Any]) -> None:
            self.guard.check_loss({"loss": loss, "log_vars": _detached(terms)})

        return self.wrapped_model.checked_step(check, *args, **kwargs)

    def own_stage(self, stage: str) -> str | None:
        if stage in _EPOCH_STAGES:
            return stage if self.by_epoch else None
        return _OWN_STAGES.get(stage) if stage in hooks.Hook.stages else stage

    def call_hook(self, stage: str, **details: Any) -> None:
        if stage == "before_run":
            if self._has_begun:  # Loading has called it.
                return
            self._has_begun = True
        elif stage == "before_train_iter":
            self._inner_iter, self.data_batch = details["batch_idx"], details["data_batch"]
        elif stage == "after_train_iter":
            self._terms = details["outputs"]
            terms = _detached(self._terms if isinstance(self._terms, Mapping) else {})
            self.outputs = {"loss": terms.get("loss"), "log_vars": terms}
        elif stage == "after_train_epoch" and not self.by_epoch:
            self._stage = ""  # The last step has been counted.
        super().call_hook(stage, **details)

    def call_one_hook(self, hook: Any, stage: str, **details: Any) -> None:
        if not any(hook is other for other in self._left_out):
            super().call_one_hook(hook, stage, **details)

    def invoke_hook(self, hook: Any, stage: str, **details: Any) -> None:
        if isinstance(hook, EngineHook):
            if own := self.own_stage(stage):
                getattr(hook, own)(self)
        elif hasattr(hook, stage):
            if stage in ("before_train_iter", "after_train_iter"):  # The clock may have jumped.
                details = {"batch_idx": self.inner_iter, "data_batch": self.data_batch}
            if stage == "after_train_iter":
                details["outputs"] = vars(self).get("_terms")
            getattr(hook, stage)(self, **details)

    # Evaluating.

    @contextmanager
    def counting_ahead(self, is_ahead: bool) -> Iterator[None]:
        """MMEngine evaluates after it has counted the epoch or step, and odet before."""
        shift = is_ahead - self._is_ahead
        name = "_epoch" if self.is_after_epoch else "_iter"
        self._is_ahead, was_ahead = is_ahead, self._is_ahead
        setattr(self, name, getattr(self, name) + shift)
        try:
            yield
        finally:
            setattr(self, name, getattr(self, name) - shift)
            self._is_ahead = was_ahead

    @contextmanager
    def validating(self, *left_out: Any) -> Iterator[None]:
        """Around the validation loop. If it fails, averaged weights are swapped out again."""
        averages = [hook for hook in self.hooks if isinstance(hook, hooks.EMAHook)]
        swapped: set[Any] = set()

        def swap(hook: Any) -> None:
            type(hook)._swap_ema_parameters(hook)
            swapped.symmetric_difference_update([hook])

        self._left_out = left_out
        for hook in averages:
            hook._swap_ema_parameters = lambda hook=hook: swap(hook)
        try:
            with self.counting_ahead(True):
                yield
        except BaseException:
            for hook in list(swapped):
                swap(hook)
            raise
        finally:
            self._left_out = ()
            for hook in averages:
                del hook._swap_ema_parameters

    def evaluate_for_loop(self) -> dict[str, Any]:
        """For a training loop of the user's, which has counted the epoch or step."""
        with patch.object(self, "_is_ahead", True), self.counting_ahead(False):
            self.call_one_hook(self.evaluation_hook, "_do_evaluate")
        return self.evaluation_hook.latest_metrics

    def notify(self, moment: str, *details: Any) -> None:
        with self.counting_ahead(False):
            super().notify(moment, *details)

    # Saving.

    def save_now(self) -> None:
        hook, ends_epoch = self.checkpoint_hook, self.is_after_epoch
        if hook is not None and hook.by_epoch == ends_epoch:
            hook._save_checkpoint(self)
        elif self.rank == 0:
            name = f"epoch_{self.epoch + 1}" if ends_epoch else f"iter_{self.progress.iter}"
            self.save_in(getattr(hook, "out_dir", None) or self.work_dir, f"{name}.pth")

    def save_in(self, folder: str, name: str) -> None:
        self.save_checkpoint(folder, name)

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict[str, Any] | None = None,
        by_epoch: bool = True,
        backend_args: Any = None,
    ) -> None:
        """The counters are odet's, and the schedulers are saved with the optimizer."""
        if self.rank != 0:
            return
        path, hook, best = Path(out_dir, filename), self.checkpoint_hook, self.best
        names = hook.key_indicators if getattr(hook, "save_best", None) else []
        ranked = [name for name in names if best.get(f"best_ckpt_{name}") == str(path)]
        if ranked and ranked[0] == names[0]:  # Of several metrics, the first decides for odet.
            for fact in ("best_ckpt", "best_score"):
                self.message_hub.update_info(fact, best[f"{fact}_{names[0]}"])
        with self.counting_ahead(False):
            if self.is_best(path):  # It may be the newest checkpoint that a resume finds.
                self.save_as(
                    path, meta or {}, with_optimizer=hook.save_optimizer, links_latest=False
                )
            elif ranked:
                self.write_checkpoint(path, meta or {}, hook.save_optimizer)
            else:
                self.save_as(path, meta or {}, with_optimizer=save_optimizer, links_latest=False)

    def checkpoint_content(
        self, meta: dict[str, Any], with_optimizer: bool, with_gradients: bool
    ) -> dict[str, Any]:
        progress, info = self.progress, self.message_hub.state_dict()["runtime_info"]
        meta = meta | {
            **{name: value for name, value in self.meta.items() if name != "config"},
            "cfg": self.meta["config"],  # MMEngine would run a text under `config`.
            "epoch": progress.epoch,
            "iter": progress.iter,
            "time": time.strftime("%Y%m%d_%H%M%S"),
            "experiment_name": self.experiment_name,
            "mmengine_version": mmengine.__version__,
            "dataset_meta": _savable(getattr(self.train_loader.dataset, "metainfo", {})),
            "odet": self.own_state(with_gradients),
        }
        info = _savable(info)
        content = {
            "meta": meta,
            "state_dict": weights_to_cpu(self.detector.state_dict()),
            # The history of the log is left out, since only unsafe loading could read it.
            "message_hub": {
                "log_scalars": {},
                "runtime_info": info,
                "resumed_keys": dict.fromkeys(info, True),
            },
        }
        if with_optimizer:
            content["optimizer"] = self.optim_wrapper.state_dict()
            if self.param_schedulers is not None:
                lists = self._scheduler_lists.items()
                states = {key: [_savable(one.state_dict()) for one in each] for key, each in lists}
                content["param_schedulers"] = states.get("", states)
        self.call_hook("before_save_checkpoint", checkpoint=content)
        weights = weights_to_cpu(content.pop("state_dict"))
        return {"state_dict": weights, **portable(content, "checkpoint")}

    # Loading.

    def _after_hooks_have_read(self, saved: Checkpoint) -> Checkpoint:
        """Hooks change what is loaded: an EMA hook takes the average out of it."""
        self.call_hook("before_run")
        content = saved.content if "state_dict" in saved.content else {"state_dict": saved.weights}
        copies = {key: one.copy() if isinstance(one, dict) else one for key, one in content.items()}
        if versions := getattr(saved.weights, "_metadata", None):  # Of torch's own dictionaries.
            vars(copies["state_dict"])["_metadata"] = versions
        self.call_hook("after_load_checkpoint", checkpoint=copies)
        self._has_loaded = True
        return replace(saved, content=copies)

    def load_initial(self, saved: Checkpoint) -> None:
        _load_checkpoint_to_model(self.detector, self._after_hooks_have_read(saved).content)

    def restore(self, saved: Checkpoint, *, with_optimizer: bool) -> Checkpoint:
        self._resume = True  # Hooks read it.
        saved = self._after_hooks_have_read(saved)
        for key, value in saved.content.get("message_hub", {}).get("runtime_info", {}).items():
            if key not in ("cfg", "experiment_name"):
                self.message_hub.update_info(key, value)
        self._reset_optimizers()  # The config's own values show which ones it has changed.
        super().restore(saved, with_optimizer=with_optimizer)
        stored = saved.content.get("optimizer", {}) if with_optimizer else {}
        for name, wrapper in self.optim_wrappers.items():
            if scale := (stored.get(name, {}) if name else stored).get("loss_scaler"):
                with suppress(AttributeError):  # This run computes in another precision.
                    wrapper.loss_scaler.load_state_dict(scale)
        if stored and self._has_schedule_of(saved):
            self._load_schedulers(stored, saved.content["param_schedulers"])
        else:
            self._reset_optimizers()
            self.build_schedulers()
        self.set_clock(self.epoch, self.iter)
        return saved

    def _reset_optimizers(self) -> None:
        for name, wrapper in self.optim_wrappers.items():
            as_built = (*self._optimizers_as_built[name], wrapper.optimizer.defaults)
            for group, settings in zip(wrapper.param_groups, as_built, strict=False):
                for key in [key for key in group if key.startswith("initial_")]:
                    del group[key]
                group.update(settings)

    def _has_schedule_of(self, saved: Checkpoint) -> bool:
        """Otherwise the config's schedule is followed from its start. A stock file cannot tell."""
        if "param_schedulers" not in saved.content or self.param_schedulers is None:
            return False
        if not saved.state:
            return len(saved.content["param_schedulers"]) == len(self.param_schedulers)
        then, now = (
            {key: value for key, value in one.items() if key.startswith(_SHAPE_THE_SCHEDULE)}
            for one in (saved.state["settings"], self.settings)
        )
        return then == now and saved.state["steps_per_epoch"] == len(self.train_loader)

    def _load_schedulers(self, optimizers: Any, schedulers: Any) -> None:
        for name, wrapper in self.optim_wrappers.items():
            if base := (optimizers[name] if name else optimizers).get("base_param_settings"):
                wrapper.base_param_settings = dict(base)
            states = schedulers[name] if name else schedulers
            for scheduler, state in zip(self._scheduler_lists[name], states, strict=True):
                scheduler.load_state_dict(state)


def _detached(terms: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one.detach() if torch.is_tensor(one) else one for name, one in terms.items()}


def _savable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the functions and objects, which are built anew from the config."""
    kept = {}
    for name, value in values.items():
        with suppress(OdetError):
            kept[name] = portable(value, name)
    return kept
