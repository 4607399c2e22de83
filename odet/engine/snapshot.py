"""What a forward pass changes in a model, kept so that a step can be taken back."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from odet.engine.state import is_plain


class Snapshot:
    """Buffers, such as BN's statistics, and plain attributes, such as YOLOX's input size."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        # Listed before the run, which leaves out the large ones that an EMA hook adds.
        self._buffers = [(module, name) for module in self._modules for name in module._buffers]
        self._attributes: list[dict[str, Any]] = []
        self._copies: list[tuple[dict[str, Any], str, torch.Tensor, torch.Tensor]] = []

    @torch.no_grad()
    def take(self) -> None:
        self._attributes = [vars(module).copy() for module in self._modules]
        by_type = defaultdict(list)
        for module, name in self._buffers:
            if module.training and (buffer := module._buffers.get(name)) is not None:
                by_type[buffer.dtype].append((module._buffers, name, buffer))
        self._copies = []
        for group in by_type.values():
            copies = torch._foreach_mul([buffer for *_, buffer in group], 1)  # One kernel for all.
            self._copies += [(*entry, copy) for entry, copy in zip(group, copies, strict=True)]

    def restore_buffers(self) -> None:
        for holder, name, buffer, copy in self._copies:
            # Through `data`, or a backward pass still to come would refuse the changed tensor.
            buffer.data = copy.to(buffer.dtype)
            holder[name] = buffer

    def restore(self) -> None:
        self.restore_buffers()
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            vars(module).update({k: value for k, value in attributes.items() if is_plain(value)})
            for name in vars(module).keys() - attributes.keys():
                if is_plain(getattr(type(module), name, None)):  # It began at its class's value.
                    del vars(module)[name]
