"""Every file that looks like labels is read, or named with the reason."""

import cProfile
import os
import pstats
import zipfile
from io import BytesIO
from itertools import permutations
from pathlib import Path

import pytest

from detector.datasets import index_cache, load_dataset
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
    expected,
    labelme,
    labelmes,
    labelstudio,
    pictures,
    splitless,
    via,
    voc,
    vocs,
    write,
    yolo,
    yolos,
)
from tests.messages import assert_told

NAMES = "names: [cat, dog]\n"
LABELS = {
    "COCO": lambda stems: {"coco.json": coco(stems)},
    "CVAT": lambda stems: {"cvat.xml": cvat(stems)},
    "VOC": lambda stems: vocs(".", stems),
    "YOLO": lambda stems: yolos(".", stems) | {"classes.txt": "cat\ndog"},
    "LabelMe": lambda stems: labelmes(".", stems),
    "Label Studio": lambda stems: {"tasks.json": labelstudio(stems)},
    "VIA": lambda stems: {"via.json": via(stems)},
    "CreateML": lambda stems: {"apple.json": createml(stems)},
    "CSV": lambda stems: {"boxes.csv": csv(stems)},
}


def named(dataset, kind=Kind.UNREAD_LABELS):
    return {Path(problem.file).name: problem.detail for problem in dataset.problems if problem.kind is kind}


def by_split(dataset):
    return {split: contents(index) for split, index in dataset.splits.items()}


@pytest.mark.parametrize(("first", "second"), list(permutations(LABELS, 2)))
def test_any_two_formats_in_one_folder_are_both_read(tmp_path, first, second):
    dataset = load_dataset(write(tmp_path, LABELS[first]("ab") | LABELS[second]("c") | pictures(".", "abc")))
    assert by_split(dataset) == {"train": BOXES}
    assert len(dataset.splits["train"]) == 3
    assert named(dataset) == {}
    assert named(dataset, Kind.MERGED_LABELS)


@pytest.mark.parametrize(
    "files",
    [
        yolos("labels", "ab") | yolos("images", "c") | {"data.yaml": f"train: images\n{NAMES}"},
        yolos("labels", "ab") | vocs("labels", "c") | {"data.yaml": f"train: images\n{NAMES}"},
        vocs("Annotations", "ab") | vocs("images", "c"),
        vocs("Annotations", "ab") | vocs("new labels", "bc"),
        vocs("Annotations", "ab") | {"Annotations/c.xml": voc("c", []), "more.csv": csv("c")},
        {"monday.json": coco("ab"), "tuesday.json": coco("c", ["dog", "cat"])},
        {"job_1.xml": cvat("ab"), "job_2.xml": cvat("c")},
        {"1.csv": csv("ab"), "2.csv": csv("c")},
        vocs("Annotations", "ab") | {"storage/17": labelstudio("c")[0]},
        yolos("labels", "ab") | {"labels/c.txt.txt": yolo("c"), "classes.txt": "cat\ndog"},
        {f"tables/{stem}.csv": csv(stem).replace("filename", "note") for stem in "abc"},
    ],
)
def test_labels_in_two_places_are_all_read(tmp_path, files):
    dataset = load_dataset(write(tmp_path, files | pictures("images", "abc")))
    assert by_split(dataset) == {"train": BOXES}
    assert len(dataset.splits["train"]) == 3


def test_each_split_may_have_a_format_of_its_own(tmp_path):
    files = vocs("train", "a") | {"train/x.csv": csv("b").replace("dog", "fox")} | labelmes("val", "c")
    write(tmp_path, files | pictures("train", "ab") | pictures("val", "c"))
    assert {split: list(images) for split, images in by_split(load_dataset(tmp_path)).items()} == {
        "train": ["a", "b"],
        "val": ["c"],
    }
    assert load_dataset(tmp_path, splits=["val"]).classes == ("cat", "dog", "fox")


@pytest.mark.parametrize(
    "files",
    [
        {"all.csv": csv()},
        {"data/train_labels.csv": csv("ab"), "data/val_labels.csv": csv("c")},
        {"copy/annotations/instances_default.json": coco()} | pictures("copy/images", "abc"),
    ],
)
def test_labels_that_repeat_others_are_named_and_add_nothing(tmp_path, files):
    dataset = load_dataset(write(tmp_path, splitless("voc") | files))
    assert by_split(dataset) == {"train": BOXES}
    assert len(dataset.splits["train"]) == 3
    assert set(named(dataset)) == {Path(name).name for name in files if not name.endswith(".jpg")}


def test_a_file_of_all_splits_never_brings_validation_images_into_train(tmp_path):
    files = {"all.csv": csv(), "train.csv": csv("ab"), "val.csv": csv("c")} | pictures("images", "abc")
    dataset = load_dataset(write(tmp_path, files))
    assert by_split(dataset) == {"train": expected("ab"), "val": expected("c")}
    assert list(named(dataset)) == ["all.csv"]


