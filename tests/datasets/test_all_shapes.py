import json

import cv2
import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.write import write_dataset
from detector.tasks import Skeleton
from tests.datasets.formats.test_tool_shapes import DAMAGED, POLYGONS, ROTATED, in_cvat
from tests.datasets.samples import cvat, pictures, write
from tests.datasets.test_write import POSE_BOXES, POSES, SKELETON, dataset_of

BOXED = in_cvat('<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>')


def check(cli, root):
    result = cli("check", root / "set", "--json", root / "report.json", "--output", root / "sheets")
    assert result.returncode == 0
    return result.stdout, json.loads((root / "report.json").read_text())


@pytest.mark.parametrize(
    ("files", "tasks"),
    [
        (BOXED, ["boxes"]),
        (ROTATED["CVAT"], ["boxes", "rotated"]),
        (POLYGONS["VIA"], ["boxes", "rotated", "masks"]),
    ],
)
def test_check_names_the_tasks_that_the_labels_allow(cli, tmp_path, files, tasks):
    write(tmp_path / "set", files | pictures("images", "a"))
    text, report = check(cli, tmp_path)
    assert report["tasks"] == dict.fromkeys(tasks, 1)
    assert [name for name in ("boxes", "rotated", "keypoints", "masks") if f"task={name}:" in text] == tasks


@pytest.mark.parametrize(
    ("skeleton", "fact"), [(SKELETON, "swaps left_ear and right_ear"), (Skeleton.of([*"abc"]), "flip_idx")]
)
def test_check_says_whether_it_knows_how_keypoints_flip(cli, tmp_path, skeleton, fact):
    dataset = dataset_of(tmp_path, POSE_BOXES, skeleton=skeleton, keypoints=POSES)
    write_dataset(dataset, tmp_path / "set", "cvat", copy_images=True)
    text, report = check(cli, tmp_path)
    assert fact in text
    assert report["tasks"] == {"boxes": 3, "keypoints": 2}
    assert Skeleton.from_stored(report["skeleton"]) == skeleton


def test_the_sheet_shows_a_mask_where_it_is(cli, tmp_path):
    sheets = []
    for name, files in {"box": BOXED, "mask": POLYGONS["CVAT"]}.items():
        write(tmp_path / name / "set", files | pictures("images", "a"))
        check(cli, tmp_path / name)
        sheets.append(cv2.imread(str(tmp_path / name / "sheets/labels.jpg")).astype(int))
    differs = np.abs(sheets[0] - sheets[1]).max(axis=2) > 12
    scale = 4.8
    assert differs.sum() == pytest.approx(750 * scale**2, rel=0.15)


@pytest.mark.parametrize("subsets", [None, {"a": "test", "b": "train"}])
def test_a_damaged_mask_is_reported_and_costs_no_box(cli, tmp_path, subsets):
    text = cvat("ab", subsets).replace(
        "</image>", '<mask label="cat" left="1" top="1" width="9" height="9" rle="3"/></image>', 1
    )
    write(tmp_path / "set", {"annotations.xml": text} | pictures("images", "ab"))
    _, report = check(cli, tmp_path)
    assert sum(split["boxes"] for split in report["splits"].values()) == 4
    [detail] = [each["detail"] for each in report["problems"] if each["kind"] == "unread_shapes"]
    assert "rle" in detail


def test_convert_says_that_damaged_shapes_are_left_behind(cli, tmp_path):
    write(tmp_path / "set", DAMAGED["no PNG"] | pictures("images", "a"))
    result = cli("convert", tmp_path / "set", tmp_path / "out", "--to", "cvat")
    assert "no PNG" in result.stdout
    assert len(load_dataset(tmp_path / "out").splits["train"].boxes) == 1
