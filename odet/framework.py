"""The seam between odet and the detection framework.

Nothing outside `odet.backends` imports MMDetection, MMCV or MMEngine. What other code needs of
them, it asks of `framework()`, which the backend of this process's generation implements.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from logging import Logger
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from odet.diagnostics.findings import UsageError
from odet.project.generation import GENERATIONS, choose_generation
from odet.project.generation import generation as current_generation

if TYPE_CHECKING:
    import numpy as np
    import torch

    from odet.config.sections import Section
    from odet.data.built_datasets import Datasets, ListedImage
    from odet.data.detections import Detections, GroundTruth
    from odet.data.synthetic import Settings, SyntheticSpec
    from odet.engine.build import Build
    from odet.engine.loader import Loader
    from odet.engine.model import ModelWrapper
    from odet.engine.onnx.graph import Decoder
    from odet.engine.onnx.preprocessing import Preprocessing
    from odet.engine.runner import Runner
    from odet.project.script import Script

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
    "optimizer hook",
    "checkpoint hook",
    "evaluation hook",
    "ema hook",
    "constant ema hook",
    "class count hook",
    "tensorboard hook",
    # Parts of a model.
    "detector",
    "class head",
    "dense head",
    "roi head",
    "head with classes last",
    "deformable attention",
    "iou loss",
    "logit loss",
    "model wrapper",
]
"""What a component does, in words that hold for any generation. A role may have no classes."""


@dataclass(frozen=True)
class ParsedFile:
    """One config file as the framework read it. Its values include what it inherits."""

    path: Path
    values: dict[str, Any]
    bases: list["ParsedFile"]


class Configs(Protocol):
    def read_config(self, path: Path) -> tuple[Config, ParsedFile]:
        """Read a config file with its bases, and import none of its `custom_imports`."""

    def make_config(self, values: dict[str, Any], file: str | None, text: str) -> Config: ...

    def complete_config(self, root: "Section") -> None:
        """Spell out what the framework implies, and give odet's settings their usual names."""

    def asks_for_fp16(self, root: "Section") -> bool:
        """Whether the framework's own settings switch half precision on."""

    def without_fp16(self, root: "Section") -> None: ...


class Components(Protocol):
    PACKAGES: tuple[str, ...]
    """The import names of the framework's own packages."""

    def registry(self, name: RegistryName) -> Any:
        """An object with a `module_dict`, whose `get` gives the class behind a `type`, or None."""

    def registered_classes(self) -> list[tuple[str, Mapping[str, Any]]]:
        """The name and the content of every registry, the user's own included."""

    def role(self, role: ComponentRole) -> tuple[RegistryName, tuple[type, ...]]:
        """The framework's classes that have a role, and the registry that holds them."""

    def norm_layers(self) -> dict[str, type]:
        """The table from which norm layers are built. Changing it takes effect."""

    def replaced_functions(self) -> list[Any]:
        """The framework's functions whose work odet does itself, and so never calls."""


class Data(Protocol):
    """A source is a dataset that reads files itself, and wraps no other."""

    READING_METHODS: tuple[str, ...]
    """Those with which a source reads its annotations. The first opens the file."""
    SAMPLE_METHODS: tuple[str, ...]
    """Those that lead from an index to the pipeline."""
    SYNTHETIC_WRITERS: Mapping[type, Callable[["SyntheticSpec"], "Settings"]]
    """A source gets synthetic data in the format of its nearest base here."""

    def build_datasets(self, cfg: Config) -> "Datasets": ...

    def build_training_split(self, cfg: Config) -> Any: ...

    def build_evaluation_split(self, cfg: Config, split: str) -> Any:
        """Build `val` or `test` for evaluation."""

    def build_source(self, settings: Mapping[str, Any], *, test_mode: bool) -> Any:
        """Build one source by itself, to read its annotations."""

    def build_loader(
        self, cfg: Config, split: str, dataset: Any, ranks: tuple[int, int] | None = None
    ) -> "Loader":
        """A split's loader for this process, or for another `(rank, world size)`."""

    def classes_in_config(self, cls: Any, given: Any) -> Sequence[str] | None:
        """The class names that a source of that class would have, with that setting for them."""

    def thing_classes(self, cls: Any) -> Sequence[str]:
        """Those that have boxes, if the class is for panoptic data."""

    def configured_names(self, dataset: Any) -> tuple[str, ...]:
        """The class names that a built dataset was given."""

    def known_labels(self, dataset: Any) -> tuple[str, ...]:
        """The class names that its annotation files have, in the order of their labels."""

    def listed_image(self, source: Any, index: int) -> "ListedImage": ...

    def annotation_of(self, source: Any, index: int) -> Mapping[str, Any]:
        """An image's `bboxes` and `labels`, and perhaps its `masks` and `bboxes_ignore`."""

    def ground_truth(self, source: Any, index: int) -> "GroundTruth": ...

    def prepare_sample(self, source: Any, index: int, *, training: bool) -> Any:
        """Send one image through the pipeline once. None if that rejects it."""

    def keep_images(self, source: Any, kept: list[int]) -> None:
        """Cut a source down, in place, to the images with these indices."""

    def limit_redraws(self, source: Any) -> None:
        """Have it raise an `OdetError` if its pipeline rejects every sample."""

    def at_largest_scale(self, transforms: list[Any]) -> AbstractContextManager[bool]:
        """Have the transforms choose their largest size. Yields whether any has a choice."""

    def fast_loader_obstacle(self, dataset: Any) -> str | None:
        """Why the fast loader cannot run this dataset's pipeline, or None if it can."""

    def speed_up(self, dataset: Any, device: "torch.device") -> None:
        """Switch the fast loader on, if it has no obstacle."""


