import cv2
import numpy as np
import pytest

from detector.checkpoint.info import Lineage
from detector.datasets import load_dataset
from detector.datasets.analysis.near_duplicates import signature
from detector.datasets.images.digests import image_digests
from detector.inference.frames import Prediction
from detector.inference.inputs import Input
from detector.inference.selection import select, select_inputs
from detector.structures import Detections
from tests.datasets.footage import jpeg, scene, with_object
from tests.inference.samples import picture, write_checkpoint, write_picture, write_video


def found(*scores, label=0):
    return Detections(np.zeros((len(scores), 4)), np.array(scores), np.full(len(scores), label))


def distinct(count):
    return [signature(picture(seed)) for seed in range(count)]


def test_many_doubtful_boxes_come_before_one_and_sure_or_empty_images_last():
    detections = [found(), found(0.99, 1.0), found(0.5), found(0.3, 0.4, 0.7, 0.6), found(*[0.01] * 99)]
    assert select(detections, distinct(5), 3) == [3, 2, 1]


def test_a_rare_class_is_chosen_before_more_of_a_common_one():
    detections = [found(*[0.5] * 4)] * 5 + [found(0.5, label=7)]
    assert 5 in select(detections, distinct(6), 2)


def test_copies_are_left_out_even_if_that_gives_fewer():
    images = [picture(0), cv2.resize(picture(0), (60, 45)), picture(0) // 2, picture(1)]
    detections = [found(0.8), found(0.5, 0.5), found(0.5), found()]
    assert select(detections, [signature(image) for image in images], 3) == [1, 3]


def test_without_detections_or_structure_each_image_is_still_chosen_once():
    blank = signature(np.zeros((8, 8, 3), np.uint8))
    assert sorted(select([found()] * 4, [*distinct(2), blank, blank], 9)) == [0, 1, 2, 3]
    assert select([], [], 3) == []


def selected(images, count):
    inputs = [Input("image", str(number), str(number), "") for number in range(len(images))]
    predictions = [Prediction(*pair, detections=found()) for pair in zip(inputs, images, strict=True)]
    return [int(each.name) for each in select_inputs(predictions, count)]


def test_a_fixed_cameras_frames_are_chosen_after_new_scenes_if_they_show_something_else():
    view, rng = picture(0, (360, 640)), np.random.default_rng(0)
    frames = [cv2.circle(view.copy(), (40 + 28 * i, 180), 10, (0, 0, 0), -1) for i in range(20)]
    noisy = (frames[0] + rng.normal(0, 4, view.shape)).clip(0, 255).astype(np.uint8)
    recompressed = cv2.imdecode(cv2.imencode(".jpg", frames[0], [cv2.IMWRITE_JPEG_QUALITY, 30])[1], 1)
    copies = [
        noisy,
        recompressed,
        cv2.resize(frames[0], (213, 120), interpolation=cv2.INTER_AREA),
        frames[0] // 2,
    ]
    chosen = selected([*frames, picture(1), *copies], 99)
    assert chosen[:2] == [0, 20]
    assert sorted(chosen) == [*range(21)]


@pytest.mark.parametrize(("side", "contrast"), [(8, 60), (40, 12)], ids=["small", "faint"])
def test_a_fixed_cameras_objects_count_however_little_they_change_the_frame(side, contrast):
    view = scene(0, (1280, 720))
    frames = [jpeg_of(with_object(view, 100 + 93 * i, 300, side, contrast)) for i in range(10)]
    assert sorted(selected([*frames, jpeg_of(frames[0], 40)], 99)) == [*range(10)]


def jpeg_of(image, quality=90):
    return cv2.imdecode(np.frombuffer(jpeg(image, quality), np.uint8), cv2.IMREAD_COLOR)


@pytest.mark.parametrize("part", ["trained", "validated"])
def test_photos_and_frames_that_went_into_the_model_are_not_selected_again(cli, tmp_path, part):
    for seed in range(3):
        write_picture(tmp_path / f"pool/{seed}.jpg", seed)
    write_video(tmp_path / "pool/clip.avi", [picture(seed) for seed in range(3, 7)])

    def pick(name, count, known):
        model = write_checkpoint(tmp_path / f"{name}.pth", lineage=Lineage(**{part: frozenset(known)}))
        words = "--dataset", tmp_path / name, "--to", "coco", "--select", count, "--no-save"
        return cli("predict", "-c", model, tmp_path / "pool", *words)

    def digests(name):
        return set(image_digests(load_dataset(tmp_path / name, splits=["all"]).splits["all"]))

    assert pick("first", 5, ()).returncode == 0
    write_picture(tmp_path / "pool/copy.png", 0)
    assert pick("second", 9, digests("first")).returncode == 0
    assert len(digests("second")) == 2
    assert not digests("first") & digests("second")
    assert pick("third", 9, digests("first") | digests("second")).returncode == 2
