"""MMDetection 3 has a config say some things in several places. Check that those agree."""

import filecmp
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from odet.checks.context import Context
from odet.config import splits
from odet.config.keys import keys
from odet.config.sections import Section
from odet.diagnostics.findings import Finding, Severity, require_metric
from odet.diagnostics.registry import Code, register_check
from odet.project.generation import generation


@register_check(
    stage="config",
    codes={
        "misplaced-classes/name": Code(
            "`metainfo` has the class names under a key that nothing reads, so the dataset keeps "
            "its own. This is an error.",
            example='`metainfo=dict(CLASSES=("cat", "dog"))`',
            fix="Write `classes` in lower case.",
        ),
        "misplaced-classes/wrapper": Code(
            "`metainfo` is given to a wrapper, and not to the dataset in it. This is an error.",
            example="`metainfo` beside the `times` of a `RepeatDataset`.",
            fix="Move it into the wrapper's `dataset`.",
        ),
        "misplaced-classes/split": Code(
            "One split has `metainfo`, and another keeps the classes of its dataset type.",
            example="`metainfo` in `train_dataloader`, but not in `val_dataloader`.",
            fix="Give every split the same `metainfo`.",
        ),
    },
)
def check_metainfo(context: Context) -> Iterator[Finding]:
    if generation() == 2:
        return
    root, in_use = context.config, splits.used_splits(context.cfg)
    for split in in_use:
        for dataset in splits.datasets(root, split):
            yield from _check_place_of_classes(dataset)
    used = [one for split in in_use for one in splits.sources(root, split)]
    for named in [source for source in used if source.get(keys().classes)][:1]:
        for source in used:
            if source.get("type") == named.get("type") and not source.get("metainfo"):
                yield Finding(
                    "misplaced-classes/split",
                    "warning",
                    source.key_of("metainfo"),
                    f"{named.key} names its classes, but this dataset does not, so it has those "
                    f"of {source.get('type')}.",
                    "Give it the same metainfo.",
                )


def _check_place_of_classes(dataset: Section) -> Iterator[Finding]:
    about, inner = dataset.child("metainfo"), splits.wrapped(dataset)
    if inner and about.values and not any(one.get("metainfo") for one in inner):
        message = f"{dataset.get('type')} is a wrapper, which takes its classes from its dataset."
        remedy = f"Move it to {inner[0].key_of('metainfo')}."
        yield Finding("misplaced-classes/wrapper", "error", about.key, message, remedy)
    elif "classes" not in about.values:
        for name in (one for one in about.values if str(one).lower().startswith("class")):
            message = f"Nothing reads it, so the dataset has the classes of {dataset.get('type')}."
            remedy = "Name it `classes`, in lower case."
            yield Finding("misplaced-classes/name", "error", about.key_of(name), message, remedy)


@register_check(
    stage="config",
    codes={
        "wrong-evaluator/file": Code(
            "The evaluator reads another annotation file than its loader, so detections are "
            "compared with the boxes of other images. It is an error, or a warning for testing.",
            example="`val_dataloader` has a new `ann_file`, and `val_evaluator` inherits COCO's.",
            fix="Give the evaluator the same file. Its path must include the `data_root`.",
        ),
        "wrong-evaluator/no-metric": Code(
            "The validation evaluator only writes result files, and gives no metric.",
            example="`format_only=True` in `val_evaluator`.",
            fix="Set it in `test_evaluator` alone.",
        ),
    },
)
def check_evaluators(context: Context) -> Iterator[Finding]:
    root = context.config
    if generation() == 2:
        return
    if splits.is_evaluated(root):
        yield from _check_files(root, "val", "error")
        metrics = splits.metrics(root)
        if metrics and all(metric.get("format_only") for metric in metrics):
            where, remedy = metrics[0].key_of("format_only"), "Set it in test_evaluator alone."
            message = "With it, every validation writes its detections and gives no metric."
            yield Finding("wrong-evaluator/no-metric", "warning", where, message, remedy)
    tested = splits.sources(root, "test")
    if any(context.origins.is_users(source.key_of("ann_file")) for source in tested):
        yield from _check_files(root, "test", "warning")


