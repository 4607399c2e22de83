"""The torch function mode that shows the program a GPU, and carries the marks through each call."""

import linecache
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils.dlpack import from_dlpack

from odet.virtual_gpu import rules
from odet.virtual_gpu.placement import (
    CPU,
    UNMARKED,
    Line,
    Placement,
    calling_line,
    is_in_backward_pass,
    mark,
    mark_new,
    placement_of,
    storage_of,
    tensors_in,
)
from odet.virtual_gpu.precision import HALVES, Precision

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]

# They neither make a tensor nor depend on its device, and are most of all calls.
_PLAIN = frozenset(
    getattr(Tensor, name)
    for name in (
        *("size", "dim", "numel", "stride", "item", "tolist", "untyped_storage", "data_ptr"),
        *("is_floating_point", "is_complex", "is_contiguous", "requires_grad_", "detach"),
        *("__len__", "__bool__", "__int__", "__float__", "__index__"),
    )
)
# A tensor among their arguments is data or a size, and does not choose the device.
_FROM_NUMBERS = frozenset(
    ("zeros", "ones", "empty", "full", "eye", "arange", "linspace", "rand", "randn", "randint")
) | {"randperm", "range", "logspace"}
_FROM_DATA = frozenset(("tensor", "as_tensor", "asarray"))

_active: list["VirtualGpu"] = []


def active_gpu() -> "VirtualGpu | None":
    return _active[-1] if _active else None


def is_virtual(device: torch.device) -> bool:
    return device.type == "cuda" and bool(_active)


def on_host(tensor: Tensor) -> Tensor:
    """Like `cpu()`, but a virtual GPU's tensor shares its memory, as one on the CPU would."""
    if not (is_virtual(tensor.device) and tensor.layout == torch.strided):
        return tensor.cpu()
    with torch._C.DisableTorchFunction():
        return from_dlpack(tensor)  # A new storage, which has no mark.


