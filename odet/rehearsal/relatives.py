"""Find the configs that the user's was made from, and the changes that lead from each to it."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from odet.config.components import component_class, has_role, is_frameworks
from odet.config.differences import (
    Difference,
    Edit,
    differences,
    left_out,
    path_of,
    setting,
)
from odet.config.extras import SECTION
from odet.config.keys import SPLITS, keys
from odet.config.load import with_references_filled
from odet.config.origins import Origins
from odet.config.sections import ABSENT, Section, plain, same
from odet.config.splits import datasets, metrics, sources, wrapped
from odet.diagnostics.user_code import is_user_function, place, user_classes_of
from odet.framework import ComponentRole, RegistryName

# The relative's data is not on this machine, and all else here is about the run and not the model.
_COMPARED = (
    *("model", "train_cfg", "test_cfg", "data", "fp16", "optimizer", "optimizer_config"),
    *("lr_config", "momentum_config", "runner", "workflow", "evaluation", "checkpoint_config"),
    *("log_config", "custom_hooks", "load_from", "odet_config"),
    *("train_dataloader", "val_dataloader", "val_cfg", "val_evaluator", "optim_wrapper"),
    *("param_scheduler", "default_hooks", "log_processor"),
)
_OPTIONAL = ("fp16", "momentum_config", "custom_hooks", "load_from", SECTION)
_DATASET_OPTIONS = ("filter_empty_gt", "filter_cfg", "test_mode", "samples_per_gpu")
_CLASS_COUNTS = ("num_classes", "num_things_classes", "num_stuff_classes")
_REGISTRIES_OF_MODELS: tuple[RegistryName, ...] = ("model", "assigner", "sampler", "coder")
_NEEDED_TRANSFORMS: tuple[ComponentRole, ...] = (
    *("image loader", "annotation loader", "resize", "normalize", "pad", "flip"),
    *("test-time augmentation", "formatting", "collecting"),
)


def changes_from_relatives(root: Section, origins: Origins) -> Iterator[list[Difference]]:
    """The differences from its file without overrides, from its bases, and from the zoo's."""
    if (top := origins.top) is None:
        return
    bases = {name: value for base in top.bases for name, value in base.values.items()}
    relatives = [top.values, bases, origins.zoo_values]
    if same(bases, origins.zoo_values):
        relatives.pop()
    for relative in filter(None, relatives if top.is_users else relatives[:1]):
        theirs = _on_our_data(Section(with_references_filled(plain(relative), {})), root)
        # A base may be only a model or only a schedule.
        names = [name for name in _COMPARED if name in theirs or name in _OPTIONAL]
        names = [name for name in names if name in keys().top_level]
        ours, others = ({n: one[n] for n in names if n in one} for one in (root.values, theirs))
        if SECTION in ours:  # Each of odet's own settings is then a difference by itself.
            others.setdefault(SECTION, {})
        yield list(differences(plain(ours), others))


def _on_our_data(relative: Section, ours: Section) -> Mapping[str, Any]:
    """The relative with our files, dataset classes and number of classes."""
    for name in _CLASS_COUNTS:
        counts = {part.key: part.get(name) for part in ours.walk("model") if part.get(name)}
        for part in relative.walk("model") if counts else ():
            if name in part.values:
                part.values[name] = counts.get(part.key, [*counts.values()][-1])
    data = Section({name: plain(ours.get(name, {})) for name in keys().data})
    for split in ("train", "val"):
        own, other = (
            [part for part in datasets(one, split) if part.get("pipeline")]
            for one in (data, relative)
        )
        if len(other) == 1 and not any(map(wrapped, own)):
            other *= len(own)
        for mine, theirs in zip(own, other, strict=True) if len(own) == len(other) else ():
            for name in ("pipeline", *_DATASET_OPTIONS):
                setting((), theirs.values.get(name, ABSENT)).apply(mine.values, name)
    for holder in keys().data:
        for name, value in relative.get(holder, {}).items():
            if name not in (*SPLITS, "dataset"):
                data.values[holder][name] = value
    for mine, theirs in zip(metrics(ours), metrics(relative), strict=False):
        if "ann_file" in theirs.values:
            theirs.values["ann_file"] = mine.get("ann_file")
    return {**relative.values, **data.values}


