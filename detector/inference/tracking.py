"""Following objects from frame to frame, with the `trackers` package's ByteTrack."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from detector.extras import import_extra
from detector.inference.frames import Frame
from detector.inference.video import USUAL_RATE
from detector.structures import NO_TRACK, Detections

TRACKING_CONFIDENCE = 0.1
"""The confidence threshold to detect at: ByteTrack follows a half-hidden object by its weak detections."""

_LONGEST_STEP = 0.9
"""Seconds. ByteTrack drops what it has not seen for a second, which in a time-lapse would be everything."""
_BUFFER_PER_FRAME, _LARGEST_BUFFER = 0.15, 1.0
"""Boxes are matched by buffered IoU (Yang et al., 2023), since objects move further when frames are far apart. They
grow on each side by this share of their size for each frame that is missing from the usual rate."""


@dataclass
class _Sequence:
    trackers: dict[int, Any] = field(default_factory=dict)
    """One for each label."""
    ids: dict[tuple[int, int], int] = field(default_factory=dict)
    """Our id for each label and id of its tracker."""
    time: float | None = None
    """That of the last frame."""
    clock: float = 0.0
    """The trackers' time, in which long steps are shortened."""


class Tracker:
    """Tracks the objects of each class through each video or folder of images. Ids start at 1 in each.

    Detections below the threshold of their class keep a track going, but start none and are not returned.
    """

    def __init__(self, thresholds: Sequence[float]) -> None:
        self._library = import_extra("trackers", "track", "Tracking")
        self._buffered_iou = import_extra("trackers.utils.iou", "track", "Tracking").BIoU
        self._thresholds = np.array(thresholds)
        self._sequences: dict[str, _Sequence] = defaultdict(_Sequence)

    def update(self, frame: Frame, found: Detections) -> Detections:
        """Return the next frame's detections with `track_ids`. An object gets its id in its second frame."""
        sequence, step = self._sequences[frame.source.sequence], float(frame.stride / frame.rate)
        if frame.time is not None and sequence.time is not None:
            step = frame.time - sequence.time
        sequence.time, sequence.clock = frame.time, sequence.clock + min(step, _LONGEST_STEP)
        iou = self._buffered_iou(np.clip(_BUFFER_PER_FRAME * (step * USUAL_RATE - 1), 0, _LARGEST_BUFFER))

        for label in sorted(set(found.labels.tolist()) - set(sequence.trackers)):
            sequence.trackers[label] = self._library.ByteTrackTracker(
                frame_rate=max(float(frame.rate / frame.stride), 1 / _LONGEST_STEP),
                track_activation_threshold=self._thresholds[label],
                high_conf_det_threshold=self._thresholds[label],
            )
        given = Detections(found.boxes, found.scores, found.labels).to_supervision()  # It needs no shapes.
        given.data["row"] = np.arange(len(found))  # They come back in another order.
        track_ids = np.full(len(found), NO_TRACK)
        for label, tracker in sequence.trackers.items():
            tracker.iou = iou
            tracked = tracker.update(given[found.labels == label], timestamp=sequence.clock)
            for row, own_id in zip(tracked.data.get("row", ()), tracked.tracker_id, strict=True):
                if own_id >= 0:
                    track_ids[row] = sequence.ids.setdefault((label, own_id), len(sequence.ids) + 1)
        passes = found.scores >= self._thresholds.astype(found.scores.dtype)[found.labels]
        return replace(found, track_ids=track_ids)[passes]