class VirtualGpu(TorchFunctionMode):
    """While it handles a call, torch switches it off, so the call itself sees plain CPU tensors."""

    def __init__(self, count: int, index: int) -> None:
        super().__init__()
        self.count, self.own_index, self.current_index = count, index, index
        self.precision = Precision()
        self.is_computing = False
        """Whether the call in progress puts its results on a GPU."""
        self._process = os.getpid()
        self._handlers: dict[str, Function] = {
            "__get__": self._get_attribute,
            "__set__": self._set_attribute,
            "cuda": self._cuda,
            "cpu": lambda func, tensor, **how: self._moved(tensor, CPU, **how),
            "to": self._to,
            "type": self._type,
            "type_as": lambda func, tensor, other: self._to(func, tensor, other),
            "device": self._device,
            "get_device": lambda func, tensor: _index_or_minus_one(self._placement(tensor).device),
            "numpy": self._numpy,
            "__array__": self._numpy,
            "grad": self._gradients,
            "pin_memory": self._pin_memory,
            "_parse_to": lambda func, *args, **kwargs: func(*map(_named, args), **kwargs),
        }

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.own_index)

    @contextmanager
    def switched_on(self) -> Iterator[None]:
        _active.append(self)
        try:
            with self:
                yield
        finally:
            _active.pop()

    def placement_for(self, device: Any) -> Placement:
        """The mark for a tensor that the running line puts on `device`."""
        line, device = calling_line(), torch.device(_named(device))
        if device.type != "cuda":
            return Placement(CPU if device.type == "cpu" else device, line)
        self.require_no_fork()
        index = self.current_index if device.index is None else device.index
        # A lone process that plays another rank's GPU still has rank 0, so 0 may mean its own.
        if index == 0 and not _names_a_fixed_gpu(line):
            index = self.own_index
        return Placement(torch.device("cuda", index), line)

    def require_no_fork(self) -> None:
        if os.getpid() != self._process:
            raise rules.fork_refusal()

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PLAIN:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if handler := self._handlers.get(name):
            return handler(func, *args, **kwargs)
        return self.call(name, func, args, kwargs)

    def call(self, name: str, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Check a call's devices, make it on the CPU, and mark what it returns."""
        tensors = tensors_in((args, tuple(kwargs.values())) if kwargs else args)
        placements = [self._placement(tensor) for tensor in tensors]
        kwargs.pop("pin_memory", None)  # That needs the driver, and changes only the speed.
        if any(one.device != CPU for one in placements):
            rules.check_kernel(name, args, kwargs)
        if getattr(func, "__module__", None) == torch.distributed.distributed_c10d.__name__:
            rules.check_collective(name, tensors, kwargs)
        if (device := _requested_device(func, kwargs)) is not None:
            return self._made_on(self.placement_for(device), name, func, args, kwargs)
        if not tensors or name in _FROM_NUMBERS or (name in _FROM_DATA and _is_data(args)):
            placement = None
        elif all(one.device == placements[0].device for one in placements):
            placement = placements[0]
        else:
            placement = rules.common_placement(name, args, kwargs, tensors)
        if placement is not None and placement.device != CPU:
            return self._on_gpu(placement, name, func, args, kwargs, tensors)
        result = func(*args, **kwargs)
        if made := tensors_in([result]):
            mark_new(made, placement or Placement(CPU, calling_line()))
        return result

    def _on_gpu(
        self,
        placement: Placement,
        name: str,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
    ) -> Any:
        self.require_no_fork()
        has_halves = name == "half" or any(tensor.dtype in HALVES for tensor in tensors)
        is_mixing = has_halves or torch.is_autocast_enabled("cuda")
        was_computing, self.is_computing = self.is_computing, True
        try:
            if is_mixing and name not in ("backward", "grad"):
                result = self.precision.call(name, func, args, kwargs)
            else:
                result = func(*args, **kwargs)
        finally:
            self.is_computing = was_computing
        mark_new(made := tensors_in([result]), placement)
        if made and made[0].grad_fn is not None:
            rules.check_backward_kernel(name, args, made[0])
        return result

    def _made_on(
        self, placement: Placement, name: str, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if placement.device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        if name in _FROM_DATA and args and isinstance(args[0], Tensor):  # It may return its input.
            args = (self._moved(args[0], placement.device), *args[1:])
        kwargs = kwargs | {"device": CPU}
        if placement.device == CPU:
            result = func(*args, **kwargs)
            mark_new(tensors_in([result]), placement)
            return result
        if name in _FROM_DATA and args and hasattr(args[0], "__array_interface__"):
            args = (args[0].copy(), *args[1:])  # A tensor on a GPU shares no memory with NumPy.
        rules.check_kernel(name, (), kwargs)
        return self._on_gpu(placement, name, func, args, kwargs, tensors_in(args))

    def _placement(self, tensor: Tensor) -> Placement:
        if (placement := placement_of(tensor)) is None:
            # The backward pass makes its gradients out of sight, and hands them to Python's hooks.
            is_gradient = is_in_backward_pass()
            mark(tensor, placement := Placement(self.device) if is_gradient else UNMARKED)
        return placement

    def _get_attribute(self, func: Any, tensor: Tensor) -> Any:
        name = getattr(func.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu"):
            if (device := self._placement(tensor).device).type == "cuda":
                return device if name == "device" else name == "is_cuda"
        elif name in ("grad", "_grad") and (gradient := func(tensor)) is not None:
            return mark(gradient, self._placement(tensor))
        return func(tensor)

    def _set_attribute(self, func: Any, tensor: Tensor, value: Any) -> Any:
        if getattr(func.__self__, "__name__", "") == "grad" and value is not None:
            return self.call("grad =", func, (tensor, value), {})
        return func(tensor, value)

    def _gradients(self, func: Function, *args: Any, **kwargs: Any) -> Any:
        """`torch.autograd.grad` gives each gradient on the device of its input."""
        gradients = self.call("grad", func, args, kwargs)
        for given, gradient in zip(args[1], gradients, strict=False):
            if isinstance(given, Tensor) and isinstance(gradient, Tensor):
                mark(gradient, self._placement(given))
        return gradients

    def _device(self, func: Function, *args: Any, **kwargs: Any) -> Any:
        return func(*map(_named, args[:1]), *args[1:], **kwargs)

    def _numpy(self, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._placement(tensor).device != CPU and not kwargs.get("force"):
            raise rules.numpy_refusal(tensor)
        return func(tensor, *args, **kwargs)

    def _pin_memory(self, func: Function, tensor: Tensor, *device: Any) -> Tensor:
        rules.check_kernel("pin_memory", [tensor], {})
        return tensor

    def _cuda(
        self,
        func: Function,
        tensor: Tensor,
        device: Any = None,
        non_blocking: bool = False,
        **how: Any,
    ) -> Tensor:
        return self._moved(tensor, "cuda" if device is None else device, **how)

    def _to(self, func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = kwargs.pop("copy", False)
        if args and isinstance(args[0], Tensor):
            device = args[0].device if args[0].is_meta else self._placement(args[0]).device
            args = (device, args[0].dtype, *args[1:])
        args = (*map(_named, args[:1]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = _named(kwargs["device"])
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        return self._moved(tensor, device, dtype, copy=copy, memory_format=layout)

    def _type(
        self, func: Function, tensor: Tensor, dtype: Any = None, *more: Any, **how: Any
    ) -> Any:
        """`torch.FloatTensor` and its like name a device as well as a type."""
        if dtype is None:
            is_on_gpu = self._placement(tensor).device != CPU
            return func(tensor).replace("torch.", "torch.cuda.") if is_on_gpu else func(tensor)
        if isinstance(dtype, torch.dtype):
            return self._moved(tensor, None, dtype)
        if isinstance(dtype, str):
            owner = torch.cuda if ".cuda." in dtype else torch
            dtype = getattr(owner, dtype.rpartition(".")[2])
        if dtype is Tensor:
            return self._moved(tensor, CPU, torch.get_default_dtype())
        is_there = dtype.is_cuda and self._placement(tensor).device != CPU
        device = "cuda" if dtype.is_cuda else CPU
        return self._moved(tensor, None if is_there else device, dtype.dtype)

    def _moved(
        self,
        tensor: Tensor,
        device: Any,
        dtype: torch.dtype | None = None,
        *,
        copy: bool = False,
        memory_format: torch.memory_format | None = None,
    ) -> Tensor:
        source = target = self._placement(tensor)
        if device is not None and device != source.device:
            target = self.placement_for(device)
        how: Kwargs = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
        if target.device.type not in ("cpu", "cuda") or tensor.is_meta:
            return tensor.to(device=None if device is None else target.device, copy=copy, **how)
        changes_device = target.device != source.device
        was_computing, self.is_computing = self.is_computing, target.device != CPU
        try:
            result = tensor.to(copy=copy or changes_device, **how)
        finally:
            self.is_computing = was_computing
        if storage_of(result) is storage_of(tensor):
            return result
        self.precision.note_overflow("to", [tensor], result)
        if changes_device and result.grad_fn is not None:
            result.grad_fn.register_hook(partial(_moved_back, source))
        return mark(result, target if changes_device else source)


def _moved_back(source: Placement, gradients: Args, of_result: Args) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():
        return tuple(one if one is None else mark(one.clone(), source) for one in gradients)


def _named(device: Any) -> Any:
    """A bare number means a GPU, but torch would ask the real machine which kind."""
    return f"cuda:{device}" if type(device) is int else device


def _index_or_minus_one(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def _requested_device(func: Function, kwargs: Kwargs) -> Any:
    if (device := kwargs.get("device")) is None and _device.CURRENT_DEVICE is not None:
        return _device.CURRENT_DEVICE if func in _device._device_constructors() else None
    return device


def _is_data(args: Args) -> bool:
    return not (args and isinstance(args[0], Tensor))


def _names_a_fixed_gpu(line: Line | None) -> bool:
    return line is not None and line.is_users and not _mentions_rank(line.file)


@cache
def _mentions_rank(file: str) -> bool:
    return any("rank" in text.partition("#")[0].lower() for text in linecache.getlines(file))
