"""A model's `pixel_range`, from training to every use. Each must see what it would in an 8-bit copy of the data."""

import json
import shutil

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

import detector
from detector import standalone
from detector.checkpoint import load_checkpoint
from detector.deploy.calibration import calibration_images
from detector.errors import DataError, SettingError
from detector.exp import Exp
from detector.exp.resolve import resolve
from detector.exp.start import Start
from detector.exp.trained import resolve_for_model
from tests.engine.runs import Run
from tests.inference.samples import SETTINGS, assert_same, picture, write_checkpoint

CPU = torch.device("cpu")
TWELVE_BITS = (0.0, 4095.0)


def deepened(image, white=4095):
    return np.rint(image * (white / 255)).astype(np.uint16)


def copy_of(shapes, folder, convert):
    """All but the first training image are so dark that they would pass for 10 bits."""
    shutil.copytree(shapes, folder)
    for file in folder.glob("annotations/*.json"):
        file.write_text(file.read_text().replace(".jpg", ".png"))
    for number, file in enumerate(sorted(each for each in folder.glob("*/*") if each.suffix != ".json")):
        image = cv2.imread(str(file)) // (5 if number else 1)
        file.unlink()
        cv2.imwrite(str(file.with_suffix(".png")), convert(image))
    return folder


@pytest.fixture(scope="module")
def data(shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp("depths")
    kinds = {8: lambda image: image, 12: deepened, 16: lambda image: deepened(image, 65535)}
    return {bits: copy_of(shapes, root / str(bits) / "shapes", convert) for bits, convert in kinds.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    settings = SETTINGS | {"pixel_range": TWELVE_BITS}
    path = tmp_path_factory.mktemp("deep") / "model.pth"
    return write_checkpoint(path, settings=settings, classes=("disc", "square", "triangle"))


@pytest.fixture
def dark(tmp_path):
    """A dark frame's 12-bit file, and its pixels in 8 bits."""
    image = picture() // 5
    cv2.imwrite(str(tmp_path / "dark.png"), deepened(image))
    return tmp_path / "dark.png", image


def experiment(folder, **settings):
    return Exp().update(data_dir=folder, device="cpu", data_num_workers=0, report=False, **settings)


def test_a_run_learns_as_from_8_bits_and_resumes_with_its_range(cli, data, tmp_path):
    plain, deep = (Run(data[bits], tmp_path, str(bits)) for bits in (8, 12))
    cli(*plain.words("max_epoch=1"))
    assert "pixel_range=0,4095" in cli(*deep.words("max_epoch=1")).stderr
    deep.assert_same_as(plain)
    assert detector.load(deep.folder).info.options.pixel_range == TWELVE_BITS
    assert detector.load(plain.folder).info.options.pixel_range == "each"
    assert cli(*deep.words("max_epoch=1"), "--resume").returncode == 0
    assert cli(*deep.words("max_epoch=1 pixel_range=each"), "--resume").returncode == 2


@pytest.mark.parametrize(
    ("earlier", "given", "bits", "expected"),
    [
        ((0.0, 5000.0), (), 12, (0, 5000)),
        (TWELVE_BITS, (), 16, (0, 65535)),
        ("each", (), 12, TWELVE_BITS),
        ("each", ("pixel_range",), 12, "each"),
        ((0.0, 1000.0), ("pixel_range",), 12, (0, 1000)),
        ((0.0, 255.0), ("pixel_range",), 16, (0, 65535)),
    ],
)
def test_a_run_keeps_its_weights_range_where_it_fits(data, tmp_path, earlier, given, bits, expected):
    path = write_checkpoint(tmp_path / "a.pth", settings=SETTINGS | {"pixel_range": earlier}, given=given)
    run = resolve(experiment(data[bits], recipe="yolox"), Start(weights=load_checkpoint(path)), CPU)
    assert run.exp.pixel_range == expected
    assert ("pixel_range" in run.given) == (bool(given) and earlier == expected)


def test_prediction_scales_every_kind_of_picture_alike(model, dark, logs):
    (file, image), loaded = dark, detector.load(model, confidence=0.01)
    expected = loaded(image, channels="bgr")
    assert_same(loaded(file), expected)
    assert_same(loaded(deepened(image)[..., ::-1], channels="rgb"), expected)
    np.testing.assert_array_equal(next(loaded.stream(file)).image, image)
    grey = loaded(image[..., :1].repeat(3, 2), channels="bgr")
    assert_same(loaded(deepened(image[..., 0])), grey)
    assert_same(loaded(PIL.Image.fromarray(deepened(image[..., 0]))), grey)
    assert not logs


def test_a_file_of_another_depth_is_named_and_can_have_its_own_range(model, tmp_path, logs):
    cv2.imwrite(str(file := tmp_path / "deeper.png"), deepened(picture(), 65535))
    detector.load(model)(file)
    assert ["deeper.png" in line for line in logs] == [True]
    overridden = detector.load(model, Exp().update(pixel_range="0,65535"))
    np.testing.assert_array_equal(next(overridden.stream(file)).image, picture())


def test_a_model_without_a_range_scales_each_image(dark, tmp_path):
    loaded, (file, image) = detector.load(write_checkpoint(tmp_path / "a.pth")), dark
    assert next(loaded.stream(file)).image.max() > 3.9 * image.max()


def test_an_export_and_the_runner_carry_it(model, dark, tmp_path):
    (file, image), loaded = dark, detector.load(model, confidence=0.01, device="cpu")
    path = detector.export(loaded, tmp_path / "model.onnx", opset=17)
    runner = standalone.Model(path)
    expected = runner(image)
    assert_same(runner(standalone.read_image(file)), expected)
    assert_same(detector.load(path, device="cpu")(file), expected)


def test_evaluation_uses_it_and_refuses_another_depth(model, data, tmp_path):
    def detections(bits, **settings):
        detector.evaluate(experiment(data[bits], **settings), model, results_file=tmp_path / f"{bits}.json")
        return json.loads((tmp_path / f"{bits}.json").read_text())

    assert detections(12) == (expected := detections(8)) != []
    with pytest.raises(DataError, match="pixel_range=0,16383"):
        detections(16)
    assert detections(16, pixel_range="0,65535") == expected


def test_int8_calibrates_with_it(data):
    options = standalone.InferenceOptions((64, 64), pixel_range=(0, 8190))
    exps = (resolve_for_model(experiment(data[bits]), {}, "cpu") for bits in (8, 12))
    plain, deep = (calibration_images(exp, options).float() for exp in exps)
    torch.testing.assert_close(deep.max(), plain.max() / 2, atol=1, rtol=0)


def test_check_states_it_and_draws_with_it(cli, data, tmp_path):
    for bits in (8, 12):
        said = cli("check", data[bits], "--output", tmp_path / str(bits)).stdout
        assert ("pixel_range=0,4095" in said) == (bits == 12)
    assert (tmp_path / "12/labels.jpg").read_bytes() == (tmp_path / "8/labels.jpg").read_bytes()


@pytest.mark.parametrize("value", ["4095", "9,9", "9,1", "1,2,3", "all", "0,inf"])
def test_a_range_needs_a_black_below_its_white(value):
    with pytest.raises(SettingError, match="pixel_range"):
        Exp().update(pixel_range=value)
