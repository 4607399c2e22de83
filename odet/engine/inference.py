"""Build a trained detector, run it over a dataset or over single images, and use its results."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self, TypeAlias

import cv2
import numpy as np
import torch
from torch import distributed, nn

from odet.checks.data.classes import class_heads
from odet.checks.requirements import require_sections
from odet.config import splits
from odet.config.components import component_class, configured_classes
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.data.detections import Detections
from odet.data.images import inspect, open_image, require_within_limits
from odet.diagnostics.findings import OdetError
from odet.distributed.ranks import from_main, to_main
from odet.engine.loader import Loader
from odet.engine.model import ModelWrapper
from odet.engine.speed.kernels import tune
from odet.framework import Config, framework
from odet.project.stack import compare_stacks
from odet.reporting.terminal import show_finding
from odet.storage.checkpoints import Checkpoint, load_all_weights

_LOADING_THREADS = 2
_LARGE = 16_000_000
"""The most pixels of an image that is kept while others are loaded."""


def build_trained_model(
    cfg: Config, saved: Checkpoint, device: torch.device, *, fuse_bn: bool = False
) -> ModelWrapper:
    """The config's model with the checkpoint's weights, in evaluation mode."""
    require_sections(Section.of(cfg), "model")
    for finding in compare_stacks(saved.state.get("stack", {}), saved.name):
        show_finding(finding)
    model = framework().build_model(cfg, for_training=False)
    load_all_weights(model, saved)
    model = framework().prepare_for_inference(model, cfg, fuse_bn=fuse_bn)
    tune(model, extras_of(Section.of(cfg)), device)
    return framework().wrap_model(model, device).eval()


def class_names(root: Section, saved: Checkpoint) -> list[str]:
    """The checkpoint's class names, or else the config's. Numbers, if there are too few names."""
    count = next((head.get("num_classes") for head in class_heads(root)), 1)
    names = saved.classes or inference_classes(root)
    return [str(name) for name in (names if len(names) >= count else range(count))]


def inference_classes(root: Section) -> Sequence[str]:
    """The class names that the config gives, which may be none."""
    source = inference_source(root)
    return configured_classes(component_class(source.values, "dataset"), source)


def inference_source(root: Section) -> Section:
    """The section of the dataset whose pipeline prepares an image for inference."""
    for split in ("test", "val"):
        for source in splits.sources(root, split):
            return source
    key = keys().dataset("test")
    remedy = f"Add {key}, whose pipeline says how to prepare an image."
    raise OdetError("The config has no such section.", code="bad-config", where=key, remedy=remedy)


# Inference on a dataset.


def predict(
    model: ModelWrapper,
    loader: Loader,
    after_batch: Callable[[dict[str, Any], list[Any]], None],
    exchange_folder: str | None = None,
) -> list[Any]:
    """One result for each image, in the dataset's order. Only rank 0 gets all of them.

    Ranks exchange their results through collectives, or through `exchange_folder` if it is given.
    """
    results: list[Any] = []
    with evaluation_mode(model):
        for batch in loader:
            with torch.no_grad():
                batch_results = model.detect_in(batch)
            after_batch(batch, batch_results)
            results.extend(map(framework().with_masks_encoded, batch_results))
    return gathered(results, len(loader.dataset), exchange_folder)  # type: ignore[arg-type]


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    # Hooks may have frozen some layers' statistics, which `model.train()` would forget.
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def gathered(results: list[Any], total: int, exchange_folder: str | None) -> list[Any]:
    """All ranks' results, on rank 0. Each must have as many."""
    if not distributed.is_initialized():
        return results
    if exchange_folder is not None:
        Path(exchange_folder).mkdir(parents=True, exist_ok=True)
        # A folder of our own, because MMDetection deletes the one that it is given.
        folder = from_main(lambda: tempfile.mkdtemp(dir=exchange_folder))
        return framework().collect_through_folder(results, total, folder) or []
    # The ranks took images in turn, and the sampler padded the last round with repeats.
    return [result for turn in zip(*to_main(results), strict=True) for result in turn][:total]


# Inference on single images.

ImageSource: TypeAlias = "Path | np.ndarray | PreparedImage"
"""A file, BGR bytes, or an image that is decoded already."""
OnFailure = Callable[[Any, Exception], None]


def raise_failure(source: ImageSource, error: Exception) -> NoReturn:
    raise error


@dataclass(frozen=True)
class PreparedImage:
    source: ImageSource
    size: tuple[int, int]
    """The width and height of the image as the pipeline loaded it."""
    pixels: np.ndarray | None
    """Before any other transform. A large image's are not kept: `Predictor.load` has them."""
    sample: dict[str, Any]
    """What the pipeline has made of it so far."""

    @property
    def shapes(self) -> list[torch.Size]:
        """The shape of each input. Test-time augmentation makes several inputs of one image."""
        return framework().input_shapes(self.sample)

    @property
    def reduction(self) -> float:
        """How many times as long the image's sides are as those of the model's largest input."""
        return max(self.size) / max(max(shape[-2:]) for shape in self.shapes)

    def cropped(self, region: tuple[int, int, int, int]) -> Self:
        """A part of a decoded image, as if it had been loaded from a file of its own."""
        left, top, right, bottom = region
        pixels = self.sample["img"][top:bottom, left:right]
        sample = self.sample | framework().image_fields(pixels)
        return replace(self, size=pixels.shape[1::-1], pixels=pixels, sample=sample)


