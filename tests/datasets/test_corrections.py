from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from detector.datasets import Dataset, Index, Record, load_dataset, load_records
from detector.datasets.unchanged import record_prelabels
from detector.datasets.write import write_dataset
from detector.errors import DataError
from detector.exp import Exp
from detector.exp.data import load_sources
from tests.datasets.footage import jpeg, photo, with_object, yolo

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


def test_real_photos_that_come_back_stretched_and_compressed_are_all_known(real_data, tmp_path):
    photos = {file.name: file.read_bytes() for file in sorted((real_data / "coco/val2017").iterdir())[:60]}
    data = yolo(tmp_path / "data", photos)
    stretched = {
        name.replace(".jpg", "_jpg.rf.3fa3fa3fa3fa3fa3fa3fa3fa3fa3fa3f.jpg"): jpeg(
            cv2.resize(cv2.imread(str(data / name)), (416, 416)), 75
        )
        for name in photos
    }
    after = labels(data, yolo(tmp_path / "back", stretched, lambda name: DOG))
    assert after == relabelled(labels(data), **{Path(name).stem: "dog" for name in photos})


def test_a_fixed_cameras_new_frames_are_no_corrections_but_its_old_ones_are(tmp_path):
    def frames(day, contrast):
        return {f"train/{day}_{i}.jpg": with_object(photo(0), 8 * i, 8, 4, contrast) for i in range(6)}

    data = yolo(tmp_path / "data", frames("mon", 6) | {"val/other.jpg": photo(1)})
    again = {name: jpeg(frame, 95) for name, frame in frames("mon", 6).items()}
    for images, expected in (frames("tue", 12), {"cat": 6, "dog": 6}), (again, {"dog": 6}):
        folder = yolo(tmp_path / str(len(expected)), images | {"val/new.jpg": photo(2)}, lambda name: DOG)
        assert Counter(name for _, name in labels(data, folder)["train"]) == expected


def one_photo(folder, side, classes, boxes, labels, **fields):
    """Write a photo at this size, with boxes in hundredths of it."""
    (file := folder.with_suffix(".jpg")).write_bytes(jpeg(cv2.resize(photo(0), (side, side))))
    index = Index.from_records(
        classes, [Record(file, (side, side), np.multiply(boxes, side / 100), labels, **fields)]
    )
    write_dataset(Dataset("", folder, classes, {"val": index}), folder, "coco", copy_images=True)
    return folder


def test_objects_that_a_correction_cannot_speak_of_stay_unless_it_has_a_box_on_them(tmp_path):
    _, eel, relabelled_eel, crowd = boxes = [[5 + 20 * i, 10, 20 + 20 * i, 40] for i in range(4)]
    data = one_photo(tmp_path / "data", 100, ("cat", "eel"), boxes, [0, 1, 1, 0], crowd=[0, 0, 0, 1])
    fixed = one_photo(tmp_path / "fixed", 200, ("cat", "dog"), [relabelled_eel], [1])
    index = load_sources(Exp().update(data_dir=data, extra_data=fixed), ["val"])["data"].splits["val"]
    assert [index.classes[label] for label in index.labels] == ["dog", "eel", "cat"]
    assert index.boxes == pytest.approx(2 * np.array([relabelled_eel, eel, crowd]))
    assert index.crowd.tolist() == [False, False, True]


def test_a_difficult_box_stays_so_unless_the_corrections_mark_their_own(tmp_path):
    boxes = [[10, 10, 40, 40], [60, 60, 90, 90]]
    data = one_photo(tmp_path / "data", 100, ("cat",), boxes, 0, difficult=[1, 0])
    for name, marks, expected in ("plain", [0, 0], [True, False]), ("marked", [0, 1], [False, True]):
        fixed = one_photo(tmp_path / name, 200, ("cat",), boxes, 0, difficult=marks)
        index = load_sources(Exp().update(data_dir=data, extra_data=fixed), ["val"])["data"].splits["val"]
        assert index.difficult.tolist() == expected


@pytest.mark.parametrize("task", ["rotated", "keypoints", "masks"])
def test_shapes_stay_with_their_objects_and_boxes_never_replace_them(tmp_path, task):
    boxes, triangle = [[10, 10, 40, 40], [60, 60, 90, 90]], np.array([[10, 10], [40, 20], [20, 40]])

    def written(name, side, classes, **shaped):
        count = len(classes)
        corners = [(triangle + 50 * i) * side / 100 for i in range(count)]
        shapes = {"outlines": [[each] for each in corners], "keypoints": np.insert(corners, 2, 2, axis=2)}
        return one_photo(tmp_path / name, side, classes, boxes[:count], range(count), **(shaped or shapes))

    def scored(data, *extras):
        sources = load_sources(Exp().update(data_dir=data, extra_data=extras, task=task), ["val"])
        index = sources[data.name].splits["val"]
        return index.keypoints if task == "keypoints" else index.outlines.points

    data = written("data", 100, ("cat", "eel"))
    expected = scored(written("large", 200, ("cat", "eel")))
    assert scored(data, written("cats", 200, ("cat",))) == pytest.approx(expected, abs=0.02)
    with pytest.raises(DataError, match=f"task={task} needs"):
        scored(data, written("boxes", 100, ("cat",), outlines=None))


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
