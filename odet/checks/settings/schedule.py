"""The course of the learning rate, against the length of the run."""

import math
from collections.abc import Iterator

from odet.checks.settings.timeline import Timeline, span
from odet.config.sections import Section
from odet.findings import Finding

_NEGLIGIBLE = 0.0101  # A hundredth of the rate, with room for rounding.
_EARLY_SHARE = 0.2


def check_rate_schedule(root: Section, steps_per_epoch: int | None) -> Iterator[Finding]:
    timeline, rate = Timeline.of(root, steps_per_epoch), root.get("optimizer", {}).get("lr")
    for schedule in root.sections("lr_config"):
        in_epochs = timeline.counts_epochs(schedule)
        if in_epochs and timeline.epochs is None:
            message = "An iteration-based run has no epochs, so the rate would never change."
            yield _fault(schedule, "by_epoch", message, "Set it to False, and count in steps.")
            continue
        yield from _check_warmup(schedule, timeline)
        floor = schedule.get("min_lr", 0) / rate if rate else 0
        if floor >= 1:
            message = f"It is not below optimizer.lr, {rate:g}, so the rate would never fall."
            yield _fault(schedule, "min_lr", message, "Lower it along with the rate.")
        length = timeline.length(in_epochs=in_epochs)
        if length and str(schedule.get("policy")).lower() == "step":
            yield from _check_steps(schedule, length, floor, in_epochs=in_epochs)


def _check_warmup(schedule: Section, timeline: Timeline) -> Iterator[Finding]:
    in_epochs = bool(schedule.get("warmup_by_epoch"))
    warmup, length = schedule.get("warmup_iters", 0), timeline.length(in_epochs=in_epochs)
    if schedule.get("warmup") and length and warmup > length / 2:
        outcome = "the full rate is never reached" if warmup >= length else "it is mostly warm-up"
        yield Finding(
            "long-warmup",
            "warning",
            schedule.key_of("warmup_iters"),
            f"The warm-up takes {span(warmup, in_epochs=in_epochs)} and the run has {length:,}, "
            f"so {outcome}.",
            f"Set it to about {max(length // 10, 1):,}, or train for longer.",
        )


def _check_steps(
    schedule: Section, length: int, floor: float, *, in_epochs: bool
) -> Iterator[Finding]:
    step, gamma = schedule.get("step"), schedule.get("gamma", 0.1)
    falls = range(step, max(length, step + 1), step) if isinstance(step, int) else list(step)
    if not (falls and 0 < gamma < 1):
        return
    run = f"The run has {span(length, in_epochs=in_epochs)}"
    usual = sorted({length * 2 // 3, length * 11 // 12} - {0})
    remedy = f"It counts {'epochs' if in_epochs else 'steps'}: the usual choice here is {usual}."
    needed = math.ceil(math.log(_NEGLIGIBLE) / math.log(gamma))
    if isinstance(falls, list) and falls != sorted(falls):
        message = f"{falls} is not in rising order, so some of the falls come late, and together."
        yield _fault(schedule, "step", message, f"Write {sorted(falls)}.")
    elif falls[-1] >= length:
        late = [fall for fall in falls if fall >= length]
        message = f"{run}, so the rate never falls at {' or '.join(map(str, late))}."
        yield _fault(schedule, "step", message, remedy)
    elif len(falls) >= needed and falls[needed - 1] < length / 2 and floor <= _NEGLIGIBLE:
        message = f"{run}, and after {falls[needed - 1]:,} the rate is a hundredth, or less."
        yield _fault(schedule, "step", message, remedy)
    elif falls[0] < length * _EARLY_SHARE and max(gamma, floor) <= 0.1:
        message = f"{run}, and after {falls[0]:,} the rate is a tenth, or less."
        yield _fault(schedule, "step", message, remedy)


def _fault(schedule: Section, name: str, message: str, remedy: str) -> Finding:
    return Finding("rate-schedule", "warning", schedule.key_of(name), message, remedy)
