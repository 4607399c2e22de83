"""What `odet test` is asked to do, and what it returns. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from odet.data.names import Role
from odet.diagnostics.findings import UsageError
from odet.inference.requests import DEFAULT_THRESHOLD, DetectionSettings

SPLITS = get_args(Role)

ByClass = dict[str, dict[str, float | None]]
"""For each class, its figures by name."""


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """The flags of `odet test`."""

    split: str = "test"
    settings: DetectionSettings = field(default_factory=DetectionSettings)
    metrics: list[str] | None = None
    eval_options: Mapping[str, Any] = field(default_factory=dict)
    format_only: bool = False
    pickle_file: Path | None = None
    show: bool = False
    wait_time: float | None = None
    show_dir: Path | None = None
    show_score_thr: float = DEFAULT_THRESHOLD
    tta: bool = False
    fuse_bn: bool = False
    exchange_folder: str | None = None
    """The shared folder through which ranks gather their results. None means collectives."""

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            remedy = f"Choose from {', '.join(SPLITS)}."
            raise UsageError(f"There is no split {self.split!r}.", where="split", remedy=remedy)
        if self.wait_time is not None and not self.show:
            message, remedy = "It is for the window of --show.", "Add --show, or leave it out."
            raise UsageError(message, where="--wait-time", remedy=remedy)

    @property
    def wants_metrics(self) -> bool:
        """The results are also evaluated if nothing else is asked for."""
        others = self.format_only or self.pickle_file or self.show or self.show_dir
        return bool(self.metrics) or not others


@dataclass(frozen=True)
class Evaluation:
    """What `odet.test` has found."""

    metrics: dict[str, float] = field(default_factory=dict)
    classes: ByClass = field(default_factory=dict)
    page: Path | None = None
    """The page of errors, if a folder was given for it."""
