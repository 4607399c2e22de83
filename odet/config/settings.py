"""Read the settings that MMDetection lets a config spell in several ways."""

from pathlib import Path
from typing import Any

from odet.config.dump import value_text
from odet.config.extras import SECTION, SHAPING
from odet.config.sections import Section, flatten, plain
from odet.findings import OdetError

DEBUG_FOLDER = "debug"
"""Inside the run folder: where rehearsals and runs on cut data write."""

REPLACED_PREFIX = "replaced_"
"""Inside the run folder: where a resume puts the checkpoints that it would replace."""

SEEDS = range(2**31)

# What decides the course of training. A resumed run must agree with its checkpoint on these.
_EXPERIMENT = (
    *("model", "train_cfg", "test_cfg"),
    *("data", "seed"),
    *("runner", "total_epochs", "workflow", "custom_hooks"),
    *("optimizer", "optimizer_config", "lr_config", "momentum_config"),
)
_NO_EFFECT_ON_TRAINING = {
    *("test", "test_dataloader", "resume_from"),
    *("workers_per_gpu", "persistent_workers", "pin_memory", "prefetch_factor"),
}


def default_work_dir(name: str) -> Path:
    return Path("work_dirs", name)


def runner_settings(root: Section) -> dict[str, Any]:
    epochs = root.get("total_epochs")
    settings = plain(root.get("runner", {"type": "EpochBasedRunner", "max_epochs": epochs}))
    if epochs is not None and epochs != settings.get("max_epochs"):
        raise OdetError(
            f"It is {epochs}, but runner.max_epochs is {settings.get('max_epochs')}.",
            code="bad-config",
            where="total_epochs",
            remedy="Remove total_epochs: it is the older spelling.",
        )
    lengths = [
        settings[key] for key in ("max_epochs", "max_iters") if settings.get(key) is not None
    ]
    if len(lengths) != 1 or not isinstance(lengths[0], int) or lengths[0] < 1:
        raise OdetError(
            f"The run's length cannot be told from {settings}.",
            code="bad-config",
            where="runner",
            remedy="Set either max_epochs or max_iters to 1 or more. _delete_=True drops a base's.",
        )
    return settings


def loader_settings(root: Section, split: str) -> dict[str, Any]:
    """The arguments of a split's loader, from `data`, the split and `data.<split>_dataloader`."""
    data = root.get("data", {})
    training = split == "train"
    settings = dict(data.get(f"{split}_dataloader", {}))
    if training:
        shared = {
            "samples_per_gpu": data.get("imgs_per_gpu", data.get("samples_per_gpu")),
            "persistent_workers": data.get("persistent_workers"),
        }
    else:
        sizes = (part.get("samples_per_gpu") for part in root.sections(f"data.{split}"))
        shared = {"samples_per_gpu": max(filter(None, sizes), default=None)}
    for name, value in shared.items():
        if value is not None and settings.setdefault(name, value) != value:
            raise OdetError(
                f"It is {settings[name]} here, but {value} elsewhere in data.",
                code="bad-config",
                where=f"data.{split}_dataloader.{name}",
                remedy="Set it in one place.",
            )
    if "workers_per_gpu" in data:
        settings["workers_per_gpu"] = data["workers_per_gpu"]
    defaults = {"samples_per_gpu": 2 if training else 1, "workers_per_gpu": 2, "shuffle": training}
    settings = {**defaults, **settings}
    for name, least in (("samples_per_gpu", 1), ("workers_per_gpu", 0)):
        if type(settings[name]) is not int or settings[name] < least:
            raise OdetError(
                f"{settings[name]!r} is not a count.",
                code="bad-config",
                where=f"data.{name}",
                remedy=f"Give a whole number, {least} or more.",
            )
    return settings


def load_in_main_process(root: Section) -> None:
    for data in root.sections("data"):
        data.set("workers_per_gpu", 0)


def resume_holders(root: Section) -> list[Section]:
    """Where a `resume_from` may stand: at the top, or in a hook, as EMA hooks have it."""
    return [root, *root.sections("custom_hooks")]


def resume_source(root: Section) -> str | None:
    """The checkpoint that the config resumes from."""
    named = (section.get("resume_from") for section in resume_holders(root))
    return next(filter(None, named), None)


def scale_learning_rate(root: Section, world_size: int) -> None:
    """Apply `auto_scale_lr` and switch it off, so that the saved config is not scaled again."""
    for scaling in root.sections("auto_scale_lr"):
        if not scaling.get("enable"):
            continue
        if not scaling.get("base_batch_size"):
            raise OdetError(
                "The rate cannot be scaled without the batch size that it was chosen for.",
                code="bad-config",
                where="auto_scale_lr.base_batch_size",
                remedy="Set it, or do not enable auto_scale_lr.",
            )
        batch_size = world_size * loader_settings(root, "train")["samples_per_gpu"]
        for optimizer in root.sections("optimizer"):
            optimizer.set("lr", batch_size / scaling.get("base_batch_size") * optimizer.get("lr"))
        scaling.set("base_batch_size", batch_size)
        scaling.set("enable", False)


def experiment_settings(root: Section) -> dict[str, str]:
    """The model, data and schedule as text by dotted key, for comparing two runs."""
    shaping = {name: value for name, value in root.get(SECTION, {}).items() if name in SHAPING}
    settings = flatten({name: root.get(name) for name in _EXPERIMENT} | {SECTION: shaping})
    return {
        key: value_text(list(value) if isinstance(value, tuple) else value)
        for key, value in settings
        if value is not None and _NO_EFFECT_ON_TRAINING.isdisjoint(key.split("."))
    }


def differences(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [
        " ".join(f"{key}: {before.get(key, 'unset')} -> {after.get(key, 'unset')}".split())
        for key in before | after
        if before.get(key) != after.get(key)
    ]
