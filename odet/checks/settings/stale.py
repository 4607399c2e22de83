"""A variable that is changed after a base has built its settings from the old value."""

from collections.abc import Iterator

from odet.checks.settings.names import TOP_LEVEL, value_at
from odet.checks.settings.variables import holds
from odet.config.origins import ConfigFile, Origins
from odet.config.sections import Section, flatten, is_within, same
from odet.findings import Finding, some_of


def check_stale_variables(root: Section, origins: Origins) -> Iterator[Finding]:
    if origins.top is None:
        return
    for name in root.values:
        origin = origins.find(name)
        if origin is None or not origin.is_users:
            continue
        # Not the loaded value where a file sets it: MMDET_DATASETS changes that too.
        value = (origins.top.values if origin.file else root.values).get(name)
        outdated = [
            file
            for file in origins.files
            if name in file.syntax.used and not same(file.values.get(name, value), value)
        ]
        if keys := _stale_keys(root, origins, name, outdated):
            yield _finding(root, name, keys)


def _stale_keys(
    root: Section, origins: Origins, name: str, outdated: list[ConfigFile]
) -> dict[str, ConfigFile]:
    """The keys in force that one of those files computed from the variable."""
    keys = {}
    settings = {other: root.get(other) for other in TOP_LEVEL if outdated and other != name}
    for leaf, _ in flatten(settings):
        origin = origins.find(leaf)
        if origin and origin.file and origin.file in outdated and name in origin.trace.variables:
            key = ".".join(leaf.split(".")[: origin.trace.variables[name]])
            if not holds(value_at(root, key), root.values[name]):
                keys[key] = origin.file
    return keys


def _finding(root: Section, name: str, keys: dict[str, ConfigFile]) -> Finding:
    files = dict.fromkeys(file.name for file in keys.values())
    idle = ("data.test", "data.val") if root.get("no_validate") else ("data.test",)
    is_harmless = all(any(is_within(key, split) for split in idle) for key in keys)
    return Finding(
        "stale-variable",
        "note" if is_harmless else "warning",
        name,
        f"The new value does not reach {some_of(keys, 6)}: "
        f"{some_of(files)} had used the old one already.",
        f'Set those keys too, or have the base refer to "${{{name}}}".',
    )
