"""Where predictions go. Each writer takes a frame at a time and keeps none."""

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from io import FileIO
from pathlib import Path

import cv2
from loguru import logger

from detector.datasets.drawn import mark_drawn_on, marked_in
from detector.errors import SettingError, some_of
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.video import VideoWriter
from detector.outputs import check_outputs, foreign, recorded

OVERWRITE = "Choose another --output, or add --overwrite."


class Writer:
    """The base of all outputs."""

    needs_main_thread = False

    def path_for(self, source: Input) -> Path | None:
        """Return the file or folder that this input alone will get, if there is one."""
        return None

    def replaces(self, source: Input) -> list[Path]:
        """Return the files that this input's results would take the place of, if they exist."""
        return [*filter(None, [self.path_for(source)])]

    def write(self, prediction: Prediction) -> None:
        """Put out one frame's prediction."""
        raise NotImplementedError

    def finish(self) -> None:
        """Put out what needs all the predictions. It is not called after an error, other than a lost stream."""

    def close(self) -> None:
        """Release what is open. It is called however the work ends."""


class JsonWriter(Writer):
    """Writes one JSON list, closed again after every frame, so that it is valid however the process ends."""

    _END = b"\n]\n"

    def __init__(self, path: Path) -> None:
        self._path, self._separator = path, "\n"
        self._file: FileIO | None = None

    def write(self, prediction: Prediction) -> None:
        text = ""
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file, text = FileIO(self._path, "w"), "["
        where = {"file": prediction.file} | (
            {} if prediction.number is None else {"frame": prediction.number}
        )
        for row in prediction.detections.to_dicts():
            text, self._separator = text + self._separator + json.dumps(where | row), ",\n"
        _append(self._file, text.encode(), self._END)

    def close(self) -> None:
        if self._file is not None and not self._file.closed:
            with self._file, suppress(OSError):  # What failed in `write` has been reported there.
                if not self._file.seekable():
                    self._file.write(self._END)


class TrackWriter(Writer):
    """Writes MOTChallenge text for each video or folder of images, and logs how many distinct objects it has."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: dict[str, dict[int, str]] = {}
        """For each sequence, the class of each track."""
        self._open = ExitStack()

    def path_for(self, source: Input) -> Path:
        return self._folder / f"{source.sequence}.txt"

    def write(self, prediction: Prediction) -> None:
        source, path, text = prediction.source, self.path_for(prediction.source), ""
        if source.sequence not in self._names:
            self._names[source.sequence] = {}
            self._open.enter_context(recorded(path))
            write_bytes(path, b"")
        frame = 1 + (source.position if prediction.number is None else prediction.number)
        for row in prediction.detections.to_dicts():
            if row["track_id"] is not None:
                self._names[source.sequence][row["track_id"]] = row["name"]
                x, y, width, height = row["bbox"]
                box = f"{round(x + 1, 2)},{round(y + 1, 2)},{width},{height}"  # MOTChallenge counts pixels from 1 too.
                text += f"{frame},{row['track_id']},{box},{row['score']},-1,-1,-1\n"
        with FileIO(path, "a") as file:
            _append(file, text.encode())

    def finish(self) -> None:
        for sequence, names in self._names.items():
            counts = Counter(names.values())
            logger.info(f"Distinct objects in {sequence}: {tally(counts) or 'none'}.")

    def close(self) -> None:
        self._open.close()


class PictureWriter(Writer):
    """Writes annotated copies: PNG stays PNG, other images become JPEG, and videos MP4.

    Each is marked as drawn on, so that it never ends up in a dataset.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._source: Input | None = None
        self._video: VideoWriter | None = None
        self._open = ExitStack()

    def path_for(self, source: Input) -> Path:
        still = ".png" if source.location.lower().endswith(".png") else ".jpg"
        return self._folder / (source.name + (still if source.kind == "image" else ".mp4"))

    def write(self, prediction: Prediction) -> None:
        path = self.path_for(prediction.source)
        if prediction.source is not self._source:
            self.close()
            self._source = prediction.source
            mark_drawn_on(path)
            self._open.enter_context(recorded(path))
        if prediction.time is None:
            write_bytes(path, cv2.imencode(path.suffix, prediction.annotated)[1].tobytes())
        else:
            self._video = self._video or VideoWriter(
                path, prediction.rate / prediction.stride, prediction.image
            )
            duration = prediction.stride * (prediction.duration or float(1 / prediction.rate))
            self._video.write(prediction.annotated, prediction.time, duration)

    def close(self) -> None:
        video, self._video = self._video, None
        with self._open:
            if video is not None:
                video.close()


class WindowWriter(Writer):
    """Shows each frame. An image stays until a key is pressed; Q or Esc ends the work."""

    needs_main_thread = True
    _TITLE = "detector"

    def __init__(self) -> None:
        # Qt aborts the process when it finds no display.
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise SettingError("There is no display for a window. Save the annotated frames instead.")
        try:
            cv2.namedWindow(self._TITLE, cv2.WINDOW_NORMAL)
        except cv2.error:
            raise SettingError("This build of OpenCV has no windows. Save the frames instead.") from None

    def write(self, prediction: Prediction) -> None:
        cv2.imshow(self._TITLE, prediction.annotated)
        if cv2.waitKey(0 if prediction.number is None else 1) in map(ord, "qQ\x1b"):
            raise Quit

    def close(self) -> None:
        with suppress(cv2.error):  # The user may have closed it.
            cv2.destroyWindow(self._TITLE)


class Quit(Exception):
    """Raised by a writer when the user has asked to stop."""


def check_writers(writers: Sequence[Writer], sources: Sequence[Input], overwrite: bool) -> None:
    """Refuse results that would replace a file which is not ours, or without `overwrite` any file."""
    marked = cache(marked_in)
    check_outputs(
        "The results",
        (path for source in sources for writer in writers for path in writer.replaces(source)),
        foreign(lambda path: path.name in marked(path.parent)),
        inputs=(source.location for source in sources),
    )
    if not overwrite:
        paths = (path for source in sources for writer in writers if (path := writer.path_for(source)))
        check_outputs("The results", paths, lambda _: "exists", remedy=OVERWRITE)


def tally(counts: Counter[str]) -> str:
    """Return counts of classes as in "3 cat, 1 dog", the most common first."""
    return some_of((f"{count:,} {name}" for name, count in counts.most_common()), 10)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a whole file or none, never through a link. `atomic_write` would wait for the disk at every frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with FileIO(path, "w") as file:
        _append(file, content)


def _append(file: FileIO, content: bytes, ending: bytes = b"") -> None:
    """Write `content`, and an `ending` that the next call writes over. A pipe gets no ending.

    If the disk fills up, the file is put back as it was, which needs no new space. An empty one is removed.
    """
    start = file.tell() if file.seekable() else None
    remaining = memoryview(content if start is None else content + ending)
    try:
        while remaining:
            remaining = remaining[file.write(remaining) :]
    except OSError as error:
        path = Path(file.name)
        with suppress(OSError):
            if start:
                file.seek(start)
                file.write(ending)
                file.truncate()
            elif path.is_file() and not path.is_symlink():
                file.close()
                path.unlink()
        error.filename = str(path)
        raise
    if start is not None:
        file.seek(start + len(content))