class Samples(Protocol):
    """Parts are `img`, `img_metas`, `gt_bboxes`, `gt_labels` and `gt_masks`, where they exist."""

    def sample_parts(self, sample: dict[str, Any]) -> dict[str, Any]:
        """At any point of a pipeline."""

    def batch_parts(self, batch: Any) -> Mapping[str, Any]:
        """Of a loader's batch, or of an unpacked one."""

    def unwrap(self, value: Any) -> Any:
        """A value of a sample, without the container that the framework holds it in."""

    def content_of(self, value: Any) -> Any:
        """A value of a batch, with one of the framework's containers turned into a plain one."""

    def collate(self, samples: list[Any]) -> Any:
        """Make one batch of some samples."""

    def keep_objects(
        self, sample: dict[str, Any], rows: Any, boxes: "np.ndarray | None" = None
    ) -> None:
        """Inside a pipeline: drop the other objects, and perhaps give these ones new boxes."""

    def with_image(self, sample: dict[str, Any], image: "torch.Tensor") -> dict[str, Any]: ...

    def with_own_annotations(self, sample: dict[str, Any]) -> dict[str, Any]:
        """A copy of a finished sample or a batch. It shares the pixels, to save memory."""

    def without_boxes(self, sample: dict[str, Any]) -> dict[str, Any]: ...

    def input_shapes(self, sample: dict[str, Any]) -> list["torch.Size"]:
        """Test-time augmentation makes several inputs of one image."""

    def batch_images(self, batch: Any) -> list[tuple[str, str]]:
        """Each image's file, and its name in the annotations."""

    def last_image_metadata(self, unpacked: Any) -> list[dict[str, Any]]:
        """Of a test batch, with an entry for each augmentation."""

    def set_last_image_metadata(self, unpacked: Any, changes: Sequence[dict[str, Any]]) -> None: ...


class Training(Protocol):
    INITIALISES_WHEN_BUILT: bool
    """Whether a model's constructor initialises it, so that `init_weights` is never called."""

    def bare_detector(self, cfg: Config) -> Any:
        """Build the config's model, without initialising its weights."""

    def build_model(self, cfg: Config, *, for_training: bool) -> Any:
        """Its weights are initialised only if it is for training."""

    def build_runner(
        self, cfg: Config, data: "Datasets", device: "torch.device", build: "Build" = ...
    ) -> "Runner":
        """A runner at step 0, ready to load or resume. `cfg` must have `seed` and `work_dir`."""

    def build_config_hooks(
        self, cfg: Config, device: "torch.device"
    ) -> Iterator[Callable[[], object]]:
        """Functions that each build one hook from the config alone, to test its settings."""

    def why_hook_cannot_be_rehearsed(self, settings: Mapping[str, Any]) -> str | None:
        """For a hook, or for a place that the log goes to."""

    def load_checkpoint(self, name: str) -> Any:
        """Read a checkpoint from a file or an address. A file's tensors are read when used."""

    def read_initial_weights(self, name: str) -> Any:
        """The `Checkpoint` that `load_from` names, converted if it is another library's."""

    def at_its_most_demanding(self, model: Any) -> AbstractContextManager[None]:
        """Have a new model need the memory that it will need at some time in its training."""

    def as_imported_with_gpu(self) -> AbstractContextManager[None]:
        """For a virtual GPU, which appears after the framework has looked for one."""

    def logger(self) -> Logger: ...

    def without_own_log_handlers(self, names: Iterable[str]) -> AbstractContextManager[None]:
        """Keep the framework from adding handlers to these loggers, or logging past them."""

    def config_of_script(self, script: "Script") -> tuple[dict[str, Any], str | None]:
        """Run a script until it builds from a config. Returns that config, and its file."""

    adoption: Any
    """If scripts build a run's parts themselves: `start_run`, `datasets_of` and `adopt`."""


