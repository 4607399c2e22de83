"""What both backends do to import and to patch their frameworks."""

from types import ModuleType
from typing import Any


class PatchedModule:
    """A module with some names replaced. Only the code that is given it sees the change."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
