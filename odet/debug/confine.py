"""Keep a debug run's files away from the real run's."""

import os
from pathlib import Path

from odet.config.sections import Section

# Settings of hooks that send files somewhere other than the run folder.
_OUTPUT_SETTINGS = ("out_dir", "log_dir", "jsonfile_prefix", "tmpdir", "json_trace_path")
_HOOK_SECTIONS = ("checkpoint_config", "evaluation", "log_config.hooks", "custom_hooks")


def confine_outputs(root: Section, folder: Path) -> None:
    """Point all that the config's hooks write into `folder`."""
    root.values["work_dir"] = str(folder)
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 - spelt as the runner will spell it
    for path in _HOOK_SECTIONS:
        for hook in root.sections(path):
            for name in _OUTPUT_SETTINGS:
                if (target := hook.get(name)) and not Path(target).is_relative_to(folder):
                    # To MMCV's own hooks, `out_dir` equal to the work folder means no other place.
                    inside = folder if name == "out_dir" else folder / Path(target).name
                    hook.set(name, str(inside))
