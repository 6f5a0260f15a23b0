"""A trained model that is called on images."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from detector.boxes import area, letterbox_ratio
from detector.datasets.images.pictures import Picture, to_bgr
from detector.errors import SettingError, did_you_mean, some_of
from detector.images import MAX_STRIDE, Channels, Image, Size
from detector.inference.backends import Backend, TorchBackend
from detector.inference.frames import Frame, Prediction, batch_frames, read_frames
from detector.inference.inputs import Input, Location, as_inputs
from detector.inference.postprocess import Thresholds, suppress_across_classes
from detector.inference.tiling import merge, windows
from detector.inference.tracking import TRACKING_CONFIDENCE, Tracker
from detector.inference.tta import TTA_CONFIDENCE, Flip, View, fuse, tta_views
from detector.structures import Detections

T = TypeVar("T")
ClassFilter = str | int | Iterable[str | int]
"""Classes, by name or by label."""

CONFIDENCE = 0.25
"""The confidence threshold for looking at detections. Evaluation's `test_conf` is far lower."""
OVERLAP = 0.2

_FLIP_SETTINGS: dict[Flip, str] = {"horizontal": "flip_prob", "vertical": "vflip_prob"}


@dataclass(frozen=True)
class Detector:
    """A trained model, as `detector.load` returns it. Call it on one image, or on many."""

    backend: Backend = field(repr=False)
    path: Path
    """The file that it was loaded from."""
    classes: tuple[str, ...]
    """The name of each label."""
    size: Size
    """The network's input, as (height, width)."""
    thresholds: Thresholds
    batch_size: int
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Those that it was loaded with, which tell `evaluate` where its data is, and TTA which flips it knows."""
    tile: int | None = None
    """The side of the tiles that it searches, in prediction and evaluation alike, unless a call gives another."""
    overlap: float = OVERLAP
    """The share of their side that those tiles have in common."""
    tta: bool = False
    """Whether it always uses test-time augmentation."""

    # An array or a string is one image, though it is also iterable.
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        pictures: Picture,
        *,
        channels: Channels | None = ...,
        tile: int | None = ...,
        overlap: float = ...,
        classes: ClassFilter | None = ...,
        agnostic: bool = ...,
        tta: bool = ...,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        pictures: Iterable[Picture],
        *,
        channels: Channels | None = ...,
        tile: int | None = ...,
        overlap: float = ...,
        classes: ClassFilter | None = ...,
        agnostic: bool = ...,
        tta: bool = ...,
    ) -> list[Detections]: ...

    def __call__(
        self,
        pictures: Picture | Iterable[Picture],
        *,
        channels: Channels | None = None,
        tile: int | None = None,
        overlap: float = OVERLAP,
        classes: ClassFilter | None = None,
        agnostic: bool = False,
        tta: bool = False,
    ) -> Detections | list[Detections]:
        """Detect objects in paths, PIL images or (height, width, 3) uint8 arrays: best first, clipped to the image.

        Arrays need `channels`: "rgb", or "bgr" as OpenCV gives them. With `tile`, squares of that side that share
        `overlap` of it are searched too, which finds small objects in large images. `classes` keeps only those
        names or labels. With `agnostic`, NMS also drops a box that overlaps a better one of another class.
        `tta` is test-time augmentation: the boxes of up to three scaled and flipped views are fused.
        """
        detect = self.with_options(tile, overlap, tta)._search(classes, agnostic)
        if isinstance(pictures, str | np.ndarray) or not isinstance(pictures, Iterable):
            return detect([to_bgr(pictures, channels)])[0]
        return detect(to_bgr(picture, channels) for picture in pictures)

    def stream(
        self,
        sources: Location | Iterable[Location] | Iterable[Input],
        *,
        stride: int = 1,
        track: bool = False,
        tile: int | None = None,
        overlap: float = OVERLAP,
        classes: ClassFilter | None = None,
        agnostic: bool = False,
        tta: bool = False,
    ) -> Generator[Prediction, None, None]:
        """Yield a `Prediction` for each image or frame of videos, folders, patterns, cameras or streams.

        Memory holds one batch, however long the source. `stride` takes every Nth frame of a video. `track` gives
        the detections `track_ids`. The rest is as for a call. What cannot be read is logged and passed over.
        """
        frames = read_frames(as_inputs(sources), stride)
        tracker = Tracker(self.thresholds.confidence) if track else None
        detector = self.down_to(TRACKING_CONFIDENCE) if track else self
        detector = detector.with_options(tile, overlap, tta)
        batch_size = self.batch_size if detector.tile is None else 1  # An image's tiles fill the batches.
        return _predictions(frames, batch_size, detector._search(classes, agnostic), tracker)

    @property
    def views(self) -> list[View]:
        """The ways in which the network sees each image or tile. TTA uses only flips that training used."""
        if not self.tta:
            return [View(self.size, self.size)]
        flips = [flip for flip, setting in _FLIP_SETTINGS.items() if self.settings.get(setting)]
        return tta_views(self.size, flips, resizable=isinstance(self.backend, TorchBackend))

    @property
    def options_summary(self) -> str:
        """Its tiles and TTA in words, or an empty string if it has neither."""
        parts = [] if self.tile is None else [f"tiles of {self.tile} that overlap by {self.overlap:g}"]
        if self.tta:
            parts.append(f"test-time augmentation at {', '.join(map(str, self.views))}")
        return " and ".join(parts)

    def with_options(self, tile: int | None, overlap: float, tta: bool) -> "Detector":
        """Return this detector with tiles and TTA where they are asked for, and with its own where not."""
        check_slicing(tile, overlap)
        detector = self if tile is None else replace(self, tile=tile, overlap=overlap)
        return replace(detector, tta=True) if tta else detector

    def down_to(self, confidence: float) -> "Detector":
        """Return this detector with its confidence threshold lowered to `confidence`, if it is higher."""
        lowered = min(confidence, self.thresholds.confidence)
        return replace(self, thresholds=self.thresholds._replace(confidence=lowered))

    def detect_batch(self, letterboxed: Tensor, image_sizes: Sequence[Sequence[int]]) -> list[Detections]:
        """Detect in a (batch, 3, height, width) uint8 BGR batch, and scale the boxes back to each image's size.

        Evaluation and prediction both come through here.
        """
        pairs = zip(self.backend.detect(letterboxed, self.thresholds), image_sizes, strict=True)
        with np.errstate(over="ignore"):  # An untrained model's boxes can be of any size.
            return [
                replace(found, boxes=found.boxes / letterbox_ratio(size, self.size)) for found, size in pairs
            ]

    def _search(
        self, classes: ClassFilter | None, agnostic: bool
    ) -> Callable[[Iterable[Image]], list[Detections]]:
        """Check the options, and return the function that detects with them in BGR images."""
        labels = None if classes is None else _labels_of(classes, self.classes)

        # This follows the backend's own NMS, so that an export with NMS in its graph gives the same.
        def narrow(found: Detections) -> Detections:
            if labels is not None:
                found = found[np.isin(found.labels, labels)]
            return suppress_across_classes(found, self.thresholds.nms) if agnostic else found

        def in_tiles(image: Image) -> Detections:
            seen = windows((image.shape[0], image.shape[1]), self.tile, self.overlap)
            each = self._detect(image[y1:y2, x1:x2] for x1, y1, x2, y2 in seen)
            return merge([narrow(found) for found in each], seen, agnostic)

        def detect(images: Iterable[Image]) -> list[Detections]:
            results = map(narrow, self._detect(images)) if self.tile is None else map(in_tiles, images)
            return [replace(found, classes=self.classes) for found in results]

        return detect

    def _detect(self, images: Iterable[Image]) -> list[Detections]:
        if not self.tta:
            return [found for [found] in self._detect_in_views(images)]
        each = self.down_to(TTA_CONFIDENCE)._detect_in_views(images)
        fused = (fuse(views, self.thresholds.nms) for views in each)
        return [found[found.scores >= self.thresholds.confidence] for found in fused]

    def _detect_in_views(self, images: Iterable[Image]) -> Iterator[tuple[Detections, ...]]:
        """Yield each image's detections in each of `views`, in the image's own pixels."""
        views = self.views

        def detect(view: View, inputs: Sequence[Image], sizes: Sequence[Size]) -> Iterator[Detections]:
            pixels = torch.from_numpy(np.stack(inputs)).permute(0, 3, 1, 2)
            found = replace(self, size=view.size).detect_batch(pixels, sizes)
            return map(view.unflip, map(_clipped, found, sizes), sizes)

        # Each is letterboxed as it arrives: only one is held at full size, and a video may reuse its buffer.
        fitted = ((image.shape[:2], *(view.render(image) for view in views)) for image in images)
        for batch in batched(fitted, self.batch_size):
            sizes, *inputs = zip(*batch, strict=True)
            passes = [detect(view, each, sizes) for view, each in zip(views, inputs, strict=True)]
            yield from zip(*passes, strict=True)


def check_slicing(tile: int | None, overlap: float) -> None:
    """Refuse a tile's side or an overlap that cannot be meant."""
    if tile is not None and tile < MAX_STRIDE:
        raise SettingError(f"tile is a side in pixels of at least {MAX_STRIDE}, but is {tile}.")
    if not 0 < overlap <= 0.9:
        raise SettingError(f"overlap is a share of the tile above 0 and up to 0.9, but is {overlap}.")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items, as `itertools.batched` does from Python 3.12 on."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _predictions(
    frames: Generator[Frame, None, None],
    batch_size: int,
    detect: Callable[[Iterable[Image]], list[Detections]],
    tracker: Tracker | None,
) -> Generator[Prediction, None, None]:
    with closing(frames):  # That frees a camera as soon as the caller has had enough.
        for batch in batch_frames(frames, batch_size):
            for frame, found in zip(batch, detect(frame.image for frame in batch), strict=True):
                yield Prediction(**vars(frame), detections=tracker.update(frame, found) if tracker else found)


def _labels_of(wanted: ClassFilter, classes: Sequence[str]) -> list[int]:
    """Return the labels of classes given by name or by label. Text is a name first, since names can be digits."""
    labels = []
    for each in wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]:
        if each in classes:
            labels += [label for label, name in enumerate(classes) if name == each]
        elif str(each).isdecimal() and int(each) < len(classes):
            labels.append(int(each))
        else:
            hint = did_you_mean(str(each), classes) or f" It has {some_of(classes, 10)}."
            raise SettingError(f"The model has no class {each!r}.{hint}")
    return labels


def _clipped(found: Detections, size: Size) -> Detections:
    """Clip boxes to the image, and drop those that lie wholly in the padding."""
    boxes = found.boxes.clip(0, np.array(size[::-1] * 2, found.boxes.dtype))
    return replace(found, boxes=boxes)[area(boxes) > 0]
