import numpy as np
import pytest

from detector.inference import frames
from detector.inference.inputs import Input
from detector.inference.tracking import Tracker
from detector.structures import Detections
from tests.inference.samples import picture


def test_ids_follow_objects_through_changes_of_order_weak_frames_and_empty_ones():
    tracker, source, ids = Tracker([0.25] * 2), Input("video", "a", "a", "a"), []
    for number, scores in enumerate([(0.9, 0.3), (0.9, 0.3), (0.4, 0.8), (0.15, 0.8), (0, 0), (0.9, 0.3)]):
        boxes = np.array([[0, 0, 40, 40], [100, 0, 140, 40]]) + 3.0 * number
        found = Detections(boxes, np.array(scores), np.arange(2))[np.argsort(scores)]
        found = tracker.update(frames.Frame(source, picture(), number), found[found.scores > 0])
        ids.append({row["name"]: row["track_id"] for row in found.to_dicts()})
    both = {"0": 1, "1": 2}
    assert ids == [{"0": None, "1": None}, both, both, {"1": 2}, {}, both]


def test_an_object_below_the_threshold_of_its_class_starts_no_track():
    tracker, source = Tracker([0.8, 0.2]), Input("video", "a", "a", "a")
    found = Detections(np.array([[0.0, 0, 40, 40], [100, 0, 140, 40]]), np.array([0.5, 0.5]), np.arange(2))
    for number in range(3):
        tracked = tracker.update(frames.Frame(source, picture(), number), found)
    assert tracked.labels.tolist() == [1]
    assert tracked.track_ids.tolist() == [1]


def ids_of(sightings, stride=1):
    """Track one box of 70 pixels, given each frame's time, and the box's left side and label."""
    tracker, source, ids = Tracker([0.25] * 2), Input("video", "a", "a", "a"), []
    for number, (time, left, label) in enumerate(sightings):
        found = Detections(np.array([[left, 0, left + 70.0, 70]]), np.array([0.9]), np.array([label]))
        frame = frames.Frame(source, picture(), number * stride, stride=stride, time=time)
        ids += tracker.update(frame, found).track_ids.tolist()
    return ids


@pytest.mark.parametrize("stride", [1, 2, 4, 8])
def test_a_moving_object_keeps_its_id_at_any_stride(stride):
    numbers = range(0, 6 * stride, stride)
    assert ids_of([(number / 30, 20 * number, 0) for number in numbers], stride) == [-1] + [1] * 5


def test_a_track_moves_on_by_the_time_that_has_passed():
    times = [*np.arange(10) / 30, 0.8, 1.3, 1.33]
    assert ids_of([(time, 600 * time, 0) for time in times]) == [-1] + [1] * 12


def test_a_time_lapse_is_tracked():
    assert ids_of([(60.0 * minute, 0, 0) for minute in range(4)]) == [-1, 1, 1, 1]


def test_an_id_never_passes_to_another_class():
    assert ids_of([(number / 30, 0, number // 3) for number in range(6)]) == [-1, 1, 1, -1, 2, 2]
