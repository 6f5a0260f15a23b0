"""Images and video frames on their way from the inputs to a detector, and the predictions that come of them."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from loguru import logger

from detector.datasets.images.pictures import read_picture
from detector.errors import DataError, SettingError
from detector.images import Image
from detector.inference.inputs import Input
from detector.inference.live import LiveReader
from detector.inference.video import MAX_FRAME_PIXELS, USUAL_RATE, VideoReader, import_av
from detector.progress import progress
from detector.standalone import PixelRange
from detector.structures import Detections

MAX_BATCH_BYTES = 2**27
"""A batch ends once its frames take this much at full size. Sixteen of 1080p fit, and a 48-megapixel photo is alone."""


@dataclass(frozen=True)
class Frame:
    """An image, or one frame of a video, with the input that it came from."""

    source: Input
    image: Image = field(repr=False)
    """(height, width, 3), uint8 BGR, upright."""
    number: int | None = None
    """Its place in a video, from 0. An image has none."""
    rate: Fraction = USUAL_RATE
    """The video's usual number of frames a second."""
    stride: int = 1
    """One in how many of the video's frames is read."""
    time: float | None = None
    """Its seconds since the video's first frame. An image has none."""
    duration: float | None = None
    """The seconds that the video shows it for, if that is stated."""

    @property
    def file(self) -> str:
        """The path of the image or video, the camera's number, or the stream's URL without its secrets."""
        return self.source.title


@dataclass(frozen=True, kw_only=True)
class Prediction(Frame):
    """An image or a video's frame with its detections, as `Detector.stream` yields it."""

    detections: Detections

    @cached_property
    def annotated(self) -> Image:
        """A BGR copy of the image with the detections drawn on it."""
        return self.detections.draw(self.image, channels="bgr")

    @property
    def to_label(self) -> Detections:
        """The detections that make labels. A mask without a pixel makes none."""
        found = self.detections
        return found if found.masks is None else found[np.flatnonzero([mask.area for mask in found.masks])]


def read_frames(
    sources: Sequence[Input], stride: int, pixel_range: PixelRange = "each"
) -> Generator[Frame, None, None]:
    """Yield every image, and every `stride`th frame of each video.

    A source that cannot be read is logged and passed over. If that is all of them, the end is a DataError.
    """
    if stride < 1:
        raise SettingError(f"stride is a number of frames, at least 1, but is {stride}.")
    if any(source.kind == "video" for source in sources):
        import_av()  # Now, and not after hours of images.
    return _read_all(sources, stride, pixel_range)


def batch_frames(frames: Iterable[Frame], size: int) -> Generator[list[Frame], None, None]:
    """Yield lists of up to `size` frames. Large ones come fewer at a time, and a camera's singly, or it would lag."""
    batch: list[Frame] = []
    for frame in frames:
        batch.append(frame)
        is_large = sum(each.image.nbytes for each in batch) >= MAX_BATCH_BYTES
        if len(batch) == size or is_large or frame.source.kind == "live":
            yield batch
            batch = []
    if batch:
        yield batch


def may_overlap(batch: Sequence[Frame]) -> bool:
    """Whether to go on to the next batch meanwhile. A camera would lag, and huge photos fill the memory."""
    return all(frame.source.kind != "live" and frame.image.nbytes < MAX_BATCH_BYTES for frame in batch)


def _read_all(sources: Sequence[Input], stride: int, pixel_range: PixelRange) -> Generator[Frame, None, None]:
    unreadable = 0

    def read(source: Input) -> Iterator[Frame]:
        nonlocal unreadable
        try:
            if source.kind == "image":
                yield Frame(source, read_picture(Path(source.location), pixel_range))
            else:
                yield from _read_video(source, stride)
        except DataError as error:
            logger.warning(str(error))
            unreadable += 1

    for are_images, group in groupby(sources, lambda source: source.kind == "image"):
        if are_images:
            images = list(group)
            with progress("images", len(images)) as advance:
                for source in images:
                    yield from read(source)
                    advance(1)
        else:
            for source in group:
                yield from read(source)
    if unreadable and unreadable == len(sources):
        raise DataError("No source could be read.")
    if unreadable:
        logger.warning(f"{unreadable:,} of {len(sources):,} sources could not be read; see above.")


def _read_video(source: Input, stride: int) -> Iterator[Frame]:
    def is_wanted(number: int) -> bool:
        return number % stride == 0 if source.frames is None else number in source.frames

    video = VideoReader(source) if source.kind == "video" else LiveReader(source)
    reached = 0
    with (
        closing(video),
        closing(video.read(is_wanted)) as frames,
        progress(source.title, video.length) as advance,
    ):
        for number, image, time, duration in frames:
            yield Frame(source, image, number, video.rate, stride, time, duration)
            advance(number + 1 - reached)
            reached = number + 1
            if source.frames and number == max(source.frames):
                return
    if not reached:
        raise DataError(f"{source.title}: it gives no frames, or none of up to {MAX_FRAME_PIXELS:,} pixels.")
    _warn_of_lost_frames(source.title, video)


def _warn_of_lost_frames(title: str, video: VideoReader | LiveReader) -> None:
    if not (video.bad or video.is_cut_off):
        return
    length = video.length if video.is_cut_off else video.good + video.bad
    message = f"{title}: read {video.good:,} of its {length:,} frames"
    if video.bad:
        message += f", and skipped {video.bad:,} bad {'one' if video.bad == 1 else 'ones'}"
    logger.warning(f"{message}. It may be cut off." if video.is_cut_off else f"{message}.")
