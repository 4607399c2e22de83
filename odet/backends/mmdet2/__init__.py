"""The backend for MMDetection 2.x and MMCV 1.x.

Importing this package imports both frameworks and patches them, which takes a few seconds. Every
module in it can therefore import them in the usual way. Start reading at `build.py`, which puts a
run together, or at `interface.py`, which is all that the checks and the config code see.
"""

import warnings
from importlib import import_module

from odet.backends.common import imports, registries
from odet.data.parsing import garbage_collection_paused

_PATCHES = (
    *("annotations", "configs", "datasets", "evaluation", "hooks"),
    *("indexing", "panoptic", "training"),
)
# Saved configs name the classes in these modules as `odet.NAME`, so they must be registered.
_COMPONENTS = ("augmentation", "folder_dataset", "lr_hooks")

# Both frameworks give deprecation warnings as they load, which a user can do nothing about.
with warnings.catch_warnings(), garbage_collection_paused():
    warnings.simplefilter("ignore")
    imports.prepare(2)
    imports.import_mmcv()
    registries.install(import_module("mmcv.utils").Registry)
    # Before a fork can import the functions that this replaces.
    import_module(f"{__name__}.patches.checkpoints").install()
    imports.import_mmdet("apis", "core", "datasets", "models")
    imports.import_todd()
    for _name in _PATCHES:
        import_module(f"{__name__}.patches.{_name}").install()
    for _name in _COMPONENTS:
        import_module(f"{__name__}.{_name}")
