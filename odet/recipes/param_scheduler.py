"""A `schedule.ScheduleForm` for MMDetection 3, where a list of schedulers acts on the rate.

A warm-up is a scheduler of its own, unless a recipe has chosen the curve: `odet.CurveLR` has both.
"""

import math
from typing import Any

from odet.config.sections import Section
from odet.recipes.curves import WARMUP_START
from odet.recipes.lengths import Length, Rescaling, counts_in_epochs, whole

_KEY = "param_scheduler"
_CURVE, _WARMUP = "odet.CurveLR", "odet.WarmupLR"
_BY_EPOCH = {"by_epoch": True, "convert_to_iter_based": True}
_STOCK_START = 1 / 3  # What MMEngine's schedulers start at, unless they are given a factor.
_SHORTEST_WARMUP = 2  # With one step, LinearLR would stay at its start for ever.
_LENGTHS = ("step_size", "total_steps")


def _schedulers(root: Section) -> list[Section]:
    return [one for one in root.walk(_KEY) if one.get("type")]


def _kind(scheduler: Section) -> str:
    kind = scheduler.get("type")
    return getattr(kind, "__name__", kind).rpartition(".")[2]


def _sets_rate(scheduler: Section) -> bool:
    return "Momentum" not in _kind(scheduler) and scheduler.get("param_name", "lr") == "lr"


def _start_factor(scheduler: Section) -> float:
    """The share of the rate that it starts at."""
    if _kind(scheduler) == "LinearLR" and scheduler.get("end_factor", 1) == 1:
        return scheduler.get("start_factor", _STOCK_START)
    if _kind(scheduler) == "ConstantLR":
        return scheduler.get("factor", _STOCK_START)
    is_warmup = _kind(scheduler).endswith("WarmupLR")
    return scheduler.get("start_factor", WARMUP_START) if is_warmup else 1


def _is_warmup(scheduler: Section) -> bool:
    is_first = not scheduler.get("begin") and scheduler.get("end")
    return bool(is_first) and _start_factor(scheduler) < 1


def _curve(root: Section) -> Section | None:
    return next((one for one in _schedulers(root) if one.get("type") == _CURVE), None)


def set_curve(root: Section, name: str, options: dict[str, Any], *, keeps_warmup: bool) -> None:
    warmup, own = warmup_of(root), {key: options[key] for key in options if key != "by_epoch"}
    curve: dict[str, Any] = {"type": _CURVE, "curve": name, "options": own}
    curve |= {"warmup_start": WARMUP_START} if name == "step" else {}
    if counts_in_epochs(root):
        curve |= {"moves_by_epoch": options["by_epoch"], **_BY_EPOCH}
    else:
        curve |= {"by_epoch": False}
    root.set(_KEY, [curve, *(one.values for one in _schedulers(root) if not _sets_rate(one))])
    if warmup and keeps_warmup:
        set_warmup(root, warmup)


def warmup_of(root: Section) -> Length | None:
    if curve := _curve(root):
        epochs = curve.get("warmup_epochs")
        count = epochs or curve.get("warmup_steps")
        return Length(count, bool(epochs)) if count else None
    warmups = filter(_is_warmup, _schedulers(root))
    return next((Length(one.get("end"), one.get("by_epoch", True)) for one in warmups), None)


def set_warmup(root: Section, length: Length) -> None:
    if curve := _curve(root):
        drop_warmup(root)
        curve.set("warmup_epochs" if length.in_epochs else "warmup_steps", length.count)
        return
    if warmup_of(root) is None:
        added = {"type": "LinearLR", "start_factor": WARMUP_START, "end": _SHORTEST_WARMUP}
        root.set(_KEY, [added, *(one.values for one in _schedulers(root))])
    for warmup in filter(_is_warmup, _schedulers(root)):
        _set_length(warmup, length)


def _set_length(warmup: Section, length: Length) -> None:
    if length.in_epochs:
        own = {"type": _WARMUP, "start_factor": _start_factor(warmup), "end": length.count}
        power = 2 if "Quadratic" in _kind(warmup) else warmup.get("power")
        settings = own | {"power": power} | _BY_EPOCH
    else:
        steps = max(round(length.count), _SHORTEST_WARMUP)
        settings = {**warmup.values, "end": steps, "by_epoch": False, "convert_to_iter_based": None}
    for name in {**warmup.values, **settings}:
        if settings.get(name) is None:
            warmup.drop(name)
        else:
            warmup.set(name, settings[name])


