"""The datasets of a config: their wrappers, paths, pipelines and image sizes."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from odet.config.keys import keys
from odet.config.sections import Section
from odet.diagnostics.findings import near_names
from odet.framework import Config

_LOCATION_ENDINGS = ("_file", "_prefix", "_root", "_dir", "_subdir", "_path", "_suffix")
# MMDetection's builder knows these by name, and ignores all but these settings.
PLAIN_WRAPPERS = {
    "ConcatDataset": ("type", "datasets", "separate_eval"),
    "RepeatDataset": ("type", "dataset", "times"),
    "ClassBalancedDataset": ("type", "dataset", "oversample_thr"),
}

STRIDE = 32
LARGEST_STRIDE = 128

_SMALLEST_SIDE = 64
_LARGEST_FACTOR = 4
_SMALLEST_SCALE_FACTOR = 0.25
_OTHER_SIZES = ("crop_size", "size")
# How small an object may be, in pixels (1) or square pixels (2).
_OBJECT_LIMITS = {"min_gt_bbox_wh": 1, "min_bbox_size": 1, "min_gt_mask_area": 2}


def workflow(cfg: Config) -> list[tuple[str, int]]:
    return [(phase, length) for phase, length in cfg.get("workflow", [("train", 1)])]


def used_splits(cfg: Config) -> list[Literal["train", "val", "test"]]:
    validates = not cfg.get("no_validate") or "val" in dict(workflow(cfg))
    return ["train", "val"] if validates else ["train"]


def is_evaluated(root: Section) -> bool:
    return bool(outermost(root, "val")) and not root.get("no_validate")


def outermost(root: Section, split: str) -> list[Section]:
    """A split's dataset or wrapper, or each of them if the config lists several."""
    return root.sections(keys().dataset(split))


def datasets(root: Section, split: str) -> Iterator[Section]:
    """Every dataset of a split, wrappers included, in the order that a sample passes them."""
    for section in outermost(root, split):
        yield from _unwrap(section)


def _unwrap(section: Section) -> Iterator[Section]:
    for inner in wrapped(section):
        yield from _unwrap(inner)
    yield section


def wrapped(section: Section) -> list[Section]:
    """A wrapper of the project's may give them names of its own, such as `sup` and `unsup`."""
    usual = section.sections("dataset") + section.sections("datasets")
    children = (
        one for name in section.values if name != "pipeline" for one in section.sections(str(name))
    )
    return usual or [one for one in children if one.get("type") and one.get("pipeline")]


def sources(root: Section, split: str) -> list[Section]:
    """The datasets of a split that read files themselves."""
    return [section for section in datasets(root, split) if not wrapped(section)]


def transforms(root: Section, split: str) -> list[Section]:
    """Every transform of a split, nested ones included, in running order."""
    return [step for dataset in datasets(root, split) for step in dataset.walk("pipeline")]


def later_pipelines(root: Section) -> list[list[Section]]:
    """The transforms of each training pipeline that a hook switches to."""
    return [list(hook.walk("switch_pipeline")) for hook in root.sections("custom_hooks")]


def locations(source: Section) -> dict[str, Any]:
    """The settings that say where a source's files are."""
    access = keys().storage_client, "folder_split"
    return {
        name: value
        for name, value in source.values.items()
        if value is not None and (name.endswith(_LOCATION_ENDINGS) or name in access)
    }


def image_setting(source: Section) -> str:
    """The key, inside a source, of the folder that its images are in."""
    names = keys().image_folders
    return next((name for name in names if source.get(name) is not None), names[0])


def path_in(source: Section, setting: str) -> Path:
    return Path(source.get("data_root", ""), source.get(setting, ""))


def metrics(root: Section, split: str = "val") -> list[Section]:
    """The sections that say how a split is evaluated."""
    listed = root.sections(keys().metrics(split))
    return [one for section in listed for one in section.sections("metrics") or [section]]


def is_on_disk(reader: Section) -> bool:
    """Whether a dataset or a transform reads plain files, not through a storage client."""
    return reader.get(f"{keys().storage_client}.backend", "disk") in ("disk", "local")


def missing_paths(root: Section, split: str) -> dict[str, Path]:
    """The split's files and folders that are not on this machine, by config key."""
    missing = {}
    for source in sources(root, split):
        if not is_on_disk(source):
            continue
        for name in keys().paths:
            value = source.get(name, [])
            listed = isinstance(value, list | tuple)
            for index, entry in enumerate(value if listed else [value]):
                path = Path(source.get("data_root", ""), entry or "")
                if not path.exists():
                    missing[source.key_of(f"{name}.{index}" if listed else name)] = path
    return missing


def list_paths(missing: dict[str, Path]) -> str:
    return ", ".join(dict.fromkeys(map(str, missing.values())))


