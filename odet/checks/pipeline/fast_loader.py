"""Check that the fast loader, if it is asked for, can run the config's pipelines."""

from collections.abc import Iterable, Iterator
from typing import Any

from odet.checks.context import Context
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.framework import framework


@register_check(
    stage="pipeline",
    codes={
        "slow-pipeline": Code(
            "The fast loader cannot run a pipeline, which therefore runs as it would without it.",
            example="`--fast-loader` with `RandomCrop` in the training pipeline.",
            fix="Nothing need change. Only plain pipelines get faster.",
        )
    },
)
def check_fast_loader(context: Context) -> Iterator[Finding]:
    return slow_pipelines(context.config, context.datasets.by_split())


def slow_pipelines(root: Section, splits: Iterable[tuple[str, Any]]) -> Iterator[Finding]:
    """Call this before the fast loader has replaced any transform."""
    if not extras_of(root).fast_loader:
        return
    for split, dataset in dict(splits).items():
        if obstacle := framework().fast_loader_obstacle(dataset):
            yield Finding(
                "slow-pipeline",
                "note",
                keys().dataset(split),
                f"The fast loader cannot take this pipeline, which runs as before: {obstacle}.",
                "It takes MMDetection's LoadImageFromFile, Resize, RandomFlip, Normalize and Pad, "
                "in that order.",
            )
