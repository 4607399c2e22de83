"""Carry what a checkpoint has learnt of each class over to a model with other classes, by name.

No layer is known by its name. The model is built a second time with one more class, and each axis
that grows is one that lists the classes. How much it grows is the number of rows of one class.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from odet.config.classes import set_class_count
from odet.config.components import role_classes
from odet.config.load import copy_config
from odet.config.sections import Section
from odet.data.names import normalise_name
from odet.framework import ComponentRole, Config, framework


def match_classes(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """For each new label whose name the old classes have, its old label.

    If no name is the same, one will do that differs only in letter case, spaces or underscores.
    """
    matches: dict[int, int] = {}
    for spelling in (normalise_name, _loosely):
        free = [label for label in range(len(old)) if label not in matches.values()]
        for label in (label for label in range(len(new)) if label not in matches):
            alike = [one for one in free if spelling(old[one]) == spelling(new[label])]
            if alike:  # A name may stand twice, and then keeps its order.
                matches[label] = alike[0]
                free.remove(alike[0])
    return dict(sorted(matches.items()))


def _loosely(name: object) -> str:
    return re.sub(r"[\s_-]+", " ", normalise_name(name).casefold())


@dataclass(frozen=True)
class ClassAxis:
    """An axis of a tensor, laid out as `groups` times: `before`, each class's rows, `after`."""

    dim: int
    groups: int
    """A dense head lists all classes once for each anchor."""
    rows_per_class: int
    """A RoI head lists each class once, with four rows for its box or more for its mask."""
    before: int
    after: int
    """Rows of no class, such as the background's."""

    def length(self, classes: int) -> int:
        return self.groups * (self.before + classes * self.rows_per_class + self.after)

    def rows(self, labels: Sequence[int], classes: int) -> Tensor:
        """The indices of the rows of those labels and of no class, if there are so many classes."""
        table = torch.arange(self.length(classes)).view(self.groups, -1)
        first, own, last = table.split([self.before, classes * self.rows_per_class, self.after], 1)
        chosen = own.reshape(self.groups, classes, -1)[:, list(labels)].flatten(1)
        return torch.cat([first, chosen, last], 1).flatten()


def class_axes(model: nn.Module, cfg: Config, classes: int) -> dict[str, list[ClassAxis]]:
    """The axes that list the classes, for each of the model's tensors that has any."""
    set_class_count(Section.of(cfg := copy_config(cfg)), classes + 1)
    with torch.random.fork_rng(devices=[]):
        larger = framework().build_model(cfg, for_training=False).state_dict()
    found = {}
    for name, tensor in model.state_dict().items():
        sizes = enumerate(zip(tensor.shape, larger.get(name, tensor).shape, strict=True))
        growth = {dim: more - size for dim, (size, more) in sizes if more != size}
        owners = _owners(model, name) if growth else []
        axes = [_axis(owners, dim, tensor.shape[dim], by, classes) for dim, by in growth.items()]
        if axes and all(axes):
            found[name] = list(filter(None, axes))
    return found


def _owners(model: nn.Module, tensor_name: str) -> list[nn.Module]:
    path = tensor_name.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


def _any_is(owners: list[Any], role: ComponentRole) -> bool:
    return any(isinstance(owner, role_classes(role)) for owner in owners)


def _axis(owners: list[Any], dim: int, length: int, growth: int, classes: int) -> ClassAxis | None:
    """None if the axis does not grow evenly with the classes."""
    groups = growth if _any_is(owners, "dense head") else 1
    if growth < 0 or length < growth * classes or length % groups:
        return None
    others = (length - growth * classes) // groups
    # On an input's axis, the classes' scores were appended to features, as in PointRend.
    are_last = dim > 0 or _any_is(owners, "head with classes last")
    return ClassAxis(dim, groups, growth // groups, *((others, 0) if are_last else (0, others)))


def carry_rows(
    fresh: Mapping[str, Tensor],
    stored: Mapping[str, Tensor],
    axes: Mapping[str, Sequence[ClassAxis]],
    matches: Mapping[int, int],
    counts: tuple[int, int],
) -> dict[str, Tensor]:
    """Copies of the fresh tensors, with the stored rows of the matched classes and of no class.

    `counts` are the old and the new number of classes. A stored tensor that has another shape than
    the old number implies is from another kind of head, and is left out.
    """
    (old, new), carried = counts, {}
    for name in (name for name in axes if name in stored):
        by_dim = {axis.dim: axis for axis in axes[name]}
        shape = enumerate(fresh[name].shape)
        if [by_dim[d].length(old) if d in by_dim else n for d, n in shape] == [*stored[name].shape]:
            tensor = fresh[name].to("cpu", copy=True)
            rows = stored[name][_grid(stored[name], by_dim, [*matches.values()], old)]
            tensor[_grid(tensor, by_dim, [*matches], new)] = rows.to(tensor)
            carried[name] = tensor
    return carried


def _grid(
    tensor: Tensor, by_dim: Mapping[int, ClassAxis], labels: Sequence[int], classes: int
) -> tuple[Tensor, ...]:
    """The index that takes those labels' rows along every class axis, and all of any other axis."""
    indices = [
        by_dim[dim].rows(labels, classes) if dim in by_dim else torch.arange(tensor.shape[dim])
        for dim in range(max(by_dim) + 1)
    ]
    return torch.meshgrid(indices, indexing="ij")
