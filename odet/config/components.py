"""Look up the class behind a config's `type`, so that subclasses are recognised too."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from odet.config.keys import keys
from odet.config.sections import Section
from odet.diagnostics.user_code import is_user_class
from odet.framework import ComponentRole, RegistryName, framework


def component_class(settings: Mapping[str, Any], registry: RegistryName) -> type | None:
    kind = settings.get("type")
    found = registered_class(kind, registry) if isinstance(kind, str) else kind
    return found if isinstance(found, type) else None


def registered_class(name: str, registry: RegistryName) -> Any:
    """What a registry holds under that name, or None."""
    try:
        return framework().registry(registry).get(name)
    except AttributeError:  # MMCV's answer to a scope that it lacks, as in `odet.FolderDataset`.
        return None


def registered_names(registry: RegistryName) -> list[str]:
    return list(framework().registry(registry).module_dict)


def is_kind(
    settings: Mapping[str, Any], registry: RegistryName, base: type | tuple[type, ...]
) -> bool:
    found = component_class(settings, registry)
    return found is not None and issubclass(found, base)


def has_role(settings: Mapping[str, Any], role: ComponentRole) -> bool:
    """Whether the settings name one of the framework's classes for that role, or a subclass."""
    return is_kind(settings, *framework().role(role))


def is_frameworks(cls: type) -> bool:
    """Whether a class is the framework's own, and no fork has changed it."""
    is_inside = cls.__module__.partition(".")[0] in framework().PACKAGES
    return is_inside and not any(map(is_user_class, cls.__mro__))


def configured_classes(cls: Any, source: Section) -> Sequence[str]:
    """A dataset's class names, or none if only a built dataset can tell."""
    return framework().classes_in_config(cls, source.get(keys().classes)) or ()


def is_sgd(settings: Mapping[str, Any]) -> bool:
    return is_kind(settings, "optimizer", registered_class("SGD", "optimizer"))


def role_classes(role: ComponentRole) -> tuple[type, ...]:
    return framework().role(role)[1]


def role_class(role: ComponentRole) -> Any:
    """The framework's class for a role that has only one."""
    (only,) = role_classes(role)
    return only


def user_classes_in(root: Section) -> list[type]:
    """The user's classes that a config names, and the user's classes that those derive from."""
    names = {section.get("type") for section in root.walk() if type(section.get("type")) is str}
    registries = (classes for _, classes in framework().registered_classes())
    named = (classes[name] for classes in registries for name in names & classes.keys())
    bases = (base for cls in named if isinstance(cls, type) for base in cls.__mro__)
    return sorted(set(filter(is_user_class, bases)), key=lambda cls: cls.__name__)


def parameter_names(cls: type) -> set[str]:
    """The named arguments of a class and of the bases that it may pass them on to."""
    return {
        name
        for base in cls.__mro__[:-1]
        if "__init__" in vars(base)
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    } - {"self"}
