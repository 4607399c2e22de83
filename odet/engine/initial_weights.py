"""Start a run from `load_from`, whose classes may be other ones or in another order."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from odet.checks.records import ClassTransfer
from odet.config.extras import extras_of
from odet.config.load import make_config
from odet.config.sections import Section
from odet.diagnostics.tracebacks import describe, log_traceback
from odet.engine.class_rows import carry_rows, class_axes, match_classes
from odet.framework import Config, framework
from odet.storage.checkpoints import Checkpoint


def load_initial_weights(runner: Any, cfg: Config) -> None:
    """Load `load_from`. A part that it does not fill first gets the weights of its own."""
    saved = framework().read_initial_weights(cfg.load_from)
    shapes = {name: getattr(one, "shape", None) for name, one in _tensors(saved).items()}
    for path, init_cfg in extras_of(Section.of(cfg)).fallback_weights.items():
        part = runner.detector.get_submodule(path)
        if any(shapes.get(name) != one.shape for name, one in part.named_parameters(path)):
            part.init_cfg, part._is_init = make_config({"init": init_cfg}).init, False
            part.init_weights()
    load_by_class_name(runner, cfg, saved)


def load_by_class_name(runner: Any, cfg: Config, saved: Checkpoint) -> None:
    """Load as the framework does, but give each class the rows that were saved under its name."""
    model, carried = runner.detector, {}
    if transfer := _planned_transfer(saved, runner):
        counts = len(transfer.old), len(transfer.new)
        try:
            axes = class_axes(model, cfg, len(transfer.new))
        except Exception as error:  # Its own code may insist on the number. A check reports this.
            log_traceback()
            axes, transfer = {}, replace(transfer, obstacle=describe(error))
        labels = transfer.matches | transfer.renamed
        carried = carry_rows(model.state_dict(), _tensors(saved), axes, labels, counts)
        runner.class_transfer = replace(transfer, tensors=tuple(carried))
    runner.load_initial(saved)
    own = model.state_dict()
    for name, tensor in carried.items():
        own[name].copy_(tensor)


def _planned_transfer(saved: Checkpoint, runner: Any) -> ClassTransfer | None:
    """None if loading by position is right, or if the two have no class in common."""
    old, new = saved.classes, tuple(runner.meta["CLASSES"])
    # Stock MMDetection saves the config's order of names, even where a COCO file gives the labels
    # another. With the same list in this config, the labels have not moved.
    is_stock = not ("odet" in saved.meta or saved.is_converted)
    if old == new or (
        is_stock and old == framework().configured_names(runner.train_loader.dataset)
    ):
        return None
    if not (matches := match_classes(old, new)):
        return None
    unmatched = set(range(len(new))) - matches.keys() - set(matches.values())
    renamed = {label: label for label in sorted(unmatched)} if len(old) == len(new) else {}
    return ClassTransfer(old, new, matches, renamed)


def _tensors(saved: Checkpoint) -> dict[str, Tensor]:
    return {name.removeprefix("module."): tensor for name, tensor in saved.weights.items()}
