"""Check the learning rate against the batch size, and its schedule against the run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

from odet.checks.config.schedule import RunLength, accumulated_steps, duration
from odet.checks.context import Context
from odet.config.components import component_class, is_sgd, parameter_names
from odet.config.keys import keys
from odet.config.sections import Section, lookup
from odet.config.settings import batch_size as images_per_device
from odet.diagnostics.findings import Finding, OdetError
from odet.diagnostics.registry import Code, register_check
from odet.project.generation import generation

# As multiples of the learning rate that suits the batch, with room for rounding.
_TOO_HIGH, _TOO_LOW = 4.01, 0.0101
_MAX_DEVICES = 64
_TOO_HIGH_FOR_ADAM = 0.005

_NEGLIGIBLE = 0.0101  # A hundredth of the initial learning rate, with room for rounding.
_EARLY_SHARE = 0.2
_STEP_SETTINGS = {"step": "step", "multisteplr": "milestones", "steplr": "step_size"}
_GRADUAL = ("CosineAnnealing", "Poly", "Linear", "OneCycle")
_OWN_RATES = ("max_lr", "eta_max")
_SLACK = 0.1
"""By what share of the run a schedule may be too long or too short."""


@dataclass(frozen=True)
class Reference:
    """A learning rate that is known to suit a batch size."""

    lr: float
    batch_size: int
    source: str
    power: float = 1
    """For SGD it grows with the batch size, and for an adaptive optimizer with its square root."""

    def lr_for(self, batch_size: float) -> float:
        return self.lr * (batch_size / self.batch_size) ** self.power


@register_check(
    stage="config",
    codes={
        "rate-for-batch/zero": Code(
            "The learning rate is 0, so the model would learn nothing.",
            example="`optimizer = dict(lr=0)`",
            fix="Give a learning rate above 0.",
        ),
        "rate-for-batch/adam": Code(
            "An optimizer of the Adam family has a learning rate of 0.005 or more, as SGD would.",
            example='`dict(type="AdamW", lr=0.02)`',
            fix="Use 0.0001 to 0.001.",
        ),
        "rate-for-batch/batch-size": Code(
            "The learning rate is over 4 times the usual one for this batch size, or a hundredth "
            "of it or less. This is a note if it depends on an unstated number of devices.",
            example="The zoo's `lr=0.02`, which is for 16 images, on one GPU with 2.",
            fix="Scale `optimizer.lr` with the batch size, or enable `auto_scale_lr`.",
        ),
    },
)
def check_learning_rate(context: Context) -> Iterator[Finding]:
    root, optimizer = context.config, context.config.child(keys().optimizer)
    lr, cls = optimizer.number("lr"), component_class(optimizer.values, "optimizer")
    # A policy with a `max_lr` replaces the optimizer's learning rate with its own.
    has_own_rate = any(one.values.keys() & _OWN_RATES for one in root.sections(keys().schedule))
    if cls is None or not lr >= 0 or has_own_rate:
        return
    if lr == 0:
        message = "The learning rate is 0, so nothing would be learnt."
        yield Finding(
            "rate-for-batch/zero", "warning", f"{keys().optimizer}.lr", message, "Raise it."
        )
    elif root.child("auto_scale_lr").get("enable"):
        return
    elif "betas" in parameter_names(cls) and lr >= _TOO_HIGH_FOR_ADAM:
        yield Finding(
            "rate-for-batch/adam",
            "warning",
            f"{keys().optimizer}.lr",
            f"A learning rate of {lr:g} is usual for SGD, but {cls.__name__} is likely to diverge "
            "with it.",
            "With the Adam family, most detectors train with 0.0001 to 0.001.",
        )
    elif reference := _reference(optimizer.values, context.origins.zoo_values):
        yield from _compare(root, lr, reference, context.world_size)


def _reference(optimizer: Mapping[str, Any], zoo_values: Mapping[str, Any]) -> Reference | None:
    kind, lr = (lookup(zoo_values, [*keys().optimizer.split("."), name]) for name in ("type", "lr"))
    batch_size = lookup(zoo_values, ["auto_scale_lr", "base_batch_size"])
    if kind == optimizer.get("type") and isinstance(lr, float) and isinstance(batch_size, int):
        return Reference(lr, batch_size, "The zoo's config has", 1 if is_sgd(optimizer) else 0.5)
    return Reference(0.02, 16, "SGD usually has") if is_sgd(optimizer) else None


def _compare(
    root: Section, lr: float, reference: Reference, world_size: int | None
) -> Iterator[Finding]:
    try:
        images = images_per_device(root)
    except OdetError:  # `require_trainable` reports it.
        return
    devices, accumulated = world_size or 1, accumulated_steps(root)
    if not (batch_size := devices * images * accumulated) > 0:
        return
    usual = reference.lr_for(batch_size)
    if _TOO_LOW < lr / usual < _TOO_HIGH:
        return
    is_high = lr > usual
    # More devices would only make a low learning rate less suitable.
    is_sure = not is_high or lr / reference.lr_for(batch_size * _MAX_DEVICES) >= _TOO_HIGH
    factors = f"{devices} device(s) x {images} image(s)"
    if accumulated > 1:
        factors += f" x {accumulated} accumulated steps"
    message = (
        f"A learning rate of {lr:g} is {max(lr / usual, usual / lr):.0f} times too "
        f"{'high' if is_high else 'low'} for a batch of {batch_size} ({factors}). "
        f"{reference.source} {reference.lr:g} for {reference.batch_size} images."
    )
    if world_size is None:
        message += " This assumes one device: --world-size states the real number."
    yield Finding(
        "rate-for-batch/batch-size",
        "warning" if world_size or is_sure else "note",
        f"{keys().optimizer}.lr",
        message,
        f"Set it to about {usual:.2g}.",
    )


@register_check(
    stage=("config", "pipeline"),
    codes={
        "long-warmup": Code(
            "The warm-up takes more than half of the run.",
            example="The zoo's `warmup_iters=500`, in a run of 360 steps on a small dataset.",
            fix="Set `lr_config.warmup_iters` to about a tenth of the run, or train for longer.",
        ),
        "rate-schedule/wrong-unit": Code(
            "The schedule counts epochs in a run with none, so the learning rate never changes.",
            example="`lr_config = dict(by_epoch=True)` with `IterBasedRunner`.",
            fix="Set `by_epoch=False`, and count in steps.",
        ),
        "rate-schedule/min-lr": Code(
            "`min_lr` is not below the learning rate, so the learning rate never decays.",
            example="An inherited `min_lr=1e-4`, after `lr` was lowered to `1e-4`.",
            fix="Lower `min_lr` too, or use `min_lr_ratio`.",
        ),
        "rate-schedule/unsorted-steps": Code(
            "The milestones in `lr_config.step` are not in rising order, so some take effect late.",
            example="`step=[11, 8]`",
            fix="Sort them.",
        ),
        "rate-schedule/late-steps": Code(
            "The run ends before a milestone in `lr_config.step`, so that decay never happens.",
            example="`step=[16, 22]` in a run of 12 epochs.",
            fix="Put the milestones at about 2/3 and 11/12 of the run.",
        ),
        "rate-schedule/wrong-length": Code(
            "In MMDetection 3, the schedulers are made for a longer or a shorter run than this.",
            example="RTMDet's inherited `begin=150, end=300`, with `max_epochs=50`.",
            fix="Change `begin`, `end` and `T_max` in `param_scheduler` along with the run.",
        ),
        "rate-schedule/early-steps": Code(
            "The learning rate decays so early that over half of the run has a hundredth of it, "
            "or four fifths have a tenth.",
            example="An inherited `step=[8, 11]`, in a run that was lengthened to 36 epochs.",
            fix="Put the milestones at about 2/3 and 11/12 of the run, in the schedule's unit.",
        ),
    },
)
def check_learning_rate_schedule(context: Context) -> Iterator[Finding]:
    root, lr = context.config, context.config.child(keys().optimizer).number("lr", 0)
    if (run := RunLength.of(root, context.steps_per_epoch)) is None:
        return
    schedules, findings = _schedules_of_learning_rate(root), list[Finding]()
    for schedule in schedules:
        findings += _check_schedule(schedule, run, lr)
    yield from findings
    if generation() == 3 and all(finding.code == "long-warmup" for finding in findings):
        yield from islice(_check_spans(schedules, run), 1)


def _schedules_of_learning_rate(root: Section) -> list[Section]:
    """MMEngine lists those of the momentum with them."""
    listed = root.sections(keys().schedule)
    return [one for one in listed if generation() == 2 or str(one.get("type")).endswith("LR")]


def _check_schedule(schedule: Section, run: RunLength, lr: float) -> Iterator[Finding]:
    in_epochs = run.counts_epochs(schedule)
    if in_epochs and run.epochs is None:
        yield Finding(
            "rate-schedule/wrong-unit",
            "warning",
            schedule.key_of("by_epoch"),
            "An iteration-based run has no epochs, so the learning rate would never change.",
            "Set it to False, and count in steps.",
        )
        return
    yield from _check_warmup(schedule, run)
    least = "min_lr" if generation() == 2 else "eta_min"
    floor = schedule.number(least, 0) / lr if lr > 0 else 0
    if floor >= 1 and not schedule.values.keys() & _OWN_RATES:
        yield Finding(
            "rate-schedule/min-lr",
            "warning",
            schedule.key_of(least),
            f"It is not below {keys().optimizer}.lr, {lr:g}, so the learning rate would never "
            "decay.",
            "Lower it along with the learning rate.",
        )
    length = run.length(in_epochs=in_epochs)
    if length and (
        name := _STEP_SETTINGS.get(str(schedule.get("policy", schedule.get("type"))).lower())
    ):
        yield from _check_milestones(schedule, name, length, floor, in_epochs=in_epochs)


def _is_warmup(scheduler: Section) -> bool:
    kind = str(scheduler.get("type"))
    rises = scheduler.number("start_factor", 1 / 3) < scheduler.number("end_factor", 1)
    is_lower = kind == "ConstantLR" and scheduler.number("factor", 1 / 3) < 1
    is_first = not scheduler.get("begin")
    return is_first and ("Warmup" in kind or is_lower or (kind == "LinearLR" and rises))


def _check_warmup(schedule: Section, run: RunLength) -> Iterator[Finding]:
    if generation() == 2:
        name, warms_up = "warmup_iters", schedule.get("warmup")
        in_epochs = bool(schedule.get("warmup_by_epoch"))
    else:
        name, warms_up, in_epochs = "end", _is_warmup(schedule), run.counts_epochs(schedule)
    warmup, length = schedule.number(name, 0), run.length(in_epochs=in_epochs)
    if warms_up and length and warmup > length / 2:
        is_endless = warmup >= length
        outcome = (
            "the full learning rate is never reached" if is_endless else "it is mostly warm-up"
        )
        yield Finding(
            "long-warmup",
            "warning",
            schedule.key_of(name),
            f"The warm-up takes {duration(warmup, in_epochs=in_epochs)} and the run has "
            f"{length:,}, so {outcome}.",
            f"Set it to about {max(length // 10, 1):,}, or train for longer.",
        )


def _check_spans(schedulers: list[Section], run: RunLength) -> Iterator[Finding]:
    """An MMEngine scheduler acts from its `begin` to its `end`, whatever the run's length."""
    ends = []
    for one in (one for one in schedulers if not _is_warmup(one)):
        if (length := run.length(in_epochs=(in_epochs := run.counts_epochs(one)))) is None:
            return
        begin, end = one.number("begin", 0), one.number("end", length)
        of_run = f"The run has {duration(length, in_epochs=in_epochs)}"
        is_gradual = str(one.get("type")).startswith(_GRADUAL)
        period, span = one.number("T_max", end - begin), min(end, length) - begin
        ends.append((end / length, one, of_run))
        if begin >= length:
            yield _wrong_length(one, "begin", f"{of_run}, so this scheduler never starts.")
        elif is_gradual and period - span > _SLACK * length:
            name = "T_max" if period > end - begin else "end"
            yield _wrong_length(
                one, name, f"{of_run}, which cuts this decay off at {span / period:.0%}."
            )
        elif is_gradual and span - period > _SLACK * length:
            message = f"It acts for {span:g}, so the learning rate rises again after {period:g}."
            yield _wrong_length(one, "T_max", message)
        elif late := [at for at in _milestones(one.get("milestones"), length) if begin + at >= end]:
            message = f"It ends at {end:g}, so the learning rate never decays at {late[0]}."
            yield _wrong_length(one, "end", message)
    share, last, of_run = max(ends, key=itemgetter(0), default=(1, Section({}), ""))
    if share < 1 - 2 * _SLACK:
        yield _wrong_length(
            last, "end", f"{of_run}, but the schedule is over at {share:.0%} of it."
        )


