"""Following objects from frame to frame, with the `trackers` package's ByteTrack."""

from dataclasses import replace
from typing import Any

import numpy as np

from detector.extras import import_extra
from detector.inference.frames import Frame
from detector.structures import NO_TRACK, Detections

TRACKING_CONFIDENCE = 0.1
"""The confidence threshold to detect at: ByteTrack follows a half-hidden object by its weak detections."""


class Tracker:
    """Tracks objects through each video or folder of images. Ids start at 1 in each.

    Detections below `confidence` keep a track going, but start none and are not returned.
    """

    def __init__(self, confidence: float) -> None:
        self._library = import_extra("trackers", "track", "Tracking")
        self._confidence = confidence
        self._trackers: dict[str, Any] = {}

    def update(self, frame: Frame, found: Detections) -> Detections:
        """Return the next frame's detections with `track_ids`. An object gets its id in its second frame."""
        if frame.source.sequence not in self._trackers:
            self._trackers[frame.source.sequence] = self._library.ByteTrackTracker(
                frame_rate=float(frame.rate / frame.stride),
                track_activation_threshold=self._confidence,
                high_conf_det_threshold=self._confidence,
            )
        given = found.to_supervision()
        given.data["row"] = np.arange(len(found))  # They come back in another order.
        tracked = self._trackers[frame.source.sequence].update(given)
        track_ids = np.full(len(found), NO_TRACK)
        if len(tracked):
            has_id = tracked.tracker_id >= 0
            track_ids[tracked.data["row"][has_id]] = tracked.tracker_id[has_id] + 1
        return replace(found, track_ids=track_ids)[found.scores >= self._confidence]
