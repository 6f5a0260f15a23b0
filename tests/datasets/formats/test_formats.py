"""What each format's files may hold, and the right result for it."""

import json
import math
import re

import numpy as np
import pytest

from detector.datasets import load_dataset, parsing, summarize
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.samples import (
    BOXES,
    coco,
    contents,
    counts,
    createml,
    csv,
    cvat,
    labelme,
    labelstudio,
    pictures,
    region,
    splitless,
    via,
    voc,
    vocs,
    with_attributes,
    write,
    yolo,
)

FILES = {
    "result.json": "coco",
    "Annotations/a.xml": "voc",
    "labels/a.txt": "yolo",
    "data.yaml": "yolo",
    "annotations.xml": "cvat",
    "images/a.json": "labelme",
    "boxes.csv": "csv",
    "project.json": "labelstudio",
    "via.json": "via",
    "createml.json": "createml",
}


@pytest.fixture
def load(tmp_path):
    """Load the sample with one of its files replaced."""
    return lambda name, content: load_dataset(write(tmp_path, splitless(FILES[name]) | {name: content}))


def boxes(dataset):
    return contents(dataset.splits["train"])


def edited(section, at=0, **changes):
    document = coco()
    document[section][at] |= changes
    return document


SAVED_AS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", FILES)
def test_the_way_that_a_file_was_saved_makes_no_difference(load, name, saved_as):
    content = splitless(FILES[name])[name]
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    assert boxes(load(name, SAVED_AS[saved_as](text))) == BOXES


@pytest.mark.parametrize(("name", "encoding"), [("猫", "gbk"), ("kočka", "windows-1250"), ("кот", "koi8-r")])
def test_xml_is_read_in_the_encoding_that_it_declares(load, logs, name, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc("a", [(name, 1, 2, 30, 40)])
    assert name in load("Annotations/a.xml", text.encode(encoding)).classes
    assert not logs


WESTERN = ["café", "niño camión", "Fußgänger Fahrräder", "år øl", "città perché", "maçã pão", "Ölfass", "90°"]
WESTERN += [
    "niño",
    "cat pêche",
    "AÇÃO",
    "GRÖßE niño",
    "car café øl",
]  # chardet's best guess for these is wrong.


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        *((names, "cp1252") for names in WESTERN),
        ("кошка собака", "cp1251"),
        ("行人 汽车 自行车", "gb18030"),
        ("貓 狗 汽車 行人", "big5hkscs"),
        ("ねこ いぬ 自動車", "cp932"),
        ("고양이 개 사람", "cp949"),
    ],
)
def test_a_code_page_is_guessed_and_named(tmp_path, logs, names, encoding):
    names = names.split()
    lists = {"classes.txt": "\r\n".join(names).encode(encoding), "a.txt": "0 .5 .5 .2 .2"}
    xml = {"a.xml": voc("a", [(name, 1, 2, 30, 40) for name in names]).encode(encoding)}
    # Amid XML's English tags, a few names are too little evidence for any other code page.
    for folder, files in ({"yolo": lists, "voc": xml} if encoding == "cp1252" else {"yolo": lists}).items():
        assert set(load_dataset(write(tmp_path / folder, files | pictures(".", "a"))).classes) == set(names)
        assert f"read as {encoding}" in logs.pop()


def test_utf_8_is_recognised_however_late_its_first_accent_comes(load, logs):
    text = voc("a", [("café", 1, 2, 30, 40)]).replace("<size>", " " * 300_000 + "<size>")
    assert "café" in load("Annotations/a.xml", text).classes
    assert not logs


@pytest.mark.parametrize("ids", [["x", "y z", "é"], [2**40, 2**70, 5], [0, 1, 2], ["007", "7", "-1"]])
def test_coco_ids_of_any_kind_keep_their_boxes_and_come_back_as_written(load, ids):
    document = coco()
    for record, key in [(i, "id") for i in document["images"]] + [
        (a, "image_id") for a in document["annotations"]
    ]:
        record[key] = ids[record[key] - 1]
    document["annotations"] = [a | {"id": 0, "track_id": 3} for a in document["annotations"]]
    document["images"].append(document["images"][0])
    index = load("result.json", document).splits["train"]
    assert contents(index) == BOXES
    assert [index.image_id(i) for i in range(3)] == ids


@pytest.mark.parametrize(
    "document",
    [
        edited("annotations", image_id="1", category_id=1.0, bbox=["10", "20", "40.0", "40"]),
        edited("annotations", area=None, iscrowd=False, segmentation={"counts": "x"}),
        edited("annotations", area=math.nan, iscrowd="0"),
        edited("images", width="100", height=80.0),
        edited("images", width=None, height=0),
        edited("categories", name=" cat "),
        coco(first_id=0),
    ],
)
def test_coco_values_may_be_spelled_loosely(load, document):
    dataset = load("result.json", document)
    index = dataset.splits["train"]
    assert contents(index) == BOXES
    assert counts(dataset) == {}
    assert index.areas[0] == 1600
    assert not index.crowd.any()
    assert index.sizes[0].tolist() == [80, 100]


