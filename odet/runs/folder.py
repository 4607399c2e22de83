"""The run folder: which checkpoints it holds, and making room for new ones."""

import re
import shutil
from pathlib import Path

from odet.config.dump import HEADER
from odet.config.sections import Section
from odet.engine.checkpoints import Checkpoint
from odet.findings import Finding, OdetError
from odet.runs.result import RESULT_FILE, read_result

_USUAL_NAMES = r"(best_.+_)?(epoch|iter)_\d+\.pth"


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

    def holds(self, checkpoint: str) -> bool:
        return Path(checkpoint).resolve() in {file.resolve() for file in self.checkpoints()}

    def is_finished(self) -> bool:
        return read_result(self.path).get("state") == "finished"

    def read_checkpoints(self) -> tuple[list[Checkpoint], list[Finding]]:
        """The sound checkpoints, oldest first, and a finding for each damaged one."""
        readable, damaged = [], []
        for file in self.checkpoints():
            try:
                readable.append(Checkpoint.read(file))
            except OdetError as error:
                if error.finding.code != "damaged-checkpoint":
                    raise
                damaged.append(error.finding)
        return sorted(readable, key=_recency), damaged

    def clear(self) -> None:
        """Delete an earlier run's checkpoints. Its logs and any other files stay."""
        for file in self.checkpoints():
            file.unlink()
            _drop_latest_link(file.parent)

    def set_aside(self, resumed: Checkpoint, subfolder: str) -> Path | None:
        """Move away what a run resumed from `resumed` would replace, and return where it went.

        That is all of another run, or the part of this one that came after that checkpoint.
        """
        if self.holds(resumed.name):
            later = (saved for saved in self.read_checkpoints()[0] if saved.place > resumed.place)
            files = [Path(saved.name) for saved in later]
        else:
            files = self.checkpoints()
        if not files:
            return None
        target = self.path / subfolder
        target.mkdir(exist_ok=True)
        result = read_result(self.path)
        for name in (RESULT_FILE, result["config"], result["label_dict"]) if result else ():
            if (self.path / name).is_file():
                shutil.copyfile(self.path / name, target / name)
        for file in files:
            shutil.move(file, target / file.name)
            _drop_latest_link(file.parent)
        return target

    def config_file(self, name: str) -> Path:
        """Where to save the config that runs: never over a file that the user wrote."""
        path = self.path / f"{name}.py"
        if path.is_file() and not path.read_bytes().startswith(HEADER.partition(",")[0].encode()):
            return self.path / f"{name}.saved.py"
        return path


def _recency(checkpoint: Checkpoint) -> tuple[float, bool, bool]:
    is_best = Path(checkpoint.name).name.startswith("best_")
    return checkpoint.place, "optimizer" in checkpoint.content, not is_best


def _drop_latest_link(folder: Path) -> None:
    if (link := folder / "latest.pth").is_symlink():
        link.unlink()
