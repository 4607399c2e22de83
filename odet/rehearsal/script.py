"""Have a project's own script build what the stages of a rehearsal need."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from odet.config.load import Loaded, copy_config, make_config
from odet.config.sections import Section, plain
from odet.config.settings import resume_holders
from odet.data.built_datasets import Datasets
from odet.engine.debug_flags import confine_outputs
from odet.engine.log import logging_to
from odet.framework import Config, framework
from odet.project.notes import take_notes
from odet.project.script import Script
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.omissions import skip_absent_weights, skip_unfit_hooks
from odet.storage.loading import absent_weights_skipped

LIMITS = (
    "settings that nothing reads: a script may read any",
    "what the script does after its runner has finished",
    "the range of fp16 at the real size",
    "the script's own way of resuming: odet's was tried",
)
"""What the rehearsal of a script cannot show."""


@dataclass(frozen=True)
class ScriptedRun:
    script: Script
    written: dict[str, Any]
    """The config as the script makes it."""
    file: str | None

    @classmethod
    def read(cls, script: Script) -> Self:
        with logging_to(None, "INFO"):
            return cls(script, *framework().config_of_script(script))

    def loaded(self) -> Loaded:
        framework().complete_config(Section(values := plain(self.written)))
        return Loaded(make_config(values, self.file), take_notes())

    def start(self, cfg: Config) -> Any:
        return framework().adoption.start_run(self.script, self.written, Section.of(cfg).values)

    def full_size_data(
        self, rehearsed: Section, cfg: Config, work_dir: Path
    ) -> tuple[Datasets, int]:
        """The datasets and the batches in an epoch. The script builds its runner on the way.

        `rehearsed` is `cfg`'s root. It gets that runner's length, which a script may choose itself.
        """
        root = Section.of(cfg := copy_config(cfg))
        unreported = FindingCollector(cfg, stops_at_first_crash=True)  # `build` reports all this.
        skip_unfit_hooks(root, unreported)
        skip_absent_weights(root, unreported)
        for section in resume_holders(root):
            section.drop("resume_from")
        confine_outputs(root, work_dir)
        with absent_weights_skipped(lambda name, why: None):
            started = self.start(cfg)
        _take_length(rehearsed, started.runner)
        return framework().adoption.datasets_of(started, self.script), len(started.loaders[0])


def _take_length(root: Section, runner: Any) -> None:
    name, other = ("max_epochs", "max_iters") if runner.max_epochs else ("max_iters", "max_epochs")
    length = getattr(runner, name)
    if length is None:  # Older scripts give it to `run`, from the config.
        return
    if root.get("total_epochs") not in (None, length):
        root.drop("total_epochs")
    if root.get("total_epochs") is None:
        root.ensure("runner").drop(other)
        root.ensure("runner").set(name, length)
