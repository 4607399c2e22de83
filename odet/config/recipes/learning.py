"""A recipe's optimizer, and how it is stepped."""

from mmcv.runner import HOOKS, OPTIMIZERS, EMAHook
from mmdet.core.hook.ema import BaseEMAHook

from odet.config.components import is_kind
from odet.config.extras import set_extra
from odet.config.recipes.choices import Choice, defaults_of
from odet.config.recipes.recipe import Recipe
from odet.config.sections import Section, plain

_UNFIT = {
    "lbfgs": "it evaluates the model several times a step",
    "sparseadam": "it takes only sparse gradients",
    "muon": "it takes only matrices, not convolutions or biases",
}
_OF_THE_MODEL = ("constructor", "paramwise_cfg")
_ACCUMULATING = {
    "OptimizerHook": "GradientCumulativeOptimizerHook",
    "Fp16OptimizerHook": "GradientCumulativeFp16OptimizerHook",
}


def choose_optimizer(root: Section, recipe: Recipe) -> None:
    old = plain(root.get("optimizer", {}))
    choice = Choice.of(recipe, "optimizer", recipe.settings.optimizer)
    if reason := _UNFIT.get(str(choice.name).lower()):
        message = f"{choice.name} cannot train a detector: {reason}."
        raise recipe.fault("optimizer", message, "Choose another, such as AdamW or SGD.")
    names = {name for name in OPTIMIZERS.module_dict if name.lower() not in {*_UNFIT, "optimizer"}}
    kind = old["type"] if choice.name is None and old else choice.among(names)
    defaults = defaults_of(OPTIMIZERS.get(kind))
    defaults.pop("params", None)
    options = choice.options_among(defaults)
    if "lr" in options and recipe.settings.lr is not None:
        raise recipe.fault("optimizer.lr", "lr is set too.", "Keep one of the two.")
    if kind != old.get("type"):  # Another's rate and momentum would not suit it.
        own = {name: defaults[name] for name in ("lr", "weight_decay") if name in defaults}
        old = {"type": kind, **own, **{name: old[name] for name in _OF_THE_MODEL if name in old}}
    root.set("optimizer", old | options)


def set_rate(root: Section, recipe: Recipe) -> None:
    root.ensure("optimizer").set("lr", recipe.settings.lr)


def scale_rate(root: Section, recipe: Recipe) -> None:
    root.ensure("auto_scale_lr").set("enable", recipe.settings.auto_scale_lr)


def accumulate(root: Section, recipe: Recipe) -> None:
    hook, steps = root.ensure("optimizer_config"), recipe.settings.gradient_accumulation_steps
    kind = hook.get("type", "OptimizerHook")
    if steps == hook.get("cumulative_iters", 1):
        return
    if kind not in (*_ACCUMULATING, *_ACCUMULATING.values()) and not hook.get("cumulative_iters"):
        message = f"The model steps its optimizer with {kind}, which does not accumulate."
        raise recipe.fault("gradient_accumulation_steps", message, "Leave it out.")
    hook.set("type", _ACCUMULATING.get(kind, kind))
    hook.set("cumulative_iters", steps)


def clip(root: Section, recipe: Recipe) -> None:
    norm = recipe.settings.max_grad_norm
    root.ensure("optimizer_config").set("grad_clip", {"max_norm": norm} if norm else None)


def average(root: Section, recipe: Recipe) -> None:
    """In place of any that the model has."""
    hooks = root.get("custom_hooks", [])
    if others := [hook for hook in hooks if not is_kind(hook, HOOKS, (EMAHook, BaseEMAHook))]:
        root.set("custom_hooks", others)
    else:
        root.drop("custom_hooks")
    set_extra(root, "ema_decay", recipe.settings.ema_decay)
