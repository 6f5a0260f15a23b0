"""Other strides than the published ones, and models whose maps are not at theirs."""

import json

import pytest
import torch

import detector
from detector.checkpoint import Checkpoint, load_checkpoint
from detector.checkpoint.weights import load_for_fine_tuning
from detector.errors import SettingError
from detector.exp.task import add_branch
from detector.models import ARCHITECTURES, Architecture, build_model
from detector.models.adapter import FoundationYOLOX
from detector.models.foundation import read_foundation
from detector.models.levels import check_strides
from detector.tasks import BOXES
from tests.engine.runs import signal_at
from tests.inference.samples import CLASSES, TASKS, assert_same, picture, write_checkpoint
from tests.messages import assert_told
from tests.models.foundations import write_foundation

SMALL = Architecture(0.33, 0.0625)
ALL = (4, 8, 16, 32, 64)
IMAGES = torch.from_numpy(picture(size=(64, 96))).permute(2, 0, 1)[None].float()


def network(strides, task=BOXES, foundation=None, architecture=SMALL):
    model = build_model(architecture, len(CLASSES), strides=strides)
    model = FoundationYOLOX(model, foundation) if foundation else model
    add_branch(model, task)
    return model.eval()


def as_if_trained(model, task=BOXES):
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    settings = {"strides": model.strides}
    return Checkpoint(model.state_dict(), CLASSES, settings=settings, task=task, foundation=model.foundation)


def by_stride(model, images=IMAGES):
    """Each level's outputs. A map of the whole image, as the masks' prototypes are, goes with every level."""
    grid = model.grid(images)
    outputs = model.outputs(model(images), grid)
    anchors = grid.anchors[:, 2]
    return {
        stride: [each[:, anchors == stride] if each.shape[1] == len(anchors) else each for each in outputs]
        for stride in model.strides
    }


def assert_keeps_its_levels(old, new, task=BOXES, **options):
    torch.manual_seed(0)
    before, after = (network(strides, task, **options) for strides in (old, new))
    load_for_fine_tuning(after, as_if_trained(before, task), CLASSES, task, new)
    expected, found = by_stride(before), by_stride(after)
    for stride in {*old} & {*new}:
        torch.testing.assert_close(found[stride], expected[stride], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new"), [((8, 16, 32), (4, 8, 16)), ((8, 16, 32), (16, 32, 64)), (ALL, (8, 16, 32))], ids=str
)
def test_every_level_that_stays_computes_what_it_did(old, new):
    assert_keeps_its_levels(old, new)


@pytest.mark.parametrize("task", TASKS)
def test_so_do_the_shapes_of_a_task(task, logs):
    assert_keeps_its_levels((8, 16, 32), ALL, TASKS[task])
    assert not any("Not loaded" in line for line in logs)


def test_so_does_a_model_with_a_foundation(tmp_path, logs):
    folder, _ = write_foundation(tmp_path)
    assert_keeps_its_levels((8, 16, 32), ALL, foundation=read_foundation(str(folder)))
    assert not any("Not loaded" in line for line in logs)


def test_a_forks_weights_with_more_levels_stay_where_they_are():
    theirs, model = network(ALL).state_dict(), network(ALL)
    load_for_fine_tuning(model, Checkpoint(theirs), CLASSES, strides=ALL)
    torch.testing.assert_close(model.state_dict(), theirs)


def test_a_new_level_finds_its_neighbours_objects_faintly(real_data):
    model = build_model(ARCHITECTURES["nano"], strides=(4, 8, 16, 32)).eval()
    released = load_checkpoint(real_data / "weights/yolox_nano.pth")
    load_for_fine_tuning(model, released, [*map(str, range(80))], strides=model.strides)
    frame = detector.standalone.read_image(min(real_data.glob("football/valid/images/*")))[150:566, 400:816]
    levels = by_stride(model, torch.from_numpy(frame).permute(2, 0, 1)[None].float())
    new, old = levels[4][0][0].unflatten(0, (104, 104))[::2, ::2].flatten(0, 1), levels[8][0][0]
    is_object = old[:, 4] > 0.3
    assert (new[is_object, 2:4] / old[is_object, 2:4]).median().item() == pytest.approx(1, abs=0.3)
    assert new[is_object, 4].mean() < 0.1