def test_coco_classes_are_ranked_by_id(load):
    document = coco()
    document["categories"] = [{"id": "10", "name": "ant"}, *reversed(document["categories"])]
    dataset = load("result.json", document)
    assert dataset.classes == ("cat", "dog", "ant")
    assert dataset.splits["train"].category_ids == (1, 2, "10")


@pytest.mark.parametrize("parent", ["pets", "dog"])
def test_an_unused_parent_category_is_no_class(load, parent):
    document = coco()
    children = [category | {"supercategory": parent} for category in document["categories"]]
    document["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]
    dataset = load("result.json", document)
    assert dataset.classes == ("cat", "dog")
    assert dataset.splits["train"].category_ids == (1, 2)
    document["annotations"][0]["category_id"] = 0
    assert boxes(load("result.json", document))["a"][0][0] == parent


def test_an_unused_category_0_that_is_nobodys_parent_stays(load):
    assert load("result.json", coco(classes=["ant", "cat", "dog"], first_id=0)).classes[0] == "ant"


@pytest.mark.parametrize(
    ("changes", "kind", "kept"),
    [
        ({"bbox": [], "segmentation": [[10, 20, 50, 30, 20, 60]]}, Kind.BOX_FROM_POLYGON, BOXES["a"]),
        ({"bbox": None}, Kind.NOT_A_BOX, BOXES["a"][1:]),
        ({"image_id": 99}, Kind.ORPHAN_BOX, BOXES["a"][1:]),
        ({"bbox": [1, None, 2, 2]}, Kind.NON_FINITE_BOX, BOXES["a"][1:]),
    ],
)
def test_incomplete_coco_annotations_are_counted(load, changes, kind, kept):
    dataset = load("result.json", edited("annotations", **changes))
    assert boxes(dataset)["a"] == kept
    assert counts(dataset) == {kind: 1}


def test_classes_with_one_name_are_merged(load):
    dataset = load("result.json", edited("categories", 1, name="cat"))
    assert dataset.classes == ("cat",)
    assert counts(dataset) == {Kind.MERGED_CLASS: 1}
    assert dataset.splits["train"].labels.tolist() == [0] * 4


def test_too_few_boxes_to_be_sure_of_corners_are_only_suspected(load):
    document = coco()
    document["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [30, 30, 90, 70]}]
    assert counts(load("result.json", document)) == {Kind.SUSPECT_BOXES: 1, Kind.CLIPPED_BOX: 1}


PART = (
    "<part><name>paw</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Annotations/a.xml", voc("a", extra=PART)),
        ("Annotations/a.xml", voc("a", size=None)),
        ("Annotations/a.xml", voc("a", size=(0, 0))),
        ("Annotations/a.xml", voc("a").replace("a.jpg", "b.jpg")),
        ("Annotations/a.xml", voc("a").replace("40.5", " 40,5 ").replace(">cat<", ">\n cat <")),
        ("Annotations/a.xml", voc("a").replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">')),
        ("Annotations/a.xml", '<?xml version="1.0" encoding="utf-16"?>' + voc("a")),
        ("Annotations/a.xml", '<?xml version="1.0" encoding="utf-16"?> ' + voc("a")),
        ("labels/a.txt", yolo("a").replace(" ", "\t")),
        ("labels/a.txt", "# made by hand\n" + yolo("a").replace("\n1 ", " # a cat\n1.0  ")),
        ("labels/a.txt", yolo("a").replace(".", ",")),
        ("labels/a.txt", yolo("a").replace(" ", ",")),
        ("labels/a.txt", yolo("a").replace(" ", ", ")),
        ("labels/a.txt", yolo("a").replace(".", ",").replace(" ", ";")),
        ("labels/a.txt", "0 0.1 0.25 0.5 0.4 0.3 0.75\n" + yolo("a").splitlines()[1]),
    ],
)
def test_other_spellings_give_the_same_boxes(load, name, text):
    dataset = load(name, text)
    assert boxes(dataset) == BOXES
    assert counts(dataset) == {}


@pytest.mark.parametrize("name", ["result.json", "Annotations/a.xml", "data.yaml", "annotations.xml"])
def test_accents_in_class_names_are_spelled_one_way(load, name):
    content = splitless(FILES[name])[name]
    text = content if isinstance(content, str) else json.dumps(content)
    assert "caf\xe9" in load(name, re.sub(r"\bcat\b", "cafe\u0301", text)).classes


def test_difficult_boxes_are_marked(load):
    index = load("Annotations/a.xml", voc("a", extra="<difficult>1</difficult>")).splits["train"]
    assert index.difficult.tolist() == [True, True, False, False]


def test_a_voc_filename_finds_the_image_of_a_renamed_xml_file(tmp_path):
    write(tmp_path, {"Annotations/0001.xml": voc("a")} | pictures("JPEGImages", "a"))
    assert boxes(load_dataset(tmp_path)) == {"a": BOXES["a"]}


def test_yaml_names_stay_text(load):
    assert load("data.yaml", "train: images\nnames: [no, 007, null, ' Cat ']").classes == (
        "no",
        "007",
        "null",
        "Cat",
    )


def test_poses_after_a_yolo_box_are_passed_over(tmp_path):
    files = {"data.yaml": "train: images\nkpt_shape: [1, 2]\nnames: [cat, dog]"}
    files["labels/a.txt"] = yolo("a").replace("\n", " 0.9 0.9\n")
    assert boxes(load_dataset(write(tmp_path, splitless("yolo") | files))) == BOXES


def test_yolo_classes_without_names_are_numbered(tmp_path):
    dataset = load_dataset(write(tmp_path, {"labels/a.txt": yolo("a")} | pictures("images", "a")))
    assert dataset.classes == ("0", "1")
    assert counts(dataset) == {Kind.UNNAMED_CLASSES: 2}


def test_cvat_shapes_become_their_upright_box_or_are_counted(load):
    shapes = """
        <polygon label="cat" points="10,20;50,30;20,60"/>
        <box label="cat" xtl="30" ytl="30" xbr="70" ybr="50" rotation="90"/>
        <ellipse label="dog" cx="50" cy="40" rx="20" ry="10"/>
        <mask label="dog" left="1" top="2" width="3" height="4" rle="12"/>
        <polyline label="cat" points="1,2;3,4"/> <points label="cat" points="1,2"/> <tag label="dog"/>
        <box label="" xtl="1" ytl="1" xbr="9" ybr="9"/>"""
    dataset = load("annotations.xml", cvat("a", shapes=shapes))
    right = [("cat", 10, 20, 50, 60), ("cat", 40, 20, 60, 60), ("dog", 30, 30, 70, 50), ("dog", 1, 2, 4, 6)]
    assert boxes(dataset) == {"a": right}
    assert counts(dataset) == {
        Kind.NOT_A_BOX: 3,
        Kind.UNNAMED_BOX: 1,
        Kind.BOX_FROM_POLYGON: 4,
        Kind.UNLABELLED_IMAGE: 2,
    }


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


UPRIGHT = tags(bndbox=tags(xmin=10, ymin=30, xmax=50, ymax=50))


@pytest.mark.parametrize(
    "shape",
    [
        tags(polygon=tags(x1=20, y1=20, x2=40, y2=30, x3=30, y3=60)),
        tags(polygon=tags(pt=tags(x=20, y=20)) + tags(pt=tags(x=40, y=60)) + tags(pt=tags(x=30, y=30))),
        tags(bndbox=tags(x0=30, y0=20, x1=40, y1=40, x2=30, y2=60, x3=20, y3=40)),
        tags(points=tags(point="20,20") + tags(point="40.0, 60") + tags(point="30,30")),
        tags(robndbox=tags(cx=30, cy=40, w=40, h=20, angle=math.pi / 2)),
        UPRIGHT + tags(attributes=tags(attribute=tags(name="rotation", value=270.0))),
    ],
)
def test_other_voc_shapes_become_their_upright_box_and_are_counted(load, shape):
    dataset = load("Annotations/a.xml", tags(annotation=tags(object=tags(name="cat") + shape)))
    assert boxes(dataset)["a"] == [("cat", 20, 20, 40, 60)]
    assert counts(dataset) == {Kind.BOX_FROM_POLYGON: 1}


def test_a_box_that_cvat_rotated_in_coco_becomes_its_upright_box(load):
    dataset = load("result.json", edited("annotations", bbox=[10, 30, 40, 20], attributes={"rotation": 90.0}))
    assert boxes(dataset)["a"][0] == ("cat", 20, 20, 40, 60)
    assert counts(dataset) == {Kind.BOX_FROM_POLYGON: 1}


def first_shape(**changes):
    document = labelme("a")
    document["shapes"][0] |= changes
    return document


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", edited("annotations", ignore=1)),
        ("result.json", edited("annotations", attributes={"ignore": True})),
        ("Annotations/a.xml", voc("a").replace("<bndbox>", "<ignore>1</ignore><bndbox>", 1)),
        ("annotations.xml", cvat().replace('"/>', '"><attribute name="ignore">true</attribute></box>', 1)),
        ("images/a.json", first_shape(flags={"ignore": True})),
        ("boxes.csv", csv().replace("ymax", "ymax,Ignore").replace("60\n", "60,TRUE\n")),
    ],
)
def test_a_box_to_ignore_is_never_trained_on(load, tmp_path, name, content):
    assert counts(load(name, content)) == {Kind.IGNORED_BOX: 1}
    index = load_dataset(tmp_path, train_on_crowds=True).splits["train"]
    assert index.crowd.tolist() == [True, False, False, False]
    assert index.targets(0)[1].tolist() == [1]


