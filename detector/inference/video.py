"""Video, a frame at a time: files are read and written through PyAV, cameras and streams read through OpenCV."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np

from detector.errors import DataError, RunError
from detector.extras import import_extra
from detector.images import Image
from detector.inference.inputs import Input

if TYPE_CHECKING:
    from av import VideoFrame

USUAL_RATE = Fraction(30)
"""Frames a second, for a source that does not tell."""

_BT601, _LIMITED_RANGE = 6, 1  # As FFmpeg numbers them.


def import_av() -> ModuleType:
    """Import PyAV. It is an extra because its wheels hold the x264 and x265 encoders, which are under the GPL."""
    return import_extra("av", "video", "Reading or writing a video file")


class VideoReader:
    """Reads a video file, turned upright as its metadata says, and goes on past frames that cannot be decoded."""

    def __init__(self, source: Input) -> None:
        self._av = av = import_av()
        try:
            self._container = av.open(_for_ffmpeg(Path(source.location)), metadata_errors="replace")
        except av.FFmpegError as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged, cut off, or not a video"
            raise DataError(f"{source.title}: {cause}.") from None
        self._stream = stream = self._container.streams.best("video")
        if stream is None or stream.codec_context is None:
            self.close()
            raise DataError(f"{source.title}: it holds no video of a kind that can be decoded.")
        self.rate = _as_rate(stream.average_rate or stream.guessed_rate or 0)
        seconds = Fraction(self._container.duration or 0, av.time_base)
        self.length: int | None = stream.frames or round(seconds * self.rate) or None
        """How many frames the file claims to have. Some containers only give an estimate."""
        self.good = self.bad = 0
        """How many frames have been decoded so far, and how many could not be."""

    def read(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Image]]:
        """Yield the number and the BGR pixels of each wanted frame. Bad frames keep their numbers."""
        number, previous, turn = -1, None, None
        for frame in self._decoded():
            # Frames are stored out of order, so only the timestamps tell where the bad ones belong.
            if (unplaced := self.good + self.bad - (number + 1)) > 0:
                if previous is not None and frame.time is not None:
                    unplaced = max(round((frame.time - previous) * self.rate) - 1, 0)
                number += unplaced
            number, previous = number + 1, frame.time
            self.good += 1
            self.bad = max(self.bad, number + 1 - self.good)  # Those that depended on a bad one are lost too.
            turn = turn or _turning(frame)
            if wanted(number):
                yield number, turn(cast(Image, frame.to_ndarray(format="bgr24")))

    def close(self) -> None:
        self._container.close()

    def _decoded(self) -> Iterator[VideoFrame]:
        try:
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt:
                    self.bad += 1
                    continue
                try:
                    yield from packet.decode()
                except self._av.FFmpegError:
                    self.bad += 1
        except self._av.FFmpegError:  # The container is damaged from here on. The decoder still holds frames.
            self.bad += 1
            with suppress(self._av.FFmpegError):
                yield from self._stream.decode()


class CameraReader:
    """Reads a camera or a stream, with the members of a `VideoReader`."""

    length = None
    bad = 0

    def __init__(self, source: Input) -> None:
        location = source.location
        self._capture = (
            cv2.VideoCapture(int(location)) if location.isdecimal() else cv2.VideoCapture(location)
        )
        if not self._capture.isOpened():
            raise DataError(
                f"The camera or stream {source.title} cannot be opened. Is it connected, and free?"
            )
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # The default differs between versions.
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.rate = _as_rate(rate) if rate <= 1000 else USUAL_RATE  # Some streams give their clock's rate.
        self.good = 0

    def read(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Image]]:
        """Yield the number and the BGR pixels of each wanted frame, until there are no more."""
        for number in count():
            is_read, image = self._capture.read()
            if not is_read:
                return
            self.good += 1
            if wanted(number):
                yield number, cast(Image, image)

    def close(self) -> None:
        """Release the camera."""
        self._capture.release()


class VideoWriter:
    """Writes an MP4 file of 8-bit 4:2:0 H.264, which browsers play. The first frame decides the size.

    A file that cannot be completed, as on a full disk, is removed: no player could open it.
    """

    def __init__(self, path: Path, rate: Fraction, first: Image) -> None:
        self._av, self._path, self._is_open = import_av(), path, True
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # Never write through a link.
        # With the index first, a browser can start to play before it has the whole file.
        self._container = self._av.open(_for_ffmpeg(path), "w", "mp4", options={"movflags": "+faststart"})
        self._stream = stream = self._container.add_stream("h264", rate, {"preset": "veryfast", "crf": "20"})
        height, width = first.shape[:2]
        stream.width, stream.height = width + width % 2, height + height % 2  # 4:2:0 has only even sides.
        stream.pix_fmt = "yuv420p"
        # Untagged, players would guess another colour matrix for large frames than the one that is used.
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT601, _LIMITED_RANGE

    def write(self, image: Image, number: int) -> None:
        """Append a (height, width, 3) BGR frame, resized if need be. It stays on screen through missing numbers."""
        frame = self._av.VideoFrame.from_ndarray(image, format="bgr24")
        frame.pts = number
        with self._removing_on_error():
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Finish the file."""
        if self._is_open:
            self._is_open = False
            with self._removing_on_error():
                self._container.mux(self._stream.encode())
                self._container.close()

    @contextmanager
    def _removing_on_error(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            self._is_open = False
            with suppress(self._av.FFmpegError):
                self._container.close()
            self._path.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise OSError(error.errno, error.strerror, str(self._path)) from error
            size = f"{self._stream.width}×{self._stream.height}"
            raise RunError(f"{self._path} cannot be encoded as H.264 at {size}: {error.strerror}.") from error


def _turning(frame: VideoFrame) -> Callable[[Image], Image]:
    """Return the function that rotates and mirrors pixels as the frame's display matrix says."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return lambda image: image
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()

    def turn(image: Image) -> Image:  # The matrix takes (x, y) to (ax + cy, bx + dy).
        across, down = a, d
        if abs(b) > abs(a):
            image, across, down = cast(Image, cv2.transpose(image)), c, b
        if across < 0:
            image = cast(Image, cv2.flip(image, 1))
        return cast(Image, cv2.flip(image, 0)) if down < 0 else image

    return turn


def _as_rate(rate: float | Fraction) -> Fraction:
    """Return a frame rate as a fraction that is small enough for an MP4 file's clock."""
    return Fraction(max(rate, 0)).limit_denominator(10_000) or USUAL_RATE


def _for_ffmpeg(path: Path) -> str:
    """Return the absolute path, or FFmpeg would take what stands before a colon for a protocol."""
    return str(path.absolute())
