"""`odet.Detector`. Importing this module loads no torch."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from odet.config.sections import Section
from odet.inference.commands import config_of
from odet.inference.requests import DEFAULT_BATCH_SIZE, DetectionSettings, TileSize
from odet.inference.trained import TrainedModel
from odet.runtime.loading import ConfigSource, run_environment
from odet.runtime.options import Options

if TYPE_CHECKING:
    import numpy as np
    import PIL.Image

    from odet.inference.results import ImageResult

AnyImage: TypeAlias = "str | os.PathLike[str] | np.ndarray | PIL.Image.Image"


class Detector:
    """A trained model that is loaded once, and then called on images.

    `source` is a run folder, a checkpoint, an `mmdet::` or `hf://` name, or a config with
    `weights`. The other arguments mean what the flags of `odet predict` mean.
    """

    class_names: list[str]
    """The name of each label."""
    threshold: float
    """The lowest score that is returned. It may be changed between calls."""

    def __init__(
        self,
        source: ConfigSource,
        *,
        weights: str | os.PathLike[str] | None = None,
        threshold: float | None = None,
        tile: TileSize | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        device: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        trust_checkpoint: bool = False,
    ) -> None:
        settings = DetectionSettings(threshold=threshold, tile=tile, batch_size=batch_size)
        options = Options(overrides=overrides or {}, trust_checkpoint=trust_checkpoint)
        with run_environment():
            trained = TrainedModel.find(source, weights, trust=trust_checkpoint)
            with config_of(trained, options) as cfg:
                # Only now is it known whose MMDetection these are to import.
                from odet.distributed.devices import choose_device
                from odet.engine.debug_flags import cpu
                from odet.inference.model import LoadedModel
                from odet.runtime.session import process_settings

                self._device = choose_device(device)
                with process_settings(cfg, self._device, options, download=True):
                    if self._device.type == "cpu":
                        cpu(Section.of(cfg))
                    self._model = LoadedModel(cfg, trained.read(cfg), self._device, settings)
        self.class_names = self._model.class_names
        self.threshold = settings.threshold_or(trained.threshold)

    @overload
    def __call__(self, images: AnyImage, *, bgr: bool = False) -> "ImageResult": ...
    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], *, bgr: bool = False
    ) -> "list[ImageResult]": ...
    def __call__(self, images: Any, *, bgr: bool = False) -> "ImageResult | list[ImageResult]":
        """Detect objects in a file, a PIL image or an array, or in each of a list of them.

        An array has bytes by row, column and channel, and is RGB unless `bgr` is true.
        """
        from odet.distributed.devices import made_current
        from odet.inference.results import ImageResult, as_source

        if not isinstance(images, list | tuple):
            return self([images], bgr=bgr)[0]
        sources = [as_source(image, bgr=bgr) for image in images]
        with made_current(self._device):
            return [
                ImageResult.of(found.above(self.threshold), image.size, self.class_names)
                for image, found in self._model.run(sources)
            ]
