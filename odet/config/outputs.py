"""Where a config sends its checkpoints and logs, and what it calls them."""

import re
from collections.abc import Iterator
from pathlib import Path

from odet.config.sections import Section

_USUAL_NAMES = r"(best_.+_|resume_)?(epoch|iter)_\d+\.pth"


def saving_hooks(root: Section) -> list[Section]:
    return root.sections("checkpoint_config") + root.sections("evaluation")


def checkpoint_folders(run_folder: Path, root: Section) -> set[Path]:
    """The run folder, and what MMCV makes of each `out_dir`: a subfolder with the run's name."""
    out_dirs = filter(None, (hook.get("out_dir") for hook in saving_hooks(root)))
    names = {run_folder.absolute().name, run_folder.resolve().name}  # A twin has the second.
    return {run_folder, *(Path(out_dir, name) for out_dir in out_dirs for name in names)}


def checkpoint_names(root: Section) -> re.Pattern[str]:
    templates = filter(None, (hook.get("filename_tmpl") for hook in saving_hooks(root)))
    patterns = (r"\d+".join(map(re.escape, re.split(r"\{.*?\}", text))) for text in templates)
    return re.compile("|".join((_USUAL_NAMES, *patterns)))


def output_folders(root: Section) -> Iterator[tuple[Section, str]]:
    """Each setting that gives checkpoints or TensorBoard's events a folder of their own."""
    settings = [(hook, "out_dir") for hook in saving_hooks(root)]
    settings += [(hook, "log_dir") for hook in root.sections("log_config.hooks")]
    return ((hook, name) for hook, name in settings if "://" not in str(hook.get(name, "://")))