def _wrong_length(scheduler: Section, name: str, message: str) -> Finding:
    remedy = "Change begin, end and the rest of param_scheduler along with the run's length."
    return Finding("rate-schedule/wrong-length", "warning", scheduler.key_of(name), message, remedy)


def _check_milestones(
    schedule: Section, name: str, length: int, floor: float, *, in_epochs: bool
) -> Iterator[Finding]:
    """`floor` is `min_lr` as a share of the initial learning rate."""
    milestones, gamma = _milestones(schedule.get(name), length), schedule.number("gamma", 0.1)
    if not (milestones and 0 < gamma < 1):
        return
    run = f"The run has {duration(length, in_epochs=in_epochs)}"
    usual = sorted({length * 2 // 3, length * 11 // 12} - {0})
    remedy = f"It counts {'epochs' if in_epochs else 'steps'}: the usual choice here is {usual}."
    # The milestone after which the learning rate is negligible.
    index = math.ceil(math.log(_NEGLIGIBLE) / math.log(gamma)) - 1
    if isinstance(milestones, list) and milestones != sorted(milestones):
        code, remedy = "rate-schedule/unsorted-steps", f"Write {sorted(milestones)}."
        message = f"{milestones} is not in rising order, so some decays come late, and together."
    elif milestones[-1] >= length:
        code = "rate-schedule/late-steps"
        late = " or ".join(str(at) for at in milestones if at >= length)
        message = f"{run}, so the learning rate never decays at {late}."
    elif index < len(milestones) and milestones[index] < length / 2 and floor <= _NEGLIGIBLE:
        code = "rate-schedule/early-steps"
        message = (
            f"{run}, but after {milestones[index]:,} the learning rate is down to a hundredth."
        )
    elif milestones[0] < length * _EARLY_SHARE and max(gamma, floor) <= 0.1:
        code = "rate-schedule/early-steps"
        message = f"{run}, but after {milestones[0]:,} the learning rate is down to a tenth."
    else:
        return
    yield Finding(code, "warning", schedule.key_of(name), message, remedy)


def _milestones(step: Any, length: int) -> range | list[float]:
    """When the learning rate decays. `step` is a period, or a list of milestones."""
    if isinstance(step, int) and step > 0:
        return range(step, max(length, step + 1), step)
    is_list = isinstance(step, list | tuple | range)
    return list(step) if is_list and all(isinstance(at, int | float) for at in step) else []
