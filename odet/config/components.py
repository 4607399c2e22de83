"""Look up the class behind a `type`, to know a component by what it is and takes."""

import gc
import inspect
from collections.abc import Mapping
from typing import Any


def component_class(settings: Mapping[str, Any], registry: Any) -> type | None:
    kind = settings.get("type")
    found = registry.get(kind) if isinstance(kind, str) else kind
    return found if isinstance(found, type) else None


def is_kind(settings: Mapping[str, Any], registry: Any, base: type | tuple[type, ...]) -> bool:
    found = component_class(settings, registry)
    return found is not None and issubclass(found, base)


def registries() -> list[Any]:
    """Every registry in the process, users' own included. Nothing else keeps a list of them."""
    from mmcv.utils import Registry

    return [item for item in gc.get_objects() if type(item) is Registry]


def parameter_names(cls: type) -> set[str]:
    """The named arguments of a class and of the bases that it may pass them on to."""
    return {
        name
        for base in cls.__mro__
        if "__init__" in vars(base)
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    } - {"self"}