def drop_warmup(root: Section) -> None:
    if curve := _curve(root):
        curve.drop("warmup_epochs")
        curve.drop("warmup_steps")
    elif warmup_of(root):
        root.set(_KEY, [one.values for one in _schedulers(root) if not _is_warmup(one)] or None)


def rescale(root: Section, scale: Rescaling) -> None:
    for scheduler in _schedulers(root):
        in_epochs = scale.counts_epochs(scheduler)
        factor, now_in_epochs = scale.moved(1, in_epochs=in_epochs)
        if (factor, now_in_epochs) == (1, in_epochs):
            continue
        if scheduler.get("type") == _CURVE:
            _move_curve(root, scheduler, scale)
        elif _is_warmup(scheduler):
            _set_length(scheduler, Length(round(scheduler.get("end") * factor, 6), now_in_epochs))
        else:
            _move(scheduler, scale, in_epochs=in_epochs)


def _move_curve(root: Section, curve: Section, scale: Rescaling) -> None:
    """For a model that is the saved config of another recipe."""
    by_epoch, options = curve.get("moves_by_epoch", False), curve.child("options")
    factor, now_by_epoch = scale.moved(1, in_epochs=by_epoch)
    if isinstance(step := options.get("step"), list | tuple):
        options.set("step", scale.milestones(step, in_epochs=by_epoch))
    elif step:
        options.set("step", whole(step * factor))
    warmup, settings = warmup_of(root), {**options.values, "by_epoch": now_by_epoch}
    set_curve(root, curve.get("curve"), settings, keeps_warmup=False)
    if warmup:
        set_warmup(root, Length(*scale.moved(warmup.count, in_epochs=warmup.in_epochs)))


def _move(scheduler: Section, scale: Rescaling, *, in_epochs: bool) -> None:
    factor, now_in_epochs = scale.moved(1, in_epochs=in_epochs)
    stretch = _move_span(scheduler, scale, in_epochs=in_epochs)
    if scheduler.get(
        "T_max"
    ):  # The cosine must be at its lowest where it was: as a rule, at `end`.
        scheduler.set("T_max", whole(scheduler.get("T_max") * stretch))
    if milestones := scheduler.get("milestones"):
        scheduler.set("milestones", scale.milestones(milestones, in_epochs=in_epochs))
    if periods := scheduler.get("periods"):  # Together they must reach the end.
        scheduler.set("periods", [math.ceil(period * stretch) for period in periods])
    for name in filter(scheduler.get, _LENGTHS):
        scheduler.set(name, whole(scheduler.get(name) * factor))
    if now_in_epochs != in_epochs:
        scheduler.set("by_epoch", now_in_epochs)
        scheduler.drop("convert_to_iter_based")
        if now_in_epochs and not (milestones or scheduler.get("step_size")):
            scheduler.set("convert_to_iter_based", True)  # A smooth curve moves at each step.


def _move_span(scheduler: Section, scale: Rescaling, *, in_epochs: bool) -> float:
    """Move `begin` and `end` to whole numbers. Returns the factor by which the span has grown."""
    factor, last = scale.moved(1, in_epochs=in_epochs)[0], scale.last(in_epochs=in_epochs)

    def moved(moment: float) -> float:
        return min(round(moment * factor), last if moment < scale.old.count else math.inf)

    begin, end = scheduler.get("begin", 0), scheduler.get("end")
    if begin:
        scheduler.set("begin", moved(begin))
    if end is not None:
        scheduler.set("end", max(moved(end), moved(begin) + 1))
    elif last < math.inf:
        end = scale.old.count
    if end is None or end <= begin:
        return factor
    return (scheduler.get("end", scale.new.count) - moved(begin)) / (end - begin)


def cycles(root: Section) -> list[Section]:
    """The schedulers that name their own highest rate, and so ignore the optimizer's."""
    return [one for one in _schedulers(root) if _sets_rate(one) and one.get("eta_max")]


def make_floors_relative(root: Section, lr: float) -> None:
    """The zoo gives a cosine's lowest rate as a number, which a lower `lr` could fall below."""
    for scheduler in filter(_sets_rate, _schedulers(root)):
        is_cosine = _kind(scheduler) in ("CosineAnnealingLR", "CosineRestartLR")
        if is_cosine and scheduler.get("eta_min"):
            scheduler.set("eta_min_ratio", round(scheduler.get("eta_min") / lr, 12))
            scheduler.drop("eta_min")
