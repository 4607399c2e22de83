"""Compare the peak memory of `odet predict` on a video with that on one ten times as long."""

import argparse
import tempfile
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from PIL import Image
from rehearsal_time import measure

from odet.inference.video import VideoReader, writing_video


def peak_gib(run: Path, frames: list[Image.Image], count: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        with writing_video(video := Path(scratch, "video.mp4"), 25) as add:
            for frame in islice(cycle(frames), count):
                add(frame)
        command = ("predict", str(run.resolve()), str(video), "--out", f"{scratch}/out")
        return measure("-m", "odet", *command)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("video", type=Path, help="its first frames are repeated")
    parser.add_argument("--frames", type=int, default=60, help="of the shorter video")
    args = parser.parse_args()
    with closing(VideoReader(args.video)) as video:
        frames = [Image.fromarray(bgr[..., ::-1]) for bgr, _ in islice(video, args.frames)]
    short, long = (peak_gib(args.run, frames, args.frames * times) for times in (1, 10))
    print(f"{short:.3f} GiB and {long:.3f} GiB: a ratio of {long / short:.2f}")


if __name__ == "__main__":
    main()
