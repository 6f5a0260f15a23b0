import numpy as np

from detector.inference import frames
from detector.inference.inputs import Input
from detector.inference.tracking import Tracker
from detector.structures import Detections
from tests.inference.samples import picture


def test_ids_follow_objects_through_changes_of_order_weak_frames_and_empty_ones():
    tracker, source, ids = Tracker(0.25), Input("video", "a", "a", "a"), []
    for number, scores in enumerate([(0.9, 0.3), (0.9, 0.3), (0.4, 0.8), (0.15, 0.8), (0, 0), (0.9, 0.3)]):
        boxes = np.array([[0, 0, 40, 40], [100, 0, 140, 40]]) + 3.0 * number
        found = Detections(boxes, np.array(scores), np.arange(2))[np.argsort(scores)]
        found = tracker.update(frames.Frame(source, picture(), number), found[found.scores > 0])
        ids.append({row["name"]: row["track_id"] for row in found.to_dicts()})
    both = {"0": 2, "1": 1}
    assert ids == [{"0": None, "1": None}, both, both, {"1": 1}, {}, both]
