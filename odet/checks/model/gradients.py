"""Parameters that are never trained, and all that DistributedDataParallel would refuse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from odet.checks.model.losses import on_several_devices
from odet.checks.model.steps import Step
from odet.findings import Finding, some_of

_FIND_UNUSED = "or set find_unused_parameters = True"


@dataclass(frozen=True)
class Wrapping:
    """How the real run hands the model to DistributedDataParallel."""

    world_size: int | None
    finds_unused: bool
    trainable: frozenset[str]
    """The parameters as they are then, before any hook."""


def check_gradients(steps: list[Step], wrapping: Wrapping) -> Iterator[Finding]:
    severity, devices = on_several_devices(wrapping.world_size)
    refusal = f"DistributedDataParallel refuses that. {devices}"
    always_trainable = frozenset.intersection(*(step.trainable for step in steps))
    never = always_trainable.difference(*(step.gradients for step in steps))
    if never:
        is_refused = severity == "error" and not wrapping.finds_unused
        yield Finding(
            "unused-parameter",
            "note" if wrapping.finds_unused else "error" if is_refused else "warning",
            "model",
            f"No gradient reaches {_owners(never)}." + f" {refusal}" * (not wrapping.finds_unused),
            f"Use the layer, remove it or freeze it; {_FIND_UNUSED}.",
        )
    if not wrapping.finds_unused:
        yield from _check_idle(steps, wrapping, never)
    twice = {name for step in steps for name, count in step.gradients.items() if count > 1}
    if twice or (wrapping.finds_unused and any(step.is_recomputed for step in steps)):
        cause = (
            f"{_owners(twice)} gets its gradient in several parts"
            if twice
            else "find_unused_parameters is set, and layers are recomputed in the backward pass"
        )
        remedy = "Switch with_cp off, or call checkpoint() with use_reentrant=False."
        yield Finding("refused-by-ddp", severity, "model", f"{cause}. {refusal}", remedy)
    if thawed := set().union(*(step.gradients for step in steps)) - wrapping.trainable:
        yield Finding(
            "refused-by-ddp",
            "warning" if severity == "error" else "note",
            "model",
            f"{_owners(thawed)} is trained, but was frozen or absent when the model was built. "
            f"Ranks would not share its gradients. {devices}",
            "Build it trainable, and hold it still with a rate of 0 until its time.",
        )


def _check_idle(steps: list[Step], wrapping: Wrapping, never: frozenset[str]) -> Iterator[Finding]:
    severity, devices = on_several_devices(wrapping.world_size)
    for step in steps:
        idle = wrapping.trainable - never - step.gradients.keys()
        if not step.is_possible:
            idle -= step.trainable  # Only freezing holds for any batch.
        if idle:
            is_frozen = idle.isdisjoint(step.trainable)  # On purpose, then.
            yield Finding(
                "refused-by-ddp",
                "note" if is_frozen and severity != "error" else severity,
                "model",
                f"{_owners(idle)} {'is frozen' if is_frozen else 'gets no gradient'} for "
                f"{step.label}. DistributedDataParallel refuses that. {devices}",
                f"Keep every layer in the loss, if only times 0; {_FIND_UNUSED}.",
            )
            return


def check_optimised(
    steps: list[Step], model: nn.Module, optimizers: Iterable[Optimizer]
) -> Iterator[Finding]:
    held = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    left_out = {id(leaf): leaf for step in steps for leaf in step.leaves if id(leaf) not in held}
    if known := {names[key] for key in left_out.keys() & names.keys()}:
        yield Finding(
            "unoptimised-parameter",
            "warning",
            "model",
            f"The optimizer does not hold {_owners(known)}, which the loss depends on.",
            "Make the layer in __init__, and have the optimizer's constructor take it.",
        )
    if strays := [tuple(leaf.shape) for key, leaf in left_out.items() if key not in names]:
        yield Finding(
            "unoptimised-parameter",
            "warning",
            "model",
            f"The loss depends on parameters that are no part of the model, of shapes "
            f"{some_of(strays)}. They are not trained, saved or moved to the GPU.",
            "Keep layers in nn.ModuleList or nn.ModuleDict, not in a list or dict, and make none "
            "in forward().",
        )


def _owners(parameters: Iterable[str]) -> str:
    layers = (name.removesuffix(".weight").removesuffix(".bias") for name in sorted(parameters))
    return some_of(dict.fromkeys(layers))
