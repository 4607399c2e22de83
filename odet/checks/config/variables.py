"""Check a config's variables: those that are changed too late, and those that are never used."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from odet.checks.config.setting_names import (
    active_sections,
    keys_named,
    not_yet_reported,
    suggestion,
    unread,
    user_words,
    value_at,
)
from odet.checks.context import Context
from odet.config.dump import HEADER
from odet.config.files import has_prefix
from odet.config.keys import KEYS, keys
from odet.config.origins import ConfigFile, Origins
from odet.config.sections import Section, flatten, is_within, same
from odet.diagnostics.findings import Finding, near_names, some_of
from odet.diagnostics.registry import Code, register_check
from odet.project.generation import generation

_REFERENCE = re.compile(r"\$\{(\w+)")
_REMEDY = "Use it in a setting, or remove it: a variable does nothing by itself."


@register_check(
    stage="config",
    codes={
        "stale-variable": Code(
            "You changed a variable, but some keys still hold what a base config made of its old "
            "value. This is a note if they all belong to splits that training does not use.",
            example="A new `train_pipeline`, without `data = dict(train=dict(pipeline=...))`.",
            fix="Set those keys too, or have the base refer to the variable as `${name}`.",
        )
    },
)
def check_stale_variables(context: Context) -> Iterator[Finding]:
    root, origins = context.config, context.origins
    unused_splits = [
        key(split)
        for split in (("test", "val") if root.get("no_validate") else ("test",))
        for key in (keys().dataset, keys().metrics, "{}_dataloader".format)
        if key("test") != key("val")
    ] + ["tta_pipeline"]
    if origins.top is None:
        return
    for name in root.values:
        origin = origins.find(name)
        if origin is None or not origin.is_users:
            continue
        # A file's own value is compared, because MMDET_DATASETS changes the loaded one.
        value = (origins.top.values if origin.file else root.values).get(name)
        outdated = [
            file
            for file in origins.files
            if name in file.syntax.used and not same(file.values.get(name, value), value)
        ]
        if stale := _stale_keys(root, origins, name, outdated):
            files = dict.fromkeys(file.name for file in stale.values())
            is_harmless = all(
                any(is_within(key, split) for split in unused_splits) for key in stale
            )
            yield Finding(
                "stale-variable",
                "note" if is_harmless else "warning",
                name,
                f"The new value does not reach {some_of(stale, 6)}: "
                f"{some_of(files)} had used the old one already.",
                "Set those keys too."
                if all(map(has_prefix, files))
                else f'Set those keys too, or have the base refer to "${{{name}}}".',
            )


def _stale_keys(
    root: Section, origins: Origins, name: str, outdated: list[ConfigFile]
) -> dict[str, ConfigFile]:
    """The keys that still hold what one of those files computed from the variable."""
    stale = {}
    settings = {other: root.get(other) for other in keys().top_level if outdated and other != name}
    for leaf, _ in flatten(settings):
        origin = origins.find(leaf)
        if origin and origin.file and origin.file in outdated and name in origin.trace.variables:
            key = ".".join(leaf.split(".")[: origin.trace.variables[name]])
            if not _holds(value_at(root, key), root.values[name]):
                stale[key] = origin.file
    return stale


@register_check(
    stage="config",
    codes={
        "unread-setting/variable": Code(
            "You set a top-level name that is no setting, and that no setting uses. This is a note "
            "for a leftover variable, other than a pipeline, in a config that MMCV dumped.",
            example="`max_epochs = 24`",
            fix="Set the key that you meant, here `runner.max_epochs`, or remove the variable.",
        )
    },
)
def check_variables_are_used(context: Context) -> Iterator[Finding]:
    return not_yet_reported(context, _unused_variables(context.config, context.origins))


def _unused_variables(root: Section, origins: Origins) -> Iterator[Finding]:
    for name, value in root.values.items():
        origin = None if name in keys().top_level or name.startswith("_") else origins.find(name)
        if origin is None or not origin.is_users or callable(value):
            continue
        if _is_used(name, origin.file, origins):
            continue
        is_misspelt = bool(near_names(name, keys().top_level, cutoff=0.8))
        if not is_misspelt and _agrees_with_settings(root, name, value):
            continue
        remedy = suggestion(root, name, [*keys().top_level, *root.values])
        if remedy is None and name in user_words(root):
            continue
        finding = unread("unread-setting/variable", name, remedy or _REMEDY)
        if is_misspelt or origin.file is None or not _is_dump(origin.file):
            yield finding
        elif not origin.file.source.startswith(HEADER.encode().strip()):
            # A dump keeps its bases' unused variables, but users often edit the pipelines there.
            yield finding if name.endswith("pipeline") else replace(finding, severity="note")


def _is_used(name: str, file: ConfigFile | None, origins: Origins) -> bool:
    """Whether its own file uses it, or a child's `{{_base_.x}}`, or a `${x}` anywhere."""
    if file is not None and name in file.syntax.used:
        return True
    children = (other for other in origins.files if file in list(other.lineage())[1:])
    if any(name in child.syntax.used_from_bases for child in children):
        return True
    written = [origins.overrides, *(other.values for other in origins.files)]
    texts = (str(value) for values in written for _, value in flatten(values))
    return any(name in _REFERENCE.findall(text) for text in texts)


def _agrees_with_settings(root: Section, name: str, value: Any) -> bool:
    """Whether the settings say the same as the variable, so that nothing is lost."""
    sections = list(active_sections(root))
    if namesakes := keys_named(sections, name):
        return any(same(value_at(root, key), value) for key in namesakes)
    if isinstance(value, Mapping):
        if generation() == 3 and name in KEYS[2].own_settings:
            return False  # Another section may have an `interval` of that value by chance.
        return any(_holds(section.values, value) for section in sections)
    settings = [setting for section in sections for setting in section.values.values()]
    if isinstance(value, str):
        texts = (setting for setting in settings if isinstance(setting, str))
        return any(text.startswith(value.rstrip("/")) for text in texts)
    # A single number does not count, because any setting may equal it by chance.
    return isinstance(value, list | tuple) and any(same(setting, value) for setting in settings)


def _is_dump(file: ConfigFile) -> bool:
    """Whether it is a whole config that a tool wrote out, with every variable filled in."""
    is_whole = {"model", keys().data[0]} <= file.values.keys() and not file.bases
    return is_whole and file.syntax.used.isdisjoint(file.values)


def _holds(setting: Any, value: Any) -> bool:
    """Whether a setting is the value, or a dictionary that it was spread into."""
    if isinstance(setting, Mapping) and isinstance(value, Mapping):
        return all(name in setting and _holds(setting[name], value[name]) for name in value)
    return same(setting, value)
