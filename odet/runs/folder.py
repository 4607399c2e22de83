"""The run folder: what it holds, and whether a run may start in it."""

import re
from dataclasses import dataclass
from pathlib import Path

from odet.config.dump import HEADER
from odet.config.sections import Section
from odet.config.settings import resume_source
from odet.engine.checkpoints import Checkpoint
from odet.findings import Finding, OdetError, UsageError
from odet.flags import on_odps
from odet.runs.result import read_result

_USUAL_NAMES = r"(best_.+_)?(epoch|iter)_\d+\.pth"


@dataclass(frozen=True)
class Start:
    """How a run begins."""

    is_finished: bool = False
    checkpoint: Checkpoint | None = None
    """What to resume from."""
    must_match: bool = False
    """Whether a changed experiment is refused, not just reported."""
    findings: tuple[Finding, ...] = ()


class RunFolder:
    def __init__(self, path: Path, root: Section) -> None:
        self.path = path
        self._root = root

    def checkpoints(self) -> list[Path]:
        """The files that a run saved, here or in a configured `out_dir`."""
        folders, patterns = {self.path}, [_USUAL_NAMES]
        for hook in self._root.sections("checkpoint_config") + self._root.sections("evaluation"):
            if out_dir := hook.get("out_dir"):
                folders.add(Path(out_dir, self.path.absolute().name))
            if template := hook.get("filename_tmpl"):
                patterns.append(r"\d+".join(map(re.escape, re.split(r"\{.*?\}", template))))
        named = {
            file
            for folder in folders
            if folder.is_dir()
            for file in folder.iterdir()
            if re.fullmatch("|".join(patterns), file.name)
        }
        models = read_result(self.path).get("models", {}).values()
        listed = {self.path / Path(model["weights"]).name for model in models}
        return sorted(file for file in named | listed if file.is_file())

    def require_room(self, *, overwrite: bool) -> None:
        """Raise if starting here would lose a run that the folder holds."""
        resumes = bool(resume_source(self._root) or self._root.get("auto_resume"))
        if overwrite:
            self._check_overwrite(resumes=resumes)
        elif self.checkpoints() and not (resumes or on_odps()):
            is_finished = self._is_finished()
            resume = "" if is_finished else "--auto-resume to go on with it, "
            raise OdetError(
                f"The folder holds {'a finished' if is_finished else 'an unfinished'} run.",
                code="run-exists",
                where=str(self.path),
                remedy=f"To train, pass {resume}--overwrite to start again, or another --work-dir.",
            )

    def decide_start(self, *, overwrite: bool) -> Start:
        """Changes nothing in the folder."""
        self.require_room(overwrite=overwrite)
        if named := resume_source(self._root):
            return Start(checkpoint=Checkpoint.read(named))
        if overwrite or not (files := self.checkpoints()):
            return Start()
        return Start(is_finished=True) if self._is_finished() else self._resume_newest(files)

    def _is_finished(self) -> bool:
        return read_result(self.path).get("state") == "finished"

    def _check_overwrite(self, *, resumes: bool) -> None:
        if on_odps():
            reason, remedy = (
                "Under ODPS=1, every restart would wipe the run.",
                "Use a new --work-dir.",
            )
        elif resumes:
            reason, remedy = "A run cannot both start again and resume.", "Choose one."
        elif (start := self._root.get("load_from")) and Path(start).resolve() in {
            file.resolve() for file in self.checkpoints()
        }:
            reason, remedy = f"It would delete load_from, {start}.", "Use a new --work-dir."
        else:
            return
        raise UsageError(reason, where="--overwrite", remedy=remedy)

    def _resume_newest(self, files: list[Path]) -> Start:
        readable, findings = [], []
        for file in files:
            try:
                readable.append(Checkpoint.read(file))
            except OdetError as error:
                if error.finding.code != "damaged-checkpoint":
                    raise
                message, remedy = error.finding.message, "It was passed over."
                findings.append(Finding(error.finding.code, "note", str(file), message, remedy))
        if not readable:
            raise OdetError(
                "None of the folder's checkpoints can be read.",
                code="damaged-checkpoint",
                where=str(self.path),
                remedy="Restore one, or start again with --overwrite or in a new --work-dir.",
            )
        newest = max(readable, key=_recency)
        return Start(checkpoint=newest, must_match=True, findings=tuple(findings))

    def clear(self) -> None:
        """Delete an earlier run's checkpoints. Its logs and any other files stay."""
        for file in self.checkpoints():
            file.unlink()
            if (link := file.with_name("latest.pth")).is_symlink():
                link.unlink()

    def config_file(self, name: str) -> Path:
        """Where to save the config that runs: never over a file that the user wrote."""
        path = self.path / f"{name}.py"
        if path.is_file() and not path.read_bytes().startswith(HEADER.partition(",")[0].encode()):
            return self.path / f"{name}.saved.py"
        return path


def _recency(checkpoint: Checkpoint) -> tuple[int, int, bool, bool]:
    progress = checkpoint.progress
    is_best = Path(checkpoint.name).name.startswith("best_")
    return progress.iter, progress.epoch, "optimizer" in checkpoint.content, not is_best
