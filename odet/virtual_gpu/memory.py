"""Count the bytes that a step would allocate on a GPU, without doing its costly work.

Every operator runs or is sized on the meta device. A large result that is only sized is a *blank*:
it has the real shape and strides, and reads as zeros from memory that all blanks share and nothing
writes to. Small tensors, such as boxes and labels, are computed, so the code takes its usual path.
"""

import mmap
import re
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from odet.virtual_gpu.device import VirtualGpu
from odet.virtual_gpu.placement import BLANK, is_blank, storage_of, tensors_in

_BLOCK = 512  # CUDA's caching allocator rounds each request up to a multiple of this.
_SMALL, _LARGE, _HUGE, _HUGE_MASKS = 2**12, 2**18, 2**25, 2**27
_READING_NO_VALUES = re.compile(r"::new_|_like$")
_COSTLY = re.compile(r"convolution|mm$|attention|grid_sampler|roi_align|deform_conv|max_pool")
_NOISE = 0.01
_INITIALISING = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def elements(self) -> int:
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return reach + 1 if all(self.shape) else 0


class MemoryCounter(TorchDispatchMode):
    """Inside it, results are worthless, and so is any weight that is changed."""

    def __init__(self, gpu: VirtualGpu, owner_of_new: Callable[[], str]) -> None:
        """`owner_of_new` names the part of the program that is running."""
        super().__init__()
        self._gpu, self._owner_of_new = gpu, owner_of_new
        self.live: Counter[str] = Counter()
        """The bytes that each owner has allocated and not yet freed."""
        self.peaks: dict[str, Counter[str]] = {}
        """For each owner, `live` as it was when the most was in use while that owner ran."""
        self._total = 0
        self._highest: dict[str, int] = {}
        self._counted: set[int] = set()
        self._zeros = mmap.mmap(-1, _HUGE, access=mmap.ACCESS_COPY)
        self._noise = torch.randn(_LARGE, generator=torch.Generator()) * _NOISE

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the wrapper would double the cost of a call.

    def take_peaks(self) -> dict[str, Counter[str]]:
        """The peaks since the last call."""
        peaks, self.peaks, self._highest = self.peaks, {}, {}
        return peaks

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in _INITIALISING and args[0].numel() > _SMALL:
            return args[0].zero_()  # No result will depend on a large weight.
        if op.is_view or not self._gpu.is_computing:
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            inputs = tensors_in((args, tuple(kwargs.values())))
            if op._schema.is_mutable:
                return self._write(op, args, kwargs)
            try:
                result = self._result(op, args, kwargs, inputs)
            except RuntimeError:  # It may refuse made-up values, such as a NaN for a probability.
                if (layouts := _sized(op, _frozen(args), _frozen(tuple(kwargs.items())))) is None:
                    raise
                result = _mapped(self._uncomputed, _Layout, layouts)
            shared = {id(storage_of(tensor)) for tensor in inputs}
            for tensor in tensors_in([result]):
                if id(storage := storage_of(tensor)) not in shared and storage is not tensor:
                    self._count(storage)
            return result

    def _write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(one.name)
            for one in op._schema.arguments
            if one.alias_info and one.alias_info.is_write
        ]
        if torch.Tag.inplace_view in op.tags or not any(map(is_blank, tensors_in(written))):
            return op(*args, **kwargs)
        returned = written[: len(op._schema.returns)]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

    def _result(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        is_quick = inputs and all(tensor.numel() <= _SMALL for tensor in inputs)
        if is_quick or "sparse" in op._schema.name or any(one.is_sparse for one in inputs):
            return op(*args, **kwargs)
        if op._schema.name == "torchvision::nms":  # At worst, it keeps every box.
            return inputs[1].argsort(descending=True)
        layouts = _sized(op, _frozen(args), _frozen(tuple(kwargs.items())))
        results = [one for one in _flat(layouts) if isinstance(one, _Layout)]
        if results and _is_skipped(op._schema.name, inputs, results):
            return _mapped(self._uncomputed, _Layout, layouts)
        return op(*args, **kwargs)

    def _uncomputed(self, layout: _Layout) -> Tensor:
        if layout.elements < _LARGE:
            # Zeros would tie every score, and make any normalisation divide by zero.
            values = self._noise[: layout.elements].to(layout.dtype, copy=True)
        else:
            if len(self._zeros) < (size := layout.elements * layout.dtype.itemsize):
                self._zeros = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            values = torch.frombuffer(self._zeros, dtype=layout.dtype, count=layout.elements)
            setattr(values.untyped_storage(), BLANK, True)
        return values.new_empty(0).set_(values.untyped_storage(), 0, layout.shape, layout.strides)

    def _count(self, storage: Any) -> None:
        if id(storage) in self._counted:
            return
        owner, size = self._owner_of_new(), -(-storage.nbytes() // _BLOCK) * _BLOCK
        self._counted.add(id(storage))
        weakref.finalize(storage, self._free, id(storage), owner, size).atexit = False
        self.live[owner] += size
        self._total += size
        if self._total > self._highest.get(owner, 0):
            self._highest[owner], self.peaks[owner] = self._total, self.live.copy()

    def _free(self, key: int, owner: str, size: int) -> None:
        self._counted.remove(key)
        self.live[owner] -= size
        self._total -= size


def _is_skipped(name: str, inputs: list[Tensor], results: list[_Layout]) -> bool:
    read = [] if _READING_NO_VALUES.search(name) else inputs
    blank_size = max((tensor.numel() for tensor in read if is_blank(tensor)), default=0)
    if _COSTLY.search(name) or blank_size >= _HUGE:
        return True
    size = max(result.elements * result.dtype.itemsize for result in results)
    if all(result.dtype.is_floating_point for result in results):
        return size >= _HUGE or blank_size >= _LARGE
    # Indices are computed, or all would choose one box. So are masks, which choose the positives.
    are_masks = bool(read) and not any(tensor.is_floating_point() for tensor in read)
    return size >= (_HUGE_MASKS if are_masks else _HUGE)


@cache
def _sized(op: Any, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> Any:
    """The layouts of an operator's results, or None if they depend on its inputs' values."""

    def on_meta(layout: _Layout) -> Tensor:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")

    if op is torch.ops.aten.convolution.default and not _has_fitting_channels(*args):
        return None
    keywords = dict(_mapped(on_meta, _Layout, kwargs))
    if any(one.name == "device" and one.kwarg_only for one in op._schema.arguments):
        keywords["device"] = torch.device("meta")
    try:
        return _frozen(op(*_mapped(on_meta, _Layout, args), **keywords))
    except Exception:  # The real operator runs next, and raises if the call is at fault.
        return None


def _has_fitting_channels(maps: _Layout, weight: _Layout, *settings: Any) -> bool:
    """The meta device does not check this, and would let a convolution pass that must fail."""
    *_, is_transposed, _, groups = settings
    return maps.shape[1] == (weight.shape[0] if is_transposed else weight.shape[1] * groups)


def _frozen(value: Any) -> Any:
    """With layouts in place of tensors, and tuples in place of lists, so that it can be a key."""
    return _mapped(lambda one: _Layout(tuple(one.shape), one.stride(), one.dtype), Tensor, value)


def _mapped(change: Callable[[Any], Any], kind: type, value: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return tuple(_mapped(change, kind, item) for item in value)
    return value


def _flat(value: Any) -> list[Any]:
    return [one for item in value for one in _flat(item)] if type(value) is tuple else [value]
