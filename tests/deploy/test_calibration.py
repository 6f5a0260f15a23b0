"""What INT8 is calibrated on."""

import cv2
import numpy as np
import pytest

import detector
from detector.deploy.calibration import calibration_images
from detector.errors import DataError
from detector.exp import Exp
from detector.standalone import InferenceOptions, letterbox, read_image, windows
from tests.inference.samples import picture, write_picture


@pytest.mark.parametrize("labelled", [False, True])
def test_a_tiled_model_is_calibrated_on_its_tiles(tmp_path, labelled):
    size, expected = (64, 64), set()
    for seed in range(4):
        image = read_image(write_picture(tmp_path / f"images/train/{seed}.png", seed, (300, 400)))
        for x1, y1, x2, y2 in windows(image.shape[:2], 64, 0.2):
            expected.add(letterbox(image[y1:y2, x1:x2], size, size).tobytes())
        if labelled:
            (tmp_path / "labels/train").mkdir(parents=True, exist_ok=True)
            (tmp_path / f"labels/train/{seed}.txt").write_text("0 0.5 0.5 0.2 0.2")
    images = calibration_images(
        Exp().update(data_dir=tmp_path, val_fraction=0.25), InferenceOptions(size, tile=64)
    )
    shown = {image.permute(1, 2, 0).numpy().tobytes() for image in images}
    assert len(shown) == 64
    assert shown <= expected


@pytest.mark.parametrize(("side", "count"), [(1280, 16), (2048, 8)])
def test_fewer_large_inputs_are_taken(tmp_path, side, count):
    for seed in range(20):
        write_picture(tmp_path / f"{seed}.png", seed)
    assert len(calibration_images(Exp().update(data_dir=tmp_path), InferenceOptions((side, side)))) == count


NOISE = np.random.default_rng(0).integers(0, 6, (12, 50, 70, 3), np.uint8)


@pytest.mark.parametrize(
    "images",
    [
        pytest.param([picture(seed) for seed in range(3)], id="few"),
        pytest.param([picture()] * 12, id="copies"),
        pytest.param([np.full((50, 70, 3), (20 * n, 0, 255), np.uint8) for n in range(12)], id="blank"),
        pytest.param([*NOISE, picture()], id="dark"),
    ],
)
def test_too_few_images_that_show_something_are_refused(small, tmp_path, images):
    for number, image in enumerate(images):
        cv2.imwrite(str(tmp_path / f"{number}.png"), image)
    with pytest.raises(DataError, match="at least 8"):
        detector.export(small, tmp_path / "m.onnx", precision="int8", data_dir=tmp_path)
    assert not (tmp_path / "m.onnx").exists()
