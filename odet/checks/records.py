"""What a rehearsal records of its run, for the checks of the later stages to judge."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from odet.diagnostics.findings import Finding

if TYPE_CHECKING:
    from odet.checks.model.measures import Measures
    from odet.checks.model.steps import Step


class Monitor:
    """Watches the run for a check that needs more than the records below hold.

    The rehearsal makes one of every subclass before the run starts. A check gets its own with
    `context.training.monitors[TheSubclass]`, which raises whatever the monitor has raised.
    """

    def __init__(self, runner: Any) -> None:
        self.runner, self.model = runner, runner.detector
        self.error: Exception | None = None

    def before_probe(self, batch: Mapping[str, Any], after_probe: ExitStack) -> None:
        """The model is about to make a forward pass on a hard batch."""

    def before_user_hook(self, hook: Any) -> None:
        pass

    def after_user_hook(self, hook: Any) -> None:
        pass

    def before_step(self) -> None:
        """All hooks have prepared a training step, which may be a dry one."""

    def after_step(self) -> None:
        pass

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """Keep a bug of the monitor's for its check to report, so that the run is not blamed."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error


SomeMonitor = TypeVar("SomeMonitor", bound=Monitor)


class Monitors:
    def __init__(self, runner: Any) -> None:
        self._monitors: dict[type, Any] = {}
        self._errors: dict[type, Exception] = {}
        for cls in Monitor.__subclasses__():
            try:
                self._monitors[cls] = cls(runner)
            except Exception as error:
                self._errors[cls] = error

    def __getitem__(self, cls: type[SomeMonitor]) -> SomeMonitor:
        if error := self._errors.get(cls) or self._monitors[cls].error:
            raise error
        return self._monitors[cls]

    def notify(self, event: str, *details: Any) -> None:
        for monitor in self._monitors.values():
            with monitor.keeping_errors():
                getattr(monitor, event)(*details)

    @contextmanager
    def around_probe(self, batch: Mapping[str, Any]) -> Iterator[None]:
        with ExitStack() as after_probe:
            self.notify("before_probe", batch, after_probe)
            yield

    @contextmanager
    def around_user_hook(self, hook: Any) -> Iterator[None]:
        self.notify("before_user_hook", hook)
        try:
            yield
        finally:
            self.notify("after_user_hook", hook)


@dataclass
class ModelRecord:
    """The losses and gradients of the model's real passes."""

    trainable_when_built: frozenset[str]
    measures: "Measures"
    """Of the first hard batch."""
    probes: list["Step"] = field(default_factory=list)
    """The passes on hard batches, all of which met the model as the first step did."""
    steps: list["Step"] = field(default_factory=list)
    """The real steps of the schedule."""
    image_shape: tuple[int, ...] | None = None
    """The channels, height and width of a batch that the model has taken."""
    has_crashed: bool = False
    """Whether a hard batch that the real run will meet has crashed."""
    crash_without_boxes: Finding | None = None
    may_meet_no_boxes: bool = False
    """Whether the pipeline may give the kind of batch that `crash_without_boxes` is about."""

    @property
    def with_gradients(self) -> list["Step"]:
        return [step for step in self.probes + self.steps if step.gradients]


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    model: ModelRecord
    monitors: Monitors
    learning_rates: dict[int, float]
    """At each step that was visited."""
    hook_stages_seen: set[str]
    metrics: dict[str, Any]
    """Of the last evaluation. Empty if there was none."""
    unseen_by_workers: set[str]
    """What hooks changed in the data while the real run's loader workers would have lived on."""
    saved_files: set[Path]
    losses_at_real_size: Callable[[], dict[str, float] | None] = dict
    """It takes a step. It gives nothing if no image was shrunk, and None if it cannot tell."""

    @property
    def has_finished(self) -> bool:
        return "after_run" in self.hook_stages_seen


@dataclass(frozen=True)
class EvaluationRecord:
    dataset: Any
    """The validation split, whole if it could be built."""
    result: Any
    """What the model gave for one image, which shows the form of its results."""


@dataclass(frozen=True)
class StatePart:
    """A summary of one owner's state: the weights, the optimizer, or a hook or module."""

    values: dict[str, Any]
    place: str | None = None
    """For the user's hook or module, the file and line of its class."""
    is_module: bool = False


StateSummary = dict[str, StatePart]


@dataclass
class ResumeRecord:
    saved_state: StateSummary
    learning_rates: dict[int, float]
    resumed_state: StateSummary = field(default_factory=dict)
    resumed_learning_rates: dict[int, float] = field(default_factory=dict)
    crash: Finding | None = None
    """The first crash that only the resumed run had."""
    crashed_on_last_checkpoint: bool = False


ASSIGNER = "the assigner"
"""The owner of the memory that matching boxes to anchors takes."""


@dataclass(kw_only=True)
class MemoryRecord:
    """What steps at the full size would allocate on a GPU. Each count is of bytes, by owner."""

    batch_size: int
    image_size: tuple[int, ...]
    boxes: int
    training_peaks: dict[int, dict[str, Counter[str]]] = field(default_factory=dict)
    """For two batch sizes, the peak while each owner ran."""
    evaluation_peak: Counter[str] = field(default_factory=Counter)
    """Between two epochs, when the gradients and the optimizer's state are there too."""
    test_peak: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    """Of half precision."""
    has_finite_loss: bool = True

    def add_to_training(self, owner: str, size: int) -> None:
        peaks = [peak for step in self.training_peaks.values() for peak in step.values()]
        for peak in filter(None, (*peaks, self.evaluation_peak)):
            peak[owner] += size

    def peak(self, batch_size: int | None = None) -> Counter[str]:
        """Each owner's peak grows in a straight line with the batch, but each at its own rate."""
        (few, of_few), (many, of_many) = sorted(self.training_peaks.items())
        share = ((batch_size or self.batch_size) - few) / (many - few)
        peaks = [self.evaluation_peak]
        for running in sorted(of_few.keys() & of_many.keys()):
            low, high = of_few[running], of_many[running]
            sizes = {one: round(low[one] + share * (high[one] - low[one])) for one in low | high}
            peaks.append(Counter(sizes))
        return max(peaks, key=Counter.total)


@dataclass(frozen=True)
class ClassTransfer:
    """How the classes of `load_from` were carried over to a run that has other ones."""

    old: tuple[str, ...]
    new: tuple[str, ...]
    matches: dict[int, int]
    """For each new label whose name the checkpoint has, the label there."""
    renamed: dict[int, int]
    """The same for the labels that changed nothing but their name, among as many classes."""
    tensors: tuple[str, ...] = ()
    """The names of those whose rows were carried over."""
    obstacle: str = ""
    """The error, if the model could not be built with another number of classes."""
