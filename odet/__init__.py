"""Rehearse an MMDetection 2.x experiment in seconds, then train it for real.

The names in `__all__` are the whole public Python interface. Importing them loads no torch.
"""

from odet.api import (
    check,
    convert,
    debug_init,
    export,
    load_config,
    predict,
    rehearse,
    report,
    test,
    train,
)
from odet.diagnostics.findings import Finding, OdetError
from odet.diagnostics.registry import register_check
from odet.flags import Debug, DebugMode
from odet.framework import setup
from odet.inference.detector import Detector
from odet.recipes.settings import TrainingConfig
from odet.storage.odps import odps_init
from odet.version import __version__

__all__ = [
    "Debug",
    "DebugMode",
    "Detector",
    "Finding",
    "OdetError",
    "TrainingConfig",
    "__version__",
    "check",
    "convert",
    "debug_init",
    "export",
    "load_config",
    "odps_init",
    "predict",
    "register_check",
    "rehearse",
    "report",
    "setup",
    "test",
    "train",
]
