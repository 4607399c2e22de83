"""Fix stock code that assumes CUDA or an older torch, or that loses its state in a resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mmdet.models import SSDHead
from mmdet.registry import TASK_UTILS
from mmengine import hooks
from mmengine.device import utils as devices

from odet.backends.common import models, operators
from odet.backends.common.available import find
from odet.virtual_gpu.precision import Precision

_DEFAULT_TO_CUDA = ("models.utils.generate_coordinate", "models.AnchorHead")
_EARLY_STOPPING_STATE = ("wait_count", "best_score")
_stock_init_ssd_layers = SSDHead._init_layers


def install() -> None:
    generators = (cls for name, cls in TASK_UTILS.module_dict.items() if name.endswith("Generator"))
    models.install((*map(find, _DEFAULT_TO_CUDA), *generators))
    operators.install()
    SSDHead._init_layers = _init_ssd_layers
    hooks.EarlyStoppingHook.state_dict = _early_stopping_state
    hooks.EarlyStoppingHook.load_state_dict = lambda hook, state: hook.__dict__.update(state)


def _init_ssd_layers(head: Any) -> None:
    _stock_init_ssd_layers(head)
    if not hasattr(head, "loss_cls"):  # Since 3.2, predicting reads it.
        head.loss_cls = None


def _early_stopping_state(hook: Any) -> dict[str, Any]:
    return {name: getattr(hook, name) for name in _EARLY_STOPPING_STATE}


@contextmanager
def as_imported_with_gpu() -> Iterator[None]:
    # This generation has no `force_fp32`, and its published models have lived with the result.
    excused = patch.object(Precision, "excuses_libraries", True)
    with models.defaults_for_a_gpu(), patch.object(devices, "DEVICE", "cuda"), excused:
        yield
