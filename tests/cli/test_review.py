import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import detector
from detector.checkpoint import load_checkpoint
from detector.datasets import Dataset, Index, Record, load_dataset
from detector.datasets.write import write_dataset
from detector.exp import Exp
from detector.exp.data import lineage_of, load_sources
from tests.engine.runs import TINY
from tests.evaluation.report.test_report import AWKWARD, Page
from tests.inference.samples import CLASSES, TASKS, picture, write_picture, write_task_checkpoint
from tests.messages import assert_told

QUICK = "device=cpu", "num_threads=1", "data_num_workers=0", "precision=fp32"


def written(folder, classes, **splits):
    write_dataset(Dataset("", folder, classes, splits), folder, "coco", copy_images=True)
    return folder


def review(cli, tmp_path, *words):
    done = cli("review", *words, *QUICK, "--json", tmp_path / "review.json", "--report", tmp_path / "page")
    assert done.returncode == 0, done.stderr
    return json.loads((tmp_path / "review.json").read_text())


def test_real_weights_put_a_planted_wrong_class_first(cli, real_data, tmp_path):
    index = load_dataset(real_data / "coco", splits=["val"]).splits["val"]
    index = index.select([index.owners()[index.labels == index.classes.index("stop sign")][0], 0, 1])
    row = int(np.argmax(index.areas * (index.labels == index.classes.index("stop sign"))))
    labels = index.labels.copy()
    labels[row] = index.classes.index("pizza")
    data = written(tmp_path / "data", index.classes, val=replace(index, labels=labels))
    model = "-n", "yolox-nano", "-c", real_data / "weights/yolox_nano.pth"
    first, *_ = review(cli, tmp_path, *model, f"data_dir={data}")
    assert first["kind"] == "class"
    assert first["name"] == "pizza"
    assert first["suggested"]["name"] == "stop sign"
    assert Path(first["file"]).name == index.path(0).name
    x1, y1, x2, y2 = index.boxes[row]
    assert first["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=0.01)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """In the first two images of each split, a cat is labelled twice."""
    root, twice = tmp_path_factory.mktemp("review"), [[10, 10, 50, 50]] * 2

    def split(seeds):
        records = [
            Record(write_picture(root / f"{seed}.png", seed), (90, 120), twice[: 1 + (i < 2)], 0)
            for i, seed in enumerate(seeds)
        ]
        return Index.from_records(CLASSES, records)

    return written(
        root / "data", CLASSES, train=split(range(6)), val=split(range(6, 9)), test=split(range(9, 12))
    )


def test_corrected_labels_replace_the_old_ones_and_every_image_stays_in_its_split(cli, small, data, tmp_path):
    model = "-c", small.path, f"data_dir={data}"
    flagged = tmp_path / "flagged"
    rows = review(cli, tmp_path, *model, "--split", "all", "--top", 6, "--dataset", flagged, "--to", "yolo")
    assert [row["kind"] for row in rows] == ["repeated"] * 6
    assert {path.stem for path in flagged.rglob("*.png")} == {"0", "1", "6", "7", "9", "10"}
    for labels in flagged.glob("labels/*.txt"):
        assert len(labels.read_text().splitlines()) == 2
        labels.write_text("2 0.5 0.5 0.25 0.25\n")
    extra = f"extra_data={shutil.move(flagged, tmp_path / 'corrected')}"

    done = cli(
        "train",
        *model,
        extra,
        *TINY.split(),
        "batch_size=2",
        "max_epoch=1",
        f"output_dir={tmp_path}",
        "-expn=run",
    )
    assert done.returncode == 0, done.stderr
    trained = "-c", tmp_path / "run/latest_ckpt.pth"
    assert load_checkpoint(trained[1]).lineage == lineage_of({"": load_dataset(data)})
    for split, images in {"train": 6, "val": 3, "test": 3}.items():
        done = cli("eval", *trained, "--split", split, "--json", tmp_path / "scores.json", "report=false")
        assert_told(done.stderr, f"its {split} split: {images} images")
        assert json.loads((tmp_path / "scores.json").read_text())["per_class"][CLASSES[2]] is not None
    assert "repeated" not in {row["kind"] for row in review(cli, tmp_path, *trained, "--split", "all")}
    [dataset] = load_sources(
        Exp().update(data_dir=data, extra_data=tmp_path / "corrected"), ["train", "val"]
    ).values()
    assert dataset.splits["train"].labels.tolist() == [2, 2, 0, 0, 0, 0]
    assert dataset.splits["val"].labels.tolist() == [2, 2, 0]


def test_a_second_review_writes_the_objects_that_stayed_beside_corrections(cli, small, tmp_path):
    file, box = write_picture(tmp_path / "0.png"), [10, 10, 50, 50]
    old = Index.from_records(CLASSES, [Record(file, (90, 120), [box, [70, 10, 110, 50]], [0, 1])])
    new = Index.from_records(CLASSES[:1], [Record(file, (90, 120), [box, box], 0)])
    data, fixed = (
        written(tmp_path / "data", CLASSES, val=old),
        written(tmp_path / "fixed", CLASSES[:1], val=new),
    )
    out = "--dataset", tmp_path / "out", "--to", "coco"
    review(cli, tmp_path, "-c", small.path, f"data_dir={data}", f"extra_data={fixed}", *out)
    [flagged] = load_dataset(tmp_path / "out").splits.values()
    assert [flagged.classes[label] for label in flagged.labels] == [CLASSES[0], CLASSES[0], CLASSES[1]]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_reviewed_and_keeps_its_shapes(cli, small, tmp_path, task):
    checkpoint = write_task_checkpoint(tmp_path / "best_ckpt.pth", task)
    model, file = detector.load(checkpoint, device="cpu"), write_picture(tmp_path / "0.png")
    found = model(file)[[1, 1, 2, 3]]  # A repeat is flagged, whatever the model is.
    record = Record(file, (90, 120), found.boxes, found.labels, **found.task.as_labels(found.shapes))
    index = Index.from_records(CLASSES, [record], skeleton=model.info.task.skeleton)
    data = f"data_dir={written(tmp_path / 'data', CLASSES, val=index)}"

    rows = review(cli, tmp_path, "-c", checkpoint, data)
    assert {"missing", "repeated"} <= {row["kind"] for row in rows}
    assert "view drawn" in (tmp_path / "page/index.html").read_text()

    if task != "rotated":
        refused = cli("review", "-c", checkpoint, data, "--dataset", tmp_path / "out", "--to", "voc")
        assert refused.returncode == 2
        assert_told(refused.stderr, f"task={task}")

    # A model of boxes and of one class must not cost the labels anything that it does not look at.
    one_class = f"classes={CLASSES[found.labels[0]]}"
    review(cli, tmp_path, "-c", small.path, data, one_class, "--dataset", tmp_path / "out", "--to", "coco")
    [before], [after] = (load_dataset(tmp_path / name, task=task).splits.values() for name in ("data", "out"))
    assert after.fingerprint() == before.fingerprint()


def test_the_page_filters_by_kind_and_class_in_a_browser(cli, browser, small, data, tmp_path):
    rows = review(cli, tmp_path, "-c", small.path, f"data_dir={data}")
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    browser.get((tmp_path / "page/index.html").as_uri())

    def shown(kind, name):
        for menu, start in {"kind": kind.capitalize() or "all", "class": name or "all"}.items():
            options = browser.find_elements("css selector", f"#{menu} option")
            next(option for option in options if option.text.startswith(start)).click()
        return browser.execute_script(
            "return [...document.querySelectorAll('figure')].flatMap((each, i) => each.checkVisibility() ? [i] : [])"
        )

    seen = set()
    for kind, name in [("", ""), ("repeated", ""), ("", CLASSES[1]), ("missing", CLASSES[0]), ("", "")]:
        expected = [
            i
            for i, row in enumerate(rows)
            if kind in ("", row["kind"]) and name in ("", row["name"], (row["suggested"] or row)["name"])
        ]
        assert shown(kind, name) == expected != []
        seen.add(tuple(expected))
    assert len(seen) == 4


def test_a_crop_shows_its_box_and_names_stay_text(cli, small, tmp_path):
    file, names = write_picture(tmp_path / "a&b.png", size=(400, 400)), [CLASSES[0], AWKWARD[0]]
    index = Index.from_records(names, [Record(file, (400, 400), [[100, 100, 150, 150]] * 2, 1)])
    review(
        cli, tmp_path, "-c", small.path, f"data_dir={written(tmp_path / 'data', names, val=index)}", "--top=1"
    )
    page = Page(tmp_path / "page/index.html")
    assert page.boxes() == [(f"{AWKWARD[0]}: repeated", "22.22% 22.22% 22.22% 22.22%")] * 2
    [crop] = page.photos()
    assert np.abs(crop[..., ::-1] - picture(size=(400, 400))[80:170, 80:170].astype(int)).mean() < 3
    assert "<script" not in page.source
    assert "a&b.png" in page.text


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--dataset out", "go together"),
        ("--top 0", "at least 1"),
        ("--dataset mine --to coco", "not an empty folder"),
        ("--dataset {data}/out --to coco", "among a dataset's images"),
        ("--dataset out --to coco --json out/a.json", "within out"),
        ("--json mine/notes.json", "did not write"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(cli, small, data, words, told):
    Path("mine").mkdir()
    Path("mine/notes.json").write_text("[1]")
    done = cli("review", "-c", small.path, f"data_dir={data}", *QUICK, *words.format(data=data).split())
    assert done.returncode == 2
    assert told in done.stderr
    assert [path.name for path in Path().rglob("*")] == ["mine", "notes.json"]
