"""The settings that MMDetection and odet read, and where a stray name may have been meant to go."""

from collections.abc import Iterable, Iterator
from typing import Any

from odet.config.extras import Extras
from odet.config.sections import Section, is_within, lookup
from odet.findings import Finding, near_names

TOP_LEVEL = (
    *("model", "data", "optimizer", "optimizer_config", "lr_config", "momentum_config", "runner"),
    *("evaluation", "checkpoint_config", "log_config", "custom_hooks", "train_cfg", "test_cfg"),
    *("total_epochs", "workflow", "auto_scale_lr", "fp16", "custom_imports", "model_wrapper"),
    *("load_from", "resume_from", "auto_resume", "work_dir", "seed", "log_level"),
    *("dist_params", "find_unused_parameters", "cudnn_benchmark", "gpu_ids", "device"),
    *("opencv_num_threads", "mp_start_method"),
    # odet's own.
    *("diff_seed", "deterministic", "no_validate", "no_data_checks", "checkpoint_minutes"),
    *("debug_config", "ignore_findings", "odet_config"),
)

# What other frameworks and MMDetection 3 call a setting, and settings that a config may lack.
_MEANT = {
    "runner.max_iters": ("max_iters",),
    "runner.max_epochs": ("epochs", "num_epochs", "n_epochs", "max_epochs"),
    "data.samples_per_gpu": ("batch_size", "batch", "samples_per_gpu"),
    "data.workers_per_gpu": ("num_workers", "workers", "workers_per_gpu"),
    "data.train_dataloader.pin_memory": ("pin_memory",),
    "data.train_dataloader.shuffle": ("shuffle",),
    "data.train.classes": ("classes", "CLASSES", "class_names", "metainfo"),
    "data.train": ("train_dataloader",),
    "data.val": ("val_dataloader", "valid", "validation"),
    "data.test": ("test_dataloader",),
    "optimizer.lr": ("learning_rate", "base_lr"),
    "optimizer.paramwise_cfg": ("paramwise_cfg",),
    "optimizer": ("optim_wrapper",),
    "lr_config": ("param_scheduler", "lr_scheduler", "scheduler"),
    "evaluation": ("val_evaluator", "test_evaluator", "eval_config"),
    "evaluation.interval": ("val_interval", "eval_interval"),
    "evaluation.save_best": ("save_best",),
    "checkpoint_config.max_keep_ckpts": ("max_keep_ckpts",),
    **{f"odet_config.{name}": (name,) for name in Extras.__struct_fields__},
    "custom_hooks": ("hooks", "default_hooks"),
    "load_from": ("pretrained", "weights", "checkpoint"),
    "resume_from": ("resume",),
}


def unread(key: str, remedy: str, message: str = "Nothing reads this setting.") -> Finding:
    return Finding("unread-setting", "warning", key, message, remedy)


def in_force(root: Section) -> Iterator[Section]:
    """Every dictionary that the run is built from, which leaves out those of mere variables."""
    for name in TOP_LEVEL:
        yield from root.walk(name)


def keys_named(sections: Iterable[Section], name: str) -> list[str]:
    """Outermost first."""
    keys = [section.key_of(name) for section in sections if name in section.values]
    return sorted(keys, key=lambda key: key.count("."))


def value_at(root: Section, key: str) -> Any:
    return lookup(root.values, key.split("."))


def suggestion(root: Section, key: str, siblings: Iterable[str]) -> str | None:
    """A remedy for a stray key: a name that is read beside it, or its own name elsewhere."""
    parent, _, name = key.rpartition(".")
    near = [other for other in near_names(name, siblings, cutoff=0.8) if other != name]
    meant = [place for place, names in _MEANT.items() if name in names and place != key]
    family = key.partition(".")[0] if parent else None
    same_name = [
        other
        for other in keys_named(root.walk(family) if family else in_force(root), name)
        if not is_within(other, key)
    ]
    if places := near or meant or same_name:
        return offer(places)
    return "Set it at the top of the config." if parent and name in TOP_LEVEL else None


def offer(keys: Iterable[str]) -> str:
    return f"Did you mean {' or '.join(map(repr, list(keys)[:3]))}?"
