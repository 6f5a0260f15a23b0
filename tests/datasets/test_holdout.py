import pytest

from detector.datasets import Index, Record, load_dataset
from detector.datasets.holdout import hold_out
from detector.errors import DataError
from tests.datasets.samples import contents, splitless, write


def held(names, fraction):
    index = Index.from_records("a", [Record(name, (9, 9), [[1, 1, 5, 5]], [0]) for name in names])
    train, val = hold_out(index, fraction)
    assert sorted([*train.names, *val.names]) == sorted(names)
    return set(val.names)


def test_the_share_is_as_asked_and_stays_put_as_images_are_added():
    names = [f"{i}.jpg" for i in range(2000)]
    val = held(names, 0.1)
    assert 170 < len(val) < 230
    assert held(names[999::-1], 0.1) == val & set(names[:1000])


def test_the_choice_never_changes_between_versions():
    assert held([f"{i}.jpg" for i in range(30)], 0.1) == {"4.jpg", "9.jpg", "15.jpg"}


def test_augmented_copies_of_a_photo_stay_together():
    val = held([f"{i}_jpg.rf.{copy}.jpg" for i in range(50) for copy in "xyz"], 0.2)
    assert len(val) == 3 * len({name.split(".")[0] for name in val})


@pytest.mark.parametrize("fraction", [1e-9, 0.999])
def test_each_side_gets_an_image(fraction):
    assert len(held(["a.jpg", "b.jpg"], fraction)) == 1


def test_one_image_cannot_be_split():
    with pytest.raises(DataError, match="too few labelled images"):
        held(["a.jpg"], 0.5)


@pytest.mark.parametrize("format", ["coco", "voc", "yolo", "cvat"])
def test_training_and_scoring_hold_out_the_same_images(tmp_path, format):
    write(tmp_path, splitless(format))
    training = load_dataset(tmp_path, val_fraction=0.3)
    scoring = load_dataset(tmp_path, val_fraction=0.3, splits=["val"], need_images=False)
    assert training.held_out
    assert contents(scoring.splits["val"]) == contents(training.splits["val"])
    assert len(training.splits["train"]) + len(training.splits["val"]) == 3
