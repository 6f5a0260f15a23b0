"""Files laid out as MMDetection and MMYOLO write theirs, made from the small model."""

import json
import re
import sys
from dataclasses import replace
from functools import reduce
from types import ModuleType

import numpy as np
import pytest
import torch

from detector.checkpoint import load_checkpoint
from detector.errors import CheckpointError
from detector.pixels import LEGACY_PIXELS, PixelFormat
from tests.inference.samples import CLASSES, picture, small_network, write_checkpoint, write_picture
from tests.messages import assert_told

NECK = "lateral_conv0", "C3_p4", "reduce_conv1", "C3_p3", "bu_conv2", "C3_n3", "bu_conv1", "C3_n4"
THEIR_NECKS = {
    "mmdet": "reduce_layers.0 top_down_blocks.0 reduce_layers.1 top_down_blocks.1 "
    "downsamples.0 bottom_up_blocks.0 downsamples.1 bottom_up_blocks.1 out_convs",
    "mmyolo": "reduce_layers.2 top_down_layers.0.0 top_down_layers.0.1 top_down_layers.1 "
    "downsample_layers.0 bottom_up_layers.0 downsample_layers.1 bottom_up_layers.1 out_layers",
}
IMAGENET = "mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]"


def their_weights(library="mmyolo"):
    *neck, stems = THEIR_NECKS[library].split()
    head = "bbox_head.head_module" if library == "mmyolo" else "bbox_head"
    csp = r"(C3_\w+|dark[234]\.1|dark5\.2)"
    rules = [
        *((rf"{csp}\.conv{n}", rf"\1.{name}_conv") for n, name in enumerate(["main", "short", "final"], 1)),
        (r"\.m\.", ".blocks."),
        (r"backbone\.dark(\d)", lambda match: f"stage{int(match[1]) - 1}"),
        (r"backbone\.stem", "stem"),
        *((f"backbone.{ours}", f"neck.{theirs}") for ours, theirs in zip(NECK, neck, strict=True)),
        (r"^head\.stems", f"neck.{stems}"),
        (r"^head\.(\w+)_convs", rf"{head}.multi_level_\1_convs"),
        (r"^head\.(\w+)_preds", rf"{head}.multi_level_conv_\1"),
    ]
    return {
        reduce(lambda name, rule: re.sub(*rule, name), rules, key): tensor
        for key, tensor in small_network().state_dict().items()
    }


@pytest.fixture
def message_hub(monkeypatch):
    """A log's history as mmengine pickles it. Rebuilding it for real would fail the test."""

    class HistoryBuffer:
        def __setstate__(self, state):
            pytest.fail("the file's code ran")

    class ConfigDict(dict): ...

    for kind, name in (
        (HistoryBuffer, "mmengine.logging.history_buffer"),
        (ConfigDict, "mmengine.config.config"),
    ):
        kind.__module__, kind.__qualname__ = name, kind.__name__
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        setattr(sys.modules[name], kind.__name__, kind)
    monkeypatch.setitem(sys.modules, "mmengine", ModuleType("mmengine"))
    history = HistoryBuffer()
    vars(history).update(log=np.arange(3.0), methods={"mean": np.arange(3).mean})
    return {"log_scalars": {"train/loss": history}, "runtime_info": ConfigDict(epoch=np.int64(3))}


def saved(path, config="", weights=None, **meta):
    torch.save({"meta": {"cfg": config, **meta}, "state_dict": weights or their_weights()}, path)
    return path


