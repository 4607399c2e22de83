"""The packages that only some of the zoo needs, and how to install each."""

import re
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

# By the word that an error names it with. One of MMDetection's messages misspells its package.
_IMPORTED_AS = {"scikit-learn": "sklearn"}
_MISSPELT = {"citscapesscripts": "cityscapesscripts"}


def install_remedy(problem: str) -> tuple[str, str] | None:
    """The absent package of the `zoo` extra that an error's text names, and how to get it."""
    words = {_MISSPELT.get(word, word) for word in re.findall(r"\w+", problem)}
    for requirement in map(Requirement, metadata.requires("odet") or ()):
        module, marker = _IMPORTED_AS.get(requirement.name, requirement.name), requirement.marker
        if (
            module in words
            and marker
            and marker.evaluate({"extra": "zoo"})
            and not find_spec(module)
        ):
            return requirement.name, (
                f'Run `pip install "{requirement.name}{requirement.specifier}"`. '
                'In odet\'s folder, `pip install -e ".[zoo]"` installs all that the zoo needs.'
            )
    return None
