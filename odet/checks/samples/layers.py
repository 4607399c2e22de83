"""Find one's way through built data sets and their wrappers."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from odet.config.sections import Section


def locate(dataset: Any, index: int) -> tuple[Any, int]:
    """The source that an index leads to, and the index there."""
    if sizes := getattr(dataset, "cumulative_sizes", None):
        part = bisect_right(sizes, index)
        return locate(dataset.datasets[part], index - [0, *sizes][part])
    if not hasattr(dataset, "dataset"):
        return dataset, index
    repeats = getattr(dataset, "repeat_indices", None)
    return locate(dataset.dataset, repeats[index] if repeats else index % len(dataset.dataset))


def picture_file(dataset: Any, index: int) -> str:
    source, inner = locate(dataset, index)
    try:
        return os.path.join(source.img_prefix or "", source.data_infos[inner]["filename"])  # noqa: PTH118 - may be a URL
    except (AttributeError, LookupError, TypeError):
        return f"sample {index}"


def with_pipelines(sections: list[Section], dataset: Any) -> Iterator[tuple[Section, Any]]:
    """Each data set that has a pipeline, with its part of the config. Inner ones come first."""
    if len(sections) > 1:
        for part, built in zip(sections, getattr(dataset, "datasets", ()), strict=False):
            yield from with_pipelines([part], built)
        return
    for section in sections:
        if hasattr(dataset, "dataset"):
            yield from with_pipelines(section.sections("dataset"), dataset.dataset)
        for number, built in enumerate(getattr(dataset, "datasets", ())):
            # Without `datasets`, it is one source with a list of annotation files.
            parts = section.sections("datasets")[number : number + 1]
            yield from with_pipelines(parts or [section], built)
        if hasattr(dataset, "pipeline"):
            yield section, dataset
