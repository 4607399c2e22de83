"""What the training and the validation pipeline really do, where the config does not tell."""

from collections.abc import Iterator

from odet.checks.samples.trial import Trial
from odet.checks.samples.view import View
from odet.findings import Finding

_PIXEL_RATIO = 8


def compare_pipelines(train: Trial, val: Trial) -> Iterator[Finding]:
    remedy = "Prepare pictures alike in both."
    one, other = _reach(train), _reach(val)
    if min(one, other) > 0 and max(one / other, other / one) > _PIXEL_RATIO:
        message = f"Pixels reach {one:.3g} in training, but {other:.3g} in validation."
        yield Finding("pipeline-mismatch", "warning", "data.val.pipeline", message, remedy)
        return
    for trial, counterpart, lacking in ((train, val, "validation"), (val, train, "training")):
        there = {watched.name for watched in counterpart.effects}
        for watched, effect in trial.effects.items():
            if effect == "steady" and watched.name not in there:
                message = f"{watched.name} changes every picture's colours, but not in {lacking}."
                yield Finding("pipeline-mismatch", "warning", watched.key, message, remedy)
            elif effect == "random" and trial is val:
                message = f"{watched.name} is random, so scores would be too."
                yield Finding("random-scoring", "warning", watched.key, message, "Take it out.")


def _reach(trial: Trial) -> float:
    pictures = (View.of(sample).thinned for _, sample in trial.samples)
    return max((float(abs(pixels).max()) for pixels in pictures if pixels.size), default=0)
