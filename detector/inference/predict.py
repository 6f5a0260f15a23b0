"""Running a detector over sources, a batch at a time, into writers."""

import errno
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import groupby
from pathlib import Path

from loguru import logger

from detector.datasets.images.decode import read_image
from detector.errors import DataError, RunError, SettingError, Stopped, some_of
from detector.inference.detector import Detector, batched
from detector.inference.inputs import Input
from detector.inference.video import VideoReader
from detector.inference.writers import Frame, Prediction, Quit, Writer
from detector.progress import progress
from detector.runtime.signals import StopRequests

_LEAST_SHARE_OF_FRAMES = 0.9
"""Some containers only estimate their length."""


def predict(
    detector: Detector, sources: Sequence[Input], writers: Sequence[Writer], tile: int | None, overlap: float
) -> None:
    """Run `detector` on every frame of `sources`, and pass each prediction to all writers.

    An unreadable input is named and passed over. A signal raises Stopped, with every file whole.
    """
    requests, started, frames, counts = StopRequests(), time.perf_counter(), 0, Counter[str]()
    unreadable: list[str] = []
    with requests.listening(), ExitStack() as stack, suppress(Quit):
        for writer in writers:
            stack.callback(writer.close)
        batch_size = detector.batch_size if tile is None else 1  # An image's tiles fill the batches.
        for batch in stack.enter_context(closing(_batches(sources, batch_size, unreadable))):
            results = detector([frame.image for frame in batch], channels="bgr", tile=tile, overlap=overlap)
            for frame, found in zip(batch, results, strict=True):
                frames += 1
                counts.update(detector.classes[label] for label in found.labels)
                _write(Prediction(frame, found, detector.classes), writers)
            if requests.signal:
                break
    if frames:
        milliseconds = 1000 * (time.perf_counter() - started) / frames
        tally = some_of((f"{count:,} {name}" for name, count in counts.most_common()), 10) or "nothing"
        images = "1 image" if frames == 1 else f"{frames:,} images"
        logger.info(f"Found {tally} in {images}, at {milliseconds:.0f} ms each.")
    if requests.signal:
        raise Stopped(requests.signal)
    if not frames:
        raise DataError("No source could be read.")
    if unreadable:
        logger.warning(f"{len(unreadable):,} of {len(sources):,} sources could not be read; see above.")


def check_destinations(sources: Sequence[Input], writers: Sequence[Writer], overwrite: bool) -> None:
    """Raise SettingError if a writer would replace an input, or earlier results without `overwrite`."""
    planned = (writer.path_for(source) for source in sources for writer in writers)
    if not (existing := [path for path in planned if path is not None and path.exists()]):
        return
    inputs = {Path(source.location).resolve() for source in sources}
    for path in existing:
        if path.resolve() in inputs:
            raise SettingError(
                f"The results would replace {path}, which is an input. Choose another --output."
            )
    if not overwrite:
        raise SettingError(f"{existing[0]} exists. Choose another --output, or add --overwrite.")


def _write(prediction: Prediction, writers: Sequence[Writer]) -> None:
    try:
        for writer in writers:
            writer.write(prediction)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(f"The disk is full, so the results end at {prediction.frame.source.title}.") from error


def _batches(
    sources: Sequence[Input], size: int, unreadable: list[str]
) -> Generator[list[Frame], None, None]:
    def pass_over(error: DataError) -> None:
        logger.warning(str(error))
        unreadable.append(str(error))

    for kind, group in groupby(sources, lambda source: source.kind):
        if kind == "image":
            yield from batched(_images(list(group), pass_over), size)
            continue
        for source in group:
            try:
                # Waiting for a batch to fill would make a camera lag.
                yield from batched(_video(source), 1 if kind == "live" else size)
            except DataError as error:
                pass_over(error)


def _images(sources: Sequence[Input], pass_over: Callable[[DataError], None]) -> Iterator[Frame]:
    with progress("images", len(sources)) as advance:
        for source in sources:
            try:
                yield Frame(source, read_image(Path(source.location)))
            except DataError as error:
                pass_over(error)
            advance(1)


def _video(source: Input) -> Iterator[Frame]:
    done = 0
    with closing(VideoReader(source)) as video, progress(source.title, video.length) as advance:
        for image in video:
            yield Frame(source, image, done, video.rate)
            done += 1
            advance(1)
    if not done:
        raise DataError(f"{source.title}: it gives no frames.")
    if done < _LEAST_SHARE_OF_FRAMES * (video.length or 0):
        logger.warning(
            f"{source.title} ends after {done:,} of its {video.length:,} frames. It may be cut off."
        )
