"""Hooks of the user's that the runner would never call."""

from collections.abc import Iterable, Iterator, Set

from mmcv.runner import Hook

from odet.checks.own_code import is_users, names_used_by, place_of, users_classes
from odet.findings import Finding, did_you_mean, near_names

_STAGES = (*Hook.stages, "before_epoch", "after_epoch", "before_iter", "after_iter")
_UPPER_LIMITS = {"max", "end", "stop", "until", "last"}


def check_hooks_called(hooks: Iterable[Hook], stages_seen: Set[str]) -> Iterator[Finding]:
    """`stages_seen` are those of a whole run."""
    # A general stage is called for both of its kinds.
    general = {stage.replace("_train", "").replace("_val", "") for stage in stages_seen}
    for hook in filter(is_users, hooks):
        members = {n: m for cls in users_classes(hook) for n, m in vars(cls).items() if callable(m)}
        used = names_used_by(hook)
        name = type(hook).__name__
        for method in members:
            is_stray = not (hasattr(Hook, method) or method in used or method.startswith("_"))
            is_inherited = any(method in vars(base) for base in _library_bases(hook))
            if is_stray and not is_inherited and _looks_like_a_stage(method):
                message = f"{name}.{method} is no stage of a hook, so nothing calls it."
                remedy = did_you_mean(method, _STAGES, "Rename it.")
                yield Finding("idle-hook", "warning", place_of(hook), message, remedy)
        own = [stage for stage in _STAGES if stage in members]
        acting = [stage for stage in own if not stage.endswith("_run")]
        if acting and (stages_seen | general).isdisjoint(acting):
            yield Finding(
                "idle-hook",
                "warning",
                place_of(hook),
                f"This run never calls {name}.{acting[0]}.",
                "The val stages need a val phase in `workflow`, and do not run for `evaluation`. "
                "An iteration-based run has no epochs.",
            )


def check_hook_times(hooks: Iterable[Hook], epochs: int | None, steps: int) -> Iterator[Finding]:
    """A setting that is named for epochs or steps, and lies past the run's end."""
    for hook in filter(is_users, hooks):
        for name in names_used_by(hook) & vars(hook).keys():
            words, value = set(name.lower().split("_")), vars(hook)[name]
            is_epochs, is_steps = words & {"epoch", "epochs"}, words & {"iter", "iters", "step"}
            length = epochs if is_epochs else steps if is_steps else None
            if length and type(value) is int and value > length and not words & _UPPER_LIMITS:
                unit = "epochs" if is_epochs else "steps"
                message = (
                    f"{type(hook).__name__}.{name} is {value:,}, and the run has {length:,} {unit}."
                )
                yield Finding(
                    "idle-hook",
                    "warning",
                    place_of(hook),
                    message,
                    "Lower it, if it is meant to come.",
                )


def _library_bases(hook: Hook) -> list[type]:
    return [base for base in type(hook).__mro__ if base not in users_classes(hook)]


def _looks_like_a_stage(method: str) -> bool:
    return method.startswith(("before_", "after_")) or bool(near_names(method, _STAGES, 0.8))
