from pathlib import Path

import cv2
import pytest

from detector.datasets.discovery.folders import OUTPUT_MARK
from detector.datasets.drawn import mark_drawn_on
from detector.errors import DataError
from detector.exp import Exp
from detector.exp.data import load_sources
from detector.exp.unlabelled import choose_photos
from tests.datasets.footage import clip, jpeg, photo, yolo
from tests.datasets.samples import write

SPLIT = {f"train/{i}.jpg": photo(i) for i in range(4)} | {"val/v7.jpg": photo(10), "test/t.jpg": photo(11)}
NEW = {"new.jpg": jpeg(photo(30)), "deeper/other.jpg": jpeg(photo(31))}


def chosen(**settings):
    exp = Exp().update(**settings)
    photos = choose_photos(exp, load_sources(exp, ["train", "val"]).values(), None)
    return sorted(Path(file).name for file in photos.files)


@pytest.mark.parametrize("where", ["data_dir", "extra_data", "sources"])
def test_no_photo_is_labelled_already_or_like_a_scored_image_of_any_folder(tmp_path, where):
    known = {
        "labelled.jpg": jpeg(photo(0), 30),
        "renamed.jpg": jpeg(photo(10)),
        "resized.jpg": jpeg(cv2.resize(photo(11), (150, 120))),
        "mirrored.jpg": jpeg(photo(10)[:, ::-1]),
        "deeper/twice.jpg": NEW["new.jpg"],
    }
    data, photos = yolo(tmp_path / "data", SPLIT), write(tmp_path / "photos", NEW | known)
    first = yolo(tmp_path / "first", {"train/a.jpg": photo(20), "val/b.jpg": photo(21)})
    settings = {
        "data_dir": {"data_dir": data},
        "extra_data": {"data_dir": first, "extra_data": [data]},
        "sources": {"sources": [first, data]},
    }
    assert chosen(unlabelled=[photos], **settings[where]) == ["new.jpg", "other.jpg"]


def test_a_clip_with_a_validation_frame_is_left_out_whole_and_one_with_a_training_frame_is_not(tmp_path):
    scored, trained = clip(40, 40, step=4), clip(41, 5, step=4)
    data = yolo(tmp_path / "data", SPLIT | {"val/first.jpg": scored[0], "train/first.jpg": trained[0]})
    frames = {f"scored_{i}.jpg": jpeg(frame) for i, frame in enumerate(scored[1:])}
    frames |= {f"trained_{i}.jpg": jpeg(frame) for i, frame in enumerate(trained[1:])}
    photos = write(tmp_path / "photos", frames)
    assert chosen(data_dir=data, unlabelled=[photos]) == [f"trained_{i}.jpg" for i in range(4)]


@pytest.mark.parametrize(
    "images", [SPLIT, {f"train/{i}.jpg": photo(i) for i in range(4)}], ids=["split", "held out"]
)
def test_the_datasets_own_folder_gives_just_its_readable_photos_without_labels(tmp_path, images):
    others = {
        "train/new.jpg": NEW["new.jpg"],
        "train/other.jpg": NEW["deeper/other.jpg"],
        "train/cut.jpg": b"-",
    }
    outputs = {f"runs/{OUTPUT_MARK}": "", "runs/first_batch.jpg": jpeg(photo(32))}
    data = write(yolo(tmp_path, images), others | outputs)
    assert chosen(data_dir=data, unlabelled=[data, data / "train"]) == ["new.jpg", "other.jpg"]


@pytest.mark.parametrize(
    ("folder", "cause"),
    [("absent", "not a folder"), ("empty", "no images"), ("data/val", "validation"), ("drawn", "drawn on")],
)
def test_a_folder_without_usable_photos_is_refused(tmp_path, folder, cause):
    write(tmp_path, {"empty/notes.txt": "", "drawn/new.jpg": NEW["new.jpg"]})
    mark_drawn_on(tmp_path / "drawn/new.jpg")
    with pytest.raises(DataError, match=cause):
        chosen(data_dir=yolo(tmp_path / "data", SPLIT), unlabelled=[tmp_path / folder])
