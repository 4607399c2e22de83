"""Tell which generation of MMDetection a config is written for, without running it."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from odet.config.files import resolve, short_name, zoo_files, zoo_generation
from odet.config.keys import KEYS
from odet.diagnostics.findings import OdetError
from odet.project.generation import GENERATIONS, Generation

# Configs of either generation use these names as mere variables too.
_UNTELLING = ("optimizer", "device", "cudnn_benchmark", "resume", "launcher", "compile")


def generation_of_file(path: Path) -> Generation | None:
    """None if it could be either.

    The files that inherit nothing decide, since users often leave a key of the other generation in
    the file that they edit.
    """
    files = dict(_lineage(path, ()))
    of_roots = {
        found: file
        for file, (names, is_root) in files.items()
        if (found := zoo_generation(file) or (is_root and _by_names(names)))
    }
    if len(of_roots) > 1:
        old, new = (short_name(of_roots[one]) for one in GENERATIONS)
        raise OdetError(
            f"It inherits from {old}, which is for MMDetection 2, and from {new}, which is for "
            "MMDetection 3.",
            code="mixed-generations",
            where=f"{short_name(path)}: _base_",
            remedy="Inherit from the files of one generation.",
        )
    return next(iter(of_roots), None) or _by_names(n for names, _ in files.values() for n in names)


def generation_of_values(values: Mapping[str, Any]) -> Generation | None:
    model = values.get("model")
    return _by_names([*values, *(_telling(model) if isinstance(model, Mapping) else ())])


def _by_names(names: Iterable[str]) -> Generation | None:
    telling = set(names).difference(_UNTELLING)
    old, new = (len(telling.intersection(KEYS[one].own_settings)) for one in GENERATIONS)
    return 2 if old > new else 3 if new > old else None


def _telling(names_in_model: Iterable[str | None]) -> list[str]:
    """Every model of MMDetection 3 has this setting, and none of MMDetection 2."""
    return [name for name in names_in_model if name == "data_preprocessor"]


def _lineage(
    path: Path, children: tuple[Path, ...]
) -> Iterator[tuple[Path, tuple[set[str], bool]]]:
    """Each file, with the names that it sets and whether it inherits nothing."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Reading it properly will name the fault.
        return
    names = set(_telling(node.arg for node in ast.walk(tree) if isinstance(node, ast.keyword)))
    bases: list[Any] = []
    for statement in tree.body:
        targets = {getattr(one, "id", "") for one in getattr(statement, "targets", ())}
        names |= targets
        if isinstance(statement, ast.Assign) and "_base_" in targets:
            with suppress(ValueError):  # It is computed.
                listed = ast.literal_eval(statement.value)
                bases = list(listed) if isinstance(listed, list | tuple) else [listed]
        elif isinstance(statement, ast.With) and "read_base" in ast.unparse(statement.items[0]):
            names.update(KEYS[3].own_settings)  # Only MMEngine has this style.
    yield path, (names, not bases)
    for base in map(str, bases):
        # MMEngine has the prefix `mmdet::` too, so a name that both zoos have says nothing.
        files = zoo_files(base) or [resolve(path.parent / base).resolve()]
        if len(files) == 1 and files[0] not in (path, *children):
            yield from _lineage(files[0], (*children, path))
