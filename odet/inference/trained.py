"""Find a trained model's config and checkpoint, given a run folder or a config."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from odet.config import splits
from odet.config.files import find_config_file, is_recipe_file
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError, UsageError, some_of
from odet.runtime.loading import ConfigSource, config_name
from odet.storage.odps import on_bucket
from odet.storage.result_file import best_checkpoint, find_checkpoint, read_result


@dataclass(frozen=True)
class TrainedModel:
    config: ConfigSource
    weights: str
    """The checkpoint's file or URL."""
    folder: Path | None = None
    """The run folder, if the user named one."""
    result: dict[str, Any] = field(default_factory=dict)
    """The `train_result.json` beside the checkpoint, if there is one."""

    @classmethod
    def find(cls, source: ConfigSource, weights: str | None) -> Self:
        """Without `weights`, `source` must be a run folder, and its best checkpoint is used."""
        if (folder := run_folder_named(source)) is not None:
            config = _saved_config(folder, read_result(folder))
            file = _checkpoint_named(weights, folder) if weights else best_checkpoint(folder)
            return cls(config, file, folder, read_result(Path(file).parent))
        if isinstance(source, str | os.PathLike):
            _require_config(source)
        if not weights:
            raise UsageError(
                "A config alone has no trained weights.",
                where=config_name(source),
                remedy="Give its run folder instead, or a checkpoint with -w.",
            )
        file = find_checkpoint(weights)
        return cls(source, file, None, {} if "://" in file else read_result(Path(file).parent))

    @property
    def threshold(self) -> float | None:
        """The score threshold with the best F1 on validation, if the run recorded one."""
        name, models = Path(self.weights).resolve().name, self.result.get("models", {}).values()
        listed = (model for model in models if Path(model["weights"]).name == name)
        return next((model.get("threshold") for model in listed), None)

    def locate_data(self, root: Section, split: str) -> None:
        """Look for a split's missing relative paths in the directory where training started."""
        start, missing = self._working_dir, splits.missing_paths(root, split).values()
        if start and missing and all((start / path).exists() for path in missing):
            for source in splits.sources(root, split):
                source.set("data_root", str(start / source.get("data_root", "")))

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


def _require_config(name: str | os.PathLike[str]) -> None:
    if (path := Path(name)).suffix == ".py" or is_recipe_file(name):
        find_config_file(name)
        return
    remedy = "Give the run's folder first, or a config and a checkpoint."
    if path.suffix == ".pth" and path.is_file():
        remedy += f" For this file: {path.parent} -w {path.name}"
    message = "This is neither a run folder nor a .py or .yaml file."
    raise UsageError(message, where=str(name), remedy=remedy)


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
