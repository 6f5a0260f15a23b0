import json
import weakref
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from detector.boxes import iou
from detector.drawing import draw_labelled
from detector.errors import DataError, SettingError
from detector.inference import frames
from detector.inference.inputs import Input
from detector.inference.tracking import Tracker
from detector.structures import Detections
from tests.inference.samples import CLASSES, assert_same, picture, write_picture, write_video


def test_detections_know_their_names_and_convert(small):
    found = small(picture(), channels="bgr")[1:]
    assert found.names == [CLASSES[label] for label in found.labels] != []
    assert [row["name"] for row in json.loads(found.to_json())] == found.names
    theirs = found.to_supervision()
    assert (theirs.xyxy == found.boxes).all()
    assert (theirs.class_id.tolist(), theirs["class_name"].tolist()) == (found.labels.tolist(), found.names)
    assert (len(found[:0].to_supervision()), found[:0].to_json()) == (0, "[]")
    assert Detections(found.boxes, found.scores, found.labels).names == list(map(str, found.labels))


def test_detections_draw_the_same_on_every_kind_of_image(small, tmp_path):
    path, image = write_picture(tmp_path / "a.png"), picture()
    found = small(path)[:3]
    expected = draw_labelled(image, found.boxes, found.labels, CLASSES, found.scores)
    assert (found.draw(image, channels="bgr") == expected).all()
    for drawn in (
        found.draw(path),
        found.draw(PIL.Image.open(path)),
        found.draw(image[..., ::-1], channels="rgb"),
    ):
        assert (np.asarray(drawn)[..., ::-1] == expected).all()
    assert (image == picture()).all()
    assert (replace(found, track_ids=np.array([7, -1, 9])).draw(image, channels="bgr") != expected).any()


@pytest.mark.parametrize("tile", [None, 80])
def test_a_class_filter_keeps_exactly_those_classes(small, tile):
    everything = small(picture(), channels="bgr", tile=tile)
    label = everything.labels[0]
    assert len(set(everything.labels)) > 1
    for classes in (CLASSES[label], [label], str(label)):
        found = small(picture(), channels="bgr", tile=tile, classes=classes)
        assert_same(found, everything[everything.labels == label])
    with pytest.raises(SettingError, match="no class 3"):
        small(picture(), channels="bgr", classes=[3])


def test_agnostic_nms_drops_only_boxes_under_a_better_one(small):
    model = replace(small, thresholds=small.thresholds._replace(nms=0.3))
    everything, found = (model(picture(), channels="bgr", agnostic=agnostic) for agnostic in (False, True))
    assert 0 < len(found) < len(everything)
    assert np.triu(iou(found.boxes[:, None], found.boxes), 1).max() <= 0.3
    covering = (iou(everything.boxes[:, None], found.boxes) > 0.3) & (
        everything.scores[:, None] <= found.scores
    )
    assert covering.any(axis=1).all()
    in_tiles = [
        len(model(picture(), channels="bgr", tile=80, agnostic=agnostic)) for agnostic in (False, True)
    ]
    assert in_tiles[0] > in_tiles[1] > 0


def test_a_folder_streams_its_images_and_videos_in_order(small, tmp_path):
    photos = [write_picture(tmp_path / f"{number}.png", number) for number in (2, 10)]
    clip = write_video(tmp_path / "clip.avi", [picture(seed) for seed in range(5)])
    predictions = list(small.stream(tmp_path, stride=2))
    expected = [(str(photo), None) for photo in photos] + [(str(clip), number) for number in (0, 2, 4)]
    assert [(each.file, each.number) for each in predictions] == expected
    for each in predictions:
        assert_same(each.detections, small(each.image, channels="bgr"))
    for source in (tmp_path / "absent", picture()):
        with pytest.raises(DataError):
            small.stream(source)


def test_a_batch_of_large_photos_is_not_held_at_full_size(small, tmp_path, monkeypatch):
    for number in range(8):
        write_picture(tmp_path / f"{number}.png")
    decoded, alive = [], []

    def read_image(path, read=frames.read_image):
        decoded.append(weakref.ref(image := read(path)))
        alive.append(sum(each() is not None for each in decoded))
        return image

    assert frames.MAX_BATCH_BYTES <= 48_000_000 * 3
    monkeypatch.setattr(frames, "MAX_BATCH_BYTES", picture().nbytes)
    monkeypatch.setattr(frames, "read_image", read_image)
    assert sum(1 for _ in replace(small, batch_size=8).stream(tmp_path)) == 8
    assert max(alive) <= 2


def test_ids_follow_objects_through_changes_of_order_weak_frames_and_empty_ones():
    tracker, source, ids = Tracker(0.25), Input("video", "a", "a", "a"), []
    for number, scores in enumerate([(0.9, 0.3), (0.9, 0.3), (0.4, 0.8), (0.15, 0.8), (0, 0), (0.9, 0.3)]):
        boxes = np.array([[0, 0, 40, 40], [100, 0, 140, 40]]) + 3.0 * number
        found = Detections(boxes, np.array(scores), np.arange(2))[np.argsort(scores)]
        found = tracker.update(frames.Frame(source, picture(), number), found[found.scores > 0])
        ids.append({row["name"]: row["track_id"] for row in found.to_dicts()})
    both = {"0": 2, "1": 1}
    assert ids == [{"0": None, "1": None}, both, both, {"1": 1}, {}, both]
