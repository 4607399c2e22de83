"""Everything that odet patches in MMCV and MMDetection.

Only this module and `stack` can be imported before `setup()` has run.
"""

import warnings
from functools import cache
from importlib import import_module

from odet.compat import stack

_PATCHES = (
    *("annotations", "checkpoints", "class_scores", "coco_scoring", "configs", "datasets"),
    *("devices", "hooks", "losses", "panoptic", "runners", "subset_scoring"),
)


@cache
def setup() -> None:
    """Make MMCV 1.x and MMDetection 2.x importable and working in this process.

    Call it before importing either. Further calls do nothing.
    """
    # Both announce their own age as they load, which a user can do nothing about.
    with warnings.catch_warnings(), stack.collector_paused():
        warnings.simplefilter("ignore")
        stack.import_mmcv()
        from odet.compat import ops

        ops.install()
        stack.import_mmdet()
        stack.import_todd()

        for name in _PATCHES:
            import_module(f"{__name__}.{name}").install()
        import_module("odet.components")