@pytest.mark.parametrize(
    ("files", "unread", "reason"),
    [
        ({"old.csv": csv("bc").replace("25", "35")}, "old.csv", "b.jpg other boxes"),
        ({"c.txt": yolo("c")}, "c.txt", "no classes.txt"),
        ({"c.txt": "cat 60 40 80 56"}, "c.txt", "OIDv4"),
        ({"c.xml.txt": voc("c")}, "c.xml.txt", "the suffix .xml"),
        ({"c": yolo("c")}, "c", "unknown format"),
        ({"c.json": {"found": [{"tag": "cat", "at": [60, 40, 80, 56]}]}}, "c.json", "unknown format"),
        ({"labels/c.txt": "[60 40 80 56] cat"}, "c.txt", "unknown format"),
        (
            {"found.csv": "file,label,x1,y1,x2,y2,score\nc.jpg,cat,60,40,80,56,0.3"},
            "found.csv",
            "predictions",
        ),
        ({"c.json": labelme("c") | {"shapes": 1}}, "c.json", "not LabelMe annotations"),
    ],
)
def test_an_image_whose_labels_are_not_read_is_left_out(tmp_path, files, unread, reason):
    dataset = load_dataset(write(tmp_path, vocs(".", "ab") | pictures(".", "abc") | files))
    assert by_split(dataset) == {"train": expected("ab")}
    assert reason in named(dataset)[unread]
    assert list(named(dataset, Kind.FALSE_BACKGROUND)) == ["c.jpg"]


def test_a_file_too_damaged_to_recognise_is_named(tmp_path):
    dataset = load_dataset(
        write(tmp_path, splitless("labelme") | {"images/c.json": "", "images/notes.json": "{}"})
    )
    assert list(named(dataset)) == ["c.json"]
    assert list(named(dataset, Kind.FALSE_BACKGROUND)) == ["c.jpg"]


