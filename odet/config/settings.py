"""Read the settings of a run: its length, its loaders, what a resume compares, and its files.

MMDetection lets a config spell most of these in several ways.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from odet.config.dump import value_text
from odet.config.extras import SECTION, SHAPING
from odet.config.keys import SPLITS, keys
from odet.config.sections import Section, flatten, plain
from odet.diagnostics.findings import OdetError
from odet.project.generation import generation

DEBUG_FOLDER = "debug"
"""Inside the run folder: where rehearsals and runs on cut data write."""

REPLACED_PREFIX = "replaced_"
"""Inside the run folder: where a resume puts the checkpoints that it would replace."""

VOC_METRICS = ("mAP", "recall")
COCO_METRICS = ("bbox", "segm", "proposal", "proposal_fast")

SEEDS = range(2**31)

SCORE_THRESHOLDS = ("score_thr", "conf_thr", "filter_thr")
"""The names under which models take the lowest score of a detection, in `test_cfg`."""

# What decides the course of training. A resumed run must agree with its checkpoint on these.
_EXPERIMENT = (
    *("model", "train_cfg", "test_cfg"),
    *("data", "train_dataloader", "val_dataloader", "seed"),
    *("runner", "total_epochs", "workflow", "custom_hooks"),
    *("optimizer", "optimizer_config", "lr_config", "momentum_config"),
    *("optim_wrapper", "param_scheduler"),
)
_NO_EFFECT_ON_TRAINING = {
    *("test", "test_dataloader", "resume_from"),
    *("workers_per_gpu", "num_workers", "persistent_workers", "pin_memory", "prefetch_factor"),
}

_USUAL_NAMES = r"(best_.+_|resume_)?(epoch|iter)_\d+\.pth"


def runner_settings(root: Section) -> dict[str, Any]:
    """The runner's arguments, with exactly one of `max_epochs` and `max_iters`."""
    key, epochs = keys().length, root.get("total_epochs") if generation() == 2 else None
    implied = {"type": "EpochBasedRunner", "max_epochs": epochs} if generation() == 2 else {}
    settings = implied if root.get(key) is None else plain(root.child(key).values)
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
            f"The run's length cannot be told from {plain(root.get(key, implied))!r}.",
            code="bad-config",
            where=key,
            remedy="Set either max_epochs or max_iters to 1 or more. To drop the other one, "
            "if it is inherited, add _delete_=True.",
        )
    return settings


def batch_size(root: Section, split: str = "train") -> int:
    """The images in a batch on one device. Raises if the loader's counts are wrong."""
    if generation() == 2:
        return loader_settings(root, split)["samples_per_gpu"]
    loader = root.child(f"{split}_dataloader")
    _require_count(loader.get("num_workers", 0), 0, loader.key_of("num_workers"))
    return _require_count(loader.get("batch_size", 1), 1, loader.key_of("batch_size"))


def _require_count(value: Any, least: int, key: str) -> int:
    if type(value) is not int or value < least:
        remedy = f"Give a whole number, {least} or more."
        raise OdetError(f"{value!r} is not a count.", code="bad-config", where=key, remedy=remedy)
    return value


def loader_sections(root: Section, *splits: str) -> list[Section]:
    """Every section that may hold the settings of those splits' loaders."""
    names = [f"{split}_dataloader" for split in splits]
    paths = ["data", *(f"data.{name}" for name in names)] if generation() == 2 else names
    return [section for path in paths for section in root.sections(path)]


def limit_workers(root: Section, most: int) -> None:
    for section in loader_sections(root, *SPLITS[:2]):
        section.cap(keys().workers.rpartition(".")[2], most)


def loader_settings(root: Section, split: str) -> dict[str, Any]:
    """A loader's arguments in MMDetection 2, from `data`, the split and `<split>_dataloader`."""
    data = root.child("data").values
    training = split == "train"
    settings = plain(data.get(f"{split}_dataloader") or {})
    if not isinstance(settings, dict):
        raise OdetError(
            f"It is {settings!r}, which is not a dictionary.",
            code="bad-config",
            where=f"data.{split}_dataloader",
            remedy="Write it like dict(samples_per_gpu=2).",
        )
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
        _require_count(settings[name], least, f"data.{name}")
    return settings


