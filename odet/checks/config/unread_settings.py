"""Check for settings that nothing reads, such as misspelt or misplaced ones."""

import inspect
import re
from collections.abc import Iterator, Sequence

from odet.checks.config.setting_names import (
    active_sections,
    certain_options,
    did_you_mean_keys,
    framework_words,
    keys_named,
    not_yet_reported,
    possible_options,
    suggestion,
    unread,
    user_words,
    value_at,
)
from odet.checks.context import Context
from odet.config import splits
from odet.config.components import component_class, parameter_names, role_class
from odet.config.extras import NEED_VALIDATION, SECTION
from odet.config.keys import keys
from odet.config.origins import Origins
from odet.config.sections import ABSENT, Section, is_within, lookup, same
from odet.diagnostics.findings import Finding, did_you_mean, near_names
from odet.diagnostics.registry import Code, register_check
from odet.framework import ComponentRole, RegistryName
from odet.project.generation import generation

_SPLITS = ("train", "val", "test")
_LOADER_KEYS = ("samples_per_gpu", "workers_per_gpu", "imgs_per_gpu", "persistent_workers")
_FIXED_KEYS = {
    "data": (*_SPLITS, *_LOADER_KEYS, *(f"{split}_dataloader" for split in _SPLITS)),
    "log_config": ("interval", "hooks"),
    "auto_scale_lr": ("enable", "base_batch_size"),
    "custom_imports": ("imports", "allow_failed_imports"),
    "env_cfg": ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"),
    "randomness": ("seed", "deterministic", "diff_rank_seed"),
}
_PARAMWISE_KEYS = (
    *("custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult"),
    *("dcn_offset_lr_mult", "bypass_duplicate", "flat_decay_mult", "force_default_settings"),
)

_REGISTRIES: tuple[RegistryName, ...] = (
    *("model", "dataset", "transform", "hook"),
    *("assigner", "sampler", "coder"),
)
_IMPLIED_ROLES: dict[str, ComponentRole] = {
    "checkpoint_config": "checkpoint hook",
    "evaluation": "evaluation hook",
}
_STOCK_CONSTRUCTORS = (None, "DefaultOptimizerConstructor", "DefaultOptimWrapperConstructor")
_OPTIONS = ("train_cfg", "test_cfg")
_LOADER_LIKE = ("samples_per_gpu", "workers_per_gpu", "imgs_per_gpu", "batch_size", "num_workers")
# A call that ends in `**kwargs`, with the name of what it calls.
_PASSED_ON = re.compile(r"([\w.]+)\((?:[^()]|\([^()]*\))*\*\*\w+\s*,?\s*\)")


@register_check(
    stage="config",
    codes={
        "unread-setting/unknown-key": Code(
            "You set a key that its section of the config, or a recipe, does not have.",
            example="`data = dict(sample_per_gpu=4)`",
            fix="Correct the key, or move it to the section that reads it.",
        )
    },
)
def check_section_keys(context: Context) -> Iterator[Finding]:
    return not_yet_reported(context, _unknown_keys(context.config, context.origins))


def _unknown_keys(root: Section, origins: Origins) -> Iterator[Finding]:
    for section, names in _fixed_sections(root):
        for name in _other_names(section, names, origins):
            key = section.key_of(name)
            otherwise = did_you_mean(name, names, f"{section.key} takes {', '.join(names)}.")
            remedy = suggestion(root, key, names) or otherwise
            yield unread("unread-setting/unknown-key", key, remedy)


def _fixed_sections(root: Section) -> Iterator[tuple[Section, Sequence[str]]]:
    """The sections from which only certain names are read, each with those names."""
    for key, names in _FIXED_KEYS.items():
        if key in keys().top_level:
            yield from ((section, names) for section in root.sections(key))
    for optimizer in root.sections(keys().optimizer_builder):
        if optimizer.get("constructor") in _STOCK_CONSTRUCTORS:
            yield from (
                (section, _PARAMWISE_KEYS) for section in optimizer.sections("paramwise_cfg")
            )
            for groups in optimizer.sections("paramwise_cfg.custom_keys"):
                yield from ((group, ("lr_mult", "decay_mult")) for group in list(groups.walk())[1:])


