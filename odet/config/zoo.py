"""MMDetection's own configs, with the figures that its metafiles publish."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import yaml

from odet.compat.config_files import ZOO_PREFIX, zoo_folder
from odet.config.folders import experiments


@dataclass(frozen=True)
class Entry:
    name: str
    scores: dict[str, str] = field(default_factory=dict)
    """By metric, such as `box AP`. Some have a second figure in brackets."""
    memory: float | None = None
    """GB on each GPU, in training."""
    weights: str | None = None

    @property
    def family(self) -> str:
        return self.name.removeprefix(ZOO_PREFIX).partition("/")[0]


def zoo_entries(pattern: str = "") -> list[Entry]:
    """Those with the pattern in their name. It may have * and ?, and any letter case."""
    pattern = pattern.replace("\\", "/").lower()
    names = (
        name for name in experiments([ZOO_PREFIX])[0] if fnmatchcase(name.lower(), f"*{pattern}*")
    )
    published = published_entries()
    return [published.get(name, Entry(name)) for name in names]


def published_entries() -> dict[str, Entry]:
    """By name, in the metafiles' order."""
    entries: dict[str, Entry] = {}
    for file in sorted(zoo_folder().glob("*/metafile.yml")):
        content = yaml.safe_load(file.read_bytes())
        for model in content if isinstance(content, list) else content.get("Models", ()):
            entry = _entry(model, file.parent.name)
            entries.setdefault(entry.name, entry)
    return entries


def _entry(model: dict[str, Any], family: str) -> Entry:
    path = model["Config"].removeprefix("configs/")
    if not (zoo_folder() / path).exists():  # Some misspell their own folder.
        path = f"{family}/{path.rpartition('/')[2]}"
    results = model.get("Results") or ()
    return Entry(
        ZOO_PREFIX + path,
        {name: str(score) for result in results for name, score in result["Metrics"].items()},
        (model.get("Metadata") or {}).get("Training Memory (GB)"),
        model.get("Weights"),
    )
