"""What each format's files may hold, and the right result for it."""

import json
import math
import re

import pytest

from detector.datasets import load_dataset, parsing
from detector.datasets.problems import Kind
from detector.errors import DataError
from tests.datasets.samples import BOXES, coco, contents, counts, cvat, pictures, splitless, voc, write, yolo

FILES = {
    "result.json": "coco",
    "Annotations/a.xml": "voc",
    "labels/a.txt": "yolo",
    "data.yaml": "yolo",
    "annotations.xml": "cvat",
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
    assert (contents(index), dataset.problems) == (BOXES, ())
    assert (index.areas[0], index.crowd.any(), index.sizes[0].tolist()) == (1600, False, [80, 100])


def test_coco_classes_are_ranked_by_id(load):
    document = coco()
    document["categories"] = [{"id": "10", "name": "ant"}, *reversed(document["categories"])]
    dataset = load("result.json", document)
    assert (dataset.classes, dataset.splits["train"].category_ids) == (("cat", "dog", "ant"), (1, 2, "10"))


@pytest.mark.parametrize("parent", ["pets", "dog"])
def test_an_unused_parent_category_is_no_class(load, parent):
    document = coco()
    children = [category | {"supercategory": parent} for category in document["categories"]]
    document["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]
    dataset = load("result.json", document)
    assert (dataset.classes, dataset.splits["train"].category_ids) == (("cat", "dog"), (1, 2))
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
    assert (boxes(dataset)["a"], counts(dataset)) == (kept, {kind: 1})


def test_classes_with_one_name_are_merged(load):
    dataset = load("result.json", edited("categories", 1, name="cat"))
    assert (dataset.classes, counts(dataset)) == (("cat",), {Kind.MERGED_CLASS: 1})
    assert dataset.splits["train"].labels.tolist() == [0] * 4


def test_too_few_boxes_to_be_sure_of_corners_are_only_suspected(load):
    document = coco("a")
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
    assert (boxes(dataset), dataset.problems) == (BOXES, ())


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
    assert (dataset.classes, counts(dataset)) == (("0", "1"), {Kind.UNNAMED_CLASSES: 2})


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
    assert (boxes(dataset), counts(dataset)) == ({"a": right}, {Kind.NOT_A_BOX: 3, Kind.UNNAMED_BOX: 1})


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
