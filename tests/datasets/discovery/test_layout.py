"""Every layout is found from the folder alone, and explicit paths override what would be found."""

import shutil

import pytest

from detector.datasets import load_dataset
from detector.datasets.discovery.folders import make_output_folder
from detector.datasets.problems import Kind
from detector.errors import DataError, SettingError
from tests.datasets.samples import (
    BOXES,
    TRAIN,
    VAL,
    coco,
    contents,
    counts,
    createml,
    csv,
    cvat,
    expected,
    labelmes,
    labelstudio,
    picture,
    pictures,
    splitless,
    via,
    voc,
    vocs,
    write,
    yolo,
    yolos,
)

NAMES = "names: [cat, dog]\n"


def both(make, train, val):
    return make(train, TRAIN) | make(val, VAL)


def cocos(train, val):
    return {train: coco(TRAIN), val: coco(VAL)}


def voc_year(folder, stems, **lists):
    listed = {f"{folder}/ImageSets/Main/{name}.txt": "\n".join(names) for name, names in lists.items()}
    return vocs(f"{folder}/Annotations", stems) | pictures(f"{folder}/JPEGImages", stems) | listed


COCO_JSON = cocos("annotations/instances_train2017.json", "annotations/instances_val2017.json")
COCO = COCO_JSON | both(pictures, "train2017", "val2017")
YOLO_TREE = both(pictures, "images/train", "images/val") | both(yolos, "labels/train", "labels/val")
ROBOFLOW_TREE = both(pictures, "train/images", "valid/images") | both(yolos, "train/labels", "valid/labels")
FLAT_YOLO = pictures("images", "abc") | yolos("labels", "abc")

