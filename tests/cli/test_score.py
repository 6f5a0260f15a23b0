import json

import pytest

from detector.datasets import DEFAULT_VAL_FRACTION, load_dataset
from detector.datasets.holdout import splitting_by
from tests.datasets.samples import picture

BOX = [40, 30, 20, 10]


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def truth(image_ids, category_id=0):
    """As bare as COCO files come, and without their images."""
    return {
        "images": [{"id": i, "file_name": f"{i}.jpg", "height": 100, "width": 200} for i in image_ids],
        "categories": [{"id": category_id, "name": "[b]cat"}],
        "annotations": [{"id": 0, "image_id": i, "category_id": category_id, "bbox": BOX} for i in image_ids],
    }


def results(image_ids, category_id=0, box=BOX):
    return [{"image_id": i, "category_id": category_id, "bbox": box, "score": 0.9} for i in image_ids]


@pytest.fixture
def score(cli, tmp_path):
    """Runs the command, and gives its outcome and the scores that it wrote."""

    def run(data, detections, *options):
        output = tmp_path / "out" / "scores.json"
        outcome = cli(
            "score", data, write(tmp_path / "out" / "results.json", detections), "--json", output, *options
        )
        assert outcome.returncode == 0, outcome.stderr
        return outcome, json.loads(output.read_text())

    return run


@pytest.mark.parametrize(
    "name", ["truth.json", "annotations/instances_train.json", "test/_annotations.coco.json"]
)
@pytest.mark.parametrize(("image_ids", "category_id"), [([0, 1, 5, 2**40], 0), (["a", "b", "c", "7"], 90)])
def test_a_lone_file_is_scored_whole(score, tmp_path, name, image_ids, category_id):
    data = write(tmp_path / "data" / name, truth(image_ids, category_id))
    outcome, scores = score(data, results(image_ids, category_id))
    assert scores["stats"][0] == pytest.approx(1)
    assert scores["per_class"] == {"[b]cat": pytest.approx(1)}
    assert "[b]cat  1.0000" in outcome.stdout
    assert "VOC" not in outcome.stdout
    assert score(data, results(image_ids[:1], category_id))[1]["stats"][8] == pytest.approx(0.25)


def test_a_folder_is_scored_on_its_validation_split(score, tmp_path):
    write(tmp_path / "data/annotations/instances_train.json", truth([1, 2]))
    write(tmp_path / "data/annotations/instances_val.json", truth([3]))
    _, scores = score(tmp_path / "data", results([3]), "--voc", "--scorer", "pycocotools")
    assert scores["stats"][0] == pytest.approx(1)
    assert scores["voc_all_point"]["mean"] == pytest.approx(1)


def test_without_one_it_is_scored_on_what_training_holds_out(score, tmp_path):
    write(tmp_path / "data/annotations/instances_train.json", truth(range(40)))
    held_out = load_dataset(tmp_path / "data", val_fraction=DEFAULT_VAL_FRACTION, need_images=False).splits[
        "val"
    ]
    outcome, scores = score(tmp_path / "data", results(map(held_out.image_id, range(len(held_out)))))
    assert scores["stats"][0] == pytest.approx(1)
    assert "held out" in outcome.stderr


def test_results_of_a_run_that_held_out_by_name_are_scored_on_its_hold_out(score, tmp_path):
    document = truth(range(40))
    for image in document["images"]:
        image["file_name"] = f"clip{image['id'] // 10}_frame{image['id']}.jpg"
    write(tmp_path / "data/annotations/instances_train.json", document)
    with splitting_by("name"):
        val = load_dataset(tmp_path / "data", val_fraction=DEFAULT_VAL_FRACTION, need_images=False).splits[
            "val"
        ]
    _, scores = score(tmp_path / "data", results(map(val.image_id, range(len(val)))))
    assert scores["stats"][0] == pytest.approx(1)


def test_results_beyond_the_hold_out_score_the_folder_whole(score, tmp_path):
    write(tmp_path / "data/annotations/instances_train.json", truth(range(40)))
    outcome, scores = score(tmp_path / "data", results(range(20)))
    assert scores["stats"][8] == 0.5
    assert "data, whole: 40 images" in outcome.stderr


@pytest.mark.parametrize(
    ("split", "image", "recall"), [("train", 1, 1 / 2), ("test", 4, 1 / 3), ("all", 4, 1 / 6)]
)
def test_any_split_can_be_asked_for(score, tmp_path, split, image, recall):
    for name, ids in {"train": [1, 2], "val": [3], "test": [4, 5, 6]}.items():
        write(tmp_path / f"data/annotations/instances_{name}.json", truth(ids))
    assert score(tmp_path / "data", results([image]), "--split", split)[1]["stats"][8] == pytest.approx(
        recall
    )


