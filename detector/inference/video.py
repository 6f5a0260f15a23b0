"""Video files, read and written a frame at a time through PyAV."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from io import FileIO
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import cv2
import numpy as np

from detector.datasets.images.decode import IMAGE_SUFFIXES
from detector.errors import DataError, RunError
from detector.extras import import_extra
from detector.images import Image
from detector.inference.inputs import Input
from detector.resources import usable_cores

if TYPE_CHECKING:
    from av import Packet, VideoFrame

USUAL_RATE = Fraction(30)
"""Frames a second, for a source that does not tell."""

MAX_FRAME_PIXELS = 8192 * 8192
LEAST_SHARE_OF_LENGTH = 0.9
"""Some containers only estimate their length."""

_MAX_DECODED_PIXELS = 2 * MAX_FRAME_PIXELS  # FFmpeg's own limit, with room for the padding that it counts.
_INSTANT = 1e-6
_FEWEST_TICKS = 10_000  # In a second of a copy's clock.
_MOST_ENCODING_THREADS = 8  # Each holds frames, and so many outrun the drawing.
_CONVERTING_THREADS = 1  # More cost time, on cores that the other stages use.
_BT601, _LIMITED_RANGE = 6, 1  # As FFmpeg numbers them.


def import_av() -> ModuleType:
    """Import PyAV. It is an extra because its wheels hold the x264 and x265 encoders, which are under the GPL."""
    return import_extra("av", "video", "Reading or writing a video file")


class Decoded(NamedTuple):
    """What a reader yields. The fields are those of a `Frame`."""

    number: int
    image: Image
    time: float
    duration: float | None = None


class Clock:
    """Turns frames' timestamps, which may be missing, repeat or start anew, into rising seconds from the first."""

    def __init__(self, rate: Fraction) -> None:
        self._period = float(1 / rate)
        self._origin: float | None = None
        self._stamp, self._time = 0.0, -self._period

    @property
    def end(self) -> float:
        """When the next frame would be due."""
        return self._time + self._period

    def place(self, stamp: float | None) -> float:
        """Return the next frame's time."""
        time = self.end
        if stamp is not None:
            self._origin = stamp - time if self._origin is None else self._origin
            if stamp - self._origin > self._time + _INSTANT:
                time = stamp - self._origin
            elif stamp > self._stamp:  # Behind since a jump, and it must not fall further behind.
                time = min(time, self._time + stamp - self._stamp)
            self._stamp = stamp
        self._time = time
        return time


