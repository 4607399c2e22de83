"""Read as much of a config as can be read without running it, before the slow import of torch.

Only plain assignments are evaluated, and nothing that they could call has an effect. What this
finds is shown at once. The rehearsal then reads the config properly, and that decides.
"""

import ast
import builtins
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from odet.config.files import check_syntax, locate_base, resolve, short_name
from odet.config.keys import keys
from odet.config.load import apply_overrides, move_data_root
from odet.config.origins import ConfigFile, Origins
from odet.config.sections import Section, plain
from odet.config.splits import likely_typo, missing_paths
from odet.diagnostics.findings import Finding, OdetError

_HARMLESS = ("dict", "list", "tuple", "range", "len", "str", "int", "float", "min", "max", "round")
_UNKNOWN = "?"
"""Stands among a file's values for each name whose value cannot be known."""


def early_findings(name: str, overridden: Collection[str] = ()) -> Iterator[Finding]:
    """A syntax error or a missing base, or else the data files that are not there."""
    if not ((path := resolve(name)).suffix == ".py" and path.is_file()):
        return
    try:
        top = preview(path)
    except OdetError as error:
        yield error.finding
        return
    data = [top.values[name] for name in keys().data if name in top.values]
    if _UNKNOWN in data or "${" in str(data):
        return
    if any(key.partition(".")[0] in _data_settings() for key in overridden):
        return
    move_data_root(values := plain(top.values))
    origins = Origins(top, name)
    for split in ("train", "val"):
        for key, file in missing_paths(Section(values), split).items():
            if ".ann_file" in key:
                message = f"{file} is not on this machine.{likely_typo(file)}"
                yield origins.place(Finding("missing-data", "warning", key, message))


def preview(path: Path, children: tuple[Path, ...] = ()) -> ConfigFile:
    """Raises for a syntax error or a missing base, in this file or in one that it inherits from."""
    if path.suffix != ".py":
        return ConfigFile(short_name(path), b"", _unknown_data(), [])
    check_syntax(path)
    own = _evaluated(source := path.read_bytes())
    names = own.pop("_base_", [])
    if names == _UNKNOWN or "{{" in str(names):
        names, own = [], own | _unknown_data()
    lineage = (*children, path)
    entries = names if isinstance(names, list | tuple) else [names]
    bases = [preview(locate_base(path.parent / str(one), lineage), lineage) for one in entries]
    values = plain({name: value for base in bases for name, value in base.values.items()})
    data = (one.get(name) for one in (values, own) for name in keys().data)
    is_edited = re.search(rb"(?m)^\s*(_base_[.\[]|with read_base)", source)
    if is_edited or _UNKNOWN in data or not _can_be_merged(values, own):
        values |= _unknown_data()
    return ConfigFile(short_name(path), source, values, bases)


def _data_settings() -> tuple[str, ...]:
    return *keys().data, "data_root"


def _unknown_data() -> dict[str, Any]:
    return dict.fromkeys(keys().data, _UNKNOWN)


def _can_be_merged(values: dict[str, Any], own: dict[str, Any]) -> bool:
    try:
        apply_overrides(values, {name: own[name] for name in _data_settings() if name in own})
    except (OdetError, AttributeError):  # Reading it properly will name the fault.
        return False
    return True


def _evaluated(source: bytes) -> dict[str, Any]:
    names: dict[str, Any] = {"__builtins__": {name: getattr(builtins, name) for name in _HARMLESS}}
    unknown: set[str] = set()
    for statement in ast.parse(source).body:
        mentioned = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        is_plain = isinstance(statement, ast.Assign | ast.AugAssign) and not mentioned & unknown
        if not (is_plain and _runs(statement, names)):
            unknown |= mentioned - set(_HARMLESS)
    # `{{_base_.x}}` mentions `_base_` too, which leaves the list of bases as it is.
    return names | dict.fromkeys(unknown - ({"_base_"} & names.keys()), _UNKNOWN)


def _runs(statement: ast.stmt, names: dict[str, Any]) -> bool:
    if "{{" in ast.unparse(statement):  # MMCV fills these in before it runs a file.
        return False
    try:
        exec(compile(ast.Module([statement], []), "<config>", "exec"), names)
    except Exception:  # It needs an import or a function. If it is at fault, the real read says so.
        return False
    return True
