"""Tables as people make them."""

import json
import os

import pytest

from detector.datasets import load_dataset
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.samples import BOXES, contents, createml, csv, pictures, splitless, write


def table(header, row):
    """A table with the text that `row` makes of each box's stem, class and corners."""
    return header + "".join(f"\n{row(stem, *box)}" for stem in BOXES for box in BOXES[stem])


def load(root, text):
    return load_dataset(write(root, {"boxes.csv": text} | pictures("images", "abc")))


def corners(stem, name, *box):
    return ",".join(map(str, (f"{stem}.jpg", name, *box)))


TABLES = {
    "an image column of any name": table(
        "id,patient,class,x1,y1,x2,y2", lambda *row: "7," + corners(*row).replace(".jpg", "")
    ),
    "no header": table("", lambda f, c, a, b, x, y: f"/old/{f}.jpg;{a};{b};{x};{y};{c}").strip(),
    "no header, and the class first": table("", corners).strip(),
    "no header, but a title": table("Pets, 2024\n", lambda *row: corners(*row) + ","),
    "a wide header": table(
        "".join(f"feature_{i}," for i in range(600)) + "file,class,x1,y1,x2,y2",
        lambda *row: "," * 600 + corners(*row),
    ),
    "percent in the header": table(
        "file,class,left (%),top (%),right (%),bottom (%)",
        lambda f, c, a, b, x, y: corners(f, c, a, b / 0.8, x, y / 0.8),
    ),
    "percent in the cells": table(
        "file,class,x1,y1,x2,y2",
        lambda f, c, a, b, x, y: corners(f, c, *(f"{n}%" for n in (a, b / 0.8, x, y / 0.8))),
    ),
    "sizes in a cell": table(
        "image,class,bbox", lambda f, c, a, b, x, y: f'{f},{c},"{[a, b, x - a, y - b]}"'
    ),
    "corners in a cell": table("image,bbox,class", lambda f, c, a, b, x, y: f"{f},{a} {b} {x} {y},{c}"),
    "an object in a cell": table(
        "image,box",
        lambda f, c, a, b, x, y: (
            f"{f},\"{{'label': '{c}', 'x': {a}, 'y': {b}, 'w': {x - a}, 'h': {y - b}}}\""
        ),
    ),
    "lists in two cells": "image,labels,bbox_xyxy\n"
    + "\n".join(f'{f},"{[box[0] for box in own]}","{[box[1:] for box in own]}"' for f, own in BOXES.items()),
    "a list without quotes": "path,annotations\n"
    + "\n".join(f"{each['image']},{json.dumps(each['annotations'])}" for each in createml()),
    "a note of two lines": table(
        "file,class,x1,y1,x2,y2,note", lambda *row: corners(*row) + ',"blurred,\nsee 2"'
    ),
    "a name beside the class's id": table(
        "file,name,x1,y1,x2,y2,class_id", lambda *row: f"{corners(*row)},{row[1][0]}"
    ),
    "a shape's type": table("file,name,x1,y1,x2,y2,type", lambda *row: corners(*row) + ",rectangle"),
}


@pytest.mark.parametrize("name", TABLES)
def test_each_table_gives_the_same_boxes(tmp_path, name):
    assert contents(load(tmp_path, TABLES[name]).splits["train"]) == BOXES


HEADER = "file,class,xmin,ymin,xmax,ymax,note\n"
SPREAD = [(60 + i, 5 + i, 90 + i, 30 + i) for i in range(8)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + 'a.jpg,cat,1,1,9,9,\nb.jpg,cat,1,1,9,9,"odd\nc.jpg,cat,1,1,9,9,', "line 3 opens a quote"),
        (
            HEADER + 'a.jpg,cat,1,1,9,9,"odd\nb.jpg,cat,1,1,9,9,"odd\nc.jpg,cat,1,1,9,9,',
            "line 2 opens a quote",
        ),
        (HEADER + 'a.jpg,cat,1,1,9,9,\nb.jpg,"cat,1,1,9,9,', "line 3 opens a quote"),
        (
            HEADER + "".join(f"a.jpg,cat,{a},{x},{b},{y}\n" for a, b, x, y in SPREAD),
            "like xmin, xmax, ymin, ymax",
        ),
        (
            HEADER + "".join(f"a.jpg,cat,{b},{a},{y},{x}\n" for a, b, x, y in SPREAD),
            "like ymin, xmin, ymax, xmax",
        ),
        ('image,bbox\na.jpg,"[5, 5, 20, 20]"', "bbox_xyxy or bbox_xywh"),
        ('image,bbox\na.jpg,"[5, 5, 20]"', "line 2: expected a box"),
        (
            table("file,defect_type,x1,y1,x2,y2,name", lambda *row: corners(*row) + ",Al"),
            "'defect_type', 'name'",
        ),
        (table("file,defect,x1,y1,x2,y2,name", lambda *row: corners(*row) + ",Al"), "'defect', 'name'"),
        (csv() + "a.jpg,200,90,cat,1,1,9,9", "two sizes for 'a.jpg'"),
    ],
)
def test_a_table_that_could_teach_a_wrong_label_is_refused(tmp_path, text, cause):
    with pytest.raises(DataError, match=cause):
        load(tmp_path, text)


def test_the_class_column_and_the_unused_ones_are_stated(tmp_path):
    [problem] = load(tmp_path, table("file,cell_type,x1,y1,x2,y2,ward", corners)).problems
    assert problem.kind is Kind.CLASS_FIELD
    assert problem.detail.index("cell_type") < problem.detail.index("ward")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
class TestPipes:
    @pytest.mark.parametrize("name", ["notes.json", "more.csv", "set.zip", "val.txt", "x.yaml", "images/a"])
    def test_one_among_other_files_is_passed_over(self, tmp_path, name):
        os.mkfifo(write(tmp_path, splitless("coco")) / name)
        assert contents(load_dataset(tmp_path).splits["train"]) == BOXES

    @pytest.mark.parametrize(
        ("format", "name"), [("yolo", "labels/d.txt"), ("voc", "Annotations/d.xml"), ("csv", "classes.txt")]
    )
    def test_one_in_place_of_labels_is_refused(self, tmp_path, format, name):
        os.mkfifo(write(tmp_path, splitless(format)) / name)
        with pytest.raises(DataError, match="not a regular file"):
            load_dataset(tmp_path)
