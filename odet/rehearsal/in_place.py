"""Find the line that changes in place a tensor which the backward pass needs.

torch refuses that only in the backward pass, whose traceback has none of the model's code.
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from odet.diagnostics.findings import Finding
from odet.diagnostics.user_code import is_user_file, place

_Version = tuple[int, int]
"""The address of a tensor's storage, and how often it has been changed."""


def is_in_place_fault(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error)


def locate_in_place_faults(compute_loss: Callable[[], Tensor]) -> list[Finding]:
    """Take the step again, and note each saved tensor that has changed by the time it is needed."""
    changes, outdated = _Changes(), list[_Version]()

    def unpack(saved: _Saved) -> Tensor:
        if _version_of(saved.tensor) != saved.version:
            outdated.append(saved.version)
        return saved.tensor

    with changes, saved_tensors_hooks(lambda one: _Saved(one.detach(), _version_of(one)), unpack):
        loss = compute_loss()
    loss.backward()
    frames = filter(None, map(changes.frames.get, outdated))
    return list(dict.fromkeys(map(_finding, frames)))


def _finding(frame: traceback.FrameSummary) -> Finding:
    return Finding(
        "crash",
        "error",
        place(frame.filename, frame.lineno),
        "This changes in place a tensor that the backward pass needs, which torch refuses. Older "
        f"versions allowed it for a ReLU's output.\nin {frame.name}: {frame.line}",
        "Make a new tensor: write `x = x * y` for `x *= y`, set `inplace=False`, or `clone()` it.",
    )


@dataclass(frozen=True)
class _Saved:
    tensor: Tensor
    version: _Version


def _version_of(tensor: Tensor) -> _Version:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr(), tensor._version


class _Changes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.frames: dict[_Version, traceback.FrameSummary | None] = {}
        """The user's innermost frame at each change, by the version that it replaced."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        before = args[0]._version if args and isinstance(args[0], Tensor) else None
        result = func(*args, **(kwargs or {}))
        if before is not None and args[0]._version != before:
            users = (one for one in traceback.extract_stack()[::-1] if is_user_file(one.filename))
            self.frames[_version_of(args[0])[0], before] = next(users, None)
        return result