def likely_typo(path: Path) -> str:
    """A question about the files beside a missing one that are spelt almost like it, if any."""
    beside = (one.name for one in path.parent.glob(f"*{path.suffix}")) if path.suffix else ()
    near = near_names(path.name, beside, cutoff=0.85)
    return f" Did you mean {path.with_name(near[0])}?" if near else ""


def lacks_class_file(source: Section) -> bool:
    """Whether `classes` is plainly a path, and nothing is there."""
    text = source.get(keys().classes)
    is_a_path = isinstance(text, str) and "://" not in text and bool(Path(text).suffix)
    return is_a_path and not Path(text).is_file()


def longest_side(root: Section) -> float | None:
    """The longer side of the largest training image, or None if the size cannot be changed."""
    # A model with one number for its input size, like SSD, has layers that fit no other.
    if any(isinstance(part.get("input_size"), int) for part in root.walk("model")):
        return None
    # The last resize counts. An earlier one may have a bound that no image reaches.
    scales = map(sizes_of, reversed(transforms(root, "train")))
    return max(next(filter(None, scales), []), default=None)


def pad_divisor(root: Section) -> int:
    """To what multiple the model itself pads its images."""
    return preprocessor(root).get("pad_size_divisor", 1)


def preprocessor(root: Section) -> Section:
    """In MMDetection 3, this part of the model normalises and pads. It may be empty."""
    own = root.child("model.data_preprocessor")
    return own if own.values else root.child("data_preprocessor")


def size_setting(step: Section) -> str:
    """The name under which a transform takes the size that it resizes to."""
    names = keys().sizes
    return next((name for name in names if step.get(name) is not None), names[0])


def sizes_of(step: Section) -> list[float]:
    """The sides of the sizes that a transform resizes to. Mere factors are left out."""
    sides = numbers_in(step.get(size_setting(step)))
    return sides if max(sides, default=0) > _LARGEST_FACTOR else []


def scale_sizes(root: Section, factor: float, splits: Collection[str]) -> None:
    """Scale the images of these splits, and every size in the config that depends on them."""
    # A vision transformer may be built for the one size that all images are padded to.
    padded = {side for step in transforms(root, "train") for side in numbers_in(step.get("size"))}
    for part in root.walk("model"):
        if type(size := part.get("img_size")) is int and padded == {size}:
            part.set("img_size", _scaled(size, factor))
    for split in splits:
        scale_pipeline(transforms(root, split), factor)
    for steps in later_pipelines(root) if "train" in splits else ():
        scale_pipeline(steps, factor)
    for part in (one for one in root.walk("model") if ".batch_augments." in one.key):
        for name in ("random_size_range", "size", "scale"):
            if numbers_in(part.get(name)):
                part.set(name, _scaled(part.get(name), factor))
    for part in root.sections("model"):  # Detectors that resize their own batches, like YOLOX.
        if size := part.get("input_size"):
            part.set("input_size", _scaled(size, factor))
        if multiples := part.get("random_size_range"):
            part.set("random_size_range", _scaled(multiples, factor, unit=1, smallest=2))


def scale_pipeline(steps: list[Section], factor: float) -> None:
    is_resized = False
    for step in steps:
        # Test-time augmentation may give its sizes as multiples of the size on disk.
        if step.get("scale_factor") and step.get("transforms"):
            share = max(factor, _SMALLEST_SCALE_FACTOR)
            step.set("scale_factor", np.multiply(step.get("scale_factor"), share).tolist())
        # Sizes before the first resize refer to the image on disk.
        is_resized = is_resized or bool(sizes_of(step))
        if not is_resized:
            continue
        for name in (*keys().sizes, *_OTHER_SIZES):
            if (sides := numbers_in(step.get(name))) and min(sides) > 1:  # Fractions stay.
                step.set(name, _scaled(step.get(name), factor))
        if step.number("size_divisor") > LARGEST_STRIDE:  # It stands for a fixed size.
            step.set("size_divisor", _scaled(step.get("size_divisor"), factor))
        for name, power in _OBJECT_LIMITS.items():
            if step.get(name):
                step.set(name, _scaled(step.get(name), factor**power, unit=1, smallest=1))
        if numbers_in(step.get("border")):  # It is minus half of a mosaic's side.
            step.set("border", _scaled(step.get("border"), factor, STRIDE // 2, smallest=0))


def numbers_in(size: Any) -> list[float]:
    """The numbers in a size or a list of sizes."""
    if not isinstance(size, list | tuple):
        return []
    return [
        number
        for item in size
        for number in ([item] if isinstance(item, int | float) else numbers_in(item))
    ]


def _scaled(size: Any, factor: float, unit: int = STRIDE, smallest: int = _SMALLEST_SIDE) -> Any:
    if isinstance(size, list | tuple):
        return type(size)(_scaled(item, factor, unit, smallest) for item in size)
    scaled = max(round(abs(size) * factor / unit) * unit, smallest)
    scaled = min(scaled, abs(size)) if factor <= 1 else max(scaled, abs(size))
    return scaled if size >= 0 else -scaled
