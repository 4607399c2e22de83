"""A trained model in memory, on which `Detector`, `predict`, video and `test --tile` all run."""

from collections.abc import Iterable, Iterator

import torch

from odet.config.extras import extras_of
from odet.config.sections import Section
from odet.data.detections import Detections
from odet.engine.inference import (
    ImageSource,
    OnFailure,
    Predictor,
    PreparedImage,
    build_trained_model,
    class_names,
    raise_failure,
)
from odet.engine.tiled_inference import detect_in_tiles
from odet.framework import Config
from odet.inference.requests import DetectionSettings
from odet.storage.checkpoints import Checkpoint


class LoadedModel:
    def __init__(
        self,
        cfg: Config,
        saved: Checkpoint,
        device: torch.device,
        settings: DetectionSettings,
        *,
        fuse_bn: bool = False,
    ) -> None:
        self.class_names = class_names(Section.of(cfg), saved)
        self.network = build_trained_model(cfg, saved, device, fuse_bn=fuse_bn)
        self.predictor = Predictor(Section.of(cfg), self.network)
        self._batch_size = settings.batch_size
        # A tile of another shape than the model's input would be shrunk more than its images were.
        self._tile_size = settings.tile_size(self.predictor.input_proportion)
        if self._tile_size is None and (side := extras_of(Section.of(cfg)).tile_size):
            self._tile_size = side, side  # The model was trained on such tiles.

    def run(
        self, images: Iterable[ImageSource], on_failure: OnFailure = raise_failure
    ) -> Iterator[tuple[PreparedImage, Detections]]:
        """Each image with all its detections, in order. One that fails goes to `on_failure`."""
        if (tile_size := self._tile_size) is None:
            yield from self.predictor.run(images, self._batch_size, on_failure)
            return
        for image in images:
            try:
                done = detect_in_tiles(self.predictor, image, tile_size, self._batch_size)
            except Exception as error:
                on_failure(image, error)
            else:
                yield done

    def reduction(self, image: PreparedImage) -> float:
        """How many times smaller the model saw an image that `run` gave. With tiles, 1."""
        return 1 if self._tile_size else image.reduction
