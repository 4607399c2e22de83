"""Check the settings that must fit the length of the run.

The number of steps is known only once the dataset is built, so most of these checks run twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from odet.checks.context import Context
from odet.config.components import has_role
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import runner_settings
from odet.diagnostics.findings import Finding, OdetError
from odet.diagnostics.registry import Code, register_check
from odet.project.generation import generation

_DEFAULT_EMA_MOMENTUM = 0.0002
_MAX_INITIAL_SHARE = 0.3
_LEAST_SHARE_BEFORE_SWITCH = 0.75

# An interval in steps was probably meant in epochs if it is small, and comes round very often.
_SMALL_INTERVAL = 50
_REPEATS_PER_STEP_OF_INTERVAL = 20


@dataclass(frozen=True)
class RunLength:
    epochs: int | None
    """None in an iteration-based run."""
    steps: int | None
    """None until the length of an epoch is known."""

    @classmethod
    def of(cls, root: Section, steps_per_epoch: int | None) -> Self | None:
        """None if the config does not give it, which `require_trainable` reports."""
        try:
            runner = runner_settings(root)
        except OdetError:
            return None
        if (epochs := runner.get("max_epochs")) is None:
            return cls(None, runner["max_iters"])
        return cls(epochs, epochs * steps_per_epoch if steps_per_epoch else None)

    def counts_epochs(self, hook: Section) -> bool:
        """MMCV's iteration-based runner changes the default of its hooks. MMEngine's does not."""
        return bool(hook.get("by_epoch", self.epochs is not None or generation() == 3))

    def length(self, *, in_epochs: bool) -> int | None:
        return self.epochs if in_epochs else self.steps


def duration(count: float, *, in_epochs: bool) -> str:
    return f"{count:,} {'epoch' if in_epochs else 'step'}{'s' * (count != 1)}"


def accumulated_steps(root: Section) -> float:
    """The number of steps whose gradients make one update."""
    return root.number(keys().accumulated_steps, 1)


def surely_evaluates(root: Section) -> bool:
    """Whether the run reaches its first evaluation, however short an epoch is."""
    run, hook = RunLength.of(root, None), root.child(keys().evaluation_schedule)
    if run is None or root.get("no_validate"):
        return False
    interval = hook.number(keys().evaluation_interval, 1)
    return hook.number(keys().evaluation_start, interval) <= (run.epochs or run.steps or 0)


@register_check(
    stage="config",
    codes={
        "no-training": Code(
            "`workflow` has no training phase, so the run would never end. This is an error.",
            example='`workflow = [("val", 1)]`',
            fix='Add `("train", 1)`. To evaluate a checkpoint, use `odet test`.',
        )
    },
)
def check_workflow(context: Context) -> Iterator[Finding]:
    workflow = context.config.get("workflow")
    if _is_pairs(workflow) and not any(phase == "train" and n > 0 for phase, n in workflow):
        message = "It has no training phase, so the run would learn nothing and never end."
        remedy = 'Add ("train", 1). To evaluate a checkpoint, use odet test.'
        yield Finding("no-training", "error", "workflow", message, remedy)


def _is_pairs(value: Any) -> bool:
    """Whether it is a list of pairs that each end in a count."""
    return isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[1], int | float)
        for pair in value
    )


@register_check(
    stage=("config", "pipeline"),
    codes={
        "short-run/accumulation": Code(
            "Gradients accumulate over the whole run, so the weights are updated once at most.",
            example="`cumulative_iters=64` in a run of 60 steps.",
            fix="Lower `optimizer_config.cumulative_iters`, or train for longer.",
        ),
        "short-run/last-epochs": Code(
            "`num_last_epochs`, the final phase of a schedule like YOLOX's, takes the whole run.",
            example="YOLOX's `num_last_epochs=15`, in a run that was shortened to 12 epochs.",
            fix="Shorten it along with the run, in `lr_config` and in each hook that has it.",
        ),
        "short-run/switch": Code(
            "A hook switches the pipeline at an epoch that was chosen for another length of run.",
            example="RTMDet's inherited `switch_epoch=280`, with `max_epochs=50`.",
            fix="Set `switch_epoch` to shortly before the end of the run.",
        ),
        "short-run/ema": Code(
            "The moving average of the weights moves so slowly that, when the run ends, it is "
            "still over 30% the initial weights.",
            example="`EMAHook` with `momentum=0.0002` in a run of 2,000 steps.",
            fix="Raise `momentum`, or use `ExpMomentumEMAHook`.",
        ),
    },
)
def check_run_is_long_enough(context: Context) -> Iterator[Finding]:
    root = context.config
    if (run := RunLength.of(root, context.steps_per_epoch)) is None:
        return
    if run.steps and accumulated_steps(root) >= max(run.steps, 2):
        yield Finding(
            "short-run/accumulation",
            "warning",
            keys().accumulated_steps,
            f"Each update accumulates the gradients of {accumulated_steps(root):,} steps, "
            f"but the whole run has {run.steps:,}.",
            "Lower it, or train for longer.",
        )
    for hook in root.sections(keys().schedule) + root.sections("custom_hooks"):
        if run.epochs and (last := hook.number("num_last_epochs", 0)) >= run.epochs:
            yield Finding(
                "short-run/last-epochs",
                "warning",
                hook.key_of("num_last_epochs"),
                f"The final phase takes {duration(last, in_epochs=True)}, "
                f"but the whole run has {run.epochs}.",
                "Shorten it along with the run.",
            )
        yield from _check_switch(hook, run, context)
        if run.steps and (share := _initial_share(hook, run.steps)) > _MAX_INITIAL_SHARE:
            yield Finding(
                "short-run/ema",
                "warning",
                hook.key_of("momentum"),
                f"After the run's {run.steps:,} steps, the averaged weights, which are saved "
                f"and evaluated, are still {share:.0%} the initial ones.",
                f"Raise it to about {10 / run.steps:.1g}, or use ExpMomentumEMAHook.",
            )


def _check_switch(hook: Section, run: RunLength, context: Context) -> Iterator[Finding]:
    if not (run.epochs and hook.get("switch_pipeline")):
        return
    epoch, key = hook.number("switch_epoch"), hook.key_of("switch_epoch")
    is_users = context.origins.is_users
    is_left_over = is_users(f"{keys().length}.max_epochs") and not is_users(key)
    if epoch >= run.epochs or (is_left_over and epoch < _LEAST_SHARE_BEFORE_SWITCH * run.epochs):
        when = "never switched" if epoch >= run.epochs else f"switched at {epoch / run.epochs:.0%}"
        message = (
            f"It is {epoch:,} and the run has {run.epochs:,} epochs, so the pipeline is {when}."
        )
        remedy = f"Set it to about {run.epochs - max(run.epochs // 15, 1):,}."
        yield Finding("short-run/switch", "warning", key, message, remedy)


def _initial_share(hook: Section, steps: int) -> float:
    """How much of the initial weights a hook's moving average holds after that many steps."""
    interval, momentum = hook.number("interval", 1), hook.number("momentum", _DEFAULT_EMA_MOMENTUM)
    is_plain = hook.get("ema_type", "ExponentialMovingAverage") == "ExponentialMovingAverage"
    if not (
        has_role(hook.values, "constant ema hook")
        and is_plain
        and interval > 0
        and 0 <= momentum <= 1
    ):
        return 0
    return (1 - momentum**interval) ** (steps / interval)


