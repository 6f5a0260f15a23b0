"""Datasets as real tools exported them."""

import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.errors import DataError
from tests.datasets.samples import contents

NO_SIZES = "missing or unreadable.*state no sizes"

# Images and boxes in each split, or the cause of the refusal.
OUTCOMES = {
    "coco": {"train": (50, 470), "val": (200, 1519)},
    "bccd": {"train": (205, 2804), "val": (87, 1137)},
    "aquarium": {"train": (448, 3324), "val": (127, 909)},
    "cocoapi": {"val": (100, 839)},
    "exports/labelstudio/coco": {"train": (250, 405)},
    "exports/labelstudio/yolo": NO_SIZES,
    "exports/datumaro/coco_dataset/coco_instances": {"train": (1, 1), "val": (1, 2)},
    "exports/datumaro/coco_dataset/coco_roboflow": {"train": (1, 1), "val": (1, 2)},
    "exports/datumaro/coco_dataset/mmdet_coco": {"train": (1, 1), "val": (1, 2)},
    "exports/datumaro/cvat_dataset/for_images/export_project": dict.fromkeys(
        ["train", "val", "test"], (2, 2)
    ),
    "exports/datumaro/cvat_dataset/for_images/export_task": {"train": (2, 1)},
    "exports/datumaro/roboflow_dataset/coco": {"train": (2, 2), "val": (1, 2)},
    "exports/datumaro/roboflow_dataset/voc": {"train": (2, 2), "val": (1, 2)},
    "exports/datumaro/roboflow_dataset/yolo": {"train": (2, 2), "val": (1, 2)},
    "exports/datumaro/voc_dataset/voc_dataset1": {"train": (1, 2), "test": (1, 0)},
    "exports/datumaro/voc_dataset/voc_dataset2": NO_SIZES,
    "exports/datumaro/voc_dataset/voc_dataset3": {"train": (1, 1)},
    "exports/datumaro/yolo_dataset/annotations": {"train": (1, 2)},
    "exports/datumaro/yolo_dataset/labels": {"train": (1, 2), "val": (1, 2)},
    "exports/datumaro/yolo_dataset/strict": {"train": (1, 2)},
}
WITHOUT_IMAGES = ("cocoapi", "exports/labelstudio/coco")


@pytest.mark.parametrize(("name", "outcome"), OUTCOMES.items(), ids=list(OUTCOMES))
def test_each_export_loads_or_is_refused_with_its_cause(real_data, name, outcome):
    if isinstance(outcome, str):
        with pytest.raises(DataError, match=outcome):
            load_dataset(real_data / name, need_images=False)
    else:
        dataset = load_dataset(real_data / name, need_images=name not in WITHOUT_IMAGES)
        assert {split: (len(index), len(index.boxes)) for split, index in dataset.splits.items()} == outcome


@pytest.mark.parametrize(
    "name",
    [
        "coco_format_v1",
        "coco_format_v2",
        "cvat_format",
        "yolo_format",
        "../../../../inputs/real_openimages_csv",
    ],
)
def test_six_exports_of_one_set_hold_the_same_boxes(real_data, name):
    def rows(export):
        folder = real_data / "exports/voc100"
        index = load_dataset(folder / "gts" / export, images=folder / "images").splits["train"]
        found = [(stem, *box) for stem, boxes in contents(index).items() for box in boxes]
        return sorted(found, key=lambda row: (*row[:2], *map(round, row[2:])))

    ours, reference = rows(name), rows("pascalvoc_format")
    assert len(reference) == 273
    assert [row[:2] for row in ours] == [row[:2] for row in reference]
    np.testing.assert_allclose([row[2:] for row in ours], [row[2:] for row in reference], rtol=0, atol=0.01)


# Images, boxes and the kinds of problem.
OTHER_TOOLS = {
    "real_createml": (2, 7, {"MERGED_LABELS"}),
    "real_cvat_ellipses_crowd": (4, 23, {"CVAT_MASK", "UNUSED_FIELD"}),
    "real_labelme_json": (1, 4, {"BOX_FROM_POLYGON", "NOT_A_BOX"}),
    "real_via_json": (1, 4, {"BOX_FROM_POLYGON", "NOT_A_BOX", "UNREADABLE_IMAGE", "CLASS_FIELD"}),
    "real_voc_beside_csv": (2, 44, {"MERGED_LABELS", "CLASS_FIELD"}),
    "real_labelstudio_json": (2, 4, {"OTHER_ANNOTATION"}),
}


@pytest.mark.parametrize("name", OTHER_TOOLS)
def test_other_tools_files_give_their_boxes(real_data, name):
    dataset = load_dataset(real_data.parent / "inputs" / name, need_images=name != "real_labelstudio_json")
    index = dataset.splits["train"]
    assert (len(index), len(index.boxes), {each.kind.name for each in dataset.problems}) == OTHER_TOOLS[name]
