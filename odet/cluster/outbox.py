"""The folder on local disk through which a run hands files to its publisher."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

_ORDER = "order.json"


@dataclass(frozen=True)
class Parcel:
    """One consistent state of a run. Its files are hard links, so the run may delete its own."""

    folder: Path
    checkpoints: dict[Path, Path]
    """Each local file, by the path that it is to have on the bucket."""
    records: dict[Path, Path]
    """The same, for files that may be published only after the checkpoints that they list."""
    superseded: list[Path]
    wants_all_files: bool

    def discard(self) -> None:
        shutil.rmtree(self.folder.rename(self.folder.with_suffix(".done")))


class Outbox:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._posted = 0

    def post(
        self,
        checkpoints: dict[Path, Path],
        records: dict[Path, Path],
        superseded: list[Path],
        *,
        wants_all_files: bool,
    ) -> None:
        self._posted += 1
        draft = self._folder / f"{self._posted:012}.draft"
        draft.mkdir(parents=True)
        for kind, files in (("checkpoint", checkpoints), ("record", records)):
            for number, file in enumerate(files.values()):
                (draft / f"{number}.{kind}").hardlink_to(file)
        order = [[*checkpoints], [*records], superseded, wants_all_files]
        (draft / _ORDER).write_text(json.dumps(order, default=str))
        draft.rename(draft.with_suffix(".parcel"))

    def parcels(self) -> list[Parcel]:
        """Oldest first. Only the publisher may call it, since it alone discards them."""
        return [_read_parcel(folder) for folder in sorted(self._folder.glob("*.parcel"))]

    def checkpoints_waiting(self) -> int:
        # `os.walk` passes over a folder that the publisher takes away meanwhile.
        names = (name for _, _, names in os.walk(self._folder) for name in names)
        return sum(name.endswith(".checkpoint") for name in names)

    def is_empty(self) -> bool:
        return not any(self._folder.glob("*.parcel"))


def _read_parcel(folder: Path) -> Parcel:
    checkpoints, records, superseded, wants_all_files = json.loads((folder / _ORDER).read_text())
    return Parcel(
        folder,
        {Path(target): folder / f"{n}.checkpoint" for n, target in enumerate(checkpoints)},
        {Path(target): folder / f"{n}.record" for n, target in enumerate(records)},
        [*map(Path, superseded)],
        wants_all_files,
    )
