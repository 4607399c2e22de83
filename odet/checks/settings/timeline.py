"""How long the run is, and the settings that need it to be longer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from mmcv.runner import HOOKS, EMAHook
from mmdet.core.hook import LinearMomentumEMAHook

from odet.config.components import is_kind
from odet.config.sections import Section
from odet.config.settings import runner_settings
from odet.findings import Finding

_DEFAULT_MOMENTUM = 0.0002
_STALE = 0.3


@dataclass(frozen=True)
class Timeline:
    epochs: int | None
    """None in an iteration-based run."""
    steps: int | None
    """None until the length of an epoch is known."""

    @classmethod
    def of(cls, root: Section, steps_per_epoch: int | None) -> Self:
        runner = runner_settings(root)
        if (epochs := runner.get("max_epochs")) is None:
            return cls(None, runner["max_iters"])
        return cls(epochs, epochs * steps_per_epoch if steps_per_epoch else None)

    def counts_epochs(self, hook: Section) -> bool:
        """An iteration-based runner changes the default of its hooks."""
        return bool(hook.get("by_epoch", self.epochs is not None))

    def length(self, *, in_epochs: bool) -> int | None:
        return self.epochs if in_epochs else self.steps


def span(count: float, *, in_epochs: bool) -> str:
    return f"{count:,} {'epoch' if in_epochs else 'step'}{'s' * (count != 1)}"


def accumulation(root: Section) -> int:
    """The batches whose gradients make one update."""
    return root.get("optimizer_config", {}).get("cumulative_iters", 1)


def check_timeline(root: Section, steps_per_epoch: int | None) -> Iterator[Finding]:
    timeline = Timeline.of(root, steps_per_epoch)
    if not any(phase == "train" and n > 0 for phase, n in root.get("workflow", [("train", 1)])):
        message = "It has no training phase, so the run would learn nothing and never end."
        remedy = 'Add ("train", 1). To score a checkpoint, use odet test.'
        yield Finding("no-training", "error", "workflow", message, remedy)
    if timeline.steps and accumulation(root) >= max(timeline.steps, 2):
        yield Finding(
            "short-run",
            "warning",
            "optimizer_config.cumulative_iters",
            f"It gathers {accumulation(root):,} steps for an update, "
            f"and the whole run has {timeline.steps:,}.",
            "Gather fewer, or train for longer.",
        )
    for hook in root.sections("lr_config") + root.sections("custom_hooks"):
        if timeline.epochs and hook.get("num_last_epochs", 0) >= timeline.epochs:
            yield Finding(
                "short-run",
                "warning",
                hook.key_of("num_last_epochs"),
                f"The closing phase takes {span(hook.get('num_last_epochs'), in_epochs=True)}, "
                f"and the whole run has {timeline.epochs}.",
                "Shorten it along with the run.",
            )
        if timeline.steps and (share := _share_of_first_weights(hook, timeline.steps)) > _STALE:
            yield Finding(
                "short-run",
                "warning",
                hook.key_of("momentum"),
                f"After the run's {timeline.steps:,} steps, the averaged weights, which are saved "
                f"and scored, are still {share:.0%} the initial ones.",
                f"Raise it to about {10 / timeline.steps:.1g}, or use ExpMomentumEMAHook.",
            )


def _share_of_first_weights(hook: Section, steps: int) -> float:
    """These two hooks never forget faster than their momentum says."""
    if not is_kind(hook.values, HOOKS, (EMAHook, LinearMomentumEMAHook)):
        return 0
    interval = hook.get("interval", 1)
    return (1 - hook.get("momentum", _DEFAULT_MOMENTUM) ** interval) ** (steps / interval)
