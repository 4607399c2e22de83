"""Apply a recipe's optimizer, learning rate, and what it does with gradients and weights."""

from odet.config.components import has_role, registered_class, registered_names
from odet.config.extras import set_extra
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.project.generation import generation
from odet.recipes import param_scheduler
from odet.recipes.recipe import Choice, Recipe, defaults_of

_UNUSABLE = {
    "lbfgs": "it evaluates the model several times a step",
    "sparseadam": "it takes only sparse gradients",
    "muon": "it takes only matrices, not convolutions or biases",
}
_KEPT_KEYS = ("constructor", "paramwise_cfg")
_ACCUMULATING = {
    "OptimizerHook": "GradientCumulativeOptimizerHook",
    "Fp16OptimizerHook": "GradientCumulativeFp16OptimizerHook",
}


FOR_ONE_OPTIMIZER = (
    *("optimizer", "lr", "auto_scale_lr", "gradient_accumulation_steps", "max_grad_norm"),
    *("lr_scheduler_type", "warmup_steps", "warmup_ratio"),
)


def require_one_optimizer(root: Section, recipe: Recipe) -> None:
    holder = root.child(keys().optimizer_builder)
    names = [str(name) for name in holder.values if holder.child(str(name)).get("optimizer")]
    if names and (setting := recipe.first_given(FOR_ONE_OPTIMIZER)):
        message = f"The model has an optimizer for each of {', '.join(names)}."
        raise recipe.fault(setting, message, f"Set their keys of {holder.key} under `overrides`.")


def free_learning_rate(root: Section, recipe: Recipe) -> None:
    """Have MMEngine's schedulers follow the optimizer's rate, which later steps may change."""
    settings, lr = recipe.settings, root.get(f"{keys().optimizer}.lr")
    if generation() == 2 or settings.lr_scheduler_type or not lr:
        return
    param_scheduler.make_floors_relative(root, lr)
    for cycle in param_scheduler.cycles(root):
        if settings.auto_scale_lr or (settings.optimizer and not settings.lr):
            setting = "auto_scale_lr" if settings.auto_scale_lr else "optimizer"
            message = f"{cycle.key_of('eta_max')} takes the place of the optimizer's rate."
            raise recipe.fault(setting, message, "Give the rate as lr, or set lr_scheduler_type.")
        cycle.set("eta_max", settings.lr or cycle.get("eta_max"))


def choose_optimizer(root: Section, recipe: Recipe) -> None:
    old = plain(root.get(keys().optimizer, {}))
    choice = Choice.of(recipe, "optimizer", recipe.settings.optimizer)
    if reason := _UNUSABLE.get(str(choice.name).lower()):
        message = f"{choice.name} cannot train a detector: {reason}."
        raise recipe.fault("optimizer", message, "Choose another, such as AdamW or SGD.")
    names = {
        name
        for name in registered_names("optimizer")
        if name.lower() not in {*_UNUSABLE, "optimizer"}
    }
    kind = old["type"] if choice.name is None and old else choice.among(names)
    defaults = defaults_of(registered_class(kind, "optimizer"))
    defaults.pop("params", None)
    options = choice.options_among(defaults)
    if "lr" in options and recipe.settings.lr is not None:
        raise recipe.fault("optimizer.lr", "lr is set too.", "Keep one of the two.")
    if kind != old.get("type"):  # The old learning rate and momentum would not suit it.
        own = {name: defaults[name] for name in ("lr", "weight_decay") if name in defaults}
        old = {"type": kind, **own, **{name: old[name] for name in _KEPT_KEYS if name in old}}
    root.set(keys().optimizer, old | options)


def set_learning_rate(root: Section, recipe: Recipe) -> None:
    root.ensure(keys().optimizer).set("lr", recipe.settings.lr)


def set_auto_scaling(root: Section, recipe: Recipe) -> None:
    root.ensure("auto_scale_lr").set("enable", recipe.settings.auto_scale_lr)


def accumulate_gradients(root: Section, recipe: Recipe) -> None:
    hook, steps = root.ensure(keys().optimizer_step), recipe.settings.gradient_accumulation_steps
    if steps == root.get(keys().accumulated_steps, 1):
        return
    if generation() == 2:  # Any wrapper of MMEngine's can accumulate.
        _choose_accumulating_hook(hook, recipe)
    root.set(keys().accumulated_steps, steps)


def _choose_accumulating_hook(hook: Section, recipe: Recipe) -> None:
    kind = hook.get("type", "OptimizerHook")
    if kind not in (*_ACCUMULATING, *_ACCUMULATING.values()) and not hook.get("cumulative_iters"):
        message = f"The model steps its optimizer with {kind}, which does not accumulate."
        raise recipe.fault("gradient_accumulation_steps", message, "Leave it out.")
    hook.set("type", _ACCUMULATING.get(kind, kind))


def clip_gradients(root: Section, recipe: Recipe) -> None:
    norm = recipe.settings.max_grad_norm
    root.ensure(keys().optimizer_step).set(keys().clipping, {"max_norm": norm} if norm else None)


def average_weights(root: Section, recipe: Recipe) -> None:
    """odet's moving average replaces any EMA hook that the model has."""
    hooks = root.get("custom_hooks", [])
    if others := [hook for hook in hooks if not has_role(hook, "ema hook")]:
        root.set("custom_hooks", others)
    else:
        root.drop("custom_hooks")
    set_extra(root, "ema_decay", recipe.settings.ema_decay)