WITH_SPLITS = {
    "COCO": COCO | {"annotations/captions_train2017.json": {"images": [], "annotations": []}},
    "COCO beside another year's images": COCO | pictures("train2014", "ab"),
    "COCO under images/": COCO_JSON | both(pictures, "images/train", "images/val"),
    "COCO with one folder of images": COCO_JSON | pictures("images", "abc"),
    "COCO in any case": cocos("Annotations/Instances_Train.JSON", "Annotations/Instances_Validation.json")
    | both(pictures, "TRAIN", "Valid"),
    "COCO from Roboflow": cocos("train/_annotations.coco.json", "valid/_annotations.coco.json")
    | both(pictures, "train", "valid"),
    "COCO from a tracker": cocos("annotations/train_half.json", "annotations/val_half.json")
    | pictures("train", "abc"),
    "COCO unpacked twice": {f"set/set/{name}": content for name, content in COCO.items()},
    "VOC": voc_year(".", "abc", train=TRAIN, val=VAL, trainval="abc"),
    "VOC without train.txt": voc_year(".", "abc", val=VAL, trainval="abc"),
    "VOC as published": voc_year("VOCdevkit/VOC2007", "ac", trainval="a", train="a", test="c")
    | voc_year("VOCdevkit/VOC2012", "b", trainval="b", val="b"),
    "VOC with years": voc_year("VOC2011", "ac", train="a", val="c") | voc_year("VOC2012", "b", train="b"),
    "VOC from Roboflow": both(vocs, "train", "valid") | both(pictures, "train", "valid"),
    "VOC in parallel trees": both(vocs, "annotations/train", "annotations/val")
    | both(pictures, "images/train", "images/val"),
    "VOC with any folder names": both(vocs, "train/xml", "val/xml")
    | both(pictures, "train/pics", "val/pics"),
    "YOLO": YOLO_TREE
    | {"data.yaml": "train: images/train\nval: images/val\ntest:\nnames:\n 1: dog\n 0: cat"},
    "YOLO from Roboflow": ROBOFLOW_TREE
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\n{NAMES}"},
    "YOLO from a notebook": ROBOFLOW_TREE
    | {"pets.yml": f"train: /content/pets/train/images\nval: C:\\pets\\Val\\images\n{NAMES}"},
    "YOLO with a stale path": YOLO_TREE
    | {"data.yaml": f"path: ../datasets/pets\ntrain: images/train\nval: images/val\n{NAMES}"},
    "YOLO with several folders": {"data.yaml": f"train: [x/images, y/images]\nval: z/images\n{NAMES}"}
    | {
        name: content
        for folder, stem in zip("xyz", "abc", strict=True)
        for name, content in (pictures(f"{folder}/images", stem) | yolos(f"{folder}/labels", stem)).items()
    },
    "YOLO with folders named for other splits": YOLO_TREE
    | {"data.yaml": f"train: [images/train1, images/val2]\nval: images/train2\n{NAMES}"}
    | {
        name: content
        for folder, stem in zip(["train1", "val2", "train2"], "abc", strict=True)
        for name, content in (pictures(f"images/{folder}", stem) | yolos(f"labels/{folder}", stem)).items()
    },
    "YOLO with lists": FLAT_YOLO
    | {
        "data.yaml": f"train: 1.txt\nval: 2.txt\n{NAMES}",
        "1.txt": "./images/a.jpg\nimages\\b.jpg",
        "2.txt": "c.jpg",
    },
    "YOLO with only names in its YAML": YOLO_TREE | {"data.yaml": NAMES},
    "YOLO with classes.txt": YOLO_TREE | {"labels/train/classes.txt": "cat\ndog\n"},
    "YOLO from Darknet": pictures("obj", "abc")
    | yolos("obj", "abc")
    | {
        "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names",
        "obj.names": "cat\ndog\n",
        "train.txt": "data/obj/a.jpg\ndata/obj/b.jpg\n",
        "test.txt": "data/obj/c.jpg\n",
    },
    "CVAT project": {"annotations.xml": cvat(subsets={"a": "Train", "b": "default", "c": "Validation"})}
    | pictures("images/Train", "a")
    | pictures("images/default", "b")
    | pictures("images/Validation", "c"),
    "COCO with every task's files": COCO
    | dict.fromkeys(
        (
            f"annotations/{task}2017.json"
            for task in ("person_keypoints_val", "image_info_test", "image_info_test-dev")
        ),
        coco("a"),
    ),
    "COCO named in two ways": cocos("annotations/instances_train.json", "annotations/val.json")
    | both(pictures, "train", "val"),
    "COCO from a CVAT project": cocos("annotations/instances_default.json", "annotations/instances_val.json")
    | pictures("images/default", TRAIN)
    | pictures("images/val", "abc"),
    "CVAT project whose subsets share names": {
        "annotations.xml": cvat(subsets={"a": "default", "b": "default", "c": "Validation"})
    }
    | pictures("images/default", TRAIN)
    | pictures("images/Validation", "abc"),
    "VOC from a CVAT project": voc_year(".", "abc", default=TRAIN, Validation=VAL),
    "VOC with flagged lists": voc_year(".", "abc", train=["a  1", "b -1"], val=["c  1"]),
    "YOLO from a CVAT project": FLAT_YOLO
    | {"data.yaml": f"train: 1.txt\nValidation: 2.txt\n{NAMES}", "1.txt": "a.jpg\nb.jpg", "2.txt": "c.jpg"},
    "YOLO with lists among its labels": pictures(".", "abc")
    | yolos(".", "abc")
    | {"data.yaml": f"train: 1.txt\nval: 2.txt\n{NAMES}", "1.txt": "a.jpg\nb.jpg", "2.txt": "c.jpg"},
    "YOLO beside a COCO file of val": YOLO_TREE
    | {"annotations/instances_val.json": coco(VAL), "data.yaml": NAMES},
    "YOLO with labels.txt": YOLO_TREE | {"labels.txt": "cat\ndog"},
    "LabelMe beside each image": both(labelmes, "train", "val") | both(pictures, "train", "val"),
    "LabelMe in parallel trees": both(labelmes, "labels/train", "labels/val")
    | both(pictures, "images/train", "images/val"),
    "LabelMe with one folder of images": both(labelmes, "labels/train", "labels/val")
    | pictures("images", "abc"),
    "CSV from Roboflow": {"train/_annotations.csv": csv(TRAIN), "valid/_annotations.csv": csv(VAL)}
    | both(pictures, "train", "valid"),
    "CSV for TensorFlow": {"data/train_labels.csv": csv(TRAIN), "data/val_labels.csv": csv(VAL)}
    | pictures("images", "abc"),
    "CSV of val and of the rest": {"boxes.csv": csv(TRAIN), "val.csv": csv(VAL)} | pictures("images", "abc"),
    "CSV with a column of splits": {
        "boxes.csv": csv()
        .replace("\n", ",split\n", 1)
        .replace("0\n", "0,Train\n")
        .replace("2\n", "2,Train\n")
        .replace("44\n", "44,train\n")
        .replace("56\n", "56,valid\n")
    }
    | pictures("images", "abc"),
    "VIA": {"train/via_region_data.json": via(TRAIN), "val/via_region_data.json": via(VAL)}
    | both(pictures, "train", "val"),
    "CreateML from Roboflow": {
        "train/_annotations.createml.json": createml(TRAIN),
        "valid/_annotations.createml.json": createml(VAL),
    }
    | both(pictures, "train", "valid"),
    "Label Studio": {"train.json": labelstudio(TRAIN), "val.json": labelstudio(VAL)}
    | pictures("images", "abc"),
    "CVAT tasks": {"train.xml": cvat(TRAIN), "val.xml": cvat(VAL)} | pictures("images", "abc"),
}
WITHOUT_SPLITS = {
    **{f"{format.upper()} at its plainest": splitless(format) for format in ("coco", "voc", "yolo", "cvat")},
    "COCO from CVAT": {"annotations/instances_default.json": coco()} | pictures("images/default", "abc"),
    "VOC beside each image": vocs(".", "abc") | pictures(".", "abc"),
    "VOC beside the images' folder": vocs("xmls", "abc") | pictures("photos", "abc"),
    "YOLO from Label Studio": FLAT_YOLO | {"classes.txt": "cat\ndog", "notes.json": {"categories": []}},
    "YOLO beside each image": yolos(".", "abc") | pictures(".", "abc") | {"classes.txt": "cat\ndog"},
    "LabelMe in a folder of its own": labelmes("jsons", "abc") | pictures("photos", "abc"),
    "LabelMe in batches": labelmes("may", "ab")
    | pictures("may", "ab")
    | labelmes("june", "c")
    | pictures("june", "c"),
    "CreateML beside each image": {f"{stem}.json": createml(stem) for stem in "abc"} | pictures(".", "abc"),
    "CVAT under any name": {"job 12.xml": cvat()} | pictures(".", "abc"),
}
WITH_SPARE_FILES = (
    "YOLO with folders named for other splits",
    "COCO with every task's files",
    "YOLO beside a COCO file of val",
)


