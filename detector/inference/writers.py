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

from detector.datasets.formats.sidecars import read_class_names
from detector.drawing import draw_labelled
from detector.errors import SettingError
from detector.inference.inputs import Input
from detector.inference.video import VideoWriter
from detector.structures import Detections, Image


@dataclass(frozen=True)
class Frame:
    source: Input
    image: Image
    number: int | None = None
    """Its place in a video, from 0."""
    rate: float = 0.0


@dataclass(frozen=True)
class Prediction:
    frame: Frame
    found: Detections
    classes: Sequence[str]

    @cached_property
    def annotated(self) -> Image:
        found = self.found
        return draw_labelled(self.frame.image, found.boxes, found.labels, self.classes, found.scores)


class Writer:
    def path_for(self, source: Input) -> Path | None:
        """The file or folder that this source alone will get."""
        return None

    def write(self, prediction: Prediction) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class JsonWriter(Writer):
    """A list that is closed again after every frame, so that the file is valid however the process ends."""

    _END = b"\n]\n"

    def __init__(self, path: Path) -> None:
        self._path, self._separator = path, "\n"
        self._file: BinaryIO | None = None

    def write(self, prediction: Prediction) -> None:
        frame, found, text = prediction.frame, prediction.found, ""
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file, text = self._path.open("wb"), "["
        where = {"file": frame.source.title} | ({} if frame.number is None else {"frame": frame.number})
        rows = zip(
            found.boxes.astype(float).round(2).tolist(), found.scores.tolist(), found.labels, strict=True
        )
        for (x1, y1, x2, y2), score, label in rows:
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
    """Rows of class, centre and size as shares of the image: a file for each image, a folder for each video."""

    def __init__(self, folder: Path, classes: Sequence[str], overwrite: bool) -> None:
        self._folder, self._has_names = folder, False
        self._names_file, self._names = folder / "classes.txt", "".join(f"{name}\n" for name in classes)
        # Other names would change the meaning of the labels that are there.
        if (
            not overwrite
            and self._names_file.is_file()
            and read_class_names(self._names_file) != tuple(classes)
        ):
            raise SettingError(
                f"{self._names_file} lists other classes. Choose another --output, or add --overwrite."
            )

    def path_for(self, source: Input) -> Path:
        return self._folder / (f"{source.name}.txt" if source.kind == "image" else f"{source.name}.frames")

    def write(self, prediction: Prediction) -> None:
        frame, found = prediction.frame, prediction.found
        if not self._has_names:
            _write(self._names_file, self._names.encode(errors="backslashreplace"))
            self._has_names = True
        shares = found.boxes / (frame.image.shape[1::-1] * 2)
        rows = (
            f"{label} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
            for label, (x1, y1, x2, y2) in zip(found.labels, shares.tolist(), strict=True)
        )
        path = self.path_for(frame.source)
        _write(path if frame.number is None else path / f"{frame.number:06d}.txt", "".join(rows).encode())


class PictureWriter(Writer):
    """Annotated copies: PNG stays PNG, other images become JPEG, and videos MP4."""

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
            raise SettingError(
                "This build of OpenCV has no windows. Save the annotated frames instead."
            ) from None

    def write(self, prediction: Prediction) -> None:
        cv2.imshow(self._TITLE, prediction.annotated)
        if cv2.waitKey(0 if prediction.frame.number is None else 1) in map(ord, "qQ\x1b"):
            raise Quit

    def close(self) -> None:
        with suppress(cv2.error):  # The user may have closed it.
            cv2.destroyWindow(self._TITLE)


class Quit(Exception):
    """The user has seen enough."""


def _write(path: Path, content: bytes) -> None:
    """Never through a link. Not `atomic_write`, which would wait for the disk at every frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)
