"""Where predictions go. Each writer takes a frame at a time and keeps none."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import cv2

from detector.boxes import to_centres
from detector.datasets.formats.sidecars import read_class_names
from detector.drawing import draw_labelled
from detector.errors import SettingError
from detector.inference.inputs import Input
from detector.inference.video import VideoWriter
from detector.structures import Detections, Image


@dataclass(frozen=True)
class Frame:
    """An image, or one frame of a video, with the input that it came from."""

    source: Input
    image: Image
    number: int | None = None
    """Its place in a video, from 0."""
    rate: float = 0.0


@dataclass(frozen=True)
class Prediction:
    """A frame with its detections, and the names of their classes."""

    frame: Frame
    detections: Detections
    classes: Sequence[str]

    @cached_property
    def annotated(self) -> Image:
        """A copy of the frame's image with the detections drawn on it."""
        found = self.detections
        return draw_labelled(self.frame.image, found.boxes, found.labels, self.classes, found.scores)


class Writer:
    """The base of all outputs."""

    def path_for(self, source: Input) -> Path | None:
        """Return the file or folder that this input alone will get, if there is one."""
        return None

    def write(self, prediction: Prediction) -> None:
        """Put out one frame's prediction."""
        raise NotImplementedError

    def close(self) -> None:
        """Finish the output. It is called however the work ends."""


class JsonWriter(Writer):
    """Writes one JSON list, closed again after every frame, so that it is valid however the process ends."""

    _END = b"\n]\n"

    def __init__(self, path: Path) -> None:
        self._path, self._separator = path, "\n"
        self._file: BinaryIO | None = None

    def write(self, prediction: Prediction) -> None:
        frame, found, text = prediction.frame, prediction.detections, ""
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file, text = self._path.open("wb"), "["
        where = {"file": frame.source.title} | ({} if frame.number is None else {"frame": frame.number})
        boxes = found.boxes.astype(float).round(2).tolist()
        for (x1, y1, x2, y2), score, label in zip(boxes, found.scores.tolist(), found.labels, strict=True):
            box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
            row = where | {"bbox": box, "score": round(score, 5), "name": prediction.classes[label]}
            text, self._separator = text + self._separator + json.dumps(row), ",\n"
        self._file.write(text.encode())
        if self._file.seekable():
            self._file.write(self._END)
            self._file.seek(-len(self._END), os.SEEK_CUR)
        self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError), self._file:  # What failed in `write` has been reported there.
                self._file.write(self._END)


class YoloWriter(Writer):
    """Writes labels in YOLO's format: a file for each image, and a folder of them for each video."""

    def __init__(self, folder: Path, classes: Sequence[str], overwrite: bool) -> None:
        self._folder, self._has_names = folder, False
        self._names_file = file = folder / "classes.txt"
        self._names = "".join(f"{name}\n" for name in classes)
        # Other names would change the meaning of the labels that are there.
        if not overwrite and file.is_file() and read_class_names(file) != tuple(classes):
            raise SettingError(f"{file} lists other classes. Choose another --output, or add --overwrite.")

    def path_for(self, source: Input) -> Path:
        return self._folder / (f"{source.name}.txt" if source.kind == "image" else f"{source.name}.frames")

    def write(self, prediction: Prediction) -> None:
        frame, found = prediction.frame, prediction.detections
        if not self._has_names:
            _write(self._names_file, self._names.encode(errors="backslashreplace"))
            self._has_names = True
        boxes = zip(found.labels, to_centres(found.boxes / (frame.image.shape[1::-1] * 2)), strict=True)
        rows = (f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in boxes)
        path = self.path_for(frame.source)
        _write(path if frame.number is None else path / f"{frame.number:06d}.txt", "".join(rows).encode())


class PictureWriter(Writer):
    """Writes annotated copies: PNG stays PNG, other images become JPEG, and videos MP4."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._video: VideoWriter | None = None

    def path_for(self, source: Input) -> Path:
        still = ".png" if source.location.lower().endswith(".png") else ".jpg"
        return self._folder / (source.name + (still if source.kind == "image" else ".mp4"))

    def write(self, prediction: Prediction) -> None:
        frame, path = prediction.frame, self.path_for(prediction.frame.source)
        if not frame.number:
            self.close()
        if frame.number is None:
            _write(path, cv2.imencode(path.suffix, prediction.annotated)[1].tobytes())
        else:
            self._video = self._video or VideoWriter(path, frame.rate, frame.image)
            self._video.write(prediction.annotated)

    def close(self) -> None:
        if self._video is not None:
            self._video.close()
            self._video = None


class WindowWriter(Writer):
    """Shows each frame. An image stays until a key is pressed; Q or Esc ends the work."""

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
        if cv2.waitKey(0 if prediction.frame.number is None else 1) in map(ord, "qQ\x1b"):
            raise Quit

    def close(self) -> None:
        with suppress(cv2.error):  # The user may have closed it.
            cv2.destroyWindow(self._TITLE)


class Quit(Exception):
    """Raised by a writer when the user has asked to stop."""


def _write(path: Path, content: bytes) -> None:
    """Never through a link. Not `atomic_write`, which would wait for the disk at every frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)
