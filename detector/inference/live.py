"""Cameras and streams, read through OpenCV. They do not wait for the detector, so only their newest frame is kept."""

import os
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from queue import Empty, Queue
from typing import cast

import cv2
from loguru import logger

from detector.errors import DataError, RunError
from detector.images import Image
from detector.inference.inputs import Input
from detector.inference.video import LEAST_SHARE_OF_LENGTH, Clock, Decoded, as_rate, check_frame_size
from detector.runtime.signals import stop_requested

RECONNECT_SECONDS = 20.0
"""How long a source that has stopped giving frames is tried again."""

# FFmpeg would print a failing URL, with its secrets. OpenCV reads this once, for the first video of any kind.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")

_TIMEOUT_MILLISECONDS, _RETRY_SECONDS, _POLL_SECONDS = 10_000, 0.5, 0.05


class SourceLost(RunError):
    """A camera or stream broke off, and did not come back."""


class LiveReader:
    """Reads a camera or a stream, with the members of a `VideoReader`. A URL that states its length is a recording."""

    bad = 0

    def __init__(self, source: Input) -> None:
        self._source, self._capture = source, _open(source.location)
        if not self._capture.isOpened():
            raise DataError(
                f"The camera or stream {source.title} cannot be opened. Is it connected, and free?"
            )
        self.rate = as_rate(self._capture.get(cv2.CAP_PROP_FPS))
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0) or None
        self.good = 0
        self._clock, self._is_closed = Clock(self.rate), False
        self._error: Exception | None = None

    @property
    def is_cut_off(self) -> bool:
        """Whether a recording ended well before its stated length."""
        return self.length is not None and self._clock.end * self.rate < LEAST_SHARE_OF_LENGTH * self.length

    def read(self, wanted: Callable[[int], bool]) -> Generator[Decoded, None, None]:
        """Yield every wanted frame of a recording, or else whichever is the newest each time. Raises SourceLost."""
        return self._recorded(wanted) if self.length else self._newest(wanted)

    def close(self) -> None:
        """Release the camera."""
        self._capture.release()

    def _recorded(self, wanted: Callable[[int], bool]) -> Generator[Decoded, None, None]:
        while (image := self._next()) is not None:
            seconds = self._clock.place(self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            if wanted(number := self.good - 1):
                yield Decoded(number, image, seconds)

    def _newest(self, wanted: Callable[[int], bool]) -> Generator[Decoded, None, None]:
        newest: Queue[Decoded] = Queue()
        receiver = threading.Thread(target=self._receive, args=(wanted, newest), name="live-source")
        receiver.start()
        try:
            while (receiver.is_alive() or not newest.empty()) and not stop_requested():
                with suppress(Empty):
                    yield newest.get(timeout=_POLL_SECONDS)
        finally:
            self._is_closed = True
            receiver.join()
        if self._error is not None:
            raise self._error

    @property
    def _is_needed(self) -> bool:
        """A program may end without closing its stream, and Python would wait for the receiver."""
        return not self._is_closed and threading.main_thread().is_alive()

    def _receive(self, wanted: Callable[[int], bool], newest: Queue[Decoded]) -> None:
        """Take frames as fast as they come. They are timed by their arrival, since many streams state no times."""
        try:
            while self._is_needed:
                image = self._next()
                if image is None and self.good and self._is_needed:
                    image = self._reconnect()
                if image is None:
                    return
                seconds = self._clock.place(time.perf_counter())
                if wanted(number := self.good - 1):
                    with suppress(Empty):
                        newest.get_nowait()
                    newest.put(Decoded(number, image, seconds))
        except Exception as error:
            self._error = error

    def _reconnect(self) -> Image | None:
        """Return the first frame of a new connection, or None if no more are needed."""
        title, deadline = self._source.title, time.monotonic() + RECONNECT_SECONDS
        logger.warning(f"{title} broke off. Reconnecting.")
        while self._is_needed:
            self._capture.release()
            time.sleep(_RETRY_SECONDS)
            self._capture = _open(self._source.location)
            if (image := self._next()) is not None:
                logger.info(f"{title} is back.")
                return image
            if time.monotonic() > deadline:
                raise SourceLost(
                    f"{title} broke off after {self.good:,} frames, and did not come back within "
                    f"{RECONNECT_SECONDS:g} seconds. Check its connection."
                )
        return None

    def _next(self) -> Image | None:
        is_read, image = self._capture.read()
        if not is_read:
            return None
        check_frame_size(self._source, image.shape[1], image.shape[0])
        self.good += 1
        return cast(Image, image)


def _open(location: str) -> cv2.VideoCapture:
    if location.isdecimal():
        capture = cv2.VideoCapture(int(location))
    else:
        # OpenCV's own log and its other backends would print the URL, with its secrets.
        limits = cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, cv2.CAP_PROP_READ_TIMEOUT_MSEC
        options = [each for limit in limits for each in (limit, _TIMEOUT_MILLISECONDS)]
        set_level = getattr(cv2.utils, "logging", cv2).setLogLevel  # It moved between versions.
        level = set_level(0)
        try:
            capture = cv2.VideoCapture(location, cv2.CAP_FFMPEG, options)
        finally:
            set_level(level)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # The default differs between versions.
    return capture
