"""Images that were resized after labelling, and what a header shows to be unused."""

from io import BytesIO

import numpy as np
import pytest
import tifffile

from detector.datasets import ImageStore, load_dataset
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.samples import BOXES, contents, counts, picture, splitless, voc, write


def scaled(factor):
    return {
        stem: [(name, *(factor * at for at in box)) for name, *box in boxes] for stem, boxes in BOXES.items()
    }


def resized(format, size, **options):
    return splitless(format) | {f"images/{stem}.jpg": picture(stem, size, **options) for stem in "abc"}


@pytest.mark.parametrize("need_images", [True, False])
@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("format", ["coco", "voc", "cvat", "labelme", "csv"])
def test_boxes_are_scaled_with_their_image(tmp_path, format, factor, need_images):
    write(tmp_path, resized(format, (int(100 * factor), int(80 * factor))))
    dataset = load_dataset(tmp_path, need_images=need_images)
    assert contents(dataset.splits["train"]) == scaled(factor)
    assert dataset.splits["train"].areas[0] == 1600 * factor**2
    assert counts(dataset) == {Kind.RESIZED_IMAGE: 3}


def test_scoring_notices_resized_images_that_are_not_where_the_labels_say(tmp_path):
    files = {
        name.replace("images/", "images/small/"): each for name, each in resized("coco", (50, 40)).items()
    }
    assert contents(load_dataset(write(tmp_path, files), need_images=False).splits["train"]) == scaled(0.5)


def test_a_resized_image_may_have_been_labelled_before_its_rotation(tmp_path):
    index = load_dataset(write(tmp_path, resized("coco", (50, 40), orientation=6))).splits["train"]
    assert contents(index) == scaled(0.5)
    assert ImageStore(index, (64, 64)).read(0).shape == (40, 50, 3)


def test_boxes_that_overshoot_the_stated_size_show_it_to_be_wrong_for_all(tmp_path):
    labels = {f"Annotations/{stem}.xml": voc(stem, size=(60, 48)) for stem in "abc"}
    dataset = load_dataset(write(tmp_path, splitless("voc") | labels))
    assert contents(dataset.splits["train"]) == BOXES
    assert counts(dataset) == {Kind.WRONG_SIZE: 3}


def test_many_boxes_that_were_scaled_already_are_not_scaled_again(tmp_path):
    boxes = [("cat", 4 * i, 3 * i, 4 * i + 20, 3 * i + 20) for i in range(20)]
    write(tmp_path, {"a.xml": voc("a", boxes, size=(200, 160)), "a.jpg": picture()})
    assert contents(load_dataset(tmp_path).splits["train"]) == {"a": boxes}


def test_images_that_were_stretched_or_cropped_are_refused(tmp_path):
    with pytest.raises(DataError, match="cropped, stretched"):
        load_dataset(write(tmp_path, resized("coco", (48, 48))))


@pytest.mark.parametrize(
    ("shape", "options", "unused"),
    [
        ((80, 100, 3), {"photometric": "rgb"}, []),
        ((80, 100, 4), {"photometric": "rgb", "extrasamples": ["unspecified"]}, ["band 4 of 4"]),
        ((80, 100, 6), {"photometric": "minisblack", "planarconfig": "contig"}, ["bands 4 to 6 of 6"]),
        ((2, 80, 100), {"photometric": "minisblack"}, ["the pages after the first"]),
    ],
)
def test_bands_and_pages_that_are_not_used_are_named(tmp_path, shape, options, unused):
    tifffile.imwrite(buffer := BytesIO(), np.zeros(shape, np.uint8), **options)
    problems = load_dataset(write(tmp_path, {"a.xml": voc("a"), "a.tif": buffer.getvalue()})).problems
    assert [problem.detail for problem in problems if problem.kind is Kind.UNUSED_PIXELS] == unused
