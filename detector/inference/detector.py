"""A trained model that is called on images."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from loguru import logger

from detector.checkpoint.info import ModelInfo
from detector.datasets.images.pictures import Picture, to_bgr
from detector.errors import SettingError, did_you_mean, some_of
from detector.images import Channels, Image, Size
from detector.inference.frames import Frame, Prediction, batch_frames, may_overlap, read_frames
from detector.inference.inputs import Input, Location, as_inputs
from detector.inference.overlap import one_ahead
from detector.inference.tracking import TRACKING_CONFIDENCE, Tracker
from detector.standalone import (
    Confidence,
    Found,
    InferenceOptions,
    TooManyTiles,
    choose_thresholds,
    labels_named,
    narrow,
    search,
    to_image,
    views_of,
)
from detector.structures import Detections

if TYPE_CHECKING:
    from detector.inference.export_backend import ExportBackend
    from detector.inference.torch_backend import TorchBackend

ClassFilter = str | int | Iterable[str | int]
"""Classes, by name or by label."""


@dataclass(frozen=True)
class Detector:
    """A trained model, as `detector.load` returns it. Call it on one image, or on many."""

    backend: "TorchBackend | ExportBackend" = field(repr=False)
    info: ModelInfo = field(repr=False)
    options: InferenceOptions
    path: Path
    """The file that it was loaded from."""
    batch_size: int

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each label."""
        return self.info.classes

    @property
    def task(self) -> str:
        """What it finds of each object: "boxes", "rotated", "keypoints" or "masks"."""
        return self.info.task.name

    @property
    def size(self) -> Size:
        """The network's input, as (height, width)."""
        return self.options.size

    # An array or a string is one image, though it is also iterable.
    @overload
    def __call__(
        self, pictures: Picture, *, channels: Channels | None = ..., **overrides: Any
    ) -> Detections: ...

    @overload
    def __call__(
        self, pictures: Iterable[Picture], *, channels: Channels | None = ..., **overrides: Any
    ) -> list[Detections]: ...

    def __call__(
        self,
        pictures: Picture | Iterable[Picture],
        *,
        channels: Channels | None = None,
        **overrides: Any,
    ) -> Detections | list[Detections]:
        """Detect objects in paths, PIL images or (height, width, 3) uint8 arrays: best first, clipped to the image.

        Arrays need `channels`: "rgb", or "bgr" as OpenCV gives them. A model with a `pixel_range` also takes deeper
        ones, grey or in colour. `overrides` are as for `with_options`.
        """
        detector = self.with_options(**overrides)
        read = partial(to_bgr, channels=channels, pixel_range=detector.options.pixel_range)
        if isinstance(pictures, str | np.ndarray) or not isinstance(pictures, Iterable):
            return next(detector.search([read(pictures)]))
        return list(detector.search(map(read, pictures)))

    def stream(
        self,
        sources: Location | Iterable[Location] | Iterable[Input],
        *,
        stride: int = 1,
        track: bool = False,
        **overrides: Any,
    ) -> Generator[Prediction, None, None]:
        """Yield a `Prediction` for each image or frame of videos, folders, patterns, cameras or streams.

        A thread reads one batch ahead of the network. `stride` takes every Nth frame of a video. `track` gives
        the detections `track_ids`. The rest is as for a call. What cannot be read is logged and passed over.
        """
        return _one_by_one(self.with_options(**overrides).stream_batches(as_inputs(sources), stride, track))

    def stream_batches(
        self, sources: Sequence[Input], stride: int, track: bool
    ) -> Generator[list[Prediction], None, None]:
        """Yield what `stream` does, in the batches that went through the network."""
        frames = read_frames(sources, stride, self.options.pixel_range)
        if not track:
            return self._predictions(frames, None)
        tracker = Tracker(self.options.thresholds(len(self.classes)))
        return self.with_confidence_at_most(TRACKING_CONFIDENCE)._predictions(frames, tracker.update)

    def with_options(
        self,
        *,
        confidence: Confidence | None = None,
        recall: float | None = None,
        classes: ClassFilter | None = None,
        **overrides: Any,
    ) -> "Detector":
        """Return this detector with other `InferenceOptions`. One that is None stays as it is.

        `confidence` and `recall` are as for `load`. With `tile`, squares of that side that share `overlap` of it are
        searched too, which finds small objects in large images. `classes` keeps only those names or labels. With
        `agnostic`, NMS drops a box that overlaps a better one of any class, and with False an object may get several
        classes. `tta` fuses the boxes of up to three scaled and flipped views.
        """
        given = {name: value for name, value in overrides.items() if value is not None}
        if classes is not None:
            given["labels"] = _labels_of(classes, self.classes)
        try:
            options = choose_thresholds(self.options, vars(self.info), confidence, recall, logger.warning)
            options = replace(options, **given)
            self.backend.check(options)
        except ValueError as error:
            raise SettingError(str(error)) from None
        if options.overlap != self.options.overlap and not options.tile:
            raise SettingError(
                f"overlap is between tiles, and {self.path} has none. Give their side with `tile`."
            )
        return replace(self, options=options)

    def with_confidence_at_most(self, confidence: float) -> "Detector":
        """Return this detector with its confidence thresholds lowered to this, or as far as its backend goes."""
        count, floor = len(self.classes), self.backend.built_in or InferenceOptions(self.size, confidence=0)
        pairs = zip(self.options.thresholds(count), floor.thresholds(count), strict=True)
        lowered = tuple(min(own, max(confidence, least)) for own, least in pairs)
        return self.with_options(
            confidence=min(lowered), class_confidence=lowered if len(set(lowered)) > 1 else None
        )

    @property
    def thresholds(self) -> dict[str, float]:
        """The confidence threshold of each class, by name."""
        return dict(zip(self.classes, self.options.thresholds(len(self.classes)), strict=True))

    @property
    def options_summary(self) -> str:
        """Its tiles and TTA in words, or an empty string if it has neither."""
        options = self.options
        parts = [f"tiles of {options.tile} that overlap by {options.overlap:g}"] if options.tile else []
        if options.tta:
            parts.append(
                f"test-time augmentation at {', '.join(map(str, views_of(options, self.backend.resizable)))}"
            )
        return " and ".join(parts)

    def detect_letterboxed(self, batch: Any, image_sizes: Sequence[Sequence[int]]) -> list[Detections]:
        """Detect in a (batch, 3, height, width) uint8 BGR batch, as a call without tiles or TTA does in its images."""
        return [
            self._detections(narrow(to_image(found, size, self.size, self.options.clip), self.options), size)
            for found, size in zip(self.backend.detect(batch, self.options), image_sizes, strict=True)
        ]

    def search(self, images: Iterable[Image], sizes: Iterable[Sequence[int]] = ()) -> Iterator[Detections]:
        """Yield the detections in uint8 BGR images: in their own pixels, or as if they had these `sizes`."""
        own_sizes, wanted = deque[Size](), iter(sizes)

        def noted(image: Image) -> Image:
            own_sizes.append(image.shape[:2])
            return image

        try:
            for found in search(self.backend, map(noted, images), self.options, self.batch_size):
                size = next(wanted, own := own_sizes.popleft())
                yield self._detections(
                    found if size is own else found.moved(np.divide(size, own)[::-1]), size
                )
        except TooManyTiles as error:
            raise SettingError(str(error)) from None

    def _detections(self, found: Found, size: Sequence[int]) -> Detections:
        return Detections.from_found(found, (size[0], size[1]), self.classes, self.info.task)

    def _predictions(
        self, frames: Generator[Frame, None, None], track: Callable[[Frame, Detections], Detections] | None
    ) -> Generator[list[Prediction], None, None]:
        size = 1 if self.options.tile else self.batch_size  # Tiles fill the batches.
        batches = one_ahead(batch_frames(frames, size), may_overlap)
        with closing(frames), closing(batches):  # That frees a camera as soon as the caller has had enough.
            for batch in batches:
                yield [
                    Prediction(**vars(frame), detections=track(frame, found) if track else found)
                    for frame, found in zip(batch, self.search(frame.image for frame in batch), strict=True)
                ]


def _one_by_one(batches: Generator[list[Prediction], None, None]) -> Generator[Prediction, None, None]:
    with closing(batches):
        for batch in batches:
            while batch:  # Each is let go in its turn, with its annotated copy.
                yield batch.pop(0)


def _labels_of(wanted: ClassFilter, classes: Sequence[str]) -> tuple[int, ...]:
    """Return the labels of classes given by name or by label. Text is a name first, since names can be digits."""
    labels: list[int] = []
    for each in wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]:
        if not (named := labels_named(each, classes)):
            hint = did_you_mean(str(each), classes) or f" It has {some_of(classes, 10)}."
            raise SettingError(f"The model has no class {each!r}.{hint}")
        labels += named
    return tuple(labels)
