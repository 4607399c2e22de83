"""Let two data sets score a subset. Both read their files again, and want results for them all."""

import glob
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mmcv
from mmdet.datasets import CityscapesDataset, CocoDataset, OpenImagesDataset, cityscapes


def install() -> None:
    CityscapesDataset.evaluate = _score_cityscapes
    OpenImagesDataset.get_meta_from_file = _look_up_sizes


def _score_cityscapes(
    self: CityscapesDataset,
    results: list[Any],
    metric: str | list[str] = "bbox",
    logger: Any = None,
    outfile_prefix: str | None = None,
    *settings: Any,
    **more: Any,
) -> dict[str, Any]:
    metrics, scores = [metric] if isinstance(metric, str) else metric, {}
    if "cityscapes" in metrics:
        from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling

        # Nothing needs these files. One would land in the working directory, and fail on NumPy 2.
        evalInstanceLevelSemanticLabeling.writeDict2JSON = lambda content, file: None
        cityscapes.glob = SimpleNamespace(glob=partial(_truth_of_own_pictures, self))
        scores.update(self._evaluate_cityscapes(results, outfile_prefix, logger))
    if others := [name for name in metrics if name != "cityscapes"]:
        as_coco = CocoDataset.__new__(CocoDataset)  # Cityscapes formats results in its own way.
        vars(as_coco).update(vars(self))
        scores.update(as_coco.evaluate(results, others, logger, outfile_prefix, *settings, **more))
    return scores


def _truth_of_own_pictures(dataset: CityscapesDataset, pattern: str) -> list[str]:
    def frame(file: str) -> tuple[str, ...]:
        return tuple(Path(file).name.split("_")[:3])  # City, sequence and number.

    own = {frame(info["filename"]) for info in dataset.data_infos}
    return [file for file in glob.glob(pattern) if frame(file) in own]  # noqa: PTH207


def _look_up_sizes(self: OpenImagesDataset, meta_file: str = "") -> None:
    metas = mmcv.load(meta_file, file_format="pkl", file_client_args=self.file_client_args)
    sizes = {Path(meta["filename"]).name: meta["ori_shape"][:2] for meta in metas}
    names = (info.get("img_info", info)["filename"] for info in self.data_infos)
    self.test_img_shapes += [sizes[Path(name).name] for name in names]
