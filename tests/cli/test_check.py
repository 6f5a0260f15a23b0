import io
import json
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np
import pytest

from detector.datasets import load_dataset, summarize
from detector.datasets.formats import FORMATS
from detector.exp import Exp
from tests.datasets.samples import BOXES, coco, contents, picture, pictures, splitless, voc, vocs, write
from tests.messages import assert_told


@pytest.fixture
def untidy(tmp_path):
    """VOC with a repeated box, an empty and a tiny one, a repeated image, and one in both splits."""
    boxes = [*BOXES["b"], *BOXES["b"], ("cat", 5, 5, 5, 9), ("cat", 1, 1, 1.5, 9)]
    files = vocs("train", "ab") | pictures("train", "ab") | vocs("val", "ac") | pictures("val", "ac")
    files["train/copy.xml"] = voc("copy", [])
    return write(tmp_path / "set", files | {"train/b.xml": voc("b", boxes), "train/copy.jpg": picture("b")})


def test_the_report_names_every_problem_with_its_file(cli, untidy, tmp_path):
    result = cli("check", untidy, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert result.returncode == 0
    assert report["classes"] == ["cat", "dog"]
    train = report["splits"]["train"]
    assert train["images"] == 3
    assert train["boxes"] == 5
    assert train["background_images"] == 1
    assert train["per_class"] == {"cat": 2, "dog": 3}
    assert train["shorter_side"]["0–4 px"] == 1
    files = {"empty_box": "train/b.xml", "duplicate_box": "train/b.jpg"}
    files |= {"duplicate_image": "train/copy.jpg", "leaked_image": "val/a.jpg"}
    assert {p["kind"]: p["file"] for p in report["problems"]} == {
        k: str(untidy / f) for k, f in files.items()
    }
    assert all(str(untidy / file) in result.stdout for file in files.values())


def test_the_short_form_counts_what_matters_before_training(untidy):
    text = "\n".join(summarize(load_dataset(untidy), (640, 640)))
    assert "train: 3 images, 5 boxes, 1 background image\n" in text
    assert "of 1 to 4 pixels at 640 × 640: 1 (20.0%)" in text
    assert_told(text, "no width", ": 1,", "dropped")
    assert_told(text, "validation", "in the training split", ": 1")
    assert "of 1 to 4 pixels" not in "\n".join(summarize(load_dataset(untidy), (1280, 1280)))


def test_no_hold_out_is_promised_where_training_could_not_make_one(cli, tmp_path):
    result = cli("check", write(tmp_path / "set", vocs(".", "a") | pictures(".", "a")))
    assert "too few labelled images" in result.stdout
    assert "will hold out" not in result.stdout


def test_boxes_too_small_to_train_on_are_said_to_be_left_out(cli, tmp_path):
    # At half size: 1 pixel wide, half a pixel inside the image, 1.5 pixels wide, and large.
    boxes = [("cat", 10, 10, 12, 50), ("cat", 99, 10, 140, 50), ("cat", 20, 10, 23, 50), *BOXES["b"]]
    root = write(tmp_path / "set", {"a.xml": voc("a", boxes)} | pictures(".", "a"))
    report = cli("check", root, "--tsize", 50, "--json", tmp_path / "report.json").stdout
    for text in (report, "\n".join(summarize(load_dataset(root), (50, 50)))):
        assert_told(text, "1 pixel", "50 × 50: 2 (50.0%)", "left out", "input_size")
        assert "1 to 4 pixels at 50 × 50: 1 (25.0%), hard to learn" in text
    assert json.loads((tmp_path / "report.json").read_text())["splits"]["train"]["too_small_to_train_on"] == 2
    assert "left out" not in cli("check", root, "--tsize", 200).stdout


def test_the_tables_have_a_column_for_each_split(cli, untidy):
    rows = [line.split() for line in cli("check", untidy).stdout.splitlines()]
    start = rows.index(["Boxes", "by", "class", "train", "val"])
    assert rows[start + 1 : start + 3] == [["cat", "2", "2"], ["dog", "3", "1"]]


def test_a_hold_out_is_announced(cli, tmp_path):
    write(tmp_path, splitless("yolo"))
    assert "training will hold out" in cli("check", tmp_path).stdout
    assert "held out of train" in summarize(load_dataset(tmp_path, val_fraction=0.1), (64, 64))[2]


def test_long_lists_are_cut_unless_all_is_asked_for(cli, tmp_path):
    write(tmp_path, splitless("voc") | {f"images/{i}.jpg": picture("a") for i in range(12)})
    write(tmp_path, {f"Annotations/{i}.xml": voc("a") for i in range(12)})
    assert "and 2 more" in cli("check", tmp_path).stdout
    assert cli("check", tmp_path, "--all").stdout.count("same as") == 12


def test_data_that_cannot_be_trained_on_exits_with_2_and_the_remedy(cli, tmp_path):
    write(tmp_path, {"set/result.json": coco()} | pictures("photos", "abc"))
    result = cli("check", tmp_path / "set")
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "--images" in result.stderr
    assert cli("check", tmp_path / "set", "--images", tmp_path / "photos").returncode == 0


def test_an_archive_is_not_mistaken_for_its_folder(cli, tmp_path):
    result = cli("check", write(tmp_path, splitless("voc") | {"set.zip": b"PK"}) / "set.zip")
    assert result.returncode == 2
    assert "unpack it" in result.stderr


@pytest.mark.parametrize("to", [name for name, format in FORMATS.items() if format.write])
def test_the_report_replaces_no_labels_or_images(cli, tmp_path, to):
    data = tmp_path / to
    assert cli("convert", write(tmp_path / "set", splitless("coco")), data, "--to", to).returncode == 0
    for file, before in {path: path.read_bytes() for path in data.rglob("*.*")}.items():
        if before and file.name != "dataset_meta.json":  # That one is for other tools, and has no labels.
            refused = cli("check", data, "--json", file)
            assert refused.returncode == 2, file
            assert "would overwrite" in refused.stderr, file
            assert file.read_bytes() == before


@pytest.mark.parametrize("name", ["report.json", "report.out"])
def test_the_report_replaces_an_earlier_one(cli, tmp_path, name):
    write(tmp_path, splitless("coco"))
    assert [cli("check", tmp_path, "--json", tmp_path / name).returncode for _ in range(2)] == [0, 0]


def test_names_stay_text_on_the_terminal(cli, tmp_path):
    document = coco(classes=["cat", "dog", "[red]{x}\x1b[2J\n"])
    document["categories"][2]["name"] += "!"
    output = cli("check", write(tmp_path, splitless("coco") | {"result.json": document})).stdout
    assert "[red]{x}\\x1b[2J\\n!" in output
    assert "\x1b" not in output


def test_output_in_a_narrow_encoding_escapes_what_it_cannot_hold(cli, tmp_path):
    write(tmp_path, splitless("coco") | {"result.json": coco(classes=["cat", "dog", "猫"])})
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as output:
        assert cli("check", tmp_path).returncode == 0
    assert b"cat, dog, \\u732b" in output.buffer.getvalue()


def test_crowds_are_not_shown_as_boxes_to_train_on(cli, tmp_path):
    document = coco()
    for annotation in document["annotations"]:
        annotation["iscrowd"] = int(annotation["category_id"] == 2)
    output = cli("check", write(tmp_path, splitless("coco") | {"result.json": document})).stdout
    assert "2 boxes, 2 crowd boxes" in output
    assert ["dog", "0"] in [line.split() for line in output.splitlines()]
    assert "classes without training boxes: 1 (dog)" in output


def test_the_sheets_show_each_classs_own_pixels(cli, tmp_path):
    image = np.zeros((2400, 3000, 3), np.uint8)  # Large enough to be decoded at a reduced size.
    image[600:1200, 300:900], image[1200:1800, 1800:2400] = (0, 0, 255), (0, 255, 0)
    files = {"a.jpg": cv2.imencode(".jpg", image)[1].tobytes(), "classes.txt": "red\ngreen\nunused"}
    root = write(tmp_path / "set", files | {"a.txt": "1 .7 .625 .2 .25\n0 .2 .375 .2 .25"})
    assert cli("check", root, "--output", tmp_path / "out").returncode == 0
    crops, labelled = (cv2.imread(str(tmp_path / "out" / name)) for name in ("classes.jpg", "labels.jpg"))
    for row, colour in zip(np.array_split(crops, 2), [(0, 0, 255), (0, 255, 0)], strict=True):
        assert np.abs(row[45:110, 20:92] - np.array(colour)).max() < 40
    assert np.count_nonzero(labelled[30:, :, 0] > 100) > 300, "the blue of the first class's outline"


def test_many_classes_take_several_sheets(cli, tmp_path):
    labels = "\n".join(f"{label} .5 .5 .2 .2" for label in range(20))
    files = {"a.txt": labels, "classes.txt": "\n".join(f"c{label}" for label in range(20))}
    cli("check", write(tmp_path / "set", files | pictures(".", "a")), "--output", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").glob("*.jpg")} == {
        "labels.jpg",
        "classes.jpg",
        "classes_2.jpg",
    }


@pytest.mark.parametrize("cache", ["cache", "set/.cache"])
def test_the_sheets_stay_out_of_the_dataset(cli, untidy, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(untidy)
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / cache))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(untidy.rglob("*.jpg"))
    folder = re.search("Look over the labels in (.*): labels.jpg", cli("check", ".").stdout)[1]
    assert Path(folder, "labels.jpg").is_file()
    assert cli("check", ".", "--output", "train/sheets").returncode == 2
    assert set(untidy.rglob("*.jpg")) == before


