"""A `schedule.ScheduleForm` for MMDetection 2, where one hook has the curve and its warm-up."""

import math
from typing import Any

from odet.config.sections import Section
from odet.recipes.curves import WARMUP_START
from odet.recipes.lengths import Length, Rescaling, whole

_POLICIES = {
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


def set_curve(root: Section, name: str, options: dict[str, Any], *, keeps_warmup: bool) -> None:
    old = root.get("lr_config", {})
    warmup = {key: old[key] for key in _WARMUP_KEYS if key in old and keeps_warmup}
    warmup |= {"warmup": "linear"} if warmup.get("warmup") else {}
    if name == "step":
        options = {"step": options["step"], "warmup_ratio": WARMUP_START} | options
    root.set("lr_config", {"policy": _POLICIES[name], **options, **warmup})


def warmup_of(root: Section) -> Length | None:
    schedule = root.child("lr_config")
    length = Length(schedule.get("warmup_iters", 0), bool(schedule.get("warmup_by_epoch")))
    return length if schedule.get("warmup") else None


def set_warmup(root: Section, length: Length) -> None:
    schedule = root.ensure("lr_config")
    policy = schedule.values.setdefault("policy", _POLICIES["constant"])
    if not (schedule.get("warmup") or policy.startswith("odet.")):
        schedule.values.setdefault("warmup_ratio", WARMUP_START)
    schedule.set("warmup", schedule.get("warmup", "linear"))
    schedule.set("warmup_iters", length.count)
    schedule.set("warmup_by_epoch", length.in_epochs)


def drop_warmup(root: Section) -> None:
    for schedule in root.sections("lr_config"):
        schedule.set("warmup", None)
        schedule.set("warmup_iters", 0)
        schedule.drop("warmup_by_epoch")


def rescale(root: Section, scale: Rescaling) -> None:
    for schedule in root.sections("lr_config") + root.sections("momentum_config"):
        _move(schedule, scale)


def _move(schedule: Section, scale: Rescaling) -> None:
    in_epochs = scale.counts_epochs(schedule)
    factor, now_in_epochs = scale.moved(1, in_epochs=in_epochs)
    if isinstance(step := schedule.get("step"), list | tuple):
        if factor != 1:
            schedule.set("step", scale.milestones(step, in_epochs=in_epochs))
    elif step:
        schedule.set("step", whole(step * factor))
    if periods := schedule.get("periods"):  # Together they must reach the run's end.
        schedule.set("periods", [math.ceil(period * factor) for period in periods])
    if now_in_epochs != in_epochs and (step or periods or in_epochs):
        schedule.set("by_epoch", now_in_epochs)
    elif now_in_epochs != in_epochs:  # A smooth curve goes on moving at each step.
        schedule.set("by_epoch", False)
    if schedule.get("warmup") and schedule.get("warmup_iters"):
        by_epoch = bool(schedule.get("warmup_by_epoch"))
        length, now_by_epoch = scale.moved(schedule.get("warmup_iters"), in_epochs=by_epoch)
        schedule.set("warmup_iters", round(length, 6) if now_by_epoch else whole(length))
        if now_by_epoch != by_epoch:
            schedule.set("warmup_by_epoch", now_by_epoch)