class Predictor:
    """Runs a model on images, through the test pipeline of its config."""

    def __init__(self, root: Section, model: ModelWrapper) -> None:
        self._source = inference_source(root)
        steps = framework().inference_steps(plain(self._source.get("pipeline")))
        self._load, self._transform = map(framework().compose, (steps[:1], steps[1:]))
        self._model = model.eval()
        self._large_image = threading.Lock()

    @property
    def input_proportion(self) -> float:
        """The shorter side over the longer of the size to which images are resized, or else 1."""
        sizes = (splits.sizes_of(step)[:2] for step in self._source.walk("pipeline"))
        sides = next(filter(None, sizes), [1])
        return min(sides) / max(sides)

    def run(
        self, sources: Iterable[ImageSource], batch_size: int, on_failure: OnFailure = raise_failure
    ) -> Iterator[tuple[PreparedImage, Detections]]:
        """An image that fails for any reason goes to `on_failure`, and the others go on.

        Only images of one shape share a batch, because padding would change the detections.
        """
        batch: list[PreparedImage] = []
        batch_size = framework().largest_test_batch(batch_size)
        for image in self._prefetched(sources, batch_size, on_failure):
            shapes = image.shapes
            stays_alone = len(shapes) > 1 or image.pixels is None  # Its masks would be large too.
            if batch and (len(batch) == batch_size or stays_alone or shapes != batch[0].shapes):
                yield from self._detect_each(batch, on_failure)
                batch = []
            batch.append(image)
        if batch:
            yield from self._detect_each(batch, on_failure)

    def decode(self, source: ImageSource) -> PreparedImage:
        """Take only the pipeline's first step, which loads the image."""
        with self._loaded(source) as loaded:
            return PreparedImage(source, loaded["img"].shape[1::-1], loaded["img"], loaded)

    def prepare(self, source: ImageSource) -> PreparedImage:
        with self._loaded(source) as loaded:
            pixels = loaded["img"]
            kept = None if pixels.shape[0] * pixels.shape[1] > _LARGE else pixels.copy()
            return PreparedImage(source, pixels.shape[1::-1], kept, self._transform(loaded))

    @contextmanager
    def load(self, image: PreparedImage) -> Iterator[np.ndarray]:
        """Yield the image's pixels. Use them only inside the block."""
        if image.pixels is not None:
            yield image.pixels
            return
        with self._loaded(image.source) as loaded:
            yield loaded["img"]

    def _loaded(self, source: ImageSource) -> AbstractContextManager[dict[str, Any]]:
        """The sample after the pipeline's first step. Later steps may change it in place."""
        if isinstance(source, Path):
            return self._loaded_file(source)
        if isinstance(source, PreparedImage):
            return nullcontext(
                source.sample | framework().image_fields(source.sample["img"].copy())
            )
        unnamed = framework().file_fields(None)
        return nullcontext(unnamed | framework().image_fields(self._as_if_loaded(source)))

    def _as_if_loaded(self, bgr: np.ndarray) -> np.ndarray:
        """A copy in the form that the pipeline's loader would give to a file of these pixels."""
        (loader,) = self._load.transforms
        if getattr(loader, "color_type", "color").startswith("grayscale"):
            bgr = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)
        elif getattr(loader, "channel_order", "bgr") == "rgb":
            bgr = bgr[..., ::-1]
        return bgr.astype(np.float32 if getattr(loader, "to_float32", False) else np.uint8, "C")

    @contextmanager
    def _loaded_file(self, file: Path) -> Iterator[dict[str, Any]]:
        """Only one large image is in memory at a time."""
        with _naming_damage(file), open_image(str(file)) as stream:
            header = require_within_limits(stream, str(file))
        with self._large_image if header.width * header.height > _LARGE else nullcontext():
            with _naming_damage(file):
                loaded = self._load(framework().file_fields(str(file)))
            yield loaded

    @torch.no_grad()
    def detect(self, batch: list[PreparedImage]) -> list[Detections]:
        inputs = framework().collate([image.sample for image in batch])
        return list(map(Detections.of, self._model.detect_in(inputs)))

    def _detect_each(
        self, batch: list[PreparedImage], on_failure: OnFailure
    ) -> Iterable[tuple[PreparedImage, Detections]]:
        try:
            return zip(batch, self.detect(batch), strict=True)
        except Exception as error:
            if len(batch) == 1:
                on_failure(batch[0].source, error)
                return ()
        return [pair for image in batch for pair in self._detect_each([image], on_failure)]

    def _prefetched(
        self, sources: Iterable[ImageSource], ahead: int, on_failure: OnFailure
    ) -> Iterator[PreparedImage]:
        """Prepare images in threads, and only `ahead` in advance, so that memory stays bounded."""
        pending: deque[tuple[ImageSource, Callable[[], PreparedImage]]] = deque()

        def take_all_but(count: int) -> Iterator[PreparedImage]:
            while len(pending) > count:
                source, wait = pending.popleft()
                try:
                    image = wait()
                except Exception as error:
                    on_failure(source, error)
                else:
                    yield image

        is_alone = isinstance(sources, Sequence) and len(sources) == 1  # A thread would only cost.
        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            for source in sources:
                prepare = partial(self.prepare, source)
                pending.append((source, prepare if is_alone else pool.submit(prepare).result))
                yield from take_all_but(ahead)
            yield from take_all_but(0)


@contextmanager
def _naming_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except OdetError:
        raise
    except Exception:
        if not (facts := inspect(str(file))).fault:
            raise  # The file is sound, so the fault is the pipeline's.
        raise OdetError(
            f"The pipeline cannot read this file as an image: {facts.detail}.",
            code="pixel-type" if facts.fault == "wide-pixels" else "damaged-picture",
            where=str(file),
            remedy="Save it again as JPEG or PNG, or remove it.",
        ) from None
