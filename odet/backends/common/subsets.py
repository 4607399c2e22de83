"""The keys with which a rehearsal and the debug flags ask a dataset for less."""

from collections.abc import Callable
from functools import partial
from typing import Any

from odet.config.components import role_class
from odet.config.keys import keys
from odet.diagnostics.findings import OdetError
from odet.framework import framework
from odet.project.generation import generation

REJECTIONS_IN_A_ROW = 300
_IMAGES_SEARCHED = 200


def build_subset(
    stock_build: Callable[..., Any],
    keep_few_boxes: Callable[[Any, int], None],
    cfg: Any,
    registry: Any,
    default_args: Any = None,
) -> Any:
    """Build any dataset, honouring `max_pictures`, `max_boxes` and `read_as`."""
    if not (isinstance(cfg, dict) and cfg.keys() & {"max_pictures", "max_boxes", "read_as"}):
        return stock_build(cfg, registry, default_args)
    cfg = dict(cfg)
    max_images, max_boxes = cfg.pop("max_pictures", None), cfg.pop("max_boxes", None)
    if reader := cfg.pop("read_as", None):
        named, kind = framework().registry("dataset").get, cfg["type"]
        cfg["type"] = _reading_as(named(reader), named(kind) if isinstance(kind, str) else kind)
    dataset = stock_build(cfg, registry, default_args)
    if max_images is not None:
        keep_few_images(dataset, max_images)
    if max_boxes is not None:
        keep_few_boxes(dataset, max_boxes)
    return dataset


def _reading_as(base: Any, cls: Any) -> Callable[..., Any]:
    """A builder of `cls` with `base`'s reader. A new subclass could not be pickled."""

    def build(**settings: Any) -> Any:
        dataset, name = cls.__new__(cls), framework().READING_METHODS[0]
        setattr(dataset, name, partial(getattr(base, name), dataset))
        dataset.__init__(**settings)
        return dataset

    return build


def keep_few_images(dataset: Any, count: int) -> None:
    """Keep `count` of the first images, preferring those with boxes."""
    if not (hasattr(dataset, "data_infos") or hasattr(dataset, "get_subset_")):
        base = role_class("annotated dataset")
        listing = "data_infos" if generation() == 2 else "data_list"
        raise OdetError(
            f"LESS_DATA cannot cut a dataset that does not list its images in `{listing}`.",
            code="cannot-cut-data",
            where=type(dataset).__name__,
            remedy=f"Derive the class from {base.__name__}, or set LESS_DATA=0 and LESS_BBOXES=0.",
        )
    total = len(getattr(dataset, "data_infos", dataset))
    candidates = range(min(total, max(count, _IMAGES_SEARCHED)))
    kept = sorted(candidates, key=partial(_is_empty, dataset))[:count]
    framework().keep_images(dataset, sorted(kept))
    framework().limit_redraws(dataset)


def _is_empty(dataset: Any, index: int) -> bool:
    try:
        return len(framework().annotation_of(dataset, index)["bboxes"]) == 0
    except KeyError:  # A test split may have no annotations at all.
        return True


class LimitedRejections:
    """Takes the place of the method with which a dataset prepares a sample."""

    def __init__(self, dataset: Any, method: str) -> None:
        self._dataset, self._method = dataset, method
        self._in_a_row = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sample = getattr(type(self._dataset), self._method)(self._dataset, *args, **kwargs)
        self._in_a_row = 0 if sample is not None else self._in_a_row + 1
        if self._in_a_row >= REJECTIONS_IN_A_ROW:
            raise OdetError(
                f"The pipeline rejected {self._in_a_row} samples in a row.",
                code="empty-split",
                where=keys().dataset("train"),
                remedy="Loosen the filter or crop that leaves no box.",
            )
        return sample
