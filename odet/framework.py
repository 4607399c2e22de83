"""The seam between odet and the detection framework.

Checks, reports, storage and the config code import neither MMCV nor MMDetection. What they need
of either, they ask of `framework()`, which a module in `odet.backends` implements.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

Config: TypeAlias = Any
"""The framework's own config object."""

RegistryName = Literal[
    "model", "dataset", "transform", "hook", "optimizer", "runner", "assigner", "sampler", "coder"
]

ComponentRole = Literal[
    # Transforms.
    "image loader",
    "annotation loader",
    "normalize",
    "resize",
    "pad",
    "flip",
    "crop",
    "box filter",
    "colour jitter",
    "image mixing",
    "formatting",
    "test-time augmentation",
    "albumentations",
    "collecting",
    # Datasets.
    "annotated dataset",
    "coco dataset",
    "voc dataset",
    "panoptic dataset",
    "open images dataset",
    "folder dataset",
    # Hooks.
    "hook",
    "checkpoint hook",
    "evaluation hook",
    "ema hook",
    "constant ema hook",
    "class count hook",
    "tensorboard hook",
    # Parts of a model.
    "class head",
    "iou loss",
    "logit loss",
    "model wrapper",
]
"""What a component does, in words that hold for any generation of the framework."""


@dataclass(frozen=True)
class ParsedFile:
    """One config file as the framework read it. Its values include what it inherits."""

    path: Path
    values: dict[str, Any]
    bases: list["ParsedFile"]


class Framework(Protocol):
    PACKAGES: tuple[str, ...]
    """The import names of the framework's own packages."""

    INITIALISES_WHEN_BUILT: bool
    """Whether a model's constructor initialises it, so that `init_weights` is never called."""

    # Configs.

    def read_config(self, path: Path) -> tuple[Config, ParsedFile]:
        """Read a config file with its bases, and import none of its `custom_imports`."""

    def make_config(self, values: dict[str, Any], file: str | None, text: str) -> Config: ...

    def parse_assignment(self, assignment: str) -> dict[str, Any]:
        """Parse one `KEY=VALUE` of the command line. Raises ValueError if that is not possible."""

    # Components.

    def registry(self, name: RegistryName) -> Any:
        """An object whose `get` gives the class behind a `type`, or None."""

    def registered_classes(self) -> list[tuple[str, Mapping[str, Any]]]:
        """The name and the content of every registry, the user's own included."""

    def role(self, role: ComponentRole) -> tuple[RegistryName, tuple[type, ...]]:
        """The framework's classes that have a role, and the registry that holds them."""

    def replaced_functions(self) -> list[Any]:
        """The framework's functions whose work odet does itself, and so never calls."""

    # Datasets and samples.

    def build_source(self, settings: Mapping[str, Any], *, test_mode: bool) -> Any:
        """Build one dataset by itself, to read its annotations."""

    def configured_names(self, dataset: Any) -> tuple[str, ...]:
        """The class names that a built dataset was given."""

    def known_labels(self, dataset: Any) -> tuple[str, ...]:
        """The class names that its annotation files have, in the order of their labels."""

    def label_names(self, dataset: Any) -> tuple[str, ...]:
        """The name of every label that the model has an output for."""

    def keep_images(self, dataset: Any, kept: list[int]) -> None:
        """Cut a dataset down, in place, to the images with these indices."""

    def unwrap(self, value: Any) -> Any:
        """A value of a sample, without the container that the framework batches it in."""

    def collate(self, samples: list[Any]) -> Any:
        """Make one batch of some samples."""

    def fast_loader_obstacle(self, dataset: Any) -> str | None:
        """Why the fast loader cannot run this dataset's pipeline, or None if it can."""

    # Models.

    def bare_detector(self, cfg: Config) -> Any:
        """Build the config's model, without initialising its weights."""

    def load_checkpoint(self, name: str) -> Any:
        """Read a checkpoint from a file or an address. A file's tensors are read when used."""

    def read_initial_weights(self, name: str) -> Any:
        """The `Checkpoint` that `load_from` names, converted if it is another library's."""

    def detect(self, model: Any, batch: Mapping[str, Any], *, rescale: bool) -> list[Any]:
        """Run a model on one test batch, and return one result for each image."""

    def predict(self, model: Any, loader: Any) -> list[Any]:
        """Run the wrapped model over a loader, and return one result for each image."""

    def evaluate(self, dataset: Any, results: list[Any], hook: Any) -> dict[str, float]:
        """The dataset's metrics for some results, with the settings of an evaluation hook."""


@cache
def framework() -> Framework:
    """The backend of this process. The first call imports the framework, which takes seconds."""
    return import_module("odet.backends.mmdet2.interface")


def setup() -> None:
    """Make MMCV 1.x and MMDetection 2.x importable and working in this process.

    Call it before importing either. Further calls do nothing.
    """
    framework()


def set_up_child(search_path: list[str]) -> None:
    """For a spawned process, which must import the same frameworks as its parent."""
    sys.path[:] = search_path
    setup()