MASK = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [8000]}}


@pytest.mark.parametrize(
    ("rows", "fields", "suspected"),
    [
        ([0], MASK, 0),
        ([0], MASK | {"attributes": {"blurred": False}}, 1),
        ([0, 3], MASK, 2),
        ([0, 3], {"iscrowd": 1}, 0),
    ],
)
def test_masks_marked_as_crowds_are_named_and_can_be_trained_on(load, tmp_path, rows, fields, suspected):
    document = coco()
    for row in rows:
        document["annotations"][row] |= fields
    dataset = load("result.json", document)
    assert counts(dataset).get(Kind.MASK_CROWD, 0) == suspected
    assert dataset.splits["train"].crowd.sum() == len(rows)
    dataset = load_dataset(tmp_path, train_on_crowds=True)
    assert counts(dataset) == {}
    assert dataset.splits["train"].crowd.sum() == 0


@pytest.mark.parametrize(
    "points", ["0.7 0.6", "0.65 0.55 0.75 0.65", "0.7 0.6 0 0 0.78 0.52", "0.7 0.6 1 0.65 0.6 0.9"]
)
def test_keypoints_without_kpt_shape_never_become_a_hull(tmp_path, points):
    write(tmp_path, {"classes.txt": "cat", "c.txt": f"{yolo('c').strip()} {points}"} | pictures(".", "c"))
    dataset = load_dataset(tmp_path)
    assert boxes(dataset) == {"c": BOXES["c"]}
    assert counts(dataset) == {Kind.POSE_ROWS: 1}