def load_in_main_process(root: Section) -> None:
    for section in (one for name in keys().data for one in root.sections(name)):
        section.set(keys().workers.rpartition(".")[2], 0)


def scale_learning_rate(root: Section, world_size: int) -> None:
    """Apply `auto_scale_lr` and switch it off, so that the saved config is not scaled again."""
    for scaling in root.sections("auto_scale_lr"):
        if not scaling.get("enable"):
            continue
        if not scaling.get("base_batch_size"):
            raise OdetError(
                "The learning rate cannot be scaled without the batch size that it was chosen for.",
                code="bad-config",
                where="auto_scale_lr.base_batch_size",
                remedy="Set it, or do not enable auto_scale_lr.",
            )
        images = world_size * batch_size(root)
        for optimizer in root.sections(keys().optimizer):
            optimizer.set("lr", images / scaling.get("base_batch_size") * optimizer.get("lr"))
        scaling.set("base_batch_size", images)
        scaling.set("enable", False)


def resume_holders(root: Section) -> list[Section]:
    """Where a `resume_from` may stand: at the top, or in a hook, as EMA hooks have it."""
    return [root, *root.sections("custom_hooks")]


def resume_source(root: Section) -> str | None:
    """The checkpoint that the config resumes from."""
    named = (section.get("resume_from") for section in resume_holders(root))
    return next(filter(None, named), None)


def experiment_settings(root: Section) -> dict[str, str]:
    """The model, data and schedule as text by dotted key, for comparing two runs."""
    shaping = {name: value for name, value in root.get(SECTION, {}).items() if name in SHAPING}
    names = (name for name in _EXPERIMENT if name in keys().top_level)
    settings = flatten({name: root.get(name) for name in names} | {SECTION: shaping})
    return {
        key: value_text(list(value) if isinstance(value, tuple) else value)
        for key, value in settings
        if value is not None and _NO_EFFECT_ON_TRAINING.isdisjoint(key.split("."))
    }


def differences(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """A line for each key in which two results of `experiment_settings` differ."""
    return [
        " ".join(f"{key}: {before.get(key, 'unset')} -> {after.get(key, 'unset')}".split())
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def default_work_dir(name: str) -> Path:
    return Path("work_dirs", name)


def saving_hooks(root: Section) -> list[Section]:
    names = dict.fromkeys((keys().checkpoint, keys().best))
    return [section for name in names for section in root.sections(name)]


@dataclass(frozen=True)
class CheckpointFiles:
    """Which files are a run's checkpoints: those with such names, directly in these folders."""

    folders: frozenset[Path]
    names: re.Pattern[str]

    @classmethod
    def of(cls, run_folder: Path, root: Section) -> Self:
        hooks = saving_hooks(root)
        # MMCV adds the run folder's name to an `out_dir`. If the run folder is a link, its local
        # mirror has the name of the link's target.
        run_names = {run_folder.absolute().name, run_folder.resolve().name}
        out_dirs = filter(None, (hook.get("out_dir") for hook in hooks))
        folders = {run_folder, *(Path(out_dir, name) for out_dir in out_dirs for name in run_names)}
        templates = filter(None, (hook.get("filename_tmpl") for hook in hooks))
        own = (r"\d+".join(map(re.escape, re.split(r"\{.*?\}", text))) for text in templates)
        return cls(frozenset(folders), re.compile("|".join((_USUAL_NAMES, *own))))

    def found(self) -> set[Path]:
        return {
            file
            for folder in self.folders
            if folder.is_dir()
            for file in folder.iterdir()
            if self.names.fullmatch(file.name)
        }


def output_folders(root: Section) -> Iterator[tuple[Section, str]]:
    """Each setting that gives checkpoints or TensorBoard's events a folder of their own."""
    settings = [(hook, "out_dir") for hook in saving_hooks(root)]
    services = root.sections(keys().services)
    settings += [(service, name) for service in services for name in ("log_dir", "save_dir")]
    return ((hook, name) for hook, name in settings if "://" not in str(hook.get(name, "://")))
