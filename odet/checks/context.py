"""What a check can see."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from odet.config.origins import Origins
from odet.config.sections import Section
from odet.diagnostics.findings import Finding, Severity
from odet.framework import Config

if TYPE_CHECKING:
    from odet.checks.data.report import DataReport
    from odet.checks.pipeline.sampling import PipelineRecord
    from odet.checks.records import EvaluationRecord, MemoryRecord, ResumeRecord, TrainingRecord
    from odet.data.built_datasets import Datasets, Draws
    from odet.storage.checkpoints import Checkpoint


def _raise(error: Exception, circumstances: str, draws: "Draws | None") -> None:
    raise error


@dataclass(eq=False, repr=False)
class Context:
    """The one argument of every check. Each stage adds to it, and keeps what earlier ones added.

    docs/custom-checks.md lists the attributes that are public. The others may change.
    """

    cfg: Config
    """The config as it was written: a copy that no debug flag and no shrinking has touched."""
    origins: Origins = field(default_factory=Origins)
    run_folder: Path = Path()
    world_size: int | None = None
    """The number of devices of the real run, or None if nobody has stated it."""
    is_rehearsal: bool = False
    runs_script: bool = False
    """Whether the project's own script builds the run, and so may read any setting."""
    findings: list[Finding] = field(default_factory=list)
    """What has been found so far, including what `ignore_findings` silences."""
    not_tested: Callable[[str], None] = lambda line: None
    """Call it to add a line to the report's list of what was not tested."""
    on_crash: Callable[[Exception, str, "Draws | None"], None] = _raise
    crash_of_experiment: Exception | None = None
    """The crash that `on_crash` has raised again, because it ends the run."""

    # From the `data` stage on.
    data: "DataReport" = field(init=False)

    # From the `pipeline` stage on.
    datasets: "Datasets" = field(init=False)
    """The datasets as the real run builds them, at full size."""
    steps_per_epoch: int | None = None
    """None if it is not known, which includes a rehearsal without the training data."""
    pipelines: "PipelineRecord" = field(init=False)
    """What the pipelines did to many samples. Only a rehearsal has it."""

    # From the `build` stage on.
    runner: Any = field(init=False)
    running_config: Section = field(init=False)
    """The config that the model was built from. A rehearsal has shrunk it."""
    resumed_from: "Checkpoint | None" = None
    """The checkpoint that `resume_from` names."""

    # Each from the stage of its name on. A real run has only the `checkpoint` stage of these.
    training: "TrainingRecord" = field(init=False)
    evaluation: "EvaluationRecord" = field(init=False)
    checkpoint_bytes: int = field(init=False)
    resuming: "ResumeRecord" = field(init=False)
    memory: "MemoryRecord" = field(init=False)
    card_gb: float | None = None
    """The memory of the real run's GPU, if the user has stated it."""

    @property
    def config(self) -> Section:
        """`cfg` in the form that odet's own code walks."""
        return Section.of(self.cfg)

    @property
    def model(self) -> Any:
        """The detector, without any wrapper."""
        return self.runner.detector

    def on_several_devices(self) -> tuple[Severity, str]:
        """How serious a fault is that shows only on several devices, and a sentence on why."""
        if self.world_size is None:
            return "note", "One device is assumed; --world-size states the real number."
        if self.world_size == 1:
            return "warning", "One device is not affected."
        return "error", f"The run has {self.world_size} devices."

    def add(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)

    @contextmanager
    def running_experiment(self, circumstances: str = "") -> Iterator[None]:
        """Report a crash inside as a fault of the experiment, and not of the check."""
        try:
            yield
        except Exception as error:
            self.crash_of_experiment = error
            self.on_crash(error, circumstances, None)
            self.crash_of_experiment = None
