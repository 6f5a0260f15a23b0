"""Classes in evaluation: their names, the objects that they share, their thresholds and their cap."""

import json
from itertools import combinations

import pytest

import detector
from detector.boxes import iou
from detector.checkpoint import load_checkpoint
from detector.datasets.index import Index, Record
from detector.evaluation import score
from detector.evaluation.analysis.analyze import Analysis
from detector.evaluation.analysis.operating_point import best_thresholds, operating_point
from detector.evaluation.classes import class_groups, coinciding, respelled
from detector.exp import Exp
from tests.evaluation.scenes import found, one_image, random_scene
from tests.inference.samples import CLASSES, SETTINGS, write_checkpoint, write_picture

QUICK = {"device": "cpu", "data_num_workers": 0, "num_threads": 1, "report": False}


def row(count):
    return [[3 * n, 0, 3 * n + 2, 2] for n in range(count)]


def write_split(folder, split, classes, labels):
    """`labels` has each picture's (label, x, y, width, height) rows."""
    boxes = [(image, each) for image, rows in enumerate(labels) for each in rows]
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(labels))],
        "annotations": [
            {"id": n, "image_id": image, "category_id": each[0], "bbox": each[1:]}
            for n, (image, each) in enumerate(boxes)
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes)],
    }
    for n in range(len(labels)):
        write_picture(folder / split / f"{n}.png", n + 100 * (split == "train"))
    (folder / split / "_annotations.coco.json").write_text(json.dumps(document))
    return folder


def labels_by(model, folder, **options):
    found = model([write_picture(folder / f"{n}.png", n) for n in range(2)], **options)
    return [[[model.classes.index(r["name"]), *r["bbox"]] for r in each.to_dicts()] for each in found]


def test_an_exact_name_comes_before_one_in_another_case():
    assert respelled(["Cat", "cat", "DOG", "cow"], ["cat", "dog"]) == ("Cat", "cat", "dog", "cow")


def test_classes_are_matched_in_any_letter_case(small, tmp_path):
    labels = labels_by(small, tmp_path / "pictures")
    same, other = (
        detector.evaluate(
            Exp().update(**QUICK, data_dir=write_split(tmp_path / name, "val", classes, labels)), small
        )
        for name, classes in (("same", CLASSES), ("other", [name.title() for name in CLASSES]))
    )
    assert other.ap == same.ap > 0.5
    assert list(other.class_confidence) == list(other.per_class)


@pytest.mark.parametrize("split", ["val", "train"])
def test_background_alone_gives_its_false_positives_at_the_validated_threshold(tmp_path, split):
    model = detector.load(write_checkpoint(tmp_path / "m.pth", confidence=0.3), confidence="best")
    data = write_split(tmp_path / "data", split, CLASSES, [[], []])
    results = detector.evaluate(Exp().update(**QUICK, data_dir=data), model)
    assert results.false_positives == sum(map(len, model(data.glob("*/*.png")))) > 0
    assert results.to_json()["stats"][0] == -1


@pytest.mark.parametrize(("rare", "low"), [(9, True), (1, False)])
def test_a_class_leaves_the_common_threshold_if_it_has_the_boxes_for_it(rare, low):
    boxes, labels = row(400), [0] * 100 + [1] * rare
    right = [(box, label, 0.1 if label else 0.9) for box, label in zip(boxes, labels, strict=False)]
    wrong = [(box, 0, 0.5) for box in boxes[200:]]
    analysis = Analysis(one_image(boxes[: len(labels)], labels), [found(*right, *wrong)], 1000)
    common, by_class = best_thresholds([analysis], ["DOG", "cat", "cow"])
    assert common > 0.5
    assert by_class["confidence"] == [0.1 if low else common, common, common]
    assert by_class["boxes"] == [rare, 100, 0]
    counted = operating_point([analysis], common, {"dog": by_class["confidence"][0]})
    assert counted.found()["dog"] == (rare * low, rare)


@pytest.mark.parametrize(("count", "cap"), [(100, 100), (101, 300), (300, 600)])
def test_perfect_detections_score_1_however_many_objects_there_are(count, cap):
    scores = score(one_image(row(count)), [found(*((box, 0, 0.9) for box in row(count)))])
    assert scores.ap == pytest.approx(1)
    assert scores.max_detections == cap


def test_compared_models_share_a_cap_that_follows_the_labels(small, tmp_path):
    labels = labels_by(small, tmp_path / "pictures", confidence=0.05, tile=48, classes="cat")
    most = max(map(len, labels))
    assert most > 100
    exp = Exp().update(**QUICK, data_dir=write_split(tmp_path / "data", "val", CLASSES, labels))
    results = detector.evaluate(exp, small, tile=48)
    assert results.sources["data"].max_detections >= 2 * most
    assert results.recall > 0.95
    other = write_checkpoint(tmp_path / "other.pth", settings=SETTINGS | {"max_detections": 5000})
    comparison = detector.compare([small, other], exp.update(bootstrap=100))
    assert [model.settings["max_detections"] for model in comparison.models] == [5000, 5000]


@pytest.mark.parametrize("seed", range(3))
def test_every_pair_of_boxes_on_one_object_is_counted(seed):
    index, _ = random_scene(seed, images=300)
    pairs = (
        pair
        for image in range(len(index))
        for pair in combinations(range(len(index.boxes))[index.rows(image)], 2)
    )
    expected = [[a, b] for a, b in pairs if iou(index.boxes[a], index.boxes[b]) > 0.65]
    assert sorted(map(sorted, coinciding(index).T.tolist())) == expected != []


@pytest.mark.parametrize(("doubled", "groups"), [(0, None), (1, None), (40, (0, 0, 1, 1))])
def test_classes_that_share_objects_are_kept_apart_but_not_for_a_slip(doubled, groups):
    classes, boxes = ("car", "van", "red", "blue"), row(40)
    labels = [n % 2 for n in range(40)] + [2 + n // 2 % 2 for n in range(doubled)]
    index = Index.from_records(classes, [Record("a.jpg", (500, 500), boxes + boxes[:doubled], labels)])
    assert class_groups([index], classes) == groups


def test_training_stores_the_thresholds_and_which_classes_share_objects(small, cli, tmp_path):
    data = write_split(tmp_path / "data", "train", CLASSES, [[[0, 9, 9, 40, 40], [2, 9, 9, 40, 41]]] * 4)
    write_split(data, "val", CLASSES, labels_by(small, tmp_path / "pictures"))
    settings = QUICK | {
        "data_dir": data,
        "output_dir": tmp_path,
        "exp_name": "run",
        "max_epoch": 1,
        "batch_size": 4,
    }
    done = cli("train", "-c", small.path, *(f"{name}={value}" for name, value in settings.items()))
    assert done.returncode == 0, done.stderr
    assert load_checkpoint(tmp_path / "run").class_groups == (0, 0, 1)
    results = detector.evaluate(Exp().update(**QUICK), tmp_path / "run")
    assert detector.load(tmp_path / "run", confidence="best").thresholds == results.class_confidence
    assert detector.load(tmp_path / "run", recall=0.5).options.class_confidence
