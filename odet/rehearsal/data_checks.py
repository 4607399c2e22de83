"""The checks of the data as a rehearsal makes them: on what is here, and within a budget."""

from pathlib import Path

from mmcv import Config

from odet.checks.data.configured import check_configured
from odet.checks.data.suite import Opening
from odet.cluster.ranks import from_main
from odet.config.sections import Section
from odet.config.splits import missing_paths
from odet.data.survey import CACHE_FILE, users_cache
from odet.debug.effects import limit
from odet.engine.datasets import used_splits
from odet.findings import Finding
from odet.rehearsal.faults import Faults
from odet.reporting.bars import counting
from odet.reporting.terminal import say


def check_real_data(cfg: Config, folder: Path, faults: Faults) -> None:
    """What was opened is cached in `folder`."""
    if cfg.get("no_data_checks"):
        faults.untested("the annotations and pictures: their checks are switched off")
        return
    findings, untested = from_main(lambda: _check(cfg, folder))
    faults.note(findings)
    for line in untested:
        faults.untested(line)


def _check(cfg: Config, folder: Path) -> tuple[list[Finding], list[str]]:
    root = Section.of(cfg)
    seconds = limit(root, "picture_seconds")
    here = [split for split in used_splits(cfg) if not missing_paths(root, split)]
    opening = Opening([folder / CACHE_FILE, users_cache()], counting, seconds)
    result = check_configured(root, cfg.filename, here, opening)
    seen, total = len(result.facts), len(result.files)
    if total:
        say(f"Checked the annotations, and {seen:,} of {total:,} pictures.")
    if seen < total:
        result.untested.append(
            f"{total - seen:,} of {total:,} pictures: {seen:,} fitted in {seconds} s. "
            "`odet check` opens all"
        )
    return result.findings, result.untested
