"""How often the run evaluates, saves and logs, against its length."""

from collections.abc import Iterator

from odet.checks.settings.names import unread
from odet.checks.settings.timeline import Timeline, span
from odet.config.extras import NEED_VALIDATION, SECTION, extras_of
from odet.config.sections import Section
from odet.findings import Finding, Severity

# An interval in steps is taken for a number of epochs if it is small, and fits in very often.
_FEW_STEPS = 50
_TIMES_PER_STEP_OF_INTERVAL = 20


def check_intervals(root: Section, steps_per_epoch: int | None) -> Iterator[Finding]:
    timeline = Timeline.of(root, steps_per_epoch)
    if not root.get("no_validate"):
        yield from _check_evaluation(root, timeline)
    else:
        for name in (name for name in NEED_VALIDATION if getattr(extras_of(root), name)):
            message = "It needs evaluations, and no_validate switches them off."
            yield unread(f"{SECTION}.{name}", "Leave out one of the two.", message)
    for hook in root.sections("checkpoint_config"):
        yield from _check_saving(root, hook, timeline)
    for log in root.sections("log_config"):
        is_by_epoch = timeline.epochs is not None
        steps = steps_per_epoch if is_by_epoch else timeline.steps
        hooks = [hook for hook in log.sections("hooks") if _waits_a_whole_interval(hook, timeline)]
        if steps and hooks and log.get("interval", 0) > steps:
            whole = "an epoch" if is_by_epoch else "the run"
            message = f"It is {log.get('interval'):,} steps and {whole} has {steps:,}, "
            message += "so no loss is logged."
            yield _fault(log, "interval", message, f"Set it to {steps:,} or less.", "note")


def _waits_a_whole_interval(hook: Section, timeline: Timeline) -> bool:
    restarts = timeline.epochs is None or timeline.counts_epochs(hook)
    return restarts and hook.get("ignore_last", True) and "interval" not in hook.values


def surely_evaluates(root: Section) -> bool:
    timeline = Timeline.of(root, None)
    hook, _, length = _evaluation(root, timeline)
    least_length = length or timeline.epochs  # An epoch has a step at least.
    return (
        not root.get("no_validate") and hook.get("start", hook.get("interval", 1)) <= least_length
    )


def _evaluation(root: Section, timeline: Timeline) -> tuple[Section, bool, int | None]:
    hook = Section(root.get("evaluation", {}), "evaluation")
    in_epochs = timeline.epochs is not None and timeline.counts_epochs(hook)
    return hook, in_epochs, timeline.length(in_epochs=in_epochs)


def _check_evaluation(root: Section, timeline: Timeline) -> Iterator[Finding]:
    hook, in_epochs, length = _evaluation(root, timeline)
    if length is None:
        return
    first = "interval" if hook.get("start") is None else "start"
    changes = first == "interval" and any(
        at <= length for at, _ in hook.get("dynamic_intervals", ())
    )
    if hook.get(first, 1) > length and not changes:
        message = f"{_beyond(hook.get(first), length, in_epochs)}, so it is never evaluated."
        yield _fault(hook, first, message, f"Set it to {length:,} or less, or pass --no-validate.")
    elif not in_epochs:
        yield from _check_haste(hook, hook.get("interval", 1), length - hook.get("start", 0))


def _check_saving(root: Section, hook: Section, timeline: Timeline) -> Iterator[Finding]:
    in_epochs, interval = timeline.counts_epochs(hook), hook.get("interval", -1)
    length = timeline.length(in_epochs=in_epochs)
    if in_epochs and timeline.epochs is None:
        message = "An iteration-based run has no epochs, so this hook would never save."
        yield _fault(hook, "by_epoch", message, "Set it to False, and count in steps.")
    elif length and interval > length:
        saves = "only at the very end" if hook.get("save_last", True) else "nothing"
        message = f"{_beyond(interval, length, in_epochs)}, so this hook saves {saves}."
        # A run of one epoch has no earlier moment, and `checkpoint_minutes` saves by itself.
        is_harmless = hook.get("save_last", True) and (
            length == 1 or root.get("checkpoint_minutes")
        )
        remedy = f"Set it to {length:,} or less."
        yield _fault(hook, "interval", message, remedy, "note" if is_harmless else "warning")
    elif length and not in_epochs:
        yield from _check_haste(hook, interval, length)


def _check_haste(hook: Section, interval: int, steps: int) -> Iterator[Finding]:
    if 0 < interval <= _FEW_STEPS and steps // interval >= _TIMES_PER_STEP_OF_INTERVAL * interval:
        message = (
            f"It counts steps here, not epochs: every {span(interval, in_epochs=False)} "
            f"is {steps // interval:,} times in this run."
        )
        yield _fault(hook, "interval", message, f"Set it in steps, such as {steps // 10:,}.")


def _beyond(value: int, length: int, in_epochs: bool) -> str:
    return f"It is {span(value, in_epochs=in_epochs)} and the run has {length:,}"


def _fault(
    hook: Section, name: str, message: str, remedy: str, severity: Severity = "warning"
) -> Finding:
    return Finding("odd-interval", severity, hook.key_of(name), message, remedy)
