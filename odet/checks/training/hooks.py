"""Check that the user's hooks are called, and that they find what they look for."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

from odet.checks.context import Context
from odet.checks.records import Monitor
from odet.config.components import role_class
from odet.config.keys import keys
from odet.diagnostics.findings import Finding, did_you_mean, near_names, some_of
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import is_user_code, names_used_by, place_of, user_classes
from odet.project.generation import generation

_AROUND_THE_RUN = ("_run", "_checkpoint", "_test", "_test_epoch", "_test_iter")
_GENERAL_STAGES = ("before_epoch", "after_epoch", "before_iter", "after_iter")
_WORDS_OF_UPPER_LIMITS = {"max", "end", "stop", "until", "last"}


@register_check(
    stage="train",
    codes={
        "idle-hook/unknown-stage": Code(
            "A method of your hook is named like a stage but is none, so nothing calls it.",
            example="`def after_training_epoch(self, runner)`",
            fix="Give it the stage's exact name, here `after_train_epoch`.",
        ),
        "idle-hook/stage-not-reached": Code(
            "Your hook acts only at stages that this run never has.",
            example="`after_val_epoch`, in a run whose `workflow` has no `val` phase.",
            fix="Use a training stage. `evaluation` runs in `after_train_epoch`.",
        ),
    },
)
def check_hooks_are_called(context: Context) -> Iterator[Finding]:
    training, base = context.training, role_class("hook")
    if not training.has_finished:
        return
    stages, seen = (
        (*base.stages, *(one for one in _GENERAL_STAGES if hasattr(base, one))),
        training.hook_stages_seen,
    )
    # A general stage is called for both training and validation.
    reached = seen | {stage.replace("_train", "").replace("_val", "") for stage in seen}
    for hook in filter(is_user_code, context.runner.hooks):
        name, own = type(hook).__name__, user_classes(hook)
        methods = [key for cls in own for key, value in vars(cls).items() if callable(value)]
        inherited = {key for cls in type(hook).__mro__ if cls not in own for key in vars(cls)}
        for method in dict.fromkeys(methods):
            is_stage_like = method.startswith(("before_", "after_")) or near_names(
                method, stages, 0.8
            )
            is_called = method in inherited | names_used_by(hook) or method.startswith("_")
            if is_stage_like and not is_called:
                message = f"{name}.{method} is not a stage of a hook, so nothing calls it."
                remedy = did_you_mean(method, stages, "Rename it.")
                yield Finding("idle-hook/unknown-stage", "warning", place_of(hook), message, remedy)
        acting = [
            stage for stage in stages if stage in methods and not stage.endswith(_AROUND_THE_RUN)
        ]
        if acting and reached.isdisjoint(acting):
            yield Finding(
                "idle-hook/stage-not-reached",
                "warning",
                place_of(hook),
                f"This run never calls {name}.{acting[0]}.",
                "The val stages need a val phase in `workflow`, and do not run for `evaluation`. "
                "An iteration-based run has no epochs."
                if generation() == 2
                else "The val stages need a val_cfg, and an evaluation within the run.",
            )


@register_check(
    stage="build",
    codes={
        "idle-hook/after-the-end": Code(
            "A setting of your hook names an epoch or a step that lies past the end of the run.",
            example="`start_epoch=20` in a run of 12 epochs.",
            fix="Lower the setting, or train for longer.",
        )
    },
)
def check_hook_times(context: Context) -> Iterator[Finding]:
    runner = context.runner
    epochs, steps = runner.max_epochs if runner.by_epoch else None, runner.total_steps
    for hook in filter(is_user_code, runner.hooks):
        for name in sorted(names_used_by(hook) & vars(hook).keys()):
            words, value = set(name.lower().split("_")), vars(hook)[name]
            if type(value) is not int or words & _WORDS_OF_UPPER_LIMITS:
                continue
            in_epochs = bool(words & {"epoch", "epochs"})
            length, unit = (epochs, "epochs") if in_epochs else (steps, "steps")
            if (in_epochs or words & {"iter", "iters", "step"}) and length and value > length:
                yield Finding(
                    "idle-hook/after-the-end",
                    "warning",
                    place_of(hook),
                    f"{type(hook).__name__}.{name} is {value:,}, and the run has "
                    f"{length:,} {unit}.",
                    "Lower it, if the run is meant to get there.",
                )


class _RecordingOutput(OrderedDict[str, Any]):
    """`runner.log_buffer.output`, noting each `get` and `in`: both fail without an error."""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.asking_hook: Any = None
        self.was_found: dict[Any, dict[str, bool]] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)  # A copy must not drag the hooks along.

    def __contains__(self, key: object) -> bool:
        is_there = super().__contains__(key)
        if self.asking_hook is not None and isinstance(key, str):
            found = self.was_found[self.asking_hook]
            found[key] = is_there or found.get(key, False)
        return is_there

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is `get` itself


class LogLookups(Monitor):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.output = _RecordingOutput()
        if hasattr(runner, "log_buffer"):  # MMEngine hands the metrics to its hooks.
            runner.log_buffer.output = self.output

    def before_user_hook(self, hook: Any) -> None:
        self.output.asking_hook = hook

    def after_user_hook(self, hook: Any) -> None:
        self.output.asking_hook = None


@register_check(
    stage="train",
    codes={
        "idle-hook/metric-not-found": Code(
            "Your hook looks for a metric in `runner.log_buffer.output`, and never finds it.",
            example='`runner.log_buffer.output.get("mAP")`, where the metric is `bbox_mAP`.',
            fix="Use the metric's exact name, and `priority=75` to run right after evaluation.",
        )
    },
)
def check_metric_lookups(context: Context) -> Iterator[Finding]:
    metrics = context.training.metrics
    for hook, found in context.training.monitors[LogLookups].output.was_found.items():
        key = next(iter(found))
        is_metric = near_names(key, metrics) or any(key.lower() in one.lower() for one in metrics)
        if is_metric and not any(found.values()):
            timing = "It is only there between evaluation and the loggers, so set priority=75."
            choices = f"The metrics are {some_of(metrics)}."
            yield Finding(
                "idle-hook/metric-not-found",
                "warning",
                place_of(hook),
                f"{type(hook).__name__} never finds {key!r} in runner.log_buffer.output.",
                timing if key in metrics else did_you_mean(key, metrics, choices),
            )


@register_check(
    stage="train",
    codes={
        "stale-workers": Code(
            "A hook changes the dataset, but the loader's workers keep their old copies of it.",
            example="A hook that switches the pipeline in epoch 10, with "
            "`persistent_workers=True`.",
            fix="Make the change as an epoch starts, with `persistent_workers` off.",
        )
    },
)
def check_workers_see_changes(context: Context) -> Iterator[Finding]:
    if changed := sorted(context.training.unseen_by_workers):
        yield Finding(
            "stale-workers",
            "warning",
            keys().persistent_workers if context.runner.by_epoch else keys().workers,
            f"A hook changes {some_of(changed)}, but the loader's workers keep their copies.",
            "Change it as an epoch starts, with persistent_workers off. Or use no workers.",
        )


@register_check(
    stage="train",
    codes={
        "no-checkpoints/all-deleted": Code(
            "A hook deletes every checkpoint again, so the run would end with none.",
            example="A clean-up hook that removes `*.pth` after each epoch.",
            fix="Have the hook spare the newest checkpoint, or use `max_keep_ckpts`.",
        )
    },
)
def check_a_checkpoint_is_left(context: Context) -> Iterator[Finding]:
    saved = context.training.saved_files
    if saved and not context.runner.is_mirrored and not any(file.exists() for file in saved):
        yield Finding(
            "no-checkpoints/all-deleted",
            "warning",
            keys().checkpoint,
            "Each checkpoint is deleted again, so the run would end with none.",
            "Make sure that the hook that deletes old ones spares the newest.",
        )