def _check_files(root: Section, split: str, severity: Severity) -> Iterator[Finding]:
    """One metric that agrees is enough: panoptic data has a second file for its boxes."""
    metrics = [one for one in splits.metrics(root, split) if isinstance(one.get("ann_file"), str)]
    sources = [one for one in splits.sources(root, split) if isinstance(one.get("ann_file"), str)]
    loaded = [splits.path_in(source, "ann_file") for source in sources]
    pairs = [(Path(metric.get("ann_file")), file) for metric in metrics for file in loaded]
    if not pairs or any(_is_same_file(*pair) for pair in pairs):
        return
    evaluated, file = pairs[0]
    # Another file of the same images may be meant, such as a whole of which the loader has a part.
    is_meant = evaluated.is_file() or len(loaded) > 1 or evaluated.suffix != file.suffix
    yield Finding(
        "wrong-evaluator/file",
        "warning" if is_meant else severity,
        metrics[0].key_of("ann_file"),
        f"The evaluator reads {evaluated}, but {sources[0].key} reads {file}.",
        f"Set it to {file.as_posix()!r}.",
    )


def _is_same_file(one: Path, other: Path) -> bool:
    if os.path.realpath(one) == os.path.realpath(other):
        return True
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


@register_check(
    stage="config",
    codes={
        "wrong-sampler/endless": Code(
            "A loop that goes through its loader once has a sampler that never ends. odet ends the "
            "pass, but MMEngine's own runner would not.",
            example="An inherited `InfiniteSampler`, after a change to `EpochBasedTrainLoop`.",
            fix="Use `DefaultSampler`.",
        ),
        "wrong-sampler/drops-images": Code(
            "A loader for evaluation drops its last batch, whose objects then count as missed.",
            example="`drop_last=True` in `val_dataloader`.",
            fix="Set `drop_last=False`.",
        ),
    },
)
def check_samplers(context: Context) -> Iterator[Finding]:
    if generation() == 2:
        return
    root = context.config
    for split in ("train", "val") if splits.is_evaluated(root) else ("train",):
        loader, is_training = root.child(f"{split}_dataloader"), split == "train"
        ends = not is_training or root.get("train_cfg.max_epochs")
        if ends and loader.get("sampler.type") == "InfiniteSampler":
            message = "It never ends, so neither would an epoch under MMEngine's own runner."
            where, remedy = loader.key_of("sampler.type"), "Use DefaultSampler."
            yield Finding("wrong-sampler/endless", "warning", where, message, remedy)
        if not is_training and loader.get("drop_last") and loader.number("batch_size", 1) > 1:
            message = "The images of the last batch are not evaluated, unless it is full."
            where, remedy = loader.key_of("drop_last"), "Set it to False."
            yield Finding("wrong-sampler/drops-images", "warning", where, message, remedy)


@register_check(
    stage="config",
    codes={
        "pipeline-mismatch/switch": Code(
            "You changed the size of the training images, but a hook switches to an inherited "
            "pipeline of another size for the last epochs.",
            example="RTMDet at 320 pixels, whose `PipelineSwitchHook` still has 640.",
            fix="List the hooks again in `custom_hooks`, with a `switch_pipeline` of your size.",
        )
    },
)
def check_switched_pipelines(context: Context) -> Iterator[Finding]:
    before = _final_side(splits.transforms(context.config, "train"))
    is_users = context.origins.is_users
    for hook in context.config.sections("custom_hooks"):
        key, after = hook.key_of("switch_pipeline"), _final_side(hook.walk("switch_pipeline"))
        is_left_over = is_users(f"{keys().dataset('train')}.pipeline") and not is_users(key)
        if before and after and before != after and is_left_over:
            message = f"Training images have {before:g} pixels, and {after:g} after the switch."
            remedy = "List the hooks again in custom_hooks, with a pipeline of your size."
            yield Finding("pipeline-mismatch/switch", "warning", key, message, remedy)


def _final_side(steps: Iterable[Section]) -> float | None:
    """The longer side that the last step with a size gives to an image."""
    sides = [splits.numbers_in(step.get("size")) or splits.sizes_of(step) for step in steps]
    return max(next(filter(None, reversed(sides)), []), default=None)


@register_check(stage="evaluate", codes={})
def check_monitored_metrics(context: Context) -> None:
    """MMEngine's early stopping only logs a metric that it lacks, and then never stops."""
    metrics = getattr(context.runner.evaluation_hook, "latest_metrics", None)
    for hook in (one for key in keys().hooks for one in context.config.walk(key)):
        if metrics and hook.get("type") == "EarlyStoppingHook":
            require_metric(hook.get("monitor"), metrics, hook.key_of("monitor"))
