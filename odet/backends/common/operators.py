"""Fix the code around MMCV's operators that loses precision, or asks whether they are compiled."""

import pkgutil
from importlib.util import find_spec
from typing import Any

from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from mmcv.utils import ext_loader
from torch import Tensor

from odet.backends.common import PatchedModule
from odet.ops.common import precise

_stock_attend = MultiScaleDeformableAttnFunction.apply


def install() -> None:
    # `check_ops_exist` must be true, or the optimizer's builder ignores `dcn_offset_lr_mult`. The
    # stock call finds no loader for odet's extension, and is gone from Python 3.14.
    ext_loader.pkgutil = PatchedModule(pkgutil, find_loader=find_spec)
    MultiScaleDeformableAttnFunction.apply = staticmethod(_attend)


def _attend(values: Tensor, *others: Any) -> Tensor:
    """MMCV casts the sampling positions to the type of the values, which may be half precision."""
    return _stock_attend(precise(values), *others).to(values.dtype)