class Inference(Protocol):
    """A result is what the framework's model gives for one image. `Detections.of` reads it."""

    def prepare_for_inference(self, model: Any, cfg: Config, *, fuse_bn: bool) -> Any: ...

    def wrap_model(self, model: Any, device: "torch.device") -> "ModelWrapper": ...

    def inference_steps(self, pipeline: list[Any]) -> list[Any]:
        """A test pipeline for images without annotations, which may share a batch."""

    def compose(self, steps: list[Any]) -> Any:
        """A callable that has the built `transforms`."""

    def file_fields(self, file: str | None) -> dict[str, Any]:
        """What a sample has before its image is loaded. None stands for an image in memory."""

    def image_fields(self, pixels: "np.ndarray") -> dict[str, Any]:
        """What loading an image adds to its sample."""

    def largest_test_batch(self, wanted: int) -> int: ...

    def with_masks_encoded(self, result: Any) -> Any:
        """The result in the form in which it is kept, evaluated and saved."""

    def as_result(self, found: "Detections", classes: int, source: Any, index: int) -> Any:
        """The result for an image of a source, had the model detected that."""

    def result_like(self, like: Any, found: "Detections", source: Any, index: int) -> Any:
        """The same in the form of another result. None if that is not a form of boxes."""

    def collect_through_folder(self, results: list[Any], total: int, folder: str) -> Any:
        """All ranks' results, on rank 0."""

    def evaluate_test_split(
        self,
        cfg: Config,
        dataset: Any,
        results: list[Any],
        names: Sequence[str],
        options: Mapping[str, Any],
    ) -> dict[str, Any]:
        """`names` and `options` take the place of the config's metrics and their settings."""

    def write_in_dataset_format(
        self, cfg: Config, dataset: Any, results: list[Any], options: Mapping[str, Any]
    ) -> None: ...

    def show_result(
        self,
        model: "ModelWrapper",
        dataset: Any,
        image: str,
        result: Any,
        *,
        threshold: float,
        in_window: bool,
        seconds: float | None,
        out: Path | None,
    ) -> None:
        """A window stays open for `seconds`, or else as long as the framework's script has it."""

    def switch_on_test_time_augmentation(self, root: "Section") -> None:
        """Change the test split as `--tta` asks."""

    def meta_of_weights(self, classes: Sequence[str], config_text: str) -> dict[str, Any]:
        """Under the keys where the framework looks for them in a checkpoint."""

    def describe_preprocessing(self, root: "Section", detector: Any) -> "Preprocessing":
        """All that is done to an image before the first layer. Raises `OdetError` if it cannot."""

    def onnx_decoder(self, root: "Section", detector: Any) -> "Decoder":
        """Raises `OdetError` for a detector that has no ONNX form."""

    def paste_mask(
        self, probabilities: "np.ndarray", box: "np.ndarray", image_shape: tuple[int, ...]
    ) -> tuple["np.ndarray", tuple[slice, slice]]:
        """Resize a graph's mask to its box. Returns it with the image region that it covers."""


class Framework(Configs, Components, Data, Samples, Training, Inference, Protocol):
    """All that a backend's `interface` module has."""


@cache
def framework() -> Framework:
    """The backend of this process. The first call imports the framework, which takes seconds."""
    return import_module(f"odet.backends.mmdet{current_generation()}.interface")


def setup(generation: int | None = None) -> None:
    """Make MMDetection and MMCV importable and working in this process.

    Call it before importing either. `generation` is 2 or 3. By default it is that of your own
    MMDetection, or else 2. Further calls do nothing, and cannot change the generation.
    """
    if generation is not None:
        where = f"odet.setup({generation!r})"
        if (chosen := next((one for one in GENERATIONS if one == generation), None)) is None:
            message = "MMDetection has no such generation."
            raise UsageError(message, where=where, remedy="Give 2 or 3.")
        choose_generation(chosen, where)
    framework()


def set_up_child(search_path: list[str]) -> None:
    """For a spawned process, which must import the same frameworks as its parent."""
    sys.path[:] = search_path
    setup()
