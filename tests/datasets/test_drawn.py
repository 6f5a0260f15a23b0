"""Pictures with detections drawn on them never pass for a dataset."""

import cv2
import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.drawn import mark_drawn_on
from detector.drawing import class_colour, draw_labelled
from detector.errors import DataError
from tests.datasets.samples import BOXES, CLASSES, contents, pictures, splitless, write, yolos


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_a_marked_picture_is_refused_in_any_format(tmp_path, format):
    mark_drawn_on(write(tmp_path, splitless(format)) / "images/b.jpg")
    with pytest.raises(DataError, match=r"b\.jpg has detections drawn on it"):
        load_dataset(tmp_path)


def test_a_mark_spares_the_other_images_of_its_folder(tmp_path):
    mark_drawn_on(write(tmp_path, splitless("coco") | pictures("images", "d")) / "images/d.jpg")
    assert contents(load_dataset(tmp_path).splits["train"]) == BOXES


def predictions(folder, paint, suffix=".jpg", scale=1):
    """What `predict --txt` leaves, without the mark."""
    write(folder, yolos("labels", "abc") | {"labels/classes.txt": "cat\ndog\n"})
    for stem, rows in BOXES.items():
        noise = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8)
        photo = cv2.resize(noise, None, fx=10 * scale, fy=10 * scale)
        boxes, labels = scale * np.array([row[1:] for row in rows]), [CLASSES.index(row[0]) for row in rows]
        cv2.imwrite(str(folder / f"{stem}{suffix}"), paint(photo, boxes, labels))
    return folder


@pytest.mark.parametrize(("suffix", "scale"), [(".jpg", 1), (".jpg", 12), (".png", 3)])
def test_unmarked_pictures_are_told_by_their_lines(tmp_path, suffix, scale):
    def drawn(photo, boxes, labels):
        return draw_labelled(photo, boxes, labels, CLASSES, [0.9] * len(labels))

    out = predictions(tmp_path / "out", drawn, suffix, scale)
    with pytest.raises(DataError, match="has detections drawn on it"):
        load_dataset(out)
    photos = predictions(tmp_path / "photos", lambda photo, *_: photo, suffix)
    assert contents(load_dataset(out, images=photos).splits["train"]) == BOXES


def test_an_object_in_its_class_colour_is_no_drawing(tmp_path):
    def filled(photo, boxes, labels):
        for (x1, y1, x2, y2), label in zip(boxes.astype(int), labels, strict=True):
            photo[y1 : y2 + 1, x1 : x2 + 1] = class_colour(label)
        return photo

    assert contents(load_dataset(predictions(tmp_path, filled)).splits["train"]) == BOXES
