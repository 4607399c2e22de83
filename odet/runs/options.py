"""How to run a config: all that is not part of the experiment itself."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from odet.cluster.odps import on_bucket
from odet.config.profiling import ProfilerOptions
from odet.config.settings import default_work_dir


@dataclass(frozen=True, kw_only=True)
class Options:
    overrides: Mapping[str, Any] = field(default_factory=dict)
    work_dir: str | os.PathLike[str] | None = None
    device: str | None = None
    world_size: int | None = None
    """The number of devices that the real run has."""
    on_all_ranks: bool = False
    """Whether every rank of the job is making this rehearsal, so that they can join."""
    overwrite: bool = False
    trust_checkpoint: bool = False
    strict: bool = False
    pdb: bool = False
    overfit: bool = False
    profile: ProfilerOptions | None = None

    def run_folder(self, name: str, configured: str | None = None) -> Path:
        chosen = self.work_dir or self.overrides.get("work_dir") or configured
        return on_bucket(Path(chosen).expanduser() if chosen else default_work_dir(name))
