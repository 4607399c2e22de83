"""Decide which steps, evaluations and saves are real, by noticing what hooks change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal

import torch
from torch import nn

from odet.diagnostics.user_code import is_user_code
from odet.engine.state import all_groups, group_sizes, is_plain
from odet.rehearsal.fast_forward.plan import StepPlan

Work = Literal["step", "val step", "evaluation", "save", "best save"]
Container = dict[Any, Any] | list[Any]

_MOST_KINDS_OF_CHANGE = 12
_LONGEST_CONTAINER = 200
_MOST_CONTAINERS = 20_000
_TORCH_TABLES = {name for name in vars(nn.Module()) if "hook" in name} - {"_forward_pre_hooks"}
_SKIPPED_NAMES = frozenset(
    ("coco", "_coco_api", "data_infos", "data_list", "cat_img_map", "results_cache", *_TORCH_TABLES)
)
_OPAQUE_TYPES = (type, ModuleType, FunctionType, MethodType, torch.Tensor)
_STEPS_TO_RECOGNISE_A_COUNTER = 2


class WorkSelector:
    """Work is real the first time, and again after a hook has made a change of a new kind."""

    def __init__(self, runner: Any, plan: StepPlan, done_before: set[Work]) -> None:
        self._runner, self._plan = runner, plan
        self._detector = ChangeDetector(self._watched)
        self.changed: set[str] = set()
        """The dotted names of all that hooks have changed."""
        self._kinds_of_change = self._changes = 0
        self._counts_when_done = dict.fromkeys(done_before, (0, 0))
        self._follows_changes = not done_before  # An earlier pass has tested them.

    @property
    def work_done(self) -> set[Work]:
        return set(self._counts_when_done)

    def is_real(self, work: Work, step: int, *, has_counters: bool) -> bool:
        self._count_changes()
        plan, is_step = self._plan, work == "step"
        if work not in self._counts_when_done or step in plan.thorough:
            return True
        if is_step and step in plan.real:
            return True
        kinds_then, changes_then = self._counts_when_done[work]
        has_new_kind = kinds_then < self._kinds_of_change and work != "best save"
        is_outdated = changes_then < self._changes or (is_step and has_counters)
        is_last_evaluation = work == "evaluation" and step == plan.schedule.total_steps - 1
        is_due = step in plan.real_if_changed if is_step else is_last_evaluation
        return self._follows_changes and (has_new_kind or (is_outdated and is_due))

    def mark_done(self, work: Work) -> None:
        self._counts_when_done[work] = self._kinds_of_change, self._changes
        self.accept_changes()

    def accept_changes(self) -> None:
        """Forget what real work has changed by itself, since that work has tested it."""
        self._detector.poll()

    def _count_changes(self) -> None:
        changed = self._detector.poll() if self._follows_changes else set()
        if not (changed and self._counts_when_done):
            return
        self._changes += 1
        if changed - self.changed and self._kinds_of_change < _MOST_KINDS_OF_CHANGE:
            self._kinds_of_change += 1
        self.changed |= changed

    def _watched(self) -> dict[str, Any]:
        runner = self._runner
        optimizers = runner.optimizers.values()
        roots = {
            "model": runner.detector,
            "data": runner.train_loader.dataset,
            "optimizer": (*map(id, optimizers), *group_sizes(all_groups(optimizers))),
            "hooks": tuple(map(id, runner.hooks)),
        }
        if hook := runner.evaluation_hook:
            roots |= {"validation": hook.dataloader.dataset, "evaluation": hook.watched()}
        return roots


class ChangeDetector:
    """Compares all that can be reached from some objects. It goes by identity, which is quick."""

    def __init__(self, roots: Callable[[], dict[str, Any]]) -> None:
        self._roots = roots
        self._take_snapshot()

    def poll(self) -> set[str]:
        """The dotted names of what has changed since the last call."""
        facts, values = self._current_facts(self._roots()), [*chain.from_iterable(self._views)]
        is_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        if is_same and facts == self._facts:
            return set()
        changed = {key for key in facts | self._facts if facts.get(key) != self._facts.get(key)}
        for key, container in self._containers.items():
            before, now = self._copies[key], dict(_items(container))
            changed.update(
                f"{key}.{name}"
                for name in before.keys() | now.keys()
                if not _is_same(before.get(name), now.get(name))
            )
        self._take_snapshot()
        return changed

    def _take_snapshot(self) -> None:
        roots = self._roots()
        self._containers = dict(_containers(roots))
        # The `values` of MMEngine's dictionaries gives a list, which would not follow a change.
        held = self._containers.values()
        self._views = [dict.values(one) if isinstance(one, dict) else one for one in held]
        self._values = list(chain.from_iterable(self._views))
        self._copies = {key: dict(_items(one)) for key, one in self._containers.items()}
        modules = (root for root in roots.values() if isinstance(root, nn.Module))
        self._parameters = dict(chain.from_iterable(one.named_parameters() for one in modules))
        self._facts = self._current_facts(roots)

    def _current_facts(self, roots: dict[str, Any]) -> dict[str, Any]:
        of_roots = {key: root if is_plain(root) else id(root) for key, root in roots.items()}
        with torch._C.DisableTorchFunction():  # A virtual GPU would be asked about each of these.
            return of_roots | {
                name: (parameter.requires_grad, parameter.dtype, parameter.shape)
                for name, parameter in self._parameters.items()
            }


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (is_plain(before) and is_plain(now) and before == now)


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(dict.items(container)) if isinstance(container, dict) else enumerate(container)


def _containers(roots: dict[str, Any]) -> Iterator[tuple[str, Container]]:
    waiting, seen = list(roots.items()), set()
    for key, value in waiting:
        container = value if isinstance(value, dict | list | tuple) else _attributes(value)
        if container is None or len(container) > _LONGEST_CONTAINER or id(container) in seen:
            continue
        seen.add(id(container))
        if len(seen) > _MOST_CONTAINERS:
            return
        if not isinstance(container, tuple):
            yield key, container
        inside = ((name, item) for name, item in _items(container) if name not in _SKIPPED_NAMES)
        waiting += [(f"{key}.{name}", item) for name, item in inside]


def _attributes(value: Any) -> dict[str, Any] | None:
    # Loggers and runners lead everywhere, and change all the time.
    is_opaque = isinstance(value, _OPAQUE_TYPES) or hasattr(type(value), "call_hook")
    if is_opaque or type(value).__module__.partition(".")[0] in ("builtins", "logging"):
        return None
    return getattr(value, "__dict__", None)


class StepCounters:
    """A user's module may count steps itself. Such a counter must jump with the runner's clock."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if is_user_code(module)]
        self._increments: dict[tuple[nn.Module, str], float] = {}
        self._steps_seen = 0
        self._last_step: int | None = None

    def __bool__(self) -> bool:
        return bool(self._increments)

    @contextmanager
    def advanced_to(self, step: int) -> Iterator[None]:
        """Around a real step. A counter is what has grown by the same whole number in each."""
        if self._steps_seen >= _STEPS_TO_RECOGNISE_A_COUNTER and self._last_step is not None:
            for (module, name), increment in self._increments.items():
                skipped = int(increment) * (step - self._last_step - 1)
                setattr(module, name, getattr(module, name) + skipped)
        before = self._read()
        yield
        growth = {key: value - before.get(key, value) for key, value in self._read().items()}
        self._increments = {
            key: increment
            for key, increment in growth.items()
            if increment >= 1 and increment == int(increment)
            if self._steps_seen == 0 or self._increments.get(key) == increment
        }
        self._steps_seen, self._last_step = self._steps_seen + 1, step

    def _read(self) -> dict[tuple[nn.Module, str], float]:
        return {
            (module, name): float(value)
            for module in self._modules
            for name, value in {**vars(type(module)), **vars(module), **module._buffers}.items()
            if type(value) is int or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }
