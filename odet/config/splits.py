"""The data sets of a config: wrappers, sources, pipelines and paths."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from odet.config.sections import Section

_LOCATION_ENDINGS = ("_file", "_prefix", "_root", "_dir", "_subdir", "_path", "_suffix")
_OF_ACCESS = ("file_client_args", "folder_split")
_REQUIRED_PATHS = ("ann_file", "img_prefix", "seg_prefix", "proposal_file")
# MMDetection's builder knows these by name, and ignores all but these settings.
PLAIN_WRAPPERS = {
    "ConcatDataset": ("type", "datasets", "separate_eval"),
    "RepeatDataset": ("type", "dataset", "times"),
    "ClassBalancedDataset": ("type", "dataset", "oversample_thr"),
}


def datasets(root: Section, split: str) -> Iterator[Section]:
    """Every data set of a split, wrappers included, in the order that a sample passes them."""
    for section in root.sections(f"data.{split}"):
        yield from _unwrap(section)


def _unwrap(section: Section) -> Iterator[Section]:
    for inner in _wrapped(section):
        yield from _unwrap(inner)
    yield section


def _wrapped(section: Section) -> list[Section]:
    return section.sections("dataset") + section.sections("datasets")


def sources(root: Section, split: str) -> list[Section]:
    """The data sets of a split that read files themselves."""
    return [section for section in datasets(root, split) if not _wrapped(section)]


def transforms(root: Section, split: str) -> list[Section]:
    """Every transform of a split, nested ones included, in running order."""
    return [step for dataset in datasets(root, split) for step in dataset.walk("pipeline")]


def locations(source: Section) -> dict[str, Any]:
    """The settings that say where a source's files are."""
    return {
        name: value
        for name, value in source.values.items()
        if value is not None and (name.endswith(_LOCATION_ENDINGS) or name in _OF_ACCESS)
    }


def is_on_disk(reader: Section) -> bool:
    """Whether a data set or a transform reads plain files, not through a storage client."""
    return reader.get("file_client_args", {}).get("backend", "disk") == "disk"


def missing_paths(root: Section, split: str) -> dict[str, Path]:
    """The split's files and folders that are not on this machine, by config key."""
    missing = {}
    for source in sources(root, split):
        if not is_on_disk(source):
            continue
        for name in _REQUIRED_PATHS:
            value = source.get(name, [])
            listed = isinstance(value, list | tuple)
            for index, entry in enumerate(value if listed else [value]):
                path = Path(source.get("data_root", ""), entry or "")
                if not path.exists():
                    missing[source.key_of(f"{name}.{index}" if listed else name)] = path
    return missing
