import os
import pickle

import pytest

from detector.datasets import index_cache, load, load_dataset
from tests.datasets.samples import BOXES, coco, contents, picture, splitless, voc, write, yolo


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index_cache, "WORTH_KEEPING_SECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The drafts that were checked, which a cached index spares."""
    drafts, check = [], load.check
    monkeypatch.setattr(load, "check", lambda draft: drafts.append(draft) or check(draft))
    return drafts


def state(dataset):
    index = dataset.splits["train"]
    ids = [index.image_id(i) for i in range(len(index))]
    return index.fingerprint(), list(index.files), ids, index.category_ids, dataset.problems


@pytest.mark.parametrize("format", ["coco", "voc", "yolo", "cvat"])
def test_a_second_load_is_the_same_and_reads_nothing_again(tmp_path, reads, format):
    root = write(tmp_path / "set", splitless(format) | {"images/c.jpg": b""})
    before = sorted(root.rglob("*"))
    assert state(load_dataset(root)) == state(load_dataset(root))
    assert len(reads) == 1
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("coco", {"result.json": coco("ab")}),
        ("coco", {"images/a.jpg": picture(size=(200, 200))}),
        ("coco", {"images/a.jpg": None}),
        ("voc", {"Annotations/a.xml": voc("a").replace("10", "11")}),
        ("voc", {"Annotations/a.xml": None}),
        ("voc", {"images/more/d.jpg": picture()}),
        ("yolo", {"labels/a.txt": yolo("b")}),
        ("yolo", {"data.yaml": "train: images\nnames: [fox, dog]"}),
    ],
)
def test_any_change_to_the_files_is_seen(tmp_path, cache, format, change):
    root = write(tmp_path / "set", splitless(format))
    for file in root.rglob("*"):
        os.utime(file, (0, 0))
    before = state(load_dataset(root))
    assert list(cache.rglob("*.npz")), "nothing was cached, so nothing could be stale"
    for name, content in change.items():
        (root / name).unlink() if content is None else write(root, {name: content})
    assert state(load_dataset(root)) != before


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-200], lambda data: pickle.dumps(1)])
def test_a_damaged_cache_is_rebuilt(tmp_path, cache, damage):
    root = write(tmp_path / "set", splitless("coco"))
    before = state(load_dataset(root))
    entries = list(cache.rglob("*.npz"))
    assert entries
    for entry in entries:
        entry.write_bytes(damage(entry.read_bytes()))
    assert state(load_dataset(root)) == before


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, cache, logs):
    cache.write_text("a file in the folder's place")
    assert contents(load_dataset(write(tmp_path / "set", splitless("coco"))).splits["train"]) == BOXES
    assert "cannot be cached" in logs[0]
