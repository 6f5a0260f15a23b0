"""Images that are not files: `load_records`, and the commands on an experiment that uses it."""

import io
import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

import detector
from detector.datasets import ImageStore, Index, Record, load_dataset, load_records
from detector.datasets.images.digests import image_digests
from detector.datasets.index import join_indexes
from detector.datasets.problems import Kind
from detector.datasets.write import write_dataset
from detector.errors import DataError, SettingError
from detector.tasks import task_named
from tests.datasets.images.test_decode import encode
from tests.engine.runs import Run, signal_at

ROOT = Path(__file__).parents[2]
SIZE, BOX = (40, 60), [(5, 5, 30, 30)]

FROM_SQLITE = """
        def get_data(self, folder, splits):
            import json, sqlite3
            from contextlib import closing
            from detector.datasets import Record, load_records

            def query(*statement):
                with closing(sqlite3.connect(folder / "data.db")) as db:
                    return db.execute(*statement).fetchall()

            records = {"train": [], "val": []}
            for name, split, boxes, labels in query("SELECT name, split, boxes, labels FROM images"):
                records[split].append(Record(name, None, json.loads(boxes), json.loads(labels)))
            classes = [name for name, in query("SELECT name FROM classes")]
            read = lambda name: query("SELECT bytes FROM images WHERE name = ?", [name])[0][0]
            return load_records(folder, classes, records, read, splits=splits)
"""


def noise(seed, size=SIZE):
    return np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)


def png(seed):
    return cv2.imencode(".png", noise(seed))[1].tobytes()


def loaded(images, records=None, split="train", **options):
    records = records or [Record(name, None, BOX, [0]) for name in images]
    return load_records("store", ["cat"], {split: records}, images.__getitem__, **options)


def store_of(images, cache=None, **options):
    return ImageStore(loaded(images, **options).splits["train"], (64, 64), cache)


@pytest.mark.parametrize(
    "form",
    [
        lambda bgr: cv2.imencode(".png", bgr)[1].tobytes(),
        lambda bgr: cv2.imencode(".png", bgr)[1].data,
        lambda bgr: bgr,
        lambda bgr: bgr[..., ::-1].copy()[..., ::-1],
        lambda bgr: PIL.Image.fromarray(bgr[..., ::-1]),
        lambda bgr: PIL.Image.fromarray(bgr[..., ::-1]).convert("RGBA"),
        lambda bgr: PIL.Image.open(io.BytesIO(cv2.imencode(".png", bgr)[1].tobytes())),
        lambda bgr: bgr.astype(np.uint16) * 257,
    ],
)
def test_bytes_and_pixels_give_the_same_image(form):
    assert np.abs(store_of({"a": form(noise(0))}).read(0).astype(int) - noise(0)).max() <= 1


def test_deep_images_share_one_scaling():
    bright = np.linspace(0, 4000, 40 * 60).reshape(SIZE).astype(np.uint16)
    store = store_of({"bright": bright, "dark": bright // 2})
    assert store.read(1).max() == pytest.approx(store.read(0).max() / 2, abs=2)


def test_records_get_the_repairs_of_files():
    images = {str(i): png(i) for i in range(8)} | {"cut": png(0)[:500], "none": None}
    images["turned"] = encode(noise(9), "JPEG", orientation=6)
    records = [
        Record("0", None, [(30, 30, 5, 5), (5, 5, 5, 9), (100, 100, 120, 120), (50, 5, 70, 20)], [0] * 4),
        Record("1", (80, 120), [(10, 10, 100, 70)], [0]),
        *(Record(name, None, BOX, [0]) for name in [*list(images)[2:], "absent"]),
    ]
    dataset = loaded(images, records)
    index, kinds = dataset.splits["train"], [problem.kind for problem in dataset.problems]
    assert index.targets(0)[0].tolist() == [[5, 5, 30, 30], [50, 5, 60, 20]]
    assert index.targets(1)[0].tolist() == [[5, 5, 50, 35]]
    assert list(index.names)[-1] == "turned"
    assert index.sizes[-1].tolist() == [60, 40]
    assert kinds.count(Kind.UNREADABLE_IMAGE) == 3
    assert {Kind.SWAPPED_BOX, Kind.EMPTY_BOX, Kind.OUTSIDE_BOX, Kind.RESIZED_IMAGE} < set(kinds)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Record(png(0), SIZE), "cannot be bytes.* load_records"),
        (lambda: Record(noise(0), SIZE), "cannot be ndarray"),
        (lambda: Record({"bytes": png(0)}, SIZE), "cannot be dict"),
        (lambda: loaded({"a": png(0)}, [Record("a", None, BOX, ["cat"])]), "position in the classes"),
        (lambda: loaded({"a": png(0)}, [Record("a", None, BOX, [1])]), "from 0 to 0"),
        (lambda: loaded({"a": png(0)}, [Record("a", None, BOX)]), r"must be \(n, 4\)"),
        (lambda: loaded({"a": png(0)}, [Record("a", None, [(0, 1, 2, 3, 4)], [0])]), r"must be \(n, 4\)"),
        (lambda: loaded({"a": png(0)}, [Record("a", None, [(0.1, 0.1, 0.5, 0.5)], [0])]), "fractions"),
        (lambda: loaded({"a": png(0)}, [Record("a", None)]), "no usable boxes"),
        (lambda: loaded({"a": png(0)}, splits=["val"]), "no val records"),
        (lambda: loaded({"a": "a.png"}), "must return bytes"),
        (lambda: loaded({"a": noise(0).transpose(2, 0, 1)}), r"shape \(3, 40, 60\)"),
        (lambda: loaded({}, [Record("a", None, BOX, [0])]), "raised KeyError"),
        (lambda: loaded({"a": png(0), "b": b"?"}, split="val"), "1 of the 2 val images"),
    ],
)
def test_a_mistake_is_told_in_a_few_lines(make, message):
    with pytest.raises(DataError, match=message) as error:
        make()
    assert len(str(error.value)) < 500


