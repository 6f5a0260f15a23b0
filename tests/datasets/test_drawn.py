"""Pictures with detections drawn on them never pass for a dataset."""

import pytest

from detector.datasets import load_dataset
from detector.datasets.drawn import mark_drawn_on
from detector.errors import DataError
from tests.datasets.samples import BOXES, contents, pictures, splitless, write


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_a_marked_picture_is_refused_in_any_format(tmp_path, format):
    mark_drawn_on(write(tmp_path, splitless(format)) / "images/b.jpg")
    with pytest.raises(DataError, match=r"b\.jpg has detections drawn on it"):
        load_dataset(tmp_path)


def test_a_mark_spares_the_other_images_of_its_folder(tmp_path):
    mark_drawn_on(write(tmp_path, splitless("coco") | pictures("images", "d")) / "images/d.jpg")
    assert contents(load_dataset(tmp_path).splits["train"]) == BOXES