@pytest.mark.parametrize("seed", range(20))
def test_rotated_yolo_boxes_are_not_taken_for_poses(tmp_path, seed):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 7, (3, 1)) + np.array([0, 1, np.pi, np.pi + 1])
    points = rng.uniform(0.2, 0.8, (3, 1, 2)) + rng.uniform(0.02, 0.2) * np.dstack(
        [np.cos(angles), np.sin(angles)]
    )
    rows = "".join(f"0 {' '.join(map(str, row.ravel()))}\n" for row in points)
    index = load_dataset(write(tmp_path, {"classes.txt": "cat", "c.txt": rows} | pictures(".", "c"))).splits[
        "train"
    ]
    np.testing.assert_allclose(index.boxes[:, :2], points.min(axis=1) * (100, 80))


def test_labelme_shapes_become_their_upright_box_or_are_counted(load):
    shapes = [
        ("rectangle", [[10, 20], [50, 20], [50, 60], [10, 60]]),
        ("polygon", [[10, 20], [50, 30], [20, 60]]),
        (None, [[10, 20], [50, 30], [20, 60]]),
        ("circle", [[30, 40], [42, 56]]),
        ("linestrip", [[1, 2], [3, 4]]),
        ("point", [[1, 2]]),
    ]
    dataset = load(
        "images/a.json", labelme("a", [{"label": "cat", "shape_type": s, "points": p} for s, p in shapes])
    )
    assert boxes(dataset)["a"] == [("cat", 10, 20, 50, 60)] * 4
    assert counts(dataset) == {Kind.BOX_FROM_POLYGON: 3, Kind.NOT_A_BOX: 2}


def table(header, row, separator=","):
    rows = [header.split(), *(row(f"{stem}.jpg", *box) for stem in BOXES for box in BOXES[stem])]
    return "".join(separator.join(map(str, cells)) + "\n" for cells in rows)