def _other_names(section: Section, names: Sequence[str], origins: Origins) -> list[str]:
    """The names that the user has set in a section, besides the given ones."""
    others = (name for name in map(str, section.values) if name not in (*names, "_delete_"))
    return [name for name in others if origins.is_users(section.key_of(name))]


@register_check(
    stage="config",
    codes={
        "unread-setting/dataset-wrapper": Code(
            "You set a key on a dataset wrapper, which neither reads it nor passes it on.",
            example="`data.train.ann_file`, where `data.train` is a `RepeatDataset`.",
            fix="Set it on the wrapped dataset, here `data.train.dataset.ann_file`.",
        )
    },
)
def check_wrapper_keys(context: Context) -> Iterator[Finding]:
    root, origins = context.config, context.origins
    for split in _SPLITS:
        for dataset in splits.datasets(root, split):
            yield from not_yet_reported(context, _check_wrapper(root, split, dataset, origins))


def _check_wrapper(
    root: Section, split: str, wrapper: Section, origins: Origins
) -> Iterator[Finding]:
    kind = str(wrapper.get("type"))
    if kind not in splits.PLAIN_WRAPPERS or generation() == 3:  # MMEngine's refuse other names.
        return
    # An evaluated split may hold its own batch size.
    names = splits.PLAIN_WRAPPERS[kind] + (() if split == "train" else ("samples_per_gpu",))
    inner = [one for one in splits.sources(root, split) if one.key.startswith(f"{wrapper.key}.")]
    for name in _other_names(wrapper, names, origins):
        key, value = wrapper.key_of(name), wrapper.get(name)
        if _is_left_over(key, wrapper, origins) or all(same(s.get(name), value) for s in inner):
            continue
        place = f"data.{name}" if name in _LOADER_KEYS else inner[0].key_of(name)
        remedy = did_you_mean(name, names) or f"Set {place}."
        message = f"A {kind} neither reads this setting nor passes it on."
        yield unread("unread-setting/dataset-wrapper", key, remedy, message)


def _is_left_over(key: str, wrapper: Section, origins: Origins) -> bool:
    """Whether the key comes from a base that had a plain dataset in the wrapper's place."""
    setting, kind = origins.find(key), origins.find(wrapper.key_of("type"))
    if setting is None or kind is None or setting.file is None:
        return False
    return kind.file is None or setting.file in list(kind.file.lineage())[1:]


@register_check(
    stage="config",
    codes={
        "unread-setting/argument": Code(
            "You gave a component an argument that ends up unused in its `**kwargs`.",
            example="`checkpoint_config = dict(max_keep_ckpt=1)`",
            fix="Correct the name, here to `max_keep_ckpts`, or remove it.",
        ),
        "unread-setting/model-option": Code(
            "You set a key in `train_cfg` or `test_cfg` that is at the wrong level, or that occurs "
            "nowhere in the code.",
            example="`model.test_cfg.score_thr` in a model with two stages.",
            fix="Correct the name or the level, here to `model.test_cfg.rcnn.score_thr`.",
        ),
    },
)
def check_arguments(context: Context) -> Iterator[Finding]:
    return not_yet_reported(context, _unread_arguments(context.config, context.origins))


def _unread_arguments(root: Section, origins: Origins) -> Iterator[Finding]:
    components: list[str] = []  # What lies inside a component is its argument, and no option.
    for section in active_sections(root):
        is_option = not set(section.key.split(".")).isdisjoint(_OPTIONS)
        if generation() == 3 and section.key in _OPTIONS:  # These are loops there.
            continue
        if is_option and "type" in section.values:
            components.append(section.key)
        cls = _class_of(section)
        if cls is not None:
            yield from _check_component(root, section, cls, origins)
        elif is_option and not any(is_within(section.key, key) for key in components):
            yield from _check_options(root, section, origins)


def _class_of(section: Section) -> type | None:
    classes = (component_class(section.values, registry) for registry in _REGISTRIES)
    role = _IMPLIED_ROLES.get(section.key)
    return next(filter(None, classes), role_class(role) if role else None)