def with_litter(files):
    litter = {".DS_Store": b"\0"} | {f"__MACOSX/{name}": b"\0" for name in files}
    return files | litter | {"/._".join(f"./{name}".rsplit("/", 1)): b"\0\5" for name in files}


@pytest.mark.parametrize("name", WITH_SPLITS | WITHOUT_SPLITS)
def test_layouts_are_found_from_the_folder_alone(tmp_path, name):
    files = with_litter((WITH_SPLITS | WITHOUT_SPLITS)[name])
    dataset = load_dataset(write(tmp_path / "my test set", files))
    right = {"train": expected(TRAIN), "val": expected(VAL)} if name in WITH_SPLITS else {"train": BOXES}
    assert {split: contents(index) for split, index in dataset.splits.items()} == right
    assert name.startswith(dataset.layout)
    assert dataset.classes == ("cat", "dog")
    assert set(counts(dataset)) - {Kind.RENAMED_IMAGE, Kind.UNLABELLED_IMAGE} == (
        {Kind.UNREAD_LABELS} if name in WITH_SPARE_FILES else set()
    )
    assert all(index.path(0).is_file() for index in dataset.splits.values())


@pytest.mark.parametrize(
    ("name", "part", "stems"),
    [
        ("COCO", "annotations/instances_val2017.json", {"val": VAL}),
        ("COCO under images/", "annotations", {"train": TRAIN, "val": VAL}),
        ("COCO from Roboflow", "valid/_annotations.coco.json", {"val": VAL}),
        ("VOC", "Annotations", {"train": TRAIN, "val": VAL}),
        ("YOLO from Roboflow", "train", {"train": TRAIN}),
        ("YOLO", "data.yaml", {"train": TRAIN, "val": VAL}),
        ("CVAT tasks", "val.xml", {"val": VAL}),
        ("CSV from Roboflow", "valid/_annotations.csv", {"val": VAL}),
        ("CSV for TensorFlow", "data", {"train": TRAIN, "val": VAL}),
        ("Label Studio", "val.json", {"val": VAL}),
        ("LabelMe in parallel trees", "labels", {"train": TRAIN, "val": VAL}),
    ],
)
def test_an_annotation_file_or_folder_can_stand_for_the_dataset(tmp_path, name, part, stems):
    dataset = load_dataset(write(tmp_path, WITH_SPLITS[name]) / part)
    assert {s: contents(index) for s, index in dataset.splits.items()} == {
        s: expected(stems[s]) for s in stems
    }


