"""Put off the imports that MMDetection makes for components which few configs use.

They take a sixth of a rehearsal. A stand-in serves only the framework's own `import` statements,
and is gone from `sys.modules` afterwards, so all other code gets the real package.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from odet.diagnostics.releases import is_stock_installed

# Each module, with the names that MMDetection imports from it. It only ever calls those.
_DEFERRED = {
    "albumentations": ("Compose",),
    "imagecorruptions": ("corrupt",),
    "matplotlib": (),
    "matplotlib.collections": ("PatchCollection",),
    "matplotlib.patches": ("Polygon", "Rectangle"),
    "matplotlib.pyplot": (),
    "scipy.optimize": ("linear_sum_assignment",),
    "scipy.sparse": ("csr_matrix",),
    "scipy.sparse.csgraph": ("maximum_bipartite_matching",),
    "sklearn": (),
    "sklearn.mixture": (),
}


class _StandIn(ModuleType):
    is_active = True

    def __getattr__(self, name: str) -> Any:
        if not self.is_active:
            return getattr(import_module(self.__name__), name)
        if name in _DEFERRED[self.__name__]:
            return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)
        raise AttributeError(name)


@contextmanager
def slow_imports_deferred() -> Iterator[None]:
    """Around the import of MMDetection. A fork may use them in any way, so it gets them all."""
    names = filter(_is_yet_to_import, _DEFERRED if is_stock_installed() else ())
    stand_ins = {name: _StandIn(name) for name in names}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            stand_in.is_active = False
            del sys.modules[name]


def _is_yet_to_import(name: str) -> bool:
    package = name.partition(".")[0]
    is_begun = name in sys.modules or (package in _DEFERRED and package in sys.modules)
    return not is_begun and find_spec(package) is not None
