"""`odet predict`: detect objects in images and videos, write them as COCO JSON, and draw them."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from odet.checks.crashes import diagnose
from odet.config.sections import Section
from odet.data.formats.coco_predictions import Ids, PredictionWriter, writing_predictions
from odet.data.names import fold
from odet.diagnostics.findings import Finding, OdetError, UsageError, counted, some_of
from odet.engine.debug_flags import apply_flags
from odet.engine.log import logging_to
from odet.framework import Config
from odet.inference.model import LoadedModel
from odet.inference.requests import (
    DRAWN_FOLDER,
    JSON_FILE,
    PredictionRequest,
    Predictions,
    is_video,
)
from odet.inference.trained import TrainedModel
from odet.inference.video import VideoReader, writing_video
from odet.reporting.drawing import Painter
from odet.reporting.terminal import progress_counter, say, show_finding
from odet.runtime.options import Options
from odet.runtime.session import real_session
from odet.storage.mount import file_for_writing, make_folder, make_writable_folder

_JPEG, _MP4 = (".jpg", ".jpeg"), (".mp4",)
_LONGEST_JPEG_SIDE = 65_500
_NOTABLE_REDUCTION = 5


def run_prediction(
    cfg: Config,
    trained: TrainedModel,
    files: dict[Path, str],
    out: Path,
    request: PredictionRequest,
    options: Options,
) -> Predictions:
    """`files` gives each image and video the name that it gets in the folder `out`."""
    images, videos = [f for f in files if not is_video(f)], list(filter(is_video, files))
    if videos and request.ids_from:
        message = f"A COCO file has no ids for the frames of {videos[0]}."
        raise UsageError(message, where="--ids-from", remedy="Predict on videos without it.")
    with real_session(cfg, options) as device, logging_to(None, "INFO"):
        apply_flags(Section.of(cfg))
        saved, threshold = trained.read(cfg), _threshold(trained, request)
        model = LoadedModel(cfg, saved, device, request.settings)
        classes = model.class_names
        if request.ids_from:
            ids = Ids.of_file(request.ids_from, images, classes)
        else:
            ids = Ids.counted(images, classes)
        painter = _painter(classes, files, out) if request.draw else None
        drawings = _drawing_files(files, out / DRAWN_FOLDER)
        about = {"weights": saved.name, "threshold": threshold}
        make_writable_folder(out)
        with (
            file_for_writing(out / JSON_FILE) as file,
            writing_predictions(file, ids, classes, about) as writer,
        ):
            job = _Job(cfg, model, threshold, writer, painter, files, drawings, options.pdb)
            job.detect_in_images(images)
            for video in videos:
                job.detect_in_video(video)
            if not (writer.images or writer.frames):  # This leaves an earlier file as it is.
                message, remedy = "None of the files could be read.", "Nothing was written."
                first = next(iter(job.failures.values()))
                raise OdetError(message, code=first.cause, where="images", remedy=remedy)
    done = Predictions(
        out / JSON_FILE, threshold, writer.images, writer.detections, [*job.failures], writer.frames
    )
    _show_outcome(done, out / DRAWN_FOLDER if request.draw else None)
    _suggest_tiles(job.much_reduced)
    return done


@dataclass
class _Job:
    """Sends each file's detections to the writer and the painter. One that fails stops no other."""

    cfg: Config
    model: LoadedModel
    threshold: float
    writer: PredictionWriter
    painter: Painter | None
    names: dict[Path, str]
    drawings: dict[Path, Path]
    stops_at_crash: bool
    failures: dict[Path, Finding] = field(default_factory=dict)
    much_reduced: dict[Path, float] = field(default_factory=dict)
    """The files that the model saw many times smaller, and how many times."""

    def detect_in_images(self, files: list[Path]) -> None:
        def skip(file: Path, error: Exception) -> None:
            self._skip(file, error)
            advance()

        with progress_counter("images", len(files)) as advance:
            for image, detections in self.model.run(files, skip):
                file, found = image.source, detections.above(self.threshold)
                assert isinstance(file, Path)
                self.writer.add(file, self.names[file], image.size, found)
                self._note_reduction(file, self.model.reduction(image))
                try:
                    if self.painter is not None:
                        with self.model.predictor.load(image) as pixels:
                            _save_jpeg(self.painter.paint(pixels, found), self.drawings[file])
                except (ValueError, MemoryError) as error:  # Its detections are written anyway.
                    show_finding(replace(_failure(file, error, self.cfg), severity="warning"))
                advance()

    def detect_in_video(self, file: Path) -> None:
        try:
            with closing(VideoReader(file)) as video:
                self._detect_in_frames(file, video)
                if finding := video.shortfall():
                    show_finding(finding)
        except Exception as error:
            self._skip(file, error)

    def _detect_in_frames(self, file: Path, video: VideoReader) -> None:
        pending: deque[tuple[np.ndarray, float]] = deque()  # The model reads a few frames ahead.

        def frames() -> Iterator[np.ndarray]:
            for pixels, seconds in video:
                pending.append((pixels, seconds))
                yield pixels

        with ExitStack() as stack:
            advance = stack.enter_context(progress_counter(file.name, video.declared_frames))
            if self.painter is not None:
                add_drawing = stack.enter_context(writing_video(self.drawings[file], video.rate))
            for index, (image, detections) in enumerate(self.model.run(frames())):
                (pixels, seconds), found = pending.popleft(), detections.above(self.threshold)
                self.writer.add_frame(self.names[file], index, seconds, image.size, found)
                self._note_reduction(file, self.model.reduction(image))
                if self.painter is not None:
                    add_drawing(self.painter.paint(pixels, found))
                advance()

    def _note_reduction(self, file: Path, reduction: float) -> None:
        if reduction >= _NOTABLE_REDUCTION:
            self.much_reduced[file] = reduction

    def _skip(self, file: Path, error: Exception) -> None:
        if self.stops_at_crash and not isinstance(error, OdetError):
            raise error
        self.failures[file] = _failure(file, error, self.cfg)
        show_finding(self.failures[file])