@pytest.mark.parametrize("make", [coco, via, createml, labelstudio])
def test_two_versions_of_one_export_are_refused(tmp_path, make):
    write(tmp_path, {"export.json": make("ab"), "export (1).json": make("bc")} | pictures("images", "abc"))
    with pytest.raises(DataError, match=r"several annotation files for train.*both label .*b\.jpg"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("make", [coco, via, createml, labelstudio])
def test_a_second_copy_of_an_export_leaves_nothing_to_choose(tmp_path, make):
    dataset = load_dataset(write(tmp_path, {"1.json": make(), "2.json": make()} | pictures("images", "abc")))
    assert by_split(dataset) == {"train": BOXES}
    assert list(named(dataset)) == ["2.json"]


def test_pre_labels_give_way_to_the_corrections_beside_them(tmp_path):
    wrong = labelstudio("c")[0]["annotations"]
    predicted = [{"data": task["data"], "predictions": wrong} for task in labelstudio()]
    dataset = load_dataset(write(tmp_path, splitless("labelstudio") | {"tasks.json": predicted}))
    assert by_split(dataset) == {"train": BOXES}
    assert "predictions" in named(dataset)["tasks.json"]


@pytest.mark.parametrize("format", ["coco", "cvat", "labelme", "csv", "via", "voc"])
def test_a_list_of_validation_images_is_used_or_named(tmp_path, format):
    dataset = load_dataset(write(tmp_path, splitless(format) | {"train.txt": "a\nb\n", "val.txt": "c\n"}))
    assert ("val" in dataset.splits) != ("val.txt" in named(dataset, Kind.UNREAD_SPLIT))


@pytest.mark.parametrize("format", ["coco", "voc", "yolo", "labelme", "csv"])
def test_an_image_in_a_format_that_is_not_read_is_not_called_missing(tmp_path, format):
    write(tmp_path, splitless(format))
    (tmp_path / "images/c.jpg").rename(tmp_path / "images/c.HEIC")
    [cause] = named(load_dataset(tmp_path), Kind.UNREADABLE_IMAGE).values()
    assert_told(cause, "c.HEIC", "format")


@pytest.mark.parametrize("suffix", [".HEIC", ".dcm"])
def test_images_that_were_converted_after_labelling_are_found(tmp_path, suffix):
    write(tmp_path, splitless("csv") | {"boxes.csv": csv().replace(".jpg", suffix)})
    assert by_split(load_dataset(tmp_path)) == {"train": BOXES}


@pytest.mark.parametrize("description", ["val: images/train", "vall: images/val", ""])
def test_a_folder_that_the_description_leaves_out_is_named(tmp_path, description):
    files = yolos("labels/train", "ab") | yolos("labels/val", "c") | pictures("images/train", "ab")
    files |= pictures("images/val", "c") | {"data.yaml": f"train: images/train\n{description}\n{NAMES}"}
    dataset = load_dataset(write(tmp_path, files))
    assert list(named(dataset)) == ["c.txt"]
    assert_told(named(dataset)["c.txt"], "none of the splits", "data.yaml")
    assert ("'vall', where 'val'" in str(dataset.problems)) == ("vall" in description)


def test_a_second_formats_split_without_its_images_is_named(tmp_path):
    dataset = load_dataset(
        write(tmp_path, vocs("train", "ab") | pictures("train", "ab") | {"val.csv": csv("c")})
    )
    assert list(dataset.splits) == ["train"]
    assert list(named(dataset)) == ["val.csv"]


def zipped(name):
    with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return buffer.getvalue()


NOT_READ = [
    ("set.zip", zipped("labels/a.txt"), "an archive"),
    ("set.tar.gz", b"\x1f\x8b", "an archive"),
    ("det_train.json", [{"name": "a.jpg", "labels": [{"category": "car", "box2d": {"x1": 1}}]}], "BDD100K"),
    (
        "annotations/default.json",
        {"items": [{"annotations": [{"label_id": 0, "bbox": [1, 2, 3, 4]}]}]},
        "Datumaro",
    ),
    ("ann/a.jpg.json", {"objects": [{"classTitle": "cat", "points": {}}]}, "Supervisely"),
    ("train.odgt", {"ID": "a", "gtboxes": []}, "CrowdHuman"),
    ("metadata.jsonl", {"file_name": "a.jpg", "objects": {"bbox": []}}, "Hugging Face"),
    ("set.ndjson", {"type": "dataset", "class_names": {}}, "Ultralytics"),
    ("mine.json", {"a.jpg": {"boxes": [[1, 2, 3, 4]]}}, "an unknown format"),
    ("annotations/a.xml", "<annotation><imagesize/><object><polygon/></object></annotation>", "LabelMe 3"),
    ("annotations/a.txt", "684,8,273,116,0,0,0,0\n406,119,65,70,1,4,0,0\n", "VisDrone"),
    (
        "label_2/a.txt",
        "Car 0.00 0 -1.57 614.2 181.7 727.3 284.7 1.57 1.73 4.15 1.00 1.75 13.22 1.62",
        "KITTI",
    ),
    ("gt/gt.txt", "1,1,912,484,97,109,0,7,1", "MOTChallenge"),
    ("Label/a.txt", "Traffic light 10.0 10.0 40.0 30.0\r\n", "OIDv4"),
    ("wider.txt", "0--Parade/a.jpg\n1\n449 330 122 149 0 0 0 0 0 0\n", "WIDER FACE"),
    ("_annotations.txt", "a.jpg 10,20,50,60,0 1,2,3,4,1", "Keras"),
    ("rows.csv", "a.jpg,30,20,10,10,cat", "without a header"),
    ("wheat.csv", "image_id,width,height,polygon\na,9,9,1 2 3 4 5 6", "an unknown format"),
    ("gt.txt", "a.ppm;1;2;3;4;11", "without a header"),
    ("mine.csv", "Bild;links;oben;rechts;unten\na.jpg;1;2;3;4", "unknown names"),
    ("_classes.csv", "filename, cat, dog\na.jpg, 1, 0\n", "whole images"),
    ("set.csv", "TRAIN,gs://b/a.jpg,cat,0.1,0.1,,,0.5,0.5,,", "AutoML"),
    ("bounding_boxes.labels", {"boundingBoxes": {}}, "Edge Impulse"),
    ("labels.json", {"labels": {"a": [{"bounding_box": [0, 0, 1, 1]}]}}, "FiftyOne"),
    ("train.jsonl", {"image": "a.jpg", "suffix": "<loc0001><loc0002> cat"}, "PaliGemma"),
    ("train.jsonl", {"imageGcsUri": "gs://b/a.jpg"}, "Vertex"),
    ("train.jsonl", {"image_url": "a.jpg", "label": [{"topX": 0.1}]}, "Azure"),
    ("annotations/a.xml", "<HRSC_Image></HRSC_Image>", "HRSC"),
    ("truth/a.txt", "(563,478),(630,573),1", "NWPU"),
    ("truth/a.txt", "% bbGt version=3\n", "bbGt"),
    ("Labels/a.txt", "1\n10 20 50 60\n", "BBox-Label-Tool"),
    ("train.yaml", "- boxes: []\n  path: a.jpg", "Bosch"),
    ("trees.shp", b"\0", "shapefile"),
    ("export.txt", coco(), "JSON saved as text"),
    ("export.txt", cvat(), "XML saved as text"),
    ("train_gt.pkl", b"\x80\4", "a pickle"),
    ("train.tfrecord", b"\0\1", "TFRecord"),
]


@pytest.mark.parametrize(("name", "content", "format"), NOT_READ, ids=[row[2] for row in NOT_READ])
def test_a_format_that_is_not_read_is_named_alone_or_beside_one_that_is(tmp_path, name, content, format):
    write(tmp_path, {name: content} | pictures("images", "abc"))
    for path in (tmp_path, tmp_path / name)[: 1 if "unknown format" in format else 2]:
        with pytest.raises(DataError, match=f"{Path(name).name}.* {format}.*o use it, "):
            load_dataset(path)
    dataset = load_dataset(write(tmp_path, splitless("coco")))
    assert by_split(dataset) == {"train": BOXES}
    assert format in named(dataset)[Path(name).name]


def test_files_that_are_not_labels_are_passed_over(tmp_path):
    files = {
        "README.txt": "Exported on 1 2 2024\nVersion 3",
        "results.csv": "epoch,train/box_loss,x/lr0\n1,0.5,0.1",
        "photos.zip": zipped("a.jpg"),
        "found.json": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}],
        "notes.json": {"categories": [{"id": 0, "name": "cat"}]},
        "images/a.txt": "A cat and a dog.",
        "images/a.jpg.aux.xml": "<PAMDataset>1 2 3 4</PAMDataset>",
        "FORMAT.txt": "Each row is: class x y width height",
        "features.npy": b"\x93NUMPY",
        "chunks/0": b"\0\1",
        "LICENSE": "1. 2. 3. 4.",
    }
    assert counts(load_dataset(write(tmp_path, splitless("voc") | files))) == {}


