"""Reading and writing video through OpenCV, a frame at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import cv2

from detector.errors import DataError, RunError
from detector.inference.inputs import Input
from detector.structures import Image

_USUAL_RATE = 30.0


class VideoReader:
    """Iterates over the BGR frames of a camera, a stream, or a file, which is turned upright as its metadata says."""

    def __init__(self, source: Input) -> None:
        location = source.location
        if source.kind == "video":
            self._capture = cv2.VideoCapture(_for_opencv(Path(location)))
        elif location.isdecimal():
            self._capture = cv2.VideoCapture(int(location))
        else:
            self._capture = cv2.VideoCapture(location)
        if not self._capture.isOpened():
            raise DataError(
                f"{location}: it is damaged, or not a video of a kind that OpenCV can read."
                if source.kind == "video"
                else f"The camera or stream {source.title} cannot be opened. Is it connected, and free?"
            )
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # The default differs between versions.
        rate, length = self._capture.get(cv2.CAP_PROP_FPS), self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.rate = rate if 0 < rate <= 1000 else _USUAL_RATE
        self.length = int(length) if length >= 1 else None
        """How many frames the file claims to have."""

    def __iter__(self) -> Iterator[Image]:
        while (frame := self._capture.read())[0]:
            yield cast(Image, frame[1])

    def close(self) -> None:
        """Release the file or the camera."""
        self._capture.release()


class VideoWriter:
    """Writes MPEG-4, the one encoder that every build of OpenCV has. The first frame decides the size."""

    def __init__(self, path: Path, rate: float, first: Image) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # Never write through a link.
        height, width = first.shape[:2]
        self._size = width + width % 2, height + height % 2  # The encoder takes only even sides.
        self._writer = cv2.VideoWriter(_for_opencv(path), cv2.VideoWriter.fourcc(*"mp4v"), rate, self._size)
        if not self._writer.isOpened():
            raise RunError(
                f"OpenCV cannot write {path} at {width}×{height}. Try another `output` or --no-save."
            )

    def write(self, frame: Image) -> None:
        """Append a (height, width, 3) BGR frame, resized if need be."""
        self._writer.write(frame if frame.shape[1::-1] == self._size else cv2.resize(frame, self._size))

    def close(self) -> None:
        """Finish the file."""
        self._writer.release()


def _for_opencv(path: Path) -> str:
    """Absolute, or FFmpeg would take what stands before a colon for a protocol."""
    text = str(path.absolute())
    try:
        text.encode()
    except UnicodeEncodeError:  # It would crash OpenCV.
        raise DataError(f"{path}: OpenCV needs a video's path to be valid UTF-8. Rename it.") from None
    return text
