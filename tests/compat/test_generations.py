"""A file in each generation's style is trained and evaluated, and its arguments take effect."""

import itertools
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from detector.compat import load_experiment
from detector.datasets import ImageStore
from detector.exp.data import load_sources
from detector.losses import YOLOXLoss
from tests.compat.conftest import FILES, MACHINE
from tests.engine.runs import Run


def picked(run, expected):
    return {name: run.settings()[name] for name in expected}


def test_a_file_of_attributes_trains_like_ours_with_yoloxs_values(datadir, written, trained, cli, tmp_path):
    theirs = trained(written("def __init__(self): super().__init__(); self.shear = 1.0"))
    assert not [line for line in theirs.log.splitlines() if "WARNING" in line and "mine.py" in line]

    # Our own recipe="yolox" would spare so small a model the mixup and the strong scaling.
    ours = Run(datadir / "COCO", tmp_path, "ours")
    files_own = "warmup_epochs=1 no_aug_epochs=1 print_interval=1 shear=1"
    assert cli(*ours.words(f"recipe=yolox {files_own} enable_mixup=true mosaic_scale=0.1,2")).returncode == 0
    theirs.assert_same_as(ours)
    assert (theirs.folder / "epoch_2_ckpt.pth").exists()


def test_a_trackers_file(datadir, trained, evaluated):
    file = FILES / "tracker_2021.py"
    run = trained(file, "tilt", "3")
    expected = {
        "degrees": 3,
        "tilt": 3,
        "translate": 0.05,
        "mosaic_scale": [0.7, 1.3],
        "enable_mixup": False,
        "test_conf": 0.0001,
        "nmsthre": 0.7,
        "legacy": True,
    }
    assert picked(run, expected) == expected
    assert run.checkpoint()["pixels"]["channels"] == "rgb"
    assert "train: 22 images" in run.log
    assert "val: 10 images" in run.log
    assert "max_labels=900 is not applied" in run.log
    assert "(disc, square, triangle, cross) are matched by position" in run.log
    assert evaluated(run, "-f", file) == evaluated(run)


def test_a_voc_file_of_2022(datadir, trained, evaluated):
    file = FILES / "voc_2022.py"
    run = trained(file)
    expected = {"depthwise": True, "flip_prob": 0.25, "mosaic_prob": 0.75, "mixup_scale": [0.9, 1.1]}
    assert picked(run, expected) == expected
    assert "train: 20 images" in run.log  # Both years, and all of trainval though there is a val list.
    assert "val: 10 images" in run.log
    assert "VOC data in" in run.log
    bias = run.checkpoint()["model"]["head.cls_preds.2.bias"]
    torch.testing.assert_close(bias.sigmoid(), torch.full((4,), 0.02), rtol=0.05, atol=0)
    assert evaluated(run, "-f", file) == evaluated(run)


def test_the_hooks_of_2025(shapes, trained, evaluated):
    file, data = FILES / "hooks_2025.py", ("data_dir", shapes)
    run = trained(file, *data, "drop=0.25", "multiscale_interval=1")
    rows, peak = run.rows("loss"), 0.01 / 64 * 4
    assert [row["lr"] for row in rows] == pytest.approx([peak] * 5 + [peak / 4] * 7)
    assert [row["height"] for row in rows] == [64] * 6 + [96] * 6
    assert {row["width"] for row in rows} == {128, 160, 192}
    checkpoint = run.checkpoint()
    assert "exp_avg_sq" in next(iter(checkpoint["training"]["updater"]["optimizer"].values()))
    counts = [
        checkpoint["training"]["raw_model"][f"backbone.backbone.{part}.bn.num_batches_tracked"]
        for part in ("stem.conv", "dark2.0")
    ]
    assert counts == [0, 12]
    assert evaluated(run, "-f", file, *data) == evaluated(run)


@pytest.mark.parametrize("name", ["tracker_2021", "hooks_2025"])
def test_a_stopped_run_resumes_exactly(name, datadir, shapes, trained, cli, monkeypatch):
    words = (FILES / f"{name}.py", "multiscale_interval=2", *[f"data_dir={shapes}"] * (name == "hooks_2025"))
    whole = trained(*words, "shear=5", name="whole")

    forward, calls = YOLOXLoss.forward, itertools.count(1)

    def stopping(*arguments):
        if next(calls) == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return forward(*arguments)

    monkeypatch.setattr(YOLOXLoss, "forward", stopping)
    assert cli("train", "-f", *words, "shear=5", "-b", 4, "-expn", "run", *MACHINE).returncode == 143
    resumed = trained(*words, "--resume", *["shear=5"] * (name == "tracker_2021"))
    assert "after step 4" in resumed.log
    assert "Settings changed" not in resumed.log
    resumed.assert_same_as(whole)


def test_a_custom_data_set_gives_its_pixels_boxes_and_ids():
    [dataset] = load_sources(load_experiment(FILES / "home_made.py"), ["train", "val"]).values()
    val = dataset.splits["val"].select([3])
    assert dataset.classes == ("blue", "green")
    assert len(dataset.splits["train"]) == 8  # The other four have the pixels of validation images.
    assert val.image_id(0) == 103
    assert val.sizes.tolist() == [[96, 128]]
    assert val.boxes.tolist() == [[6, 16, 54, 80]]
    image = ImageStore(val, (64, 64)).read(0)
    assert np.argwhere(image)[[0, -1]].tolist() == [[8, 3, 1], [39, 26, 1]]


def test_a_custom_data_set_reaches_spawned_workers(trained, evaluated, cli):
    file = FILES / "home_made.py"
    run = trained(file, "max_epoch=1", "no_aug_epochs=0")
    spawned = ("data_num_workers=1", "worker_start_method=spawn")
    assert evaluated(run, "-f", file, *spawned) == evaluated(run, "-f", file)
    without = cli("eval", "-c", run.folder / "latest_ckpt.pth")
    assert without.returncode == 2
    assert "with -f" in without.stderr


def test_ranks_run_the_file_though_yolox_is_installed(datadir, tmp_path, monkeypatch):
    (tmp_path / "yolox").mkdir()
    (tmp_path / "yolox" / "__init__.py").write_text("raise RuntimeError('the real package')")
    monkeypatch.setenv("PYTHONPATH", str(FILES.parents[2]))
    command = ["train", "-f", FILES / "tracker_2021.py", "-d", "2", "-b", "8", "max_epoch", "1", *MACHINE]
    result = subprocess.run([sys.executable, "-m", "detector", *command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert Run(None, tmp_path / "YOLOX_outputs", "tracker_2021").checkpoint()["training"]["world_size"] == 2
