"""Scripts written for YOLOX, after `install()`. `tools/benchmarks/peer_scripts.py` runs them on the reference too."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import detector
from detector.boxes import iou
from detector.checkpoint import load_checkpoint
from detector.compat import install, load_experiment
from detector.compat.stock import blocks
from detector.compat.stock.datasets import COCODataset, MOTDataset, VOCDetection
from detector.compat.stock.exp import get_exp
from detector.compat.stock.inference import fuse_model, get_model_info, postprocess, preproc, vis
from detector.compat.stock.loaders import ValTransform
from detector.compat.stock.utils import replace_module
from detector.errors import DataError, SettingError
from detector.exp import Nano
from detector.models.blocks import SPP, CSPBlock, DarknetResidual, Focus
from tests.compat.snippets import model as with_model
from tests.models.test_models import fill_as_golden

SCRIPTS = Path(__file__).parent / "scripts"
IMAGES = 255 * torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
PHOTO = np.full((30, 80, 3), (51, 102, 204), np.uint8)


@pytest.fixture
def script(real_data, monkeypatch):
    def run(name, count):
        words = [real_data / "weights/yolox_nano.pth", real_data / "coco", count, "found.npz"]
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        install()
        runpy.run_path(SCRIPTS / name)
        with np.load("found.npz") as arrays:
            return dict(arrays)

    return run


@pytest.fixture
def tiny(written):
    install()
    model = get_exp(written()).get_model()
    fill_as_golden(model)
    return model


def test_a_demo_gives_the_boxes_of_our_own_detector(script, real_data):
    found, weights = script("demo.py", 3), real_data / "weights/yolox_nano.pth"
    ours = detector.load(weights, Nano().update(nmsthre=0.45), confidence=0.25, device="cpu")
    for path in sorted(real_data.glob("coco/val2017/*"))[:3]:
        photo, rows = cv2.imread(str(path)), found[f"postprocess/False/{path.stem}"]
        expected = ours(photo, channels="bgr")
        assert rows[:, 6].tolist() == expected.labels.tolist()
        np.testing.assert_allclose(rows[:, 4] * rows[:, 5], expected.scores, atol=1e-3)
        np.testing.assert_allclose(rows[:, :4].clip(0, photo.shape[1::-1] * 2), expected.boxes, atol=0.1)
        exported = found[f"multiclass_nms/True/{path.stem}"]
        np.testing.assert_allclose(exported[:, :4], found[f"postprocess/True/{path.stem}"][:, :4], atol=0.1)


def test_a_tracker_of_2021_finds_the_objects_and_follows_them(script, real_data):
    found = script("tracker.py", 2)
    truth = COCODataset(real_data / "coco", "instances_val2017.json", "val2017").load_anno(1)
    best = found["boxes/0"][0]
    assert iou(truth[truth[:, 4] == best[6], :4], best[:4]).max() > 0.7
    assert found["links/1"][0, 0] > 0.8


def test_the_model_gives_the_golden_output_and_decodes_it(real_data):
    model = get_exp(None, "yolox-nano").get_model().eval()
    fill_as_golden(model)
    images = torch.from_numpy(np.random.RandomState(0).uniform(0, 255, (1, 3, 288, 352))).float()
    golden = np.load(real_data / "golden/forward.npz")["nano"]
    cells = [(x, y, s) for s in (8, 16, 32) for y in range(288 // s) for x in range(352 // s)][::8]
    corner, stride = np.array(cells)[:, :2], np.array(cells)[:, 2:]
    boxes = [(golden[..., :2] + corner) * stride, np.exp(golden[..., 2:4]) * stride]
    with torch.no_grad():
        np.testing.assert_allclose(model(images)[:, ::8], np.dstack([*boxes, golden[..., 4:]]), atol=1e-2)
        model.head.decode_in_inference = False
        np.testing.assert_allclose(model(images)[:, ::8], golden, atol=1e-4)


def test_the_same_file_decodes_for_a_script_and_stays_raw_for_the_engine(written):
    install()
    file = written(with_model("pass"))
    theirs, ours = get_exp(file).get_model(), load_experiment(file).get_model()
    fill_as_golden(theirs)
    ours.load_state_dict(theirs.state_dict())
    raw = ours.eval()(IMAGES)
    torch.testing.assert_close(theirs.eval()(IMAGES), ours.decode(raw, ours.grid(IMAGES)))
    torch.testing.assert_close(theirs.fused()(IMAGES), raw, atol=1e-3, rtol=1e-3)
    assert ours.train()(IMAGES).shape == raw.shape
    with pytest.raises(SettingError, match=r"model\.eval\(\)"):
        theirs.train()(IMAGES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import detector.exp\nclass Exp(detector.exp.S): pass", r"mine.py: .*not decode.*detector\.load"),
        ("from yolox.exp import Exp\nExp().absent", "mine.py:2: AttributeError"),
        ("class Other: pass", "mine.py: .*`Exp`"),
        (None, "no experiment file mine.py"),
    ],
)
def test_get_exp_names_the_file_and_the_cause(text, message):
    install()
    if text:
        Path("mine.py").write_text(text)
    with pytest.raises(SettingError, match=message):
        get_exp("mine.py")


def test_a_script_may_ask_for_an_experiment_by_name_or_by_file(written):
    install()
    build = import_module("yolox.exp.build")
    assert build.get_exp_by_name("yolox-nano").test_size == (416, 416)
    file = written(with_model("pass"))
    assert build.get_exp_by_file(str(file)).width == load_experiment(file).width


@torch.no_grad()
def test_fusing_and_half_precision_keep_the_output(tiny):
    expected = tiny.eval()(IMAGES)
    assert fuse_model(tiny.train()) is tiny
    assert tiny.training
    assert not [key for key in tiny.state_dict() if ".bn." in key]
    replace_module(tiny, torch.nn.SiLU, blocks.SiLU)
    assert type(tiny.head.stems[0].act) is blocks.SiLU
    torch.testing.assert_close(tiny.eval()(IMAGES), expected, atol=1e-3, rtol=1e-3)
    half = tiny.half()(IMAGES.half())
    torch.testing.assert_close(half, expected.half(), atol=0.3, rtol=0.05)
    assert [rows.dtype for rows in postprocess(half, 4, 0.01)] == [torch.float16] * 2
    assert tiny.to("meta")(IMAGES.half().to("meta")).is_meta


def test_model_info_counts_parameters_and_convolutions():
    assert get_model_info(get_exp(None, "yolox-s").get_model(), (640, 640)) == "Params: 8.97M, Gflops: 26.69"


def test_checkpoints_of_both_kinds_open_with_a_plain_torch_load(tiny, written, datadir, trained):
    torch.save({"model": tiny.state_dict(), "best_ap": np.float64(0.3)}, "theirs.pth")
    ours = trained(written(), "max_epoch=1").folder / "latest_ckpt.pth"
    load_checkpoint(ours)  # Our own reading must not withdraw what `install` has allowed.
    for path in ("theirs.pth", ours):
        assert not tiny.load_state_dict(torch.load(path, map_location="cpu")["model"]).missing_keys


def test_postprocess_suppresses_within_a_class_unless_agnostic():
    prediction = torch.tensor(
        [[[9, 9, 4, 4, 0.5, 0.5, 0], [9, 9, 4, 4, 1, 0, 0.75], [9, 9, 4, 4, 1, 0, 0.5]]]
    )
    first, second = [7, 7, 11, 11, 1, 0.75, 1], [7, 7, 11, 11, 0.5, 0.5, 0]
    assert postprocess(prediction, 2, 0.25)[0].tolist() == [first, second]
    assert postprocess(prediction, 2, 0.25, class_agnostic=True)[0].tolist() == [first]
    assert postprocess(prediction, 2, 0.8) == [None]


@pytest.mark.parametrize(
    ("values", "named", "pixel"),
    [
        ((), {}, (51, 102, 204)),
        (((2, 0, 1),), {}, (51, 102, 204)),
        ((None, None), {}, (0.8, 0.4, 0.2)),
        (((0.5, 0.4, 0), (1, 1, 2)), {}, (0.3, 0, 0.1)),
        ((), {"mean": (0.5, 0.4, 0), "std": (1, 1, 2)}, (0.3, 0, 0.1)),
    ],
)
def test_both_generations_of_preproc(values, named, pixel):
    inputs, ratio = preproc(PHOTO, (32, 40), *values, **named)
    assert inputs.shape == (3, 32, 40)
    assert inputs.dtype == np.float32
    assert inputs.flags.c_contiguous is True
    assert ratio == 0.5
    assert inputs[:, 14, 39].tolist() == pytest.approx(pixel, abs=1e-6)
    assert inputs[:, 15, 39].tolist() != pytest.approx(pixel, abs=1e-6)


@pytest.mark.parametrize("image", [None, PHOTO[..., 0], np.zeros((9, 9, 4), np.uint8)])
def test_what_is_no_bgr_image_is_refused(image):
    with pytest.raises(DataError, match="must be a BGR array"):
        preproc(image, (32, 32))


def test_vis_draws_the_confident_boxes_in_place():
    image, boxes = np.zeros((100, 200, 3), np.uint8), torch.tensor([[5.0, 30, 60, 90], [120, 30, 190, 90]])
    assert vis(image, boxes, torch.tensor([0.9, 0.2]), torch.tensor([1.0, 0]), 0.5, ["cat", "dog"]) is image
    assert image[60, 5].any()
    assert not image[:, 100:].any()
    assert not vis(np.zeros_like(image), boxes, [0.1, 0.2], [0, 0]).any()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (blocks.Focus(3, 8, ksize=3), Focus(8, act="silu")),
        (blocks.SPPBottleneck(3, 8), SPP(3, 8, act="silu")),
        (blocks.ResLayer(3), DarknetResidual(3)),
        (blocks.CSPLayer(3, 8, 2), CSPBlock(3, 8, 2, residual=True, act="silu", depthwise=False)),
        (
            blocks.CSPLayer(3, 8, 1, False, depthwise=True, act="lrelu"),
            CSPBlock(3, 8, 1, residual=False, act="lrelu", depthwise=True),
        ),
    ],
    ids=lambda block: type(block).__name__,
)
def test_a_block_has_the_keys_and_the_output_of_ours(theirs, ours):
    fill_as_golden(ours)
    theirs.load_state_dict(ours.state_dict())
    for norm in theirs.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.eps = 1e-3
    torch.testing.assert_close(theirs.eval()(IMAGES), ours.eval()(IMAGES), atol=1e-3, rtol=1e-4)
    assert isinstance(ours, type(theirs))
    assert not isinstance(ours, type("Mine", (type(theirs),), {"__module__": "mine"}))


def test_a_custom_neck_of_yoloxs_blocks_trains_and_evaluates(written, datadir, trained, evaluated):
    head = """
        from yolox.models.network_blocks import BaseConv, CSPLayer, Focus
        class Clamped(BaseConv):
            def forward(self, x): return self.bn(self.conv(x).clamp(min=0))
        class Neck(torch.nn.Sequential):
            def forward(self, x): return [x := stage(x) for stage in self][2:]
        def neck():
            return Neck(Focus(3, 4), Clamped(4, 8, 3, 2), BaseConv(8, 16, 3, 2), BaseConv(16, 32, 3, 2),
                        torch.nn.Sequential(BaseConv(32, 8, 3, 2), CSPLayer(8, 64)))
    """
    file = written(with_model("model.backbone = neck()"), head)
    assert evaluated(trained(file, "max_epoch=1"), "-f", file)
    model = load_experiment(file).get_model().eval()
    fill_as_golden(model)
    torch.testing.assert_close(model.fused()(IMAGES), model(IMAGES), atol=1e-3, rtol=1e-3)


def test_a_stock_dataset_gives_samples_and_its_annotations(datadir):
    document = json.loads((datadir / "COCO/annotations/instances_train2017.json").read_text())
    dataset, first = COCODataset(img_size=(32, 32)), document["images"][0]
    image, labels, size, image_id = dataset[0]
    ratio = 32 / max(size)
    assert size == (first["height"], first["width"])
    assert image_id.tolist() == [first["id"]]
    assert image.shape == (int(size[0] * ratio), int(size[1] * ratio), 3)
    np.testing.assert_allclose(
        labels[0, :2], ratio * np.array(dataset.coco.imgToAnns[first["id"]][0]["bbox"][:2])
    )
    assert dataset.ids == dataset.coco.getImgIds()
    assert dataset.class_ids == dataset.coco.getCatIds()
    voc = VOCDetection(datadir / "VOCdevkit", [("2007", "val")], (32, 48), ValTransform())
    assert [image.shape for image, *_ in voc] == [(3, 32, 48)] * 6
    with pytest.raises(AttributeError, match="VOCDetection has no 'coco' here"):
        voc.coco.getImgIds()


def test_a_trackers_loader_gives_frames_even_without_labels(datadir, tmp_path):
    document = json.loads((datadir / "mot/annotations/val_half.json").read_text())
    (tmp_path / "test.json").write_text(json.dumps(document | {"annotations": []}))
    frames = MOTDataset(json_file=tmp_path / "test.json", img_size=(32, 64), preproc=ValTransform(None, None))
    images, _, (_, _, numbers, videos, names), _ = next(iter(torch.utils.data.DataLoader(frames, 2)))
    assert images.shape == (2, 3, 32, 64)
    assert numbers.tolist() == [1, 2]
    assert videos.tolist() == [1, 1]
    assert list(names) == [image["file_name"] for image in document["images"][:2]]


def test_a_fork_supplies_what_has_no_stand_in(checkout, written):
    checkout(
        {
            "tracker/byte_tracker.py": "from yolox.utils import postprocess, gather",
            "utils/dist.py": "from .boxes import postprocess\ndef gather(): return postprocess",
            "utils/boxes.py": "def postprocess(): pass",
            "utils/visualize.py": "def plot_tracking(): return 'plotted'",
            "utils/logger.py": "def setup_logger(): return 'logging'",
            "data/datasets/coco_classes.py": "COCO_CLASSES = ('cat', 'dog')",
        }
    )
    load_experiment(written())
    with pytest.raises(ImportError):
        import_module("yolox.tracker")
    install()
    tracker = import_module("yolox.tracker.byte_tracker")
    assert tracker.postprocess is tracker.gather() is postprocess
    assert import_module("yolox.utils.visualize").plot_tracking() == "plotted"
    assert import_module("yolox.utils").setup_logger() == "logging"
    assert import_module("yolox.data.datasets").COCO_CLASSES == ("cat", "dog")
    assert not hasattr(import_module("yolox.utils"), "absent")