def test_a_cache_lasts_until_an_image_changes():
    images = {"a": png(0), "b": png(1)}
    index = store_of(images, "disk").index
    images.clear()
    assert np.array_equal(ImageStore(replace(index, pixel_range="each"), (64, 64), "disk").read(1), noise(1))
    changed = store_of({"a": png(0), "b": png(2)}, "disk")
    assert np.array_equal(changed.read(1), noise(2))
    assert changed.index.fingerprint() != index.fingerprint()


def test_another_image_than_at_first_stops_the_work():
    store = store_of(images := {"a": png(0), "b": png(1)})
    images["a"] = images["b"]
    with pytest.raises(DataError, match="open files and connections inside it") as error:
        store.read(0)
    assert error.type is DataError  # Training would pass over an UnreadableImage.


def test_a_version_spares_later_runs_the_reading(monkeypatch):
    monkeypatch.setattr("detector.datasets.index_cache.WORTH_KEEPING_SECONDS", 0)
    records, reads = {"train": [Record("a", None, BOX, [0])]}, []
    for version in "112":
        load_records("store", ["cat"], records, lambda name: reads.append(name) or png(0), version=version)
    assert len(reads) == 2


def test_a_function_that_holds_a_connection_cannot_be_spawned():
    with closing(sqlite3.connect(":memory:")) as db:
        dataset = load_records(
            "store", ["cat"], {"train": [Record("a", None, BOX, 0)]}, lambda _: db and png(0)
        )
        with pytest.raises(SettingError, match="data_num_workers=0"):
            pickle.dumps(dataset)


def test_shapes_reach_their_task():
    square, points = [[(5, 5), (30, 5), (30, 30), (5, 30)]], [[(9, 9, 2), (20, 20, 1)]]
    index = loaded({"a": png(0)}, [Record("a", None, BOX, [0], outlines=[square], keypoints=points)]).splits[
        "train"
    ]
    for name in "rotated", "keypoints", "masks":
        assert len(index.for_task(task_named(name, index.skeleton)).objects(0).shapes) == 1


def test_they_join_files_and_each_other_and_are_written_out(tmp_path):
    (tmp_path / "file.png").write_bytes(png(1))
    files = Index.from_records(["cat"], [Record(tmp_path / "file.png", SIZE, BOX, [0])])
    other = load_records("store/more", ["cat"], {"train": [Record("a", None, BOX, 0)]}, lambda _: noise(2))
    index = join_indexes([loaded({"a": png(0)}).splits["train"], files, other.splits["train"]])
    for seed in range(3):
        assert np.array_equal(ImageStore(index, (64, 64), "disk").read(seed), noise(seed))
    write_dataset(replace(other, splits={"train": index}), tmp_path / "out", "coco", copy_images=True)
    assert image_digests(load_dataset(tmp_path / "out").splits["train"]) == image_digests(index)


@pytest.fixture(scope="module")
def rows(shapes):
    """The drawn dataset as (name, split, corners, labels, bytes)."""
    return [
        (f"{split}/{i}", split, *(part.tolist() for part in index.targets(i)), index.path(i).read_bytes())
        for split, index in load_dataset(shapes).splits.items()
        for i in range(len(index))
    ]


