"""Supply what code from 2020 to 2023 expects of Python and of libraries that have since changed."""

import collections
import collections.abc
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_loader
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pycocotools
import torch
from pycocotools.coco import COCO
from yapf.yapflib import yapf_api

_UPPER_LIMIT = re.compile(rb"""(?im)^(mm[a-z]+_max(?:imum)?(?:_version)?\s*=\s*)(['"])[\w.]+\2""")

# Modules that are gone, each with the module that now has its content, or with that content.
_MOVED_MODULES: dict[str, str | dict[str, Any]] = {
    "numpy.lib.arraysetops": "numpy",
    "numpy.lib.function_base": "numpy",
    "numpy.lib.index_tricks": "numpy",
    "numpy.lib.shape_base": "numpy",
    "numpy.lib.twodim_base": "numpy",
    "numpy.lib.type_check": "numpy",
    "timm.models.layers.activations": "timm.layers.activations",
    "timm.models.layers.drop": "timm.layers.drop",
    "timm.models.layers.helpers": "timm.layers.helpers",
    "timm.models.layers.mlp": "timm.layers.mlp",
    "timm.models.layers.patch_embed": "timm.layers.patch_embed",
    "timm.models.layers.weight_init": "timm.layers.weight_init",
    "torch._six": {
        "container_abcs": collections.abc,
        "inf": torch.inf,
        "nan": torch.nan,
        "int_classes": int,
        "string_classes": (str, bytes),
    },
}


def install() -> None:
    """Call it before MMCV is imported, since the project's own copy may be old too."""
    sys.meta_path.insert(0, _WithoutUpperLimits())
    sys.meta_path.append(_MovedModules())
    for name in ("Callable", "Iterable", "Mapping", "MutableMapping", "Sequence", "Set", "Sized"):
        vars(collections).setdefault(name, getattr(collections.abc, name))
    _restore_numpy_names()
    _add_snake_case_methods()
    if "verify" not in inspect.signature(yapf_api.FormatCode).parameters:
        yapf_api.FormatCode = _without_verify(yapf_api.FormatCode)


def _restore_numpy_names() -> None:
    vars(np).update(int=int, float=float, object=object, str=str)
    renamed = {"float_": np.float64, "Inf": np.inf, "NaN": np.nan, "product": np.prod}
    for name, value in {**renamed, "bool": np.bool_, "in1d": _in1d}.items():
        vars(np).setdefault(name, value)


def _in1d(values: Any, *rest: Any, **more: Any) -> Any:
    return np.isin(np.ravel(values), *rest, **more)


def _without_verify(format_code: Callable[..., Any]) -> Callable[..., Any]:
    """The argument only had yapf check its own output."""

    @wraps(format_code)
    def call(*args: Any, verify: bool = False, **settings: Any) -> Any:
        return format_code(*args, **settings)

    return call


def _add_snake_case_methods() -> None:
    """Until 2.12, MMDetection used mmpycocotools, which had each method under a second name."""
    for name in ("getAnnIds", "getCatIds", "getImgIds", "loadAnns", "loadCats", "loadImgs"):
        if not hasattr(COCO, _snake_case(name)):
            setattr(COCO, _snake_case(name), _with_snake_case_arguments(name))


def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name.replace("Nms", "Names"))


def _with_snake_case_arguments(method: str) -> Callable[..., Any]:
    names = {
        _snake_case(name): name for name in inspect.signature(getattr(COCO, method)).parameters
    }

    def call(self: COCO, *args: Any, **settings: Any) -> Any:
        return getattr(self, method)(*args, **{names.get(k, k): v for k, v in settings.items()})

    return call


def pass_for_mmpycocotools(mmdet_folder: Path) -> None:
    """A release without its own wrapper asserts mmpycocotools' version. Later ones warn of it."""
    if not (mmdet_folder / "datasets" / "api_wrappers").is_dir():
        vars(pycocotools).setdefault("__version__", "12.0.3")


class _WithoutUpperLimits:
    """Imports OpenMMLab's packages without the upper limits that they put on each other.

    Each limit is only the next version at the time of a release. Lower limits stay.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None or name in sys.stdlib_module_names:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        is_source = spec and type(spec.loader) is SourceFileLoader
        if spec and is_source and _UPPER_LIMIT.search(Path(str(spec.origin)).read_bytes()):
            spec.loader = _LoaderWithoutLimits(name, str(spec.origin))
        return spec


class _LoaderWithoutLimits(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Not through the bytecode cache, which another Python may read.
        source = _UPPER_LIMIT.sub(rb"\1'99.0.0'", self.get_data(self.path))
        return compile(source, self.path, "exec", dont_inherit=True)


class _MovedModules:
    """It comes last among the finders, so a library that still has the module keeps it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in _MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = _MOVED_MODULES[module.__name__]
        content = import_module(new) if isinstance(new, str) else SimpleNamespace(**new)
        vars(module).update({k: v for k, v in vars(content).items() if not k.startswith("__")})
