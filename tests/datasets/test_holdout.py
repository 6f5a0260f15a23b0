import pytest

from detector.datasets import Index, Record, load_dataset
from detector.datasets.discovery.finder import stem
from detector.datasets.holdout import hold_out
from detector.datasets.index import join_indexes
from detector.errors import DataError
from tests.datasets.samples import BOXES, coco, contents, pictures, splitless, vocs, write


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


def test_an_image_keeps_its_side_in_any_folder_and_format():
    sides = [
        {stem(name) for name in held([pattern.format(i) for i in range(100)], 0.2)}
        for pattern in ("{}.jpg", "batch 2/images/{}.PNG", "labels/{}.txt", "Annotations/{}.xml")
    ]
    assert sides[1:] == sides[:-1]


def test_all_joins_the_labelled_splits_and_holds_nothing_out(tmp_path):
    unlabelled = coco("d") | {"annotations": []}
    files = {"train.json": coco("ab"), "val.json": coco("cb", ["dog", "cat"]), "test.json": unlabelled}
    dataset = load_dataset(
        write(tmp_path, files | pictures("images", "abcd")), splits=["all"], val_fraction=0.5
    )
    index = dataset.splits["all"]
    assert list(dataset.splits) == ["all"]
    assert dataset.held_out is False
    assert contents(index) == BOXES
    assert [index.image_id(i) for i in range(len(index))] == [1, 2, "1/1"]


def test_folders_of_any_format_join_by_class_name(tmp_path):
    write(tmp_path / "one", {"x.json": coco("a", ["dog", "ant", "cat"])} | pictures("images", "a"))
    write(tmp_path / "two", vocs(".", "bc") | pictures(".", "bc"))
    one, two = (load_dataset(tmp_path / name).splits["train"] for name in ("one", "two"))
    joined = join_indexes([one, two, two])
    assert joined.classes == ("dog", "ant", "cat")
    assert contents(joined) == BOXES
    assert len(set(joined.ids)) == 5
