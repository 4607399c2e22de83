"""Let the project's code import compiled packages that are not installed.

Deformable DETR's operator and apex's `amp` have replacements. Any other extension that the project
declares, or compiles as it is imported, fails only when one of its functions is called.
"""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

import torch

from odet.diagnostics.findings import OdetError
from odet.diagnostics.tracebacks import logger
from odet.diagnostics.user_code import is_user_file, place
from odet.project.notes import add_note
from odet.project.sources import REPLACEMENTS, extension_declared_in, source_of
from odet.virtual_gpu.device import active_gpu

_PATCHES = Path(__file__).parent
_LONGEST_CAUSE = 300


def install() -> None:
    sys.meta_path.append(_Finder())  # Last, so that an installed package wins.


def install_compiler_fallback() -> None:
    """Call it once MMCV has imported torch's extension builder."""
    from torch.utils import cpp_extension

    for name in ("load", "load_inline"):
        setattr(cpp_extension, name, _or_failures(getattr(cpp_extension, name)))


def _or_failures(compile_and_load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(compile_and_load)
    def load(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(compile_and_load).bind(*args, **kwargs).arguments
        frames = _importing_frames()
        try:
            _require_gpu_for_kernels(given)
            return compile_and_load(*args, **kwargs)
        except (RuntimeError, OSError) as error:
            if not is_user_file(frames[0].f_code.co_filename) or any(map(_is_guarded, frames)):
                raise
            logger.debug("%s cannot be compiled: %s", given["name"], error)
            where = place(frames[0].f_code.co_filename, frames[0].f_lineno)
            cause = str(error).partition("\n")[0][:_LONGEST_CAUSE].rstrip(".")
        module = ModuleType(given["name"])
        _fill_with_failures(f"{where} cannot compile it: {cause}. Run where it can", module)
        return module

    return load


def _require_gpu_for_kernels(given: dict[str, Any]) -> None:
    """Compiling may take minutes, and would be in vain."""
    has_kernels = given.get("cuda_sources") or re.search(r"\.cu\b", str(given.get("sources")))
    if has_kernels and (active_gpu() or not torch.cuda.is_available()):
        raise OSError("its CUDA kernels need a real GPU")


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        frames = _importing_frames()
        if not (frames and is_user_file(frames[0].f_code.co_filename)):
            return None
        if name in REPLACEMENTS:
            return ModuleSpec(name, _Loader(_fill_with_replacement), is_package=name == "apex")  # type: ignore[arg-type]
        # Code that is ready for the import to fail has a fallback, which must stay in use.
        if any(map(_is_guarded, frames)) or not (setup := extension_declared_in(name)):
            return None
        fill = partial(_fill_with_failures, f"Build it with {setup}")
        return ModuleSpec(name, _Loader(fill))  # type: ignore[arg-type]


def _importing_frames() -> list[FrameType]:
    """The frame of the `import` statement, and those of the modules that are loading it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    outer = [frame for frame in frames if "importlib" not in frame.f_code.co_filename]
    # `_WithoutUpperLimits` asks the other finders itself.
    outer = [frame for frame in outer if Path(frame.f_code.co_filename).parent != _PATCHES]
    return outer[:1] + [frame for frame in outer[1:] if frame.f_code.co_name == "<module>"]


def _is_guarded(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return is_user_file(file) and source_of(Path(file)).is_guarded(frame.f_lineno)


class _Loader:
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None


def _fill_with_replacement(module: ModuleType) -> None:
    ours = import_module(REPLACEMENTS[name := module.__name__])
    vars(module).update({attribute: getattr(ours, attribute) for attribute in ours.__all__})
    if "." not in name:
        message = f"It is not installed. The project gets odet's version: {ours.__doc__}"
        add_note("replaced-extension", name, message.splitlines()[0])


def _fill_with_failures(remedy: str, module: ModuleType) -> None:
    def function(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(_fail, f"{module.__name__}.{name}", remedy)

    vars(module)["__getattr__"] = function


def _fail(name: str, remedy: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    caller = sys._getframe(1)
    raise OdetError(
        f"{name} is part of a compiled extension of the project's, which is not built here.",
        code="missing-extension",
        where=place(caller.f_code.co_filename, caller.f_lineno),
        remedy=f"{remedy}, or choose the project's version in plain torch if it has one.",
    )
