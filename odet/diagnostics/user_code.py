"""Tell the user's own code from that of the framework and other libraries.

The user's code is whatever does not belong to Python, to odet or to a known library. That includes
a package of the user's that pip has installed, and what a fork has changed in MMDetection.
"""

import inspect
import os
import re
import site
import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from odet.diagnostics.releases import enclosing_package, is_changed_file, is_changed_function

BUNDLE = "odet_frameworks"
"""The folder of odet's wheel that holds MMDetection, MMCV and MMEngine."""

# By import name. Whatever these depend on counts as a library too.
_KNOWN_LIBRARIES = frozenset(
    """
    odet odet_frameworks mmcv mmdet mmcls mmseg mmrotate mmengine mmpretrain todd
    torch torchvision torchaudio torchgen functorch triton apex deepspeed fairscale xformers
    numpy scipy pandas sklearn skimage matplotlib mpl_toolkits cv2 PIL yaml shapely numba einops
    timm transformers clip open_clip kornia albumentations imgaug imagecorruptions instaboostfast
    pycocotools lvis cityscapesscripts panopticapi onnx onnxruntime
    tensorboard tensorboardX wandb mlflow neptune clearml google odps
    pip setuptools pkg_resources _distutils_hack attr dateutil fontTools
    pytest _pytest xdist hypothesis IPython ipykernel debugpy coverage
    """.split()  # noqa: SIM905 - as a list literal, it would take 60 lines
)
# Those that `pip install --target` has filled.
_TARGET_FOLDERS = tuple(
    name
    for name in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if name and any(Path(name).glob("*.dist-info")) and not Path(name).samefile(".")
)
_SITE_FOLDERS = tuple(
    Path(folder).resolve()
    for folder in (site.getusersitepackages(), *site.getsitepackages(), *_TARGET_FOLDERS)
)
_LIBRARY_FOLDERS = (
    Path(__file__).parents[1].resolve(),
    Path(__file__).parents[2].resolve() / BUNDLE,  # A submitted job has it beside odet.
    Path(sysconfig.get_path("stdlib")).resolve(),
)


def is_user_file(file: str) -> bool:
    path = Path(file).resolve()
    if not path.is_file():
        return False
    if mmdet := enclosing_package(path, "mmdet"):
        return ".mim" not in path.relative_to(mmdet).parts and is_changed_file(path, mmdet)
    if enclosing_package(path, "mmcv") or enclosing_package(path, "mmengine"):
        return False
    if package := _installed_package(path):
        return package not in _KNOWN_LIBRARIES and _normalised(package) not in _dependencies()
    return not any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def is_installed(file: str) -> bool:
    return _installed_package(Path(file).resolve()) is not None


def _installed_package(path: Path) -> str | None:
    """The import name of the package that holds a file, if that is in `site-packages`."""
    folders = [folder for folder in _SITE_FOLDERS if path.is_relative_to(folder)]
    # On Windows, the folder that holds `site-packages` is listed too.
    innermost = max(folders, key=lambda folder: len(folder.parts), default=None)
    return path.relative_to(innermost).parts[0].partition(".")[0] if innermost else None


@cache
def _dependencies() -> frozenset[str]:
    """The distributions that the known libraries require, directly or not."""
    names = list(map(_normalised, _KNOWN_LIBRARIES))
    for name in names:  # The list grows as it is read.
        lines = (line for one in metadata.distributions(name=name) for line in one.requires or ())
        # Most lines are of extras, and parsing them takes long.
        for requirement in (Requirement(line) for line in lines if "extra ==" not in line):
            is_needed = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if is_needed and _normalised(requirement.name) not in names:
                names.append(_normalised(requirement.name))
    return frozenset(names)


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@cache
def is_user_class(cls: type) -> bool:
    # It goes by the class's functions, because a class that a config defines has no module.
    members = (
        getattr(value, "__func__", value) for value in vars(cls).values() if _is_method(value)
    )
    return any(map(is_user_function, members))


def _is_method(value: object) -> bool:
    return inspect.isfunction(value) or isinstance(value, staticmethod | classmethod)


def is_user_function(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return False
    is_in_fork = enclosing_package(Path(code.co_filename).resolve(), "mmdet") is not None
    return not is_in_fork or is_changed_function(code)


def user_classes(component: Any) -> list[type]:
    """Those of an object's class and its bases that the user wrote."""
    return user_classes_of(type(component))


def user_classes_of(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if is_user_class(base)]


def is_user_code(component: Any) -> bool:
    return bool(user_classes(component))


def user_parts(model: Any) -> list[Any]:
    """The user's modules in a model, and the user's objects that modules hold, such as coders."""
    modules = list(model.modules())
    held = (value for module in modules for value in vars(module).values())
    listed = (item for value in held for item in (value if type(value) is list else [value]))
    return list({id(part): part for part in (*modules, *listed) if is_user_code(part)}.values())


def has_user_code(model: Any) -> bool:
    return bool(user_parts(model))


def names_used_by(component: Any) -> set[str]:
    """The attributes and globals that the user's methods of an object mention."""
    members = (member for cls in user_classes(component) for member in vars(cls).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return {name for one in functions if inspect.isfunction(one) for name in one.__code__.co_names}


def place(file: str, line: int | None = None) -> str:
    """`file:line`, relative to the working directory if the file is inside it."""
    path = Path(file)
    name = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
    return name if line is None else f"{name}:{line}"


def place_of(component: Any) -> str:
    """The file and line of an object's class, which must be the user's."""
    cls = user_classes(component)[0]
    try:
        return place(inspect.getfile(cls), inspect.getsourcelines(cls)[1])
    except (OSError, TypeError):
        return cls.__name__