@pytest.mark.parametrize(
    "name", ["COCO", "VOC", "YOLO", "YOLO from Darknet", "CVAT project", "VIA", "LabelMe beside each image"]
)
def test_images_can_be_anywhere(tmp_path, name):
    labels = {name: content for name, content in WITH_SPLITS[name].items() if not name.endswith(".jpg")}
    write(tmp_path / "far away", pictures(".", "abc"))
    dataset = load_dataset(write(tmp_path / "set", labels), images=tmp_path / "far away")
    assert [contents(index) for index in dataset.splits.values()] == [expected(TRAIN), expected(VAL)]


@pytest.mark.parametrize(
    ("files", "annotations"),
    [
        (COCO | {"annotations/mine.json": coco("a")}, "mine.json"),
        (WITH_SPLITS["VOC"] | {"ImageSets/Main/mine.txt": "a"}, "mine.txt"),
        (WITH_SPLITS["YOLO"] | yolos("mine", "a"), "mine"),
        (COCO | {"mine.csv": csv("a")}, "mine.csv"),
        (WITH_SPLITS["VIA"] | labelmes("mine", "a"), "mine"),
    ],
    ids=["COCO", "VOC", "YOLO", "CSV", "LabelMe"],
)
def test_explicit_paths_override_detection(tmp_path, files, annotations):
    write(tmp_path, files | pictures("other", "a"))
    dataset = load_dataset(tmp_path, annotations={"val": annotations}, image_dirs={"val": "other"})
    assert [contents(index) for index in dataset.splits.values()] == [expected(TRAIN), expected("a")]
    assert dataset.splits["val"].path(0) == tmp_path / "other" / "a.jpg"


def test_a_listed_image_never_takes_the_labels_of_its_namesake_in_another_split(tmp_path):
    files = pictures("images/train", "ab") | pictures("images/val", "ab") | yolos("labels/train", "ab")
    files |= {"labels/val/b.txt": yolo("c"), "classes.txt": "cat\ndog"}
    files |= {f"{split}.txt": f"images/{split}/a.jpg\nimages/{split}/b.jpg" for split in ("train", "val")}
    assert contents(load_dataset(write(tmp_path, files)).splits["val"]) == {"b": BOXES["c"]}