@pytest.mark.parametrize(
    ("backbone", "strides"),
    [("cspdarknet", (4, 8, 16)), ("darknet53", (16, 32, 64)), ("darknet53", ALL), ("resnet10t", ALL)],
    ids=str,
)
def test_any_backbone_gives_maps_at_its_strides_and_has_no_idle_weight(backbone, strides):
    """An idle weight would stall the ranks."""
    with torch.device("meta"):
        model = network(strides, architecture=SMALL._replace(backbone=backbone))
        check_strides(model, (64, 96))
        model(torch.zeros(1, 3, 64, 96)).sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("strides", [(8, 32), (32, 16, 8), (4, 8), (8, 16, 32, 64, 128), (16, 16)], ids=str)
def test_strides_that_no_neck_gives_are_refused(strides):
    with pytest.raises(SettingError, match="such as 4,8,16,32"):
        network(strides)


def test_a_run_resumes_exactly_and_its_strides_reach_exports_and_the_next_run(run, other_run, cli, tmp_path):
    start = write_checkpoint(tmp_path / "start.pth", bare=True)
    settings = f"strides=4,8,16,32,64 max_epoch=1 batch_size=8 input_size=96 -c {start}"
    assert cli(*run.words(settings)).returncode == 0
    assert cli(*other_run.words(settings, signal_at(2))).returncode == 143
    assert_told(
        cli(*other_run.words("batch_size=8 strides=8,16,32 --resume")).stderr, "cannot be resumed", "strides"
    )
    assert cli(*other_run.words("batch_size=8 max_epoch=1 input_size=96 --resume")).returncode == 0
    run.assert_same_as(other_run)

    export = tmp_path / "model.onnx"
    assert cli("export", "-c", run.folder, "--form=raw", "--opset=17", "--output", export).returncode == 0
    models = (detector.load(path, confidence=0, device="cpu") for path in (export, run.folder))
    assert_same(*(model(picture(), channels="bgr", nms=1.0, agnostic=False) for model in models))

    assert cli(*other_run.words(f"max_epoch=1 batch_size=22 -c {run.folder} --overwrite")).returncode == 0
    assert json.loads((other_run.folder / "settings.json").read_text())["strides"] == list(ALL)


CUSTOM = """
    def get_model(self):
        from detector.models import YOLOPAFPN, YOLOX, CSPDarknet, DetectionModel, YOLOXHead
        neck = YOLOPAFPN(0.33, 0.0625)
        model = YOLOX(neck, YOLOXHead(self.num_classes, neck.out_channels, 0.0625{}))
        {}
        return model
"""
OWN_LAYOUT = """
    def get_model(self):
        class Flat(detector.models.DetectionModel):
            num_classes = self.num_classes
            def forward(self, images): return self.conv(images).flatten(2).mT
            def decode(self, raw, grid): return raw * grid.anchors[:, 2:]
        model = Flat()
        model.conv = torch.nn.Conv2d(3, 5 + self.num_classes, 4, 4)
        return model
"""


@pytest.mark.parametrize(
    ("exp", "settings", "facts"),
    [
        (CUSTOM.format(", strides=(4, 8, 16)", ""), "", ["8, 16, 32", "(4, 8, 16)"]),
        (CUSTOM.format(", strides=(32, 16, 8)", ""), "", ["8, 16, 32", "(32, 16, 8)"]),
        (CUSTOM.format(", strides=(4, 8, 16, 32)", ""), "", ["3 maps", "(4, 8, 16, 32)"]),
        (
            CUSTOM.format("", "neck.backbone = CSPDarknet(0.33, 0.0625, strides=(4, 16, 32))"),
            "",
            ["4, 16, 32"],
        ),
        (CUSTOM.format("", ""), "strides=4,8,16,32", ["4,8,16,32", "self.strides"]),
        (OWN_LAYOUT, "", ["Flat", "(8, 16, 32)"]),
    ],
    ids=["finer", "reversed", "more", "backbone", "ignored", "own layout"],
)
def test_a_model_whose_maps_do_not_match_its_strides_is_told_so(run, cli, exp, settings, facts):
    result = cli(*run.words(settings, exp))
    assert result.returncode == 2
    assert_told(result.stderr, "strides", *facts)
