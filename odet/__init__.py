"""Rehearse an MMDetection 2.x experiment in seconds, then train it for real.

The names in `__all__` are the whole public Python interface. Importing them loads no torch.
"""

from odet.api import debug_init, load_config, predict, rehearse, train
from odet.cluster.odps import odps_init
from odet.compat import setup
from odet.config.recipes.settings import TrainingConfig
from odet.findings import OdetError
from odet.flags import Debug, DebugMode
from odet.version import __version__

__all__ = [
    "Debug",
    "DebugMode",
    "OdetError",
    "TrainingConfig",
    "__version__",
    "debug_init",
    "load_config",
    "odps_init",
    "predict",
    "rehearse",
    "setup",
    "train",
]
