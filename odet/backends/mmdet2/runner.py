"""odet's runner on top of MMCV's."""

import inspect
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmcv.runner import HOOKS, BaseRunner, EpochBasedRunner, IterBasedRunner
from mmcv.runner.checkpoint import get_state_dict, weights_to_cpu
from torch.optim import Optimizer

from odet.backends.mmdet2.hooks import CheckpointHook
from odet.config.components import component_class
from odet.diagnostics.user_code import is_user_function
from odet.engine.loader import Loader
from odet.engine.runner import CHECKPOINT_PRIORITY, Runner, runner_with
from odet.storage.checkpoints import Checkpoint, load_weights, portable, write_checkpoint


class MmcvRunner(Runner, BaseRunner):
    """What the epoch-based and the iteration-based runner share."""

    workflow: list[tuple[str, int]]
    users_save: Callable[..., None] | None = None
    """A `save_checkpoint` of the user's that writes the file itself. odet adds its state."""

    def prepare(
        self, loaders: dict[str, Loader], seed: int, settings: dict[str, str], source: str | None
    ) -> None:
        self.data_loader = loaders["train"]
        super().prepare(loaders, seed, settings, source)

    @property
    def wrapped_model(self) -> Any:  # type: ignore[override]
        return self.model

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return self.optimizer if isinstance(self.optimizer, dict) else {"": self.optimizer}

    @property
    def can_be_probed(self) -> bool:
        return self.optimizer_hook is not None

    def loss_of(self, batch: Any) -> torch.Tensor:
        return self.detector.train_step(batch, self.optimizer)["loss"]

    def is_accumulating(self, steps: int) -> bool:
        return any(steps % getattr(hook, "cumulative_iters", 1) for hook in self.hooks)

    def optimizer_drivers(self) -> list[Any]:
        return list(self.hooks)

    def run_loops(self) -> None:
        self.run([self.loaders[phase] for phase, _ in self.workflow], self.workflow)

    def start_first_step(self, batch: Any) -> None:
        self.data_batch, self.mode = batch, "train"
        self._max_iters = self.max_iters or len(self.train_loader) * self.max_epochs
        self.model.train()
        start = "before_train_epoch" if self.by_epoch else "before_epoch"
        for stage in ("before_run", start, "before_train_iter"):
            self.call_hook(stage)

    # Saving.

    def register_checkpoint_hook(self, checkpoint_config: dict[str, Any] | None) -> None:
        if checkpoint_config is None:
            return
        settings = {"type": "CheckpointHook", **checkpoint_config}
        if component_class(settings, "hook") is CheckpointHook.__base__:
            settings["type"] = CheckpointHook
        self.checkpoint_hook = HOOKS.build(settings)
        self.register_hook(self.checkpoint_hook, CHECKPOINT_PRIORITY)

    def save_now(self) -> None:
        if self.checkpoint_hook is not None:
            self.checkpoint_hook._save_checkpoint(self)
        elif self.rank == 0:
            self.save_checkpoint(self.work_dir)

    def save_in(self, folder: str, name: str) -> None:
        self.save_checkpoint(folder, name)

    def save_checkpoint(
        self,
        out_dir: str,
        filename_tmpl: str | None = None,
        save_optimizer: bool = True,
        meta: dict[str, Any] | None = None,
        create_symlink: bool = True,
    ) -> None:
        if self.by_epoch and not self._stage.endswith("_iter"):
            path = Path(out_dir, (filename_tmpl or "epoch_{}.pth").format(self.epoch + 1))
        else:
            path = Path(out_dir, (filename_tmpl or "iter_{}.pth").format(self.iter + 1))
        self.save_as(path, meta or {}, with_optimizer=save_optimizer, links_latest=create_symlink)

    def write_checkpoint(self, path: Path, meta: dict[str, Any], with_optimizer: bool) -> None:
        content = self.checkpoint_content(meta, with_optimizer, with_optimizer)
        if self.users_save is not None:
            theirs = self._saved_by_user(self.users_save, path, meta, with_optimizer)
            content |= theirs | {"meta": portable(theirs.get("meta", {}), "meta") | content["meta"]}
        write_checkpoint(content, path)

    def _saved_by_user(
        self, save: Callable[..., None], path: Path, meta: dict[str, Any], with_optimizer: bool
    ) -> dict[str, Any]:
        """What the user's method writes. It writes aside, since a kill would leave half a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as aside:
            settings = {"save_optimizer": with_optimizer, "meta": dict(meta)}
            save(aside, filename_tmpl=path.name, create_symlink=False, **settings)
            written = Path(aside, path.name)
            content = torch.load(written, "cpu", weights_only=False) if written.is_file() else {}
            for other in set(Path(aside).iterdir()) - {written}:
                other.replace(path.with_name(other.name))
        return content

    def checkpoint_content(
        self, meta: dict[str, Any], with_optimizer: bool, with_gradients: bool
    ) -> dict[str, Any]:
        counters = {"epoch": self.epoch + 1, "iter": self.progress.iter, "time": time.asctime()}
        meta = {**meta, **self.meta, **counters, "odet": self.own_state(with_gradients)}
        content = {
            "meta": portable(meta, "runner.meta"),
            "state_dict": weights_to_cpu(get_state_dict(self.model)),
        }
        if with_optimizer:
            states = {name: one.state_dict() for name, one in self.optimizers.items()}
            content["optimizer"] = portable(states.get("", states), "optimizer")
        return content

    # Loading.

    def load_initial(self, saved: Checkpoint) -> None:
        if saved.is_converted:
            load_weights(self.detector, saved.weights)
        else:
            self.load_checkpoint(saved.name)  # A runner of the user's may have its own way.

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> Any:
        if self._opened is None or self._opened.name != filename:
            return super().load_checkpoint(filename, *args, **kwargs)
        load_weights(self.detector, self._opened.weights)  # For a user's own `resume`.
        return self._opened.content

    def restore(self, saved: Checkpoint, *, with_optimizer: bool) -> Checkpoint:
        super().restore(saved, with_optimizer=with_optimizer)
        for key in saved.meta.keys() - self.meta.keys() - {"odet", "epoch", "iter", "time"}:
            self.meta[key] = saved.meta[key]
        return saved


class EpochRunner(MmcvRunner, EpochBasedRunner):
    by_epoch = True


class IterRunner(MmcvRunner, IterBasedRunner):
    by_epoch = False


def runner_class(configured: type, base: type[Runner] = Runner) -> Any:
    """odet's runner in place of the config's. A user's subclass keeps its own methods."""
    ours = runner_with(base, IterRunner if issubclass(configured, IterBasedRunner) else EpochRunner)
    if issubclass(ours, configured):
        return ours
    return type(configured.__name__, (configured, ours), _around_own_save(configured))


def _around_own_save(configured: Any) -> dict[str, Any]:
    """If no `super()` leads from the user's `save_checkpoint` to odet's, odet's must call it."""
    methods = (vars(cls).get("save_checkpoint") for cls in configured.__mro__)
    if all(
        "super" in inspect.unwrap(method).__code__.co_names
        for method in filter(is_user_function, methods)
    ):
        return {}
    return {"save_checkpoint": MmcvRunner.save_checkpoint, "users_save": configured.save_checkpoint}