def _show_outcome(done: Predictions, drawn: Path | None) -> None:
    counts = {"image": done.images, "frame": done.frames}
    read = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    drawings = f", and drew them in {drawn}" if drawn else ""
    line = f"Wrote {counted(done.detections, 'detection')} in {read} to {done.file}{drawings}."
    say(line, "bold green")
    if done.unreadable:
        say(f"{len(done.unreadable):,} could not be read: {some_of(done.unreadable)}", "bold red")


def _suggest_tiles(reductions: dict[Path, float]) -> None:
    if reductions:
        say(
            f"The model saw {some_of(reductions, 2)} shrunk up to {max(reductions.values()):.0f} "
            "times in width and height, which loses small objects. To find those, pass --tile "
            "with about the size of the images that it was trained on.",
            "yellow",
        )


def _threshold(trained: TrainedModel, request: PredictionRequest) -> float:
    if request.settings.threshold is not None:
        why = ""
    elif trained.threshold is not None:
        why = ", which gave the best F1 on validation"
    else:
        why = ", since no run recorded one for these weights"
    threshold = request.settings.threshold_or(trained.threshold)
    say(f"Predicting with {trained.weights}, at a threshold of {threshold:g}{why}.")
    return threshold


def _painter(classes: list[str], files: dict[Path, str], out: Path) -> Painter:
    if any(file.resolve().is_relative_to((out / DRAWN_FOLDER).resolve()) for file in files):
        message = f"Some input images are in {out / DRAWN_FOLDER}, and drawing could replace them."
        raise UsageError(message, where="--out", remedy="Choose another folder.")
    if (painter := Painter(classes)).names_without_font:
        message = (
            f"No font on this machine can draw the name of {some_of(painter.names_without_font)}."
        )
        remedy = "Install one, such as a Noto font. Until then, the label's number is drawn."
        show_finding(Finding("missing-font", "warning", "classes", message, remedy))
    return painter


def _failure(image: Path, error: Exception, cfg: Config) -> Finding:
    finding = diagnose(error, cfg)
    if finding.where == str(image):
        return finding
    return replace(finding, where=str(image), message=f"{finding.message}\nAt {finding.where}.")


def _drawing_files(names: dict[Path, str], folder: Path) -> dict[Path, Path]:
    """A file for each drawing. A JPEG or MP4 keeps its name, and no two share one in any case."""
    suffixes = {file: _MP4 if is_video(file) else _JPEG for file in names}
    is_renamed = {file: not names[file].lower().endswith(suffixes[file]) for file in names}
    files, taken = {}, set()
    for file in sorted(names, key=is_renamed.__getitem__):
        name = names[file] + suffixes[file][0] * is_renamed[file]
        while fold(name) in taken:
            name += suffixes[file][0]
        taken.add(fold(name))
        files[file] = folder / name
    return files


def _save_jpeg(image: Image.Image, file: Path) -> None:
    if max(image.size) > _LONGEST_JPEG_SIDE:
        image.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
    make_folder(file.parent)
    with file.open("wb") as stream:  # Pillow would open it for reading too, which a bucket refuses.
        image.save(stream, "JPEG", quality=90)
