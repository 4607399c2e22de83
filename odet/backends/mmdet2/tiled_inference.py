"""Detect in the tiles of an image, or of every image of a dataset."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odet.backends.mmdet2.datasets import image_file
from odet.backends.mmdet2.inference import (
    ImageSource,
    Predictor,
    PreparedImage,
    as_result,
    evaluation_mode,
    gathered,
    with_masks_encoded,
)
from odet.backends.mmdet2.loader import Loader
from odet.backends.mmdet2.model import OnDevice
from odet.config.sections import Section
from odet.data.built_datasets import built_sources
from odet.data.detections import Detections
from odet.data.tiling import merge_tiles, tile_regions
from odet.distributed.launchers import rank, world_size

Image = tuple[Path, str]
"""An image's file, and its name in the annotations."""


def detect_in_tiles(
    predictor: Predictor, source: ImageSource, tile_size: tuple[int, int], batch_size: int
) -> tuple[PreparedImage, Detections]:
    image = predictor.decode(source)
    regions = tile_regions(image.size, tile_size)
    tiles = (image.cropped(region) for region in regions)
    in_tiles = (found for _, found in predictor.run(tiles, batch_size))
    return image, merge_tiles(regions, in_tiles, image.size)


def images_of_rank(dataset: Any) -> list[Image]:
    """As a loader's sampler does it: ranks take images in turn, and repeats fill the last round."""
    images = [
        (image_file(source, info), info.get("img_info", info)["filename"])
        for source in built_sources(dataset)
        for info in source.data_infos
    ]
    turns = range(rank(), math.ceil(len(images) / world_size()) * world_size(), world_size())
    return [images[turn % len(images)] for turn in turns]


def predict_files(
    detect: Callable[[Path], Detections],
    dataset: Any,
    classes: int,
    after_image: Callable[[Image, Any], None],
    exchange_folder: str | None,
) -> list[Any]:
    """What `inference.predict` returns, but from a function that reads each image's file itself."""
    results = []
    for image in images_of_rank(dataset):
        after_image(image, result := as_result(detect(image[0]), classes))
        results.append(with_masks_encoded(result))
    return gathered(results, len(dataset), exchange_folder)


@dataclass(frozen=True)
class ValidationTiling:
    """Has a run's evaluations detect in square tiles, as `odet test` will."""

    root: Section
    """The config, whose validation pipeline prepares each tile."""
    side: int

    def predict(
        self,
        model: OnDevice,
        loader: Loader,
        after_image: Callable[[Image, Any], None],
        exchange_folder: str | None,
    ) -> list[Any]:
        """It takes the place of `inference.predict`. The loader's batch size counts tiles."""
        with evaluation_mode(model):
            predictor = Predictor(Section({"data": {"val": self.root.get("data")["val"]}}), model)
            size, batch_size = (self.side, self.side), loader.batch_size or 1

            def detect(file: Path) -> Detections:
                return detect_in_tiles(predictor, file, size, batch_size)[1]

            classes = len(model.module.CLASSES)
            return predict_files(detect, loader.dataset, classes, after_image, exchange_folder)
