"""Detect in the tiles of an image, or of every image of a dataset."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odet.config.keys import keys
from odet.config.sections import Section
from odet.data.built_datasets import ListedImage, places_of
from odet.data.detections import Detections
from odet.data.tiling import merge_tiles, tile_regions
from odet.distributed.launchers import rank, world_size
from odet.engine.inference import ImageSource, Predictor, PreparedImage, evaluation_mode, gathered
from odet.engine.loader import Loader
from odet.engine.model import ModelWrapper
from odet.framework import framework


def detect_in_tiles(
    predictor: Predictor, source: ImageSource, tile_size: tuple[int, int], batch_size: int
) -> tuple[PreparedImage, Detections]:
    image = predictor.decode(source)
    regions = tile_regions(image.size, tile_size)
    tiles = (image.cropped(region) for region in regions)
    in_tiles = (found for _, found in predictor.run(tiles, batch_size))
    return image, merge_tiles(regions, in_tiles, image.size)


def places_of_rank(dataset: Any) -> list[tuple[Any, int]]:
    """As a loader's sampler does it: ranks take images in turn, and repeats fill the last round."""
    places = list(places_of(dataset))
    turns = range(rank(), math.ceil(len(places) / world_size()) * world_size(), world_size())
    return [places[turn % len(places)] for turn in turns]


def predict_files(
    detect: Callable[[Path], Detections],
    dataset: Any,
    classes: int,
    after_image: Callable[[ListedImage, Any], None],
    exchange_folder: str | None,
) -> list[Any]:
    """What `inference.predict` returns, but from a function that reads each image's file itself."""
    results = []
    for place in places_of_rank(dataset):
        image = framework().listed_image(*place)
        result = framework().as_result(detect(Path(image.file)), classes, *place)
        after_image(image, result)
        results.append(framework().with_masks_encoded(result))
    return gathered(results, len(dataset), exchange_folder)


@dataclass(frozen=True)
class ValidationTiling:
    """Has a run's evaluations detect in square tiles, as `odet test` will."""

    root: Section
    """The config, whose validation pipeline prepares each tile."""
    side: int

    def predict(
        self,
        model: ModelWrapper,
        loader: Loader,
        after_image: Callable[[ListedImage, Any], None],
        exchange_folder: str | None,
    ) -> list[Any]:
        """It takes the place of `inference.predict`. The loader's batch size counts tiles."""
        with evaluation_mode(model):
            detect, classes = self.detector(model, loader), len(model.module.CLASSES)
            return predict_files(detect, loader.dataset, classes, after_image, exchange_folder)

    def detector(self, model: ModelWrapper, loader: Loader) -> Callable[[Path], Detections]:
        key, only_val = keys().dataset("val"), Section({})
        only_val.set(key, self.root.get(key))
        predictor, size = Predictor(only_val, model), (self.side, self.side)
        return lambda file: detect_in_tiles(predictor, file, size, loader.batch_size or 1)[1]