TABLES = {
    "DeepForest": table("image_path xmin xmax ymin ymax label", lambda f, c, a, b, x, y: (f, a, x, b, y, c)),
    "Open Images": table(
        "ImageID Source LabelName Confidence XMin XMax YMin YMax IsGroupOf",
        lambda f, c, a, b, x, y: (f[0], "", c, 1, a / 100, x / 100, b / 80, y / 80, 0),
    ),
    "makesense": table(
        "label_name bbox_x bbox_y bbox_width bbox_height image_name image_width image_height",
        lambda f, c, a, b, x, y: (c, a, b, x - a, y - b, f, 100, 80),
    ),
    "a corner and a size": table(
        "file class x y width height", lambda f, c, a, b, x, y: (f, c, a, b, x - a, y - b), "\t"
    ),
    "a centre and a size": table(
        "image label x_center y_center w h",
        lambda f, c, a, b, x, y: (f, c, (a + x) / 2, (b + y) / 2, x - a, y - b),
        "|",
    ),
    **{
        header: table(header, lambda *row: row, separator)
        for header, separator in {
            "image_names cell_type x0 y0 x1 y1": ",",
            "Filename ClassId Roi.X1 Roi.Y1 Roi.X2 Roi.Y2": ";",
            "name class left top right bottom": " ",
            "id object x_min y_min x_max y_max": ",",
        }.items()
    },
    "semicolons": "sep=;\n"
    + csv().upper().replace("CAT", "cat").replace("DOG", "dog").replace(",", ";").replace("40.5", "40,5"),
    "a title and empty rows": "Pets, 2024\n,,\n" + csv("ab") + ",,,,\n# more\n" + csv("c").replace(",", ", "),
    "quotes and an index": "".join(
        f'{i or ""},"{row}"\n'.replace(",", '","').replace('",""', ',"', 1)
        for i, row in enumerate(csv().split())
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_csv_columns_are_found_by_their_names(load, name):
    dataset = load("boxes.csv", TABLES[name])
    assert boxes(dataset) == BOXES
    assumed = {Kind.ASSUMED_CORNER} if name == "a corner and a size" else set()
    assert set(counts(dataset)) - {Kind.RENAMED_IMAGE} == assumed


@pytest.mark.parametrize(
    "files",
    [
        {"boxes.txt": csv()},
        {f"images/{stem}.csv": re.sub(r"(?m)^[^,]*,", "", csv(stem)) for stem in "abc"},
        {
            "labels/detections.csv": TABLES["Open Images"].replace("cat", "/m/01").replace("dog", "/m/02"),
            "metadata/classes.csv": "/m/03,eel\n/m/02,dog\n/m/01,cat\n",
        },
    ],
    ids=["as text", "one for each image", "with Open Images' class ids"],
)
def test_a_table_may_take_other_forms(tmp_path, files):
    dataset = load_dataset(write(tmp_path, files | pictures("images", "abc")))
    assert boxes(dataset) == BOXES
    assert set(counts(dataset)) - {Kind.RENAMED_IMAGE} == set()


def test_labelme_polygons_of_one_group_are_one_object(load):
    left, right = [[10, 20], [20, 20], [20, 30]], [[40, 50], [50, 50], [50, 60]]
    parts = [("cat", 1, left), ("cat", 1, right), ("dog", 1, left), ("dog", None, right), ("dog", None, left)]
    shapes = [{"label": name, "group_id": group, "points": points} for name, group, points in parts]
    found = boxes(load("images/a.json", labelme("a", shapes)))["a"]
    assert found[0] == ("cat", 10, 20, 50, 60)
    assert [name for name, *_ in found[1:]] == ["dog"] * 3


def test_label_studio_finds_the_originals_of_its_uploads(tmp_path):
    tasks = [labelstudio("b")[0] | {"data": {"image": "/data/upload/3/1a2b3c4d-my_dog_1.jpg"}}]
    write(tmp_path, {"project.json": tasks} | pictures("images", ["my dog (1)", "my dog (2)"]))
    assert boxes(load_dataset(tmp_path)) == {"my dog (1)": BOXES["b"]}


def test_label_studios_target_storage_is_read(tmp_path):
    files = {
        f"synced/{n}.json": task["annotations"][0] | {"task": {"data": task["data"]}}
        for n, task in enumerate(labelstudio())
    }
    assert boxes(load_dataset(write(tmp_path, files | pictures("images", "abc")))) == BOXES


@pytest.mark.parametrize(
    ("files", "hint"),
    [
        ({"a.json": labelme("a") | {"imageData": "AAAA"}}, "damaged"),
        ({"a.json": json.dumps(coco()).replace("file_name", "filename")}, "'filename', where 'file_name'"),
        ({"a.json": labelme("a")}, r"`images`\.$"),
    ],
)
def test_missing_images_are_explained_where_the_labels_say_why(tmp_path, files, hint):
    with pytest.raises(DataError, match=f"missing or unreadable.*{hint}"):
        load_dataset(write(tmp_path, files))


def test_csv_rows_without_a_box_are_background_and_those_without_a_class_have_one(tmp_path):
    write(
        tmp_path, {"train.csv": "image,x1,y1,x2,y2\nb.jpg,5,4,25,44\nc.jpg,,,,\n"} | pictures("images", "abc")
    )
    dataset = load_dataset(tmp_path)
    assert boxes(dataset) == {"b": [("object", 5, 4, 25, 44)], "c": []}
    assert counts(dataset) == {Kind.ONE_CLASS: 1, Kind.UNLABELLED_IMAGE: 1}


def test_label_studio_regions_become_their_upright_box_or_are_counted(load):
    square = {"x": 10, "y": 25, "width": 40, "height": 25}
    results = [
        region({"x": 50, "y": 25, "width": 20, "height": 50, "rotation": 90, "rectanglelabels": ["cat"]}),
        region({"points": [[10, 25], [50, 30], [20, 50]], "polygonlabels": ["cat"]}, "polygonlabels"),
        region(
            {"x": 30, "y": 37.5, "radiusX": 20, "radiusY": 12.5, "ellipselabels": ["cat"]}, "ellipselabels"
        ),
        region(square, "rectangle", id="x"),
        region(square | {"labels": ["cat"]}, "labels", id="x"),
        region({"x": 1, "y": 2, "width": 0.3, "keypointlabels": ["cat"]}, "keypointlabels"),
        region({"choices": ["sunny"]}, "choices"),
    ]
    dataset = load(
        "project.json",
        [{"data": {"photo": "/data/upload/1/0a1b2c3d-a.jpg"}, "annotations": [{"result": results}]}],
    )
    assert boxes(dataset) == {"a": [("cat", 10, 20, 50, 40)] * 4}
    assert counts(dataset) == {Kind.BOX_FROM_POLYGON: 3, Kind.NOT_A_BOX: 2, Kind.UNLABELLED_IMAGE: 2}


def test_label_studio_gives_one_annotation_of_each_image_that_was_reviewed(load):
    a, b, c = labelstudio()
    a["annotations"] = [
        a["annotations"][0] | {"updated_at": "2024"},
        b["annotations"][0] | {"updated_at": "2023"},
    ]
    b["annotations"][0]["was_cancelled"] = True
    c["predictions"] = c.pop("annotations")
    dataset = load("project.json", [a, b, c])
    assert boxes(dataset) == {"a": BOXES["a"]}
    assert counts(dataset) == {Kind.OTHER_ANNOTATION: 1, Kind.UNREVIEWED_IMAGE: 2, Kind.RENAMED_IMAGE: 1}
    assert counts(load("project.json", [c]))[Kind.PREDICTED_BOX] == 1


def test_label_studios_minimal_export_is_read(load):
    tasks = [
        task["data"]
        | {
            "id": 1,
            "label": [
                each["value"] | {"original_width": 100, "original_height": 80}
                for each in task["annotations"][0]["result"]
            ],
        }
        for task in labelstudio()
    ]
    assert boxes(load("project.json", tasks)) == BOXES


@pytest.mark.parametrize("control", ["choices", "taxonomy"])
def test_a_label_studio_class_may_be_an_answer_about_the_region(load, control):
    tasks = labelstudio()
    for result in (task["annotations"][0]["result"] for task in tasks):
        for number, shape in enumerate(list(result), 1):
            [name] = shape["value"].pop("rectanglelabels")
            shape |= {"id": number, "type": "rectangle"}
            result.append(
                region({control: [name if control == "choices" else ["pet", name]]}, control, id=number)
            )
    assert boxes(load("project.json", tasks)) == BOXES


@pytest.mark.parametrize(
    ("cat", "dog", "names", "classes"),
    [
        ("10", "2.0", "", ("2", "10")),
        ("0.0", "1", "cat\ndog", ("cat", "dog")),
        ("1", "0", "1\n0\nA", ("1", "0", "A")),
        ("007", "7.0", "", ("007", "7.0")),
    ],
)
def test_numbers_as_classes_count_the_declared_names(tmp_path, cat, dog, names, classes):
    table = csv().replace("cat", cat).replace("dog", dog)
    dataset = load_dataset(write(tmp_path, splitless("csv") | {"boxes.csv": table, "classes.txt": names}))
    assert dataset.classes == classes
    assert dataset.splits["train"].labels.tolist() == ([1, 0, 0, 1] if cat == "10" else [0, 1, 1, 0])


def test_class_numbers_that_begin_at_1_are_not_shifted_in_silence(tmp_path):
    table = csv().replace("cat", "1").replace("dog", "2")
    with pytest.raises(DataError, match=r"boxes\.csv has the class 2.*only 0 to 1"):
        load_dataset(write(tmp_path, splitless("csv") | {"boxes.csv": table, "classes.txt": "cat\ndog"}))


@pytest.mark.parametrize(("name", "shape"), [("images/a.json", "rectangle"), ("via.json", "rect")])
def test_a_shapes_name_may_have_any_letter_case(load, name, shape):
    dataset = load(name, misspelled(splitless(FILES[name])[name], shape, f"{shape.title()} "))
    assert boxes(dataset) == BOXES
    assert counts(dataset) == {}


@pytest.mark.parametrize(("other", "is_alike"), [("Cat", True), ("\uff43at", True), ("cats", False)])
def test_classes_that_differ_only_in_letter_case_are_pointed_out(load, other, is_alike):
    lines = summarize(load("boxes.csv", csv().replace("cat", other, 1)), (64, 64))
    assert any("letter case" in line and other in line for line in lines) == is_alike


@pytest.mark.parametrize(
    "document",
    [
        {"_via_settings": {}, "_via_img_metadata": via()},
        {key: image | {"regions": dict(enumerate(image["regions"]))} for key, image in via().items()},
        with_attributes(lambda name: {"kind": {name: True, "fox": False}, "difficult": "no", "note": ""}),
        with_attributes(lambda name: {"colour": "red", "Class": name}),
    ],
)
def test_vias_versions_and_kinds_of_attribute_give_the_same_boxes(load, document):
    dataset = load("via.json", document)
    assert boxes(dataset) == BOXES
    assert counts(dataset) == {}


def test_via_shapes_become_their_upright_box_or_are_counted(load):
    shapes = [
        {"name": "circle", "cx": 30, "cy": 40, "r": 20},
        {"name": "ellipse", "cx": 30, "cy": 40, "rx": 20, "ry": 10, "theta": math.pi / 2},
        {"name": "polygon", "all_points_x": [10, 50, 20], "all_points_y": [20, 30, 60]},
        {"name": "point", "cx": 1, "cy": 2},
    ]
    dataset = load(
        "via.json", {"a": {"filename": "a.jpg", "regions": [{"shape_attributes": s} for s in shapes]}}
    )
    assert [box[1:] for box in boxes(dataset)["a"]] == [(10, 20, 50, 60), (20, 20, 40, 60), (10, 20, 50, 60)]
    assert counts(dataset) == {
        Kind.BOX_FROM_POLYGON: 3,
        Kind.NOT_A_BOX: 1,
        Kind.ONE_CLASS: 1,
        Kind.UNLABELLED_IMAGE: 2,
    }


def misspelled(document, key, typo):
    return json.dumps(document).replace(f'"{key}"', f'"{typo}"')


def with_boxes(box):
    return coco() | {"annotations": [annotation | {"bbox": box} for annotation in coco()["annotations"]]}


ENTITIES = '<!DOCTYPE a [<!ENTITY x "ha"><!ENTITY y "&x;&x;">]>'
REFUSED = [
    ("result.json", edited("annotations", 2, category_id=7), r"annotations\[2\].*\(7\).*1: 'cat', 2: 'dog'"),
    ("result.json", edited("images", 1, id=1), "'a.jpg' and 'b.jpg' share the id 1"),
    ("result.json", edited("categories", 1, id=1), "'cat' and 'dog' share the id 1"),
    ("result.json", edited("annotations", 1, bbox=[1, 2, 3]), r"annotations\[1\] has 3 numbers"),
    ("result.json", edited("annotations", 3, bbox="1 2 3 4"), r"annotations\[3\].bbox"),
    ("result.json", with_boxes([30, 30, 90, 70]), "look like corners"),
    ("result.json", with_boxes([0.3, 0.3, 0.9, 0.5]), "look like fractions"),
    ("result.json", with_boxes([3, 3, 0, 0]), "No usable boxes.*no width or height"),
    ("result.json", coco() | {"annotations": []}, "No boxes found"),
    ("result.json", json.dumps(coco())[:-9], "not valid JSON.*line 1"),
    ("result.json", '{"images": [], "x": ' + "[" * 100_000, "nested too deeply"),
    ("Annotations/a.xml", ENTITIES + voc("a"), "entities"),
    ("Annotations/a.xml", voc("a")[:-9], "not valid XML.*line 5"),
    ("Annotations/a.xml", voc("a").replace("40.5", "1,234"), "object 2, <xmin>.*thousands or decimals"),
    ("Annotations/a.xml", voc("a").replace("<ymax>60</ymax>", ""), "object 1, <ymax>: expected a number"),
    ("Annotations/a.xml", "<svg/>", "starts with <svg>"),
    ("labels/a.txt", bytes(range(256)), "not text in a known encoding"),
    ("labels/a.txt", "\n0 30 40 40 40", "line 2 looks like pixels"),
    ("labels/a.txt", "2 .5 .5 .1 .1", "class 2.*0 to 1.*'cat', 'dog'"),
    ("labels/a.txt", "0.5 .5 .5 .1 .1", "class 0.5"),
    ("labels/a.txt", "0 .5 .5 .1 .1 .98", "6 numbers.*confidence"),
    ("labels/a.txt", "cat .5 .5 .1 .1", "expected a number, found 'cat'"),
    ("data.yaml", "names: !!python/object/apply:os.getcwd []", "YAML tag"),
    ("data.yaml", "names: " + "[" * 5000, "levels deep"),
    ("data.yaml", "names: &a [*a, *a]", "not valid YAML"),
    ("data.yaml", "nc: 3\nnames: [cat, dog]", "states 3 classes but names 2"),
    ("data.yaml", "names: {1: cat, 2: dog}", "numbered from 0"),
    ("data.yaml", "train: images\nname: [cat, dog]", "no class names. It has the key 'name'"),
    ("result.json", misspelled(coco(), "annotations", "annotation"), "key 'annotation', where 'annotations'"),
    ("result.json", misspelled(coco(), "images", "Images"), "key 'Images', where 'images'"),
    ("result.json", misspelled(coco(), "categories", "categorys"), "key 'categorys', where 'categories'"),
    ("result.json", misspelled(coco(), "bbox", "box"), "key 'box', where 'bbox'"),
    (
        "result.json",
        coco() | {"annotations": [each | MASK for each in coco()["annotations"]]},
        "set train_on_crowds=true",
    ),
    ("Annotations/a.xml", voc("a").replace("object>", "Object>"), "<Object>, where <object>"),
    ("Annotations/a.xml", voc("a").replace("object>", "objet>", 2), "<objet>, where <object>"),
    ("labels/a.txt", "(1,1),(9,9),1", "NWPU.*as a CSV"),
    ("Annotations/a.xml", voc("a").replace("min>", "Min>").replace("max>", "Max>"), "<xMin>.*where <xmin>"),
    ("images/a.json", misspelled(labelme("a"), "shapes", "shape"), "key 'shape', where 'shapes'"),
    ("images/a.json", first_shape(points=[1, 2]), r"not LabelMe.*shapes\[0\]\.points"),
    ("createml.json", misspelled(createml(), "annotations", "anotations"), "key 'anotations', where"),
    ("via.json", with_attributes(lambda name: {"pet": name, "colour": "red"}), "any of .*'colour', 'pet'"),
    ("project.json", [labelstudio()[0] | {"data": {"x": "a.jpg", "y": "b.jpg"}}], "does not name one image"),
    ("boxes.csv", csv().replace("ymax", "y_mx"), "no column 'ymax'.*If 'y_mx' is meant"),
    ("boxes.csv", csv().replace("class", "clas"), "no column 'class'.*If 'clas' is meant"),
    ("boxes.csv", csv().replace("40.5", "40,5"), "line 3 has 9 cells under 8"),
    ("boxes.csv", csv().replace("40.5", '"1,234"'), "line 3.*thousands or decimals"),
    (
        "boxes.csv",
        "image,class,cx,cy,w,h,angle\na.jpg,cat,9,9,4,4,0\na.jpg,cat,9,9,4,4,1.5",
        "line 3.*rotated",
    ),
    (
        "boxes.csv",
        "image,class,x1,y1,x2,y2,set\na.jpg,cat,1,1,9,9,train\nb.jpg,cat,1,1,9,9,dev",
        "split 'dev'",
    ),
    ("annotations.xml", ENTITIES + cvat(), "entities"),
    ("annotations.xml", cvat().replace('label="dog"', 'label="fox"'), "'fox'.*declares 'cat', 'dog'"),
    ("annotations.xml", "<annotations><track/></annotations>", "CVAT for images"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(load, tmp_path, name, content, cause):
    with pytest.raises(DataError, match=cause) as refusal:
        load(name, content)
    assert str(tmp_path / name) in str(refusal.value)


def test_a_file_past_the_size_limit_is_refused(load, monkeypatch):
    monkeypatch.setitem(parsing.MAX_BYTES, ".json", 100)
    with pytest.raises(DataError, match="over the limit"):
        load("result.json", coco())


def test_a_gap_among_class_names_is_refused(tmp_path):
    write(tmp_path, {"labels/a.txt": yolo("a"), "classes.txt": "cat\ndog\n\nfox"} | pictures("images", "a"))
    with pytest.raises(DataError, match=r"classes\.txt has a blank line"):
        load_dataset(tmp_path)


def test_voc_objects_may_be_wrapped(tmp_path):
    wrapped = voc("b").replace("<object>", "<objects><object>").replace("</object>", "</object></objects>")
    write(tmp_path, vocs(".", "ac") | {"b.xml": wrapped} | pictures(".", "abc"))
    assert contents(load_dataset(tmp_path).splits["train"]) == BOXES


@pytest.mark.parametrize("stranger", [-7, -1, 0, 4, 10**6, 2**70])
def test_a_box_of_an_unlisted_image_joins_no_other(tmp_path, stranger):
    document = coco()
    document["annotations"].append(document["annotations"][0] | {"image_id": stranger})
    dataset = load_dataset(write(tmp_path, {"x.json": document}), need_images=False)
    assert contents(dataset.splits["train"]) == BOXES
    assert counts(dataset) == {Kind.ORPHAN_BOX: 1}
