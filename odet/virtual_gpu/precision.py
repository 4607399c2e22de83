"""Half precision as CUDA has it: autocast's casts, what its kernels refuse, and lost numbers.

torch applies autocast in its dispatcher, but only to real CUDA tensors. So the same casts are
registered here under a dispatch key that nothing else uses. They then also reach the operators
inside composite ones, such as attention. The lists of operators are read from torch's own header.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from odet.diagnostics.findings import Finding
from odet.virtual_gpu.placement import (
    GpuError,
    calling_line,
    is_blank,
    is_in_backward_pass,
    refusal,
    tensors_in,
)

HALVES = (torch.float16, torch.bfloat16)
_KEY_NAME = "AutocastIPU"
_HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"
_MACRO = r"#define AT_FORALL_{}\(_\)((?:.*\\\n)+.*)"
_ENTRY = re.compile(r"\b_\((\w+)(?:, (\w+))?\)")
# The header has these in another form, which adds a `dtype` argument.
_NORMS = (("norm", "Scalar"), ("norm", "ScalarOpt_dim"))
# OpInfo lists half precision for these on CUDA, and not on a CPU.
_ONLY_CUDA_HAS = re.compile(r"fft_|avg_pool3d|multi(label)?_margin_loss|rrelu|polygamma|round")
# A CPU lets these take weights in single precision for a tensor in half.
_NEEDING_ONE_TYPE = ("layer_norm", "group_norm")
_ABOUT_HALVES = re.compile(r"\b(Half|BFloat16|float16|bfloat16)\b", re.IGNORECASE)
_TAKING_EPSILON = re.compile(
    r"_*[ri]?(add|sub|clamp|clip|clamp_min|clamp_max|new_tensor|normalize)_*"
)
_GROWING = re.compile(r"_*[ri]?(mul|pow|square|prod|sum|cumsum|add|sub|half|to|type|type_as)_*")

Kernel = Callable[..., Any]


class Precision:
    """Makes the calls that involve half precision, and notes the numbers that they lose."""

    excuses_libraries = False
    """Whether it is only a note if no code of the user's has led to the loss."""

    def __init__(self) -> None:
        _registered_kernels()
        self.findings: dict[tuple[str, str], Finding] = {}
        self._reports_overflow = False

    @contextmanager
    def reporting_overflow(self, into: list[Finding]) -> Iterator[None]:
        """For steps whose layers are not computed, since random weights overflow by themselves."""
        before, self.findings, self._reports_overflow = self.findings, {}, True
        try:
            yield
        finally:
            into += self.findings.values()
            self.findings, self._reports_overflow = before, False

    def call(self, name: str, func: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, tuple(kwargs.values())))
        types = {one.dtype for one in inputs if one.is_floating_point()}
        if name in _NEEDING_ONE_TYPE and len(types) > 1 and not torch.is_autocast_enabled("cuda"):
            raise _type_refusal(name, "it takes its weights in the type of its input", inputs)
        try:
            with _casting():
                if _ONLY_CUDA_HAS.match(name) and len(types) == 1 and not name.endswith("_"):
                    result = _computed_in_fp32(func, *args, **kwargs)
                else:
                    result = func(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error, GpuError) or not _is_about_halves(str(error), types):
                raise
            raise _type_refusal(name, str(error).splitlines()[0], inputs) from error
        if isinstance(result, Tensor) and result.dtype == torch.float16:
            if _TAKING_EPSILON.fullmatch(name):
                self._note_lost_constants([*args, *kwargs.values()])
            self.note_overflow(name, inputs, result)
        return result

    def _note_lost_constants(self, values: Sequence[Any]) -> None:
        for value in values:
            if type(value) is list:
                self._note_lost_constants(value)
            elif isinstance(value, float) and value != (rounded := _rounded(value)) in (0, 1):
                self._note(
                    "half-precision/lost-epsilon",
                    f"{value} rounds to {rounded:g} in fp16, so it no longer keeps a division or "
                    "a logarithm finite.",
                    "Compute this in single precision, with `.float()` or MMCV 1's `force_fp32`.",
                )

    def note_overflow(self, name: str, inputs: Sequence[Tensor], result: Tensor) -> None:
        if not (self._reports_overflow and result.dtype == torch.float16):
            return
        is_new = _GROWING.fullmatch(name) and not is_in_backward_pass()
        if (
            is_new
            and not is_blank(result)
            and result.isinf().any()
            and all(one.isfinite().all() for one in inputs)
        ):
            self._note(
                "half-precision/overflow",
                f"At the real image size, `{name.strip('_')}` gives a number beyond 65,504, the "
                "largest in fp16. The area of a box of 256 by 256 pixels is already too large.",
                "Compute this in single precision, with `.float()` or MMCV 1's `force_fp32`.",
            )

    def _note(self, code: str, message: str, remedy: str) -> None:
        where = str((line := calling_line()) or "model")
        is_excused = self.excuses_libraries and line is not None and not line.is_users
        finding = Finding(code, "note" if is_excused else "warning", where, message, remedy)
        self.findings.setdefault((code, where), finding)


