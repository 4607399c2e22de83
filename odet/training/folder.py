"""The run folder: find its checkpoints, and move those that a new run replaces."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from odet.config.dump import HEADER
from odet.config.sections import Section
from odet.config.settings import REPLACED_PREFIX, CheckpointFiles
from odet.diagnostics.findings import Finding, OdetError
from odet.engine.nan_guard import REPLAY_FOLDER
from odet.storage.checkpoints import Checkpoint
from odet.storage.mount import remove, retried
from odet.storage.result_file import RESULT_FILE, amend_result, read_result
from odet.storage.workspace import Workspace


class RunFolder:
    def __init__(self, path: Path, root: Section, workspace: Workspace | None = None) -> None:
        self.path, self.workspace = path, workspace or Workspace()
        self.checkpoint_files = CheckpointFiles.of(path, root)

    @property
    def local(self) -> Path:
        """Where the run writes: the folder itself, or on a bucket its local mirror."""
        return self.workspace.local(self.path)

    def result(self) -> dict[str, Any]:
        return read_result(self.local)

    def is_finished(self) -> bool:
        return self.result().get("state") == "finished"

    def checkpoints(self) -> list[Path]:
        """The files that a run saved, here or in a configured `out_dir`."""
        return retried(self._list_checkpoints, self.path)

    def _list_checkpoints(self) -> list[Path]:
        models = self.result().get("models", {}).values()
        listed = {self.path / Path(model["weights"]).name for model in models}
        return sorted(file for file in self.checkpoint_files.found() | listed if file.is_file())

    def holds(self, checkpoint: str) -> bool:
        return Path(checkpoint).resolve() in {file.resolve() for file in self.checkpoints()}

    def newest_checkpoint(self) -> tuple[Checkpoint | None, list[Finding]]:
        """The newest undamaged checkpoint, and a finding for each damaged one that was skipped."""
        outlines, damaged = self._outlines()
        for outline in reversed(outlines):
            if saved := self._open(outline.name, damaged):
                return saved, damaged
        return None, damaged

    def _outlines(self) -> tuple[list[Checkpoint], list[Finding]]:
        """The checkpoints without their tensors, oldest first, and the findings of damaged ones."""
        damaged: list[Finding] = []
        outlines = (
            retried(partial(Checkpoint.outline, file), file) or self._open(file, damaged)
            for file in self.checkpoints()
        )
        return sorted(filter(None, outlines), key=_recency), damaged

    def _open(self, file: str | Path, damaged: list[Finding]) -> Checkpoint | None:
        try:
            return self.workspace.open_checkpoint(file)
        except OdetError as error:
            if error.finding.code != "damaged-checkpoint":
                raise
            damaged.append(error.finding)
            return None

    def _unlist(self, files: list[Path]) -> None:
        """Take files out of the result before they go, so that it never lists a missing file."""
        names, models = {file.name for file in files}, self.result().get("models", {})
        kept = {key: m for key, m in models.items() if Path(m["weights"]).name not in names}
        amend_result(self.local, state="running", done_flag=False, models=kept)
        self.workspace.upload(wait=True)

    def replaced_by(self, resumed: Checkpoint) -> list[Path]:
        """All of another run's checkpoints, or those of this one that came after `resumed`."""
        is_own_replay = Path(resumed.name).parent.resolve() == (self.path / REPLAY_FOLDER).resolve()
        if not (is_own_replay or self.holds(resumed.name)):
            return self.checkpoints()
        return [Path(saved.name) for saved in self._outlines()[0] if saved.place > resumed.place]

    def move_away(self, files: list[Path], stamp: str) -> Path | None:
        """Move checkpoints to a subfolder that is a run folder itself, and return that."""
        if not files:
            return None
        target = self.path / f"{REPLACED_PREFIX}{stamp}"
        target.mkdir(exist_ok=True)
        result = self.result()
        for name in (RESULT_FILE, result.get("config"), result.get("label_dict")) if result else ():
            if name and (self.local / name).is_file():
                self.workspace.copy(self.local / name, target / name)
        self._unlist(files)
        for file in files:
            self.workspace.move(file, target / file.name)
            _drop_latest_link(file.parent)
        return target

    def remove_moved(self, target: Path) -> None:
        for file in retried(lambda: list(target.iterdir()), target):
            remove(file)
        with suppress(FileNotFoundError):  # An object store forgets an empty folder.
            target.rmdir()

    def config_file(self, name: str) -> Path:
        """Where to save the config that runs: never over a file that the user wrote."""
        path = self.local / f"{name}.py"
        text = path.read_bytes() if path.is_file() else b""
        # On a bucket, a kill can leave odet's own file empty.
        is_users = text and not text.startswith(HEADER.partition(",")[0].encode())
        return self.local / f"{name}.saved.py" if is_users else path


def _recency(checkpoint: Checkpoint) -> tuple[float, bool, bool]:
    is_best = Path(checkpoint.name).name.startswith("best_")
    return checkpoint.place, "optimizer" in checkpoint.content, not is_best


def _drop_latest_link(folder: Path) -> None:
    if (link := folder / "latest.pth").is_symlink():
        link.unlink()
