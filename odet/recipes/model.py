"""Apply a recipe's pretrained weights, losses and norm layers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from odet.config.components import (
    component_class,
    parameter_names,
    registered_class,
    registered_names,
)
from odet.config.extras import SECTION
from odet.config.sections import Section, plain
from odet.diagnostics.findings import OdetError, UsageError, did_you_mean
from odet.project.generation import generation
from odet.recipes.reading import normalise_key
from odet.recipes.recipe import Choice, Recipe, defaults_of
from odet.storage.downloads import published_weights
from odet.storage.odps import on_bucket
from odet.storage.result_file import best_checkpoint

_BOX_LOSS_WORDS = ("IoU", "L1", "MSE")


def use_detector_weights(root: Section, recipe: Recipe) -> None:
    name = recipe.settings.pretrained
    if generation() == 3 and root.get("resume"):  # MMEngine would resume from `load_from`.
        root.set("resume", False)
    if name is False:
        root.drop("load_from")
        return
    root.set(
        "load_from", _weights_named(recipe, name) if isinstance(name, str) else _published(recipe)
    )
    if recipe.settings.pretrained_backbone is None:
        _keep_as_fallback(root)
        _drop_backbone_weights(root)  # They would mostly be fetched only to be replaced.


def _published(recipe: Recipe) -> str:
    try:
        return published_weights(recipe.model_file())
    except UsageError:
        message = "MMDetection has published no weights for this config."
        remedy = "Give a run folder, a file, a URL or hf://OWNER/REPOSITORY."
        raise recipe.fault("pretrained", message, remedy) from None


def _weights_named(recipe: Recipe, name: str) -> str:
    """A run folder stands for its best checkpoint, so that the saved config says which that was."""
    path = recipe.path(name)
    if "://" in path or not (folder := on_bucket(Path(path))).is_dir():
        return path
    try:
        return Path(best_checkpoint(folder)).as_posix()
    except OdetError as error:
        raise recipe.placed(error, "pretrained") from None


def _keep_as_fallback(root: Section) -> None:
    inits = {part.key.removeprefix("model."): _pretrained(part) for part in _backbone_parts(root)}
    if isinstance(old_style := root.child("model").get("pretrained"), str):
        inits["backbone"] = {"type": "Pretrained", "checkpoint": old_style}
    if named := {path: init for path, init in inits.items() if init}:
        root.ensure(SECTION).set("fallback_weights", named)


def _pretrained(part: Section) -> Any:
    if any(init.get("checkpoint") for init in part.sections("init_cfg")):
        return plain(part.get("init_cfg"))
    name = part.get("pretrained")
    return {"type": "Pretrained", "checkpoint": name} if isinstance(name, str) else None


def use_backbone_weights(root: Section, recipe: Recipe) -> None:
    name = recipe.settings.pretrained_backbone
    if name is True:
        if not any(backbone.get("init_cfg") for backbone in root.sections("model.backbone")):
            message = "The model names no weights for its backbone."
            raise recipe.fault("pretrained_backbone", message, "Give a path, a URL or hf://.")
        return
    _drop_backbone_weights(root)
    for backbone in _backbone_parts(root):
        if isinstance(name, str):
            backbone.set("init_cfg", {"type": "Pretrained", "checkpoint": recipe.path(name)})
        elif not root.get("load_from"):  # Random weights must not be frozen.
            backbone.cap("frozen_stages", -1)
            if "norm_eval" in _parameters(backbone):
                backbone.set("norm_eval", False)
            if generation() == 3 and backbone.get("norm_cfg.requires_grad") is False:
                backbone.set("norm_cfg.requires_grad", True)


def _backbone_parts(root: Section) -> list[Section]:
    """A C4 model keeps the backbone's last stage in its head."""
    return root.sections("model.backbone") + root.sections("model.roi_head.shared_head")


def _drop_backbone_weights(root: Section) -> None:
    for part in root.sections("model") + _backbone_parts(root):
        if part.get("pretrained"):
            part.set("pretrained", False if part.get("pretrained") is True else None)
    for backbone in _backbone_parts(root):
        if any(init.get("checkpoint") for init in backbone.sections("init_cfg")):
            backbone.drop("init_cfg")


def _parameters(part: Section) -> set[str]:
    cls = component_class(part.values, "model")
    return parameter_names(cls) if cls else set()


def choose_losses(root: Section, recipe: Recipe) -> None:
    losses = [name for name in registered_names("model") if name.endswith("Loss")]
    whole = Choice.of(recipe, "loss", recipe.settings.loss)
    if whole.name is None:
        terms = whole.options.items()
        choices = {
            normalise_key(term): Choice.of(recipe, f"loss.{term}", value) for term, value in terms
        }
    else:
        is_for_boxes = any(word in whole.among(losses, "Loss") for word in _BOX_LOSS_WORDS)
        choices = {"bbox" if is_for_boxes else "cls": whole}
    known = list(_loss_terms(root))
    for term, choice in choices.items():
        places = [place for name, *place in known if name == term.replace("loss_", "")]
        if not places:
            names = list(dict.fromkeys(name for name, *_ in known))
            remedy = did_you_mean(term, names, f"Its terms are {', '.join(names)}.")
            raise recipe.fault(choice.setting, f"The model has no loss for {term!r}.", remedy)
        for head, key in places:
            _set_loss(head, key, choice, choice.name and choice.among(losses, "Loss"))


def _loss_terms(root: Section) -> Iterator[tuple[Any, ...]]:
    """Each loss of the model: its name in a recipe, its head, and its key in that head."""
    for head in root.walk("model"):
        for key in (key for key in head.values if key.startswith("loss_") and head.sections(key)):
            yield "rpn_" * ("rpn_head" in head.key) + key.removeprefix("loss_"), head, key


def _set_loss(head: Section, key: str, choice: Choice, kind: str | None) -> None:
    old = plain(head.get(key))
    defaults = defaults_of(registered_class(kind or old["type"], "model"))
    if kind not in (None, old["type"]):
        # These two arguments depend on the head, so they hold for the new loss too.
        kept = (name for name in ("loss_weight", "use_sigmoid") if name in old and name in defaults)
        old = {"type": kind, **{name: old[name] for name in kept}}
        if "IoU" in str(kind) and "reg_decoded_bbox" in _parameters(head):
            head.set("reg_decoded_bbox", True)  # An IoU loss needs boxes, not offsets.
    head.set(key, old | choice.options_among(defaults))


def synchronise_norms(root: Section, recipe: Recipe) -> None:
    wanted = "SyncBN" if recipe.settings.sync_bn else "BN"
    if generation() == 3 and not recipe.settings.sync_bn:
        root.drop("sync_bn")
    for part in list(root.walk("model")):
        cls = component_class(part.values, "model")
        bases = (base for base in (cls.__mro__ if cls else ()) if "__init__" in vars(base))
        implied = (defaults_of(base) for base in bases if base is not object)
        default = next((own["norm_cfg"] for own in implied if "norm_cfg" in own), None)
        norm = part.values.get("norm_cfg", default)
        if isinstance(norm, dict) and norm.get("type") in {"BN", "BN2d", "SyncBN"} - {wanted}:
            part.set("norm_cfg", norm | {"type": wanted})
