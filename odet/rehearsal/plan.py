"""Which steps of the real schedule a rehearsal takes."""

from dataclasses import dataclass

from odet.config.sections import Section
from odet.config.settings import runner_settings


@dataclass(frozen=True)
class Plan:
    """Steps count from 0 through the whole real run."""

    steps_per_epoch: int
    total_steps: int
    epochs: int | None
    """None for an iteration-based run."""
    before_resume: tuple[int, ...]
    after_resume: tuple[int, ...]

    @property
    def steps(self) -> tuple[int, ...]:
        return self.before_resume + self.after_resume

    @property
    def resumes_between_epochs(self) -> bool:
        return self.epochs is not None and self.epochs > 1


def make_plan(root: Section, steps_per_epoch: int) -> Plan:
    """The first and last step of the first and last epoch, and the first step that is logged."""
    runner = runner_settings(root)
    epochs = runner.get("max_epochs")
    first_round = steps_per_epoch if epochs else runner["max_iters"]
    total = first_round * (epochs or 1)
    logged = root.get("log_config", {}).get("interval", 1)
    opening = sorted({0, min(max(logged, 1), first_round) - 1, first_round - 1})
    if total > first_round:
        before, after = opening, sorted({total - steps_per_epoch, total - 1})
    else:
        cut = max(len(opening) - 1, 1)
        before, after = opening[:cut], opening[cut:]
    return Plan(steps_per_epoch, total, epochs, tuple(before), tuple(after))