class VideoReader:
    """Reads a video file as a player shows it, upright and with square pixels, and goes on past damaged frames."""

    def __init__(self, source: Input) -> None:
        self._av = av = import_av()
        self._source, limit = source, {"max_pixels": str(_MAX_DECODED_PIXELS)}
        with ExitStack() as stack:
            try:
                file = _to_probe(Path(source.location), stack)
                self._container = stack.enter_context(
                    av.open(file, "r", options=limit, metadata_errors="replace")
                )
            except (av.FFmpegError, OSError) as error:
                cause = (
                    error.strerror if isinstance(error, OSError) else "it is damaged, cut off, or not a video"
                )
                raise DataError(f"{source.title}: {cause}.") from None
            self._stream = stream = self._container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise DataError(f"{source.title}: it holds no video of a kind that can be decoded.")
            check_frame_size(source, stream.width, stream.height)
            self.close = stack.pop_all().close
        stream.codec_context.options = limit
        self._converter = av.video.reformatter.VideoReformatter()  # Each frame would set up its own.
        stated = stream.average_rate or stream.guessed_rate or 0
        self.rate = as_rate(stated, is_counted=stream.frames > 0)
        self._seconds = max((self._container.duration or 0) / av.time_base, stream.frames / self.rate)
        self.length: int | None = stream.frames or round(self._seconds * self.rate) or None
        """How many frames the file claims to have. Some containers only give an estimate."""
        self.good = self.bad = 0
        """How many frames have been decoded so far, and how many could not be."""
        self._reached = 0.0
        """The seconds that the packets so far cover, with the sound's, which may outlast the pictures."""
        self._awaited: list[int] = []
        """The timestamps of the packets whose frames have not come."""

    @property
    def is_cut_off(self) -> bool:
        """Whether the file, once read, fell short both in frames and in time. At a variable rate, one misleads."""
        share = 1 if self.bad else LEAST_SHARE_OF_LENGTH  # A file that ends within a frame is cut off.
        has_fewer = self.good + self.bad < share * (self.length or 0)
        return has_fewer and self._reached + 0.5 / self.rate < share * self._seconds

    def read(self, wanted: Callable[[int], bool]) -> Generator[Decoded, None, None]:
        """Yield each wanted frame. Bad frames keep their numbers."""
        number, turn, clock = -1, None, Clock(self.rate)
        for frame in self._decoded():
            unplaced = self.good + self.bad - (number + 1)
            # Frames are stored out of order, so only the timestamps tell where the bad ones belong.
            if frame.pts is not None:
                passed = sum(pts < frame.pts for pts in self._awaited)
                self._awaited = [pts for pts in self._awaited if pts > frame.pts]
                unplaced = passed if unplaced > 0 else 0
            number += unplaced + 1
            self.good += not frame.is_corrupt
            self.bad += frame.is_corrupt
            self.bad = max(self.bad, number + 1 - self.good)  # Those that depended on a bad one are lost too.
            turn, time = turn or _turning(frame), clock.place(frame.time)
            if wanted(number) and not frame.is_corrupt:
                duration = float(frame.duration * self._stream.time_base) if frame.duration else None
                yield Decoded(number, turn(self._pixels(frame)), time, duration)

    def _pixels(self, frame: VideoFrame) -> Image:
        width = max(round(frame.width * (self._stream.sample_aspect_ratio or 1)), 1)
        check_frame_size(self._source, width, frame.height)
        converted = self._converter.reformat(frame, width=width, format="bgr24", threads=_CONVERTING_THREADS)
        return cast(Image, converted.to_ndarray())

    def _decoded(self) -> Iterator[VideoFrame]:
        start = (self._container.start_time or 0) / self._av.time_base
        try:
            for packet in self._container.demux():
                if packet.pts is not None:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self._reached = max(self._reached, end - start)
                if packet.stream.index != self._stream.index:
                    continue
                if packet.pts is not None and not packet.is_discard:
                    self._awaited.append(packet.pts)
                if packet.is_corrupt:
                    self.bad += 1
                    continue
                try:
                    yield from packet.decode()
                except self._av.FFmpegError:
                    self.bad += 1
        # The container is damaged from here on, or PyAV meets a stream that it has not listed.
        except (self._av.FFmpegError, IndexError):
            self.bad += 1
            with suppress(self._av.FFmpegError):
                yield from self._stream.decode()  # The decoder still holds frames.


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
        # With B-frames, a file of variable rate would state a wrong length.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        self._stream = stream = self._container.add_stream("h264", rate, options)
        # Whole frames in threads, and not slices of one: then `write` returns while the encoder works.
        stream.thread_type, stream.thread_count = "FRAME", min(usable_cores(), _MOST_ENCODING_THREADS)
        self._tick = Fraction(1, rate.numerator * math.ceil(_FEWEST_TICKS / rate.numerator))
        stream.time_base = stream.codec_context.time_base = self._tick
        self._pts = -1
        self._durations: dict[int | None, int] = {}
        height, width = first.shape[:2]
        stream.width, stream.height = width + width % 2, height + height % 2  # 4:2:0 has only even sides.
        stream.pix_fmt = "yuv420p"
        # Untagged, players would guess another colour matrix for large frames than the one that is used.
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT601, _LIMITED_RANGE

    def write(self, image: Image, time: float, duration: float) -> None:
        """Append a (height, width, 3) BGR frame, resized if need be. It stays until the next, or for `duration`."""
        frame = self._av.VideoFrame.from_ndarray(image, format="bgr24")
        frame.pts = self._pts = max(round(time / self._tick), self._pts + 1)
        self._durations[frame.pts] = max(round(duration / self._tick), 1)
        with self._removing_on_error():
            self._mux(self._stream.encode(frame))

    def close(self) -> None:
        """Finish the file."""
        if self._is_open:
            self._is_open = False
            with self._removing_on_error():
                self._mux(self._stream.encode())
                self._container.close()

    def _mux(self, packets: list[Packet[Any]]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts)
        self._container.mux(packets)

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


def check_frame_size(source: Input, width: int, height: int) -> None:
    """Refuse a frame of more than `MAX_FRAME_PIXELS`. A small file can hold very large ones."""
    if width * height > MAX_FRAME_PIXELS:
        raise DataError(
            f"{source.title}: its frames of {width}×{height} have more than {MAX_FRAME_PIXELS:,} pixels. Shrink it."
        )


def as_rate(rate: float | Fraction, is_counted: bool = False) -> Fraction:
    """Return a frame rate as a fraction that is small enough for an MP4 file's clock.

    Unless it comes from counting the frames, 1,000 or more is the rate of the source's clock, as in a browser's WebM.
    """
    if rate >= 1000 and not is_counted:
        return USUAL_RATE
    return Fraction(max(rate, 0)).limit_denominator(10_000) or USUAL_RATE


def _for_ffmpeg(path: Path) -> str:
    """Return the absolute path, or FFmpeg would take what stands before a colon for a protocol."""
    return str(path.absolute())


def _to_probe(path: Path, stack: ExitStack) -> str | FileIO:
    """Hide an image's suffix, which FFmpeg would believe rather than the content."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return _for_ffmpeg(path)
    file = stack.enter_context(FileIO(path))
    file.name = "video"
    return file
