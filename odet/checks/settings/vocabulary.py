"""Stray keys in the sections that take a fixed set of names, and ignore any other."""

from collections.abc import Iterator, Sequence

from odet.checks.settings.names import suggestion, unread
from odet.config import splits
from odet.config.origins import Origins
from odet.config.sections import Section, same
from odet.findings import Finding, did_you_mean

_SPLITS = ("train", "val", "test")
_OF_LOADER = ("samples_per_gpu", "workers_per_gpu", "imgs_per_gpu", "persistent_workers")
_FIXED = {
    "data": (*_SPLITS, *_OF_LOADER, *(f"{split}_dataloader" for split in _SPLITS)),
    "log_config": ("interval", "hooks"),
    "auto_scale_lr": ("enable", "base_batch_size"),
    "custom_imports": ("imports", "allow_failed_imports"),
}
_PARAMWISE = (
    *("custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult"),
    *("dcn_offset_lr_mult", "bypass_duplicate"),
)


def check_vocabulary(root: Section, origins: Origins) -> Iterator[Finding]:
    for section, names in _fixed_sections(root):
        for name in _strays(section, names, origins):
            key = section.key_of(name)
            otherwise = did_you_mean(name, names, f"{section.key} takes {', '.join(names)}.")
            yield unread(key, suggestion(root, key, names) or otherwise)
    for split in _SPLITS:
        for dataset in splits.datasets(root, split):
            yield from _check_wrapper(root, split, dataset, origins)


def _fixed_sections(root: Section) -> Iterator[tuple[Section, Sequence[str]]]:
    for key, names in _FIXED.items():
        yield from ((section, names) for section in root.sections(key))
    for optimizer in root.sections("optimizer"):
        if optimizer.get("constructor") in (None, "DefaultOptimizerConstructor"):
            yield from ((section, _PARAMWISE) for section in optimizer.sections("paramwise_cfg"))
            for groups in optimizer.sections("paramwise_cfg.custom_keys"):
                yield from ((group, ("lr_mult", "decay_mult")) for group in list(groups.walk())[1:])


def _strays(section: Section, names: Sequence[str], origins: Origins) -> list[str]:
    others = (name for name in section.values if name not in (*names, "_delete_"))
    return [name for name in others if origins.is_users(section.key_of(name))]


def _check_wrapper(
    root: Section, split: str, wrapper: Section, origins: Origins
) -> Iterator[Finding]:
    kind = str(wrapper.get("type"))
    if kind not in splits.PLAIN_WRAPPERS:
        return
    # A scored split may hold its own batch size.
    names = splits.PLAIN_WRAPPERS[kind] + (() if split == "train" else ("samples_per_gpu",))
    inner = [one for one in splits.sources(root, split) if one.key.startswith(f"{wrapper.key}.")]
    for name in _strays(wrapper, names, origins):
        key, value = wrapper.key_of(name), wrapper.values[name]
        if _is_left_over(key, wrapper, origins) or all(same(s.get(name), value) for s in inner):
            continue
        place = f"data.{name}" if name in _OF_LOADER else inner[0].key_of(name)
        remedy = did_you_mean(name, names) or f"Set {place}."
        yield unread(key, remedy, f"A {kind} neither reads this setting nor passes it on.")


def _is_left_over(key: str, wrapper: Section, origins: Origins) -> bool:
    """From a base in which the wrapper's place held a plain data set."""
    setting, kind = origins.find(key), origins.find(wrapper.key_of("type"))
    if setting is None or kind is None or setting.file is None:
        return False
    return kind.file is None or setting.file in list(kind.file.lineage())[1:]
