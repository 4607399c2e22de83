"""Bring MMEngine's schedulers to any step. Each computes its value from the one before."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from odet.diagnostics.user_code import is_user_code


def catch_up(schedulers: Sequence[Any], epoch: int, step: int, steps_per_epoch: int) -> None:
    """Step the schedulers of one optimizer as often as a run would have until then."""
    timed = [one for one in schedulers if not getattr(one, "need_val_args", False)]
    of_epochs = [one for one in timed if one.by_epoch]
    of_steps = [one for one in timed if not one.by_epoch]
    done = min((one._global_step for one in of_epochs), default=epoch)
    if done >= epoch and all(one._global_step >= step for one in of_steps):
        return
    with _on_distinct_groups(timed):
        for ended in range(done + 1, epoch + 1):
            _advance(of_steps, ended * steps_per_epoch)
            _advance(of_epochs, ended)
        _advance(of_steps, step)


def _advance(schedulers: Sequence[Any], target: int) -> None:
    """Only a scheduler between its `begin` and its `end` does anything."""
    while behind := [one for one in schedulers if one._global_step < target]:
        now = min(one._global_step for one in behind) + 1
        edges = (edge - 1 for one in behind for edge in (one.begin, one.end) if edge > now)
        last = int(min([target, *edges]))
        active = [one for one in behind if one.begin <= now < one.end]
        for _ in range(now, last + 1) if active else ():
            for one in active:
                one.step()
        for one in behind:
            one._global_step = last


class _Groups:
    """An optimizer, as far as a scheduler looks at it."""

    def __init__(self, optimizer: Any, param_groups: list[dict[str, Any]]) -> None:
        self.param_groups, self.step, self._global_step = param_groups, optimizer.step, 0
        self.defaults = optimizer.defaults


@contextmanager
def _on_distinct_groups(schedulers: Sequence[Any]) -> Iterator[None]:
    """`paramwise_cfg` makes hundreds of groups, of which only a few have different settings."""
    if any(map(is_user_code, schedulers)):
        yield
        return
    optimizer = schedulers[0].optimizer
    groups, scheduled = optimizer.param_groups, (*(one.param_name for one in schedulers), "betas")
    names = [name for name in groups[0] if name.endswith(scheduled)]
    # The groups may be ConfigDicts, whose own methods are slow.
    settings = [{name: dict.get(group, name) for name in names} for group in groups]
    firsts: dict[str, int] = {}
    twins = [firsts.setdefault(repr(one), at) for at, one in enumerate(settings)]
    distinct = _Groups(optimizer, [settings[at] for at in firsts.values()])
    whole = [one.base_values for one in schedulers]
    for one in schedulers:
        one.optimizer, one.base_values = distinct, [one.base_values[at] for at in firsts.values()]
    try:
        yield
    finally:
        for one, values in zip(schedulers, whole, strict=True):
            one.optimizer, one.base_values = optimizer, values
    for group, twin in zip(groups, twins, strict=True):
        dict.update(group, settings[twin])
