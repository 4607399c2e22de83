"""Build the data sets that a config names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mmcv import Config, ConfigDict
from mmdet.datasets import build_dataset, replace_ImageToTensor

from odet.config import splits
from odet.config.extras import wants_val_loss
from odet.config.sections import Section, plain
from odet.config.settings import loader_settings
from odet.data.names import Role
from odet.engine.quiet import prints_logged


@dataclass(frozen=True)
class Datasets:
    train: Any
    val: Any | None
    """Scored by the evaluation hook; None with `no_validate`."""
    val_for_loss: Any | None
    """Validation pictures in the training pipeline, for `val_loss` or a workflow's `val` phase."""

    def by_split(self) -> Iterator[tuple[Role, Any]]:
        """Each that is in use, with the split that has its pipeline."""
        yield "train", self.train
        if self.val_for_loss is not None:
            yield "train", self.val_for_loss
        if self.val is not None:
            yield "val", self.val


def workflow(cfg: Config) -> list[tuple[str, int]]:
    return [(phase, length) for phase, length in cfg.get("workflow", [("train", 1)])]


def used_splits(cfg: Config) -> list[Role]:
    validates = not cfg.get("no_validate") or "val" in dict(workflow(cfg))
    return ["train", "val"] if validates else ["train"]


def build_datasets(cfg: Config) -> Datasets:
    wants_loss = wants_val_loss(Section.of(cfg)) and not cfg.get("no_validate")
    return Datasets(
        train=build_training_split(cfg),
        val=None if cfg.get("no_validate") else build_scored_split(cfg, "val"),
        val_for_loss=_build_val_for_loss(cfg)
        if wants_loss or "val" in dict(workflow(cfg))
        else None,
    )


def build_training_split(cfg: Config) -> Any:
    return _build(cfg.data.train)


def build_scored_split(cfg: Config, split: str) -> Any:
    batched = loader_settings(Section.of(cfg), split)["samples_per_gpu"] > 1
    root = _split_copy(cfg, split)
    for source in splits.sources(root, split):
        source.set("test_mode", True)
        if batched:  # Pictures of different sizes can only be batched in a DataContainer.
            source.set("pipeline", replace_ImageToTensor(source.get("pipeline")))
    return _build(root.values["data"][split])


def build_source(source: Section, *, test_mode: bool) -> Any:
    """One data set by itself, for its annotations."""
    settings = {name: value for name, value in source.values.items() if name != "samples_per_gpu"}
    return _build(settings | ({"test_mode": True} if test_mode else {}))


def _build_val_for_loss(cfg: Config) -> Any:
    training = list(splits.datasets(Section.of(cfg), "train"))
    root = _split_copy(cfg, "val")
    for source in splits.sources(root, "val"):
        source.set("pipeline", training[0].get("pipeline"))
        source.set("test_mode", False)
    settings = root.values["data"]["val"]
    # A wrapper that mixes pictures holds the second half of the training pipeline.
    for wrapper in training:
        if wrapper.get("pipeline") and wrapper.get("dataset"):
            return _build({**wrapper.values, "dataset": settings})
    return _build(settings)


def _split_copy(cfg: Config, split: str) -> Section:
    root = Section({"data": {split: plain(cfg.data[split])}})
    for part in root.sections(f"data.{split}"):
        part.drop("samples_per_gpu")  # The loader's business.
    return root


def _build(settings: Any) -> Any:
    with prints_logged():
        return build_dataset(ConfigDict(split=plain(settings)).split)


def built_layers(dataset: Any) -> Iterator[Any]:
    """A data set and all that it wraps, in the order that a sample passes them."""
    for inner in _wrapped(dataset):
        yield from built_layers(inner)
    yield dataset


def built_sources(dataset: Any) -> Iterator[Any]:
    """The data sets inside any wrappers."""
    return (layer for layer in built_layers(dataset) if not _wrapped(layer))


def built_transforms(dataset: Any) -> Iterator[Any]:
    """Those at the top of its pipelines, in running order."""
    for layer in built_layers(dataset):
        pipeline = getattr(layer, "pipeline", None)
        yield from pipeline if isinstance(pipeline, list) else getattr(pipeline, "transforms", ())


def _wrapped(dataset: Any) -> list[Any]:
    return [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [])


def configured_names(dataset: Any) -> tuple[str, ...]:
    return tuple(getattr(next(built_sources(dataset)), "CLASSES", None) or ())


def known_labels(dataset: Any) -> tuple[str, ...]:
    """The names of the labels that its files know. A COCO file sets their order."""
    source = next(built_sources(dataset))
    configured = configured_names(source)
    categories = getattr(getattr(source, "coco", None), "cats", None)
    if not (categories and getattr(source, "cat2label", None)):
        return configured
    by_label = sorted(source.cat2label, key=source.cat2label.get)
    names = tuple(categories[category]["name"] for category in by_label)
    # A subclass may name its classes in some way of its own.
    return configured if configured and not set(names) <= set(configured) else names


def label_names(dataset: Any) -> tuple[str, ...]:
    """The name of each label. A class that the file lacks still has an output, at the end."""
    known = known_labels(dataset)
    return known + tuple(name for name in configured_names(dataset) if name not in known)
