"""What a run asks of the place that it writes in."""

import shutil
from collections.abc import Callable
from pathlib import Path

from odet.engine.checkpoints import Checkpoint


class Workspace:
    """A run folder on an ordinary disk, where every write is in place at once."""

    twin: Callable[[Path], Path] | None = None
    """`local`, if it is anything but the folder itself."""

    def local(self, folder: Path) -> Path:
        """Where the run writes what belongs in `folder`."""
        return self.twin(folder) if self.twin else folder

    def open_checkpoint(self, name: str | Path) -> Checkpoint:
        """Read a checkpoint to resume from, having checked every byte."""
        return Checkpoint.read(name, verify=True)

    def copy(self, source: Path, target: Path) -> None:
        shutil.copyfile(source, target)

    def move(self, source: Path, target: Path) -> None:
        shutil.move(source, target)

    def remove(self, file: Path) -> None:
        file.unlink()

    def note_checkpoints(self) -> None:
        """Those of them that are gone by the next `publish` will go from the bucket too."""

    def wait_for_room(self) -> None:
        """Return once few enough checkpoints are unpublished to allow another."""

    def publish(self, *, wait: bool = False) -> None:
        """Send the checkpoints and the result as they are now. With `wait`, see all files there."""
