"""Read and write a video with OpenCV, one frame at a time."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from odet.diagnostics.findings import Finding, OdetError
from odet.storage.files import written_whole
from odet.storage.mount import file_for_writing

_DEFAULT_RATE = 25.0  # As FFmpeg assumes for a stream that states none.
_LEAST_SHARE_READ = 0.95  # Some containers only estimate their length.
_REMEDY = "Copy it again, or convert it to MP4 with H.264, such as with `ffmpeg -i FILE out.mp4`."


class VideoReader:
    """A video's frames as a player shows them, turned upright. Close it after use."""

    def __init__(self, file: Path) -> None:
        self._file, self._seconds = file, -math.inf
        # FFmpeg would take a relative name with a colon for a protocol, and wait on a pipe.
        self._capture = cv2.VideoCapture(
            str(file.absolute()) if file.is_file() else "", cv2.CAP_FFMPEG
        )
        if not self._capture.grab():
            self.close()
            message = "No frame can be read. The file is damaged, or its codec is not known."
            raise OdetError(message, code="damaged-video", where=str(file), remedy=_REMEDY)
        self.rate = self._capture.get(cv2.CAP_PROP_FPS) or _DEFAULT_RATE
        self.declared_frames = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)

    def __iter__(self) -> Iterator[tuple[np.ndarray, float]]:
        """Each frame as BGR, with its time in seconds."""
        is_read, pixels = self._capture.retrieve()
        while is_read:
            seconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            # A frame may have no timestamp, as the last of many AVI files has none.
            self._seconds = seconds if seconds > self._seconds else self._seconds + 1 / self.rate
            yield pixels, round(self._seconds, 6)
            is_read, pixels = self._capture.read()

    def shortfall(self) -> Finding | None:
        """After the last frame, a warning if that came early.

        It goes by time, since a recording that has dropped frames still counts them.
        """
        read, declared = max(self._seconds, 0) + 1 / self.rate, self.declared_frames / self.rate
        if read + 1 / self.rate >= _LEAST_SHARE_READ * declared:
            return None
        message = (
            f"Only {read:.1f} of its {declared:.1f} seconds could be read. It may be cut short."
        )
        return Finding("damaged-video", "warning", str(self._file), message, _REMEDY)

    def close(self) -> None:
        self._capture.release()


@contextmanager
def writing_video(file: Path, rate: float) -> Iterator[Callable[[Image.Image], None]]:
    """Yield the function that adds a frame to an MP4 file, which appears once it is complete."""
    with tempfile.TemporaryDirectory(prefix="odet-") as scratch:
        draft, writer, count = Path(scratch, "video.mp4"), cv2.VideoWriter(), 0

        def add(frame: Image.Image) -> None:
            nonlocal count
            if not count:  # OpenCV's wheels have no encoder for H.264.
                codec = cv2.VideoWriter.fourcc(*"mp4v")
                writer.open(str(draft), cv2.CAP_FFMPEG, codec, rate, frame.size)
            writer.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))
            count += 1

        with ExitStack() as undo:
            undo.callback(writer.release)
            yield add
        # The writer raises no error, so a full disk shows only in what it has written.
        if cv2.VideoCapture(str(draft), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise OdetError(
                "The drawn video could not be encoded.",
                code="storage-failed",
                where=str(file),
                remedy=f"Make room in {tempfile.gettempdir()}, or pass --no-draw.",
            )
        with file_for_writing(file) as target, written_whole(target) as partial:
            shutil.copyfile(draft, partial)