@pytest.fixture
def database(shapes, rows, tmp_path):
    (folder := tmp_path / "database").mkdir()
    with closing(sqlite3.connect(folder / "data.db")) as db, db:
        db.execute("CREATE TABLE classes (name)")
        db.executemany("INSERT INTO classes VALUES (?)", zip(load_dataset(shapes).classes))
        db.execute("CREATE TABLE images (name, split, boxes, labels, bytes)")
        values = [(name, split, str(boxes), str(labels), data) for name, split, boxes, labels, data in rows]
        db.executemany("INSERT INTO images VALUES (?, ?, ?, ?, ?)", values)
    return folder


def test_a_run_on_sqlite_is_the_run_on_its_files(run, database, cli):
    """It is cached and stopped, and then resumed without the cache in a spawned worker."""
    settings = "max_epoch=1 mosaic_prob=1 no_aug_epochs=0"
    assert cli(*run.words(settings)).returncode == 0
    other = Run(database, run.root, "other")
    stopped = cli(*other.words(settings, FROM_SQLITE + signal_at(3)))
    assert stopped.returncode == 143, stopped.stderr
    assert "Cached 22 of 22 images" in stopped.stderr
    settings += " --resume cache=off data_num_workers=1 worker_start_method=spawn report=true"
    resumed = cli(*other.words(settings, FROM_SQLITE))
    assert resumed.returncode == 0, resumed.stderr
    other.assert_same_as(run)
    lineage, of_files = (detector.load(each.folder, device="cpu").info.lineage for each in (other, run))
    assert lineage == of_files
    assert len(lineage.trained) == 22
    assert "data:image/jpeg" in next(other.folder.rglob("*.html")).read_text()


def test_check_reads_the_data_as_an_experiment_does(run, database, cli, tmp_path):
    with closing(sqlite3.connect(database / "data.db")) as db, db:
        db.execute("UPDATE images SET bytes = substr(bytes, 1, 99) WHERE name = 'train/3'")
        db.execute("INSERT INTO images SELECT 'copy', 'val', boxes, labels, bytes FROM images LIMIT 1")
    words = "check", "-f", run.experiment(FROM_SQLITE), "--json", tmp_path / "report.json"
    for data in database, f"data_dir={database}":
        result = cli(*words, data, "input_size=96", "--output", tmp_path / "sheets")
        assert result.returncode == 0, result.stderr
    problems = {each["kind"]: each for each in json.loads((tmp_path / "report.json").read_text())["problems"]}
    assert "train/3" in problems["unreadable_image"]["detail"]
    assert problems["leaked_image"]["file"].endswith("copy")
    assert "96 × 96" in result.stdout
    assert (tmp_path / "sheets/labels.jpg").exists()
    assert cli("check").returncode == cli("check", database, "seed=1").returncode == 2


def test_bytes_in_a_record_end_a_run_with_a_short_error(run, cli):
    body = "def get_data(self, *_):\n    from detector.datasets import Record\n    Record(bytes(10**5), None)"
    result = cli(*run.words(exp=body))
    assert result.returncode == 2
    assert "load_records" in result.stderr
    assert len(result.stderr) < 2000


def test_the_parquet_example_trains_on_a_store_and_holds_images_out(
    run, shapes, rows, cli, tmp_path, monkeypatch
):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    classes = load_dataset(shapes).classes
    features = {"objects": {"feature": {"category": {"names": classes, "_type": "ClassLabel"}}}}
    table = [
        {
            "image": {"bytes": data, "path": None},
            "objects": {"bbox": [[x, y, x2 - x, y2 - y] for x, y, x2, y2 in boxes], "category": labels},
        }
        for _, _, boxes, labels, data in rows
    ]
    table = pa.Table.from_pylist(
        table, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    (tmp_path / "hub/data").mkdir(parents=True)
    pq.write_table(table, tmp_path / "hub/data/train-00000-of-00001.parquet", row_group_size=1)
    archive = shutil.make_archive(str(tmp_path / "store"), "zip", tmp_path / "hub")
    example = ["-f", ROOT / "exps/parquet.py"]

    checked = cli("check", *example, tmp_path / "hub")
    assert "Nothing needed repair" in checked.stdout, checked.stderr
    words = [word for word in run.words("max_epoch=1 batch_size=16")[3:] if not word.startswith("data_dir")]
    result = cli("train", *example, f"url=zip://data::{archive}", *words)
    assert result.returncode == 0, result.stderr
    info = detector.load(run.folder, device="cpu").info
    assert info.classes == classes
    assert len(info.lineage.trained) + len(info.lineage.validated) == len(rows)
    assert 0 < len(info.lineage.validated) < len(rows) / 3

    monkeypatch.chdir(tmp_path)
    network = [word for word in words if word.startswith(("width", "depth"))]
    flagged = "--dataset", "flagged", "--to", "cvat"
    result = cli("review", "-c", run.folder, *example, f"url=zip://data::{archive}", *network, *flagged)
    assert result.returncode == 0, result.stderr
