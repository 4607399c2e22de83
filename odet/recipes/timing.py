"""Change a run's length or batch size, and rescale every schedule and interval with it."""

import math
import re

from odet.config.components import has_role
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import batch_size
from odet.project.generation import generation
from odet.recipes.lengths import Length, Rescaling, counts_in_epochs, run_length, whole
from odet.recipes.recipe import Recipe
from odet.recipes.running import default_hook
from odet.recipes.schedule import schedule_form

_IN_EPOCHS = re.compile(r"(.*_)?epochs?")
_IN_STEPS = re.compile(r"(.*_)?iters?")
_WITH_MOMENTS = ("lr_config", "momentum_config", "custom_hooks", "train_cfg", "model.train_cfg")

# By whether the run counts in epochs.
_LENGTH_KEYS = {True: "max_epochs", False: "max_iters"}
_LOOPS = {True: "EpochBasedTrainLoop", False: "IterBasedTrainLoop"}
_SAMPLERS = {True: "DefaultSampler", False: "InfiniteSampler"}

_STOCK_STEPS_BETWEEN_EVALUATIONS = 1000
_LARGEST_MOMENTUM = 0.5  # MMEngine takes a larger one for a slip.
_AVERAGES = {
    "ExponentialMovingAverage": {"momentum": 0.0002},
    "ExpMomentumEMA": {"momentum": 0.0002, "gamma": 2000},
}
"""The defaults of the moving averages of MMDetection 3, by `ema_type`."""


def rescale_schedule(root: Section, recipe: Recipe) -> None:
    recipe.refuse_both("epoch_num", "step_num")
    scale = _rescaling(root, recipe)
    if generation() == 2:
        _set_runner(root, scale)
    elif scale.changes_unit:
        _change_loop(root, scale, recipe)
    root.ensure(keys().length).set(_LENGTH_KEYS[scale.new.in_epochs], scale.new.count)
    schedule_form().rescale(root, scale)
    _move_evaluations_and_checkpoints(root, scale)
    for section in (section for path in _WITH_MOMENTS for section in root.walk(path)):
        if section.key != keys().length and ".switch_pipeline." not in section.key:
            _move_named_moments(section, scale, recipe)
    for hook in root.sections("custom_hooks") if generation() == 3 else ():
        if has_role(hook.values, "ema hook"):
            _move_average(hook, scale)


def _rescaling(root: Section, recipe: Recipe) -> Rescaling:
    settings, old = recipe.settings, Length(run_length(root), counts_in_epochs(root))
    batch = batch_size(root)
    factor = batch / (settings.batch_size or batch)
    if count := settings.epoch_num or settings.step_num:
        new = Length(count, settings.epoch_num is not None)
    else:  # The run sees as many images as before.
        new = old if old.in_epochs else Length(whole(old.count * factor), False)
    if old.in_epochs and new.in_epochs:
        factor *= new.count / old.count
    return Rescaling(old, new, factor)


def _set_runner(root: Section, scale: Rescaling) -> None:
    if scale.changes_unit or not root.get("runner"):
        kind = "EpochBasedRunner" if scale.new.in_epochs else "IterBasedRunner"
        root.set("runner", {"type": kind})
    if scale.new != scale.old:
        root.drop("total_epochs")
    for logger in root.sections("log_config.hooks") if scale.changes_unit else ():
        logger.drop("by_epoch")


def _change_loop(root: Section, scale: Rescaling, recipe: Recipe) -> None:
    """Go from epochs to steps or back, in all the places that MMEngine needs to be told."""
    loop, was, now = root.child(keys().length), scale.old.in_epochs, scale.new.in_epochs
    if (kind := loop.get("type", _LOOPS[was])) != _LOOPS[was]:
        given, fitting = ("epoch_num", "step_num") if now else ("step_num", "epoch_num")
        message = f"The model trains with {kind}, which counts {'epochs' if was else 'steps'}."
        raise recipe.fault(given, message, f"Give {fitting} instead.")
    loop.set("type", _LOOPS[now])
    loop.drop("by_epoch")
    loop.drop(_LENGTH_KEYS[was])
    loop.values.setdefault("val_interval", 1 if was else _STOCK_STEPS_BETWEEN_EVALUATIONS)
    if root.get("train_dataloader.sampler.type") == _SAMPLERS[was]:
        root.set("train_dataloader.sampler.type", _SAMPLERS[now])
    root.set("log_processor.by_epoch", now)
    default_hook(root, keys().log).set("log_metric_by_epoch", now)
    default_hook(root, keys().checkpoint)


def _move_evaluations_and_checkpoints(root: Section, scale: Rescaling) -> None:
    named = keys()
    for part in root.sections(named.evaluation_schedule):
        _move_intervals(part, scale, named.evaluation_interval, named.evaluation_start)
    for hook in root.sections(named.checkpoint):
        _move_intervals(hook, scale, "interval", "start" if generation() == 2 else "save_begin")


def _move_intervals(hook: Section, scale: Rescaling, every: str, start: str) -> None:
    in_epochs = scale.counts_epochs(hook)
    factor, now_in_epochs = scale.moved(1, in_epochs=in_epochs)
    if now_in_epochs != in_epochs and hook.key != keys().length:  # A loop has its unit already.
        hook.set("by_epoch", now_in_epochs)
    # Intervals shrink with a shorter run, but do not grow with a longer one.
    stretch = factor if now_in_epochs != in_epochs else min(factor, 1)
    if (interval := hook.get(every, 1)) > 0 and whole(interval * stretch) != interval:
        hook.set(every, whole(interval * stretch))
    if hook.get(start):
        hook.set(start, whole(hook.get(start) * factor))
    if changes := hook.get("dynamic_intervals"):
        moved = [(whole(at * factor), whole(gap * stretch)) for at, gap in changes]
        hook.set("dynamic_intervals", moved)


def _move_named_moments(section: Section, scale: Rescaling, recipe: Recipe) -> None:
    """Rescale settings such as `num_last_epochs` and `total_iter`, in the user's hooks too."""
    for name, value in list(section.values.items()):
        in_epochs = bool(_IN_EPOCHS.fullmatch(str(name)))
        is_a_moment = in_epochs or (_IN_STEPS.fullmatch(str(name)) and name != "warmup_iters")
        if not is_a_moment or type(value) is not int or value < 1:
            continue
        moved, now_in_epochs = scale.moved(value, in_epochs=in_epochs)
        if now_in_epochs == in_epochs:
            # The last epochs must leave one before them, and a switch one after it.
            is_switch = "switch_pipeline" in section.values and value < scale.old.count
            is_closing = name.startswith("num_last") or is_switch
            section.set(name, min(whole(moved), scale.new.count - 1 if is_closing else math.inf))
        elif in_epochs:
            message = f"{section.key_of(name)} counts epochs, and an iteration-based run has none."
            raise recipe.fault(
                "step_num", message, "Give epoch_num instead. max_iters can stop it early."
            )


def _move_average(hook: Section, scale: Rescaling) -> None:
    """Have a moving average reach back over the same share of the run."""
    factor, in_epochs = scale.moved(1, in_epochs=False)
    defaults = _AVERAGES.get(hook.get("ema_type", "ExponentialMovingAverage"))
    if not defaults or in_epochs or factor == 1:
        return
    kept = (1 - hook.get("momentum", defaults["momentum"])) ** (1 / factor)
    hook.set("momentum", min(float(f"{1 - kept:.4g}"), _LARGEST_MOMENTUM))
    if "gamma" in defaults:
        hook.set("gamma", whole(hook.get("gamma", defaults["gamma"]) * factor))
