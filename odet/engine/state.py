"""The state of a run that lies outside the model's `state_dict`."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from odet.distributed.ranks import from_main, is_main, to_main
from odet.storage.checkpoints import portable

# These describe the process that the model is in, not how far it has trained.
_NOT_STATE = ("training", "fp16_enabled")

RankState = dict[str, dict[str, Any]]
"""`buffers`, `attributes` and `hooks`, each by name."""


class ModuleAttributes:
    """The plain attributes that training changes, such as YOLOX's current input size.

    Found by comparing with the model as it was built, so users' own modules are covered too.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._current()

    def changed(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self._current().items()
            if key not in self._as_built or self._as_built[key] != value
        }

    def restore(self, changed: dict[str, Any]) -> None:
        owners = dict(self._model.named_modules()) | dict(self._model.named_parameters())
        for key, value in changed.items():
            owner, _, name = key.rpartition(".")
            if owner in owners:
                setattr(owners[owner], name, value)

    def _current(self) -> dict[str, Any]:
        attributes = {
            f"{owner}.{name}": value
            for owner, module in self._model.named_modules()
            for name, value in vars(module).items()
            if name not in _NOT_STATE and is_plain(value)
        }
        for name, parameter in self._model.named_parameters():
            attributes[f"{name}.requires_grad"] = parameter.requires_grad
        return attributes


def is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    return isinstance(value, bool | int | float | str)


def stateful_hooks(hooks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The hooks with `state_dict` and `load_state_dict`, each with its key in a checkpoint.

    The key is made from the class's name. One of odet's hooks whose class was renamed keeps the
    name that older checkpoints know as `released_name`.
    """
    seen: Counter[str] = Counter()
    for hook in hooks:
        if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
            kind = vars(type(hook)).get("released_name", type(hook).__name__)
            yield f"{kind}.{seen[kind]}", hook
            seen[kind] += 1


def gradients_of(model: nn.Module) -> dict[str, Any]:
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def restore_gradients(model: nn.Module, gradients: dict[str, torch.Tensor]) -> None:
    for name, parameter in model.named_parameters():
        if name in gradients:
            parameter.grad = gradients[name].to(parameter.device, copy=True)


def all_groups(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def group_sizes(groups: Iterable[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The learning rate and other settings of each parameter group, as they are now."""
    return [
        {name: value for name, value in group.items() if name != "params"}
        for group in optimizer.param_groups
    ]


def restore_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], as_built: list[dict[str, Any]] | None
) -> None:
    """Load the optimizer's state, except for the settings that the config has changed since.

    `as_built` is `group_settings` from the start of the saved run. A stock checkpoint has none.
    """
    groups = [dict(group) for group in saved["param_groups"]]
    # Schedule hooks keep what the config gave them under `initial_<name>`.
    then = as_built or [{k: g.get(f"initial_{k}", v) for k, v in g.items()} for g in groups]
    for group, before, now in zip(groups, then, group_settings(optimizer), strict=True):
        for name, value in now.items():
            if name not in before or before[name] != value:
                group[name] = value
                group.pop(f"initial_{name}", None)
    state = {index: dict(entry) for index, entry in saved["state"].items()}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    # torch keeps the tensors that need no moving, but those are mapped from the checkpoint's file.
    mapped = {id(value) for entry in saved["state"].values() for value in entry.values()}
    for entry in optimizer.state.values():
        kept = {k: v for k, v in entry.items() if torch.is_tensor(v) and id(v) in mapped}
        entry.update({name: value.clone() for name, value in kept.items()})


def least_checkpoint_size(model: nn.Module, optimizers: Iterable[Optimizer]) -> int:
    """A lower bound in bytes, known before any step: the weights and the optimizer's moments."""
    size = sum(value.nbytes for value in model.state_dict().values() if torch.is_tensor(value))
    for group in all_groups(optimizers):
        moments = len(group.get("betas", ())) or bool(group.get("momentum"))
        size += moments * sum(p.nbytes for p in group["params"] if p.requires_grad)
    return size


def gather_differences(
    model: nn.Module, attributes: dict[str, Any], hooks: Sequence[Any]
) -> list[RankState]:
    """On rank 0, each rank's state where it differs from rank 0's. All ranks must call it."""
    saved = model.state_dict().keys()
    own: RankState = {
        "buffers": {name: value for name, value in model.named_buffers() if name in saved},
        "attributes": attributes,
        "hooks": dict(_hook_states(hooks)),
    }
    own = portable(own, "the state of a rank")
    # Compared by digest, since most of it is the same everywhere, and an EMA is large.
    digests = {(kind, name): _digest(v) for kind, part in own.items() for name, v in part.items()}
    mains = from_main(lambda: digests)
    return to_main(
        {
            kind: {n: v for n, v in part.items() if digests[kind, n] != mains.get((kind, n))}
            for kind, part in own.items()
        }
    )


def _hook_states(hooks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for name, hook in stateful_hooks(hooks):
        # A hook that works on rank 0 alone may never have made its state elsewhere.
        with suppress(*(() if is_main() else (AttributeError,))):
            yield name, hook.state_dict()


def _digest(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        content = value.to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, dict):
        content = _digest(list(value.items()))
    elif isinstance(value, list | tuple):
        content = b"".join(map(_digest, value))
    else:
        content = repr(value).encode()
    return hashlib.blake2b(content, digest_size=16).digest()
