import os
import random
import sys
import zipfile
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import torch

from detector.checkpoint import (
    Checkpoint,
    load_checkpoint,
    load_weights,
    save_checkpoint,
)
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.checkpoint.weights import load_for_fine_tuning
from detector.errors import CheckpointError
from detector.models import build_model
from detector.models.yolox import Architecture
from detector.pixels import LEGACY_PIXELS
from tests.messages import assert_told


def small(classes=3, width=0.125):
    return build_model(Architecture(0.33, width), classes)


def test_ours_round_trips_and_loads_with_weights_only(tmp_path):
    saved = Checkpoint(small().state_dict(), ("a", "b", "ü"), LEGACY_PIXELS, {"input_size": (64, 96)}, step=7)
    save_checkpoint(saved, tmp_path / "a.pth")
    content = torch.load(tmp_path / "a.pth", weights_only=True)
    assert content["format_version"] == 2
    assert content["classes"] == ["a", "b", "ü"]
    assert content["pixels"]["channels"] == "rgb"
    loaded = load_checkpoint(tmp_path / "a.pth")
    torch.testing.assert_close(loaded.model, dict(saved.model))
    assert replace(loaded, model={}, path=None) == replace(saved, model={})


@pytest.mark.parametrize("numpy_module", [b"numpy.core.", b"numpy._core."])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_yolox_checkpoints_load(tmp_path, prefix, numpy_module):
    weights = small().state_dict()
    content = {
        "model": {prefix + k: v for k, v in weights.items()},
        "best_ap": np.float64(0.3),
        "curr_ap": np.float32(0.2),
    }
    torch.save(content, tmp_path / "new.pth")
    with zipfile.ZipFile(tmp_path / "new.pth") as new, zipfile.ZipFile(tmp_path / "yolox.pth", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", numpy_module))
    load_weights(model := small(), load_checkpoint(tmp_path / "yolox.pth"))
    torch.testing.assert_close(model.state_dict(), weights)


def test_a_bare_state_dict_in_the_old_container_loads(tmp_path):
    torch.save(small(5).state_dict(), tmp_path / "bare.pth", _use_new_zipfile_serialization=False)
    assert load_checkpoint(tmp_path / "bare.pth").num_classes == 5


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, tmp_path / "bad.pth")
    with pytest.raises(CheckpointError, match="would run code"):
        load_checkpoint(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1], "holds no weights"),
        ({"model": {}}, "holds no weights"),
        ({"model": {"a": torch.ones(1)}, "format_version": 99}, "Upgrade"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, message):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path / "other.pth")


def test_no_cut_or_flipped_bit_gives_wrong_weights_or_a_crash(tmp_path):
    weights, path, rng = {"w": torch.arange(2000.0)}, tmp_path / "a.pth", random.Random(0)
    save_checkpoint(Checkpoint(weights), path)
    whole, refused = path.read_bytes(), 0
    for trial in range(200):
        at = rng.randrange(len(whole))
        path.write_bytes(
            whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
            if trial % 4
            else whole[:at]
        )
        try:
            assert torch.equal(load_checkpoint(path).model["w"], weights["w"])
        except CheckpointError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(("saved_classes", "count"), [(None, 80), (("x", "y", "z"), 3)])
def test_fine_tuning_loads_all_but_the_class_layers_and_says_so(saved_classes, count, logs):
    source, model = small(count).state_dict(), small()
    fresh = model.head.cls_preds[0].weight.clone()
    load_for_fine_tuning(model, Checkpoint(source, saved_classes), ["a", "b", "c"])
    assert torch.equal(model.head.cls_preds[0].weight, fresh)
    assert all(torch.equal(v, source[k]) for k, v in model.state_dict().items() if "cls_preds" not in k)
    assert_told(logs, "New classes", ": a, b, c")
    assert any("no longer" in line and ": x, y, z" in line for line in logs) == bool(saved_classes)


def test_weights_of_another_network_are_refused():
    other = Checkpoint(small(width=0.25).state_dict())
    with pytest.raises(CheckpointError, match="another network"):
        load_weights(small(), other)
    with pytest.raises(CheckpointError, match="another network"):
        load_for_fine_tuning(small(), other, "abc")


@pytest.mark.parametrize(
    ("saved_classes", "count", "rows"), [(None, 80, [16, 0]), (("person", "x", "dog"), 3, [2, 0])]
)
def test_classes_known_by_name_keep_their_rows(saved_classes, count, rows, logs):
    source, model, key = small(count).state_dict(), small(), "head.cls_preds.2.weight"
    fresh = model.state_dict()[key].clone()
    load_for_fine_tuning(model, Checkpoint(source, saved_classes), ["Dog", "kayak", "person"])
    assert torch.equal(model.state_dict()[key][[0, 2]], source[key][rows])
    assert torch.equal(model.state_dict()[key][1], fresh[1])
    assert_told(logs, "New classes", ": kayak")


@pytest.mark.parametrize(
    ("names", "row_of_person"),
    [
        (COCO_CLASSES, 0),
        (sorted(COCO_CLASSES), sorted(COCO_CLASSES).index("person")),
        ([name.replace("airplane", "aeroplane") for name in COCO_CLASSES[::-1]], 79),
        ([str(number) for number in range(80)], 0),
    ],
)
def test_nameless_coco_weights_follow_cocos_classes_into_any_order(names, row_of_person):
    released, model = (build_model(Architecture(0.33, 0.0625)) for _ in range(2))
    load_for_fine_tuning(model, Checkpoint(released.state_dict()), names)
    assert torch.equal(model.head.cls_preds[0].weight[row_of_person], released.head.cls_preds[0].weight[0])


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("key", ["model", "state_dict"])
def test_the_prefixes_of_wrappers_are_dropped(tmp_path, prefix, key):
    weights = small().state_dict()
    wrapped = {prefix + name.replace("head.", "head._orig_mod."): tensor for name, tensor in weights.items()}
    torch.save({key: wrapped}, tmp_path / "wrapped.pth")
    assert load_checkpoint(tmp_path / "wrapped.pth").model.keys() == weights.keys()


@pytest.mark.parametrize(
    ("content", "maker"),
    [
        ({"meta": {"epoch": 1}, "state_dict": {"bbox_head.conv.bias": torch.zeros(1)}}, "MMDetection"),
        ({"model": {"roi_heads.box_head.fc1.bias": torch.zeros(1)}}, "Detectron2"),
        ("ultralytics", "Ultralytics"),
    ],
)
def test_another_frameworks_checkpoint_is_named(tmp_path, monkeypatch, content, maker):
    if isinstance(content, str):  # They pickle objects of their own classes.
        monkeypatch.setitem(sys.modules, content, module := ModuleType(content))
        module.Thing = type("Thing", (), {"__module__": content})
        content = {"model": module.Thing()}
    torch.save(content, tmp_path / "theirs.pth")
    with pytest.raises(CheckpointError, match=f"a checkpoint of {maker}"):
        load_checkpoint(tmp_path / "theirs.pth")