@register_check(
    stage=("config", "pipeline"),
    codes={
        "odd-interval/never-evaluated": Code(
            "The first evaluation is due only after the end of the run.",
            example="`evaluation = dict(interval=5000)` in a run of 12 epochs.",
            fix="Lower `evaluation.interval` or `evaluation.start`, or pass `--no-validate`.",
        ),
        "odd-interval/late-checkpoint": Code(
            "No checkpoint is due before the end of the run, so an interruption would lose all of "
            "it. This is a note if the run has one epoch, or `checkpoint_minutes` is set.",
            example="`checkpoint_config = dict(interval=5000)` in a run of 12 epochs.",
            fix="Lower the interval. In an iteration-based run, leave `by_epoch` off.",
        ),
        "odd-interval/too-frequent": Code(
            "The run evaluates or saves every few steps, so the interval was probably meant "
            "in epochs.",
            example="An inherited `interval=1`, after a change to `IterBasedRunner`.",
            fix="Give the interval in steps.",
        ),
        "odd-interval/no-loss-logged": Code(
            "The log's interval is longer than an epoch, so no loss is logged. This is a note.",
            example="`log_config = dict(interval=50)` with 30 steps in an epoch.",
            fix="Lower `log_config.interval`.",
        ),
    },
)
def check_intervals(context: Context) -> Iterator[Finding]:
    root = context.config
    if (run := RunLength.of(root, context.steps_per_epoch)) is None:
        return
    if not root.get("no_validate"):
        yield from _check_evaluation(root.child(keys().evaluation_schedule), run)
    for hook in root.sections(keys().checkpoint):
        yield from _check_saving(hook, run, saves_by_clock=bool(root.get("checkpoint_minutes")))
    for log in root.sections("log_config"):
        yield from _check_logging(log, run, context.steps_per_epoch)