@pytest.mark.parametrize(("suffix", "labels"), [("xml", voc), ("txt", yolo)])
def test_frames_of_several_clips_keep_their_own_labels_and_ids(tmp_path, suffix, labels):
    files = {f"labels/{clip}/1.{suffix}": labels(clip) for clip in "ab"} | {"classes.txt": "cat\ndog"}
    files |= {f"images/{clip}/1.jpg": picture(clip) for clip in "ab"}
    index = load_dataset(write(tmp_path, files)).splits["train"]
    assert [(index.path(i).parent.name, len(index.targets(i)[0])) for i in (0, 1)] == [("a", 2), ("b", 1)]
    assert index.image_id(0) != index.image_id(1)


def test_labels_outside_every_split_are_named(tmp_path):
    dataset = load_dataset(write(tmp_path, voc_year(".", "abc", train="a", val="c")))
    assert [(p.kind, p.file[-5:]) for p in dataset.problems] == [(Kind.UNREAD_LABELS, "b.xml")]


def test_a_split_that_is_named_but_absent_is_reported(tmp_path):
    dataset = load_dataset(
        write(tmp_path, FLAT_YOLO | {"data.yaml": f"train: images\nval: ../valid/images\n{NAMES}"})
    )
    assert list(dataset.splits) == ["train"]
    assert counts(dataset) == {Kind.UNREAD_SPLIT: 1}


def test_a_broken_test_split_stops_only_those_who_ask_for_it(tmp_path):
    write(tmp_path, COCO | {"annotations/instances_test.json": "{"})
    assert counts(load_dataset(tmp_path)) == {Kind.UNREAD_SPLIT: 1}
    with pytest.raises(DataError, match=r"instances_test\.json is not valid JSON"):
        load_dataset(tmp_path, splits=["test"])


def test_a_test_split_may_have_no_boxes(tmp_path):
    info = {key: value for key, value in coco("a").items() if key != "annotations"}
    write(tmp_path, COCO | {"annotations/image_info_test-dev2017.json": info} | pictures("test2017", "a"))
    dataset = load_dataset(tmp_path, annotations={"test": "image_info_test-dev2017.json"}, splits=["test"])
    assert contents(dataset.splits["test"]) == {"a": []}


def test_links_in_a_circle_are_not_followed(tmp_path):
    write(tmp_path, splitless("voc"))
    try:
        (tmp_path / "images" / "again").symlink_to(tmp_path / "images")
    except OSError:
        pytest.skip("links are not allowed here")
    assert contents(load_dataset(tmp_path).splits["train"]) == BOXES


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (pictures("photos", "a") | {"notes.txt": "hello"}, {}, "No labels found in .*photos.*Looked for"),
        (COCO | {"annotations/instances_train2014.json": coco()}, {}, "several .* train_ann=FILE"),
        (COCO, {"annotations": {"val": "instances_val.json"}}, "Did you mean 'instances_val2017.json'"),
        (COCO, {"splits": ["test"]}, "no test split, only train, val"),
        (COCO, {"images": "nowhere"}, "images cannot be found"),
        (FLAT_YOLO | {"data.yaml": f"train: gone\n{NAMES}"}, {}, "train names 'gone'"),
        (FLAT_YOLO | {"x.yaml": NAMES, "y.yaml": NAMES}, {}, "several descriptions"),
    ],
)
def test_what_cannot_be_found_or_chosen_is_refused(tmp_path, files, options, message):
    with pytest.raises(DataError, match=message):
        load_dataset(write(tmp_path, files), **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"val_fraction": 1}, "less than 1"), ({"splits": ["valid"]}, "Did you mean 'val'")],
)
def test_wrong_arguments_are_refused(tmp_path, options, cause):
    with pytest.raises(SettingError, match=cause):
        load_dataset(write(tmp_path, COCO), **options)


def test_runs_beside_an_archives_lone_folder_do_not_hide_it(shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "export")
    make_output_folder(tmp_path / "runs/first")
    assert len(load_dataset(tmp_path).splits["train"]) == 22
