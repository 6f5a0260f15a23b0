import cv2
import numpy as np
import pytest
import torch

from detector.drawing import class_colour, draw_labelled
from detector.losses import simota
from detector.models.grid import Grid
from detector.pixels import LEGACY_PIXELS, PixelFormat
from detector.polygons import Polygons
from detector.reporting.preview import batch_sheet
from detector.structures import Batch
from tests.engine.runs import Run
from tests.inference.samples import TASKS


def test_the_preview_is_the_runs_own_first_batch(shapes, tmp_path, cli):
    run = Run(shapes, tmp_path)
    settings = run.words("max_epoch=2 no_aug_epochs=1 re_prob=0.5 legacy=true")[1:]
    assert cli("preview", *settings, "--batches", 2).returncode == 0
    assert cli("train", *settings).returncode == 0
    assert sorted(path.name for path in run.folder.glob("preview/*.jpg")) == ["step_1.jpg", "step_2.jpg"]
    first = (run.folder / "first_batch.jpg").read_bytes()
    assert (run.folder / "preview/step_1.jpg").read_bytes() == first

    marked = tmp_path / "marked"
    assert cli("preview", *settings, "--anchors", "--output", marked, "--batches", 1).returncode == 0
    assert (marked / "step_1.jpg").read_bytes() != first
    assert (
        cli("preview", *settings, "--epoch", 2, "--batches", 99, "--output", tmp_path / "last").returncode
        == 0
    )
    assert {path.stem for path in tmp_path.glob("last/*.jpg")} == {f"step_{step}" for step in range(7, 13)}
    assert cv2.imread(str(tmp_path / "last/step_7.jpg")).shape[0] == 64
    assert cli("preview", *settings, "--epoch", 3).returncode == 2


@pytest.mark.parametrize("batch", ["batch_size=4", "auto_batch=true"])
def test_the_preview_derives_its_settings_as_a_run_from_the_same_weights_does(shapes, tmp_path, cli, batch):
    first, second = Run(shapes, tmp_path), Run(shapes, tmp_path, "second")
    assert cli(*first.words("max_epoch=1 input_size=96")).returncode == 0
    unset = ("input_size=", "random_size=", "batch_size=")
    settings = [word for word in second.words("max_epoch=1")[1:] if not word.startswith(unset)]
    settings += [batch, "-c", first.folder / "best_ckpt.pth"]
    for command in (["preview", "--batches", 1], ["train"]):
        assert cli(*command, *settings).returncode == 0
    assert second.settings()["input_size"] == [96, 96]
    previewed, trained = (second.folder / name for name in ("preview/step_1.jpg", "first_batch.jpg"))
    assert previewed.read_bytes() == trained.read_bytes()


@pytest.mark.parametrize("pixels", [PixelFormat(), LEGACY_PIXELS])
def test_a_sheet_shows_the_pixels_the_box_and_its_anchors(pixels):
    images = torch.tensor([10, 120, 250], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 128, 128)
    batch = Batch(pixels.convert(images), torch.tensor([[[1.0, 60, 76, 64, 48]]]), torch.tensor([1]))
    grid = Grid.of((128, 128), (8, 16, 32), torch.device("cpu"))
    matched = simota(torch.zeros(1, len(grid.anchors), 7), batch.targets, batch.counts, grid)
    sheet = batch_sheet(batch, pixels, ["a", "b"], (matched, grid))
    assert sheet[120, 5].tolist() == [10, 120, 250]
    assert tuple(sheet[90, 28]) == tuple(sheet[100, 80]) == class_colour(1)
    [(column, row, stride)] = grid.anchors[matched[0] >= 0].int().tolist()
    assert tuple(sheet[row * stride + stride // 2, column * stride + stride // 2]) == class_colour(1)


def test_a_sheet_shows_a_mask_as_the_loss_gets_it():
    task, box = TASKS["masks"], np.array([[20.0, 40, 120, 120]])
    rasters = task.targets(box, Polygons.pack([[[(20, 40), (120, 40), (20, 120)]]]))
    targets = torch.tensor([[[1.0, 70, 80, 100, 80]]])
    batch = Batch(torch.zeros(1, 3, 128, 128), targets, torch.tensor([1]), shapes=torch.tensor(rasters)[None])
    tinted = batch_sheet(batch, PixelFormat(), ["a", "b"], task=task).any(axis=2)
    assert tinted[45:112, 24].all()
    assert tinted[77, 66]
    assert not tinted[85:118, 74:118].any()
    assert not tinted[:, :18].any()


@pytest.mark.parametrize("task", TASKS)
def test_the_preview_of_a_task_draws_its_shapes(run, cli, monkeypatch, task):
    drawn, kind = [], type(TASKS[task])
    monkeypatch.setattr(kind, "draw", lambda *given, draw=kind.draw: drawn.append(given[3]) or draw(*given))
    assert cli("preview", *run.words(f"task={task}")[1:], "--anchors", "--batches", 1).returncode == 0
    assert len(drawn) == 4
    assert sum(map(len, drawn)) > 0


@pytest.mark.parametrize("name", ["", "two\nlines\0", "рыба 魚 🐟", "x" * 5000, "\udcff"])
@pytest.mark.parametrize("box", [[-1e9, -5, 1e9, 20], [30, 30, 10, 10], [500, 500, 600, 600]])
def test_any_name_and_box_can_be_drawn(name, box):
    image = np.zeros((40, 60, 3), np.uint8)
    drawn = draw_labelled(image, [box], [0], [name], [0.5])
    assert drawn.shape == image.shape
    assert drawn.any()
    assert not image.any()