def _check_evaluation(hook: Section, run: RunLength) -> Iterator[Finding]:
    in_epochs = run.epochs is not None and run.counts_epochs(hook)
    if (length := run.length(in_epochs=in_epochs)) is None:
        return
    interval, start = keys().evaluation_interval, keys().evaluation_start
    name = interval if hook.get(start) is None else start
    first, changes = hook.number(name, 1), hook.get("dynamic_intervals")
    is_changed_in_time = _is_pairs(changes) and any(at <= length for at, _ in changes)
    # MMEngine evaluates at the end of any run.
    if first > length and not (name == interval and (is_changed_in_time or generation() == 3)):
        yield Finding(
            "odd-interval/never-evaluated",
            "warning",
            hook.key_of(name),
            f"It is {duration(first, in_epochs=in_epochs)} and the run has {length:,}, "
            "so the model is never evaluated.",
            f"Set it to {length:,} or less, or pass --no-validate.",
        )
    elif not in_epochs:
        steps = length - hook.number(start, 0)
        default = 1 if generation() == 2 else 1000
        yield from _check_frequency(hook, interval, hook.number(interval, default), steps)


def _check_saving(hook: Section, run: RunLength, *, saves_by_clock: bool) -> Iterator[Finding]:
    in_epochs, interval = run.counts_epochs(hook), hook.number("interval", -1)
    length, saves_last = run.length(in_epochs=in_epochs), hook.get("save_last", True)
    if in_epochs and run.epochs is None:
        yield Finding(
            "odd-interval/late-checkpoint",
            "warning",
            hook.key_of("by_epoch"),
            "An iteration-based run has no epochs, so this hook would never save.",
            "Set it to False, and count in steps.",
        )
    elif length and interval > length:
        # A run of one epoch has no earlier moment at which to save.
        is_harmless = saves_last and (length == 1 or saves_by_clock)
        yield Finding(
            "odd-interval/late-checkpoint",
            "note" if is_harmless else "warning",
            hook.key_of("interval"),
            f"It is {duration(interval, in_epochs=in_epochs)} and the run has {length:,}, "
            f"so this hook saves {'only at the very end' if saves_last else 'nothing'}.",
            f"Set it to {length:,} or less.",
        )
    elif length and not in_epochs:
        yield from _check_frequency(hook, "interval", interval, length)


def _check_frequency(hook: Section, name: str, interval: float, steps: float) -> Iterator[Finding]:
    is_small = 0 < interval <= _SMALL_INTERVAL
    if is_small and steps // interval >= _REPEATS_PER_STEP_OF_INTERVAL * interval:
        yield Finding(
            "odd-interval/too-frequent",
            "warning",
            hook.key_of(name),
            f"It counts steps here, not epochs, so this hook acts {steps // interval:,} times.",
            f"Give it in steps, such as {steps // 10:,}.",
        )


def _check_logging(log: Section, run: RunLength, steps_per_epoch: int | None) -> Iterator[Finding]:
    period, steps = ("an epoch", steps_per_epoch) if run.epochs else ("the run", run.steps)
    interval = log.number("interval", 0)
    if steps and interval > steps and any(_skips_rest(hook, run) for hook in log.sections("hooks")):
        yield Finding(
            "odd-interval/no-loss-logged",
            "note",
            log.key_of("interval"),
            f"It is {interval:,} steps and {period} has {steps:,}, so no loss is logged.",
            f"Set it to {steps:,} or less.",
        )


def _skips_rest(logger: Section, run: RunLength) -> bool:
    """Whether a logger drops the last steps of an epoch or run, which fill no whole interval."""
    restarts = run.epochs is None or run.counts_epochs(logger)
    return restarts and logger.get("ignore_last", True) and "interval" not in logger.values
