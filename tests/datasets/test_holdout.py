import shutil
from pathlib import Path

import numpy as np
import pytest

from detector.datasets import Index, Record, load_dataset
from detector.datasets.discovery.finder import stem
from detector.datasets.holdout import hold_out, splitting_by
from detector.datasets.index import join_indexes
from detector.datasets.summary import audit
from detector.errors import DataError
from tests.datasets.footage import clip, fixed_camera, jpeg, photo, yolo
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


def sides(root, fraction=0.25, **options):
    """Return the paths within `root` of the training images, and of the held-out ones."""
    splits = load_dataset(root, val_fraction=fraction, **options).splits.values()
    return [{Path(file).relative_to(root).as_posix() for file in index.files} for index in splits]


def scrambled(number, frame):
    return "".join(np.random.default_rng([number, frame]).choice(list("bcdfghjk"), 10)) + ".jpg"


NAMES = {
    "clip and frame": lambda number, frame: f"s{number}_{frame}.jpg",
    "a folder for each": lambda number, frame: f"walk {number}/{frame}.jpg",
    "one numbering for all": lambda number, frame: f"frame_{5 * number + frame}.jpg",
    "names that say nothing": scrambled,
}


@pytest.mark.parametrize("naming", NAMES)
def test_clips_are_held_out_whole_and_keep_their_side_as_more_are_added(tmp_path, naming):
    name, before = NAMES[naming], set()
    for numbers in (range(12), range(12, 20)):
        yolo(tmp_path, {name(n, i): frame for n in numbers for i, frame in enumerate(clip(n, 5))})
        train, val = sides(tmp_path)
        clips = [{name(n, i) for i in range(5)} for n in range(numbers.stop)]
        assert all(each <= train or each <= val for each in clips)
        assert 0 < len(val) < len(train)
        assert not before or val & set().union(*clips[:12]) == before
        before = val
    assert not audit(load_dataset(tmp_path)).near_duplicates


def test_a_clip_keeps_its_side_as_earlier_and_later_frames_are_labelled(tmp_path):
    clips, held_out = [clip(n, 6) for n in range(12)], []
    for frames in ((2, 3), range(6)):
        yolo(tmp_path, {f"s{n}_{i}.jpg": clips[n][i] for n in range(12) for i in frames})
        held_out.append({name.split("_")[0] for name in sides(tmp_path)[1]})
    assert held_out[0] == held_out[1]


@pytest.mark.parametrize(
    "patterns",
    [
        ("video{}_frame_1", "video{}_frame_90"),
        ("v{}_mp4-1_jpg.rf.a", "v{}_mp4-2_jpg.rf.b"),
        ("img{}", "img{}_aug3", "img{}_flip_rot90", "img{} - Copy (2)", "aug_img{}", "img{}_b"),
    ],
)
def test_names_alone_can_keep_images_together(patterns):
    val = held([f"{pattern.format(i)}.jpg" for i in range(40) for pattern in patterns], 0.2)
    assert {sum(f"{pattern.format(i)}.jpg" in val for pattern in patterns) for i in range(40)} == {
        0,
        len(patterns),
    }


def test_photos_that_are_numbered_by_class_are_no_clips_or_copies(tmp_path):
    kinds = "leaf_rot", "floor_tile", "class3"
    yolo(tmp_path, {f"{kind}_{i}.jpg": photo(100 * n + i) for n, kind in enumerate(kinds) for i in range(15)})
    with splitting_by("name"):
        by_name = sides(tmp_path)
    assert sides(tmp_path) == by_name


@pytest.mark.parametrize("edit", [jpeg, lambda x: jpeg(x, 30), np.fliplr, np.flipud, lambda x: x // 2])
def test_copies_under_other_names_stay_together(tmp_path, edit):
    images = {scrambled(n, 0): photo(n) for n in range(15)} | {
        scrambled(n, 1): edit(photo(n)) for n in range(15)
    }
    val = sides(yolo(tmp_path, images))[1]
    assert all((scrambled(n, 0) in val) == (scrambled(n, 1) in val) for n in range(15))


@pytest.mark.parametrize("count", [12, 40, 150])
@pytest.mark.parametrize("film", [fixed_camera, lambda count: clip(0, count)], ids=["fixed", "panning"])
def test_one_clip_is_split_in_stretches_with_gaps(tmp_path, film, count):
    yolo(tmp_path, {f"{i}.jpg": frame for i, frame in enumerate(film(count))})
    train, val = (np.array([int(name[:-4]) for name in side]) for side in sides(tmp_path, 0.1))
    assert 0.05 <= len(val) / count <= 0.2
    assert len(train) >= count / 4
    assert np.abs(train[:, None] - val).min() > 2


def test_appended_frames_move_no_other(tmp_path):
    frames = {f"{i}.jpg": frame for i, frame in enumerate(fixed_camera(140))}
    first = dict(list(frames.items())[:70])
    before = sides(yolo(tmp_path, first))
    assert [side & first.keys() for side in sides(yolo(tmp_path, frames))] == before


def test_a_class_that_one_clip_shows_is_on_both_sides(tmp_path):
    images = {f"clip{n}_{i}.jpg": frame for n in range(3) for i, frame in enumerate(fixed_camera(20, n))}
    for index in load_dataset(yolo(tmp_path, images, lambda name: name[4]), val_fraction=0.1).splits.values():
        assert set(index.labels) == {0, 1, 2}


@pytest.mark.parametrize("how", ["named twice", "copied"])
def test_where_val_is_train_some_are_held_out_for_training_and_scoring_alike(tmp_path, how):
    yolo(tmp_path, {f"train/{i}.jpg": photo(i) for i in range(20)})
    if how == "copied":
        shutil.copytree(tmp_path / "train", tmp_path / "val")
    else:
        write(tmp_path, {"data.yaml": "train: train\nval: train\nnames: [cat]"})
    train, val = sides(tmp_path)
    assert sorted(train | val) == sorted(f"train/{i}.jpg" for i in range(20))
    assert not train & val
    assert sides(tmp_path, splits=["val"], need_images=False) == [val]
    assert audit(load_dataset(tmp_path)).hold_out
    with splitting_by("name"):
        assert [*map(len, sides(tmp_path))] == [20, 20]
