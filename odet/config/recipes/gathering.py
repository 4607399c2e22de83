"""Find a recipe's settings among its categories and the command's overrides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from odet.config.extras import Count
from odet.config.recipes.kinds import spelt, taken_as, unknown_key
from odet.config.recipes.reading import Item, bad_recipe, repeated
from odet.findings import Finding, did_you_mean, near_names
from odet.storage import require_known_version

# `data: FOLDER` is short for the category's main setting.
_SHORT_FOR = {"data": "dataset_dir", "metrics": "metric", "device": "device_str"}
# `optimizer.lr` and `model.backbone` are keys of the compiled config too, and go there.
_TABLES = ("loss", "lr_scheduler_type", "early_stopping", "model_checkpoint", "tensorboard")
# What PaddleX and other tools call a setting.
_MEANT = {
    "dataset_dir": ("dataset", "data_dir", "data_root", "path"),
    "classes": ("names", "class_names"),
    "image_size": ("imgsz", "img_size", "img_scale"),
    "output_dir": ("output", "work_dir"),
    "pretrained": ("pretrain_weight_path", "weights", "load_from"),
    "resume_from": ("resume_path", "resume"),
    "epoch_num": ("epochs", "epochs_iters", "max_epochs", "num_epochs"),
    "batch_size": ("batch", "samples_per_gpu"),
    "dataloader_num_workers": ("workers", "num_workers", "workers_per_gpu"),
    "lr": ("learning_rate", "lr0"),
    **{f"optimizer: {{{name}: ...}}": (name,) for name in ("weight_decay", "momentum")},
    "lr_scheduler_type": ("scheduler", "schedule", "lr_scheduler"),
    "print_steps": ("log_interval",),
    "early_stopping: {patience: ...}": ("patience",),
    "model_checkpoint": ("save_interval", "max_keep_ckpts", "save_best", "keep_last"),
}


@dataclass
class Gathered:
    values: dict[str, Any] = field(default_factory=dict)
    items: dict[str, Item] = field(default_factory=dict)
    """Each setting as it was written."""
    findings: list[Finding] = field(default_factory=list)
    config_overrides: dict[str, Any] = field(default_factory=dict)
    """The command's overrides that name no setting, and so are for the compiled config."""


def gather(
    document: Item,
    overrides: Mapping[str, Any],
    kinds: Mapping[str, Any],
    categories: Mapping[str, str | None],
    newest_version: int,
) -> Gathered:
    found = Gathered()
    for name, item in _entries(document, categories, found.findings):
        if name == "version":
            version = taken_as(Count, name, item, found.findings) or newest_version
            require_known_version({"version": version}, newest_version, item.where)
        elif (earlier := found.items.setdefault(name, item)) is not item:
            raise repeated(name, item, earlier)
    for key, value in overrides.items():
        if path := _setting_path(key, categories):
            found.items[path[0]] = _assigned(found.items.get(path[0]), path[1:], value)
        else:
            found.config_overrides[key] = value
    if listed := found.items.get("device_str"):  # [0, 1]
        text = ",".join(map(str, listed.text)) if isinstance(listed.text, list) else listed.text
        found.items["device_str"] = Item(listed.value, text, listed.where)
    for name, item in found.items.items():
        found.values[name] = taken_as(kinds[name], name, item, found.findings)
    return found


def _entries(
    section: Item, categories: Mapping[str, str | None], findings: list[Finding]
) -> Iterator[tuple[str, Item]]:
    """Names are unique, so a setting counts in whichever category it stands, or in none."""
    if section.value is not None and not isinstance(section.value, dict):
        remedy = "Write `name: value`, with the space, on a line for each setting. "
        remedy += "A path to data goes in dataset_dir, and the name of a split in train_split."
        raise bad_recipe(f"{section.text!r} stands where settings belong.", section.where, remedy)
    for key, item in section.entries.items():
        name = spelt(key)
        if name in _SHORT_FOR and not isinstance(item.value, dict | None):
            yield _SHORT_FOR[name], item
        elif name in categories.values():
            yield from _entries(item, categories, findings)
        elif path := _setting_path(name, categories):
            yield path[0], item if len(path) == 1 else _nested(path[1:], item)
        elif name == "version":
            yield name, item
        else:
            findings.append(unknown_key(key, item, _suggestion(name, categories)))


def _suggestion(name: str, categories: Mapping[str, str | None]) -> str:
    if name in ("num_classes", "nc"):
        return "Leave it out: the classes come from the data."
    aliases = {alias: setting for setting, names in _MEANT.items() for alias in names}
    if meant := near_names(name, aliases, 1 if near_names(name, categories, 0.8) else 0.8):
        return f"Did you mean {aliases[meant[0]]!r}?"
    names = [*categories, *filter(None, categories.values())]
    return did_you_mean(name, names, "`odet configs --recipe` lists the settings.")


def _setting_path(key: str, categories: Mapping[str, str | None]) -> list[str] | None:
    """The setting that a dotted key names, and the place inside it."""
    path = key.split(".")
    if has_category := len(path) > 1 and categories.get(spelt(path[1])) == spelt(path[0]):
        del path[0]
    name = spelt(path[0])
    is_setting = name in categories and (has_category or len(path) == 1 or name in _TABLES)
    return [name, *path[1:]] if is_setting else None


def _nested(path: list[str], item: Item) -> Item:
    return Item.mapping({path[0]: _nested(path[1:], item)}, item.where) if path else item


def _assigned(old: Item | None, path: list[str], value: Any) -> Item:
    if not path:
        return Item.of(value, "override")
    entries = dict(old.entries) if old else {}
    if old and isinstance(old.value, str):  # A name, to which this adds an option.
        entries["name"] = old
    entries[path[0]] = _assigned(entries.get(path[0]), path[1:], value)
    return Item.mapping(entries, old.where if old else "override")
