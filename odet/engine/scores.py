"""What one evaluation found."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from odet.compat.class_scores import ClassScores
from odet.findings import OdetError, did_you_mean


@dataclass(frozen=True)
class Scores:
    values: dict[str, float] = field(default_factory=dict)
    metric: str | None = None
    """The one that ranks checkpoints. COCO scoring gives none if nothing was detected."""
    by_class: ClassScores = field(default_factory=dict)

    @property
    def main(self) -> float | None:
        return self.values[self.metric] if self.metric else None


def numeric_scores(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}


def require_score(name: str, scores: dict[str, float], key: str) -> None:
    if name not in scores:
        raise OdetError(
            f"The evaluation gives no score named {name!r}.",
            code="unknown-metric",
            where=key,
            remedy=did_you_mean(name, scores, f"It gives {', '.join(scores)}."),
        )
