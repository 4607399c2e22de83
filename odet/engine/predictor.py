"""Run a trained detector on picture files, a few at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.parallel import collate
from mmdet.datasets import replace_ImageToTensor
from mmdet.datasets.pipelines import Compose

from odet.config import splits
from odet.config.sections import Section, plain
from odet.data.detections import Detections
from odet.data.pictures import inspect
from odet.engine.model import OnDevice
from odet.findings import OdetError

_THREADS = 2


@dataclass(frozen=True)
class Prepared:
    file: Path
    pixels: np.ndarray
    """As the pipeline loaded them."""
    sample: dict[str, Any]

    @property
    def shapes(self) -> list[torch.Size]:
        """One for each view, where the pipeline augments at test time."""
        return [view.data.shape for view in self.sample["img"]]


def scored_source(root: Section) -> Section:
    for split in ("test", "val"):
        for source in splits.sources(root, split):
            return source
    remedy = "Add data.test, whose pipeline says how to prepare a picture."
    raise OdetError(
        "The config has no such section.", code="bad-config", where="data.test", remedy=remedy
    )


class Predictor:
    def __init__(self, root: Section, model: OnDevice) -> None:
        steps = replace_ImageToTensor(plain(scored_source(root).get("pipeline")))
        self._load, self._transform = Compose(steps[:1]), Compose(steps[1:])
        self._model = model.eval()

    def prepare(self, file: Path) -> Prepared:
        fields: dict[str, Any] = {"bbox_fields": [], "mask_fields": [], "seg_fields": []}
        try:
            loaded = self._load({"img_info": {"filename": str(file)}, "img_prefix": None, **fields})
        except Exception:
            if not (facts := inspect(str(file))).fault:
                raise
            raise OdetError(
                f"It cannot be read as a picture: {facts.detail}.",
                code="damaged-picture",
                where=str(file),
                remedy="Save it again as JPEG or PNG, or take it out.",
            ) from None
        return Prepared(file, loaded["img"].copy(), self._transform(loaded))

    @torch.no_grad()
    def detect(self, batch: list[Prepared]) -> list[Detections]:
        inputs = collate([picture.sample for picture in batch], len(batch))
        return list(map(Detections.of, self._model(return_loss=False, rescale=True, **inputs)))

    def run(
        self, files: Iterable[Path], batch_size: int, on_unreadable: Callable[[OdetError], None]
    ) -> Iterator[tuple[Prepared, Detections]]:
        """A batch holds one shape only: padding to another's would change what is detected."""
        batch: list[Prepared] = []
        for picture in self._prepared(files, batch_size, on_unreadable):
            shapes = picture.shapes
            if batch and (len(batch) == batch_size or len(shapes) > 1 or shapes != batch[0].shapes):
                yield from zip(batch, self.detect(batch), strict=True)
                batch = []
            batch.append(picture)
        if batch:
            yield from zip(batch, self.detect(batch), strict=True)

    def _prepared(
        self, files: Iterable[Path], ahead: int, on_unreadable: Callable[[OdetError], None]
    ) -> Iterator[Prepared]:
        waiting: deque[Future[Prepared]] = deque()

        def finished(down_to: int) -> Iterator[Prepared]:
            while len(waiting) > down_to:
                try:
                    yield waiting.popleft().result()
                except OdetError as error:
                    if error.finding.code != "damaged-picture":
                        raise
                    on_unreadable(error)

        with ThreadPoolExecutor(_THREADS) as pool:
            for file in files:
                waiting.append(pool.submit(self.prepare, file))
                yield from finished(ahead)
            yield from finished(0)
