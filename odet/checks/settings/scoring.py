"""Steps that belong to training, in the pipeline of a split that is scored."""

from collections.abc import Iterator
from functools import partial

from mmdet.datasets import DATASETS, PIPELINES, CustomDataset
from mmdet.datasets.pipelines import LoadAnnotations, MultiScaleFlipAug, RandomFlip, Resize

from odet.checks.settings.intervals import surely_evaluates
from odet.checks.settings.pipelines import (
    Pipeline,
    for_scored_splits,
    is_stock,
    mismatch,
    pipelines,
)
from odet.config.components import component_class
from odet.config.sections import Section, is_within, same
from odet.findings import Finding

_DRAWING = ("__getitem__", "prepare_test_img", "pre_pipeline")


def check_scored_pipelines(root: Section) -> list[Finding]:
    return for_scored_splits(root, partial(_check, root))


def _check(root: Section, scored: Pipeline) -> Iterator[Finding]:
    if _asks_for_annotations(scored):
        yield Finding(
            "training-pipeline",
            "error" if surely_evaluates(root) else "warning",
            scored.key,
            "It loads annotations, as a training pipeline does. A picture that is being scored "
            "comes without them, so the first evaluation would crash.",
            "Give it the test pipeline.",
        )
        return
    yield from _check_views(scored)
    trained = [step.values for one in pipelines(root, "train") for step in one.steps]
    for step in scored.steps:
        # The user's own step may draw only in training, unless it is set up just as it is there.
        is_known = is_stock(step) or any(same(step.values, other) for other in trained)
        if is_known and _is_random(step, scored):
            yield Finding(
                "random-scoring",
                "warning",
                step.key,
                f"{step.get('type')} changes pictures at random, so the scores would be wrong.",
                "Keep it to the training pipeline.",
            )


def _check_views(scored: Pipeline) -> Iterator[Finding]:
    """MultiScaleFlipAug only asks for a flip, and detections are flipped back in any case."""
    if not (scored.own_types or scored.of_kind(RandomFlip)):
        for step in (step for step in scored.of_kind(MultiScaleFlipAug) if step.get("flip")):
            message = "No step flips the picture, so half of the detections would be mirrored."
            yield mismatch(step.key_of("flip"), message, 'Add dict(type="RandomFlip") to it.')


def _asks_for_annotations(scored: Pipeline) -> bool:
    """Only where no code of the user's could have supplied them."""
    cls = component_class(scored.source.values, DATASETS)
    if any(getattr(cls, name, None) is not getattr(CustomDataset, name) for name in _DRAWING):
        return False
    for step in scored.of_kind(LoadAnnotations)[:1]:
        is_stock_so_far = all(map(is_stock, scored.steps[: scored.steps.index(step) + 1]))
        return is_stock_so_far and bool(step.get("with_bbox", True) or step.get("with_label", True))
    return False


def _is_random(step: Section, scored: Pipeline) -> bool:
    cls = component_class(step.values, PIPELINES)
    if cls is None or step.get("test_mode") or step.get("prob") == 0:
        return False
    # That wrapper chooses the size and the flip itself.
    is_steered = any(is_within(step.key, outer.key) for outer in scored.of_kind(MultiScaleFlipAug))
    if issubclass(cls, RandomFlip):
        return not is_steered and bool(step.get("flip_ratio"))
    if issubclass(cls, Resize):
        return not is_steered and bool(step.get("ratio_range"))
    methods = (method for base in cls.__mro__ for method in vars(base).values())
    return any("random" in getattr(getattr(m, "__code__", None), "co_names", ()) for m in methods)
