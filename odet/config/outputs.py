"""Where a config sends its checkpoints and logs, and what it calls them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from odet.config.sections import Section

_USUAL_NAMES = r"(best_.+_|resume_)?(epoch|iter)_\d+\.pth"


def saving_hooks(root: Section) -> list[Section]:
    return root.sections("checkpoint_config") + root.sections("evaluation")


@dataclass(frozen=True)
class CheckpointFiles:
    """Which files are a run's checkpoints: those with such names, directly in these folders."""

    folders: frozenset[Path]
    names: re.Pattern[str]

    @classmethod
    def of(cls, run_folder: Path, root: Section) -> Self:
        hooks = saving_hooks(root)
        # MMCV adds the run folder's name to an `out_dir`. If it is a link, its twin has the second.
        run_names = {run_folder.absolute().name, run_folder.resolve().name}
        out_dirs = filter(None, (hook.get("out_dir") for hook in hooks))
        folders = {run_folder, *(Path(out_dir, name) for out_dir in out_dirs for name in run_names)}
        templates = filter(None, (hook.get("filename_tmpl") for hook in hooks))
        own = (r"\d+".join(map(re.escape, re.split(r"\{.*?\}", text))) for text in templates)
        return cls(frozenset(folders), re.compile("|".join((_USUAL_NAMES, *own))))

    def found(self) -> set[Path]:
        return {
            file
            for folder in self.folders
            if folder.is_dir()
            for file in folder.iterdir()
            if self.names.fullmatch(file.name)
        }


def output_folders(root: Section) -> Iterator[tuple[Section, str]]:
    """Each setting that gives checkpoints or TensorBoard's events a folder of their own."""
    settings = [(hook, "out_dir") for hook in saving_hooks(root)]
    settings += [(hook, "log_dir") for hook in root.sections("log_config.hooks")]
    return ((hook, name) for hook, name in settings if "://" not in str(hook.get(name, "://")))