@pytest.mark.parametrize("library", THEIR_NECKS)
def test_it_predicts_with_the_averaged_weights_and_its_class_names(cli, tmp_path, message_hub, library):
    weights = their_weights(library)
    raw = {key: torch.zeros_like(tensor) for key, tensor in weights.items()}
    if library == "mmyolo":
        meta = {"cfg": "model = dict(type='YOLODetector')", "dataset_meta": {"classes": CLASSES}}
        content = {"state_dict": weights, "ema_state_dict": raw, "message_hub": message_hub}
    else:  # As before version 3.
        meta = {"config": "model = dict(type='YOLOX')", "CLASSES": CLASSES}
        content = {"state_dict": weights | {f"ema_{key.replace('.', '_')}": raw[key] for key in raw}}
    torch.save(
        {"meta": meta, **content}, tmp_path / "theirs.pth", _use_new_zipfile_serialization=library == "mmyolo"
    )

    def predicted(path):
        words = "width=0.0625", "depth=0.33", "test_size=64,96", "nmsthre=0.5", "device=cpu", "--no-save"
        result = cli(
            "predict",
            write_picture(tmp_path / "a.png"),
            "-c",
            path,
            "--json",
            path.with_suffix(".json"),
            *words,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(path.with_suffix(".json").read_text())

    assert predicted(tmp_path / "theirs.pth") == predicted(write_checkpoint(tmp_path / "ours.pth")) != []


def test_a_fine_tuning_keeps_its_classes_and_its_pixels(run, cli, tmp_path):
    config = f"model = dict(data_preprocessor=dict({IMAGENET}, bgr_to_rgb=False))"
    path = saved(tmp_path / "theirs.pth", config, dataset_meta={"classes": ("cat", "triangle", "dog")})
    result = cli(*run.words(f"max_epoch=1 batch_size=22 -c {path}"))
    assert_told(result.stderr, "keep their weights", "triangle")
    assert "Not loaded" not in result.stderr
    assert load_checkpoint(run.folder).pixels == replace(LEGACY_PIXELS, channels="bgr")


@pytest.mark.parametrize(
    ("config", "pixels"),
    [
        ("model = dict(data_preprocessor=dict(type='YOLOv5DetDataPreprocessor'))", PixelFormat()),
        (f"model = dict(data_preprocessor=dict({IMAGENET}, bgr_to_rgb=True))", LEGACY_PIXELS),
        (f"model = dict(a=1)\ndata = dict(test=[dict(type='Normalize', {IMAGENET})])", LEGACY_PIXELS),
        (f"model = dict(a=1)\nimg_norm_cfg = dict({IMAGENET})", PixelFormat()),
        ("model = dict(", None),
        (None, None),
    ],
    ids=["published", "preprocessor", "pipeline", "unused", "damaged", "none"],
)
def test_the_config_states_the_pixels(tmp_path, config, pixels):
    assert load_checkpoint(saved(tmp_path / "theirs.pth", config)).pixels == pixels


def test_it_computes_with_each_parts_own_epsilon(tmp_path):
    theirs, ours = small_network().eval(), small_network().eval()
    for module in theirs.backbone.backbone.modules():
        module.eps = 0.002
    for module in (*theirs.head.cls_convs.modules(), *theirs.head.reg_convs.modules()):
        module.eps = 1e-5
    config = "model = dict(backbone=dict(norm_cfg=dict(eps=0.002)), bbox_head=dict(norm_cfg=dict(type='BN')))"
    images = torch.from_numpy(picture(size=(64, 96))).permute(2, 0, 1)[None].float()
    assert not torch.allclose(ours(images), theirs(images), atol=1e-2)
    ours.load_state_dict(load_checkpoint(saved(tmp_path / "theirs.pth", config)).model)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("names", "classes"), [("cat", ("cat", "1", "2")), (list("abcd"), None), (None, None)]
)
def test_class_names_are_fitted_to_the_head(tmp_path, names, classes):
    assert load_checkpoint(saved(tmp_path / "theirs.pth", dataset_meta={"classes": names})).classes == classes


def test_another_network_is_refused_with_what_differs(tmp_path, message_hub):
    path = tmp_path / "theirs.pth"
    with pytest.raises(CheckpointError, match="ReLU"):
        load_checkpoint(saved(path, "model = dict(neck=dict(act_cfg=dict(type='ReLU')))"))
    pose = their_weights() | {"bbox_head.head_module.multi_level_conv_vis.0.bias": torch.zeros(17)}
    with pytest.raises(CheckpointError, match="conv_vis"):
        load_checkpoint(saved(path, weights=pose))
    with pytest.raises(CheckpointError, match="a checkpoint of MMDetection"):
        load_checkpoint(saved(path, weights={"bbox_head.rtm_cls.0.bias": torch.zeros(1)}, hub=message_hub))


def test_no_other_code_is_let_through_and_no_other_file_loses_its_objects(tmp_path, message_hub):
    with pytest.raises(CheckpointError, match="would run code"):
        load_checkpoint(saved(tmp_path / "theirs.pth", hub=message_hub, other=print))
    torch.save({"model": small_network().state_dict(), "best_ap": np.zeros(2)}, tmp_path / "yolox.pth")
    with pytest.raises(CheckpointError, match="would run code"):
        load_checkpoint(tmp_path / "yolox.pth")
