from pathlib import Path

import cv2
import pytest

from detector.datasets import Record, load_dataset, load_records
from detector.datasets.unchanged import record_prelabels
from detector.exp import Exp
from detector.exp.data import load_sources
from tests.datasets.footage import jpeg, photo, yolo

CAT, DOG, EEL = range(3)


def labels(data, *extras, **settings):
    """Return each split as {image's name: class}."""
    exp = Exp().update(data_dir=data, extra_data=extras, val_fraction=0.3, **settings)
    [dataset] = load_sources(exp, ["train", "val"]).values()
    assert all(len(index.labels) == len(index) for index in dataset.splits.values())
    return {
        split: sorted(
            (Path(name).stem, index.classes[label])
            for name, label in zip(index.names, index.labels, strict=True)
        )
        for split, index in dataset.splits.items()
    }


@pytest.fixture
def data(tmp_path):
    return yolo(tmp_path / "data", {f"{name}.jpg": photo(i) for i, name in enumerate("abcdefghij")})


def again(folder, names, label, change=lambda image: image):
    images = {f"other_{name}.jpg": change(photo(ord(name) - ord("a"))) for name in names}
    return yolo(folder, images, lambda name: label)


def relabelled(splits, **classes):
    return {split: [(name, classes.get(name, old)) for name, old in each] for split, each in splits.items()}


@pytest.mark.parametrize("settings", [{}, {"split_by": "name"}, {"fold": "1/3"}], ids=str)
def test_the_last_folder_wins_and_no_image_changes_sides(data, tmp_path, settings):
    before = labels(data, **settings)
    first = again(tmp_path / "first", "abcdefghij", DOG)
    last = again(tmp_path / "last", "a", EEL, lambda image: jpeg(cv2.resize(image, (80, 80)), 80))
    assert before["val"]
    assert labels(data, first, last, **settings) == relabelled(
        before, a="eel", **dict.fromkeys("bcdefghij", "dog")
    )


def test_new_images_beside_corrections_are_added(data, tmp_path):
    after = labels(data, again(tmp_path / "mixed", "abxyz", DOG))
    added = {split: [each for each in pairs if "other" in each[0]] for split, pairs in after.items()}
    assert sorted(name for pairs in added.values() for name, _ in pairs) == ["other_x", "other_y", "other_z"]
    expected = relabelled(labels(data), a="dog", b="dog")
    assert after == {split: expected[split] + added[split] for split in expected}


def test_unchanged_prelabels_correct_nothing(data, tmp_path):
    folder = again(tmp_path / "prelabels", "abcdefghij", DOG)
    record_prelabels(folder, load_dataset(folder).splits["train"])
    assert labels(data, folder) == labels(data)


def test_a_correction_may_bring_a_new_class_but_a_folder_of_other_classes_replaces_nothing(data, tmp_path):
    folder, before = again(tmp_path / "hats", "abcd", CAT), labels(data)
    (folder / "classes.txt").write_text("hat\ncat")
    assert labels(data, folder) == relabelled(before, **dict.fromkeys("abcd", "hat"))
    (folder / "classes.txt").write_text("hat")
    [dataset] = load_sources(Exp().update(data_dir=data, extra_data=folder), ["train", "val"]).values()
    assert sum((~index.crowd & (index.labels == CAT)).sum() for index in dataset.splits.values()) >= 10


def test_without_replace_labels_both_are_kept(data, tmp_path):
    after = labels(data, again(tmp_path / "again", "abcdefghij", DOG), replace_labels=False)
    assert {name for _, name in after["val"]} == {"cat", "dog"}


def test_files_correct_images_that_are_not_files(tmp_path):
    class Stored(Exp):
        def get_data(self, folder, splits):
            if str(folder) in self.extra_data:
                return super().get_data(folder, splits)
            records = [
                [Record(name, None, [[9, 9, 40, 40]], CAT) for name in names] for names in ("01", "2", "3")
            ]
            by_split = dict(zip(("train", "val", "test"), records, strict=True))
            return load_records(folder, ["cat"], by_split, lambda name: jpeg(photo(int(name))), splits=splits)

    exp = Stored().update(data_dir=tmp_path / "store", extra_data=again(tmp_path / "again", "bcd", DOG))
    found = {
        split: index.labels.tolist()
        for splits in (["train", "val"], ["test"])
        for split, index in load_sources(exp, splits)["store"].splits.items()
    }
    assert found == {"train": [CAT, DOG], "val": [DOG], "test": [DOG]}