@pytest.mark.parametrize(("images", "absent"), [(19, False), (20, False), (20, True)])
def test_a_tiny_split_and_a_class_absent_from_it_are_warned_about(score, tmp_path, images, absent):
    document = truth(range(images))
    if absent:
        document["categories"].append({"id": 5, "name": "dog"})
    outcome, _ = score(write(tmp_path / "truth.json", document), results(range(images)))
    assert ("largely chance" in outcome.stderr) == (images < 20)
    assert ("no boxes of dog" in outcome.stderr) == absent


def test_voc_data_gets_vocs_metrics_and_its_difficult_boxes_are_ignored(score, tmp_path):
    objects = "".join(
        f"<object><name>cat</name><difficult>{difficult}</difficult><bndbox><xmin>{x}</xmin><ymin>30</ymin>"
        f"<xmax>{x + 20}</xmax><ymax>40</ymax></bndbox></object>"
        for x, difficult in [(40, 0), (100, 1)]
    )
    size = "<size><width>200</width><height>100</height></size>"
    files = {
        "Annotations/000007.xml": f"<annotation>{size}{objects}</annotation>",
        "ImageSets/Main/val.txt": "000007",
    }
    for name, text in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        (tmp_path / "data" / name).write_text(text)
    outcome, scores = score(tmp_path / "data", results([7]))
    assert scores["stats"][0] == pytest.approx(1)
    assert scores["voc_11_point"]["mean"] == pytest.approx(1)
    assert "VOC 11-point" in outcome.stdout


def test_the_cap_follows_the_labels_unless_it_is_given(score, tmp_path):
    crowded, boxes = truth([1]), [[n, 0, 1, 1] for n in range(200)]
    crowded["annotations"] = [crowded["annotations"][0] | {"bbox": box} for box in boxes]
    data, perfect = write(tmp_path / "data/truth.json", crowded), [results([1], box=box)[0] for box in boxes]
    outcome, scores = score(data, perfect, "--max-detections", 100)
    assert scores["stats"][8] == 0.5
    assert "Raise max_detections to 200" in outcome.stderr
    outcome, scores = score(data, perfect)
    assert scores["stats"][8] == 1
    assert "Raise max_detections to 200" not in outcome.stderr


def test_an_ap_of_zero_comes_with_its_cause(score, tmp_path):
    outcome, _ = score(write(tmp_path / "data/truth.json", truth([1])), results([1], box=[40, 30, 60, 40]))
    assert "written as corners" in outcome.stderr


def test_mistakes_exit_with_two_and_lose_nothing(cli, tmp_path):
    data, found = (
        write(tmp_path / "data/truth.json", truth([1])),
        write(tmp_path / "found.json", results([2])),
    )
    for words, cause in [
        ((data, found), "image_id 2, but this split has 1"),
        ((data, tmp_path / "absent.json"), "no such results file"),
        ((data, data), "missing required field `score`"),
        ((data, found, "--json", found), "would overwrite"),
    ]:
        outcome = cli("score", *words)
        assert outcome.returncode == 2, outcome.stderr
        assert cause in outcome.stderr, outcome.stderr
    assert json.loads(found.read_text()) == results([2])


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_the_coco_apis_published_figures(score, real_data, scorer):
    folder = real_data / "cocoapi"
    detections = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    _, scores = score(folder / "instances_val2014_100.json", detections, "--scorer", scorer)
    precision = [0.504581, 0.696973, 0.572982, 0.585626, 0.519400, 0.501398]
    recall = [0.386813, 0.593680, 0.595353, 0.639811, 0.566421, 0.564291]
    assert scores["stats"] == pytest.approx(precision + recall, abs=1e-6)


def test_neither_images_nor_sizes_are_needed(score, tmp_path):
    document = truth([1, 2])
    document["images"] = [{"id": 1}, {"id": 2, "width": None}]
    _, scores = score(write(tmp_path / "truth.json", document), results([1, 2]))
    assert scores["stats"][0] == pytest.approx(1)


def test_a_wrong_stated_size_costs_no_box_that_evaluation_keeps(score, tmp_path):
    document = truth([1, 2])
    document["images"][1]["width"] = BOX[0]
    (tmp_path / "2.jpg").write_bytes(picture(size=(200, 100)))
    _, scores = score(write(tmp_path / "truth.json", document), results([1]))
    assert scores["stats"][8] == pytest.approx(0.5)


def test_the_report_never_replaces_annotations(cli, tmp_path):
    file = write(tmp_path / "set" / "annotations" / "instances_val.json", truth([1]))
    outcome = cli("score", tmp_path / "set", write(tmp_path / "results.json", results([1])), "--json", file)
    assert outcome.returncode == 2
    assert json.loads(file.read_text()) == truth([1])
