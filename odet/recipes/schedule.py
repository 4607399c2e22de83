"""Apply a recipe's learning rate schedule and its warm-up."""

import inspect
import math
from typing import Any, Protocol

from odet.config import splits
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import batch_size
from odet.recipes import lr_config, param_scheduler
from odet.recipes.curves import CURVES
from odet.recipes.data import training_images
from odet.recipes.lengths import Length, Rescaling, counts_in_epochs, run_length
from odet.recipes.recipe import Choice, Recipe, defaults_of

_MAX_WARMUP, _USUAL_WARMUP = 0.25, 0.1  # As shares of the run.
_BY_EPOCH = ("step", "lambda_decay")


class ScheduleForm(Protocol):
    """Reads and changes a schedule in the form that one generation's configs give it."""

    def set_curve(
        self, root: Section, name: str, options: dict[str, Any], *, keeps_warmup: bool
    ) -> None:
        """`name` is one of `CURVES`. `options` are its own, and `by_epoch`."""

    def warmup_of(self, root: Section) -> Length | None: ...

    def set_warmup(self, root: Section, length: Length) -> None: ...

    def drop_warmup(self, root: Section) -> None: ...

    def rescale(self, root: Section, scale: Rescaling) -> None: ...


_FORMS: dict[str, ScheduleForm] = {"lr_config": lr_config, "param_scheduler": param_scheduler}


def schedule_form() -> ScheduleForm:
    return _FORMS[keys().schedule]


def choose_schedule(root: Section, recipe: Recipe) -> None:
    settings = recipe.settings
    choice = Choice.of(recipe, "lr_scheduler_type", settings.lr_scheduler_type)
    name = choice.among(CURVES)
    defaults = {"by_epoch": name in _BY_EPOCH} | _options_of(name)
    options = choice.options_among(defaults)
    by_epoch = options.setdefault("by_epoch", defaults["by_epoch"] and counts_in_epochs(root))
    if by_epoch and not counts_in_epochs(root):
        raise recipe.fault(
            choice.setting, "An iteration-based run has no epochs.", "Leave out by_epoch."
        )
    if name == "step":
        options["step"] = _milestones(root, choice, options)
    is_asked = settings.warmup_steps or settings.warmup_ratio
    if name == "constant" and is_asked:
        raise recipe.fault(choice.setting, "It has no warm-up.", "Choose constant_with_warmup.")
    if name == "constant_with_warmup" and not (is_asked or schedule_form().warmup_of(root)):
        raise recipe.fault(choice.setting, "No warm-up is set.", "Set warmup_steps.")
    schedule_form().set_curve(root, name, options, keeps_warmup=name != "constant")


def _options_of(name: str) -> dict[str, Any]:
    by_keyword = inspect.getfullargspec(CURVES[name]).kwonlyargs
    return {key: value for key, value in defaults_of(CURVES[name]).items() if key in by_keyword}


def _milestones(root: Section, choice: Choice, options: dict[str, Any]) -> Any:
    """The given milestones, or else the zoo's usual ones, at 2/3 and 11/12 of the run."""
    step = options.get("step")
    if step is None and options["by_epoch"] == counts_in_epochs(root):
        return sorted({run_length(root) * 2 // 3, run_length(root) * 11 // 12} - {0})
    if not all(type(at) is int and at > 0 for at in (step if type(step) is list else [step])):
        remedy = "Give the milestones at which the learning rate decays, such as `step: [8, 11]`."
        raise choice.recipe.fault(f"{choice.setting}.step", f"It is {step!r}.", remedy)
    return step


def shorten_warmup(root: Section, recipe: Recipe) -> None:
    """The model's warm-up was chosen for other data, and may be longer than this whole run."""
    settings, warmup = recipe.settings, schedule_form().warmup_of(root)
    is_own = settings.warmup_steps is None and settings.warmup_ratio is None
    if not (is_own and warmup) or warmup.in_epochs:
        return
    if warmup.count > _MAX_WARMUP * (steps := _steps(root)):
        _set_warmup_share(root, _USUAL_WARMUP)
        message = f"The model's warm-up would take {warmup.count:,} of about {steps:,.0f} steps, "
        message += f"so it is cut to {_USUAL_WARMUP:.0%} of the run."
        setting = "dataset_dir" if settings.dataset_dir else "step_num"
        recipe.note(setting, message, "Set warmup_steps or warmup_ratio to choose.")


def _steps(root: Section) -> float:
    """The run's steps on one device, or infinity if the data is not here to count."""
    if not counts_in_epochs(root):
        return run_length(root)
    if (found := training_images(root)) is None:
        return math.inf
    images = len(found) * math.prod(one.get("times", 1) for one in splits.datasets(root, "train"))
    return run_length(root) * math.ceil(images / batch_size(root))


def set_warmup(root: Section, recipe: Recipe) -> None:
    if steps := recipe.settings.warmup_steps:
        schedule_form().set_warmup(root, Length(steps, False))
    elif share := recipe.settings.warmup_ratio:
        _set_warmup_share(root, share)
    else:
        schedule_form().drop_warmup(root)


def _set_warmup_share(root: Section, share: float) -> None:
    length, by_epoch = round(share * run_length(root), 6), counts_in_epochs(root)
    schedule_form().set_warmup(root, Length(length if by_epoch else math.ceil(length), by_epoch))