def other_dataset_class(root: Section, origins: Origins) -> list[Difference]:
    """The zoo's dataset class in place of ours, which helps if our files are in its format."""
    theirs = next((one.get("type") for one in sources(Section(origins.zoo_values), "train")), None)
    ours = [one for split in ("train", "val") for one in sources(root, split)] if theirs else []
    changes = [
        change
        for source in ours
        for change in differences(source.get("type"), theirs, (*path_of(source.key), "type"))
    ]
    edits = tuple(edit for change in changes for edit in change.edits)
    return [replace(change, edits=edits) for change in changes[:1]]


def optional_parts(root: Section) -> list[Difference]:
    """What can be taken out of any config: hooks, augmentations, and the user's own methods."""
    hooks = [*root.sections("custom_hooks"), *root.sections(keys().services)[1:]]
    steps = [step for split in ("train", "val") for step in _steps(root, split)]
    optional = [
        one for one in steps if not any(has_role(one.values, r) for r in _NEEDED_TRANSFORMS)
    ]
    holders: dict[RegistryName, list[Section]] = {
        **{registry: list(root.walk("model")) for registry in _REGISTRIES_OF_MODELS},
        "dataset": [part for split in ("train", "val") for part in datasets(root, split)],
        "transform": [step for step in steps if step not in optional],
    }
    return [
        *(left_out(part.values, path_of(part.key)) for part in (*hooks, *optional)),
        *(
            method
            for registry, parts in holders.items()
            for part in parts
            for method in _own_methods(part, component_class(part.values, registry))
        ),
    ]


def _steps(root: Section, split: str) -> Iterator[Section]:
    for dataset in datasets(root, split):
        for step in dataset.sections("pipeline"):
            yield step
            if has_role(step.values, "test-time augmentation"):
                yield from step.sections("transforms")


def _own_methods(part: Section, cls: type | None) -> Iterator[Difference]:
    """Each method with which the user's class overrides one of the framework's."""
    stock = next(filter(is_frameworks, cls.__mro__), None) if cls else None
    if cls is None or stock is None:
        return
    for name in dict.fromkeys(name for base in user_classes_of(cls) for name in vars(base)):
        own, theirs = (inspect.getattr_static(one, name, None) for one in (cls, stock))
        is_replaceable = inspect.isfunction(theirs) and not getattr(
            theirs, "__isabstractmethod__", 0
        )
        if name != "__init__" and is_replaceable and is_user_function(own):
            code = inspect.unwrap(own).__code__
            where = place(code.co_filename, code.co_firstlineno)
            remedy = f"with {stock.__name__}'s `{name}` in place of {cls.__name__}'s, at {where}"
            edit = _with_method(part, cls, name, theirs)
            yield Difference(part.key, remedy, (edit,), frozenset([name, cls.__name__]))


def _with_method(part: Section, cls: type, name: str, method: Any) -> Edit:
    def apply(settings: dict[str, Any], key: str) -> None:
        base = settings[key] if isinstance(settings[key], type) else cls
        settings[key] = type(cls.__name__, (base,), {name: method, "__module__": cls.__module__})

    return Edit((*path_of(part.key), "type"), apply)


def milder_changes(root: Section, key: str) -> list[Difference]:
    """For the hook or the transform at `key`: other priorities, and its settings' defaults."""
    hooks = root.sections("custom_hooks")
    of_data = (one for name in keys().data for one in root.walk(name))
    part = next((one for one in (*hooks, *of_data) if one.key == key), None)
    if part is None:
        return []
    path, name = path_of(key), part.get("type")
    now = part.get("priority", "NORMAL")
    priorities = [
        Difference(
            key,
            f"with `priority={other!r}` for {name}, which now runs at {now}",
            (setting((*path, "priority"), other),),
        )
        for other in ("LOW", "HIGH")
        if other != now and any(hook.key == key for hook in hooks)
    ]
    inner = [left_out(one.values, path_of(one.key)) for one in part.sections("transforms")]
    cls = component_class(part.values, "hook") or component_class(part.values, "transform")
    parameters = inspect.signature(cls).parameters if cls else {}
    to_defaults = [
        change
        for argument, value in part.values.items()
        if argument in parameters and parameters[argument].default is not inspect.Parameter.empty
        if not isinstance(value, Mapping) and not same(value, parameters[argument].default)
        for change in differences(value, ABSENT, (*path, argument))
    ]
    return [*priorities, *to_defaults, *inner]
