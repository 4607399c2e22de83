"""Let collectives work in a process that is alone. Much code has only ever run on several GPUs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, distributed


class _Done:
    """What a collective with `async_op` returns."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _unchanged(*args: Any, **kwargs: Any) -> _Done | None:
    return _Done() if kwargs.get("async_op") else None


def _all_gather(tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    tensor_list[0].detach().copy_(tensor.detach())
    return _unchanged(**kwargs)


def _all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[0] = obj


_ALONE: dict[str, Callable[..., Any]] = {
    "all_gather": _all_gather,
    "all_gather_object": _all_gather_object,
    "all_reduce": _unchanged,
    "barrier": _unchanged,
    "broadcast": _unchanged,
    "broadcast_object_list": _unchanged,
    "get_rank": lambda group=None: 0,
    "get_world_size": lambda group=None: 1,
    "reduce": _unchanged,
}


def install() -> None:
    for name, alone in _ALONE.items():
        setattr(distributed, name, _either(getattr(distributed, name), alone))


def _either(stock: Callable[..., Any], alone: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (stock if distributed.is_initialized() else alone)(*args, **kwargs)

    return call
