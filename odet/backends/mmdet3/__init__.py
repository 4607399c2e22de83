"""The backend for MMDetection 3.x, MMCV 2.x and MMEngine.

Importing this package imports the three frameworks and patches them, which takes a few seconds.
Every module in it can therefore import them in the usual way. Start reading at `build.py`, which
puts a run together, or at `interface.py`, which is all that the rest of odet sees.
"""

import warnings
from importlib import import_module

from odet.backends.common import imports, panoptic, registries
from odet.data.parsing import garbage_collection_paused

_PATCHES = ("configs", "datasets", "evaluation", "training")
# Saved configs name the classes in these modules as `odet.NAME`, so they must be registered.
_COMPONENTS = ("folder_dataset", "lr_schedulers", "transforms")

# The frameworks give deprecation warnings as they load, which a user can do nothing about.
with warnings.catch_warnings(), garbage_collection_paused():
    warnings.simplefilter("ignore")
    imports.prepare(3)
    imports.import_checked("mmengine", "registry")
    imports.import_mmcv()
    registries.install(import_module("mmengine.registry").Registry)
    # Before a fork can import the functions that this replaces.
    import_module(f"{__name__}.patches.checkpoints").install()
    panoptic.stand_in_for_package()
    imports.import_mmdet("datasets", "engine", "evaluation", "models", "visualization")
    imports.import_todd()
    for _name in _PATCHES:
        import_module(f"{__name__}.patches.{_name}").install()
    for _name in _COMPONENTS:
        import_module(f"{__name__}.{_name}")
