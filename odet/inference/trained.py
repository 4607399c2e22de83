"""Find a trained model's config and checkpoint, whichever way the user has named it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from odet.config import splits
from odet.config.files import (
    find_config_file,
    has_prefix,
    is_in_zoo,
    is_recipe_file,
    short_name,
)
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError, UsageError, some_of
from odet.framework import Config
from odet.inference.stored_config import stored_settings
from odet.runtime.loading import ConfigSource, config_name
from odet.storage.downloads import HUB_PREFIX, published_weights
from odet.storage.odps import on_bucket
from odet.storage.result_file import best_checkpoint, find_checkpoint, read_result

if TYPE_CHECKING:
    from odet.storage.checkpoints import Checkpoint

CHECKPOINT_SUFFIXES = (".pth", ".pt", ".safetensors")


@dataclass(frozen=True)
class TrainedModel:
    config: ConfigSource
    weights: str
    """The checkpoint's file or URL."""
    folder: Path | None = None
    """The run folder, if the user named one."""
    result: dict[str, Any] = field(default_factory=dict)
    """The `train_result.json` beside the checkpoint, if there is one."""

    overrides: dict[str, Any] = field(default_factory=dict)
    """What has to change in the config, for it to be this model's."""
    own_name: str | None = None
    exported_threshold: float | None = None

    @classmethod
    def find(
        cls, source: ConfigSource, weights: str | os.PathLike[str] | None, *, trust: bool = False
    ) -> Self:
        """Without `weights`, a run folder has its best checkpoint, and a zoo config the zoo's."""
        weights = os.fspath(weights) if weights else None
        if (folder := run_folder_named(source)) is not None:
            config = _saved_config(folder, read_result(folder))
            file = _checkpoint_named(weights, folder) if weights else best_checkpoint(folder)
            return cls(config, file, folder, read_result(Path(file).parent))
        if isinstance(source, str | os.PathLike):
            if names_weights(name := os.fspath(source)):
                return cls._of_weights_alone(name, weights, trust)
            if is_in_zoo(short_name(_config_file(name))) and not weights:
                return cls(source, published_weights(source))
        if not weights:
            raise UsageError(
                "A config alone has no trained weights.",
                where=config_name(source),
                remedy="Give its run folder instead, or a checkpoint with -w.",
            )
        file = find_checkpoint(weights)
        return cls(source, file, None, {} if "://" in file else read_result(Path(file).parent))

    @classmethod
    def _of_weights_alone(cls, name: str, weights: str | None, trust: bool) -> Self:
        if weights:
            message = f"This names the weights already, and {weights} is given too."
            raise UsageError(message, where=name, remedy="Name one checkpoint, or a config first.")
        if name.startswith(HUB_PREFIX) and not name.endswith((".pth", ".pt")):
            from odet.engine.hub_detr import ZOO_DETR, HubDetr

            model = HubDetr.of(name)
            own_name = model.name.repository.partition("/")[2]
            return cls(ZOO_DETR, name, overrides=model.overrides(), own_name=own_name)
        if "://" in name:
            file = name
        elif _is_of_run_around(Path(file := find_checkpoint(name)).expanduser()):
            return cls.find(Path(file).parent, Path(file).name)
        config, threshold = stored_settings(file, trust)
        return cls(config, file, own_name=Path(name).stem, exported_threshold=threshold)

    @property
    def name(self) -> str:
        """What a folder for its outputs is called, if it has no run folder."""
        return self.own_name or config_name(self.config)

    def read(self, cfg: Config) -> "Checkpoint":
        """The checkpoint, in the form that the config's model takes."""
        from odet.engine.hub_detr import in_zoo_form
        from odet.engine.inference import inference_classes
        from odet.storage.checkpoints import Checkpoint

        saved = Checkpoint.read(self.weights)
        is_from_hub = self.weights.startswith(HUB_PREFIX)
        return in_zoo_form(saved, inference_classes(Section.of(cfg))) if is_from_hub else saved

    @property
    def threshold(self) -> float | None:
        """The score threshold with the best F1 on validation, if the run recorded one."""
        name, models = Path(self.weights).resolve().name, self.result.get("models", {}).values()
        listed = (model for model in models if Path(model["weights"]).name == name)
        return next((model.get("threshold") for model in listed), self.exported_threshold)

    def locate_data(self, root: Section, split: str) -> None:
        """Look for a split's missing relative paths in the directory where training started."""
        start, missing = self._working_dir, splits.missing_paths(root, split).values()
        if start and missing and all((start / path).exists() for path in missing):
            for source in splits.sources(root, split):
                source.set("data_root", str(start / source.get("data_root", "")))
            for metric in splits.metrics(root, split) if split != "train" else ():
                for name, file in splits.locations(metric).items():
                    if isinstance(file, str) and (start / file).exists():
                        metric.set(name, str(start / file))

    @property
    def _working_dir(self) -> Path | None:
        name = self.result.get("working_dir") if self.folder else None
        return Path(name) if name else None


def run_folder_named(source: ConfigSource) -> Path | None:
    """The folder that `source` names, on the bucket or here. None if it is not a folder's name."""
    if not (isinstance(source, str | os.PathLike) and os.fspath(source)):
        return None
    path = Path(source if os.path.lexists(source) else os.fspath(source).replace("\\", "/"))
    candidates = (on_bucket(path.expanduser()), path.expanduser())
    return next(filter(Path.is_dir, candidates), None)


def names_weights(name: str) -> bool:
    return "://" in name or name.lower().endswith(CHECKPOINT_SUFFIXES)


def _config_file(name: str) -> Path:
    if Path(name).suffix == ".py" or is_recipe_file(name) or has_prefix(name):
        return find_config_file(name)
    message = "This is not a run folder, a checkpoint, or a .py or .yaml file."
    raise UsageError(message, where=name, remedy="Name the model first, and then the rest.")


def _is_of_run_around(file: Path) -> bool:
    """Whether the result file beside a checkpoint lists it, and that run's config is there."""
    result = read_result(file.parent)
    listed = {Path(model["weights"]).name for model in result.get("models", {}).values()}
    return file.resolve().name in listed and (file.parent / (result.get("config") or "")).is_file()


def _saved_config(folder: Path, result: dict[str, Any]) -> Path:
    """A run of stock MMDetection has no result file, and its config is its only .py file."""
    files = [folder / result["config"]] if result.get("config") else sorted(folder.glob("*.py"))
    if len(files) == 1 and files[0].is_file():
        return files[0]
    if len(files) > 1:
        message = f"This folder has several configs: {some_of(file.name for file in files)}."
    else:
        message = "This is not a run folder, because it has no saved config."
    remedy = "Give a run's folder, or a config and -w CHECKPOINT."
    raise UsageError(message, where=str(folder), remedy=remedy)


def _checkpoint_named(name: str, folder: Path) -> str:
    for candidate in map(find_checkpoint, (str(folder / name), name)):
        if "://" in candidate or Path(candidate).expanduser().is_file():
            return candidate
    present = some_of(sorted(file.name for file in folder.glob("*.pth")), 8)
    raise OdetError(
        f"There is no such checkpoint in {folder} or in the working directory.",
        code="missing-checkpoint",
        where=name,
        remedy=f"The run folder has {present or 'no checkpoint'}.",
    )
