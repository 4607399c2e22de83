"""Top-level names that are neither settings nor used as variables."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from odet.checks.settings.names import TOP_LEVEL, in_force, keys_named, suggestion, unread, value_at
from odet.checks.settings.words import users_words
from odet.config.dump import HEADER
from odet.config.origins import ConfigFile, Origins
from odet.config.sections import Section, flatten, same
from odet.findings import Finding, near_names

_REFERENCE = re.compile(r"\$\{(\w+)")
_REMEDY = "Use it in a setting, or remove it: a variable does nothing by itself."


def check_variables(root: Section, origins: Origins) -> Iterator[Finding]:
    for name, value in root.values.items():
        origin = None if name in TOP_LEVEL or name.startswith("_") else origins.find(name)
        if origin is None or not origin.is_users or callable(value):
            continue
        if _is_used(name, origin.file, origins):
            continue
        is_misspelt = bool(near_names(name, TOP_LEVEL, cutoff=0.8))
        if not is_misspelt and _is_in_force(root, name, value):
            continue
        remedy = suggestion(root, name, [*TOP_LEVEL, *root.values])
        if remedy is None and name in users_words(root):
            continue
        finding = unread(name, remedy or _REMEDY)
        if is_misspelt or origin.file is None or not _is_dump(origin.file):
            yield finding
        elif not origin.file.source.startswith(HEADER.encode().strip()):
            # A dump keeps the variables of bases long replaced, but a pipeline is what gets edited.
            yield finding if name.endswith("pipeline") else replace(finding, severity="note")


def _is_used(name: str, file: ConfigFile | None, origins: Origins) -> bool:
    """A file sees only its own variables. A child's `{{_base_.x}}` and any `${x}` see more."""
    if file is not None and name in file.syntax.used:
        return True
    children = (other for other in origins.files if file in list(other.lineage())[1:])
    if any(name in child.syntax.used_from_bases for child in children):
        return True
    written = [origins.overrides, *(other.values for other in origins.files)]
    texts = (str(value) for values in written for _, value in flatten(values))
    return any(name in _REFERENCE.findall(text) for text in texts)


def _is_in_force(root: Section, name: str, value: Any) -> bool:
    """Whether the settings say the same as the variable, so that nothing is lost."""
    sections = list(in_force(root))
    if namesakes := keys_named(sections, name):
        return any(same(value_at(root, key), value) for key in namesakes)
    if isinstance(value, Mapping):
        return any(holds(section.values, value) for section in sections)
    settings = [setting for section in sections for setting in section.values.values()]
    if isinstance(value, str):
        texts = (setting for setting in settings if isinstance(setting, str))
        return any(text.startswith(value.rstrip("/")) for text in texts)
    # A number may be anywhere by chance.
    return isinstance(value, list | tuple) and any(same(setting, value) for setting in settings)


def holds(setting: Any, value: Any) -> bool:
    """Whether a setting is the value, or a dictionary that it was spread into."""
    if isinstance(setting, Mapping) and isinstance(value, Mapping):
        return all(name in setting and holds(setting[name], value[name]) for name in value)
    return same(setting, value)


def _is_dump(file: ConfigFile) -> bool:
    """A whole config, written out by a tool with every variable filled in."""
    is_whole = {"model", "data"} <= file.values.keys() and not file.bases
    return is_whole and file.syntax.used.isdisjoint(file.values)
