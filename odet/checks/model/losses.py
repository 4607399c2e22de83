"""Loss terms that teach nothing, or that come and go."""

from collections.abc import Iterator
from math import inf
from statistics import median

from odet.checks.model.steps import Step
from odet.findings import Finding, Severity, some_of

_DROWNING = 200
_LARGE = 50  # Below it, the other terms are only small at first.


def on_several_devices(world_size: int | None) -> tuple[Severity, str]:
    """How grave a fault is that shows only there, and a sentence that says so."""
    if world_size is None:
        return "note", "One device is assumed; --world-size states the real number."
    if world_size == 1:
        return "warning", "One device is not affected."
    return "error", f"The run has {world_size} devices."


def check_losses(
    steps: list[Step], alike: list[Step], world_size: int | None, *, is_published: bool
) -> Iterator[Finding]:
    """`alike` are those of the steps that met the model in the same state.

    Some published losses start far out of balance, and are known to train.
    """
    names = dict.fromkeys(name for step in steps for name in step.terms)
    terms = {name: [s.terms[name] for s in steps if name in s.terms] for name in names}
    summed = {name: seen for name, seen in terms.items() if "loss" in name}

    cut = [name for name, seen in summed.items() if not any(t.has_gradient for t in seen)]
    if dead := cut + [name for step in steps for name in step.flat]:
        yield Finding(
            "untrained-loss",
            "warning",
            "model",
            f"No gradient flows from {some_of(dead)}, so it teaches nothing.",
            "Look for detach(), item(), data, argmax, NumPy or no_grad on its way; or all that "
            "it depends on is frozen. A figure that is only logged needs a name without 'loss'.",
        )
    if zero := [name for name, seen in summed.items() if all(t.value == 0 for t in seen)]:
        yield Finding(
            "untrained-loss",
            "warning",
            "model",
            f"{some_of(zero)} was 0 in all {len(steps)} batches.",
            "Check its weight, and that any box is assigned to an anchor or a region.",
        )
    ignored = [n for n in terms.keys() - summed.keys() if any(t.has_gradient for t in terms[n])]
    if ignored:
        yield Finding(
            "untrained-loss",
            "warning",
            "model",
            f"{some_of(sorted(ignored))} has a gradient, but is only logged: "
            "MMDetection adds up the terms with 'loss' in their name.",
            "Rename it to train on it, or detach it.",
        )
    if not is_published:
        yield from _check_sizes({name: [t.value for t in seen] for name, seen in summed.items()})
    yield from _check_steadiness(alike, world_size)


def _check_sizes(values: dict[str, list[float]]) -> Iterator[Finding]:
    usual = {name: median(seen) for name, seen in values.items()}
    for name, size in usual.items():
        rest = max((other for key, other in usual.items() if key != name), default=inf)
        if max(values[name]) <= 0 > size:
            message = f"{name} is below 0 in every batch: about {size:.3g}."
            yield Finding("odd-loss", "warning", "model", message, "Check its sign.")
        elif size > _LARGE and size > _DROWNING * rest > 0:
            message = f"{name} is about {size:.3g}, and drowns the others, of {rest:.3g} at most."
            remedy = "Divide it by the number of its samples, or lower its weight."
            yield Finding("odd-loss", "warning", "model", message, remedy)


def _check_steadiness(steps: list[Step], world_size: int | None) -> Iterator[Finding]:
    names = dict.fromkeys(name for step in steps for name in step.terms)
    severity, devices = on_several_devices(world_size)
    for step in sorted(steps, key=lambda step: not step.is_possible):
        if absent := [name for name in names if name not in step.terms]:
            yield Finding(
                "unsteady-loss",
                "warning" if severity == "error" and not step.is_possible else severity,
                "model",
                f"{some_of(absent)} is missing for {step.label}. "
                f"Ranks whose terms differ hang or fail. {devices}",
                "Always return the term: where there is nothing to learn, as `output.sum() * 0`.",
            )
            return