@cache
def _rounded(value: float) -> float:
    return torch.tensor(value, dtype=torch.float64, device="cpu").half().item()


def _is_about_halves(message: str, types: set[torch.dtype]) -> bool:
    is_about_types = re.search(r"dtype|scalar type", message) and not types.isdisjoint(HALVES)
    return bool(_ABOUT_HALVES.search(message) or is_about_types)


def _type_refusal(name: str, reason: str, inputs: Sequence[Tensor]) -> GpuError:
    types = " and ".join(dict.fromkeys(str(one.dtype).removeprefix("torch.") for one in inputs))
    call = "An indexed assignment" if name == "__setitem__" else f"`{name.strip('_')}`"
    message = f"In half precision this would crash. {call} gets {types}: {reason.rstrip('.')}."
    if "overflow" in reason:
        remedy = "Take the constant from `torch.finfo(x.dtype)`, or use `-inf` for a mask."
        return refusal("half-precision/constant", message, remedy)
    remedy = "Give the tensors one type that it takes, with `.float()` or `.to(x.dtype)`."
    return refusal("half-precision/dtype", message, remedy)


@contextmanager
def _casting() -> Iterator[None]:
    key = getattr(torch._C.DispatchKey, _KEY_NAME)
    with torch._C._IncludeDispatchKeyGuard(key), torch._C._SetExcludeDispatchKeyGuard(key, False):
        yield


@cache
def _registered_kernels() -> list[torch.library.Library]:
    """They stay registered for as long as the libraries live, and act only inside `_casting`."""
    header = _HEADER.read_text(encoding="utf-8")
    listed = {
        policy: _ENTRY.findall(re.findall(_MACRO.format(macro), header)[0])
        for macro, policy in (
            ("LOWER_PRECISION_FP", _in_half),
            ("FP32", _in_fp32),
            ("FP32_SET_OPT_DTYPE", _giving_fp32),
            ("PROMOTE", _in_widest),
        )
    }
    listed[_in_fp32] += _NORMS
    listed[_refused] = [("binary_cross_entropy", "")]
    others, aten = (torch.library.Library(name, "IMPL", _KEY_NAME) for name in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel)
    for policy, operators in listed.items():
        for name, overload in operators:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(operator, partial(_dispatch, policy, operator))
    return [others, aten]


def _dispatch(policy: Kernel, operator: Kernel, *args: Any, **kwargs: Any) -> Any:
    with torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, _KEY_NAME), True):
        if torch.is_autocast_enabled("cuda"):
            return policy(operator, *args, **kwargs)
        if policy is _in_half:
            return _computed_in_fp32(operator, *args, **kwargs)
        return operator(*args, **kwargs)


def _cast(dtype: torch.dtype, values: Any) -> Any:
    """Autocast leaves integers and double precision alone."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in (*HALVES, torch.float32) else tensor

    return tree_map_only(Tensor, cast, values)


def _in_half(operator: Kernel, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _cast(torch.get_autocast_dtype("cuda"), (args, kwargs))
    return _computed_in_fp32(operator, *args, **kwargs)


def _in_fp32(operator: Kernel, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _cast(torch.float32, (args, kwargs))
    return operator(*args, **kwargs)


def _giving_fp32(operator: Kernel, *args: Any, **kwargs: Any) -> Any:
    has_type = any(isinstance(one, torch.dtype) for one in (*args, *kwargs.values()))
    if args[0].dtype in HALVES and not has_type:
        kwargs["dtype"] = torch.float32
    return operator(*args, **kwargs)


def _in_widest(operator: Kernel, *args: Any, **kwargs: Any) -> Any:
    if any(one.dtype == torch.float32 for one in tensors_in(args)):
        return _in_fp32(operator, *args, **kwargs)
    return operator(*args, **kwargs)


def _refused(operator: Kernel, *args: Any, **kwargs: Any) -> Any:
    raise refusal(
        "half-precision/refused-operator",
        "In half precision this would crash. CUDA's autocast refuses `binary_cross_entropy` and "
        "`BCELoss`, whatever the type of their tensors.",
        "Use `binary_cross_entropy_with_logits` with no sigmoid before it, or turn autocast off "
        "there with MMCV's `force_fp32`.",
    )


def _computed_in_fp32(operator: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Most CPUs multiply halves slowly. A GPU, too, adds up in single precision and then rounds."""
    types = {one.dtype for one in tensors_in(args) if one.is_floating_point()}
    is_counting_memory = torch._C._len_torch_dispatch_stack() > 0
    if len(types) != 1 or (half := types.pop()) not in HALVES or is_counting_memory:
        return operator(*args, **kwargs)  # With mixed types, it raises as CUDA's kernel does.
    return _cast(half, _in_fp32(operator, *args, **kwargs))
