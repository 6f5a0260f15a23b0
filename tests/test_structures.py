import json
from dataclasses import replace

import numpy as np
import PIL.Image

from detector.drawing import draw_labelled
from detector.structures import Detections
from tests.inference.samples import CLASSES, picture, write_picture


def test_detections_know_their_names_and_convert(small):
    found = small(picture(), channels="bgr")[1:]
    assert found.names == [CLASSES[label] for label in found.labels] != []
    assert [row["name"] for row in json.loads(found.to_json())] == found.names
    theirs = found.to_supervision()
    assert (theirs.xyxy == found.boxes).all()
    assert theirs.class_id.tolist() == found.labels.tolist()
    assert theirs["class_name"].tolist() == found.names
    assert len(found[:0].to_supervision()) == 0
    assert found[:0].to_json() == "[]"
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