def _added_names(section: Section, origins: Origins) -> list[str]:
    """The names that the user has added to those that the zoo's files have in this section."""
    inherited = lookup(origins.zoo_values, section.key.split("."))
    return [
        name
        for name in map(str, section.values)
        if name not in ("type", "_delete_")
        and lookup(inherited, [name]) is ABSENT
        and origins.is_users(section.key_of(name))
    ]


def _check_component(
    root: Section, section: Section, cls: type, origins: Origins
) -> Iterator[Finding]:
    parameters = parameter_names(cls)
    for name in _added_names(section, origins):
        key = section.key_of(name)
        if name in parameters:
            continue
        if name in _LOADER_LIKE and section.key.startswith("data.train"):
            remedy = suggestion(root, key, ()) or "Set it in data itself."
            yield unread("unread-setting/argument", key, remedy)
        elif (
            _ignores_kwargs(cls) and name not in framework_words() and name not in user_words(root)
        ):
            message = f"{cls.__name__} accepts any name, and nothing reads this one."
            otherwise = did_you_mean(name, parameters, "Remove it.")
            remedy = suggestion(root, key, parameters) or otherwise
            yield unread("unread-setting/argument", key, remedy, message)


def _ignores_kwargs(cls: type) -> bool:
    """Whether an unknown argument stays in `**kwargs`, neither refused nor passed to other code."""
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        initialiser = inspect.unwrap(vars(base)["__init__"])
        try:
            source = inspect.getsource(initialiser)
        except (OSError, TypeError):  # It is compiled or generated, or a config defined it.
            return False
        if not inspect.getfullargspec(initialiser).varkw:
            return False
        callees = _PASSED_ON.findall(source)[1:]  # The first match is the `def` itself.
        if not any(callee.endswith("__init__") for callee in callees):
            return not callees
    return False


def _check_options(root: Section, section: Section, origins: Origins) -> Iterator[Finding]:
    for name in _added_names(section, origins):
        key, places = section.key_of(name), _proper_places(root, section, name, origins)
        siblings = {*map(str, section.values)} - {name}
        # `score_threshold` is a word of the code, but beside `score_thr` it is a misspelling.
        is_like_one = near_names(name, siblings & certain_options(), cutoff=0.7)
        known = certain_options() if is_like_one else possible_options()
        if (places or name not in known) and name not in user_words(root):
            otherwise = did_you_mean(name, siblings, "Remove it.")
            remedy = (
                did_you_mean_keys(places)
                if places
                else suggestion(root, key, siblings) or otherwise
            )
            yield unread("unread-setting/model-option", key, remedy)


def _proper_places(root: Section, section: Section, name: str, origins: Origins) -> list[str]:
    """Where the model takes this setting from, if that is a level below or above."""
    below = (
        part for part in list(section.walk())[1:] if not is_within(part.key, section.key_of(name))
    )
    if places := keys_named(below, name):
        return places
    zoo, value = origins.zoo_values, section.get(name)
    inherited = lookup(zoo, section.key.split("."))
    is_zoo_model = value_at(root, "model.type") == lookup(zoo, ["model", "type"])
    if not (is_zoo_model and isinstance(inherited, dict)):
        return []
    # A stage, such as `rcnn`, that a model with one stage does not have.
    is_a_stage = (
        isinstance(value, dict) and "type" not in value and value.keys() <= inherited.keys()
    )
    return [section.key_of(inner) for inner in value] if is_a_stage else []


@register_check(
    stage="config",
    codes={
        "unread-setting/no-validation": Code(
            "A setting needs evaluations, but `no_validate` switches them off.",
            example="`early_stopping` with `--no-validate`.",
            fix="Leave out one of the two.",
        )
    },
)
def check_validation_is_on(context: Context) -> Iterator[Finding]:
    extras = context.config.child(SECTION)
    for name in NEED_VALIDATION if context.config.get("no_validate") else ():
        if extras.get(name, False) is not False:  # An empty dictionary switches it on too.
            yield unread(
                "unread-setting/no-validation",
                extras.key_of(name),
                "Leave out one of the two.",
                "It needs evaluations, and no_validate switches them off.",
            )
