"""A stand-in for `mmcv._ext`, MMCV's compiled extension, made of torch and torchvision.

Each kernel has the name and calling convention of the compiled one, so all of `mmcv.ops` runs
unchanged on top.
"""

import importlib
import logging
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from odet.compat.ops import focal_loss, nms, roi_align
from odet.compat.ops.missing import missing_operator

_NAME = "mmcv._ext"


class _Extension(ModuleType):
    nms = staticmethod(nms.nms)
    roi_align_forward = staticmethod(roi_align.forward)
    roi_align_backward = staticmethod(roi_align.backward)
    sigmoid_focal_loss_forward = staticmethod(focal_loss.forward)
    sigmoid_focal_loss_backward = staticmethod(focal_loss.backward)

    @staticmethod
    def get_compiler_version() -> str:
        return "none: operators come from torch and torchvision"

    get_compiling_cuda_version = get_compiler_version

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        # `mmcv.ops` checks on import that every kernel exists, so an absent one fails when called.
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args: Any, **kwargs: Any) -> NoReturn:
            raise missing_operator(name)

        return absent


def install() -> None:
    """Use mmcv-full's kernels where the user has them, else ours."""
    if find_spec(_NAME) is not None:
        try:
            importlib.import_module(_NAME)
            return
        except ImportError as error:
            logging.getLogger("odet").warning(
                "mmcv-full's kernels do not load with this torch (%s). Using odet's operators.",
                error,
            )
    extension = _Extension(_NAME)
    extension.__spec__ = ModuleSpec(_NAME, loader=None)
    sys.modules[_NAME] = extension
