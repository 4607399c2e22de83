"""The peak memory of `odet predict` on 1,000 pictures, against that on 100."""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path

from rehearsal_time import measure

from odet.runs.pictures import picture_files


def peak_gib(run: Path, files: list[Path], count: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        (pictures := Path(scratch, "pictures")).mkdir()
        for number, file in zip(range(count), cycle(files), strict=False):
            (pictures / f"{number}{file.suffix}").symlink_to(file.resolve())
        command = ("predict", str(run.resolve()), str(pictures), "--out", f"{scratch}/out")
        return measure("-m", "odet", *command)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("pictures", type=Path, help="a folder, whose pictures are repeated")
    args = parser.parse_args()
    few, many = (peak_gib(args.run, [*picture_files([args.pictures])], n) for n in (100, 1000))
    print(f"{few:.3f} GiB and {many:.3f} GiB: a ratio of {many / few:.2f}")


if __name__ == "__main__":
    main()
