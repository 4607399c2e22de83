"""What each debug flag does to a config, and where a run with cut data may write."""

import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from odet.config.budgets import budgets_of
from odet.config.extras import SECTION
from odet.config.keys import SPLITS, keys
from odet.config.sections import Section, plain
from odet.config.settings import loader_sections
from odet.config.splits import locations, sources, transforms
from odet.engine.norms import synchronised_norms, unsynchronise
from odet.flags import FLAG_NAMES, flags_on, set_default
from odet.framework import framework

# A run with one of these does not train on the experiment's data.
DATA_CUTTING_FLAGS = ("TRAIN_WITH_VAL_DATASET", "LESS_DATA", "LESS_BBOXES")

SMALL_BATCH = 2
_SAMPLED_REGIONS = 16
_CANDIDATES = 100
_PROPOSALS = 16

# Settings of hooks that send files somewhere other than the run folder.
_OUTPUT_SETTINGS = (
    *("out_dir", "log_dir", "save_dir", "tmpdir", "collect_dir", "json_trace_path"),
    *("jsonfile_prefix", "outfile_prefix", "out_file_path"),
)


def set_debug_defaults(*, debug: bool, on_gpu: bool) -> None:
    if not on_gpu:
        for name in set(FLAG_NAMES) - {"CUSTOM"}:
            set_default(name, True)
    elif debug:
        set_default("LESS_DATA", True)


def apply_flags(root: Section, but: Container[str] = ()) -> None:
    """Change a config as the flags that are on ask."""
    for name in flags_on():
        if name in _EFFECTS and name not in but:
            _EFFECTS[name](root)


def has_cut_data() -> bool:
    return not set(flags_on()).isdisjoint(DATA_CUTTING_FLAGS)


def train_with_val_dataset(root: Section) -> None:
    validation = sources(root, "val")
    for source in sources(root, "train") if validation else []:
        wanted = locations(validation_partner(source, validation))
        for name in locations(source).keys() - wanted.keys():
            source.drop(name)
        for name, value in wanted.items():
            source.set(name, plain(value))


def validation_partner(source: Section, validation: list[Section]) -> Section:
    """The validation source whose files a training source reads. Its own type is preferred."""
    alike = (other for other in validation if other.get("type") == source.get("type"))
    return next(alike, validation[0])


def less_data(root: Section) -> None:
    for extras in root.sections(SECTION):
        extras.drop("dataloader_drop_last")  # So few images may not fill one batch.
    for split in SPLITS:
        for source in sources(root, split):
            source.set("max_pictures", budgets_of(root).images)


def less_bboxes(root: Section) -> None:
    # Validation keeps all its boxes, or a correct detection would count as a false one.
    for source in sources(root, "train"):
        source.set("max_boxes", budgets_of(root).boxes)
    for step in transforms(root, "train") + transforms(root, "val"):
        if "num_max_proposals" in step.values:  # None takes them all.
            step.set(
                "num_max_proposals", min(step.get("num_max_proposals", _CANDIDATES), _CANDIDATES)
            )
    for section in model_settings(root, "train_cfg") + model_settings(root, "test_cfg"):
        section.cap("num", _SAMPLED_REGIONS)
        section.cap("nms_pre", _CANDIDATES)
        for name in ("max_per_img", "max_per_image", "max_num", "nms_post"):
            section.cap(name, _PROPOSALS)


def model_settings(root: Section, name: str) -> list[Section]:
    """Every section of `train_cfg` or `test_cfg`. Older configs have them beside the model."""
    owners = list(root.walk("model"))
    owners += [root] if keys().length != "train_cfg" else []  # MMEngine has its loops there.
    return [section for owner in owners for section in owner.walk(name)]


def cpu(root: Section) -> None:
    """Replace what needs a GPU: fp16, and every kind of SyncBN."""
    framework().without_fp16(root)
    for extras in root.sections(SECTION):
        chosen = extras.get("amp_dtype", extras.get("amp_loss_scale") and "fp16")
        if chosen == "fp16":
            extras.set("amp_dtype", "bf16")
            extras.drop("amp_loss_scale")
    local_norms(root)


def local_norms(root: Section) -> None:
    synchronised = list(synchronised_norms())
    for section in root.walk("model"):
        if section.get("type") in synchronised:
            section.record("type", "BN")
    unsynchronise()


def smaller_batch_size(root: Section, most: int = SMALL_BATCH) -> None:
    for section in loader_sections(root, "train"):
        if not section.get("sampler.source_ratio"):  # Such a batch must hold some of each source.
            section.cap(keys().batch_size.rpartition(".")[2], most)
        section.cap("imgs_per_gpu", most)


def frequent_eval(root: Section) -> None:
    for evaluation in root.sections(keys().evaluation_schedule):
        evaluation.set(keys().evaluation_interval, 1)
        evaluation.drop("dynamic_intervals")
        evaluation.drop(keys().evaluation_start)


_EFFECTS: dict[str, Callable[[Section], None]] = {
    "TRAIN_WITH_VAL_DATASET": train_with_val_dataset,
    "LESS_DATA": less_data,
    "LESS_BBOXES": less_bboxes,
    "CPU": cpu,
    "SMALLER_BATCH_SIZE": smaller_batch_size,
    "FREQUENT_EVAL": frequent_eval,
}


def confine_outputs(root: Section, folder: Path) -> None:
    """Redirect everything that the config's hooks write into `folder`."""
    root.values["work_dir"] = str(folder)
    named = keys()
    writers = (named.checkpoint, named.log, named.metrics(), named.services, "custom_hooks")
    for path in (*writers, "visualizer", "default_hooks.visualization"):
        for hook in root.sections(path):
            _confine(hook, folder)


def confine_runner(runner: Any, folder: Path) -> None:
    """The same for a runner that a script has built, perhaps with folders that no config names."""
    runner.work_dir = os.path.abspath(folder)  # noqa: PTH100 - as MMCV spells it
    Path(runner.work_dir).mkdir(parents=True, exist_ok=True)
    for hook in runner.hooks:
        for settings in (vars(hook), getattr(hook, "eval_kwargs", {})):
            _confine(Section(settings), folder)


def _confine(hook: Section, folder: Path) -> None:
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 - spelt as the runner will spell it
    for name in _OUTPUT_SETTINGS:
        if (target := hook.get(name)) and not Path(target).is_relative_to(folder):
            # To the framework's own hooks, `out_dir` equal to the work folder means no other place.
            inside = folder if name == "out_dir" else folder / Path(target).name
            hook.set(name, str(inside))