def test_a_cache_that_cannot_be_written_costs_only_the_sheets(cli, untidy, monkeypatch, tmp_path):
    monkeypatch.setenv("DETECTOR_CACHE", str(write(tmp_path, {"file": ""}) / "file"))
    result = cli("check", untidy)
    assert result.returncode == 0
    assert "--output" in result.stderr
    assert "Boxes by class" in result.stdout


def test_check_does_not_import_torch(untidy):
    program = "import sys; sys.modules['torch'] = None; from detector.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "check", untidy], check=True, capture_output=True)


def test_unread_files_are_named_before_training_with_their_reason(tmp_path):
    files = {"old.tar": b"x", **{f"nwpu/{n}.txt": "(1,1),(9,9),1" for n in range(5)}}
    lines = summarize(load_dataset(write(tmp_path, splitless("voc") | files)), (640, 640))
    [at] = [number for number, line in enumerate(lines) if "6, not read" in line]
    assert re.search(r"old\.tar: it is an archive", lines[at + 1])
    assert re.search(r"0\.txt.* and 2 more: it is NWPU", lines[at + 2])


def test_masks_marked_as_crowds_can_be_taken_for_objects_by_every_command(cli, tmp_path):
    document = coco()
    for annotation in document["annotations"]:
        annotation |= {"iscrowd": 1, "segmentation": {"counts": [], "size": [80, 100]}}
    root = write(tmp_path / "set", splitless("coco") | {"result.json": document})
    refusal = cli("check", root)
    assert refusal.returncode == 2
    assert "train_on_crowds=true" in refusal.stderr
    assert "train: 3 images, 4 boxes\n" in cli("check", root, "--train-on-crowds").stdout
    cli("convert", root, tmp_path / "out", "--to", "yolo", "--train-on-crowds")
    assert contents(load_dataset(tmp_path / "out").splits["train"]) == BOXES
    splits = Exp().update(train_on_crowds="true").get_data(root, ["train", "val"]).splits
    assert contents(splits["train"]) | contents(splits["val"]) == BOXES
    assert not any(index.crowd.any() for index in splits.values())


@pytest.mark.parametrize("format", ["coco", "voc", "yolo", "labelstudio"])
def test_photos_without_labels_are_pointed_out_with_their_folder(cli, tmp_path, format):
    data = write(tmp_path / "set", splitless(format))
    assert "unlabelled=" not in cli("check", data).stdout
    write(data, pictures("images", "de"))
    [line] = [line for line in cli("check", data).stdout.splitlines() if "unlabelled=" in line]
    assert "2 photos" in line
    assert f"unlabelled={data / 'images'} " in line
