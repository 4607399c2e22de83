"""Keep a list of the registries, and let a project's class take a name of the framework's."""

import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any, TypeAlias

from odet.diagnostics.user_code import is_user_file, place
from odet.project.notes import add_note

Registry: TypeAlias = Any
_registries: dict[int, Registry] = {}


def install(cls: Registry) -> None:
    # Not `__init__`: it reads its scope from its caller's frame, which a wrapper would change.
    cls._register_module = partialmethod(_register, cls._register_module)
    package = f"{cls.__module__.partition('.')[0]}."
    modules = (module for name, module in sys.modules.items() if name.startswith(package))
    values = (value for module in list(modules) for value in vars(module).values())
    _registries.update({id(value): value for value in values if type(value) is cls})


def all_registries() -> list[Registry]:
    return list(_registries.values())


def _register(
    self: Registry,
    stock_register: Callable[..., None],
    module: Any = None,
    module_name: Any = None,
    force: bool = False,
    **old: Any,
) -> None:
    _registries[id(self)] = self
    module = old.pop("module_class") if module is None else module
    names = module_name or getattr(module, "__name__", "")
    for name in [names] if isinstance(names, str) else names:
        # A child's class hides its parent's: MMDetection's own optimizer constructors hide MMCV's.
        for holder in (self, *(one for one in self.children.values() if one.scope == "mmdet")):
            if name in holder.module_dict and not (force and holder is self):
                _give_up_name(holder, name, module)
    stock_register(self, module, module_name, force, **old)


def _give_up_name(registry: Registry, name: str, newcomer: Any) -> None:
    """A later release may have taken the name that a paper's code gave its class."""
    held, file = registry.module_dict[name], _file_of(newcomer)
    if held.__module__ == newcomer.__module__ == "__main__":  # A rehearsal runs a script again.
        del registry.module_dict[name]
    elif is_user_file(file) and not is_user_file(_file_of(held)):
        del registry.module_dict[name]
        message = f"The project's {name} is used in place of the one in {held.__module__}."
        add_note("replaced-class", place(file), message)


def _file_of(definition: Any) -> str:
    return getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
