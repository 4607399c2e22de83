"""A recipe's learning-rate schedule and warm-up."""

import math
from pathlib import Path
from typing import Any

from mmcv.runner import HOOKS

from odet.components.folder_dataset import read_split
from odet.config import splits
from odet.config.recipes.choices import Choice, defaults_of
from odet.config.recipes.recipe import Recipe
from odet.config.recipes.timing import counts_in_epochs, run_length
from odet.config.sections import Section
from odet.config.settings import loader_settings

POLICIES = {
    "step": "Step",
    "linear": "odet.Linear",
    "cosine": "odet.Cosine",
    "cosine_with_restarts": "odet.CosineWithRestarts",
    "polynomial": "odet.Polynomial",
    "constant": "odet.Constant",
    "constant_with_warmup": "odet.Constant",
    "lambda_decay": "odet.LambdaDecay",
}

_WARMUP_KEYS = ("warmup", "warmup_iters", "warmup_by_epoch")
_MOST_WARMUP, _USUAL_WARMUP = 0.25, 0.1
_WARMUP_START = 0.001  # The zoo's. MMCV's own schedules cannot start at 0.


def choose_schedule(root: Section, recipe: Recipe) -> None:
    settings, old = recipe.settings, root.get("lr_config", {})
    choice = Choice.of(recipe, "lr_scheduler_type", settings.lr_scheduler_type)
    name = choice.among(POLICIES)
    defaults = {"by_epoch": False} | defaults_of(HOOKS.get(f"{POLICIES[name]}LrUpdaterHook"))
    if name == "step":
        defaults |= {"by_epoch": True}
    options = choice.options_among(defaults)
    by_epoch = options.setdefault("by_epoch", defaults["by_epoch"] and counts_in_epochs(root))
    if by_epoch and not counts_in_epochs(root):
        raise recipe.fault(choice.setting, "A run of steps has no epochs.", "Leave out by_epoch.")
    if name == "step":
        options = {"step": _falls(root, choice, options), "warmup_ratio": _WARMUP_START} | options
    warmup = {key: old[key] for key in _WARMUP_KEYS if key in old and name != "constant"}
    warmup |= {"warmup": "linear"} if warmup.get("warmup") else {}
    is_asked = settings.warmup_steps or settings.warmup_ratio
    if name == "constant" and is_asked:
        raise recipe.fault(choice.setting, "It has no warm-up.", "Choose constant_with_warmup.")
    if name == "constant_with_warmup" and not (is_asked or warmup.get("warmup")):
        raise recipe.fault(choice.setting, "No warm-up is set.", "Set warmup_steps.")
    root.set("lr_config", {"policy": POLICIES[name], **options, **warmup})


def _falls(root: Section, choice: Choice, options: dict[str, Any]) -> Any:
    """Those given, or else at the shares of the run where the zoo has them."""
    falls = options.get("step")
    if falls is None and options["by_epoch"] == counts_in_epochs(root):
        return sorted({run_length(root) * 2 // 3, run_length(root) * 11 // 12} - {0})
    if not all(type(at) is int and at > 0 for at in (falls if type(falls) is list else [falls])):
        remedy = "Give the moments at which the rate falls, such as `step: [8, 11]`."
        raise choice.recipe.fault(f"{choice.setting}.step", f"It is {falls!r}.", remedy)
    return falls


def fit_warmup(root: Section, recipe: Recipe) -> None:
    """The model's own was chosen for other data, and may be longer than the whole of this run."""
    settings, schedule = recipe.settings, Section(root.get("lr_config", {}))
    is_own = settings.warmup_steps is None and settings.warmup_ratio is None
    if not (is_own and schedule.get("warmup")) or schedule.get("warmup_by_epoch"):
        return
    if (length := schedule.get("warmup_iters", 0)) > _MOST_WARMUP * (steps := _steps(root)):
        _set_warmup_share(root, _USUAL_WARMUP)
        message = f"The model's warm-up would take {length:,} of about {steps:,.0f} steps, "
        message += f"so it is cut to {_USUAL_WARMUP:.0%} of the run."
        setting = "dataset_dir" if settings.dataset_dir else "step_num"
        recipe.note(setting, message, "Set warmup_steps or warmup_ratio to choose.")


def _steps(root: Section) -> float:
    """On one device. Without the data, no number of steps is too many."""
    if not counts_in_epochs(root):
        return run_length(root)
    (source, *wrappers) = splits.datasets(root, "train")
    if not (source.get("folder_split") and Path(source.get("ann_file")).exists()):
        return math.inf
    place = map(source.get, ("ann_file", "img_prefix", "folder_split", "classes"))
    pictures = len(read_split(*place).annotations.pictures)
    pictures *= math.prod(wrapper.get("times", 1) for wrapper in wrappers)
    return run_length(root) * math.ceil(
        pictures / loader_settings(root, "train")["samples_per_gpu"]
    )


def set_warmup(root: Section, recipe: Recipe) -> None:
    if steps := recipe.settings.warmup_steps:
        _set_warmup(root, steps, by_epoch=False)
    elif share := recipe.settings.warmup_ratio:
        _set_warmup_share(root, share)
    else:
        for schedule in root.sections("lr_config"):
            schedule.set("warmup", None)
            schedule.set("warmup_iters", 0)
            schedule.drop("warmup_by_epoch")


def _set_warmup_share(root: Section, share: float) -> None:
    length = round(share * run_length(root), 6)
    by_epoch = counts_in_epochs(root)
    _set_warmup(root, length if by_epoch else math.ceil(length), by_epoch=by_epoch)


def _set_warmup(root: Section, length: float, *, by_epoch: bool) -> None:
    schedule = root.ensure("lr_config")
    policy = schedule.values.setdefault("policy", POLICIES["constant"])
    if not (schedule.get("warmup") or policy.startswith("odet.")):
        schedule.values.setdefault("warmup_ratio", _WARMUP_START)
    schedule.set("warmup", schedule.get("warmup", "linear"))
    schedule.set("warmup_iters", length)
    schedule.set("warmup_by_epoch", by_epoch)