def test_a_folder_without_labels_is_described_by_what_it_holds(tmp_path):
    with pytest.raises(DataError, match=r"seen: images/ with 3 \.jpg, masks/ with 1 \.png, notes\.md"):
        load_dataset(write(tmp_path, pictures("images", "abc") | {"masks/a.png": "", "notes.md": ""}))


def test_labels_that_appear_or_change_are_noticed_past_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "WORTH_KEEPING_SECONDS", 0)
    write(tmp_path, vocs("Annotations", "ab") | pictures("images", "abc") | {"deep/down/x": ""})
    for text, boxes in [(None, None), ("nothing yet", None), (csv("c"), BOXES["c"]), (csv(""), None)]:
        if text:
            write(tmp_path, {"deep/down/more.csv": text})
        assert by_split(load_dataset(tmp_path))["train"].get("c") == boxes


@pytest.mark.parametrize(("labels", "images"), [("labels", "images"), ("json", "frames"), ("clips", "clips")])
def test_the_work_grows_no_faster_than_the_number_of_label_folders(tmp_path, labels, images):
    def calls(clips):
        root = tmp_path / str(clips)
        for clip in range(clips):
            write(root, labelmes(f"{labels}/clip{clip}", "b") | pictures(f"{images}/clip{clip}", "bc"))
        profile = cProfile.Profile()
        index = profile.runcall(load_dataset, root).splits["train"]
        assert len(index.boxes) == clips
        assert len(index) == clips
        return pstats.Stats(profile).total_calls

    calls(2)  # What is imported or compiled once must not count.
    assert calls(100) < 4.4 * calls(25)


ROW = "0 0.5 0.5 0.2 0.2"


@pytest.mark.parametrize(
    ("files", "unread"),
    [
        ({"instances_train.json": coco("a"), "instances_more.json": coco("b")}, ["instances_more.json"]),
        ({"train.xml": cvat("a"), "more.xml": cvat("b")}, ["more.xml"]),
        (vocs("Annotations", "ab") | {"ImageSets/Main/val.txt": "a"}, ["b.xml"]),
        (
            yolos("labels", "a")
            | yolos("more", "b")
            | {"labels/2/c.txt": ROW, "data.yaml": f"train: labels/2\n{NAMES}"},
            ["a.txt", "b.txt"],
        ),
    ],
    ids=["COCO", "CVAT", "VOC", "YOLO"],
)
def test_labels_that_no_split_takes_are_named(tmp_path, files, unread):
    dataset = load_dataset(write(tmp_path, files | pictures("images", "abc")), images=tmp_path / "images")
    assert [Path(p.file).name for p in dataset.problems if p.kind is Kind.UNREAD_LABELS] == unread


def test_a_closed_folder_matters_only_if_it_could_hold_labels(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    write(tmp_path / "coco", {"x.json": coco(), "closed/x": ""} | pictures("photos", "abc"))
    write(tmp_path / "yolo", yolos("labels", "a") | yolos("labels/closed", "b") | pictures("images", "ab"))
    monkeypatch.setattr(os, "scandir", scandir)
    assert contents(load_dataset(tmp_path / "coco").splits["train"]) == BOXES
    with pytest.raises(DataError, match="closed cannot be listed"):
        load_dataset(tmp_path / "yolo")
